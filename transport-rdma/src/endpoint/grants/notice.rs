//! What the two ends of a link tell each other of their grants. Notices travel in order with the link's frames.

use serde::{Deserialize, Serialize};
use telpher_memory::{GrantId, Remote};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::endpoint) enum Notice {
    /// The sender has made its pairs. If it `has_grants`, the receiver must make its own, or say `Closed`.
    Open {
        pairs: PairNumbers,
        has_grants: bool,
    },
    /// The sender's pairs are started, and the keys of all its grants so far have been sent.
    Opened,
    /// The sender has no pairs, and never will.
    Closed,
    Granted(GrantId, Key),
    /// The key of the next window of a grant that is too long for one.
    Window(GrantId, u32),
    Revoked(GrantId),
    /// The sender will never use the keys of so many more revoked grants, oldest first.
    Forgotten(u32),
    /// The sender's origin pair has failed. It had been started with this packet sequence number (PSN).
    Restart(u32),
    /// The sender's target pair has been reset, and expects this PSN next.
    Restarted(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::endpoint) struct PairNumbers {
    pub origin: u32,
    pub target: u32,
    /// The first PSN that the target pair expects.
    pub psn: u32,
}

/// How to reach a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    /// Its first byte.
    pub start: Remote,
    /// Its length.
    pub len: usize,
    /// Whether it may be written.
    pub is_writable: bool,
}
