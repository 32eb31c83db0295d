//! The links of a listener, which come and go, and the one link of a client.
//!
//! A listener gives each caller the lowest free [`PeerId`], and a *number*, by which its user knows it.
//! Numbers are not used again, so nothing of an old connection is taken for a new one. An id is, once
//! its link is disconnected and no handle, message or place in the queue refers to it.
//!
//! A connection has no ring, news or collectives. Whether it lives is nobody else's business.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use foldhash::HashMap;

use super::effects::Notice;
use super::linger::Linger;
use super::link::{Link, Phase};
use super::{Core, Credit};
use crate::peer::PeerId;
use crate::{Error, Result, TransportKind, error};

/// How many connections that have ended with nothing to receive are kept for `accept`. A server that
/// only receives from any peer never asks for them.
const SPENT_BACKLOG: usize = 128;

/// The memory that the messages of departed clients may take before the oldest are dropped, and what a message
/// takes besides its payload.
const DEPARTED_BYTES: usize = 1 << 30;
const MESSAGE_BYTES: usize = 160;

/// The listener's id, on both sides.
pub(crate) const LISTENER: PeerId = PeerId(0);

#[derive(Default)]
pub(super) struct Connections {
    vacant: BTreeSet<PeerId>,
    by_number: HashMap<u32, PeerId>,
    last_number: u32,
    is_accepting: bool,
    /// Those that nobody has accepted, by their place in the queue.
    queue: BTreeMap<u64, PeerId>,
    /// The places of those among them that are of no more use.
    spent: BTreeSet<u64>,
    /// The places of those that have ended and left messages, with the memory that those take.
    departed: BTreeMap<u64, usize>,
    departed_bytes: usize,
}

/// What the two sides have settled before their link is made.
#[derive(Clone)]
pub(crate) struct Session {
    /// Of the other side.
    pub address: SocketAddr,
    /// The same on both sides, and different for each connection.
    pub mark: u64,
    pub passed_over: Vec<(TransportKind, String)>,
}

pub(super) struct Connection {
    pub session: Session,
    /// The client has chosen its transport, and will try no other.
    is_settled: bool,
    handles: usize,
    /// The user's latest handle was dropped in a panic, so the peer is to take this side for dead.
    has_failed: bool,
    /// Its place in the queue, until it is accepted.
    place: Option<u64>,
    /// Set once it closes with nobody waiting for it.
    pub linger: Option<Linger>,
    /// How many of its buffered sends were lost, and why the first was.
    pub undelivered: Option<(usize, Error)>,
}

impl Connections {
    pub fn new(is_accepting: bool) -> Self {
        Self { is_accepting, ..Self::default() }
    }

    fn note_departed(&mut self, place: u64, bytes: Option<usize>) {
        self.departed_bytes -= self.departed.remove(&place).unwrap_or(0);
        self.departed_bytes += bytes.unwrap_or(0);
        self.departed.extend(bytes.map(|bytes| (place, bytes)));
    }
}

impl Core {
    #[inline]
    pub(super) fn is_job(&self) -> bool {
        self.connections.is_none()
    }

    /// Whether this is a listener's endpoint, with links that end one by one.
    pub(super) fn is_listener(&self) -> bool {
        !self.is_job() && self.me == LISTENER
    }

    fn connections(&mut self) -> &mut Connections {
        self.connections.as_mut().expect("a job has no connections")
    }

    pub(super) fn connection(&mut self, peer: PeerId) -> Option<&mut Connection> {
        self.links.get_mut(peer)?.connection.as_deref_mut()
    }

    /// Gives `peer` a link that has yet to be made, and one handle.
    pub fn add_connection(&mut self, peer: PeerId, number: u32, session: Session) {
        let mut link = Link::new(number, self.limits.eager, self.limits.allowance);
        let connection = Connection {
            session,
            is_settled: false,
            handles: 1,
            has_failed: false,
            place: None,
            linger: None,
            undelivered: None,
        };
        link.connection = Some(Box::new(connection));
        match self.links.get_mut(peer) {
            Some(old) => {
                link.scheduled = old.scheduled;
                *old = link;
                self.ended_links -= 1;
            }
            None => self.links.insert(peer, link),
        }
    }

