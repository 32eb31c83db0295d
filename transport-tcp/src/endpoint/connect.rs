//! Making links, one for each pair whoever dials.
//!
//! A side that accepts a connection drops its own attempt. The [`tie_break`] applies only once that attempt may have
//! sent its proof, since the peer cannot accept it earlier. So two crossing connections are never both accepted or both
//! refused, and one direction that works is enough.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use telpher_auth::{HandshakeId, tie_break};

use super::{Endpoint, Event};
use crate::dial::Dial;
use crate::handshake::{Failure, TICK, Verdict};
use crate::link::Link;
use crate::poller::Source;
use crate::socket::{self, Broken};

impl Endpoint {
    /// Starts to connect, to the first of `addresses` that works. It ends in [`Connected`](Event::Connected) or
    /// [`Lost`](Event::Lost). The peer accepts by itself while it is serviced.
    ///
    /// Both sides may ask at once. The call does nothing if there is a link or an attempt at one.
    /// A pair whose link has ended cannot be connected again.
    pub fn connect(&mut self, peer: u32, addresses: &[SocketAddr]) {
        match self.verdict_on(peer) {
            Verdict::Unknown => self.lose(peer, Failure::Unknown),
            Verdict::Spent if self.gone.contains(&peer) => {
                self.lose(peer, "its connection has ended")
            }
            Verdict::Accepted if !self.dials.contains_key(&peer) => {
                self.dials.insert(peer, Dial::new(peer, addresses));
                self.advance_dial(peer);
            }
            _ => {}
        }
        // The caller may not have armed the endpoint, nor be about to poll it.
        if !self.events.is_empty() {
            self.poller.wake();
        }
    }

    /// Makes a non-blocking socket, whose other end the caller trusts, the link to `peer`. It ends in
    /// [`Connected`](Event::Connected) or [`Lost`](Event::Lost).
    ///
    /// The number may be that of a peer which has been [disconnected](Self::disconnect).
    ///
    /// # Panics
    /// If `peer` has a link, or is not below the number of endpoints.
    pub fn adopt(&mut self, peer: u32, socket: OwnedFd) {
        assert!(self.links.0[peer as usize].is_none(), "peer {peer} has a link");
        self.gone.remove(&peer);
        let tuned = socket::tune(&socket, &self.options);
        match tuned.and_then(|()| self.poller.add(&socket, Source::Peer(peer))) {
            Ok(()) => self.start_link(peer, socket),
            Err(cause) => self.lose(peer, Broken::from(cause)),
        }
        self.poller.wake();
    }

    pub(super) fn advance_dial(&mut self, peer: u32) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        match dial.advance(&self.options, &self.poller) {
            None => self.poller.wake_within(TICK),
            Some(Ok(socket)) => self.start_link(peer, socket),
            Some(Err(cause)) => self.lose(peer, cause),
        }
    }

    pub(super) fn advance_incoming(&mut self, id: HandshakeId) {
        let Some(((pending, from), outcome)) = self.listener.advance(id) else { return };
        let peer = match outcome {
            Ok(peer) => peer,
            // Peers hang up when their connections cross.
            Err(Failure::Broken(Broken::HungUp)) => return,
            Err(failure) => return self.report_refusal(from, failure),
        };
        let verdict = self.verdict_on(peer);
        match (verdict, pending.send_verdict(verdict)) {
            (Verdict::Accepted, true) => self.start_link(peer, pending.socket),
            (Verdict::Unknown, _) => self.report_refusal(from, Failure::Unknown),
            _ => {}
        }
    }

    /// The verdict that `peer` would get, were it to prove the key now.
    fn verdict_on(&self, peer: u32) -> Verdict {
        let me = self.options.me;
        let has_requested = self.dials.get(&peer).is_some_and(Dial::is_committed);
        match self.links.0.get(peer as usize).filter(|_| peer != me) {
            None => Verdict::Unknown,
            Some(link) if link.is_some() || self.gone.contains(&peer) => Verdict::Spent,
            Some(_) if !tie_break::accepts(me, peer, has_requested) => Verdict::Crossed,
            Some(_) => Verdict::Accepted,
        }
    }

    fn start_link(&mut self, peer: u32, socket: OwnedFd) {
        // Frames may have come with the edge that ended the handshake. Registering again makes a new edge.
        if let Err(cause) = self.poller.unmute(&socket, peer) {
            self.gone.insert(peer);
            return self.lose(peer, Broken::from(cause));
        }
        self.dials.remove(&peer);
        self.outbox.allocate();
        self.inbox.allocate();
        self.links.0[peer as usize] = Some(Box::new(Link::new(socket)));
        self.events.push_back((peer, Event::Connected));
    }

    pub(super) fn report_refusal(&mut self, from: SocketAddr, failure: Failure) {
        self.warn(format!("refused a connection from {from}: {failure}"));
    }

    pub(super) fn warn(&mut self, warning: String) {
        self.events.push_back((self.options.me, Event::Refused(warning)));
    }
}
