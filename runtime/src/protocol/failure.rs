//! Peers that close or die, and collectives that break: failing whatever waits on them.

use std::sync::atomic::Ordering;

use super::envelope::{Context, Pattern};
use super::frame::Control;
use super::link::Phase;
use super::{Core, receive, send};
use crate::transport::PeerId;
use crate::{Error, Result};

/// What a rank did to break a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// It dropped the collective's future, or failed in a way of its own.
    Left,
    Closed,
    Lost,
}

impl Fault {
    pub(super) const ALL: [Self; 3] = [Self::Left, Self::Closed, Self::Lost];

    fn error(self, rank: PeerId) -> Error {
        let rank = rank.index();
        match self {
            Self::Left => Error::CollectiveAbandoned { rank },
            Self::Closed => Error::PeerClosed { rank },
            Self::Lost => Error::PeerLost { rank, cause: "another rank lost touch with it".into() },
        }
    }
}

impl Core {
    /// Why nothing can be sent to `peer`, if that is so.
    pub fn refusal(&self, peer: PeerId) -> Result<()> {
        self.links[peer.index()].refusal.as_deref().cloned().map_or(Ok(()), Err)
    }

    /// Why a receive that found no message should not wait for one, if that is so.
    #[inline]
    pub(super) fn why_none_can_come(&mut self, pattern: Pattern) -> Option<Error> {
        if self.has_had_trouble { self.find_trouble(pattern) } else { None }
    }

    #[cold]
    fn find_trouble(&mut self, pattern: Pattern) -> Option<Error> {
        if let Some(reason) = &self.closing {
            return Some(reason.clone());
        }
        if let Some((first_tag, error)) = self.broken.get(&pattern.context)
            && pattern.tag >= Some(*first_tag)
        {
            return Some(error.clone());
        }
        match pattern.source {
            Some(peer) if self.links[peer.index()].has_ended() => self.refusal(peer).err(),
            Some(_) => None,
            None => match self.unreported_losses.pop_front() {
                Some(peer) => self.refusal(peer).err(),
                None => self.is_last_rank().then_some(Error::NoPeers),
            },
        }
    }

    fn is_last_rank(&self) -> bool {
        self.ended_links > 0 && self.ended_links + 1 >= self.links.len()
    }

    /// Refuses new sends and accesses to `peer`, and fails the accesses that are under way.
    pub(super) fn refuse(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        link.refusal = Some(Box::new(error.clone()));
        if let Some(flag) = &link.open_flag {
            flag.store(false, Ordering::Release);
        }
        self.fail_accesses(peer, error);
    }

    /// Fails every send to a peer that will read no more, of frames or of this side's memory.
    fn abandon_sends(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        let queued: Vec<_> = link.lanes.iter().flat_map(|lane| &lane.queue).copied().collect();
        for key in queued {
            self.fail_send(key, error.clone());
        }
        if self.links[peer.index()].announced > 0 {
            let is_open = |send: &send::Send| !matches!(send.stage, send::Stage::Done(_));
            for key in self.sends.select(|send| send.parcel.peer == peer && is_open(send)) {
                self.finish_send(key, Err(error.clone()));
            }
        }
    }

    pub(super) fn on_closing(&mut self, peer: PeerId) {
        let error = Error::PeerClosed { rank: peer.index() };
        if self.closing.is_none() {
            self.refuse(peer, &error);
        }
        self.abandon_sends(peer, &error);
    }

    /// Ends a link. Eager messages that have come over it can still be received.
    #[cold]
    pub(super) fn end_link(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        if link.has_ended() {
            return;
        }
        link.phase = Phase::Ended;
        (link.control, link.after_reads, link.serving) = Default::default();
        (self.has_had_trouble, self.ended_links) = (true, self.ended_links + 1);
        self.on_room(peer);
        self.abandon_sends(peer, error);
        if self.closing.is_some() {
            return;
        }
        tracing::debug!(rank = peer.0, %error, "link ended");
        self.refuse(peer, error);
        self.release_all_held_by(peer);

        let is_loss = !matches!(error, Error::PeerClosed { .. });
        self.fail_waiting(|pattern| pattern.source == Some(peer), error);
        // Nobody can tell whether a wildcard receive needed the dead peer, so those that are waiting
        // fail, or else the next one that would wait.
        if is_loss && !self.fail_waiting(|pattern| pattern.source.is_none(), error) {
            self.unreported_losses.push_back(peer);
        }
        let announced = self.transfers.keys().filter(|(source, _)| *source == peer);
        let announced: Vec<_> = announced.map(|&(_, send)| send).collect();
        let mut bereft: Vec<_> =
            announced.into_iter().filter_map(|send| self.withdraw(peer, send)).collect();
        bereft.sort_by_key(|&key| self.receives[key].order);
        for key in bereft {
            self.seek_again(key, peer);
        }
        if self.is_last_rank() {
            self.fail_waiting(|pattern| pattern.source.is_none(), &Error::NoPeers);
        }
    }

    /// Fails the receives and probes that wait with such a pattern. Returns whether there were any.
    fn fail_waiting(&mut self, doomed: impl Fn(Pattern) -> bool, error: &Error) -> bool {
        let is_waiting = |stage: &_| matches!(stage, receive::Stage::Waiting);
        let keys = self.receives.select(|r| is_waiting(&r.stage) && doomed(r.pattern));
        for &key in &keys {
            self.fail_receive(key, error.clone());
        }
        !keys.is_empty()
    }

    /// Tells every rank that this one has given up the collective whose tags start at `tag`, so that
    /// none waits for it for ever.
    pub fn break_collectives(&mut self, context: Context, tag: u64, cause: &Error) {
        let (rank, fault) = match *cause {
            Error::PeerLost { rank, .. } => (PeerId(rank as u32), Fault::Lost),
            Error::PeerClosed { rank } => (PeerId(rank as u32), Fault::Closed),
            Error::CollectiveAbandoned { rank } => (PeerId(rank as u32), Fault::Left),
            _ => (self.me, Fault::Left),
        };
        if self.closing.is_none() {
            for peer in self.peers() {
                self.queue_control(peer, Control::Break { context, tag, rank, fault });
            }
        }
    }

    pub(super) fn on_break(&mut self, context: Context, tag: u64, rank: PeerId, fault: Fault) {
        if self.broken.get(&context).is_none_or(|(first_tag, _)| tag < *first_tag) {
            let error = fault.error(rank);
            self.fail_waiting(|p| p.context == context && p.tag >= Some(tag), &error);
            self.broken.insert(context, (tag, error));
            self.has_had_trouble = true;
        }
    }
}
