//! The contexts in which this endpoint receives, and failing the receives that no message can come for.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{ReceiveRecord, ReceiveState, Receiver};
use crate::Error;
use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::group::{Group, Member};
use crate::protocol::link::Role;
use crate::protocol::wire::{ContextId, Control, Lane, Pattern, Revocation};

/// A communicator's context, or that of the notifications to a part of a window.
pub(super) struct MatchingContext {
    group: Arc<Group>,
    /// Dead members that no receive from any rank has reported yet.
    unreported_losses: VecDeque<PeerId>,
    /// The lowest rank that may still send. All below it have stopped.
    first_sender: usize,
}

impl Receiver {
    /// Starts to receive in `context`. No member may send in it before this.
    pub fn open_context(&mut self, context: ContextId, group: Arc<Group>) {
        let unreported_losses = VecDeque::new();
        self.contexts
            .insert(context, MatchingContext { group, unreported_losses, first_sender: 0 });
    }

    /// Declines the messages that have come in a context, and any that come later.
    pub fn close_context(&mut self, cx: &mut Cx, context: ContextId) {
        let Some(MatchingContext { group, .. }) = self.contexts.remove(&context) else { return };
        if cx.is_revoked(context) {
            cx.revoked.remove(members(cx.links.me(), context, &group));
        }
        if context.lane() == Lane::User {
            // A peer's futures can outlive the communicator.
            self.fail_posted(cx, &Error::Closed, |pattern| pattern.context == context);
        }
        // A service revokes regions all the time, and few of them have notifications.
        let has_sent = |peer| {
            cx.links
                .get(peer)
                .is_some_and(|it| it.receive_credit(context.lane()).held().messages > 0)
        };
        if context.lane() != Lane::Notifications
            || group.members().any(|member| has_sent(member.peer))
        {
            for slot in self.scan_unexpected(|envelope| envelope.context.base() == context) {
                self.decline(cx, slot);
            }
        }
    }

    /// Marks the contexts of a revoked communicator, with those of its windows and halo plans. Fails their receives, and
    /// declines their messages.
    pub fn revoke(&mut self, cx: &mut Cx, Revocation { communicator, by }: Revocation) {
        let me = cx.links.me();
        let mut hit = foldhash::HashSet::default();
        for (&context, MatchingContext { group, .. }) in &self.contexts {
            if group.id == communicator && !cx.is_revoked(context) {
                cx.revoked.add(members(me, context, group), by);
                hit.insert(context);
            }
        }
        if hit.is_empty() {
            return;
        }
        self.has_seen_departure = true;
        cx.budget.request_yield();
        let is_hit = |context: ContextId| hit.contains(&context.base());
        for id in self.receives.select(|it| it.is_open() && is_hit(it.pattern.context)) {
            if let Some(slot) = self.fail_receive(cx, id, &Error::Revoked { rank: by.index() }) {
                let source = self.messages[slot].envelope.source;
                let send = self.free_message(cx, slot);
                send.inspect(|&send| cx.links.queue_after_reads(source, Control::Decline { send }));
            }
        }
        for slot in self.scan_unexpected(|envelope| is_hit(envelope.context)) {
            self.decline(cx, slot);
        }
        for peer in cx.links.peers() {
            if let Some(streams) = self.streams.get_mut(peer) {
                streams.dropped.retain(|&(context, _), _| !is_hit(context));
            }
        }
    }

    /// The group in which `member` has its context, or this rank's context for the notifications to a window.
    pub fn group_of(&self, member: Member, me: PeerId) -> Option<&Group> {
        let member = Member { context: member.context.base(), ..member };
        let mut all = self.contexts.iter().map(|(&context, it)| (context, &*it.group));
        let own = Member { peer: me, ..member };
        let found = all.find(|(context, group)| match member == own {
            true => *context == member.context,
            false => context.lane() == Lane::User && group.has(member),
        });
        found.map(|(_, group)| group)
    }

    pub fn has_context(&self, context: ContextId) -> bool {
        self.contexts.contains_key(&context.base())
    }

    /// The member of an open context that has `rank`.
    pub fn member_of(&self, context: ContextId, rank: usize) -> Option<PeerId> {
        Some(self.contexts.get(&context)?.group.member(rank).peer)
    }

