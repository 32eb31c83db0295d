//! The links of an endpoint: which transport carries each, its credit, its queues, and whether it is still open.
//!
//! This is the only part of the protocol that holds the transports.

mod credit;
mod device;
mod grants;
mod state;
mod transmit;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

pub(crate) use self::device::{Method, Read, ReadFor};
pub(crate) use self::state::Link;
use self::state::Phase;
pub(crate) use self::transmit::RESUMED_PER_PASS;
use super::table::PeerMap;
use super::wire::{Control, Credit, Lane};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::transport::Transport;
use crate::{Error, PeerStats, Result, error};

/// The listener's id, on both sides of a connection.
pub(crate) const LISTENER: PeerId = PeerId(0);

/// The most peers that a warning names.
const MAX_NAMED: usize = 4;

/// What an endpoint is to its peers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Rank,
    Listener,
    Client,
}

/// A peer gets a link on first use. Indexing is for peers that have one.
#[derive(Default)]
pub(crate) struct Links {
    me: PeerId,
    role: Role,
    eager_limit: usize,
    /// What each peer may have waiting here, of the user's messages.
    initial_credit: Credit,

    transports: Vec<Box<dyn Transport>>,
    /// A bit for each transport that has been given frames since its last `submit`.
    unsubmitted: u32,
    may_cork: bool,
    /// A transport has refused something since the transports were last armed.
    was_refused: bool,
    /// Some link's transport holds back what it cannot write at once.
    has_buffering_link: bool,

    by_peer: PeerMap<Link>,
    /// The peers that have a link. Iterators share the list, so that they borrow nothing.
    peers: Arc<Vec<PeerId>>,
    /// The links that have something to do.
    scheduled: VecDeque<PeerId>,
    /// How many links have ever come up, are full now, and have ended.
    connected: usize,
    full: usize,
    ended: usize,

    /// By id: whether the rank is known to have closed, with or without a link to this one.
    has_closed: Vec<bool>,
    /// Appended to errors about a peer that has gone.
    departure_hint: String,
    /// The error of all operations, once this endpoint has begun to close.
    closing: Option<Error>,
    undelivered: Undelivered,
    /// The sum of the counts of the connections that have been cleared.
    forgotten: PeerStats,
}

/// How many detached sends and dropped batches were lost, and why the first was.
#[derive(Default)]
struct Undelivered(Option<(usize, Error)>);

impl Undelivered {
    fn add(&mut self, cause: Error) {
        self.0.get_or_insert((0, cause)).0 += 1;
    }

    fn take(&mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |lost| Err(Error::undelivered(lost)))
    }
}

impl Links {
    /// Every peer's id is below `size`. The first of `transports` carries the link from `me` to itself, which
    /// has yet to be [brought up](Self::bring_up).
    pub fn new(
        transports: Vec<Box<dyn Transport>>,
        me: PeerId,
        size: u32,
        role: Role,
        settings: &Settings,
    ) -> Self {
        let bytes = settings.unexpected_bytes.min(Credit::MAX_BYTES);
        let mut links = Self {
            me,
            role,
            eager_limit: settings.eager_limit,
            initial_credit: Credit { messages: settings.unexpected_messages, bytes },
            transports,

            has_closed: vec![false; size as usize],
            ..Self::default()
        };
        links.add(me, me.0, None);
        links.read_limits(me, 0);
        links
    }

    #[inline]
    pub fn me(&self) -> PeerId {
        self.me
    }

    #[inline]
    pub fn role(&self) -> Role {
        self.role
    }

    /// The number of ranks in a job, or of ids that a listener has.
    pub fn size(&self) -> usize {
        self.has_closed.len()
    }

