//! Failure detection in a job: which ranks have gone, and gossip about that.
//!
//! A receive from any rank must not wait for ever on a rank that it has no link to. So each rank keeps a link to its
//! *successor*, the next rank on a ring that has not gone, and whoever sees a link end gossips about it. Gossip travels
//! over *relays*: the links of the ring, and those that happen to exist between ranks a power of two apart. Each item
//! crosses a relay once each way, so a rank handles it a logarithmic number of times at most.
//!
//! That a rank has closed is a fact, since it has said so itself. Any other report is a suspicion, since only one link
//! may have failed. A rank that hears a suspicion tries to connect, and believes it once that has failed.
//!
//! Neighbours that close together may leave nobody to report on them. An unreachable rank is then presumed to have
//! ended as the one before it on the ring did: a host that dies takes consecutive ranks with it, and a job that ends
//! well must not report a loss.
//!
//! The revocations of communicators travel over the same relays, so they reach every live rank whoever dies.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use telpher_auth::codec;

use crate::Error;
use crate::peer::PeerId;
use crate::protocol::cx::{Alarm, Cx};
use crate::protocol::link::Role;
use crate::protocol::table::PeerMap;
use crate::protocol::wire::{
    Checked, CommunicatorId, Control, Data, Revocation, Violation, decode,
};

/// How many ticks the rank before an unreachable one waits for gossip about it. A hop takes tens of microseconds.
const PREDECESSOR_TIMEOUT: u32 = 2;

/// The same for other ranks, which also wait for that predecessor's verdict.
const TIMEOUT: u32 = 5;

/// The longest encoding of an item of gossip, and of their count.
const MAX_ITEM_LEN: usize = 6;

#[derive(Default)]
pub(crate) struct Ring {
    /// By rank. It is empty outside a job.
    fates: Vec<Option<Fate>>,
    /// The ranks, in the order in which their fates have changed.
    log: Vec<PeerId>,
    /// How much of the log each peer that gets gossip has been sent.
    sent: PeerMap<usize>,
    relays: Vec<PeerId>,
    /// How far ahead on the ring the successor is, and the furthest rank that has been probed.
    successor: u32,
    probed: u32,
    /// The fate of the rank before the successor. It starts as `Lost`.
    presumption: Fate,
    /// The ranks that no transport reaches, with the ticks spent waiting for gossip about each.
    unreachable: HashMap<PeerId, u32>,
    /// Those that the search for a successor has passed, with what is presumed of them.
    presumed: HashMap<PeerId, Fate>,
    revocations: BTreeMap<CommunicatorId, Revocation>,
    events: VecDeque<RingEvent>,
}

/// How a rank has gone. Better knowledge sorts later, and replaces the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Fate {
    PresumedClosed,
    #[default]
    Lost,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RingEvent {
    /// The ring needs a link to this rank.
    Connect(PeerId),
    /// This rank is said to have gone, which an attempt to connect will confirm.
    Suspect(PeerId),
    /// This rank has gone without ever having had a link to this one.
    Gone(PeerId),
}

impl Ring {
    pub fn new(ranks: usize) -> Self {
        Self { fates: vec![None; ranks], successor: 1, probed: 1, ..Self::default() }
    }

    /// Events follow `repair`, `on_gossip`, `on_reported_loss` and `on_unreachable`.
    pub fn next_event(&mut self) -> Option<RingEvent> {
        self.events.pop_front()
    }

    fn fate(&self, peer: PeerId) -> Option<Fate> {
        self.fates.get(peer.index()).copied().flatten()
    }

    /// The rank that lies `distance` ahead on the ring, short of a whole turn.
    fn ahead(&self, cx: &Cx, distance: u32) -> Option<PeerId> {
        let (me, ranks) = (cx.links.me().index(), self.fates.len());
        ((distance as usize) < ranks).then(|| PeerId(((me + distance as usize) % ranks) as u32))
    }

