//! What an endpoint knows of one peer, and the frames that wait to go to it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::connections::Connection;
use super::credit::{Credit, Ledger};
use super::data::Source;
use super::envelope::Lane;
use super::fifo::{Fifo, Item};
use super::frame::{Control, Violation};
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::streams::Streams;
use super::table::OpId;
use super::{Core, Job, WaiterId};
use crate::peer::PeerId;
use crate::transport::{Fill, Header, Transport};
use crate::{Error, PeerStats};

/// How many stalled jobs one pass lets try again. Waking them all for one frame's room would take
/// quadratic time, and waking one would leave room unused.
pub(super) const RESUMED_PER_PASS: usize = 4;

/// How many segments a long message is cut into, if their length allows.
const SEGMENTS: usize = 4;

/// The control frames that a connection may have queued besides those that answer its messages: one for each
/// of this side's own sends that a peer with the default limits can hold.
const SPARE_REPLIES: usize = 1 << 18;

/// Stands for the transport of a link that has not been made.
const NO_TRANSPORT: usize = usize::MAX;

pub(super) struct Link {
    /// An index into the endpoint's transports.
    pub transport: usize,
    /// What the user calls the peer: its world rank, or the number of its connection.
    pub number: u32,
    pub max_body: usize,
    pub least_segment: usize,
    pub can_listen: bool,
    pub lanes: [LaneState; Lane::ALL.len()],
    /// Why the peer takes no more messages or accesses, if it does not.
    pub refusal: Option<Box<Error>>,
    /// The peer will start no more messages.
    pub is_silent: bool,
    /// This side has closed this link alone.
    pub is_hung_up: bool,
    /// This side has closed before its `Hello` was answered, so the peer may hang up without a word.
    pub is_unconfirmed: bool,
    pub phase: Phase,
    pub stats: PeerStats,
    /// The peer's messages that have a record here.
    pub messages: usize,
    /// The futures that wait for the link to be made, or to end.
    pub watchers: BTreeSet<WaiterId>,
    /// `None` in a job.
    pub connection: Option<Box<Connection>>,
    /// Cleared along with `refusal`, for accesses that go straight to mapped memory.
    pub open_flag: Option<Arc<AtomicBool>>,

    pub control: VecDeque<Control>,
    /// Frames that let the peer free memory, each with the number of reads that must end first.
    pub after_reads: VecDeque<(u64, Control)>,
    pub reads_started: u64,
    pub reads_ended: u64,
    /// One-sided traffic to the peer and from it. Most links of a large job have none.
    pub outbound: Option<Box<Outbound>>,
    pub inbound: Option<Box<Inbound>>,
    /// Jobs that found no room.
    pub stalled: Fifo<Job>,
    pub streams: Option<Box<Streams>>,

    /// Sends that have been announced and not acknowledged.
    pub announced: usize,
    /// Buffered sends that have not been delivered.
    pub buffered: usize,
    /// Counts the segments that have left, but for those that were asked for again.
    pub new_segments: u64,
    /// The transport has refused something, and owes an `Event::Room`.
    pub full: bool,
    pub scheduled: bool,
    pub messages_went_last: bool,
    pub warned_of_limit: bool,

    /// The transports on which it could not be made, and why.
    pub setbacks: Vec<(usize, String)>,
    /// A bit for each other transport that has a connection to the peer, which is to be hung up.
    pub strays: u32,
    /// How much of the [news](super::roll) the peer has been sent, if this link relays it.
    pub told: Option<usize>,
}

pub(super) struct LaneState {
    /// What this side may still send.
    pub credit: Credit,
    /// Sends that wait for credit or room, in the order of posting.
    pub queue: Fifo<OpId>,
    pub ledger: Ledger,
}

