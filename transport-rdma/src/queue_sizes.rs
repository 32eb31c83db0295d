//! How large the queues and pools are.
//!
//! Every peer has a fixed share of the receive slots, which is what its credits stand for. The send slots are shared,
//! except for one that is reserved for each peer. With many peers or little memory the shares shrink first, and then
//! the slots themselves.
//!
//! A card pins its queues too, though soft-RoCE does not. They get a quarter of the budget at most,
//! unless they are as short as can be.

#![forbid(unsafe_code)]

use crate::credits;
use crate::verbs::Limits;

/// Four packets at the largest MTU: long enough that the cost per message hardly shows, and short
/// enough that one slot is filled while the last is on the wire.
const LARGEST_SLOT: usize = 16 << 10;
const SMALLEST_SLOT: usize = 512;

/// The fewest credits and the least queue depth that still overlap sending with acknowledging.
const MIN_DEPTH: usize = 4;

/// 64 full slots cover a round trip of 20 µs at 400 Gbit/s.
const DEFAULT_CREDITS: usize = 64;
const DEFAULT_SEND_DEPTH: usize = 128;
const MAX_DEPTH: usize = 4096;

/// The entries of the loopback's send queue.
pub(crate) const LOOPBACK_DEPTH: usize = 1;

/// The size of an entry in each kind of queue. No attribute gives them, so these are mlx5's, with
/// the most inline data that is ever asked for.
const COMPLETION_BYTES: usize = 64;
const RECEIVE_BYTES: usize = 32;
const SEND_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueSizes {
    pub peers: usize,
    /// A power of two.
    pub slot_bytes: usize,
    /// The messages that one peer may have on their way here.
    pub credits: usize,
    /// The entries of each send queue.
    pub send_depth: usize,
    /// The unit in which memory is pinned.
    page: usize,
}

/// The bytes that the pools and queues should take, at most, of a locked-memory `limit`.
///
/// Windows and buffers need the rest, and one process may hold several endpoints. So it is a
/// sixteenth, which rises to as much as a half where the pools would otherwise be cramped.
pub(crate) fn budget(peers: usize, limit: usize) -> usize {
    let comfortable = peers.saturating_mul(64 << 10).max(512 << 10);
    (limit / 16).min(64 << 20).max(comfortable.min(limit / 2))
}

/// How many simultaneous connections a locked-memory `limit` allows a listener. Each needs about 64 KiB for
/// slots of a useful size, and all together get half of the limit.
pub(crate) fn connections(limit: usize) -> usize {
    (limit / (128 << 10)).clamp(2, 1024) - 1
}

impl QueueSizes {
    /// The best sizes within `budget`, or else the smallest. `None` if the device can hold neither.
    pub fn plan(peers: usize, budget: usize, depth: Option<usize>, device: Limits) -> Option<Self> {
        let depth = depth.map(|depth| depth.clamp(MIN_DEPTH, MAX_DEPTH));
        // Every request can fail, so each needs room in the completion queue, signalled or not.
        let completions = device.completions.checked_sub(LOOPBACK_DEPTH)?;
        let completions = (completions / peers).checked_sub(credits::RESERVE)?;
        let receives = (device.receives / peers).checked_sub(credits::RESERVE)?;
        let widest = depth.unwrap_or(DEFAULT_CREDITS).min(receives).min(completions / 2);
        let send_depth =
            depth.unwrap_or(DEFAULT_SEND_DEPTH).min(device.sends).min(completions - widest);
        if widest.min(send_depth) < MIN_DEPTH {
            return None;
        }
        let page = device.page;
        let mut most = Self { peers, slot_bytes: LARGEST_SLOT, credits: widest, send_depth, page };
        loop {
            let mut sizes = most.narrowed_to(budget);
            // A send queue takes a page however short it is.
            while sizes.queue_bytes() > budget / 4 && sizes.send_depth * SEND_BYTES > page {
                sizes = Self { send_depth: sizes.send_depth / 2, ..most }.narrowed_to(budget);
            }
            if sizes.bytes() <= budget || most.slot_bytes == SMALLEST_SLOT {
                return Some(sizes);
            }
            most.slot_bytes /= 2;
        }
    }

    /// Lowers the credits until the sizes are within `budget`, or the credits are at their minimum.
    fn narrowed_to(mut self, budget: usize) -> Self {
        while self.bytes() > budget && self.credits > MIN_DEPTH {
            self.credits -= 1;
        }
        self
    }

    /// What a card pins for all the queues.
    pub fn queue_bytes(&self) -> usize {
        let page = self.page;
        let ring = |entries: usize, bytes: usize| (entries.next_power_of_two() * bytes).max(page);
        // Each queue has a doorbell record, a cache line long. The shared ones keep an entry spare.
        let doorbells = ((self.peers + 3) * 64).next_multiple_of(page);
        ring(self.completions() + 1, COMPLETION_BYTES)
            + ring(self.receive_slots() + 1, RECEIVE_BYTES)
            + self.peers * ring(self.send_depth, SEND_BYTES)
            + ring(LOOPBACK_DEPTH, SEND_BYTES)
            + doorbells
    }

