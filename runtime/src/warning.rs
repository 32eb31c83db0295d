//! Warnings that reach the user whether or not the program has set up `tracing`.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use tracing::subscriber::NoSubscriber;

/// Reports to the `tracing` subscriber, or to standard error if there is none.
///
/// Warnings explain stalls and slow paths, so a program without a subscriber needs them too.
#[cold]
pub(crate) fn warn(message: impl Display) {
    if tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        // One write, so that the lines of several ranks do not interleave.
        let _ = std::io::stderr().write_all(format!("telpher: warning: {message}\n").as_bytes());
    } else {
        tracing::warn!(target: "telpher", "{message}");
    }
}

/// The warning that traffic between machines uses TCP although there is an RDMA device.
pub(crate) fn unused_device(why: &str) -> String {
    format!("an RDMA device goes unused: {why} (set TELPHER_TRANSPORT=tcp if that is intended)")
}

/// Limits warnings to one a minute, so that refused connections cannot flood the log.
#[derive(Default)]
pub(crate) struct Throttle {
    last: Option<Instant>,
    unreported: u64,
}

impl Throttle {
    const INTERVAL: Duration = Duration::from_secs(60);

    /// Returns the warning to log, with a count of those suppressed before it, or `None` to suppress it.
    pub fn admit(&mut self, warning: String, now: Instant) -> Option<String> {
        if self.last.is_some_and(|last| now - last < Self::INTERVAL) {
            self.unreported += 1;
            return None;
        }
        self.last = Some(now);
        Some(match self.take_unreported() {
            0 => warning,
            more => format!("{warning} (and {more} more since the last such warning)"),
        })
    }

    /// Returns and resets the number of warnings suppressed since the last one that was logged.
    pub fn take_unreported(&mut self) -> u64 {
        std::mem::take(&mut self.unreported)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_make_one_warning_a_minute_which_counts_the_rest() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        let admit = |second| throttle.admit("refused".into(), start + Duration::from_secs(second));
        assert_eq!(
            (0..100).filter_map(admit).collect::<Vec<_>>(),
            ["refused", "refused (and 59 more since the last such warning)"]
        );
    }
}
