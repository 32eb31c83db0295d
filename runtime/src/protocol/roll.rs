//! Which ranks have gone, as far as this one has heard, and passing that on.
//!
//! A receive from any rank must not wait for ever on one that it has no link to. So each rank keeps a
//! link to its *successor*, the next on a ring that has not gone, and whoever sees a link end tells
//! others. The news travels over *relays*: the links of the ring, and those that happen to exist
//! between ranks a power of two apart. Each item crosses a relay once each way, so a rank handles it a
//! logarithmic number of times at most.
//!
//! That a rank has closed is a fact, which it has stated itself. Anything else is a rumour, since only
//! one link may have failed. Whoever hears one tries to connect, and believes it once that has failed.
//!
//! Neighbours that close together may take the news of each other with them. A rank that is then found
//! missing is presumed to have ended as the one before it on the ring did: a host takes a run of ranks
//! with it when it dies, and a job that ends well must not report a loss.

use std::time::Duration;

use super::Core;
use super::frame::{Data, Violation};
use super::link::Phase;
use crate::Error;
use crate::peer::PeerId;

/// How often [`Core::tick`] is called while the core [needs it](Core::needs_ticks).
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// How many ticks news of a missing peer is awaited: by the rank before it on the ring, and by others,
/// which also wait for that rank's verdict. News takes some tens of microseconds for each hop.
const NEIGHBOURS_PATIENCE: u32 = 2;
const PATIENCE: u32 = 5;

/// An item of news is a rank, little-endian, and a fate.
const ITEM: usize = 5;

/// How a rank has gone. Better knowledge sorts later, and replaces the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    PresumedClosed,
    Lost,
    Closed,
}

impl Fate {
    const ALL: [Self; 3] = [Self::PresumedClosed, Self::Lost, Self::Closed];
}

pub(super) struct Roll {
    /// By rank. It is empty outside a job.
    fates: Vec<Option<Fate>>,
    /// The ranks, in the order in which their fates have changed. A relay has been told some prefix.
    news: Vec<PeerId>,
    relays: Vec<PeerId>,
    /// How far ahead on the ring the successor is, and the furthest rank that has been called.
    successor: u32,
    scouted: u32,
    /// The fate of the rank before the successor.
    presumption: Fate,
    /// The missing ranks that the search for a successor has passed, with what is presumed of them.
    passed: foldhash::HashMap<PeerId, Fate>,
}

impl Roll {
    pub fn new(ranks: u32) -> Self {
        Self {
            fates: vec![None; ranks as usize],
            news: Vec::new(),
            relays: Vec::new(),
            successor: 1,
            scouted: 1,
            presumption: Fate::Lost,
            passed: Default::default(),
        }
    }

    #[inline]
    pub fn fate(&self, peer: PeerId) -> Option<Fate> {
        self.fates.get(peer.index()).copied().flatten()
    }
}

impl Core {
    /// The rank that lies `distance` ahead on the ring, short of a whole turn.
    fn ahead(&self, distance: u32) -> Option<PeerId> {
        let (ranks, distance) = (self.roll.fates.len() as u64, u64::from(distance));
        (distance < ranks).then(|| PeerId(((u64::from(self.me.0) + distance) % ranks) as u32))
    }

    /// Links this rank to the next on the ring that is not known to have gone.
    pub(super) fn mend_ring(&mut self) {
        while self.closing.is_none()
            && let Some(next) = self.ahead(self.roll.successor)
        {
            let has_ended = self.links.get(next).is_some_and(|link| link.has_ended());
            let is_missing = self.dials.get(&next).is_some_and(|dial| dial.missed_for.is_some());
            let fate = self.roll.fate(next);
            if !has_ended && !is_missing && fate != Some(Fate::Closed) {
                self.engage(next);
                return self.consider_relay(next);
            }
            self.roll.successor += 1;
            match fate {
                Some(Fate::Lost) => self.roll.presumption = Fate::Lost,
                Some(_) => self.roll.presumption = Fate::PresumedClosed,
                None if has_ended => self.record_fate(next, self.roll.presumption),
                None => _ = self.roll.passed.insert(next, self.roll.presumption),
            }
            // Each rank of a dead host takes a time-out to miss, so more and more are called at once.
            if fate.is_none() && self.roll.presumption == Fate::Lost {
                for _ in 0..2 {
                    self.roll.scouted = self.roll.scouted.max(self.roll.successor - 1) + 1;
                    self.ahead(self.roll.scouted).inspect(|&peer| self.engage(peer));
                }
            }
        }
    }