/// Only sends are queued by their key alone.
impl Item for OpId {
    fn job(&self) -> Option<Job> {
        Some(Job::Send(*self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// It is up, or is being made.
    Open,
    /// We have said that no more messages will start. Some have yet to be received.
    Silent,
    /// Our `Goodbye` is queued or sent.
    Leaving,
    /// Nothing more goes either way, but the transport has yet to be told.
    Ended,
    Disconnected,
}

impl Link {
    /// A link that has yet to be made. No message may leave, but short ones are copied as if the peer
    /// had this side's limits.
    pub fn new(number: u32, eager_limit: usize, allowance: Credit) -> Self {
        let lane = |limit| LaneState {
            credit: Credit { messages: 0, ..limit },
            queue: Fifo::default(),
            ledger: Ledger::new(limit),
        };
        Self {
            transport: NO_TRANSPORT,
            number,
            max_body: eager_limit,
            least_segment: 0,
            can_listen: false,
            lanes: Credit::by_lane(allowance).map(lane),
            refusal: None,
            is_silent: false,
            is_hung_up: false,
            is_unconfirmed: false,
            phase: Phase::Open,
            stats: PeerStats::default(),
            messages: 0,
            watchers: BTreeSet::new(),
            connection: None,
            open_flag: None,
            control: VecDeque::new(),
            after_reads: VecDeque::new(),
            reads_started: 0,
            reads_ended: 0,
            outbound: None,
            inbound: None,
            stalled: Fifo::default(),
            streams: None,
            announced: 0,
            buffered: 0,
            new_segments: 0,
            full: false,
            scheduled: false,
            messages_went_last: false,
            warned_of_limit: false,
            setbacks: Vec::new(),
            strays: 0,
            told: None,
        }
    }

    /// Takes the sizes of the transport that is to carry it.
    pub fn measure(&mut self, transport: &dyn Transport, peer: PeerId) {
        self.max_body = transport.max_body(peer);
        self.least_segment = transport.min_segment().min(self.max_body);
        self.can_listen = transport.can_poll_peer();
    }

    /// Whether it is up, or has been.
    #[inline]
    pub fn is_made(&self) -> bool {
        self.transport != NO_TRANSPORT
    }

    #[inline]
    pub fn lane(&mut self, lane: Lane) -> &mut LaneState {
        &mut self.lanes[lane as usize]
    }

    #[inline]
    pub fn outbound(&mut self) -> &mut Outbound {
        self.outbound.get_or_insert_default()
    }

    #[inline]
    pub fn inbound(&mut self) -> &mut Inbound {
        self.inbound.get_or_insert_default()
    }

    #[inline(always)]
    pub fn count_received(&mut self, len: usize) {
        self.stats.messages_received += 1;
        self.stats.bytes_received = self.stats.bytes_received.wrapping_add(len as u64);
    }

    /// Whether something that has completed for its caller has yet to be delivered.
    pub fn owes_delivery(&self) -> bool {
        self.buffered > 0 || self.outbound.as_ref().is_some_and(|outbound| outbound.unapplied > 0)
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.phase >= Phase::Ended
    }

    /// How much of a message of `len` bytes goes in one frame. The receiver has nothing to copy until
    /// the first has been filled, so it is a small part.
    pub fn segment_len(&self, len: usize) -> usize {
        (len / SEGMENTS).next_power_of_two().clamp(self.least_segment, self.max_body)
    }

    /// For a rank's link to itself, whether a send is on its way or about to be.
    pub fn is_looping_back(&self) -> bool {
        let [user, _, notifications] = &self.lanes;
        [user, notifications].iter().any(|lane| lane.ledger.lent_messages() != lane.credit.messages)
            || user.credit.messages > 0 && !user.queue.is_empty()
    }
}

impl Core {
    /// The transport that reaches `peer`. Event handlers cannot have it: they queue frames instead.
    #[inline]
    pub(super) fn transport(&mut self, peer: PeerId) -> &mut dyn Transport {
        &mut *self.transports[self.links[peer.index()].transport]
    }

    /// Makes a call that needs room on the link, and books the result.
    #[inline(always)]
    pub(super) fn attempt(
        &mut self,
        peer: PeerId,
        call: impl FnOnce(&mut dyn Transport) -> bool,
    ) -> bool {
        let link = &mut self.links[peer.index()];
        let accepted = call(&mut *self.transports[link.transport]);
        if accepted {
            self.unsubmitted |= 1 << link.transport;
        } else {
            self.full_links += usize::from(!link.full);
            link.stats.room_stalls += u64::from(!link.full);
            (link.full, self.refused) = (true, true);
        }
        accepted
    }

    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        peer: PeerId,
        header: Header,
        len: usize,
        fill: Fill<'_>,
    ) -> bool {
        let sent = self.attempt(peer, |transport| transport.send(peer, header, len, fill));
        if sent {
            self.burn(len);
        }
        sent
    }

    /// Sends `len` bytes of `source`, from `offset` on.
    #[inline(always)]
    pub(super) fn transmit_part(
        &mut self,
        peer: PeerId,
        header: Header,
        source: &impl Source,
        (offset, len): (usize, usize),
    ) -> bool {
        let Some(bytes) = source.as_bytes() else {
            return self.transmit(peer, header, len, &mut |body| source.pack(offset, body));
        };
        let body = &bytes[offset..][..len];
        let sent = self.attempt(peer, |transport| transport.send_bytes(peer, &header, body));
        if sent {
            self.burn(len);
        }
        sent
    }

    pub(super) fn transmit_control(&mut self, peer: PeerId, control: Control) -> bool {
        let (header, words) = control.encode();
        self.transmit(peer, header, 8 * words.len(), &mut |body| {
            for (bytes, word) in body.as_chunks_mut().0.iter_mut().zip(&words) {
                *bytes = word.to_le_bytes();
            }
        })
    }

    pub(super) fn queue_control(&mut self, peer: PeerId, control: Control) {
        let link = &mut self.links[peer.index()];
        if !link.has_ended() {
            link.control.push_back(control);
            self.schedule(peer);
        }
    }

    /// Queues a frame that lets the peer free memory. A device that read from freed memory would
    /// break the connection, so the frame waits for the reads that are under way.
    pub(super) fn queue_after_reads(&mut self, peer: PeerId, control: Control) {
        let link = &mut self.links[peer.index()];
        if link.reads_ended == link.reads_started {
            self.queue_control(peer, control);
        } else if !link.has_ended() {
            link.after_reads.push_back((link.reads_started, control));
        }
    }

    pub(super) fn on_read_ended(&mut self, peer: PeerId) {
        let link = &mut self.links[peer.index()];
        link.reads_ended += 1;
        let ended = link.reads_ended;
        if link.outbound.as_ref().is_some_and(|outbound| outbound.is_backed_up()) {
            self.schedule(peer);
        }
        while let Some((_, control)) =
            self.links[peer.index()].after_reads.pop_front_if(|(reads, _)| *reads <= ended)
        {
            self.queue_control(peer, control);
        }
    }

    pub(super) fn on_room(&mut self, peer: PeerId) {
        self.full_links -= usize::from(std::mem::take(&mut self.links[peer.index()].full));
        self.schedule(peer);
    }

    /// Has `waiter` told when the link to `peer`, which has been engaged, is made, refuses sends, has
    /// delivered a buffered one, or ends.
    /// A listener's link to itself tells of new connections.
    pub fn watch(&mut self, peer: PeerId, waiter: WaiterId) {
        self.links[peer.index()].watchers.insert(waiter);
    }

    pub fn unwatch(&mut self, peer: PeerId, waiter: WaiterId) {
        self.links[peer.index()].watchers.remove(&waiter);
    }

    pub(super) fn notify_watchers(&mut self, peer: PeerId) {
        let watchers = &self.links[peer.index()].watchers;
        watchers.iter().for_each(|&waiter| self.waiters.notify(waiter.into()));
    }

    /// Has the next pass of [`work`](Self::work) look at the link.
    #[inline]
    pub(super) fn schedule(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.links[peer.index()].scheduled, true) {
            self.scheduled.push_back(peer);
        }
    }

    /// Ends a connection whose peer goes on asking, and reads no replies. An honest one has to read to
    /// get credit, and each message that it has credit for makes a few replies at most.
    fn check_backlog(&mut self, peer: PeerId) {
        let link = &self.links[peer.index()];
        let most = 3 * self.limits.allowance.messages + SPARE_REPLIES;
        if link.connection.is_some() && link.control.len() + link.after_reads.len() > most {
            self.expel(peer, Violation("requests whose replies it does not read"));
        }
    }

    /// Sends what waits for the link, the most urgent first, for as long as there is room.
    pub(super) fn flush(&mut self, peer: PeerId) {
        let link = &self.links[peer.index()];
        if (!link.is_made() || link.strays != 0) && !self.settle_link(peer) {
            return;
        }
        let link = &mut self.links[peer.index()];
        // First, since it needs no room, and still as scheduled, since its answers leave below.
        let has_obeyed = link.inbound.is_none() || self.obey_deferred(peer);
        let link = &mut self.links[peer.index()];
        link.scheduled = false;
        if !has_obeyed && !link.has_ended() {
            self.schedule(peer);
        } else if link.has_ended() {
            return self.disconnect(peer);
        }
        self.resume_lots(peer);
        // Before a `Goodbye`, after which the peer listens no more.
        if !self.flush_news(peer) {
            return;
        }
        while let Some(&control) = self.links[peer.index()].control.front() {
            if !self.transmit_control(peer, control) {
                return self.check_backlog(peer);
            }
            self.links[peer.index()].control.pop_front();
        }
        // A pass that runs out of fuel is followed by another, which the order below survives.
        let finished = self.flush_lane(peer, Lane::Internal)
            && self.flush_lane(peer, Lane::Notifications)
            && self.flush_bulk(peer);
        if self.links[peer.index()].full {
            return;
        }
        for _ in 0..RESUMED_PER_PASS {
            let Some(job) = self.links[peer.index()].stalled.pop_front() else { break };
            self.resume(job);
        }
        if !finished || !self.links[peer.index()].stalled.is_empty() {
            self.schedule(peer);
        }
    }

    /// Sends messages and one-sided traffic. Either can fill the link for good, so the one that was the last to
    /// get room goes second. Returns `false` if room or fuel ran out.
    fn flush_bulk(&mut self, peer: PeerId) -> bool {
        let went_last = self.links[peer.index()].messages_went_last;
        let have_finished = [!went_last, went_last].map(|is_messages| {
            let fuel = self.fuel;
            let has_finished = if is_messages {
                self.flush_lane(peer, Lane::User)
            } else {
                self.flush_answers(peer) && self.flush_orders(peer)
            };
            if self.fuel < fuel {
                self.links[peer.index()].messages_went_last = is_messages;
            }
            has_finished
        });
        have_finished == [true; 2]
    }
}
