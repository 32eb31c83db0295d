//! Making links, one for each pair whoever dials.
//!
//! A side that accepts a connection drops its own attempt, and each accepts any but in one case: the
//! higher of the two refuses once it may have sent its own proof, since the lower will accept that.
//! So never are both accepted, or both refused, and one direction that works is enough.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use super::{Endpoint, Event};
use crate::dial::Dial;
use crate::greeting::{Failure, Greeting, TICK, Verdict};
use crate::link::Link;
use crate::socket::{self, Broken};
use crate::watch::Source;

impl Endpoint {
    /// Starts to connect, to the first of `addresses` that works. It ends in
    /// [`Connected`](Event::Connected) or [`Lost`](Event::Lost). The peer accepts by itself while it
    /// is serviced.
    ///
    /// Both sides may ask at once. The call does nothing if there is a link or an attempt at one.
    /// A pair whose link has ended cannot be connected again.
    pub fn connect(&mut self, peer: u32, addresses: &[SocketAddr]) {
        match self.verdict_on(peer) {
            Verdict::Unknown => {
                self.news.push_back((peer, Event::Lost(Failure::Unknown.to_string())));
            }
            Verdict::Spent if self.gone.contains(&peer) => {
                self.news.push_back((peer, Event::Lost("its connection has ended".to_owned())));
            }
            Verdict::Accepted if !self.dials.contains_key(&peer) => {
                self.dials.insert(peer, Dial::new(peer, addresses));
                self.advance_dial(peer);
            }
            _ => {}
        }
        // Its caller may not have armed the endpoint, nor be about to poll it.
        if !self.news.is_empty() {
            self.watch.ring();
        }
    }

    /// Makes the link to `peer` of a non-blocking socket whose other end the caller trusts. It ends in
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
        match tuned.and_then(|()| self.watch.add(&socket, Source::Peer(peer))) {
            Ok(()) => self.start_link(peer, socket),
            Err(cause) => self.lose(peer, Broken::from(cause).to_string()),
        }
        self.watch.ring();
    }

    pub(super) fn advance_dial(&mut self, peer: u32) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        match dial.advance(&self.options, &self.watch) {
            None => self.watch.wake_within(TICK),
            Some(Ok(socket)) => self.start_link(peer, socket),
            Some(Err(cause)) => self.lose(peer, cause),
        }
    }

    pub(super) fn advance_caller(&mut self, place: u32) {
        match self.lobby.advance(place) {
            Some((caller, Ok(peer))) => self.answer(peer, caller.greeting, &caller.from),
            // Peers hang up when their connections cross.
            None | Some((_, Err(Failure::Broken(Broken::HungUp)))) => {}
            Some((caller, Err(failure))) => self.report_refusal(&caller.from, failure),
        }
    }

    /// What to say to `peer`, were it to prove the key now.
    fn verdict_on(&self, peer: u32) -> Verdict {
        let me = self.options.me;
        let is_crossed = || me > peer && self.dials.get(&peer).is_some_and(Dial::is_committed);
        match self.links.0.get(peer as usize).filter(|_| peer != me) {
            None => Verdict::Unknown,
            Some(link) if link.is_some() || self.gone.contains(&peer) => Verdict::Spent,
            Some(_) if is_crossed() => Verdict::Crossed,
            Some(_) => Verdict::Accepted,
        }
    }

    fn answer(&mut self, peer: u32, greeting: Greeting, from: &str) {
        let verdict = self.verdict_on(peer);
        match (verdict, greeting.give_verdict(verdict)) {
            (Verdict::Accepted, true) => self.start_link(peer, greeting.socket),
            (Verdict::Unknown, _) => self.report_refusal(from, Failure::Unknown),
            _ => {}
        }
    }

    fn start_link(&mut self, peer: u32, socket: OwnedFd) {
        // Frames may have come with the event that ended the handshake, and this makes another.
        if let Err(cause) = self.watch.heed(&socket, peer) {
            self.gone.insert(peer);
            return self.lose(peer, Broken::from(cause).to_string());
        }
        self.dials.remove(&peer);
        self.outbox.allocate();
        self.inbox.allocate();
        self.links.0[peer as usize] = Some(Box::new(Link::new(socket)));
        self.news.push_back((peer, Event::Connected));
    }

    pub(super) fn report_refusal(&mut self, from: &str, failure: Failure) {
        self.complain(format!("refused a connection from {from}: {failure}"));
    }

    pub(super) fn complain(&mut self, complaint: String) {
        self.news.push_back((self.options.me, Event::Refused(complaint)));
    }
}
