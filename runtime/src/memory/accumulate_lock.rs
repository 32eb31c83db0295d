//! The lock that makes the accumulates and atomics on one part of a window atomic.
//!
//! It is one word in the part's own pages, so every rank that maps the part takes it directly, and
//! the owner takes it for the ranks that send frames. It is held for one bounded copy, and never
//! across an await. Nobody blocks on it:
//!
//! - A rank that cannot get it soon sends its operation to the owner instead.
//! - The owner then *reserves* it. Its holder sees that on releasing, and tells the owner. Until the
//!   owner has had its turn nobody else gets it, so ranks that are far away are not starved.
//! - The word names its holder, and the owner frees it when its link to that rank ends.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::peer::PeerId;

const FREE: u64 = 0;
const RESERVED: u64 = 1 << 63;

/// How often a rank looks before it gives up for now: about a microsecond's worth.
const LOOKS: usize = 32;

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
            || (0..LOOKS).any(|_| {
                std::hint::spin_loop();
                self.0.load(Relaxed) == FREE && self.try_take(rank)
            })
    }

    /// For the owner: takes it, or else reserves it and returns `false`.
    pub fn take_or_reserve(self, owner: PeerId) -> bool {
        self.try_take(owner)
            || self.swap(RESERVED, held_by(owner))
            || self.take_soon(owner)
            || self.0.fetch_or(RESERVED, SeqCst) & !RESERVED == FREE
                && self.swap(RESERVED, held_by(owner))
    }

    /// Lets go, if `rank` holds it. Returns whether the owner has reserved it, and must be told.
    #[inline]
    #[must_use]
    pub fn release(self, rank: PeerId) -> bool {
        !self.swap(held_by(rank), FREE) && self.swap(held_by(rank) | RESERVED, RESERVED)
    }

    /// Returns once no thread of `rank`, which is this one, holds it. None may take it any more.
    pub fn outwait(self, rank: PeerId) {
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

    const OWNER: PeerId = PeerId(0);
    const OTHER: PeerId = PeerId(1);

    #[test]
    fn reserved_latch_goes_to_the_owner_next() {
        let latch = AccumulateLock(&AtomicU64::new(FREE));
        assert!(latch.try_take(OTHER));
        assert!(!latch.take_or_reserve(OWNER));
        assert!(latch.release(OTHER));
        assert!(!latch.try_take(OTHER) && !latch.try_take(OWNER));
        assert!(latch.take_or_reserve(OWNER));
        assert!(!latch.release(OWNER));
        assert!(latch.try_take(OTHER));
    }

    #[test]
    fn only_its_holder_is_released() {
        let latch = AccumulateLock(&AtomicU64::new(FREE));
        assert!(latch.try_take(OWNER));
        assert!(!latch.release(OTHER));
        assert!(!latch.try_take(OTHER));
    }
}
