//! How much memory an endpoint may pin, and how large each link is made.
//!
//! A link has a *floor*, which it keeps while it lasts: its queues, and enough slots to work. That is pinned when the
//! link is made, so ranks that never talk cost nothing. Busy links *borrow* further slots from the
//! [pool](crate::pool). The floors and the loans each have their own part of the budget.

#![forbid(unsafe_code)]

use crate::credits::RESERVE;
use crate::verbs::{Limits, Queues};

/// Four packets at the largest MTU: long enough that the cost per message hardly shows, and short
/// enough that one slot is filled while the last is on the wire.
pub(crate) const LARGEST_SLOT: usize = 16 << 10;
pub(crate) const SMALLEST_SLOT: usize = 1 << 10;

/// So many full slots cover a round trip of 40 µs at 400 Gb/s.
const DEFAULT_DEPTH: usize = 128;
const MIN_DEPTH: usize = 4;
const MAX_DEPTH: usize = 4096;

/// The sizes that a link can have, the best first: its slot, credits, depth and inline bytes. On mlx5, 220 inline
/// bytes make a send entry of 448 bytes, and 60 fit the smallest, of 256.
const CHOICES: [LinkSizes; 8] = [
    LinkSizes::new(LARGEST_SLOT, 16, DEFAULT_DEPTH, 220),
    LinkSizes::new(LARGEST_SLOT, 4, DEFAULT_DEPTH, 220),
    LinkSizes::new(LARGEST_SLOT, 2, 64, 60),
    LinkSizes::new(8 << 10, 2, 64, 60),
    LinkSizes::new(4 << 10, 2, 64, 60),
    LinkSizes::new(4 << 10, 2, 32, 60),
    LinkSizes::new(2 << 10, 2, 16, 60),
    LinkSizes::new(SMALLEST_SLOT, 2, 8, 60),
];

/// The floors of the second, third and fourth choice, rounded up.
const AMPLE_LINK: usize = 208 << 10;
const FULL_SLOT_LINK: usize = 100 << 10;
const FAIR_LINK: usize = 68 << 10;

/// Where the budget cannot give every peer an ample link, each new link may take this part of what is left. Most ranks
/// talk to few others, and most listeners have few of the clients that they allow.
const FIRST_COME: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkSizes {
    /// A power of two.
    pub slot_bytes: usize,
    /// The floor of the window of messages that the peer may have on their way here.
    pub credits: usize,
    pub queues: Queues,
}

impl LinkSizes {
    const fn new(slot_bytes: usize, credits: usize, depth: usize, inline: usize) -> Self {
        Self { slot_bytes, credits, queues: Queues { sends: depth, receives: depth, inline } }
    }

    /// The sizes that `device` allows, the best first. `depth` is the user's limit on the requests in flight.
    pub fn choices(depth: Option<usize>, device: Limits) -> impl Iterator<Item = Self> {
        let wanted = depth.map_or(DEFAULT_DEPTH, |depth| depth.clamp(MIN_DEPTH, MAX_DEPTH));
        let most = device.requests.min(device.completions / 2).saturating_sub(RESERVE);
        CHOICES.into_iter().filter(move |_| most >= MIN_DEPTH).map(move |choice| {
            let Queues { sends, inline, .. } = choice.queues;
            let sends = if sends == DEFAULT_DEPTH { wanted } else { sends.min(wanted) }.min(most);
            // A queue's size is rounded up to a power of two, so the reserve is added only to the user's depth.
            let receives = if depth == Some(sends) { sends + RESERVE } else { sends };
            let credits = choice.credits.min(receives - RESERVE);
            Self { credits, queues: Queues { sends, receives, inline }, ..choice }
        })
    }

    /// The widest that the window can become.
    pub fn most_credits(&self) -> usize {
        self.queues.receives - RESERVE
    }

    /// The send slots in the floor.
    pub fn send_slots(&self) -> usize {
        self.credits.div_ceil(2)
    }

    /// All slots in the floor.
    pub fn slots(&self) -> usize {
        self.credits + RESERVE + self.send_slots()
    }