    /// Has news go over the link to `peer`, if it is up and one of those that should carry it.
    pub(super) fn consider_relay(&mut self, peer: PeerId) {
        let (ranks, gap) = (self.links.ranks() as u32, peer.0.abs_diff(self.me.0));
        let is_chord = gap != 0 && (gap.is_power_of_two() || (ranks - gap).is_power_of_two());
        if is_chord || self.ahead(self.roll.successor) == Some(peer) {
            self.add_relay(peer);
        }
    }

    fn add_relay(&mut self, peer: PeerId) {
        let link = &mut self.links[peer.index()];
        if link.is_made()
            && link.told.is_none()
            && self.closing.is_none()
            && link.connection.is_none()
        {
            link.told = Some(0);
            self.roll.relays.push(peer);
            self.schedule(peer);
        }
    }

    /// Notes what the end of a link says of its peer.
    pub(super) fn witness_end(&mut self, peer: PeerId, error: &Error) {
        match error {
            _ if !self.links[peer.index()].is_made() => {}
            Error::PeerClosed { .. } => self.record_fate(peer, Fate::Closed),
            Error::PeerLost { .. } if !self.links[peer.index()].is_unconfirmed => {
                self.record_fate(peer, Fate::Lost)
            }
            _ => {}
        }
    }

    /// Notes how a rank has gone, and passes that on if it is news.
    pub(super) fn record_fate(&mut self, peer: PeerId, fate: Fate) {
        if self.roll.fate(peer) >= Some(fate) || peer == self.me || !self.is_job() {
            return;
        }
        self.note_departure(peer);
        self.roll.fates[peer.index()] = Some(fate);
        self.roll.news.push(peer);
        self.roll.relays.retain(|relay| !self.links[relay.index()].has_ended());
        (0..self.roll.relays.len()).for_each(|index| self.schedule(self.roll.relays[index]));
    }

    /// Starts a rumour of its own close, if this rank cannot yet state that to some peer. It takes no more calls,
    /// and those who make them would otherwise take it for lost.
    pub(super) fn tell_of_slow_close(&mut self) {
        if !self.is_job() || self.roll.fate(self.me).is_some() {
            return;
        }
        let is_held_up =
            |&peer: &PeerId| peer != self.me && self.links[peer.index()].phase == Phase::Open;
        let held_up: Vec<_> = self.peers().filter(is_held_up).collect();
        if held_up.is_empty() {
            return;
        }
        self.roll.fates[self.me.index()] = Some(Fate::PresumedClosed);
        self.roll.news.push(self.me);
        for peer in held_up {
            // With all the news, since that peer's search for a successor may stop here.
            self.links[peer.index()].told.get_or_insert(0);
            self.schedule(peer);
        }
    }

    /// Sends a relay what it has not been told. Returns `false` if there is no room.
    #[inline]
    pub(super) fn flush_news(&mut self, peer: PeerId) -> bool {
        let told = self.links[peer.index()].told;
        told.is_none_or(|told| told == self.roll.news.len() || self.send_news(peer, told))
    }

    #[cold]
    fn send_news(&mut self, peer: PeerId, mut told: usize) -> bool {
        let most = self.links[peer.index()].max_body / ITEM;
        while told < self.roll.news.len() {
            let item = |&rank: &PeerId| {
                let fate = self.roll.fate(rank).map_or(0, |fate| fate as u8);
                rank.0.to_le_bytes().into_iter().chain([fate])
            };
            let body: Vec<_> = self.roll.news[told..].iter().take(most).flat_map(item).collect();
            let fill = &mut |out: &mut [u8]| out.copy_from_slice(&body);
            if !self.transmit(peer, Data::News.encode(), body.len(), fill) {
                return false;
            }
            told += body.len() / ITEM;
            self.links[peer.index()].told = Some(told);
        }
        true
    }

