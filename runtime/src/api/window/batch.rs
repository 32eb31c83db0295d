//! Many small operations, collected into few messages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use telpher_datatype::{Op, Plain, Reducible};

use super::{Place, Target, Window, impl_debug};
use crate::memory::Opcode;
use crate::ops::rma::{BatchState, FastFirst, Scaled};
use crate::{Error, Result, Values};

/// Small puts, gets and accumulates that travel together, from [`Window::batch`].
///
/// Data is copied in, so an operation's future completes at once unless the batch has to wait for
/// room. Full buffers are sent automatically, and [`finish`](Self::finish) completes everything. One batch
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
/// [fence](Window::fence) or [close](crate::Communicator::close). Only the results of its gets are lost. If it
/// cannot be delivered, there is a warning, and `close` returns [`Error::Undelivered`].
///
/// An operation whose own future is dropped may have been added in part.
#[must_use = "a batch holds back its last operations until it is finished or dropped"]
pub struct Batch<T: Plain> {
    /// Dropped before `window`, so that unfinished operations are sent before the parts are released.
    pub(crate) operations: BatchState<T>,
    pub(crate) window: Window<T>,
    /// Tells this batch's tickets from those of others.
    id: u64,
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
    /// [`Error::ForeignTicket`] if the ticket is from another batch.
    pub fn get(&self, ticket: &Ticket) -> Result<&[T]> {
        let values = self.values.get(ticket.values.clone());
        values.filter(|_| ticket.batch == self.batch).ok_or(Error::ForeignTicket)
    }
}

impl<T: Plain> Window<T> {
    /// An empty [`Batch`], for one task to fill.
    pub fn batch(&self) -> Batch<T> {
        static BATCHES: AtomicU64 = AtomicU64::new(0);
        let operations = BatchState::new(self.state.comm.shared.endpoint.clone());
        Batch { operations, window: self.clone(), id: BATCHES.fetch_add(1, Ordering::Relaxed) }
    }
}

impl<T: Plain> Batch<T> {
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
        FastFirst::new(
            (self, at, data.into(), 0),
            #[inline(always)]
            move |(batch, at, data, done)| {
                let view = batch.window.view_of(rank)?;
                let access = view.check_plain(at, Opcode::Put, data.signature(), data.len(), 1)?;
                batch.operations.queues.try_add(view, &access, data.as_bytes()?, done).then_some(())
            },
            move |(batch, at, data, done)| async move {
                let view = batch.window.on(rank)?.0;
                let access = view.check_put(&at, &data)?;
                batch.operations.queues.write(view.untyped(), access, done, &data).await
            },
        )
    }

    /// Adds a [`get`](Target::get) of `count` values from `rank`'s part. The ticket finds them among
    /// what [`finish`](Self::finish) returns.
    ///
    /// # Errors
    /// As [`put`](Self::put), and [`Error::System`] if there is no memory for the values.
    pub async fn get(&mut self, rank: usize, at: impl Place, count: usize) -> Result<Ticket> {
        let Target(view) = self.window.on(rank)?;
        let values = self.operations.get(view, at, count).await?;
        Ok(Ticket { batch: self.id, values })
    }

    /// Sends what is left, and completes once every operation has taken effect.
    ///
    /// # Errors
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if a target closed or died before it had confirmed its
    /// operations. The operations on other ranks have taken effect all the same.
    ///
    /// # Cancel safety
    /// Dropping the future is dropping the batch.
    pub async fn finish(mut self) -> Result<Fetched<T>> {
        Ok(Fetched { batch: self.id, values: self.operations.finish().await? })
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
        FastFirst::new(
            (self, at, data.into(), 0),
            #[inline(always)]
            move |(batch, at, data, done)| {
                let view = batch.window.view_of(rank)?;
                let access = view.check_plain_accumulate(at, op, data)?;
                batch.operations.queues.try_add(view, &access, data.as_bytes()?, done).then_some(())
            },
            move |(batch, at, data, done)| async move {
                let view = batch.window.on(rank)?.0;
                let access = view.check_accumulate(&at, op, &data)?;
                batch.operations.queues.write(view.untyped(), access, done, &data).await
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
            let (view, scaled) = (self.window.on(rank)?.0, scaled?);
            let access = view.check_accumulate(&at, Op::Sum, &scaled.data)?;
            self.operations.queues.write(view.untyped(), access, 0, &scaled).await
        }
    }
}

impl_debug!([T: Plain] Batch<T>, |batch| Batch { window: batch.window, .. });
