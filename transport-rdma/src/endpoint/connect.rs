//! Making links.
//!
//! ```text
//! resolve address, resolve route, connect(hello) ──▶ check, start the queue pair
//!             check, start the queue pair        ◀── accept(hello)
//!                                      establish ──▶
//!                                    empty write ◀─▶ empty write
//! ```
//!
//! Each hello proves the job's key: the request against the challenge in the listener's
//! [`Contact`], and the answer against the request's nonce. No request is accepted twice.
//!
//! The handshake travels on the management queue pair, and proves nothing about the link's own. So
//! a side reports the link only when its empty write is acknowledged, or a frame arrives.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use telpher_auth::{Key, nonce};

use super::link::{Awaited, Link};
use super::{Endpoint, Pending};
use crate::Contact;
use crate::cm::{Id, Progress};
use crate::credits::Credits;
use crate::verbs::{QueuePair, Request};
use crate::wire::{Challenge, Hello, Refusal};

/// Why an attempt failed.
type Attempt = Result<(), Box<dyn std::error::Error>>;

/// Long enough for a neighbour's discovery to be tried three times.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

/// If a neighbour answers very quickly the kernel misses it, and looks again only when the time is
/// up. So the time is given in short turns.
const RESOLVE_TURN: Duration = Duration::from_millis(100);

/// What keeps a recorded hello from being of any use.
pub(super) struct Nonces {
    /// The challenge in this endpoint's contact.
    pub own: [u8; 16],
    /// For each peer that this side is asking: its challenge, and the request's nonce.
    asking: HashMap<u32, ([u8; 16], [u8; 16])>,
    /// The nonce of each request that has proved the key.
    seen: HashSet<[u8; 16]>,
}

impl Nonces {
    pub fn new() -> Self {
        Self { own: nonce(), asking: HashMap::default(), seen: HashSet::default() }
    }
}

impl Endpoint {
    /// Starts to connect, which ends in [`Connected`](super::Event::Connected) or
    /// [`Lost`](super::Event::Lost). The peer accepts by itself while it is serviced and polled.
    ///
    /// Both sides may ask at once. The call does nothing if there is a link, or an attempt at one.
    /// In a fixed set of peers, a pair that has been connected cannot be again.
    pub fn connect(&mut self, peer: u32, contact: Contact) {
        let Contact { mut address, challenge } = contact;
        // A link-local address is reached through this side's interface, not the peer's.
        if let (SocketAddr::V6(theirs), SocketAddr::V6(ours)) = (&mut address, self.address) {
            theirs.set_scope_id(ours.scope_id());
        }
        if self.links.get(peer).is_none()
            && let Err(cause) = self.begin(peer, address, challenge)
        {
            self.give_up(peer, Some(address), &cause.to_string());
        }
    }

    /// Has `peer` prove `key` in place of the endpoint's, until it is [disconnected](Self::disconnect).
    pub fn invite(&mut self, peer: u32, key: [u8; 16]) {
        self.invitations.insert(peer, key);
    }

    fn key_of(&self, peer: u32) -> Key {
        self.invitations.get(&peer).copied().unwrap_or(self.config.key).into()
    }

    /// Reports as lost a peer that no attempt can be made to reach.
    pub fn report_unreachable(&mut self, peer: u32, cause: &str) {
        self.give_up(peer, None, cause);
    }

    fn begin(&mut self, peer: u32, address: SocketAddr, challenge: [u8; 16]) -> Attempt {
        self.admit(peer)?;
        self.nonces.asking.insert(peer, (challenge, nonce()));
        let mut id = Id::new(&self.channel)?;
        id.resolve_address(self.address, address, RESOLVE_TURN)?;
        self.add_link(peer, id, Some(address))
    }

    fn admit(&self, peer: u32) -> Result<(), Refusal> {
        if peer >= self.config.ranks || peer == self.config.rank {
            return Err(Refusal::Rank);
        }
        if !self.links.is_vacant(peer) {
            return Err(Refusal::Duplicate);
        }
        if self.receives.has_room(self.layout) { Ok(()) } else { Err(Refusal::Full) }
    }

    fn add_link(&mut self, peer: u32, mut id: Id, target: Option<SocketAddr>) -> Attempt {
        if self.listener.is_none() {
            return Err("the device has failed".into());
        }
        let (depth, first) = (self.layout.send_depth, self.config.first_sequence);
        self.watch.start_ticking()?;
        let receives = self.receives.open(peer, &self.device, self.layout)?;
        let pair = QueuePair::new(&self.device, &self.completions, receives, depth, first);
        let pair = pair.inspect_err(|_| self.receives.close(peer))?;
        id.label(peer);
        self.peers.insert(pair.number(), peer);
        self.links.insert(peer, Link::new(pair, id, target));
        Ok(())
    }

    fn hello(&self, to: u32, nonce: [u8; 16]) -> Hello {
        Hello {
            version: self.config.version,
            nonce,
            from: self.config.rank,
            to,
            slot_bytes: self.layout.slot_bytes as u32,
            window: self.layout.window as u32,
            mtu: self.device.port().mtu,
            read_depth: self.device.limits().read_depth,
        }
    }

