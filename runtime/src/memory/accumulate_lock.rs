//! The lock that makes the accumulates and atomics on one part of a window atomic.
//!
//! It is one word in the part's own pages, so every rank that maps the part takes it directly, and
//! the target takes it for the ranks that send requests. It is held for one bounded copy, and never
//! across an await. Nobody blocks on it:
//!
//! - A rank that cannot get it soon sends its operation to the target instead.
//! - The target then *reserves* it. Its holder sees that on releasing, and tells the target. Until the
//!   target has taken it nobody else can, so ranks on other hosts are not starved.
//! - The word names its holder, and the target frees it when its link to that rank ends.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::peer::PeerId;

const FREE: u64 = 0;
const RESERVED: u64 = 1 << 63;

/// How often a rank tries before it gives up for now: about a microsecond's worth.
const SPINS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct AccumulateLock<'a>(pub &'a AtomicU64);

fn held_by(rank: PeerId) -> u64 {
    u64::from(rank.0) + 1
}

impl AccumulateLock<'_> {
    #[inline]
    pub fn try_take(self, rank: PeerId) -> bool {
        self.swap(FREE, held_by(rank))
    }

    pub fn take_soon(self, rank: PeerId) -> bool {
        self.try_take(rank)
            || (0..SPINS).any(|_| {
                std::hint::spin_loop();
                self.0.load(Relaxed) == FREE && self.try_take(rank)
            })
    }

    /// For the target: takes it, or else reserves it and returns `false`.
    pub fn take_or_reserve(self, target: PeerId) -> bool {
        self.try_take(target)
            || self.swap(RESERVED, held_by(target))
            || self.take_soon(target)
            || self.0.fetch_or(RESERVED, SeqCst) & !RESERVED == FREE
                && self.swap(RESERVED, held_by(target))
    }

    /// Releases it, if `rank` holds it. Returns whether the target has reserved it, and must be told.
    #[inline]
    #[must_use]
    pub fn release(self, rank: PeerId) -> bool {
        !self.swap(held_by(rank), FREE) && self.swap(held_by(rank) | RESERVED, RESERVED)
    }

    /// Waits until no thread of this process, which is `rank`, holds it. The caller has kept them from taking it again.
    pub fn wait_for_release(self, rank: PeerId) {
        while self.0.load(SeqCst) & !RESERVED == held_by(rank) {
            std::thread::yield_now();
        }
    }

    #[inline]
    fn swap(self, from: u64, to: u64) -> bool {
        self.0.compare_exchange(from, to, SeqCst, Relaxed).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: PeerId = PeerId(0);
    const OTHER: PeerId = PeerId(1);

    #[test]
    fn reserved_lock_goes_to_the_target_next() {
        let lock = AccumulateLock(&AtomicU64::new(FREE));
        assert!(lock.try_take(OTHER));
        assert!(!lock.take_or_reserve(TARGET));
        assert!(lock.release(OTHER));
        assert!(!lock.try_take(OTHER) && !lock.try_take(TARGET));
        assert!(lock.take_or_reserve(TARGET));
        assert!(!lock.release(TARGET));
        assert!(lock.try_take(OTHER));
    }

    #[test]
    fn only_its_holder_is_released() {
        let lock = AccumulateLock(&AtomicU64::new(FREE));
        assert!(lock.try_take(TARGET));
        assert!(!lock.release(OTHER));
        assert!(!lock.try_take(OTHER));
    }
}
