//! The state of the link to one peer.

use std::collections::VecDeque;
use std::net::SocketAddr;

use dlv_list::{Index, VecList};
use telpher_memory::GrantId;

use super::Undelivered;
use super::credit::{ReceiveCredit, SendQueue};
use crate::protocol::table::{OpId, OpRef};
use crate::protocol::wire::{Control, Credit, Lane};
use crate::{Error, PeerStats, Result};

/// How many segments a long message is cut into, if their length allows.
const SEGMENTS: usize = 4;

/// The transport of a link that has not come up.
const NO_TRANSPORT: usize = usize::MAX;

#[derive(Default)]
pub(crate) struct Link {
    /// What the user calls the peer: its world rank, or the number of its connection.
    pub(super) number: u32,
    /// `None` in a job.
    pub(super) address: Option<SocketAddr>,

    /// An index into the endpoint's transports. The next five fields are cached from that transport.
    pub(super) transport: usize,
    pub(super) max_body: usize,
    pub(super) segment_lengths: [usize; 2],
    pub(super) can_poll_peer: bool,
    pub(super) is_buffering: bool,
    pub needs_long_lookahead: bool,
    /// A bit for each other transport that has reached the peer, and is to be disconnected.
    pub(super) unwanted: u32,

    pub(super) phase: Phase,
    /// Why the peer takes no more messages or accesses, if it does not.
    pub(super) error: Option<Box<Error>>,
    /// The peer will start no more messages.
    pub(super) has_stopped_sending: bool,
    /// This side has closed this link, and not the whole endpoint.
    is_hung_up: bool,
    pub(super) undelivered: Undelivered,

    queues: [SendQueue; Lane::ALL.len()],
    pub(super) receive_credits: [ReceiveCredit; Lane::ALL.len()],
    /// The peer's messages that have a record here.
    pub(super) messages: usize,
    pub(super) stats: PeerStats,
    /// It wraps.
    pub segments_received: u32,

    pub(super) control: VecDeque<Control>,
    /// Frames that let the peer free memory, each with the number of device reads that must end first.
    pub(super) after_reads: VecDeque<(u64, Control)>,
    pub(super) reads_started: u64,
    pub(super) reads_ended: u64,
    /// The grants that event handlers have revoked, and whether the peer has finished with each.
    pub(super) revocations: Vec<(GrantId, bool)>,
    /// Operations that wait for room.
    stalled: VecList<OpRef>,
    /// The transport has refused something, and owes an `Event::Room`.
    pub(super) is_full: bool,
    pub(super) is_scheduled: bool,
    /// Messages were the last to get room, and not one-sided traffic.
    messages_went_last: bool,
}

/// How far this side has got with closing a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// It is up, or is being made.
    #[default]
    Open,
    /// The peer has been told that no more messages will start. It has yet to receive some.
    StoppedSending,
    /// `Goodbye` is queued or sent.
    SaidGoodbye,
    /// Nothing more goes either way, but the transport has yet to be told.
    Ended,
    Disconnected,
}

impl Link {
    /// A link that is not up yet. No message may leave, but short ones are copied as if the peer
    /// had this side's limits.
    pub(super) fn new(
        number: u32,
        address: Option<SocketAddr>,
        eager_limit: usize,
        credit: Credit,
    ) -> Self {
        let credit = Credit::by_lane(credit);
        Self {
            number,
            address,
            transport: NO_TRANSPORT,
            max_body: eager_limit,

            queues: credit.map(|credit| SendQueue::new(Credit { messages: 0, ..credit })),
            receive_credits: credit.map(ReceiveCredit::new),
            ..Self::default()
        }
    }

    pub(super) fn bring_up(&mut self, transport: usize, credit: Credit) {
        (self.transport, self.unwanted) = (transport, self.unwanted & !(1 << transport));
        for (queue, credit) in self.queues.iter_mut().zip(Credit::by_lane(credit)) {
            queue.credit = credit;
        }
    }

    /// Makes a new link one that has ended without ever coming up.
    pub(super) fn end_unused(&mut self, error: Option<Box<Error>>) {
        (self.phase, self.error, self.has_stopped_sending) = (Phase::Disconnected, error, true);
    }

    #[inline]
    pub fn number(&self) -> usize {
        self.number as usize
    }

    /// Whether it is between a listener and a client.
    pub fn is_connection(&self) -> bool {
        self.address.is_some()
    }

    /// The index of the transport that carries it, once it has come up.
    pub fn transport(&self) -> Option<usize> {
        self.has_connected().then_some(self.transport)
    }

    #[inline]
    pub fn max_body(&self) -> usize {
        self.max_body
    }

    /// How much of a message of `len` bytes goes in one frame. Segments are short, because the receiver has nothing
    /// to copy until the first has been filled.
    pub fn segment_len(&self, len: usize) -> usize {
        let [shortest, longest] = self.segment_lengths;
        (len / SEGMENTS).next_power_of_two().clamp(shortest, longest)
    }

    /// Whether it has come up. It may have ended since.
    #[inline]
    pub fn has_connected(&self) -> bool {
        self.transport != NO_TRANSPORT
    }

    /// Whether it is up, and carried by `transport`.
    #[inline(always)]
    pub fn is_up_on(&self, transport: usize) -> bool {
        self.transport == transport && !self.has_ended()
    }