    /// Answers a connection request. A stranger's leaves no trace here.
    pub(super) fn answer(&mut self, id: Id, data: &[u8]) {
        let challenge = Challenge::Request(self.nonces.own);
        let checked = self.hello(0, [0; 16]).answer(data, |peer| self.key_of(peer), challenge);
        let checked = checked.and_then(|theirs| {
            // An invitation's key goes with its link, and any recording with that.
            let is_new = self.invitations.contains_key(&theirs.from)
                || self.nonces.seen.insert(theirs.nonce);
            self.settle_crossing(theirs.from, is_new)?;
            self.admit(theirs.from)?;
            Ok(theirs)
        });
        match checked {
            Ok(theirs) => {
                if let Err(cause) = self.accept(id, &theirs) {
                    self.give_up(theirs.from, None, &cause.to_string());
                }
            }
            Err(refusal) => id.reject(&refusal.encode()),
        }
    }

    /// If this side has asked too, the higher rank's request stands and the other is forgotten.
    ///
    /// A request that is not new never stands. It is a recording, or its refusal was lost.
    fn settle_crossing(&mut self, peer: u32, is_new: bool) -> Result<(), Refusal> {
        let Some(link) = self.links.get(peer).filter(|link| link.is_unanswered()) else {
            return if is_new { Ok(()) } else { Err(Refusal::Duplicate) };
        };
        if peer < self.config.rank || !is_new {
            return Err(Refusal::Crossed);
        }
        // Its queue pair was never started, so it has left nothing in any queue.
        self.peers.remove(&link.pair.number());
        self.links.remove(peer);
        Ok(())
    }

    fn accept(&mut self, id: Id, theirs: &Hello) -> Attempt {
        let (peer, ours) = (theirs.from, self.hello(theirs.from, nonce()));
        self.nonces.asking.remove(&peer);
        self.add_link(peer, id, None)?;
        let key = self.key_of(peer);
        let Some(link) = self.links.get_mut(peer) else { return Ok(()) };
        link.start(&ours, theirs, self.config.link_timeout)?;
        let Some(id) = &mut link.id else { return Ok(()) };
        let hello = ours.encode(key, Challenge::Answer(theirs.nonce));
        Ok(id.accept(link.pair.number(), ours.path(theirs).read_depth, &hello)?)
    }

    /// Acts on news of a peer's connection.
    pub(super) fn advance(&mut self, peer: u32, progress: Progress) {
        if let Err(cause) = self.try_advance(peer, progress) {
            self.close(peer, &cause.to_string());
        }
    }

    fn try_advance(&mut self, peer: u32, progress: Progress) -> Attempt {
        // Only a side that has asked has a use for them.
        let (challenge, nonce) = self.nonces.asking.get(&peer).copied().unwrap_or_default();
        let (ours, key) = (self.hello(peer, nonce), self.key_of(peer));
        let Some(link) = self.links.get_mut(peer) else { return Ok(()) };
        if let Progress::Accepted(data) = &progress {
            let theirs = ours.answer(data, |_| key, Challenge::Answer(nonce))?;
            if theirs.from != peer {
                return Err(Refusal::Rank.into());
            }
            link.start(&ours, &theirs, self.config.link_timeout)?;
        }
        let Some(id) = &mut link.id else { return Ok(()) };
        match progress {
            Progress::AddressTimedOut => match link.target {
                Some(target) if link.began.elapsed() < RESOLVE_TIMEOUT => {
                    id.resolve_address(self.address, target, RESOLVE_TURN)?;
                }
                _ => return Err("no machine answers to that address".into()),
            },
            Progress::AddressResolved => id.resolve_route(RESOLVE_TIMEOUT)?,
            Progress::RouteResolved => {
                let hello = ours.encode(key, Challenge::Request(challenge));
                id.connect(link.pair.number(), ours.read_depth, &hello)?;
            }
            Progress::Accepted(_) | Progress::Established => {
                if link.target.is_some() {
                    id.establish()?;
                }
                link.stage(peer, Request::probe(Awaited::Handshake), &mut self.staged);
            }
            Progress::Rejected(data) => {
                return Err(match Refusal::decode(&data) {
                    Some(Refusal::Crossed) => return Ok(()),
                    Some(refusal) => refusal.into(),
                    None if link.target.is_some() => "the connection was refused".into(),
                    None => "the peer gave up".into(),
                });
            }
            Progress::Disconnected => {
                return Err("the peer has closed the connection or ended".into());
            }
            Progress::Failed(cause) => return Err(cause.into()),
        }
        Ok(())
    }

    /// Ends an attempt, whether or not it got as far as a link.
    fn give_up(&mut self, peer: u32, target: Option<SocketAddr>, cause: &str) {
        if self.links.get(peer).is_some() {
            return self.close(peer, cause);
        }
        self.backlog.push_back(Pending::Lost(peer, self.failed_attempt(target, cause)));
        self.watch.ring();
    }

    pub(super) fn failed_attempt(&self, target: Option<SocketAddr>, cause: &str) -> String {
        let (device, ip) = (self.device.name(), self.address.ip());
        match target {
            Some(target) => format!("cannot connect from {ip} on {device} to {target}: {cause}"),
            None => format!("cannot connect at {ip} on {device}: {cause}"),
        }
    }
}

impl Link {
    /// Whether this side has asked to connect, and still waits to be accepted.
    fn is_unanswered(&self) -> bool {
        self.target.is_some() && self.id.is_some() && self.message_bytes == 0
    }

    /// Settles what both sides can do, and starts the queue pair. Its receives are posted already.
    fn start(&mut self, ours: &Hello, theirs: &Hello, timeout: Duration) -> crate::Result<()> {
        let Some(id) = &self.id else { return Ok(()) };
        self.credits = Credits::new(theirs.window, ours.window);
        self.message_bytes = ours.slot_bytes.min(theirs.slot_bytes) as usize;
        self.pair.start(ours.path(theirs), timeout, |state| id.route(state))
    }
}
