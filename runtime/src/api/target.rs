//! Puts and gets.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::{Poll, ready};

use telpher_datatype::{Plain, Signature, View, ViewMut, fits};
use telpher_shm::Mapping;
use tokio::task::coop;

use super::window::Part;
use crate::driver::{Driven, Endpoint, Operation, charge_for_copying};
use crate::protocol::{Core, Destination, Key, Reach, Sink, Span, WaiterId};
use crate::{Error, Result};

/// How much is copied to or from mapped memory between looks at the task's budget.
const MAPPED_PIECE: usize = 512 << 10;

/// Data with gaps passes through this much of the stack, which stays in the first-level cache.
const STAGED_PIECE: usize = 8 << 10;

/// One rank's part of a [`Window`](crate::Window), from [`Window::on`](crate::Window::on).
pub struct Target<'a, T> {
    endpoint: &'a Endpoint,
    part: &'a Part,
    element: PhantomData<T>,
}

impl<'a, T: Plain> Target<'a, T> {
    #[inline]
    pub(super) fn new(endpoint: &'a Endpoint, part: &'a Part) -> Self {
        Self { endpoint, part, element: PhantomData }
    }

    /// The number of values in this part.
    pub fn len(self) -> usize {
        self.part.len
    }

    /// Whether this part has no values.
    pub fn is_empty(self) -> bool {
        self.part.len == 0
    }

    /// Writes `data` from offset `at`, and completes once it is visible at the target.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u32>(8).await?;
    /// window.on(0)?.put(2, &[7u32, 8]).await?;
    ///
    /// let mut values = [0u32; 3];
    /// window.on(0)?.get(1, &mut values).await?;
    /// assert_eq!(values, [0, 7, 8]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] or [`Error::WindowType`] before anything is sent.
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if the target has gone.
    ///
    /// # Cancel safety
    /// A put that is dropped may be applied in part, or late, but before this rank's later accesses
    /// and messages to that target.
    #[inline]
    pub fn put<'b>(
        self,
        at: usize,
        data: impl Into<View<'b>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let (start, len) = (self.check(at, data.signature(), data.len())?, data.len());
            let Reach::Mapped(memory, is_open) = &self.part.reach else {
                return self.access(start, len, Put(data)).await;
            };
            self.copy(is_open, len, |piece| write(memory, start, &data, piece)).await?;
            // Whatever this rank reads next, the target can already see the data.
            fence(Ordering::SeqCst);
            Ok(())
        }
    }

    /// Fills `into` with the values from offset `at`. See [`put`](Self::put) for an example.
    ///
    /// # Errors
    /// As [`put`](Self::put).
    ///
    /// # Cancel safety
    /// A get that is dropped may have filled part of `into`, and does not touch it again.
    #[inline]
    pub fn get<'b>(
        self,
        at: usize,
        into: impl Into<ViewMut<'b>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let mut into = into.into();
        async move {
            let (start, len) = (self.check(at, into.signature(), into.len())?, into.len());
            let Reach::Mapped(memory, is_open) = &self.part.reach else {
                return self.access(start, len, Get(into)).await;
            };
            self.copy(is_open, len, |piece| read(memory, start, &mut into, piece)).await
        }
    }

    /// The byte offset of an access of `len` bytes at the offset `at`, if it is a valid one.
    #[inline]
    pub(super) fn check(self, at: usize, found: Signature, len: usize) -> Result<usize> {
        if !fits::<T>(found, len) {
            return Err(Error::WindowType { found, len, expected: Signature::of::<T>() });
        }
        let count = len.checked_div(size_of::<T>()).unwrap_or(0);
        if at.checked_add(count).is_none_or(|end| end > self.part.len) {
            let rank = self.part.peer.index();
            return Err(Error::OutOfBounds { rank, at, count, len: self.part.len });
        }
        Ok(at * size_of::<T>())
    }

    /// Copies `len` bytes to or from mapped memory, yielding when the task has had its share.
    #[inline]
    fn copy(
        self,
        is_open: &AtomicBool,
        len: usize,
        mut copy: impl FnMut(Range<usize>),
    ) -> impl Future<Output = Result<()>> {
        let mut done = 0;
        poll_fn(move |cx| {
            loop {
                ready!(coop::poll_proceed(cx)).made_progress();
                if !is_open.load(Ordering::Acquire) {
                    self.refusal()?;
                }
                let piece = done..len.min(done + MAPPED_PIECE);
                done = piece.end;
                copy(piece.clone());
                charge_for_copying(cx, piece.len());
                if done == len {
                    return Poll::Ready(Ok(()));
                }
            }
        })
    }

    #[cold]
    fn refusal(self) -> Result<()> {
        self.endpoint.with(|core| core.refusal(self.part.peer))
    }

    async fn access(self, at: usize, len: usize, transfer: impl Transfer) -> Result<()> {
        if len == 0 {
            return self.refusal();
        }
        let remote = if let Reach::Device(remote) = self.part.reach { Some(remote) } else { None };
        let span = Span { peer: self.part.peer, window: self.part.id, remote, at, len };
        Driven::new(self.endpoint, Access { span, transfer, key: Key::UNSET }).await
    }
}