    /// What a message from `peer` in `context` gives as its source. Returns `None` if `peer` is no member.
    #[inline(always)]
    pub(super) fn rank_in(&self, cx: &Cx, context: ContextId, peer: PeerId) -> Option<usize> {
        match context {
            ContextId::WORLD => Some(cx.links[peer].number()),
            _ if cx.links.role() != Role::Rank && context.lane() != Lane::Notifications => None,
            _ if context.base() == ContextId::WORLD => Some(peer.index()),
            // A message for a closed context is declined, whatever its rank.
            _ => self.contexts.get(&context.base()).map_or(Some(0), |it| it.group.rank_of(peer)),
        }
    }

    /// Why a receive that has found no message should not wait for one, if there is a reason.
    #[inline]
    pub(super) fn why_none_can_come(&mut self, cx: &Cx, pattern: Pattern) -> Option<Error> {
        if self.is_dropped(pattern.context) {
            return Some(Error::Closed);
        }
        if self.has_seen_departure { self.find_departure(cx, pattern) } else { None }
    }

    /// Whether it is the context of the user's messages on a communicator that this rank has dropped.
    #[inline(always)]
    pub(super) fn is_dropped(&self, context: ContextId) -> bool {
        context != ContextId::WORLD && context.lane() == Lane::User && !self.has_context(context)
    }

    #[cold]
    fn find_departure(&mut self, cx: &Cx, pattern: Pattern) -> Option<Error> {
        let Pattern { context, source, .. } = pattern;
        if let Some(reason) = cx.links.closing() {
            return Some(reason.clone());
        } else if let Some(revoked) = cx.revoked.error(cx.links.me(), context) {
            return Some(revoked);
        }
        let Some(peer) = source else {
            return match self.contexts.get(&context)?.unreported_losses.front() {
                Some(&peer) => cx.links.check_open(peer).err(),
                None => self.is_alone(cx, context).then_some(Error::NoPeers),
            };
        };
        // A collective's sends are never buffered, so none follows `Closing`.
        let is_over = cx.links.has_stopped_sending(peer) || context.lane() == Lane::Collectives;
        cx.links.check_open(peer).err().filter(|_| is_over)
    }

    /// Whether all other members of a context have stopped sending, and this rank has no message on its way to itself.
    fn is_alone(&mut self, Cx { links, .. }: &Cx, context: ContextId) -> bool {
        let Some(MatchingContext { group, first_sender, .. }) = self.contexts.get_mut(&context)
        else {
            return false;
        };
        let may_send = |peer| peer != links.me() && !links.has_stopped_sending(peer);
        let sender = (*first_sender..group.size()).find(|&rank| may_send(group.member(rank).peer));
        *first_sender = sender.unwrap_or(group.size());
        let has_no_peers = group.size() > 1 && sender.is_none();
        let awaits_loopback = has_no_peers && links[links.me()].is_looping_back();
        self.awaits_loopback |= awaits_loopback;
        has_no_peers && !awaits_loopback
    }

    /// Call it after any events, which may have brought what this rank had sent to itself.
    #[inline(always)]
    pub fn after_events(&mut self, cx: &mut Cx) {
        if self.awaits_loopback {
            self.on_departures(cx);
        }
    }

    /// Fails the receives from any rank that have nothing left to wait for, now that some ranks have gone.
    #[cold]
    pub fn on_departures(&mut self, cx: &mut Cx) {
        (self.has_seen_departure, self.awaits_loopback) = (true, false);
        for context in self.contexts.keys().copied().collect::<Vec<_>>() {
            if self.is_alone(cx, context) {
                self.fail_posted(cx, &Error::NoPeers, |it| {
                    it.context == context && it.source.is_none()
                });
            }
        }
    }

    /// Nobody can tell whether a receive from any rank needed a dead peer. So in each of that peer's contexts, such
    /// receives fail instead of waiting, until one of them has [reported](Self::report) the death.
    pub fn on_peer_lost(&mut self, cx: &mut Cx, peer: PeerId, error: &Error) {
        let mut shared = foldhash::HashSet::default();
        for (&id, context) in &mut self.contexts {
            if context.group.rank_of(peer).is_some() {
                context.unreported_losses.push_back(peer);
                shared.insert(id);
            }
        }
        self.fail_posted(cx, error, |it| it.source.is_none() && shared.contains(&it.context));
    }