    /// Makes room for a caller, whose transports may then connect with `ticket`. Returns its id, with
    /// one handle. There is none if the listener is full, or takes no more.
    pub fn invite(&mut self, session: Session, ticket: [u8; 16]) -> Option<PeerId> {
        let (unused, limit) = (self.links.len(), self.links.ranks());
        let is_full = |core: &mut Self| unused == limit && core.connections().vacant.is_empty();
        while is_full(self) && (self.drop_spent() || self.drop_departed()) {}
        while self.connections().departed_bytes > DEPARTED_BYTES && self.drop_departed() {}
        let is_open = self.closing.is_none();
        let connections = self.connections.as_mut().filter(|c| c.is_accepting && is_open)?;
        let fresh = (unused < limit).then_some(PeerId(unused as u32));
        let peer = connections.vacant.pop_first().or(fresh)?;
        let number = loop {
            connections.last_number = connections.last_number.checked_add(1).unwrap_or(1);
            if !connections.by_number.contains_key(&connections.last_number) {
                break connections.last_number;
            }
        };
        connections.by_number.insert(number, peer);
        self.add_connection(peer, number, session);
        self.transports.iter_mut().for_each(|transport| transport.invite(peer, ticket));
        Some(peer)
    }

    /// Takes a caller's reasons for its choice of transport, and its socket if that is to carry the link.
    pub fn settle_session(
        &mut self,
        peer: PeerId,
        passed_over: Vec<(TransportKind, String)>,
        socket: Option<OwnedFd>,
    ) {
        if let Some(connection) = self.connection(peer) {
            (connection.session.passed_over, connection.is_settled) = (passed_over, true);
        }
        let link = &self.links[peer.index()];
        if let Some(socket) = socket.filter(|_| !link.is_made() && !link.has_ended())
            && let Some(tcp) = self.transports.iter().position(|t| t.kind() == TransportKind::Tcp)
        {
            self.transports[tcp].adopt(peer, socket);
            self.expect_link(peer, tcp);
        }
    }

    /// Ends a connection whose last attempt at a link has failed.
    pub(super) fn on_setback(&mut self, peer: PeerId, cause: &str) {
        let has_none_left = self.dials.get(&peer).is_some_and(|dial| dial.transports() == 0);
        if has_none_left && self.connection(peer).is_some_and(|connection| connection.is_settled) {
            self.end_link(peer, &self.lost_error(peer, cause.to_owned()));
        }
    }

    /// Queues a link that has just been made for [`accept`](Self::accept).
    pub(super) fn on_connected(&mut self, peer: PeerId) {
        let place = self.next_order();
        if self.connections.as_ref().is_some_and(|connections| connections.is_accepting)
            && let Some(connection) = self.connection(peer)
        {
            connection.place = Some(place);
            self.connections().queue.insert(place, peer);
            self.notify_watchers(self.me);
        }
    }

    /// The oldest connection that nobody has accepted, with a handle, and its number.
    pub fn accept(&mut self) -> Option<Result<(PeerId, u32)>> {
        if let Some(reason) = &self.closing {
            return Some(Err(reason.clone()));
        }
        let (_, &peer) = self.connections().queue.first_key_value()?;
        self.connection(peer)?.handles += 1;
        self.dequeue(peer);
        Some(Ok((peer, self.links[peer.index()].number)))
    }

    /// Turns away later callers, and closes the connections that only the queue has.
    pub fn stop_accepting(&mut self, has_failed: bool) {
        self.connections().is_accepting = false;
        while let Some((_, &peer)) = self.connections().queue.first_key_value() {
            self.dequeue(peer);
            self.note_drop(peer, has_failed);
            self.close_if_unheld(peer);
        }
    }

    pub(super) fn dequeue(&mut self, peer: PeerId) {
        if let Some(place) = self.connection(peer).and_then(|connection| connection.place.take()) {
            self.connections().queue.remove(&place);
            self.connections().spent.remove(&place);
            self.connections().note_departed(place, None);
        }
    }

    pub(super) fn find_connection(&self, number: usize) -> Option<PeerId> {
        let peer = self.connections.as_ref()?.by_number.get(&u32::try_from(number).ok()?)?;
        self.links[peer.index()].is_made().then_some(*peer)
    }

    /// Another handle on the connection with `number`.
    pub fn hold(&mut self, number: usize) -> Result<PeerId> {
        let peer = self.find_connection(number);
        let closed = Error::PeerClosed { rank: number, address: None, hint: String::new() };
        let peer = peer.ok_or_else(|| self.closing.clone().unwrap_or(closed))?;
        self.connection(peer).into_iter().for_each(|connection| connection.handles += 1);
        Ok(peer)
    }

    /// Notes whether one of the user's handles is being dropped in a panic.
    pub fn note_drop(&mut self, peer: PeerId, has_failed: bool) {
        self.connection(peer).into_iter().for_each(|connection| connection.has_failed = has_failed);
    }

