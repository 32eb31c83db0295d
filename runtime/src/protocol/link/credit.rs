//! The two ends of a lane's flow control.

use delegate::delegate;
use dlv_list::{Index, VecList};

use crate::protocol::table::OpId;
use crate::protocol::wire::Credit;

/// The sender's end: its credit, and the sends that wait for credit or room, in the order of posting.
#[derive(Default)]
pub(crate) struct SendQueue {
    pub(super) credit: Credit,
    sends: VecList<OpId>,
}

impl SendQueue {
    pub(super) fn new(credit: Credit) -> Self {
        Self { credit, sends: VecList::new() }
    }

    #[inline]
    pub fn credit(&self) -> Credit {
        self.credit
    }

    pub fn add_credit(&mut self, more: Credit) {
        self.credit = self.credit.saturating_plus(more);
    }

    /// Spends credit that the queue has.
    #[inline]
    pub fn spend(&mut self, cost: Credit) {
        self.credit = self.credit.minus(cost);
    }

    /// Spends the byte credit of an eager message that has to wait, if there is enough.
    pub fn reserve_bytes(&mut self, len: usize) -> bool {
        let cost = Credit { messages: 0, ..Credit::eager(len) };
        self.credit.covers(cost).then(|| self.spend(cost)).is_some()
    }

    delegate! {
        to self.sends {
            pub fn is_empty(&self) -> bool;
            pub fn len(&self) -> usize;
            pub fn front(&self) -> Option<&OpId>;
            pub fn iter(&self) -> impl Iterator<Item = &OpId>;
            pub fn push_back(&mut self, send: OpId) -> Index<OpId>;
            pub fn remove(&mut self, place: Index<OpId>) -> Option<OpId>;
        }
    }

    /// Removes the first send, which has left, and spends its message credit.
    pub fn pop_sent(&mut self) {
        self.sends.pop_front();
        self.credit.messages -= 1;
    }
}

/// The receiver's end: how much credit the sender has, and how much is tied up in unexpected messages.
#[derive(Default)]
pub(crate) struct ReceiveCredit {
    limit: Credit,
    /// Three quarters of that. No credit is due to a sender that has at least so much.
    ample: Credit,
    /// Taken up by messages in the unexpected queue. It can pass the limit when a dropped receive puts its message back.
    held: Credit,
    /// With the sender, or in flight in either direction.
    lent: Credit,
}

impl ReceiveCredit {
    pub(super) fn new(limit: Credit) -> Self {
        let ample = limit.minus(Credit { messages: limit.messages / 4, bytes: limit.bytes / 4 });
        Self { limit, ample, held: Credit::default(), lent: limit }
    }

    /// Accounts for a message that has arrived. Returns `false` if the sender had no credit for it.
    #[inline]
    pub fn spend(&mut self, cost: Credit) -> bool {
        self.lent.covers(cost).then(|| self.lent = self.lent.minus(cost)).is_some()
    }

    /// Keeps a message's credit from going back while the message is in the unexpected queue.
    pub fn hold(&mut self, cost: Credit) {
        self.held = self.held.plus(cost);
    }

    pub fn release(&mut self, cost: Credit) {
        self.held = self.held.minus(cost);
    }

    /// Whether [`lend`](Self::lend) is worth calling.
    #[inline(always)]
    pub fn may_be_due(&self) -> bool {
        !self.lent.covers(self.ample)
    }

    /// The credit to send back, if it is time to: a quarter of the limit at a time, and sooner as the sender runs short.
    pub(super) fn lend(&mut self) -> Option<Credit> {
        let free = self.limit.saturating_minus(self.held.plus(self.lent));
        let is_due = 3 * free.messages > self.lent.messages || 3 * free.bytes > self.lent.bytes;
        is_due.then(|| self.lent = self.lent.plus(free)).map(|()| free)
    }

    /// The credit that the sender has, once nothing is in flight.
    #[inline]
    pub fn lent(&self) -> Credit {
        self.lent
    }

    pub fn held(&self) -> Credit {
        self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sender_that_has_run_out_gets_each_credit_as_it_frees() {
        let mut credit = ReceiveCredit::new(Credit { messages: 100, bytes: 0 });
        for _ in 0..100 {
            assert!(credit.spend(Credit::RTS));
            credit.hold(Credit::RTS);
            assert_eq!(credit.lend(), None);
        }
        assert!(!credit.spend(Credit::RTS));
        credit.release(Credit::RTS);
        assert_eq!(credit.lend(), Some(Credit::RTS));
    }

    #[test]
    fn credit_for_matched_messages_goes_back_in_batches() {
        let mut credit = ReceiveCredit::new(Credit { messages: 1000, bytes: 1 << 20 });
        let returns = (0..10_000).filter(|_| {
            assert!(credit.spend(Credit::eager(64)));
            credit.lend().is_some()
        });
        assert_eq!(returns.count(), 10_000 / 251);
    }
}
