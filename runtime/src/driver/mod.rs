//! The tokio shell around the protocol: who polls, when to spin and when to sleep.
//!
//! The future that waits drives the transports itself, so a hot path has no hand-over between tasks
//! or threads. It looks for about a microsecond inside its poll, then across yields for the
//! endpoint's spin time, and then parks. One future at a time does so, the *poller*. The others park
//! at once, and the poller wakes them. Where ranks outnumber cores, or an answer is overdue, it offers its
//! core between looks.
//!
//! When there is no poller, the endpoint's own task takes over. It sleeps in one of two ways:
//!
//! - *armed*, on the transports' descriptors, with no timer;
//! - on *standby*, while futures are polling and peers need not pay for wake-ups. A timer then lets
//!   it notice that they have stopped, which they may do without being dropped.
//!
//! When the program keeps the runtime itself from running, a *deputy* on another thread serves the
//! rank's windows and makes its links. When the rank is used from another runtime, its task [moves](home).

#![deny(unsafe_code)]

mod driven;
mod endpoint;
mod exit;
mod home;
mod outline;
mod progress_thread;
mod service_thread;
mod task;
mod until;
mod wait_policy;
mod watchdog;

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Waker};

use tokio::task::coop;

pub(crate) use driven::{Driven, Operation};
pub(crate) use endpoint::Endpoint;
pub(crate) use outline::{Boxed, Outline, SlowPath, outline_operations};
pub(crate) use wait_policy::WaitPolicy;

/// The bytes that count as one of the 128 units of a task's budget.
const COPIED_PER_UNIT: usize = 8 << 10;

/// Has the task polled again after its runtime has run others and looked for I/O. Waking it directly
/// would let it run again before them.
fn yield_now(cx: &mut Context<'_>) {
    if pin!(tokio::task::yield_now()).poll(cx).is_ready() {
        cx.waker().wake_by_ref();
    }
}

/// Counts copying against the task's budget, so that a loop of operations that never wait still
/// yields after about a mebibyte.
#[inline]
pub(crate) fn charge_for_copying(bytes: usize) {
    _ = (0..bytes / COPIED_PER_UNIT).all(|_| spend_budget());
}

/// Counts copying against the task's budget, and yields if that is used up.
pub(crate) async fn pause_after_copying(bytes: usize) {
    if !may_go_on(bytes) {
        charge_for_copying(bytes);
        coop::consume_budget().await;
    }
}

/// Counts an operation of `len` bytes that is about to be done without waiting. Returns `false` if it
/// is long, or the task has had its share.
///
/// One takes some nanoseconds, so sixteen share a unit of the budget. With a unit each, yielding would
/// take a tenth of the time.
#[inline(always)]
pub(crate) fn may_go_on(len: usize) -> bool {
    thread_local!(static UNCHARGED: Cell<usize> = const { Cell::new(0) });
    let cost = UNCHARGED.get() + COPIED_PER_UNIT / 16 + len.min(COPIED_PER_UNIT);
    let may = cost < COPIED_PER_UNIT || len <= COPIED_PER_UNIT && spend_budget();
    if may {
        UNCHARGED.set(if cost < COPIED_PER_UNIT { cost } else { 0 });
    }
    may
}

/// Takes one unit of the task's budget. Returns `false`, and arranges nothing, if there is none.
fn spend_budget() -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    coop::has_budget_remaining()
        && coop::poll_proceed(cx).map(|unit| unit.made_progress()).is_ready()
}
