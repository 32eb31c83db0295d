//! Flow control, which keeps a receive posted for every message that is sent, and moves receives to the busy links.
//!
//! A message with frames costs a credit. The receiver owes that credit once the slot is posted again, and grants it
//! with its next message. The credits of one direction, wherever they are, make up its *window*.
//!
//! A receiver that owes much and has nothing to send grants it in an empty *update*. That costs no credit, since one
//! receive is reserved for it, and the next update waits until the peer has confirmed this one. A peer that needs the
//! next has spent this one's credits, and so has confirmed it. So granting never waits for a credit. A wide
//! window would refill slowly that way, so further updates are paid for with credits, while there are some to spare.
//!
//! A window starts at its *floor*, and never falls below it:
//!
//! - A sender that spends its last credit says so, and the receiver may post more receives.
//! - The receiver may take a slot away instead of posting it again.
//! - A posted receive cannot be taken back, so a sender *surrenders* the credits that it has stopped using: it spends
//!   them on empty messages, whose slots the receiver takes away.

#![forbid(unsafe_code)]

use std::mem::{replace, take};

/// The receives that a peer needs beyond one for each credit.
pub(crate) const RESERVE: usize = 1;

/// An update is due once this many credits are owed, or half of the window. So most of a large window is always free.
const MOST_OWED: u32 = 32;

/// The fewest credits that are worth paying one to grant.
const WORTH_PAYING: u32 = 8;

// A message's immediate data.
const GRANTED: u32 = 0xffff;
const CONFIRMS_UPDATE: u32 = 1 << 16;
const IS_ABOVE_FLOOR: u32 = 1 << 17;
const IS_LAST_CREDIT: u32 = 1 << 18;
const IS_SURRENDER: u32 = 1 << 19;
const IS_PAID_UPDATE: u32 = 1 << 20;

/// The peer has sent more than it had credits for, or granted more than there can be.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Overdrawn;

/// What a message that has arrived means for the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// An update in the reserved receive.
    Update,
    /// Frames, or an update that was paid for.
    Frames,
    /// Frames, after which the sender had no credit.
    LastFrames,
    Surrender,
}

/// Both directions of one link.
#[derive(Debug, Default)]
pub(crate) struct Credits {
    held: u32,
    their_floor: u32,
    is_above_their_floor: bool,
    /// Whether it has run out since it last surrendered. The peer may have grown the window, and not yet have said so.
    has_run_out: bool,
    /// The messages with frames since the last [`unused`](Self::unused).
    spent: u32,
    must_confirm: bool,

    window: u32,
    floor: u32,
    owed: u32,
    /// Whether an update is due however little is owed.
    is_urgent: bool,
    awaits_confirmation: bool,
}

impl Credits {
    /// Takes the floors of the peer's window and of this side's.
    pub fn new(theirs: u32, ours: u32) -> Self {
        Self { held: theirs, their_floor: theirs, window: ours, floor: ours, ..Self::default() }
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.held != 0
    }

    /// Spends a credit on a message with frames, and returns its immediate data.
    #[inline]
    pub fn spend(&mut self) -> u32 {
        (self.held, self.spent) = (self.held - 1, self.spent.saturating_add(1));
        self.has_run_out |= self.held == 0;
        self.grant() | if self.held == 0 { IS_LAST_CREDIT } else { 0 }
    }

    /// Whether this side may have credits to surrender.
    pub fn has_borrowed(&self) -> bool {
        self.is_above_their_floor || self.has_run_out || self.held > self.their_floor
    }

    /// How many credits to [surrender](Self::surrender): those that it has not needed since the last call.
    pub fn unused(&mut self) -> u32 {
        let spent = take(&mut self.spent);
        if !self.has_borrowed() {
            return 0;
        }
        // Even one makes the peer grant what it still owes, so that that can be surrendered next.
        let least = u32::from(spent == 0).min(self.held);
        self.held.saturating_sub(spent.max(self.their_floor)).max(least)
    }

    /// Spends a credit on an empty message, and returns its immediate data.
    pub fn surrender(&mut self) -> u32 {
        (self.held, self.is_above_their_floor, self.has_run_out) = (self.held - 1, false, false);
        self.grant() | IS_SURRENDER
    }

    /// The immediate data for an update, if one is due.
    #[inline]
    pub fn update(&mut self) -> Option<u32> {
        let tolerated = if self.is_urgent { 0 } else { MOST_OWED.min(self.window / 2) };
        if self.owed <= tolerated {
            None
        } else if !replace(&mut self.awaits_confirmation, true) {
            Some(self.grant())
        } else if self.owed >= WORTH_PAYING && self.held > 1 {
            self.held -= 1;
            Some(self.grant() | IS_PAID_UPDATE)
        } else {
            None
        }
    }

    #[inline]
    fn grant(&mut self) -> u32 {
        self.is_urgent = false;
        take(&mut self.owed)
            | if take(&mut self.must_confirm) { CONFIRMS_UPDATE } else { 0 }
            | if self.window > self.floor { IS_ABOVE_FLOOR } else { 0 }
    }