    pub fn receive_slots(&self) -> usize {
        self.peers * (self.credits + credits::RESERVE)
    }

    /// Enough to use all credits of two peers, and one to keep for each other peer.
    pub fn send_slots(&self) -> usize {
        (self.credits * self.peers.min(2)).min(self.send_depth) + self.peers - 1
    }

    pub fn slots(&self) -> usize {
        self.receive_slots() + self.send_slots()
    }

    pub fn pool_bytes(&self) -> usize {
        self.slots() * self.slot_bytes
    }

    /// All that counts against the locked-memory limit. The loopback registers one page.
    pub fn bytes(&self) -> usize {
        self.pool_bytes() + self.queue_bytes() + self.page
    }

    pub fn completions(&self) -> usize {
        self.receive_slots() + self.peers * self.send_depth + LOOPBACK_DEPTH
    }

    /// The send slots that one link may hold. A peer that has stopped answering holds its own until
    /// the retries run out, and one such peer should not even slow the others meanwhile.
    pub fn send_slots_per_link(&self) -> usize {
        (self.send_slots() + 1 - self.peers) / self.peers.min(2)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SOFT_ROCE: Limits = Limits {
        completions: 32767,
        receives: 16384,
        sends: 16384,
        read_depth: 128,
        has_atomics: true,
        has_windows: true,
        has_loose_windows: true,
        message: 1 << 23,
        page: 4096,
    };

    fn plan(peers: usize, limit: usize) -> QueueSizes {
        QueueSizes::plan(peers, budget(peers, limit), None, SOFT_ROCE).unwrap()
    }

    #[test]
    fn eight_ranks_in_one_process_leave_half_of_the_usual_limit() {
        assert!(8 * plan(7, 8 << 20).bytes() <= 4 << 20);
    }

    #[test]
    fn pools_have_the_documented_sizes() {
        let summary = |peers, limit| {
            let sizes = plan(peers, limit);
            (
                sizes.slot_bytes >> 10,
                sizes.credits,
                sizes.pool_bytes() >> 10,
                sizes.queue_bytes() >> 10,
            )
        };
        assert_eq!(summary(1, 64 << 10), (0, 7, 7, 20));
        assert_eq!(summary(1, 8 << 20), (16, 13, 432, 60));
        assert_eq!(summary(7, 8 << 20), (8, 4, 392, 100));
        assert_eq!(summary(63, 8 << 20), (8, 4, 3080, 788));
        assert_eq!(summary(511, 8 << 20), (0, 4, 1536, 3236));
        assert_eq!(summary(1, usize::MAX), (16, 64, 2064, 60));
        assert_eq!(summary(63, usize::MAX), (16, 58, 62320, 3180));
    }

    #[test]
    fn pools_and_a_cards_queues_fit_the_usual_limit_together() {
        for peers in [1, 7, 63, 127, 255, 511, 799] {
            let sizes = plan(peers, 8 << 20);
            let send_queues = peers * (sizes.send_depth * 256).max(4096) + 4096;
            let queues = send_queues + sizes.completions() * 64 + sizes.receive_slots() * 32;
            assert!(queues <= sizes.queue_bytes() && sizes.bytes() <= 8 << 20, "{sizes:?}");
        }
    }

    #[test]
    fn device_too_small_for_the_job_has_no_layout() {
        assert_eq!(QueueSizes::plan(4000, usize::MAX, None, SOFT_ROCE), None);
        assert_eq!(
            QueueSizes::plan(1, usize::MAX, None, Limits { receives: 0, ..SOFT_ROCE }),
            None
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn layout_fits_the_device_and_the_budget_unless_it_is_the_smallest(
            peers in (0..12u32, 0..64usize).prop_map(|(shift, more)| (1 << shift) + more % (1 << shift)),
            budget in (0..28u32, 1..16usize).prop_map(|(shift, factor)| factor << shift),
            depth in prop::option::of(0..10_000usize),
        ) {
            let sizes = QueueSizes::plan(peers, budget, depth, SOFT_ROCE).unwrap();
            prop_assert!(sizes.completions() <= SOFT_ROCE.completions);
            prop_assert!(sizes.completions() > sizes.receive_slots() + peers * sizes.send_depth);
            prop_assert!(sizes.receive_slots() <= SOFT_ROCE.receives);
            prop_assert!(sizes.credits >= MIN_DEPTH && sizes.send_slots_per_link() >= 2);
            prop_assert!(sizes.send_slots() >= peers - 1 + sizes.send_slots_per_link());
            prop_assert!(
                sizes.bytes() <= budget
                    || (sizes.slot_bytes, sizes.credits) == (SMALLEST_SLOT, MIN_DEPTH)
            );
        }
    }
}
