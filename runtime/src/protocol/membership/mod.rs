//! Who is there: the ranks of a job that have gone, the clients of a listener, and the links that are slow to close.

mod connections;
mod linger;
mod ring;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub(crate) use self::connections::{Connections, Session};
pub(crate) use self::linger::Linger;
pub(crate) use self::ring::{Fate, Ring, RingEvent};

/// The protocol has no clock. While it needs ticks, its driver gives it one this often.
pub(crate) const TICK: Duration = Duration::from_millis(100);
