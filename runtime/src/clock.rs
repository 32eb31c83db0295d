//! Time limits on other processes.
//!
//! They run on the real clock. Tokio's may be paused, and then jumps to the next timer whenever the runtime is idle.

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

/// The error is of the kind `TimedOut`.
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