    /// Makes the next rank that is not known to have gone this one's successor.
    pub fn repair(&mut self, cx: &mut Cx) {
        while cx.links.closing().is_none()
            && let Some(next) = self.ahead(cx, self.successor)
        {
            let has_ended = cx.links.get(next).is_some_and(|link| link.has_ended());
            let fate = self.fate(next);
            if !has_ended && !self.unreachable.contains_key(&next) && fate != Some(Fate::Closed) {
                self.events.push_back(RingEvent::Connect(next));
                return self.add_relay(cx, next);
            }
            self.successor += 1;
            match fate {
                Some(Fate::Lost) => self.presumption = Fate::Lost,
                Some(_) => self.presumption = Fate::PresumedClosed,
                None if has_ended => self.record(cx, next, self.presumption),
                None => _ = self.presumed.insert(next, self.presumption),
            }
            // Each rank of a dead host takes a time-out to fail, so more and more are probed at once.
            if fate.is_none() && self.presumption == Fate::Lost {
                for _ in 0..2 {
                    self.probed = self.probed.max(self.successor - 1) + 1;
                    self.events.extend(self.ahead(cx, self.probed).map(RingEvent::Connect));
                }
            }
        }
    }

    /// Makes a link that has just come up a relay, if it is one of those that should be.
    pub fn on_link_up(&mut self, cx: &mut Cx, peer: PeerId) {
        let (ranks, gap) = (cx.links.size() as u32, peer.0.abs_diff(cx.links.me().0));
        let is_chord = gap != 0 && (gap.is_power_of_two() || (ranks - gap).is_power_of_two());
        if is_chord || self.ahead(cx, self.successor) == Some(peer) {
            self.add_relay(cx, peer);
        }
    }

    fn add_relay(&mut self, cx: &mut Cx, peer: PeerId) {
        let is_open_rank = cx.links.role() == Role::Rank && cx.links.closing().is_none();
        if is_open_rank && cx.links.has_connected(peer) && self.sent.get(peer).is_none() {
            self.sent.insert(peer, 0);
            self.relays.push(peer);
            cx.links.schedule(peer);
            for &revocation in self.revocations.values() {
                cx.links.queue_control(peer, Control::Revoke(revocation));
            }
        }
    }

    /// Passes a revocation on, if it is new. Returns whether it is.
    pub fn spread(&mut self, cx: &mut Cx, revocation: Revocation) -> bool {
        let is_new = !self.revocations.contains_key(&revocation.communicator);
        if is_new {
            self.revocations.insert(revocation.communicator, revocation);
            for &relay in &self.relays {
                cx.links.queue_control(relay, Control::Revoke(revocation));
            }
        }
        is_new
    }

    pub fn revocation(&self, communicator: CommunicatorId) -> Option<Revocation> {
        self.revocations.get(&communicator).copied()
    }

    /// Notes what the end of a link says of its peer. A loss says nothing if a live peer `may_disconnect`.
    pub fn on_link_ended(
        &mut self,
        cx: &mut Cx,
        peer: PeerId,
        error: &Error,
        may_disconnect: bool,
    ) {
        self.unreachable.remove(&peer);
        self.presumed.remove(&peer);
        match error {
            _ if !cx.links.has_connected(peer) => {}
            Error::PeerClosed { .. } => self.record(cx, peer, Fate::Closed),
            Error::PeerLost { .. } if !may_disconnect => self.record(cx, peer, Fate::Lost),
            _ => {}
        }
    }

    /// Notes how a rank has gone, and gossips about it if that is new.
    pub fn record(&mut self, cx: &mut Cx, peer: PeerId, fate: Fate) {
        if self.fate(peer) >= Some(fate) || peer == cx.links.me() || cx.links.role() != Role::Rank {
            return;
        }
        cx.report_departure(peer);
        if fate == Fate::Closed {
            cx.links.note_closed(peer);
        }
        self.fates[peer.index()] = Some(fate);
        self.log.push(peer);
        self.relays.retain(|&relay| !cx.links[relay].has_ended());
        self.relays.iter().for_each(|&relay| cx.links.schedule(relay));
    }

    /// Gossips that this rank is closing, if it cannot yet say `Goodbye` to some peer. It accepts no more links,
    /// and ranks that try to connect would otherwise take it for lost.
    pub fn announce_slow_close(&mut self, cx: &mut Cx) {
        let me = cx.links.me();
        if cx.links.role() != Role::Rank || self.fate(me).is_some() {
            return;
        }
        for peer in cx.links.peers().filter(|&peer| peer != me) {
            if cx.links[peer].is_sending() {
                if self.fates[me.index()].replace(Fate::PresumedClosed).is_none() {
                    self.log.push(me);
                }
                // The peer gets the whole log, since its search for a successor may stop at this rank.
                self.sent.or_default(peer);
                cx.links.schedule(peer);
            }
        }
    }

    /// Sends a relay the gossip that it has not had. Returns `false` if room ran out.
    #[inline]
    pub fn send_gossip(&mut self, cx: &mut Cx, peer: PeerId) -> bool {
        self.log.is_empty() || self.send_log(cx, peer)
    }