    /// Whether the peer takes new messages and accesses.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.error.is_none()
    }

    /// Whether short messages to and from the peer can take the fast path.
    #[inline(always)]
    pub fn has_fast_path(&self) -> bool {
        self.can_poll_peer && self.has_connected() && self.is_open()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    #[inline]
    pub fn is_hung_up(&self) -> bool {
        self.is_hung_up
    }

    /// Whether the peer has yet to hear that this side has stopped sending.
    pub fn is_sending(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.phase == Phase::SaidGoodbye
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.phase >= Phase::Ended
    }

    pub fn is_disconnected(&self) -> bool {
        self.phase == Phase::Disconnected
    }

    /// Has these transports, a bit for each, disconnected in the next pass over the link.
    pub fn mark_unwanted(&mut self, transports: u32) {
        self.unwanted |= transports;
    }

    /// Whether it is not up yet, or has duplicate connections to disconnect.
    #[inline]
    pub fn needs_connector(&self) -> bool {
        !self.has_connected() || self.unwanted != 0
    }

    /// Has new operations fail with `error`. If this side has hung up, they go on failing with `Error::Closed`.
    pub fn refuse(&mut self, error: &Error) {
        if !self.is_hung_up {
            self.error = Some(Box::new(error.clone()));
        }
    }

    pub fn hang_up(&mut self) {
        (self.is_hung_up, self.has_stopped_sending) = (true, true);
    }

    /// Notes that the peer will start no more messages. Returns whether that is new.
    pub fn note_stopped_sending(&mut self) -> bool {
        !std::mem::replace(&mut self.has_stopped_sending, true)
    }

    /// Fails if a connection has lost detached sends.
    pub fn take_undelivered(&mut self) -> Result<()> {
        self.undelivered.take()
    }

    #[inline]
    pub fn queue(&self, lane: Lane) -> &SendQueue {
        &self.queues[lane as usize]
    }

    #[inline]
    pub fn queue_mut(&mut self, lane: Lane) -> &mut SendQueue {
        &mut self.queues[lane as usize]
    }

    pub fn queued_sends(&self) -> impl Iterator<Item = OpId> {
        self.queues.iter().flat_map(SendQueue::iter).copied()
    }

    #[inline]
    pub fn receive_credit(&self, lane: Lane) -> &ReceiveCredit {
        &self.receive_credits[lane as usize]
    }

    #[inline]
    pub fn receive_credit_mut(&mut self, lane: Lane) -> &mut ReceiveCredit {
        &mut self.receive_credits[lane as usize]
    }

    /// The peer's messages that have a record here, matched or not.
    pub fn messages(&self) -> usize {
        self.messages
    }

    /// What the peer's messages in the unexpected queue take up.
    pub fn unexpected(&self) -> Credit {
        self.receive_credits.iter().map(ReceiveCredit::held).fold(Credit::default(), Credit::plus)
    }

    /// For an endpoint's link to itself: whether a message is in flight, or is about to leave.
    pub fn is_looping_back(&self) -> bool {
        let is_in_flight =
            |lane| self.receive_credit(lane).lent().messages != self.queue(lane).credit().messages;
        let user = self.queue(Lane::User);
        is_in_flight(Lane::User)
            || is_in_flight(Lane::Notifications)
            || user.credit().messages > 0 && !user.is_empty()
    }

    pub fn stats(&self) -> PeerStats {
        let Credit { messages: unexpected_messages, bytes: unexpected_bytes } = self.unexpected();
        let queued_sends = self.queues.iter().map(SendQueue::len).sum();
        PeerStats { queued_sends, unexpected_messages, unexpected_bytes, ..self.stats }
    }

    #[inline]
    pub fn stats_mut(&mut self) -> &mut PeerStats {
        &mut self.stats
    }

    #[inline(always)]
    pub fn count_sent(&mut self, len: usize) {
        self.stats.messages_sent += 1;
        self.stats.bytes_sent = self.stats.bytes_sent.wrapping_add(len as u64);
    }

    #[inline(always)]
    pub fn count_received(&mut self, len: usize) {
        self.stats.messages_received += 1;
        self.stats.bytes_received = self.stats.bytes_received.wrapping_add(len as u64);
    }

    /// Has `op` resumed once there is room, unless it already has a `place` in that queue.
    pub fn stall(&mut self, op: OpRef, place: &mut Option<Index<OpRef>>) {
        place.get_or_insert_with(|| self.stalled.push_back(op));
    }

    /// Undoes [`stall`](Self::stall), as an operation must before its record goes.
    #[inline]
    pub fn unstall(&mut self, place: &mut Option<Index<OpRef>>) {
        place.take().map(|place| self.stalled.remove(place));
    }

    pub fn pop_stalled(&mut self) -> Option<OpRef> {
        self.stalled.pop_front()
    }

    pub fn stalled(&self) -> usize {
        self.stalled.len()
    }

    /// Whether messages get room before one-sided traffic does. Either can keep a link full, so the
    /// last to [get room](Self::note_served) goes second.
    pub fn do_messages_go_first(&self) -> bool {
        !self.messages_went_last
    }

    pub fn note_served(&mut self, were_messages: bool) {
        self.messages_went_last = were_messages;
    }
}
