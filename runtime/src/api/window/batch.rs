//! Many small operations, collected into few messages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fmt, io, mem};

use telpher_datatype::{Op, Plain, Reducible, Signature, bytes_of_mut, zeroed_vec};

use super::eager::Eager;
use super::lots::Lots;
use super::scaled::Scaled;
use super::target::NO_DATA;
use super::{Place, Window};
#[cfg(doc)]
use crate::Target;
use crate::driver::pause_after_copying;
use crate::memory::{Opcode, zeroed};
use crate::{Error, Result, Values};

/// Small puts, gets and accumulates that travel together, from [`Window::batch`].
///
/// Data is copied in, so an operation's future completes at once unless the batch has to wait for
/// room. Full buffers leave by themselves, and [`finish`](Self::finish) completes everything. One batch
/// may mix kinds and targets. Its operations on one part take effect in the order in which they were
/// added, but in no particular order with those outside it.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// use telpher::datatype::Op;
///
/// let table = world.window::<u64>(100).await?;
/// let mut batch = table.batch();
/// for bin in [3, 41, 3] {
///     batch.accumulate(0, bin, Op::Sum, &[1]).await?;
/// }
/// let ticket = batch.get(0, 3, 2).await?;
///
/// let fetched = batch.finish().await?;
/// assert_eq!(fetched.get(&ticket)?, [2, 0]);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
/// A batch that is dropped unfinished is still sent, and takes effect by the next
/// [fence](Window::fence) or [close](crate::Communicator::close). Only its gets' results are lost. If it
/// cannot be delivered, there is a warning, and `close` returns [`Error::Undelivered`].
///
/// An operation whose own future is dropped may have been added in part.
#[must_use = "a batch holds back its last operations until it is finished or dropped"]
pub struct Batch<T: Plain> {
    window: Window<T>,
    lots: Lots,
    fetched: Fetched<T>,
    /// The gets whose values are still to come.
    awaited: Vec<Awaited>,
}

struct Awaited {
    rank: usize,
    /// Among the bytes that the rank's lot fetches.
    start: usize,
    values: Range<usize>,
}

/// Names the values of one [`Batch::get`].
#[derive(Clone, Debug)]
pub struct Ticket {
    batch: u64,
    values: Range<usize>,
}

/// The values that the gets of a [`Batch`] have brought.
#[derive(Clone, Debug)]
pub struct Fetched<T> {
    batch: u64,
    values: Vec<T>,
}

impl<T> Fetched<T> {
    /// The values of the get that gave `ticket`.
    ///
    /// # Errors
    /// [`Error::ForeignTicket`] if that was another batch's.
    pub fn get(&self, ticket: &Ticket) -> Result<&[T]> {
        let values = self.values.get(ticket.values.clone());
        values.filter(|_| ticket.batch == self.batch).ok_or(Error::ForeignTicket)
    }
}

impl<T: Plain> Window<T> {
    /// An empty [`Batch`], for one task to fill.
    pub fn batch(&self) -> Batch<T> {
        static BATCHES: AtomicU64 = AtomicU64::new(0);
        let fetched =
            Fetched { batch: BATCHES.fetch_add(1, Ordering::Relaxed), values: Vec::new() };
        Batch { window: self.clone(), lots: Lots::default(), fetched, awaited: Vec::new() }
    }
}

impl<T: Plain> Batch<T> {
    /// The values of a get that are zeroed or copied between looks at the task's budget.
    const PIECE: usize = (256 << 10) / (size_of::<T>() + 1) + 1;

