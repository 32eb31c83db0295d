//! Peers that close or die, and collectives that break: failing whatever waits on them.

use std::sync::atomic::Ordering;

use super::envelope::{Context, Lane, Pattern};
use super::frame::Control;
use super::link::Phase;
use super::{Core, Job, receive, send};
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
    #[inline]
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
        let Some(peer) = pattern.source else {
            return match self.unreported_losses.pop_front() {
                Some(peer) => self.refusal(peer).err(),
                None => self.is_alone().then_some(Error::NoPeers),
            };
        };
        // A collective's sends are never buffered, so none follows `Closing`.
        let is_over =
            self.links[peer.index()].is_silent || pattern.context.lane() == Lane::Internal;
        self.refusal(peer).err().filter(|_| is_over)
    }

    /// Whether no more messages can come from other ranks, nor is one on its way from this one. If
    /// only that is in doubt, [`end_wildcards`](Self::end_wildcards) follows the next events.
    fn is_alone(&mut self) -> bool {
        let has_no_peers = self.silent_links > 0 && self.silent_links + 1 >= self.links.len();
        self.awaits_itself = has_no_peers && self.links[self.me.index()].is_looping_back();
        has_no_peers && !self.awaits_itself
    }

    /// Fails the receives from any rank, if nothing is left to wait for.
    #[cold]
    pub(super) fn end_wildcards(&mut self) {
        if self.is_alone() {
            self.fail_waiting(|pattern| pattern.source.is_none(), &Error::NoPeers);
        }
    }

    /// Refuses new sends and accesses to `peer`, and fails the accesses that are under way.
    pub(super) fn refuse(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        link.refusal = Some(Box::new(error.clone()));
        if let Some(flag) = &link.open_flag {
            flag.store(false, Ordering::SeqCst);
        }
        self.leave_latches(peer);
        self.fail_accesses(peer, error);
        self.fail_lots(peer, error);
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

    pub(super) fn on_closing(&mut self, peer: PeerId, is_silent: bool) {
        let error = Error::PeerClosed { rank: peer.index() };
        self.abandon_sends(peer, &error);
        if self.closing.is_some() {
            return;
        }
        self.has_had_trouble = true;
        self.refuse(peer, &error);
        self.fail_waiting(|p| p.source == Some(peer) && p.context.lane() == Lane::Internal, &error);
        if is_silent {
            self.on_silence(peer, &error);
        }
    }

    /// Fails what waits for a new message from a peer that will start no more.
    fn on_silence(&mut self, peer: PeerId, error: &Error) {
        if !std::mem::replace(&mut self.links[peer.index()].is_silent, true) {
            self.silent_links += 1;
            self.fail_waiting(|pattern| pattern.source == Some(peer), error);
            self.end_wildcards();
        }
    }

    /// Ends a link. Its messages keep their places, so that no receive takes a later one instead of
    /// its own. One whose payload has not come fails the receive that matches it.
    #[cold]
    pub(super) fn end_link(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        if link.has_ended() {
            return;
        }
        link.phase = Phase::Ended;
        (link.control, link.after_reads, link.inbound) = Default::default();
        (self.has_had_trouble, self.ended_links) = (true, self.ended_links + 1);
        self.on_room(peer);
        self.abandon_sends(peer, error);
        self.abandon_orders(peer, error);
        if self.closing.is_some() {
            // Other ranks' orders may wait for a latch or a lock, and their closing for those.
            return self.unlatch_and_unlock(peer);
        }
        tracing::debug!(rank = peer.0, %error, "link ended");
        self.refuse(peer, error);
        self.unlatch_and_unlock(peer);
        self.release_all_held_by(peer);

        let is_loss = !matches!(error, Error::PeerClosed { .. });
        // Nobody can tell whether a wildcard receive needed the dead peer, so those that are waiting
        // fail, or else the next one that would wait.
        if is_loss && !self.fail_waiting(|pattern| pattern.source.is_none(), error) {
            self.unreported_losses.push_back(peer);
        }
        self.on_silence(peer, error);
        let is_bereft = |receive: &receive::Receive| {
            matches!(receive.stage, receive::Stage::Matched(slot)
                if self.messages[slot].envelope.source == peer)
        };
        for key in self.receives.select(is_bereft) {
            self.rouse(Job::Receive(key));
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
