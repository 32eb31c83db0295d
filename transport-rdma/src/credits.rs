//! Flow control, which keeps a receive posted for every message that is sent.
//!
//! A message with frames costs a credit. The receiver owes that credit once the slot is posted again, and returns it
//! with its next message. A receiver that has nothing to send returns credits in an empty message, but only when it
//! owes more than half of all credits. Two empty messages can never be in flight at once, since together they would
//! carry more credits than exist. So one reserved receive is enough for them, they cost no credit, and returning
//! credits never waits for a credit.

#![forbid(unsafe_code)]

/// The receives that a peer needs beyond one for each credit.
pub(crate) const RESERVE: usize = 1;

/// The peer has sent or returned more than it had.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Overdrawn;

/// Both directions of one link.
#[derive(Debug, Default)]
pub(crate) struct Credits {
    held: u32,
    owed: u32,
    /// The credits that the peer grants.
    theirs: u32,
    /// The credits that this side grants.
    ours: u32,
}

impl Credits {
    pub fn new(theirs: u32, ours: u32) -> Self {
        Self { held: theirs, owed: 0, theirs, ours }
    }

    #[inline]
    pub fn can_send(&self) -> bool {
        self.held != 0
    }

    /// Spends a credit on a message with frames. Returns the credits that the message carries back to the peer.
    #[inline]
    pub fn spend(&mut self) -> u32 {
        self.held -= 1;
        std::mem::take(&mut self.owed)
    }

    /// Accounts for a received message. Its slot must be posted again before anything more is sent on the link.
    #[inline]
    pub fn receive(&mut self, returned: u32, has_frames: bool) -> Result<(), Overdrawn> {
        if returned > self.theirs - self.held || (has_frames && self.owed == self.ours) {
            return Err(Overdrawn);
        }
        self.held += returned;
        self.owed += u32::from(has_frames);
        Ok(())
    }

    #[inline]
    pub fn is_overdue(&self) -> bool {
        self.owed > self.ours / 2
    }

    /// The credits for an empty message, if one is due.
    pub fn take_overdue(&mut self) -> Option<u32> {
        self.is_overdue().then(|| std::mem::take(&mut self.owed))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn peer_cannot_return_or_spend_more_than_it_has() {
        let mut credits = Credits::new(4, 4);
        assert_eq!(credits.receive(1, false), Err(Overdrawn));
        (0..4).for_each(|_| credits.receive(0, true).unwrap());
        assert_eq!(credits.receive(0, true), Err(Overdrawn));
    }

    /// Two sides, and the messages on their way to each.
    struct Model {
        sides: [Credits; 2],
        inboxes: [VecDeque<(u32, bool)>; 2],
    }

    impl Model {
        fn deliver(&mut self, side: usize) -> bool {
            let Some((returned, frames)) = self.inboxes[side].pop_front() else { return false };
            self.sides[side].receive(returned, frames).unwrap();
            self.inboxes[1 - side].extend(self.sides[side].take_overdue().map(|due| (due, false)));
            true
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_message_finds_a_receive_and_no_sender_is_left_without_credit(
            grants in [1..10u32, 1..10u32],
            steps in prop::collection::vec((0..2usize, prop::bool::weighted(0.6)), 0..400),
        ) {
            let sides = [Credits::new(grants[1], grants[0]), Credits::new(grants[0], grants[1])];
            let mut model = Model { sides, inboxes: Default::default() };
            for (side, sends) in steps {
                if !sends {
                    model.deliver(side);
                } else if model.sides[side].can_send() {
                    model.inboxes[1 - side].push_back((model.sides[side].spend(), true));
                }
                for (inbox, granted) in model.inboxes.iter().zip(grants) {
                    prop_assert!(inbox.len() <= granted as usize + RESERVE);
                }
            }
            while model.deliver(0) | model.deliver(1) {}
            prop_assert!(model.sides.iter().all(Credits::can_send));
        }
    }
}