    /// Accounts for a message. Its slot must be posted again before anything more is sent on the link, unless the
    /// window [shrinks](Self::shrink).
    #[inline]
    pub fn receive(&mut self, immediate: u32, has_frames: bool) -> Result<Arrival, Overdrawn> {
        let has = |flag| immediate & flag != 0;
        let arrival = match has_frames {
            true if has(IS_LAST_CREDIT) => Arrival::LastFrames,
            true => Arrival::Frames,
            false if has(IS_SURRENDER) => Arrival::Surrender,
            false if has(IS_PAID_UPDATE) => Arrival::Frames,
            false => Arrival::Update,
        };
        let is_update = arrival == Arrival::Update;
        let had_receive = if is_update { !self.must_confirm } else { self.owed < self.window };
        let held = self.held + (immediate & GRANTED);
        if !had_receive || held > GRANTED {
            return Err(Overdrawn);
        }
        (self.held, self.is_above_their_floor) = (held, has(IS_ABOVE_FLOOR));
        self.awaits_confirmation &= !has(CONFIRMS_UPDATE);
        self.must_confirm |= is_update;
        self.owed += u32::from(!is_update);
        self.is_urgent |= arrival == Arrival::Surrender;
        Ok(arrival)
    }

    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// Widens the window by `receives`, which must be posted before anything more is sent on the link.
    pub fn grow(&mut self, receives: usize) {
        self.window += receives as u32;
        self.owed += receives as u32;
        self.is_urgent |= receives != 0;
    }

    /// Takes the slot of the message just received, which was no update, out of the window, unless that is at its floor.
    #[inline]
    pub fn shrink(&mut self) -> bool {
        let can = self.window > self.floor;
        self.window -= u32::from(can);
        self.owed -= u32::from(can);
        can
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn peer_cannot_send_more_than_it_may_or_grant_without_end() {
        let mut credits = Credits::new(4, 4);
        assert_eq!(credits.receive(GRANTED, false), Err(Overdrawn));
        assert_eq!(credits.receive(1, false), Ok(Arrival::Update));
        assert_eq!(credits.receive(1, false), Err(Overdrawn));
        (0..4).for_each(|_| assert_eq!(credits.receive(0, true), Ok(Arrival::Frames)));
        assert_eq!(credits.receive(0, true), Err(Overdrawn));
        assert_eq!(credits.receive(IS_SURRENDER, false), Err(Overdrawn));
    }

    /// Two sides, and the messages on their way to each.
    struct Model {
        sides: [Credits; 2],
        inboxes: [VecDeque<(u32, bool)>; 2],
    }

    impl Model {
        fn new(floors: [u32; 2]) -> Self {
            let sides = [Credits::new(floors[1], floors[0]), Credits::new(floors[0], floors[1])];
            Self { sides, inboxes: Default::default() }
        }

        fn send(&mut self, side: usize) {
            if self.sides[side].can_send() {
                self.inboxes[1 - side].push_back((self.sides[side].spend(), true));
            }
        }

        fn tick(&mut self, side: usize) {
            for _ in 0..self.sides[side].unused() {
                self.inboxes[1 - side].push_back((self.sides[side].surrender(), false));
            }
        }

        /// The receiver has slots to lend, or wants its own back.
        fn deliver(&mut self, side: usize, lends: bool) -> bool {
            let Some((immediate, frames)) = self.inboxes[side].pop_front() else { return false };
            let credits = &mut self.sides[side];
            match credits.receive(immediate, frames).unwrap() {
                Arrival::Update => {}
                Arrival::LastFrames if lends => credits.grow(credits.window().min(50)),
                Arrival::Frames if lends => {}
                _ => _ = credits.shrink(),
            }
            self.inboxes[1 - side].extend(credits.update().map(|update| (update, false)));
            true
        }

        fn settle(&mut self) {
            while self.deliver(0, true) | self.deliver(1, true) {}
        }
    }

    #[test]
    fn trickle_of_messages_does_not_keep_a_wide_window() {
        let mut model = Model::new([2, 2]);
        for _ in 0..6 {
            (0..200).for_each(|_| model.send(0));
            model.settle();
        }
        assert!(model.sides[1].window() > 100);
        for _ in 0..4 {
            model.send(0);
            model.tick(0);
            model.settle();
        }
        assert!(model.sides[1].window() <= 3, "{:?}", model.sides);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn every_message_finds_a_receive_no_sender_starves_and_idle_windows_fall_to_the_floor(
            floors in [2..20u32, 2..20u32],
            steps in prop::collection::vec((0..2usize, 0..20u8), 0..400),
        ) {
            let mut model = Model::new(floors);
            for (side, step) in steps {
                match step {
                    0 => model.tick(side),
                    1..10 => _ = model.deliver(side, step > 2),
                    _ => model.send(side),
                }
                for (inbox, side) in model.inboxes.iter().zip(&model.sides) {
                    prop_assert!(inbox.len() <= side.window() + RESERVE);
                }
            }
            model.settle();
            prop_assert!(model.sides.iter().all(Credits::can_send));
            for _ in 0..4 {
                (0..2).for_each(|side| model.tick(side));
                model.settle();
            }
            prop_assert_eq!(model.sides.each_ref().map(|side| side.window), floors);
            prop_assert!(model.sides.iter().all(|side| side.can_send() && !side.has_borrowed()));
        }
    }
}
