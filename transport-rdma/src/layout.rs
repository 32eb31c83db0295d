//! How large the queues and pools are.
//!
//! Every peer has a fixed share of the receive slots, which is what its credits stand for. The send
//! slots are common to all. With many peers or little memory the shares shrink first, and then the
//! slots themselves.

#![forbid(unsafe_code)]

use crate::credits;
use crate::verbs::Limits;

/// Four packets at the largest MTU: long enough that the cost per message hardly shows, and short
/// enough that one slot is filled while the last is on the wire.
const LARGEST_SLOT: usize = 16 << 10;
const SMALLEST_SLOT: usize = 512;

/// The least of anything that still overlaps sending with acknowledging.
const FEWEST: usize = 4;

/// 64 full slots cover a round trip of 20 µs at 400 Gbit/s.
const DEFAULT_WINDOW: usize = 64;
const DEFAULT_SEND_DEPTH: usize = 128;
const GREATEST_DEPTH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub peers: usize,
    pub slot_bytes: usize,
    /// The messages that one peer may have on their way here.
    pub window: usize,
    pub send_slots: usize,
    /// The entries of each send queue.
    pub send_depth: usize,
}

/// The bytes that the pools should take, at most, of a locked-memory `limit`.
///
/// Windows and buffers need the rest, and one process may hold several endpoints. So it is a
/// sixteenth, which rises to as much as a half where the pools would otherwise be cramped.
pub(crate) fn budget(peers: usize, limit: usize) -> usize {
    let comfortable = peers.saturating_mul(64 << 10).max(512 << 10);
    (limit / 16).min(64 << 20).max(comfortable.min(limit / 2))
}

impl Layout {
    /// The best layout within `budget`, or else the smallest. `None` if the device can hold neither.
    pub fn plan(peers: usize, budget: usize, depth: Option<usize>, device: Limits) -> Option<Self> {
        let depth = depth.map(|depth| depth.clamp(FEWEST, GREATEST_DEPTH));
        // Every request can fail, so each needs room in the completion queue, signalled or not.
        let completions = (device.completions / peers).checked_sub(credits::RESERVE)?;
        let receives = (device.receives / peers).checked_sub(credits::RESERVE)?;
        let widest = depth.unwrap_or(DEFAULT_WINDOW).min(receives).min(completions / 2);
        let send_depth =
            depth.unwrap_or(DEFAULT_SEND_DEPTH).min(device.sends).min(completions - widest);
        if widest.min(send_depth) < FEWEST {
            return None;
        }
        let mut slot_bytes = LARGEST_SLOT;
        loop {
            let slots = budget / slot_bytes;
            let send_slots = (slots / (peers + 1).min(3)).clamp(FEWEST, send_depth);
            let share = slots.saturating_sub(send_slots) / peers;
            let window = share.saturating_sub(credits::RESERVE).min(widest);
            if window >= FEWEST || slot_bytes == SMALLEST_SLOT {
                let window = window.max(FEWEST);
                return Some(Self { peers, slot_bytes, window, send_slots, send_depth });
            }
            slot_bytes /= 2;
        }
    }

    pub fn receive_slots(&self) -> usize {
        self.peers * (self.window + credits::RESERVE)
    }

    pub fn slots(&self) -> usize {
        self.receive_slots() + self.send_slots
    }

    pub fn bytes(&self) -> usize {
        self.slots() * self.slot_bytes
    }

    pub fn completions(&self) -> usize {
        self.receive_slots() + self.peers * self.send_depth
    }

    /// The send slots that one link may hold. A peer that has stopped answering holds its own until
    /// the retries run out, and must not stall the others meanwhile.
    pub fn send_slots_per_link(&self) -> usize {
        self.send_slots / self.peers.min(2)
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
        message: 1 << 23,
    };

    fn plan(peers: usize, limit: usize) -> Layout {
        Layout::plan(peers, budget(peers, limit), None, SOFT_ROCE).unwrap()
    }

    #[test]
    fn eight_ranks_in_one_process_leave_half_of_the_usual_limit() {
        assert!(8 * plan(7, 8 << 20).bytes() <= 4 << 20);
    }

    #[test]
    fn pools_have_the_documented_sizes() {
        let sizes = |peers, limit| {
            let layout = plan(peers, limit);
            (layout.slot_bytes >> 10, layout.window, layout.bytes() >> 10)
        };
        assert_eq!(sizes(1, 64 << 10), (2, 7, 32));
        assert_eq!(sizes(1, 8 << 20), (16, 15, 512));
        assert_eq!(sizes(7, 8 << 20), (8, 5, 504));
        assert_eq!(sizes(63, 8 << 20), (8, 4, 3544));
        assert_eq!(sizes(1023, 8 << 20), (0, 6, 3588));
        assert_eq!(sizes(1, usize::MAX), (16, 64, 3088));
        assert_eq!(sizes(63, usize::MAX), (16, 61, 64544));
    }

    #[test]
    fn device_too_small_for_the_job_has_no_layout() {
        assert_eq!(Layout::plan(4000, usize::MAX, None, SOFT_ROCE), None);
        assert_eq!(Layout::plan(1, usize::MAX, None, Limits { receives: 0, ..SOFT_ROCE }), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn layout_fits_the_device_and_the_budget_unless_it_is_the_smallest(
            peers in (0..12u32, 0..64usize).prop_map(|(shift, more)| (1 << shift) + more % (1 << shift)),
            budget in (0..28u32, 1..16usize).prop_map(|(shift, factor)| factor << shift),
            depth in prop::option::of(0..10_000usize),
        ) {
            let layout = Layout::plan(peers, budget, depth, SOFT_ROCE).unwrap();
            prop_assert!(layout.completions() <= SOFT_ROCE.completions);
            prop_assert!(layout.receive_slots() <= SOFT_ROCE.receives);
            prop_assert!(layout.window >= FEWEST && layout.send_slots_per_link() >= 2);
            prop_assert!(
                layout.bytes() <= budget
                    || (layout.slot_bytes, layout.window) == (SMALLEST_SLOT, FEWEST)
            );
        }
    }
}
