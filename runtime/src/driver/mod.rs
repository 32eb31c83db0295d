//! The tokio shell around the protocol: who polls, when to spin and when to sleep.
//!
//! The future that waits polls the transports itself, so a hot path has no hand-over between tasks or threads. It
//! spins for about a microsecond inside its poll, then across yields for as long as its [`WaitPolicy`] says, and then
//! parks. The endpoint's own [`task`] then takes over, and a [`progress_task`] on another thread does if the program
//! keeps the runtime from running. [`poll_state`] has the state machine that decides among the three.

#![deny(unsafe_code)]

pub(crate) mod blocking;
mod cork;
mod endpoint;
mod engine;
mod exit;
mod future;
mod hold;
mod home;
mod lock;
#[cfg(feature = "metrics")]
mod metrics;
mod outline;
mod poll_state;
mod progress_task;
mod progress_thread;
mod spin_history;
mod task;
mod trace;
mod until;
mod wait;
mod wait_policy;
mod watchdog;

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Waker};

use tokio::task::coop;

pub(crate) use endpoint::Endpoint;
pub(crate) use future::{OpFuture, OpFutureOn, OpProgress, Operation};
pub(crate) use hold::EndpointHold;
pub(crate) use lock::Lock;
pub(crate) use outline::{Boxed, Outline, SlowPath, outline_operations};
pub(crate) use wait_policy::WaitPolicy;

/// The bytes that count as one of the 128 units of a task's budget in tokio.
const COPIED_PER_UNIT: usize = 8 << 10;

/// Has the task polled again after its runtime has run other tasks and polled for I/O. Waking it directly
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
    if bytes >= COPIED_PER_UNIT {
        _ = (0..bytes / COPIED_PER_UNIT).all(|_| spend_budget());
    }
}

/// Counts copying against the task's budget, and yields if that is used up.
pub(crate) async fn pause_after_copying(bytes: usize) {
    if !try_charge(bytes) {
        charge_for_copying(bytes);
        coop::consume_budget().await;
    }
}

/// Charges the task's budget for an operation of `len` bytes that is about to take a fast path. Returns `false` if the
/// operation is long, or the budget is used up.
///
/// Such an operation takes some nanoseconds, so sixteen share a unit. With a unit each, yielding would
/// take a tenth of the time.
#[inline(always)]
pub(crate) fn try_charge(len: usize) -> bool {
    thread_local!(static UNCHARGED: Cell<usize> = const { Cell::new(0) });
    let cost = UNCHARGED.get() + COPIED_PER_UNIT / 16 + len.min(COPIED_PER_UNIT);
    let is_charged = cost < COPIED_PER_UNIT || len <= COPIED_PER_UNIT && spend_budget();
    if is_charged {
        UNCHARGED.set(if cost < COPIED_PER_UNIT { cost } else { 0 });
    }
    is_charged
}

/// Takes one unit of the task's budget. Returns `false`, and arranges nothing, if there is none.
fn spend_budget() -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    coop::has_budget_remaining()
        && coop::poll_proceed(cx).map(|unit| unit.made_progress()).is_ready()
}
