//! Counts of one peer's traffic.

#![forbid(unsafe_code)]

use crate::TransportKind;

/// What has passed between this side and one peer, from [`Peer::stats`](crate::Peer::stats).
///
/// The counts cover all communicators, and include the messages of collectives. A message is counted when it is sent or
/// arrives, and a rendezvous message when its header does. One-sided operations are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStats {
    /// The transport, once the pair has connected.
    pub transport: Option<TransportKind>,
    /// The number of messages sent.
    pub messages_sent: u64,
    /// The total length of the messages sent.
    pub bytes_sent: u64,
    /// The number of messages sent by rendezvous. The others were eager.
    pub rendezvous_sent: u64,
    /// The number of messages that have arrived.
    pub messages_received: u64,
    /// The total length of the messages that have arrived.
    pub bytes_received: u64,
    /// The number of messages that arrived by rendezvous.
    pub rendezvous_received: u64,
    /// The bytes of rendezvous messages that were read straight from the peer's memory, and not sent in frames.
    pub bytes_read_directly: u64,
    /// The sends that are now queued for transmission.
    pub queued_sends: usize,
    /// The rendezvous sends that are now waiting to be received.
    pub unacknowledged_sends: usize,
    /// The messages that are now waiting here for a receive.
    pub unexpected_messages: usize,
    /// The memory that the payloads of the unexpected messages take.
    pub unexpected_bytes: usize,
    /// How many sends have had to wait for credit, which indicates a slow receiver.
    pub credit_stalls: u64,
    /// How often the link has been full: a slow network, or a peer that does not poll.
    pub room_stalls: u64,
}
