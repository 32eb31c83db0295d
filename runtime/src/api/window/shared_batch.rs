//! Batches that many tasks fill, and that leave by themselves.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use telpher_datatype::{Op, Plain, Reducible, bytes_of};
use tokio::sync::{Mutex, MutexGuard};

use super::{Batch, Fetched, Place, Window};
#[cfg(doc)]
use crate::Target;
use crate::{Error, Result, Values, ValuesMut};

/// The longest that operations are held back while more keep coming: a few round trips.
const DELAY: Duration = Duration::from_micros(50);

/// Sends the operations of many tasks together. It comes from [`Window::shared_batch`], and clones
/// are cheap.
///
/// Each operation means what it does on a [`Target`], and completes once it has taken effect. Those of
/// one batch on one part keep their order, but have none with those outside it. Each is held back until
/// the other tasks that are ready have had a turn, and then only while operations keep coming, for 50 µs at
/// most. So a lone one never waits for company. Those on a mapped part are done at once.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let ranks = telpher::in_process(2)?;
/// # let (table, _other) = tokio::try_join!(ranks[0].window::<u64>(0), ranks[1].window::<u64>(8))?;
/// use telpher::datatype::Op;
///
/// let batch = table.shared_batch();
/// let requests = (0..100).map(|number| {
///     let batch = batch.clone();
///     tokio::spawn(async move { batch.accumulate(1, number % 8, Op::Sum, &[1]).await })
/// });
/// for request in requests.collect::<Vec<_>>() {
///     request.await.expect("it does not panic")?;
/// }
/// assert_eq!(table.on(1)?.load(0).await?, 13);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
/// An operation that is dropped may be applied in part, or late, but before the next
/// [fence](Window::fence). Until its round has ended, it counts as a handle on the window.
pub struct SharedBatch<T: Plain>(Arc<Rounds<T>>);

struct Rounds<T: Plain> {
    window: Window<T>,
    /// By rank, so that a target that has stopped or died affects no other.
    open: Box<[Mutex<Option<Round<T>>>]>,
}

/// The operations on one part that leave together.
struct Round<T: Plain> {
    batch: Batch<T>,
    joined: usize,
    outcome: Outcome<T>,
}

type Outcome<T> = Shared<BoxFuture<'static, Result<Arc<Fetched<T>>>>>;

impl<T: Plain> Window<T> {
    /// A [`SharedBatch`], for many tasks to use at once.
    pub fn shared_batch(&self) -> SharedBatch<T> {
        let open = self.parts.parts.iter().map(|_| Mutex::default()).collect();
        SharedBatch(Arc::new(Rounds { window: self.clone(), open }))
    }
}

impl<T: Plain> SharedBatch<T> {
    /// [`Target::put`] on `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::put`].
    pub fn put<'b>(
        &self,
        rank: usize,
        at: impl Place,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.0.window.on(rank)?;
            if target.mapped().is_some() {
                return target.put(at, data).await;
            }
            target.put_span(&at, &data)?;
            let mut round = self.enter(rank).await;
            round.batch().put(rank, at, data).await?;
            round.leave().await.map(drop)
        }
    }

    /// [`Target::get`] on `rank`'s part, of whole values.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::get`].
    pub fn get<'b>(
        &self,
        rank: usize,
        at: impl Place,
        into: impl ValuesMut<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let mut into = into.into();
        async move {
            let (target, len) = (self.0.window.on(rank)?, into.len());
            target.get_span(&at, &into)?;
            // A layout that selects parts of values has no place among a batch's results.
            let count =
                len.checked_div(size_of::<T>()).filter(|count| count * size_of::<T>() == len);
            let (Some(count), true) = (count, target.mapped().is_none()) else {
                return target.get(at, into).await;
            };
            let mut round = self.enter(rank).await;
            let ticket = round.batch().get(rank, at, count).await?;
            into.unpack(0, bytes_of(round.leave().await?.get(&ticket)?));
            Ok(())
        }
    }

    /// Joins the open round for `rank`, or opens one. Callers check their arguments first, so that a
    /// bad operation opens none.
    async fn enter(&self, rank: usize) -> Joined<'_, T> {
        // Unconstrained, so that the first poll fixes the order.
        let mut open = tokio::task::coop::unconstrained(self.0.open[rank].lock()).await;
        let round = open.get_or_insert_with(|| {
            let runtime = self.0.window.parts.world.shared.endpoint.runtime();
            let task = runtime.spawn(self.0.clone().send(rank));
            let outcome = task.map(|ended| ended.unwrap_or(Err(Error::RuntimeShutDown)));
            Round { batch: self.0.window.batch(), joined: 0, outcome: outcome.boxed().shared() }
        });
        round.joined += 1;
        Joined(open)
    }
}

impl<T: Reducible> SharedBatch<T> {
    /// [`Target::accumulate`] on `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::accumulate`].
    pub fn accumulate<'b>(
        &self,
        rank: usize,
        at: impl Place,
        op: Op,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.0.window.on(rank)?;
            if target.mapped().is_some() {
                return target.accumulate(at, op, data).await;
            }
            target.accumulation(&at, op, &data)?;
            let mut round = self.enter(rank).await;
            round.batch().accumulate(rank, at, op, data).await?;
            round.leave().await.map(drop)
        }
    }

    /// [`Target::add_scaled`] on `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::add_scaled`].
    pub fn add_scaled<'b>(
        &self,
        rank: usize,
        at: impl Place,
        scale: T,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.0.window.on(rank)?;
            if target.mapped().is_some() {
                return target.add_scaled(at, scale, data).await;
            }
            target.accumulation(&at, Op::Sum, &data)?;
            let mut round = self.enter(rank).await;
            round.batch().add_scaled(rank, at, scale, data).await?;
            round.leave().await.map(drop)
        }
    }
}

/// A round that is open, and that this operation has to itself.
struct Joined<'a, T: Plain>(MutexGuard<'a, Option<Round<T>>>);

impl<T: Plain> Joined<'_, T> {
    fn round(&mut self) -> &mut Round<T> {
        self.0.as_mut().expect("only its own task ends a round")
    }

    fn batch(&mut self) -> &mut Batch<T> {
        &mut self.round().batch
    }

    fn leave(mut self) -> Outcome<T> {
        self.round().outcome.clone()
    }
}

impl<T: Plain> Rounds<T> {
    /// The task of one round.
    async fn send(self: Arc<Self>, rank: usize) -> Result<Arc<Fetched<T>>> {
        let (start, mut seen) = (Instant::now(), 1);
        let round = loop {
            tokio::task::yield_now().await;
            let mut open = Joined(self.open[rank].lock().await);
            let joined = open.round().joined;
            if std::mem::replace(&mut seen, joined) == joined || start.elapsed() >= DELAY {
                // Before the next round can open, which must not overtake this one.
                open.batch().send().await;
                if let Some(round) = open.0.take() {
                    break round;
                }
            }
        };
        round.batch.finish().await.map(Arc::new)
    }
}

impl<T: Plain> Clone for SharedBatch<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Plain> fmt::Debug for SharedBatch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBatch").field("window", &self.0.window).finish_non_exhaustive()
    }
}
