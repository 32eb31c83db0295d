//! Peers that close or die: failing whatever waits on them.

use std::sync::atomic::Ordering;

use tracing::field::display;

use super::effects::{Notice, log};
use super::envelope::{Context, Lane, Pattern};
use super::link::Phase;
use super::roll::Fate;
use super::{Core, Job, OpId, Scope, receive, send};
use crate::peer::PeerId;
use crate::{Error, Result};

impl Core {
    /// Why nothing can be sent to `peer`, if that is so.
    #[inline]
    pub fn refusal(&self, peer: PeerId) -> Result<()> {
        match self.links.get(peer) {
            Some(link) => link.refusal.as_deref().cloned().map_or(Ok(()), Err),
            None => self.refusal_without_link(peer),
        }
    }

    #[cold]
    fn refusal_without_link(&self, peer: PeerId) -> Result<()> {
        let closed = self.is_silent(peer).then(|| self.closed_error(peer));
        self.closing.clone().or(closed).map_or(Ok(()), Err)
    }

    /// Whether `peer` will start no more messages.
    pub(super) fn is_silent(&self, peer: PeerId) -> bool {
        let has_closed = || self.roll.fate(peer) == Some(Fate::Closed);
        self.links.get(peer).map_or_else(has_closed, |link| link.is_silent)
    }

    /// Whether nothing more can pass between this rank and `peer`.
    pub(super) fn has_gone(&self, peer: PeerId) -> bool {
        self.links.get(peer).map_or_else(|| self.is_silent(peer), |link| link.has_ended())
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
        let Some(peer) = pattern.source else {
            return match self.scopes.get(&pattern.context)?.unreported_losses.front() {
                Some(&peer) => self.refusal(peer).err(),
                None => self.is_alone(pattern.context).then_some(Error::NoPeers),
            };
        };
        // A collective's sends are never buffered, so none follows `Closing`.
        let is_over = self.is_silent(peer) || pattern.context.lane() == Lane::Internal;
        self.refusal(peer).err().filter(|_| is_over)
    }

    /// Whether no more messages can come from the other ranks of a scope, nor is one on its way from
    /// this one. If only that is in doubt, [`end_wildcards`](Self::end_wildcards) follows the next events.
    fn is_alone(&mut self, scope: Context) -> bool {
        let Scope { group, silent_members, .. } = &self.scopes[&scope];
        let is_silent = |peer| peer == self.me || self.is_silent(peer);
        let speaker = (*silent_members..group.size()).find(|&r| !is_silent(group.member(r).peer));
        let (has_no_peers, silent) =
            (group.size() > 1 && speaker.is_none(), speaker.unwrap_or(group.size()));
        self.scopes.entry(scope).and_modify(|scope| scope.silent_members = silent);
        let awaits_itself = has_no_peers && self.links[self.me.index()].is_looping_back();
        self.awaits_itself |= awaits_itself;
        has_no_peers && !awaits_itself
    }

    /// Fails the receives from any rank that have nothing left to wait for.
    #[cold]
    pub(super) fn end_wildcards(&mut self) {
        self.awaits_itself = false;
        for scope in self.scopes.keys().copied().collect::<Vec<_>>() {
            if self.is_alone(scope) {
                self.fail_waiting(|p| p.context == scope && p.source.is_none(), &Error::NoPeers);
            }
        }
    }

    /// Nobody can tell whether a wildcard receive needed a dead peer. So in each of that peer's scopes,
    /// those that are waiting fail, as do any that would wait, until one of them has told its caller.
    fn report_loss(&mut self, peer: PeerId, error: &Error) {
        let shared = self.scopes.iter().filter(|(_, scope)| scope.group.rank_of(peer).is_some());
        for context in shared.map(|(&context, _)| context).collect::<Vec<_>>() {
            self.scopes.entry(context).and_modify(|s| s.unreported_losses.push_back(peer));
        }
        let is_shared = |context| {
            self.scopes.get(&context).is_some_and(|scope| scope.group.rank_of(peer).is_some())
        };
        let keys = self.waiting(|pattern| pattern.source.is_none() && is_shared(pattern.context));
        keys.into_iter().for_each(|key| self.fail_receive(key, error.clone()));
    }

