//! Timers for waiting on other processes.
//!
//! They use the real clock. Tokio's clock can be paused, and then jumps to the next timer whenever the runtime is idle,
//! which would time out a peer that is merely slow.

#![forbid(unsafe_code)]

use std::io;
use std::time::{Duration, Instant};

pub(crate) use futures_timer::Delay as Sleep;
use rustix::time::{ClockId, clock_gettime};

pub(crate) fn sleep(time: Duration) -> Sleep {
    Sleep::new(time)
}

pub(crate) fn sleep_until(deadline: Instant) -> Sleep {
    sleep(deadline.saturating_duration_since(Instant::now()))
}

/// Runs `future`, and fails with [`io::ErrorKind::TimedOut`] after `limit`.
pub(crate) async fn timeout<F: Future>(limit: Duration, future: F) -> io::Result<F::Output> {
    tokio::select! {
        biased;
        output = future => Ok(output),
        () = async { sleep(limit).await } => Err(io::ErrorKind::TimedOut.into()),
    }
}

pub(crate) async fn timeout_at<F: Future>(deadline: Instant, future: F) -> io::Result<F::Output> {
    timeout(deadline.saturating_duration_since(Instant::now()), future).await
}

/// The time on a clock that all processes of this machine share.
pub(crate) fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}