    #[cold]
    pub(super) fn on_news(&mut self, teller: PeerId, body: &[u8]) -> Result<(), Violation> {
        const BAD: Violation = Violation("malformed news");
        let (items, []) = body.as_chunks::<ITEM>() else { return Err(BAD) };
        if !self.is_job() {
            return Err(Violation("news of a job"));
        }
        // A rank that has mended the ring has news, and so makes itself known to its successor.
        self.add_relay(teller);
        for &[rank @ .., fate] in items {
            let peer = PeerId(u32::from_le_bytes(rank));
            let fate = *Fate::ALL.get(usize::from(fate)).ok_or(BAD)?;
            self.roll.fates.get(peer.index()).ok_or(BAD)?;
            self.hear(peer, fate);
        }
        self.mend_ring();
        self.end_wildcards();
        Ok(())
    }

    /// Takes a member's word that `peer` is lost, as if that had come as news.
    pub(super) fn hear_of_loss(&mut self, peer: PeerId) {
        if peer.index() < self.roll.fates.len() {
            self.hear(peer, Fate::Lost);
            self.mend_ring();
        }
    }

    fn hear(&mut self, peer: PeerId, fate: Fate) {
        if self.roll.fate(peer) >= Some(fate) || peer == self.me {
            return;
        }
        self.record_fate(peer, fate);
        self.has_had_trouble = true;
        match self.links.get(peer) {
            // The link will tell, after the messages that are on it.
            Some(link) if link.is_made() => {}
            None if fate == Fate::Closed || self.closing.is_some() => {
                self.release_all_held_by(peer)
            }
            _ => {
                self.engage(peer);
                self.schedule(peer);
            }
        }
    }

    /// Goes on with a peer that no transport reaches. It may have closed, so news is awaited first.
    pub(super) fn on_missing(&mut self, peer: PeerId) {
        if let Some(has_closed) = self.transports.iter().find_map(|t| t.has_closed_cleanly(peer)) {
            self.record_fate(peer, if has_closed { Fate::Closed } else { Fate::Lost });
        }
        if self.roll.fate(peer).is_some() || self.closing.is_some() || !self.is_job() {
            return self.give_up(peer);
        }
        self.waiters.due.extend(self.alarms.ticks.take());
        self.mend_ring();
    }

    /// Whether [`tick`](Self::tick) is to be called.
    pub fn needs_ticks(&self) -> bool {
        self.dials.values().any(|dial| dial.missed_for.is_some())
            || self.is_timing_close()
            || self.posted.has_displaced()
    }

    /// Gives up the missing peers of which no news has come in time, and the connections that are
    /// stuck in closing.
    pub fn tick(&mut self) {
        self.rematch_displaced();
        self.tick_close();
        let mut overdue = Vec::new();
        for (&peer, dial) in &mut self.dials {
            let Some(ticks) = &mut dial.missed_for else { continue };
            *ticks += 1;
            let presumed = self.roll.passed.get(&peer).copied();
            if *ticks >= if presumed.is_some() { NEIGHBOURS_PATIENCE } else { PATIENCE } {
                overdue.push((peer, presumed));
            }
        }
        overdue.sort_unstable();
        for (peer, presumed) in overdue {
            presumed.inspect(|&fate| self.record_fate(peer, fate));
            self.give_up(peer);
        }
    }

    fn give_up(&mut self, peer: PeerId) {
        self.roll.passed.remove(&peer);
        let error = match self.roll.fate(peer) {
            Some(Fate::Closed | Fate::PresumedClosed) => self.closed_error(peer),
            None if !self.is_job() => {
                let setback = self.links[peer.index()].setbacks.pop();
                self.lost_error(peer, setback.map(|(_, cause)| cause).unwrap_or_default())
            }
            Some(Fate::Lost) | None => {
                let why = |(kind, why): (_, Option<_>)| Some(format!("; over {kind}, {}", why?));
                let causes: String = self.obstacles(peer).filter_map(why).collect();
                self.lost_error(peer, format!("it cannot be reached{causes}"))
            }
        };
        self.end_link(peer, &error);
    }
}