    /// Notes that a receive or probe with `pattern` gives its caller `error`.
    #[cold]
    pub(super) fn note_report(&mut self, pattern: Pattern, error: &Error) {
        if let (None, &Error::PeerLost { rank, .. }) = (pattern.source, error)
            && let Some(scope) = self.scopes.get_mut(&pattern.context)
        {
            scope.unreported_losses.retain(|peer| peer.index() != rank);
        }
    }

    /// Has the launcher told that `peer` has left, so that it does not blame this rank for what follows.
    pub(super) fn note_departure(&mut self, peer: PeerId) {
        if self.is_job() && self.closing.is_none() && peer != self.me {
            self.notices.push(Notice::Departure(peer));
        }
    }

    /// Refuses new sends and accesses to `peer`, and fails the accesses that are under way.
    pub(super) fn refuse(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        if !link.is_hung_up {
            link.refusal = Some(Box::new(error.clone()));
        }
        if let Some(flag) = &link.open_flag {
            flag.store(false, Ordering::SeqCst);
        }
        self.leave_latches(peer);
        self.fail_accesses(peer, error);
        self.fail_lots(peer, error);
        self.notify_watchers(peer);
    }

    /// Fails every send to a peer that will read no more, of frames or of this side's memory.
    fn abandon_sends(&mut self, peer: PeerId, error: &Error) {
        let link = &mut self.links[peer.index()];
        let queued: Vec<_> =
            link.lanes.iter().flat_map(|lane| lane.queue.iter()).copied().collect();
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
        self.end_turn();
        self.note_departure(peer);
        let error = self.closed_error(peer);
        self.abandon_sends(peer, &error);
        if is_silent {
            self.record_fate(peer, Fate::Closed);
            self.mend_ring();
        }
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
        let link = &mut self.links[peer.index()];
        link.streams.iter_mut().for_each(|streams| streams.forget_dropped());
        if !std::mem::replace(&mut link.is_silent, true) {
            self.fail_waiting(|pattern| pattern.source == Some(peer), error);
            if !self.is_listener() {
                self.end_wildcards();
            }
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
        self.end_dial(peer);
        self.witness_end(peer, error);
        self.on_room(peer);
        self.abandon_sends(peer, error);
        self.abandon_orders(peer, error);
        if self.closing.is_some() {
            // Other ranks' orders may wait for a latch or a lock, and their closing for those.
            return self.unlatch_and_unlock(peer);
        }
        log!(self, DEBUG, peer = self.number_of(peer), error = display(error.clone()); "link ended");
        self.refuse(peer, error);
        if self.is_listener() {
            // Its parts are regions, each with one user and no latch, and its wildcards outlive any peer.
            self.end_turn();
        } else {
            self.unlatch_and_unlock(peer);
            self.release_all_held_by(peer);
            if !matches!(error, Error::PeerClosed { .. }) {
                self.report_loss(peer, error);
                self.break_collectives_of(peer);
            }
        }
        self.on_silence(peer, error);
        if self.links[peer.index()].messages > 0 {
            let is_bereft = |receive: &receive::Receive| {
                matches!(receive.stage, receive::Stage::Matched(slot)
                    if self.messages[slot].envelope.source == peer)
            };
            for key in self.receives.select(is_bereft) {
                self.rouse(Job::Receive(key));
            }
        }
        self.mend_ring();
    }

    /// Fails the receives and probes that wait with such a pattern.
    fn fail_waiting(&mut self, doomed: impl Fn(Pattern) -> bool, error: &Error) {
        self.waiting(doomed).into_iter().for_each(|key| self.fail_receive(key, error.clone()));
    }

    fn waiting(&self, is_wanted: impl Fn(Pattern) -> bool) -> Vec<OpId> {
        self.receives.select(|r| matches!(r.stage, receive::Stage::Waiting) && is_wanted(r.pattern))
    }
}