    /// Gives up a handle. The last one closes a connection that has been accepted.
    pub fn let_go(&mut self, peer: PeerId) {
        self.connection(peer).into_iter().for_each(|connection| connection.handles -= 1);
        self.close_if_unheld(peer);
    }

    fn close_if_unheld(&mut self, peer: PeerId) {
        let unheld = self.connection(peer).filter(|c| c.handles == 0 && c.place.is_none());
        if let Some(&mut Connection { has_failed, .. }) = unheld {
            if has_failed && !self.links[peer.index()].is_hung_up {
                self.end_link(peer, &Error::Closed);
            }
            self.hang_up(peer);
            if self.closing.is_none() {
                self.linger(peer);
            }
        }
        self.vacate(peer);
    }

    /// Frees the id of a connection, if nothing refers to it any more.
    #[cold]
    pub(super) fn vacate(&mut self, peer: PeerId) {
        let link = &mut self.links[peer.index()];
        let is_over = link.phase == Phase::Disconnected;
        let Some(connection) = link.connection.as_mut().filter(|c| is_over && c.handles == 0)
        else {
            return;
        };
        let (place, messages) = (connection.place, link.messages);
        if let Some(lost) = connection.undelivered.take_if(|_| place.is_none()) {
            let to = error::name(link.number as usize, Some(connection.session.address));
            self.notices.push(Notice::Loss(format!("for {to}, {}", Error::undelivered(lost))));
        }
        if let Some(place) = place {
            let payloads: usize = link.lanes.iter().map(|lane| lane.ledger.held().bytes).sum();
            let bytes = (messages > 0).then_some(payloads + messages * MESSAGE_BYTES);
            self.connections().note_departed(place, bytes);
            // A message may have been put back.
            self.connections().spent.remove(&place);
        }
        let link = &mut self.links[peer.index()];
        if messages > 0 {
            return;
        }
        if let Some(place) = place {
            self.connections().spent.insert(place);
            if self.connections().spent.len() > SPENT_BACKLOG {
                self.drop_spent();
            }
        } else {
            let (number, refusal) = (link.number, link.refusal.take());
            // Its queues go now. What stays is for the ids that are still in those of the endpoint.
            let empty = Link::new(number, 0, Credit { messages: 0, bytes: 0 });
            let (phase, scheduled) = (link.phase, link.scheduled);
            *link = Link { phase, scheduled, refusal, is_silent: true, ..empty };
            self.connections().by_number.remove(&number);
            self.connections().vacant.insert(peer);
        }
    }

    /// Returns whether there was one.
    fn drop_spent(&mut self) -> bool {
        let Some(&place) = self.connections().spent.first() else { return false };
        let peer = self.connections().queue[&place];
        self.dequeue(peer);
        self.close_if_unheld(peer);
        true
    }

    /// Drops the messages of the earliest client that has gone without being accepted. Returns whether there was one.
    fn drop_departed(&mut self) -> bool {
        let Some((&place, _)) = self.connections().departed.first_key_value() else { return false };
        self.connections().note_departed(place, None);
        let peer = self.connections().queue[&place];
        if self.connection(peer).is_some_and(|connection| connection.handles == 0) {
            self.notices.push(Notice::Loss(format!(
                "dropped {} message(s) from {}, which has gone, to make room for new clients: they \
                 had not been received (receive every tag, or raise TELPHER_MAX_CONNECTIONS)",
                self.links[peer.index()].messages,
                self.name_some(&[peer])
            )));
            self.dequeue(peer);
            self.close_if_unheld(peer);
        }
        true
    }

    /// Where the other side of a connection is.
    pub fn address_of(&self, peer: PeerId) -> Option<SocketAddr> {
        Some(self.links.get(peer)?.connection.as_ref()?.session.address)
    }

    /// What the user calls `peer`: its world rank, or the number of its connection.
    pub(super) fn number_of(&self, peer: PeerId) -> usize {
        self.links.get(peer).map_or(peer.0, |link| link.number) as usize
    }

    #[cold]
    pub(super) fn closed_error(&self, peer: PeerId) -> Error {
        let hint = self.shortage.clone();
        Error::PeerClosed { rank: self.number_of(peer), address: self.address_of(peer), hint }
    }

    #[cold]
    pub(super) fn lost_error(&self, peer: PeerId, cause: String) -> Error {
        let cause = cause + &self.shortage;
        Error::PeerLost { rank: self.number_of(peer), address: self.address_of(peer), cause }
    }

    /// The connections that take up an id.
    #[cfg(any(test, feature = "test-hooks"))]
    pub(super) fn count_connections(&self) -> usize {
        self.connections.as_ref().map_or(0, |connections| connections.by_number.len())
    }
}
