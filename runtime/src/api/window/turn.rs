//! The order of one rank's accumulates and atomics on one part.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::coop;

/// An operation that is done within its first poll needs no turn, if nobody has one or waits for one.
/// Any other holds one until all of it has been done or sent.
#[derive(Default)]
pub(super) struct Turn {
    wanted: AtomicUsize,
    queue: Mutex<()>,
}

pub(super) struct Held<'a> {
    _queue: MutexGuard<'a, ()>,
    _wanted: Wanted<'a>,
}

struct Wanted<'a>(&'a AtomicUsize);

impl Turn {
    #[inline]
    pub fn is_free(&self) -> bool {
        self.wanted.load(Acquire) == 0
    }

    /// The first poll takes a place in the queue, even if the task has used up its budget.
    pub async fn take(&self) -> Held<'_> {
        self.wanted.fetch_add(1, Relaxed);
        let wanted = Wanted(&self.wanted);
        Held { _queue: coop::unconstrained(self.queue.lock()).await, _wanted: wanted }
    }
}

impl Drop for Wanted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}
