//! Many small operations, collected into few messages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fmt, io, mem};

use telpher_datatype::{Op, Plain, Reducible, Signature, View, bytes_of_mut};
use tokio::task::coop;

use super::mapped::{Mapped, Patience, perform};
use super::scaled::Scaled;
use super::target::{NO_DATA, nowhere};
use super::{Place, Target, Window};
use crate::driver::{Driven, Endpoint, Operation};
use crate::memory::{Verb, zeroed};
use crate::protocol::{Core, Destination, Key, Pause, Sink, Source, Span, WaiterId};
use crate::{Error, Result};

/// Each operation counts as its length and this much more.
const OPERATION_COST: usize = 128;

/// How much of that makes one unit of the task's budget, so that a loop yields after 8,192 small ones.
const COST_PER_UNIT: usize = 8 << 10;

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
///     batch.accumulate(0, bin, Op::Sum, &[1u64]).await?;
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

/// What the core holds for a batch.
#[derive(Default)]
struct Lots {
    /// By rank. A mapped part has none until its first accumulate.
    by_rank: Vec<Option<Lot>>,
    cost: usize,
}

#[derive(Clone, Copy)]
struct Lot {
    key: Key,
    /// The bytes that its gets have asked for.
    asked: usize,
    /// The caller has been given its error.
    has_failed: bool,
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
    /// Adds a [`put`](Target::put) to `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::put`]. After a bad argument the batch can go on.
    #[inline]
    pub fn put<'b>(
        &mut self,
        rank: usize,
        at: impl Place,
        data: impl Into<View<'b>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.window.on(rank)?;
            let span = target.span(&at, Verb::Put, data.signature(), data.len())?;
            match self.lots.bypass(target) {
                Some(mapped) => self.lots.copy(mapped, &span, &data, &mut nowhere()).await,
                None => self.lots.add(&target.shared.endpoint, &span, &data).await,
            }
        }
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
        let span = target.span(&at, Verb::Get, found, len)?;

        let all = &mut self.fetched.values;
        let no_memory =
            |_| Error::system(format!("hold {count} values"), io::ErrorKind::OutOfMemory);
        all.try_reserve(count).map_err(no_memory)?;
        let values = all.len()..all.len() + count;
        all.resize(values.end, zeroed());
        if let Some(mapped) = self.lots.bypass(target) {
            let mut into = bytes_of_mut(&mut all[values.clone()]);
            self.lots.copy(mapped, &span, &NO_DATA, &mut into).await?;
        } else if len > 0 {
            let start = self.lots.get(rank).map_or(0, |lot| lot.asked);
            self.lots.add(&target.shared.endpoint, &span, &NO_DATA).await?;
            self.awaited.push(Awaited { rank, start, values: values.clone() });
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
        self.send().await;
        let endpoint = &self.window.parts.world.shared.endpoint;
        for lot in self.lots.by_rank.iter().flatten() {
            Driven::new(endpoint, Wait { key: lot.key, is_over: Core::is_lot_settled }).await;
        }
        // Whatever this rank reads next, mapped targets can already see the data.
        fence(Ordering::SeqCst);

        let finish = |lot: Option<Lot>| match lot {
            Some(lot) => endpoint.with(|core| core.finish_lot(lot.key)),
            None => Ok(Vec::new()),
        };
        let answers: Vec<_> = self.lots.by_rank.drain(..).map(finish).collect();
        let answers = answers.into_iter().collect::<Result<Vec<_>>>()?;
        for Awaited { rank, start, values } in self.awaited.drain(..) {
            let into = bytes_of_mut(&mut self.fetched.values[values]);
            into.copy_from_slice(&answers[rank][start..][..into.len()]);
        }
        Ok(Fetched { values: mem::take(&mut self.fetched.values), ..self.fetched })
    }

    /// Sends the buffers that are partly full.
    pub(super) async fn send(&mut self) {
        let endpoint = &self.window.parts.world.shared.endpoint;
        for &Lot { key, .. } in self.lots.by_rank.iter().flatten() {
            let mut patience = Patience::default();
            while let Some(pause) = endpoint.with(|core| core.send_lot(key, patience.is_over())) {
                sit_out(pause, endpoint, key, &mut patience).await;
            }
        }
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
        data: impl Into<View<'b>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.window.on(rank)?;
            self.lots
                .add(&target.shared.endpoint, &target.accumulation(&at, op, &data)?, &data)
                .await
        }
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
        data: impl Into<View<'b>>,
    ) -> impl Future<Output = Result<()>> + Send {
        let scaled = Scaled::new(data.into(), scale);
        async move {
            let (target, scaled) = (self.window.on(rank)?, scaled?);
            let span = target.accumulation(&at, Op::Sum, &scaled.data)?;
            self.lots.add(&target.shared.endpoint, &span, &scaled).await
        }
    }
}