/// Copies a piece of `data` to where it belongs in an access that starts at `start`.
#[inline]
pub(super) fn write(memory: &Mapping, start: usize, data: &View<'_>, piece: Range<usize>) {
    match data.as_bytes() {
        Some(bytes) => memory.write(start + piece.start, &bytes[piece]),
        None => staged(piece, &mut |offset, stage| {
            data.pack(offset, stage);
            memory.write(start + offset, stage);
        }),
    }
}

/// Fills a piece of `into` from an access that starts at `start`.
#[inline]
pub(super) fn read(memory: &Mapping, start: usize, into: &mut ViewMut<'_>, piece: Range<usize>) {
    match into.as_bytes_mut() {
        Some(bytes) => memory.read(start + piece.start, &mut bytes[piece]),
        None => staged(piece, &mut |offset, stage| {
            memory.read(start + offset, stage);
            into.unpack(offset, stage);
        }),
    }
}

#[inline(never)]
fn staged(range: Range<usize>, copy: &mut dyn FnMut(usize, &mut [u8])) {
    let mut stage = [0; STAGED_PIECE];
    for offset in range.clone().step_by(STAGED_PIECE) {
        copy(offset, &mut stage[..STAGED_PIECE.min(range.end - offset)]);
    }
}

/// A put or get that goes through the core.
struct Access<X> {
    span: Span,
    transfer: X,
    key: Key,
}

trait Transfer: Sink {
    fn step(&mut self, core: &mut Core, key: Key) -> Option<Result<()>>;
}

struct Put<'a>(View<'a>);

impl Sink for Put<'_> {}

impl Transfer for Put<'_> {
    fn step(&mut self, core: &mut Core, key: Key) -> Option<Result<()>> {
        core.step_put(key, &self.0)
    }
}

struct Get<'a>(ViewMut<'a>);

impl Sink for Get<'_> {
    fn destination(&mut self, _member: u32) -> Option<&mut dyn Destination> {
        Some(&mut self.0)
    }
}

impl Transfer for Get<'_> {
    fn step(&mut self, core: &mut Core, key: Key) -> Option<Result<()>> {
        core.step_get(key, &mut self.0)
    }
}

impl<X: Transfer> Sink for Access<X> {
    fn destination(&mut self, member: u32) -> Option<&mut dyn Destination> {
        self.transfer.destination(member)
    }
}

impl<X: Transfer> Operation for Access<X> {
    type Output = Result<()>;

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.key = core.post_access(self.span, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        self.transfer.step(core, self.key)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.remove_access(self.key);
    }
}

impl<T> Clone for Target<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Target<'_, T> {}

impl<T> fmt::Debug for Target<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut target = f.debug_struct("Target");
        target.field("rank", &self.part.peer.0).field("len", &self.part.len).finish()
    }
}
