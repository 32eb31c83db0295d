//! Credit, which bounds what one peer can have waiting at another.
//!
//! Every message costs its sender one message credit, and an eager message also costs bytes. The receiver returns
//! the credit once the message has been matched.

use serde::{Deserialize, Serialize};

/// The longest payload that a receiver keeps inside the message's record, at no cost in bytes. That much fits the
/// cache line of a shared-memory frame's header.
pub(crate) const INLINE_PAYLOAD: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Credit {
    pub messages: usize,
    pub bytes: usize,
}

impl Credit {
    /// What each peer gets for collectives. A rank is seldom more than a few steps ahead of another.
    pub const COLLECTIVES: Self = Self { messages: 1 << 16, bytes: 4 << 20 };

    /// What each peer gets for notifications, which are empty.
    pub const NOTIFICATIONS: Self = Self { messages: 1 << 18, bytes: 0 };

    /// More than any machine has, and small enough that sums of credit do not overflow.
    pub const MAX_BYTES: usize = usize::MAX >> 2;

    /// The cost of an RTS, which leaves its payload with the sender.
    pub const RTS: Self = Self { messages: 1, bytes: 0 };

    /// A peer's initial credit in each lane, given that for the user's messages.
    pub fn by_lane(user: Self) -> [Self; 3] {
        [user, Self::COLLECTIVES, Self::NOTIFICATIONS]
    }

    /// The cost of an eager message: the memory that the receiver needs to keep it.
    #[inline]
    pub fn eager(len: usize) -> Self {
        Self { messages: 1, bytes: if len <= INLINE_PAYLOAD { 0 } else { len.next_power_of_two() } }
    }

    #[inline]
    pub fn covers(self, cost: Self) -> bool {
        self.messages >= cost.messages && self.bytes >= cost.bytes
    }

    #[inline]
    pub fn plus(self, Self { messages, bytes }: Self) -> Self {
        Self { messages: self.messages + messages, bytes: self.bytes + bytes }
    }

    /// For credit that a peer grants, which may be any amount.
    pub fn saturating_plus(self, Self { messages, bytes }: Self) -> Self {
        Self {
            messages: self.messages.saturating_add(messages),
            bytes: self.bytes.saturating_add(bytes),
        }
    }

    #[inline]
    pub fn minus(self, Self { messages, bytes }: Self) -> Self {
        Self { messages: self.messages - messages, bytes: self.bytes - bytes }
    }

    #[inline]
    pub fn saturating_minus(self, Self { messages, bytes }: Self) -> Self {
        Self {
            messages: self.messages.saturating_sub(messages),
            bytes: self.bytes.saturating_sub(bytes),
        }
    }
}
