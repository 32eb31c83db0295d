//! Keeps one rank's accumulates and atomics on one part in the order of their first polls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tokio::sync::Mutex;
use tokio::task::coop;

/// A fair lock. An update holds it until all of the update has been applied or sent. An update that completes within
/// its first poll may skip the lock, if the lock [is free](Self::is_free).
#[derive(Default)]
pub(crate) struct UpdateOrder {
    /// How many updates hold the lock or wait for it.
    contenders: AtomicUsize,
    queue: Mutex<()>,
}

impl UpdateOrder {
    #[inline]
    pub fn is_free(&self) -> bool {
        self.contenders.load(Acquire) == 0
    }

    /// Returns a guard. The first poll joins the queue, even if the task has used up its budget.
    pub async fn lock(&self) -> impl Sized {
        self.contenders.fetch_add(1, Relaxed);
        let contender = scopeguard::guard((), |()| _ = self.contenders.fetch_sub(1, Release));
        (coop::unconstrained(self.queue.lock()).await, contender)
    }
}