    fn send_log(&mut self, cx: &mut Cx, peer: PeerId) -> bool {
        let Some(sent) = self.sent.get_mut(peer) else { return true };
        for ranks in self.log[*sent..].chunks(cx.links[peer].max_body() / MAX_ITEM_LEN - 1) {
            let item = |&rank: &PeerId| Some((rank, self.fates[rank.index()]?));
            let items: Vec<_> = ranks.iter().filter_map(item).collect();
            let body = codec::encode(&items);
            if !cx.links.send_bytes(&mut cx.budget, peer, Data::Gossip.encode(), &body) {
                return false;
            }
            *sent += ranks.len();
        }
        true
    }

    #[cold]
    pub fn on_gossip(&mut self, cx: &mut Cx, from: PeerId, body: &[u8]) -> Checked {
        if cx.links.role() != Role::Rank {
            return Err(Violation("gossip outside a job"));
        }
        let items: Vec<(PeerId, Fate)> = decode(body)?;
        if items.iter().any(|(peer, _)| peer.index() >= self.fates.len()) {
            return Err(Violation("gossip about a rank that does not exist"));
        }
        // A rank that has repaired the ring has gossip, which is how its new successor learns of it.
        self.add_relay(cx, from);
        items.into_iter().for_each(|(peer, fate)| self.on_report(cx, peer, fate));
        self.repair(cx);
        Ok(())
    }

    /// Handles a collective's abort that names `peer` as lost, as if that had come as gossip.
    pub fn on_reported_loss(&mut self, cx: &mut Cx, peer: PeerId) {
        if peer.index() < self.fates.len() {
            self.on_report(cx, peer, Fate::Lost);
            self.repair(cx);
        }
    }

    fn on_report(&mut self, cx: &mut Cx, peer: PeerId, fate: Fate) {
        if self.fate(peer) >= Some(fate) || peer == cx.links.me() {
            return;
        }
        self.record(cx, peer, fate);
        self.events.push_back(match cx.links.get(peer) {
            // The link itself will show the end, after the messages that are on it.
            Some(link) if link.has_connected() => return,
            None if fate == Fate::Closed || cx.links.closing().is_some() => RingEvent::Gone(peer),
            _ => RingEvent::Suspect(peer),
        });
    }

    /// Handles a peer that no transport reaches. It may have closed, so gossip is awaited before it counts as lost.
    /// Returns `true` if there is nothing to wait for, and its link is to end now.
    pub fn on_unreachable(&mut self, cx: &mut Cx, peer: PeerId) -> bool {
        let exit = cx.links.transports().iter().find_map(|it| it.has_closed_cleanly(peer));
        if let Some(has_closed) = exit {
            self.record(cx, peer, if has_closed { Fate::Closed } else { Fate::Lost });
        }
        if self.fate(peer).is_some()
            || cx.links.closing().is_some()
            || cx.links.role() != Role::Rank
        {
            return true;
        }
        self.unreachable.entry(peer).or_insert(0);
        cx.waiters.raise(Alarm::Ticks);
        self.repair(cx);
        false
    }

    /// Notes that `peer` has connected to this rank.
    pub fn on_reached(&mut self, peer: PeerId) {
        self.unreachable.remove(&peer);
    }

    pub fn needs_ticks(&self) -> bool {
        !self.unreachable.is_empty()
    }

    /// Returns the unreachable ranks about which no gossip has come in time. Their links are to end.
    pub fn tick(&mut self, cx: &mut Cx) -> Vec<PeerId> {
        let is_overdue = |(&peer, ticks): (&PeerId, &mut u32)| {
            *ticks += 1;
            let presumed = self.presumed.get(&peer).copied();
            (*ticks >= presumed.map_or(TIMEOUT, |_| PREDECESSOR_TIMEOUT))
                .then_some((peer, presumed))
        };
        let mut overdue: Vec<_> = self.unreachable.iter_mut().filter_map(is_overdue).collect();
        overdue.sort_unstable();
        for &(peer, presumed) in &overdue {
            if let Some(fate) = presumed {
                self.record(cx, peer, fate);
            }
        }
        overdue.into_iter().map(|(peer, _)| peer).collect()
    }

    /// Whether `peer` is known or presumed to have closed.
    pub fn has_closed(&self, peer: PeerId) -> bool {
        matches!(self.fate(peer), Some(Fate::Closed | Fate::PresumedClosed))
    }
}