impl Lots {
    #[inline]
    fn get(&self, rank: usize) -> Option<&Lot> {
        self.by_rank.get(rank)?.as_ref()
    }

    /// The target's memory, if a put or get can go straight there and overtake nothing.
    #[inline(always)]
    fn bypass<'a, T: Plain>(&self, target: Target<'a, T>) -> Option<Mapped<'a>> {
        target.mapped().filter(|_| self.get(target.part.peer.index()).is_none())
    }

    /// Counts an operation, and says whether it is time to look at the task's budget.
    #[inline(always)]
    fn is_charged(&mut self, len: usize) -> bool {
        self.cost = self.cost.saturating_add(OPERATION_COST + len);
        self.cost >= COST_PER_UNIT && mem::take(&mut self.cost) > 0
    }

    #[inline(always)]
    async fn copy(
        &mut self,
        mapped: Mapped<'_>,
        span: &Span<'_>,
        from: &impl Source,
        into: &mut impl Destination,
    ) -> Result<()> {
        if self.is_charged(span.len) {
            return mapped.copy(span, from, into).await;
        }
        mapped.check_open(span)?;
        perform(mapped.memory, span, 0..span.len, from, into)
    }

    #[inline(always)]
    async fn add(
        &mut self,
        endpoint: &Endpoint,
        span: &Span<'_>,
        from: &impl Source,
    ) -> Result<()> {
        if self.is_charged(span.len) {
            coop::consume_budget().await;
        }
        let rank = span.peer.index();
        if self.by_rank.len() <= rank {
            self.by_rank.resize(rank + 1, None);
        }
        let lot = self.by_rank[rank].get_or_insert_with(|| {
            let key = endpoint.with(|core| core.open_lot(span.peer, span.window));
            Lot { key, asked: 0, has_failed: false }
        });
        let (mut done, mut patience) = (0, Patience::default());
        loop {
            let (before, insists) = (done, patience.is_over());
            let filled =
                endpoint.with(|core| core.fill_lot(lot.key, span, &mut done, from, insists));
            lot.asked += (done - before) * span.verb.fetches();
            lot.has_failed |= filled.is_err();
            let Some(pause) = filled? else { return Ok(()) };
            if done > before {
                patience = Patience::default();
            }
            sit_out(pause, endpoint, lot.key, &mut patience).await;
        }
    }
}

async fn sit_out(pause: Pause, endpoint: &Endpoint, key: Key, patience: &mut Patience) {
    match pause {
        Pause::Fuel => tokio::task::yield_now().await,
        Pause::Latch => patience.wait().await,
        Pause::Room => Driven::new(endpoint, Wait { key, is_over: Core::lot_has_room }).await,
    }
}

/// A wait for something to become of a lot.
struct Wait {
    key: Key,
    is_over: fn(&mut Core, Key) -> bool,
}

impl Sink for Wait {}

impl Operation for Wait {
    type Output = ();

    fn attempt(&mut self, core: &mut Core) -> Option<()> {
        (self.is_over)(core, self.key).then_some(())
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        core.watch_lot(self.key, Some(waiter.into()));
    }

    fn step(&mut self, core: &mut Core) -> Option<()> {
        self.attempt(core).inspect(|()| self.cancel(core))
    }

    fn cancel(&mut self, core: &mut Core) {
        core.watch_lot(self.key, None);
    }
}

impl<T: Plain> Drop for Batch<T> {
    fn drop(&mut self) {
        for lot in self.lots.by_rank.iter().flatten() {
            let endpoint = &self.window.parts.world.shared.endpoint;
            endpoint.tidy(|core| core.abandon_lot(lot.key, !lot.has_failed));
        }
    }
}

impl<T: Plain> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("window", &self.window).finish_non_exhaustive()
    }
}
