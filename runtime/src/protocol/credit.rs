//! Credits, which bound what one peer can have waiting at another.
//!
//! Every message costs its sender one message credit, and an eager one also costs bytes. The
//! receiver lends credit again once the message has been matched. Credits travel in control frames,
//! which cost none.

use super::scratch::Payload;

/// An amount of credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Credit {
    pub messages: usize,
    pub bytes: usize,
}

impl Credit {
    /// What each peer gets for collectives. A rank is seldom more than a few steps ahead of another.
    pub(super) const INTERNAL: Self = Self { messages: 1 << 16, bytes: 4 << 20 };

    /// What each peer gets for notifications, which are empty.
    pub(super) const NOTIFICATIONS: Self = Self { messages: 1 << 18, bytes: 0 };

    /// More than any machine has, and small enough to be added up and to travel in a frame.
    pub(super) const MOST_BYTES: usize = usize::MAX >> 2;

    /// The cost of an announcement, which leaves its payload with the sender.
    pub(super) const HEADER: Self = Self { messages: 1, bytes: 0 };

    /// What a peer gets in each lane, given the user's `allowance`.
    pub(super) fn by_lane(allowance: Self) -> [Self; 3] {
        [allowance, Self::INTERNAL, Self::NOTIFICATIONS]
    }

    /// The cost of an eager message: the memory that keeping it takes.
    #[inline]
    pub(super) fn eager(len: usize) -> Self {
        Self { messages: 1, bytes: Payload::footprint(len) }
    }

    pub(super) fn add(&mut self, more: Self) {
        self.messages = self.messages.saturating_add(more.messages);
        self.bytes = self.bytes.saturating_add(more.bytes);
    }
}

/// A receiver's account of one sender.
pub(super) struct Ledger {
    messages: Account,
    bytes: Account,
}

struct Account {
    limit: usize,
    /// Taken up by messages in the unexpected queue.
    held: usize,
    /// With the sender, or on the way in either direction.
    lent: usize,
}

impl Account {
    /// `held` can pass the limit when a dropped receive puts its message back.
    #[inline]
    fn free(&self) -> usize {
        self.limit.saturating_sub(self.held + self.lent)
    }

    /// Credit goes back a quarter of the limit at a time, and sooner as the sender runs short.
    #[inline]
    fn is_due(&self) -> bool {
        3 * self.free() > self.lent
    }

    fn lend(&mut self) -> usize {
        let free = self.free();
        self.lent += free;
        free
    }
}

impl Ledger {
    pub fn new(limit: Credit) -> Self {
        let account = |limit| Account { limit, held: 0, lent: limit };
        Self { messages: account(limit.messages), bytes: account(limit.bytes) }
    }

    /// Whether the sender has credit for a message.
    #[inline]
    pub fn covers(&self, cost: Credit) -> bool {
        cost.messages <= self.messages.lent && cost.bytes <= self.bytes.lent
    }

    /// Books a message that has arrived. Returns `false` if the sender had no credit for it.
    #[inline]
    pub fn spend(&mut self, cost: Credit) -> bool {
        let covered = self.covers(cost);
        if covered {
            self.messages.lent -= cost.messages;
            self.bytes.lent -= cost.bytes;
        }
        covered
    }

    pub fn hold(&mut self, cost: Credit) {
        self.messages.held += cost.messages;
        self.bytes.held += cost.bytes;
    }

    pub fn release(&mut self, cost: Credit) {
        self.messages.held -= cost.messages;
        self.bytes.held -= cost.bytes;
    }

    /// The credit to send back, if it is time to.
    #[inline(always)]
    pub fn lend(&mut self) -> Option<Credit> {
        (self.messages.is_due() || self.bytes.is_due())
            .then(|| Credit { messages: self.messages.lend(), bytes: self.bytes.lend() })
    }

    /// The message credits that the sender has, once nothing is in flight.
    pub fn lent_messages(&self) -> usize {
        self.messages.lent
    }

    /// What its messages in the unexpected queue take up.
    pub fn held(&self) -> Credit {
        Credit { messages: self.messages.held, bytes: self.bytes.held }
    }

    /// What the sender should have once nothing is in flight.
    #[cfg(any(test, feature = "test-hooks"))]
    pub fn lent(&self) -> Credit {
        Credit { messages: self.messages.lent, bytes: self.bytes.lent }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sender_that_has_run_out_gets_each_credit_as_it_frees() {
        let mut ledger = Ledger::new(Credit { messages: 100, bytes: 0 });
        for _ in 0..100 {
            assert!(ledger.spend(Credit::HEADER));
            ledger.hold(Credit::HEADER);
            assert_eq!(ledger.lend(), None);
        }
        assert!(!ledger.spend(Credit::HEADER));
        ledger.release(Credit::HEADER);
        assert_eq!(ledger.lend(), Some(Credit::HEADER));
    }

    #[test]
    fn credit_for_matched_messages_goes_back_in_batches() {
        let mut ledger = Ledger::new(Credit { messages: 1000, bytes: 1 << 20 });
        let returns = (0..10_000).filter(|_| {
            assert!(ledger.spend(Credit::eager(64)));
            ledger.lend().is_some()
        });
        assert_eq!(returns.count(), 10_000 / 251);
    }
}