    pub fn initial_credit(&self) -> Credit {
        self.initial_credit
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&Link> {
        self.by_peer.get(peer)
    }

    /// The peers that have a link now, in any state. This endpoint is one of them.
    pub fn peers(&self) -> impl ExactSizeIterator<Item = PeerId> + use<> {
        let peers = self.peers.clone();
        (0..peers.len()).map(move |index| peers[index])
    }

    /// Whether the link to `peer` has come up. It may have ended since.
    #[inline]
    pub fn has_connected(&self, peer: PeerId) -> bool {
        self.get(peer).is_some_and(Link::has_connected)
    }

    /// Whether a rank that has had no link to this one may yet connect.
    pub fn expects_connections(&self) -> bool {
        self.closing.is_none() && self.role == Role::Rank && self.connected < self.size()
    }

    /// Gives `peer` a link that is not up yet. A connection has an `address`, and may replace an ended one.
    pub fn add(&mut self, peer: PeerId, number: u32, address: Option<SocketAddr>) {
        let mut link = Link::new(number, address, self.eager_limit, self.initial_credit);
        if let Some(old) = self.get(peer) {
            link.is_scheduled = old.is_scheduled;
            self.ended -= 1;
        } else {
            if let Err(error) = self.check_open(peer) {
                link.end_unused(Some(Box::new(error)));
                self.ended += 1;
            }
            Arc::make_mut(&mut self.peers).push(peer);
        }
        self.by_peer.insert(peer, link);
    }

    /// Opens a link to traffic, with the credit that the peer has granted. It calls no transport, so an event
    /// handler may call it.
    pub fn bring_up(&mut self, peer: PeerId, transport: usize, credit: Credit) {
        self[peer].bring_up(transport, credit);
        self.connected += 1;
        self.has_buffering_link |= self[peer].is_buffering;
    }

    /// Fails with the reason why nothing can be sent to `peer`, if there is one.
    #[inline]
    pub fn check_open(&self, peer: PeerId) -> Result<()> {
        match self.get(peer) {
            Some(link) => link.error.as_deref().cloned().map_or(Ok(()), Err),
            None => self.check_open_without_link(peer),
        }
    }

    #[cold]
    fn check_open_without_link(&self, peer: PeerId) -> Result<()> {
        let closed = self.has_closed(peer).then(|| self.closed_error(peer));
        self.closing.clone().or(closed).map_or(Ok(()), Err)
    }

    /// Whether `peer` is a rank that has said, to this one or another, that it has closed.
    pub fn has_closed(&self, peer: PeerId) -> bool {
        self.has_closed.get(peer.index()) == Some(&true)
    }

    pub fn note_closed(&mut self, peer: PeerId) {
        self.has_closed[peer.index()] = true;
    }

    /// Whether `peer` will start no more messages.
    pub fn has_stopped_sending(&self, peer: PeerId) -> bool {
        self.get(peer).map_or_else(|| self.has_closed(peer), |link| link.has_stopped_sending)
    }

    /// Whether nothing more can pass between this endpoint and `peer`.
    pub fn has_gone(&self, peer: PeerId) -> bool {
        self.get(peer).map_or_else(|| self.has_closed(peer), Link::has_ended)
    }

    /// Why operations fail, if this endpoint has begun to close.
    #[inline]
    pub fn closing(&self) -> Option<&Error> {
        self.closing.as_ref()
    }

    /// Whether this side still receives from `peer`, which has a link.
    #[inline(always)]
    pub fn takes_messages_from(&self, peer: PeerId) -> bool {
        self.closing.is_none() && !self[peer].is_hung_up()
    }

    pub fn begin_close(&mut self, reason: &Error) {
        self.closing = Some(reason.clone());
    }

    /// Tells `peer` how far this side has got with closing. Returns whether that was new, and is now queued.
    ///
    /// `Goodbye` waits while this side `owes_delivery`. Until then the peer is told when all of those
    /// messages have started, so that it does not wait for any other.
    pub fn announce_close(&mut self, peer: PeerId, owes_delivery: bool) -> bool {
        let link = &mut self[peer];
        let (phase, control) = if !owes_delivery {
            (Phase::SaidGoodbye, Control::Goodbye)
        } else if Lane::ALL.iter().all(|&lane| link.queue(lane).is_empty()) {
            (Phase::StoppedSending, Control::Closing { has_stopped_sending: true })
        } else {
            return false;
        };
        let is_new = link.phase < phase;
        if is_new {
            link.phase = phase;
            self.queue_after_reads(peer, control);
        }
        is_new
    }

    /// Whether this side's `Goodbye` would reach `peer` even if the process ended now.
    pub fn is_drained(&mut self, peer: PeerId) -> bool {
        let link = &self[peer];
        link.phase == Phase::SaidGoodbye
            && link.control.is_empty()
            && link.after_reads.is_empty()
            && self.transport(peer).is_drained(peer)
    }

    /// The bytes that the transport has yet to deliver, once this side has said `Goodbye`.
    pub fn backlog(&mut self, peer: PeerId) -> Option<usize> {
        let is_leaving = self[peer].has_connected() && self[peer].phase == Phase::SaidGoodbye;
        is_leaving.then(|| self.transport(peer).backlog(peer))
    }

    /// Stops all traffic on a link. Returns `false` if it had already ended. It calls no transport:
    /// [`disconnect`](Self::disconnect) does that later.
    pub fn end(&mut self, peer: PeerId) -> bool {
        let link = &mut self[peer];
        if link.has_ended() {
            return false;
        }
        (link.phase, link.control, link.after_reads) = (Phase::Ended, [].into(), [].into());
        self.ended += 1;
        true
    }

    pub fn has_any_ended(&self) -> bool {
        self.ended > 0
    }

    pub fn have_all_ended(&self) -> bool {
        self.ended == self.peers.len()
    }

    /// Tells the transports about a link that has ended. Returns `false` if it is open, or they have been told already.
    pub fn disconnect(&mut self, peer: PeerId) -> bool {
        let link = &mut self[peer];
        if link.phase != Phase::Ended {
            return false;
        }
        link.phase = Phase::Disconnected;
        link.unwanted |= if link.has_connected() { 1 << link.transport } else { 0 };
        // A client was invited on every transport but the first, which only reaches this endpoint itself.
        link.unwanted |= if link.is_connection() { !1 } else { 0 };
        self.disconnect_unwanted(peer);
        true
    }

    /// Disconnects the transports that have reached `peer` and do not carry its link.
    pub fn disconnect_unwanted(&mut self, peer: PeerId) {
        let unwanted = std::mem::take(&mut self[peer].unwanted);
        for (index, transport) in self.transports.iter_mut().enumerate() {
            if unwanted >> index & 1 != 0 {
                transport.disconnect(peer);
            }
        }
    }

    /// Frees the queues of a disconnected connection. An empty link stays in its place, since the list of
    /// scheduled links may still name the id.
    pub fn clear(&mut self, peer: PeerId) {
        self.forgotten.add(self[peer].stats());
        let link = &mut self[peer];
        let mut empty = Link::new(link.number, None, 0, Credit::default());
        empty.end_unused(link.error.take());
        empty.is_scheduled = link.is_scheduled;
        *link = empty;
    }

    pub fn forgotten_stats(&self) -> PeerStats {
        self.forgotten
    }

    /// Counts a message that has a record here. A connection's id is not used again while it has any.
    #[inline]
    pub fn hold_message(&mut self, peer: PeerId) {
        self[peer].messages += 1;
    }

    /// An ended connection is scheduled, so that its id can be freed.
    #[inline]
    pub fn release_message(&mut self, peer: PeerId) {
        let link = &mut self[peer];
        link.messages -= 1;
        if link.has_ended() && link.is_connection() {
            self.schedule(peer);
        }
    }

    /// Counts a detached send or a batch that will never arrive. An open listener counts it for the connection, since
    /// its own `close` does not report what connections have lost before.
    pub fn note_loss(&mut self, peer: PeerId, cause: Error) {
        if self.role == Role::Listener && self.closing.is_none() && self[peer].is_connection() {
            self[peer].undelivered.add(cause);
        } else {
            self.undelivered.add(cause);
        }
    }

    /// Fails if anything that had completed for its caller was lost.
    pub fn take_undelivered(&mut self) -> Result<()> {
        self.undelivered.take()
    }

    /// What the user calls `peer`: its world rank, or the number of its connection.
    pub fn number_of(&self, peer: PeerId) -> usize {
        self.get(peer).map_or(peer.index(), Link::number)
    }

    /// Where the other side of a connection is.
    pub fn address_of(&self, peer: PeerId) -> Option<SocketAddr> {
        self.get(peer)?.address
    }

    /// Names peers for the user.
    pub fn name(&self, peers: &[PeerId]) -> String {
        let name = |&peer: &PeerId| error::name(self.number_of(peer), self.address_of(peer));
        let named = peers.iter().take(MAX_NAMED).map(name).collect::<Vec<_>>().join(", ");
        match peers.len().saturating_sub(MAX_NAMED) {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }

    pub fn set_departure_hint(&mut self, hint: String) {
        self.departure_hint = hint;
    }

    #[cold]
    pub fn closed_error(&self, peer: PeerId) -> Error {
        let hint = self.departure_hint.clone();
        Error::PeerClosed { rank: self.number_of(peer), address: self.address_of(peer), hint }
    }

    #[cold]
    pub fn lost_error(&self, peer: PeerId, cause: String) -> Error {
        let cause = cause + &self.departure_hint;
        Error::PeerLost { rank: self.number_of(peer), address: self.address_of(peer), cause }
    }
}

impl Index<PeerId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Link {
        self.by_peer.get(peer).expect("the peer has a link")
    }
}

impl IndexMut<PeerId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut Link {
        self.by_peer.get_mut(peer).expect("the peer has a link")
    }
}