    /// All that the floor counts against the locked-memory limit.
    pub fn bytes(&self) -> usize {
        self.slots() * self.slot_bytes + self.queues.bytes() + self.queues.completion_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budget {
    /// The bytes for the floors of all links.
    pub floors: usize,
    /// The bytes of the slots that links can borrow.
    pub loans: usize,
    /// Whether the user has set it. If not, the smallest links are still made once `floors` is used up.
    pub is_strict: bool,
    /// The links that there can be.
    pub peers: usize,
}

impl Budget {
    /// Divides the user's budget, or else chooses one under a locked-memory `limit`.
    ///
    /// Windows and buffers need the rest of the limit. So the floors get a sixteenth of it, or up to three eighths where
    /// links would otherwise have short slots, and the loans get an eighth.
    pub fn new(bytes: Option<usize>, peers: usize, limit: usize) -> Self {
        if let Some(bytes) = bytes {
            return Self { floors: bytes - bytes / 4, loans: bytes / 4, is_strict: true, peers };
        }
        let ample = peers.saturating_mul(AMPLE_LINK).max(64 << 20).min(limit / 16);
        let modest = peers.saturating_mul(FULL_SLOT_LINK).max(512 << 10).min(limit / 8 * 3);
        let loans = (limit / 8).min(64 << 20);
        Self { floors: ample.max(modest), loans, is_strict: false, peers }
    }

    /// Whether another link may have a floor of `bytes`, when so many `links` have `taken` bytes between them.
    /// `least` is the floor of the smallest link.
    pub fn allows(&self, bytes: usize, least: usize, links: usize, taken: usize) -> bool {
        let (left, to_come) = (self.floors.saturating_sub(taken), self.links_to_come(links).max(1));
        if bytes <= least {
            return bytes <= left || !self.is_strict;
        }
        // If there is room for every peer, there must still be after this link.
        let spare = left.checked_sub((to_come - 1) * least).unwrap_or(left);
        bytes <= (left / to_come).max((left / FIRST_COME).min(AMPLE_LINK).min(spare))
    }

    /// The bytes to keep free for the links that a fixed set of peers has yet to make.
    pub fn reserve(&self, links: usize, taken: usize) -> usize {
        self.floors.saturating_sub(taken).min(self.links_to_come(links).saturating_mul(FAIR_LINK))
    }

    fn links_to_come(&self, links: usize) -> usize {
        self.peers.saturating_sub(links)
    }
}

/// How many links a listener may have under a locked-memory `limit`, which the smallest then nearly fill.
pub(crate) fn connections(limit: usize) -> usize {
    (limit / (16 << 10)).max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn device() -> Limits {
        Limits { completions: 32767, requests: 16384, ..Limits::default() }
    }

    /// The sizes of the first `links` links, as far as the budget allows them.
    fn links(budget: Budget, depth: Option<usize>, links: usize) -> Vec<LinkSizes> {
        let choices = || LinkSizes::choices(depth, device());
        let (least, mut taken) = (choices().last().unwrap().bytes(), 0);
        let next = |links| {
            let sizes = choices().find(|it| budget.allows(it.bytes(), least, links, taken))?;
            taken += sizes.bytes();
            Some(sizes)
        };
        (0..links).map_while(next).collect()
    }

    #[test]
    fn links_have_the_documented_sizes() {
        let floors = CHOICES.map(|sizes| sizes.bytes() >> 10);
        assert_eq!(floors, [484, 196, 92, 60, 44, 32, 18, 9]);
        let first = |peers, limit| links(Budget::new(None, peers, limit), None, 1)[0];
        for (peers, under_8_mib, unlimited) in
            [(1, 0, 0), (7, 2, 0), (63, 2, 0), (1023, 2, 1), (16384, 2, 1)]
        {
            assert_eq!(first(peers, 8 << 20), CHOICES[under_8_mib], "{peers}");
            assert_eq!(first(peers, usize::MAX), CHOICES[unlimited], "{peers}");
        }
    }

    #[test]
    fn first_clients_of_a_listener_under_the_usual_limit_get_the_larger_links() {
        let links = links(Budget::new(None, 16384, 8 << 20), None, 500);
        let count = |slot| links.iter().filter(|link| link.slot_bytes >= slot).count();
        assert_eq!([LARGEST_SLOT, 2 * SMALLEST_SLOT].map(count), [10, 58]);
    }

    #[test]
    fn five_hundred_links_and_a_cards_queues_fit_the_usual_limit() {
        for peers in [63, 255, 500, 16384] {
            let links = links(Budget::new(None, peers, 8 << 20), None, peers.min(500));
            assert!(links.iter().map(LinkSizes::bytes).sum::<usize>() <= 7 << 20, "{peers}");
        }
    }

    #[test]
    fn device_with_next_to_no_queues_has_no_sizes() {
        assert_eq!(LinkSizes::choices(None, Limits { requests: 4, ..device() }).count(), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn users_budget_is_kept_and_serves_every_peer_if_it_can(
            peers in 1..600usize,
            bytes in (0..28u32, 1..16usize).prop_map(|(shift, factor)| factor << shift),
            depth in prop::option::of(0..10_000usize),
        ) {
            let budget = Budget::new(Some(bytes), peers, usize::MAX);
            let links = links(budget, depth, peers);
            prop_assert!(links.iter().map(LinkSizes::bytes).sum::<usize>() + budget.loans <= bytes);
            let least = LinkSizes::choices(depth, device()).last().unwrap().bytes();
            prop_assert!(links.len() == peers || peers * least > budget.floors);
            prop_assert!(links.iter().all(|it| (2..=it.most_credits()).contains(&it.credits)));
        }
    }
}
