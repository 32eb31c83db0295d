//! The clock of a timeline.
//!
//! Events are timed by the CPU's counter, which takes a third as long to read as the system's clock. Its rate is known
//! only roughly, so each batch is scaled to the system's clock, on which the ranks agree.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::event::Time;

/// Far above any error in the counter's rate.
const MAX_RATE: f64 = 2.0;

pub(super) struct Clock {
    counter: &'static quanta::Clock,
    start: u64,
    origin: Instant,
    /// Time that a test has made pass.
    #[cfg(test)]
    pub skipped: Duration,
}

/// Turns the times of a [`Clock`] into the system's.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    /// When the clock started.
    pub origin: Instant,
    rate: f64,
}

impl Clock {
    pub fn new() -> Self {
        static COUNTER: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);
        let counter = &*COUNTER;
        let (origin, start) = read_with_instant(|| counter.raw());
        Self {
            counter,
            start,
            origin,
            #[cfg(test)]
            skipped: Duration::ZERO,
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        let now = self.counter.delta_as_nanos(self.start, self.counter.raw());
        #[cfg(test)]
        let now = now + self.skipped.as_nanos() as Time;
        now
    }

    pub fn scale(&self) -> Scale {
        let (instant, time) = read_with_instant(|| self.now());
        let rate = (instant - self.origin).div_duration_f64(Duration::from_nanos(time.max(1)));
        // The counter may have been reset, as by a suspend.
        Scale { origin: self.origin, rate: rate.min(MAX_RATE) }
    }
}

impl Scale {
    /// Nanoseconds since the origin.
    pub fn apply(self, time: Time) -> Time {
        (time as f64 * self.rate) as Time
    }
}

/// Reads another clock together with the system's. It takes the closest of a few readings, since the thread may lose its
/// core in one.
pub(super) fn read_with_instant<T>(mut read: impl FnMut() -> T) -> (Instant, T) {
    let reading = |_| {
        let (before, value) = (Instant::now(), read());
        (before.elapsed(), before, value)
    };
    let (_, instant, value) = (0..8).map(reading).min_by_key(|it| it.0).expect("there are some");
    (instant, value)
}