    /// The same for a context that has just been opened, whose member had died before.
    pub fn note_loss(&mut self, context: ContextId, peer: PeerId) {
        self.contexts.entry(context).and_modify(|it| it.unreported_losses.push_back(peer));
    }

    /// Notes that a receive or probe with `pattern` gives its caller `error`, and returns that.
    #[cold]
    pub(super) fn report(&mut self, pattern: Pattern, error: Error) -> Error {
        if let (None, &Error::PeerLost { rank, .. }) = (pattern.source, &error)
            && let Some(context) = self.contexts.get_mut(&pattern.context)
        {
            context.unreported_losses.retain(|peer| peer.index() != rank);
        }
        error
    }

    /// Fails the collectives' receives from a peer that has begun to close.
    pub fn on_peer_closing(&mut self, cx: &mut Cx, peer: PeerId, error: &Error) {
        self.has_seen_departure = true;
        self.fail_posted(cx, error, |it| {
            it.source == Some(peer) && it.context.lane() == Lane::Collectives
        });
    }

    /// Fails the receives that wait for a new message from a peer that will start no more.
    pub fn on_peer_stopped(&mut self, cx: &mut Cx, peer: PeerId, error: &Error) {
        self.has_seen_departure = true;
        if let Some(streams) = self.streams.get_mut(peer) {
            streams.dropped = Default::default();
        }
        if cx.links[peer].note_stopped_sending() {
            self.fail_posted(cx, error, |pattern| pattern.source == Some(peer));
            // A listener's receives from any peer wait for future clients too.
            if cx.links.role() != Role::Listener {
                self.on_departures(cx);
            }
        }
    }

    /// Handles the end of a link. Its messages keep their places, so that no receive takes a later message instead of
    /// its own. One whose payload has not come fails the receive that matches it.
    pub fn on_link_ended(&mut self, cx: &mut Cx, peer: PeerId, error: &Error) {
        self.on_peer_stopped(cx, peer, error);
        if cx.links[peer].messages() > 0 {
            let is_from_peer = |slot: usize| self.messages[slot].envelope.source == peer;
            for id in self.receives.select(|receive| receive.matched().is_some_and(is_from_peer)) {
                self.mark_ready(cx, id);
            }
        }
        if self.gathering.blocks(peer) {
            for slot in self.scan_unexpected(|envelope| envelope.source == peer) {
                self.resume_message(cx, slot);
            }
        }
    }

    /// Fails the receives from a connection that this side hangs up, and drops its unexpected messages.
    pub fn hang_up(&mut self, cx: &mut Cx, peer: PeerId) {
        self.has_seen_departure = true;
        self.fail(cx, &Error::Closed, |it| it.pattern.source == Some(peer) && it.is_open());
        self.drop_messages_from(cx, peer);
    }

    /// Fails every receive and drops every message, for an endpoint that closes.
    pub fn close(&mut self, cx: &mut Cx, reason: &Error) {
        self.has_seen_departure = true;
        self.fail(cx, reason, ReceiveRecord::is_open);
        (self.unexpected, self.gathering) = Default::default();
        for slot in self.scan_unexpected(|_| true) {
            self.free_message(cx, slot);
        }
        self.messages.shrink_to_fit();
    }

    /// Fails the receives and probes that wait for a message with such a pattern.
    fn fail_posted(&mut self, cx: &mut Cx, error: &Error, is_hit: impl Fn(Pattern) -> bool) {
        self.fail(cx, error, |it| matches!(it.state, ReceiveState::Posted) && is_hit(it.pattern));
    }
}

/// The contexts that are revoked with `context`. Notifications are refused only where they arrive.
fn members(me: PeerId, context: ContextId, group: &Group) -> impl Iterator<Item = Member> {
    let others = (context.lane() != Lane::Notifications).then(|| group.members());
    others.into_iter().flatten().chain([Member { peer: me, context }])
}
