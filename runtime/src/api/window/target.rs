//! One part of a window, with its puts and gets.

use std::fmt;
use std::marker::PhantomData;

use telpher_datatype::{Plain, Signature, View, ViewMut};

use super::{Part, Place};
use crate::api::receiving::Receive;
use crate::api::sending::Send as Sending;
use crate::driver::Driven;
use crate::memory::Opcode;
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::protocol::{AccessPath, Context, MatchHeader, Pattern, SendDescriptor};
#[cfg(doc)]
use crate::{Error, Window};
use crate::{Result, Status, Values, ValuesMut};

/// The data of an access that sends none.
pub(super) const NO_DATA: &[u8] = &[];

/// The destination of an access that fetches nothing.
#[inline(always)]
pub(super) fn nowhere() -> &'static mut [u8] {
    &mut []
}

/// One rank's part of a [`Window`], from [`Window::on`], or a peer's region, from
/// [`RemoteRegion::target`](crate::RemoteRegion::target).
///
/// | To | Use |
/// | --- | --- |
/// | copy | [`put`](Self::put), [`put_notify`](Self::put_notify), [`get`](Self::get) |
/// | combine arrays atomically | [`accumulate`](Self::accumulate), [`add_scaled`](Self::add_scaled), [`get_accumulate`](Self::get_accumulate), [`get_atomic`](Self::get_atomic) |
/// | update one value atomically | [`fetch_add`](Self::fetch_add), [`fetch_and_op`](Self::fetch_and_op), [`swap`](Self::swap), [`compare_and_swap`](Self::compare_and_swap), [`load`](Self::load) |
/// | keep others out | [`lock`](Self::lock), [`lock_shared`](Self::lock_shared) |
///
/// Every operation completes once it has taken effect at the target, which need not be awaiting
/// anything.
pub struct Target<'a, T> {
    pub(super) shared: &'a Shared,
    pub(super) part: &'a Part,
    pub(super) base: usize,
    element: PhantomData<T>,
}

impl<'a, T: Plain> Target<'a, T> {
    #[inline]
    pub(super) fn new(shared: &'a Shared, part: &'a Part, base: usize) -> Self {
        Self { shared, part, base, element: PhantomData }
    }

    /// A copy for a future to hold. If that is moved in whole, the compiler may copy the future's unused state
    /// along with it, which doubles the time of a short access.
    #[inline(always)]
    pub(super) fn by_fields(self) -> Self {
        Self::new(self.shared, self.part, self.base)
    }

    /// The rank that holds this part.
    pub fn rank(self) -> usize {
        self.part.rank
    }

    /// The number of values in this part.
    #[inline]
    pub fn len(self) -> usize {
        self.part.len.saturating_sub(self.base).checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// Whether this part has no values.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Writes `data` to a [`Place`], and completes once it is visible at the target.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u32>(8).await?;
    /// window.on(0)?.put(2, &[7, 8]).await?;
    ///
    /// let mut values = [0u32; 3];
    /// window.on(0)?.get(1, &mut values).await?;
    /// assert_eq!(values, [0, 7, 8]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - [`Error::OutOfBounds`] or [`Error::WindowType`], before anything is sent.
    /// - [`Error::Datatype`] likewise, if the place's layout overlaps itself, or differs from the data
    ///   in length or type.
    /// - [`Error::PeerLost`] or [`Error::PeerClosed`] if the target has gone.
    ///
    /// # Cancel safety
    /// A put that is dropped may be applied in part, or late, but before the next
    /// [fence](Window::fence).
    #[inline]
    pub fn put<'b>(
        self,
        at: impl Place,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (target, data) = (self.by_fields(), data.into());
        async move {
            if target.try_put(&at, &data).is_some() {
                return Ok(());
            }
            target.untyped().transfer(&target.put_span(&at, &data)?, &data, &mut nowhere()).await
        }
    }

    /// Fills `into` with the values at a [`Place`]. See [`put`](Self::put) for an example.
    ///
    /// # Errors
    /// As [`put`](Self::put), but the place's layout may overlap itself.
    ///
    /// # Cancel safety
    /// A get that is dropped may have filled part of `into`, and does not touch it again.
    #[inline]
    pub fn get<'b>(
        self,
        at: impl Place,
        into: impl ValuesMut<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (target, mut into) = (self.by_fields(), into.into());
        async move {
            if target.try_get(&at, &mut into).is_some() {
                return Ok(());
            }
            target.untyped().transfer(&target.get_span(&at, &into)?, &NO_DATA, &mut into).await
        }
    }

    /// As [`put`](Self::put), and has the target's [`Window::notified`] complete with `tag` once the
    /// data is there.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (zero, one) = tokio::try_join!(ranks[0].window::<u8>(0), ranks[1].window::<u8>(9))?;
    /// zero.on(1)?.put_notify(0, "ready", 7).await?;
    ///
    /// assert_eq!(one.notified(7).await?.source(), 0);
    /// let mut text = [0u8; 5];
    /// one.read(0, &mut text)?;
    /// assert_eq!(&text, b"ready");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`put`](Self::put).
    ///
    /// # Cancel safety
    /// As [`put`](Self::put). If the notification arrives, all of the data has.
    pub fn put_notify<'b>(
        self,
        at: impl Place,
        data: impl Values<'b, T>,
        tag: u64,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let span = self.put_span(&at, &data)?;
            let way @ AccessPath::Device(_) = self.way(&span) else {
                self.untyped().transfer(&span, &data, &mut nowhere()).await?;
                return self.notify(tag).await;
            };
            // A frame does not overtake the device's writes, which saves a round trip.
            let into = &mut nowhere();
            let mut put = self.untyped().start(&span, way, 0, &data, into);
            put.issue().await?;
            self.notify(tag).await?;
            put.finish().await
        }
    }

    #[inline(always)]
    fn try_put(self, at: &impl Place, data: &View<'_>) -> Option<()> {
        let span = self.plain_span(at, Opcode::Put, data.signature(), data.len(), 1)?;
        self.try_now(&span, data.as_bytes()?, &mut [])
    }

    #[inline(always)]
    fn try_get(self, at: &impl Place, into: &mut ViewMut<'_>) -> Option<()> {
        let span = self.plain_span(at, Opcode::Get, into.signature(), into.len(), 1)?;
        self.try_now(&span, &[], into.as_bytes_mut()?)
    }

    async fn notify(self, tag: u64) -> Result<()> {
        let context = Context::notifications(self.part.id);
        let (peer, label) =
            (self.part.peer, MatchHeader { context, tag, signature: Signature::BYTES, total: 0 });
        let parcel = SendDescriptor { peer, label, len: 0, synchronous: false, replayable: true };
        Driven::new(&self.shared.endpoint, Sending::new(parcel, View::from(NO_DATA))).await
    }

    /// Waits for a notification to this part, which is this rank's.
    pub(super) async fn notification(
        self,
        source: Option<PeerId>,
        tag: Option<u64>,
    ) -> Result<Status> {
        let pattern = Pattern { context: Context::notifications(self.part.id), source, tag };
        Driven::new(&self.shared.endpoint, Receive::new(pattern, ViewMut::from(nowhere()))).await
    }
}

impl<T> Clone for Target<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Target<'_, T> {}

impl<T: Plain> fmt::Debug for Target<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("rank", &self.part.rank).field("len", &self.len()).finish()
    }
}
