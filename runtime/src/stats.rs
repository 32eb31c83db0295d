//! Counts of one peer's traffic.

#![forbid(unsafe_code)]

use crate::TransportKind;

/// What has passed between this side and one peer, from [`Peer::stats`](crate::Peer::stats).
///
/// It covers all communicators, and the messages of collectives. A message counts when it, or its
/// announcement, leaves or arrives. One-sided operations are not messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStats {
    /// The transport, once the pair has connected.
    pub transport: Option<TransportKind>,
    /// The messages that have left.
    pub messages_sent: u64,
    /// Their lengths.
    pub bytes_sent: u64,
    /// Those of them that went by rendezvous. The others were eager.
    pub rendezvous_sent: u64,
    /// The messages that have arrived.
    pub messages_received: u64,
    /// Their lengths.
    pub bytes_received: u64,
    /// Those of them that came by rendezvous.
    pub rendezvous_received: u64,
    /// The bytes of those that were read straight from the peer's memory, and not sent in frames.
    pub bytes_read_directly: u64,
    /// The sends that are now waiting to leave.
    pub queued_sends: usize,
    /// The sends that have been announced, and are now waiting to be received.
    pub unacknowledged_sends: usize,
    /// The messages that are now waiting here for a receive.
    pub unexpected_messages: usize,
    /// The memory of their payloads.
    pub unexpected_bytes: usize,
    /// How many sends have found the peer holding all that it will: a slow receiver.
    pub credit_stalls: u64,
    /// How often the link has been full: a slow network, or a peer that does not poll.
    pub room_stalls: u64,
}