    /// Adds a [`put`](Target::put) to `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::put`]. After a bad argument the batch can go on.
    #[inline]
    pub fn put<'b>(
        &mut self,
        rank: usize,
        at: impl Place,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        Eager::new(
            (self, at, data.into(), 0),
            #[inline(always)]
            move |(batch, at, data, done)| {
                let target = batch.window.target(rank)?;
                let span = target.plain_span(at, Opcode::Put, data.signature(), data.len(), 1)?;
                batch.lots.try_add(target, &span, data.as_bytes()?, done).then_some(())
            },
            move |(batch, at, data, done)| async move {
                let target = batch.window.on(rank)?;
                batch.lots.write(target.untyped(), target.put_span(&at, &data)?, done, &data).await
            },
        )
    }

    /// Adds a [`get`](Target::get) of `count` values from `rank`'s part. The ticket finds them among
    /// what [`finish`](Self::finish) returns.
    ///
    /// # Errors
    /// As [`put`](Self::put), and [`Error::System`] if there is no memory for the values.
    pub async fn get(&mut self, rank: usize, at: impl Place, count: usize) -> Result<Ticket> {
        let target = self.window.on(rank)?;
        // Of a layout, whatever fields it selects.
        let found = at.split().1.map_or(Signature::of::<T>(), |layout| layout.signature());
        let len = count.checked_mul(size_of::<T>());
        let len = len.ok_or_else(|| target.out_of_bounds(at.split().0, count))?;
        let span = target.span(&at, Opcode::Get, found, len, 1)?;

        let no_memory =
            || Error::system(format!("hold {count} values"), io::ErrorKind::OutOfMemory);
        let all = &mut self.fetched.values;
        all.try_reserve(count).map_err(|_| no_memory())?;
        let values = all.len()..all.len() + count;
        if size_of::<T>() == 0 {
            // Any number of those is made at once.
            *all = zeroed_vec(values.end).ok_or_else(no_memory)?;
        }
        while all.len() < values.end {
            let more = (values.end - all.len()).min(Self::PIECE);
            all.resize(all.len() + more, zeroed());
            pause_after_copying(more * size_of::<T>()).await;
        }
        if let Some(mapped) = self.lots.bypass(target) {
            mapped.copy(&span, &NO_DATA, &mut bytes_of_mut(&mut all[values.clone()])).await?;
        } else {
            let key = self.lots.open(target);
            let start = target.shared.endpoint.with(|core| core.reserve_results(key, len));
            let start = start.ok_or_else(no_memory)?;
            self.lots.add(target.untyped(), &span, 0, &NO_DATA).await?;
            self.awaited.extend((len > 0).then(|| Awaited { rank, start, values: values.clone() }));
        }
        Ok(Ticket { batch: self.fetched.batch, values })
    }

    /// Sends what is left, and completes once every operation has taken effect.
    ///
    /// # Errors
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if a target went before it had confirmed its
    /// operations. Those on other ranks have taken effect all the same.
    ///
    /// # Cancel safety
    /// Dropping the future is dropping the batch.
    pub async fn finish(mut self) -> Result<Fetched<T>> {
        let answers = self.lots.finish(&self.window.parts.world.shared.endpoint).await?;
        // Whatever this rank reads next, mapped targets can already see the data.
        fence(Ordering::SeqCst);
        for Awaited { rank, mut start, values } in self.awaited.drain(..) {
            for into in self.fetched.values[values].chunks_mut(Self::PIECE).map(bytes_of_mut) {
                into.copy_from_slice(&answers[rank][start..][..into.len()]);
                start += into.len();
                pause_after_copying(into.len()).await;
            }
        }
        Ok(Fetched { values: mem::take(&mut self.fetched.values), ..self.fetched })
    }

    /// Collects its operations on mapped parts too, as it does once it has found a latch taken.
    #[cfg(feature = "test-hooks")]
    #[doc(hidden)]
    pub fn as_if_contended(mut self) -> Self {
        for rank in 0..self.window.parts.parts.len() {
            self.window.on(rank).into_iter().for_each(|target| _ = self.lots.open(target));
        }
        self
    }

    /// Sends the buffers that are partly full.
    pub(super) async fn send(&self) {
        self.lots.send(&self.window.parts.world.shared.endpoint).await;
    }
}

impl<T: Reducible> Batch<T> {
    /// Adds an [`accumulate`](Target::accumulate) to `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::accumulate`]. After a bad argument the batch can go on.
    #[inline]
    pub fn accumulate<'b>(
        &mut self,
        rank: usize,
        at: impl Place,
        op: Op,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        Eager::new(
            (self, at, data.into(), 0),
            #[inline(always)]
            move |(batch, at, data, done)| {
                let target = batch.window.target(rank)?;
                let span = target.plain_accumulation(at, op, data)?;
                batch.lots.try_add(target, &span, data.as_bytes()?, done).then_some(())
            },
            move |(batch, at, data, done)| async move {
                let target = batch.window.on(rank)?;
                batch
                    .lots
                    .write(target.untyped(), target.accumulation(&at, op, &data)?, done, &data)
                    .await
            },
        )
    }

    /// Adds an [`add_scaled`](Target::add_scaled) to `rank`'s part.
    ///
    /// # Errors
    /// As [`accumulate`](Self::accumulate).
    pub fn add_scaled<'b>(
        &mut self,
        rank: usize,
        at: impl Place,
        scale: T,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let scaled = Scaled::new(data.into(), scale);
        async move {
            let (target, scaled) = (self.window.on(rank)?, scaled?);
            let span = target.accumulation(&at, Op::Sum, &scaled.data)?;
            self.lots.write(target.untyped(), span, 0, &scaled).await
        }
    }
}

impl<T: Plain> Drop for Batch<T> {
    fn drop(&mut self) {
        self.lots.abandon(&self.window.parts.world.shared.endpoint);
    }
}

impl<T: Plain> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("window", &self.window).finish_non_exhaustive()
    }
}
