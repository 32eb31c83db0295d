//! The two ends of a lane's flow control.

use delegate::delegate;

use crate::protocol::fifo::Fifo;
use crate::protocol::table::{OpId, OpRef};
use crate::protocol::wire::Credit;

/// The sender's end: its credit, and the sends that wait for credit or room, in the order of posting.
#[derive(Default)]
pub(crate) struct SendQueue {
    credit: Credit,
    sends: Fifo<OpId>,
}

impl SendQueue {
    pub(super) fn new(credit: Credit) -> Self {
        Self { credit, sends: Fifo::default() }
    }

    #[inline]
    pub fn credit(&self) -> Credit {
        self.credit
    }

    pub(super) fn reset_credit(&mut self, credit: Credit) {
        self.credit = credit;
    }

    pub fn add_credit(&mut self, more: Credit) {
        self.credit.messages = self.credit.messages.saturating_add(more.messages);
        self.credit.bytes = self.credit.bytes.saturating_add(more.bytes);
    }

    #[inline]
    pub fn covers(&self, cost: Credit) -> bool {
        self.credit.messages >= cost.messages && self.credit.bytes >= cost.bytes
    }

    /// Spends credit that the queue [covers](Self::covers).
    #[inline]
    pub fn spend(&mut self, cost: Credit) {
        self.credit.messages -= cost.messages;
        self.credit.bytes -= cost.bytes;
    }

    /// Spends the byte credit of an eager message that has to wait, if there is enough.
    pub fn reserve_bytes(&mut self, len: usize) -> bool {
        let cost = Credit { messages: 0, ..Credit::eager(len) };
        self.covers(cost).then(|| self.spend(cost)).is_some()
    }

    delegate! {
        to self.sends {
            pub fn is_empty(&self) -> bool;
            pub fn len(&self) -> usize;
            pub fn front(&self) -> Option<&OpId>;
            pub fn push_back(&mut self, send: OpId);
            pub fn withdraw(&mut self, send: OpRef);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = OpId> {
        self.sends.iter().copied()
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
    messages: Account,
    bytes: Account,
}

#[derive(Default)]
struct Account {
    limit: usize,
    /// Taken up by messages in the unexpected queue.
    held: usize,
    /// With the sender, or in flight in either direction.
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

impl ReceiveCredit {
    pub(super) fn new(limit: Credit) -> Self {
        let account = |limit| Account { limit, held: 0, lent: limit };
        Self { messages: account(limit.messages), bytes: account(limit.bytes) }
    }

    /// Whether the sender has credit for a message.
    #[inline]
    pub(super) fn covers(&self, cost: Credit) -> bool {
        cost.messages <= self.messages.lent && cost.bytes <= self.bytes.lent
    }

    /// Accounts for a message that has arrived. Returns `false` if the sender had no credit for it.
    #[inline]
    pub fn spend(&mut self, cost: Credit) -> bool {
        let is_covered = self.covers(cost);
        if is_covered {
            self.messages.lent -= cost.messages;
            self.bytes.lent -= cost.bytes;
        }
        is_covered
    }

    /// Keeps a message's credit from going back while the message is in the unexpected queue.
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
    pub(super) fn lend(&mut self) -> Option<Credit> {
        (self.messages.is_due() || self.bytes.is_due())
            .then(|| Credit { messages: self.messages.lend(), bytes: self.bytes.lend() })
    }

    /// The credit that the sender has, once nothing is in flight.
    pub fn lent(&self) -> Credit {
        Credit { messages: self.messages.lent, bytes: self.bytes.lent }
    }

    pub fn held(&self) -> Credit {
        Credit { messages: self.messages.held, bytes: self.bytes.held }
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
