//! Closing that takes long, because a live peer does not take what has been sent to it.
//!
//! A rank waits for as long as that lasts, and says so. So does a connection whose `close` is being awaited. One that
//! has merely been dropped gives up, with a warning, once its peer has taken nothing for the link time-out.

use std::time::Duration;

use super::Core;
use super::effects::Warning;
use super::link::Phase;
use super::roll::TICK;
use crate::peer::PeerId;
use crate::{Error, error};

/// How long an endpoint closes before it says whom it is waiting for.
const SILENT_TICKS: u32 = (Duration::from_secs(5).as_millis() / TICK.as_millis()) as u32;

/// The most peers that the warning names.
const NAMED: usize = 4;

/// The progress of a connection that closes with nobody waiting for it.
#[derive(Default)]
pub(super) struct Linger {
    /// The segments that had been sent, and the buffered sends that were left, at the last tick.
    progress: (u64, usize),
    /// The fewest bytes that the transport has had left to deliver, since it was given the last.
    least_backlog: Option<usize>,
    idle_ticks: u32,
}

impl Core {
    /// Lets a connection that is closing give up on a stuck peer.
    pub(super) fn linger(&mut self, peer: PeerId) {
        if !self.links[peer.index()].has_ended()
            && let Some(connection) = self.connection(peer)
        {
            connection.linger.get_or_insert_default();
            self.waiters.due.extend(self.alarms.ticks.take());
        }
    }

    /// The same for all connections of an endpoint that is closing.
    pub fn linger_all(&mut self) {
        self.peers().for_each(|peer| self.linger(peer));
    }

    /// The peers whose links are closing, and have not ended.
    fn closing_peers(&self) -> impl Iterator<Item = PeerId> {
        let all = self.closing.as_ref().map(|_| self.peers());
        let some = self.closing.is_none().then(|| self.hanging_up.iter().copied());
        let peers = all.into_iter().flatten().chain(some.into_iter().flatten());
        peers.filter(|peer| !self.links[peer.index()].has_ended())
    }

    /// Whether [`tick_close`](Self::tick_close) has anything to count.
    pub(super) fn is_timing_close(&self) -> bool {
        let lingers = |peer: PeerId| {
            self.links[peer.index()].connection.as_ref().is_some_and(|c| c.linger.is_some())
        };
        self.closing.is_some() && self.closing_ticks < SILENT_TICKS
            || self.closing_peers().any(lingers)
    }

    pub(super) fn tick_close(&mut self) {
        let peers: Vec<_> = self.closing_peers().collect();
        if self.closing.is_some() && self.closing_ticks < SILENT_TICKS {
            self.closing_ticks += 1;
            if self.closing_ticks == SILENT_TICKS && !peers.is_empty() {
                self.warn(Warning::SlowClose(self.name_some(&peers)));
            }
        }
        let limit = self.limits.link_timeout;
        for peer in peers {
            let link = &mut self.links[peer.index()];
            let progress = (link.new_segments, link.buffered);
            let is_leaving = link.is_made() && link.phase == Phase::Leaving;
            let backlog = is_leaving.then(|| self.transports[link.transport].backlog(peer));
            let Some(linger) = link.connection.as_mut().and_then(|c| c.linger.as_mut()) else {
                continue;
            };
            let has_drained =
                backlog.is_some_and(|now| linger.least_backlog.is_none_or(|least| now < least));
            if has_drained {
                linger.least_backlog = backlog;
            }
            let has_moved =
                std::mem::replace(&mut linger.progress, progress) != progress || has_drained;
            linger.idle_ticks = if has_moved { 0 } else { linger.idle_ticks + 1 };
            if linger.idle_ticks * TICK >= limit {
                self.warn(Warning::GaveUp(self.name_some(&[peer]), limit));
                self.end_link(peer, &Error::Closed);
            }
        }
    }

    pub(super) fn name_some(&self, peers: &[PeerId]) -> String {
        let name = |&peer: &PeerId| error::name(self.number_of(peer), self.address_of(peer));
        let named = peers.iter().take(NAMED).map(name).collect::<Vec<_>>().join(", ");
        match peers.len().saturating_sub(NAMED) {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }
}
