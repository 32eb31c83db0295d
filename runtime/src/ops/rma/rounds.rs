//! Batches that many tasks fill. The operations on one part that are sent together form a *round*, and each round has a
//! task that sends it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use telpher_datatype::{Plain, ViewMut, bytes_of};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::{BatchState, Locate, PartView};
use crate::protocol::{AccessDescriptor, AnySource};
use crate::{Error, Result};

/// The longest that operations are held back while more keep coming: a few round trips.
const DELAY: Duration = Duration::from_micros(50);

/// The state behind a [`SharedBatch`](crate::SharedBatch). Callers check their arguments first, so that a bad
/// operation opens no round.
pub(crate) struct Rounds<T, W> {
    /// The open round of each rank, so that a target that has stopped or died affects no other.
    open: Box<[Mutex<Option<Round<T>>>]>,
    /// The handle that keeps the window alive until every round has ended.
    pub window: W,
}

struct Round<T> {
    operations: BatchState<T>,
    /// How many operations have joined.
    joined: usize,
    /// Gives the results of the round's gets, once all of it has taken effect.
    outcome: future::Shared<BoxFuture<'static, Result<Arc<Vec<T>>>>>,
}

impl<T: Plain, W: Send + Sync + 'static> Rounds<T, W> {
    pub fn new(window: W, ranks: usize) -> Arc<Self> {
        Arc::new(Self { open: (0..ranks).map(|_| Mutex::default()).collect(), window })
    }

    /// A put or accumulate.
    pub async fn write(
        self: &Arc<Self>,
        view: PartView<'_, T>,
        access: AccessDescriptor<'_>,
        from: AnySource<'_>,
    ) -> Result<()> {
        let mut round = self.join(view).await;
        let (queues, mut done) = (&mut round.operations.queues, 0);
        if !from.as_bytes().is_some_and(|data| queues.try_add(view, &access, data, &mut done)) {
            queues.write(view.untyped(), access, done, from).await?;
        }
        let outcome = round.outcome.clone();
        drop(round);
        outcome.await.map(drop)
    }

    pub async fn get(
        self: &Arc<Self>,
        view: PartView<'_, T>,
        at: impl Locate,
        count: usize,
        mut into: ViewMut<'_>,
    ) -> Result<()> {
        let mut round = self.join(view).await;
        let values = round.operations.get(view, at, count).await?;
        let outcome = round.outcome.clone();
        drop(round);
        into.unpack(0, bytes_of(&outcome.await?[values]));
        Ok(())
    }

    /// Locks the open round of a part, and opens one if there is none.
    async fn join(self: &Arc<Self>, view: PartView<'_, T>) -> MappedMutexGuard<'_, Round<T>> {
        let (rank, endpoint) = (view.part.rank, &view.shared.endpoint);
        // Unconstrained, so that the first poll fixes the order.
        let open = tokio::task::coop::unconstrained(self.open[rank].lock()).await;
        let start = || {
            let task = endpoint.runtime().spawn(self.clone().send(rank));
            let outcome = task.map(|ended| ended.unwrap_or(Err(Error::RuntimeShutDown)));
            let operations = BatchState::new(endpoint.clone());
            Round { operations, joined: 0, outcome: outcome.boxed().shared() }
        };
        let mut round = MutexGuard::map(open, |open| open.get_or_insert_with(start));
        round.joined += 1;
        round
    }

    /// The task of one round. It sends the round once a yield brings no more operations, or after [`DELAY`].
    async fn send(self: Arc<Self>, rank: usize) -> Result<Arc<Vec<T>>> {
        let (start, mut seen) = (Instant::now(), 1);
        let mut round = loop {
            tokio::task::yield_now().await;
            let mut open = self.open[rank].lock().await;
            let joined = open.as_ref().expect("only its own task ends a round").joined;
            let is_due = std::mem::replace(&mut seen, joined) == joined || start.elapsed() >= DELAY;
            if let Some(round) = open.take_if(|_| is_due) {
                // The lock is still held, since the next round must not overtake this one.
                round.operations.queues.send().await;
                break round;
            }
        };
        round.operations.finish().await.map(Arc::new)
    }
}
