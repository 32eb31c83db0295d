//! The communicators that this rank is in, and the aborts that keep their collectives from hanging.
//!
//! Each member of a communicator chooses the context in which it receives, and tells the others. So there is nothing
//! to agree on, and tasks may make communicators at the same time.
//!
//! A rank that cannot finish a collective sends `Abort` to every member, which fails that collective and all later
//! ones. Members that have no link get it [later](deferred).

mod collectives;
mod deferred;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;

use self::collectives::{CollectiveLog, Party, disagreement};
use self::deferred::DeferredAborts;
use super::cx::Cx;
use super::group::{Group, Member};
use super::wire::{AbortCause, CollectiveTag, ContextId, ContextRange, Control, Revocation};
use crate::peer::PeerId;
use crate::{Error, Result};

pub(crate) struct Contexts {
    /// By the context of the user's messages.
    open: HashMap<ContextId, ContextState>,
    /// How many of those have collectives that cannot finish.
    aborted: usize,
    /// A collective that is under way may have been aborted.
    must_recheck: bool,
    newest: ContextId,
    reserved: Vec<Reservation>,
    deferred: DeferredAborts,
}

/// The collective with `tag` cannot finish, nor can any later one in its context.
#[derive(Clone, Copy)]
pub(crate) struct Abort {
    pub context: ContextId,
    pub tag: CollectiveTag,
    pub cause: AbortCause,
}

impl Abort {
    fn control_for(self, Member { context, .. }: Member) -> Control {
        Control::Abort { context, tag: self.tag.tag, cause: self.cause }
    }
}

struct ContextState {
    group: Arc<Group>,
    log: CollectiveLog,
}

/// The context of a communicator that is being made.
struct Reservation {
    context: ContextId,
    /// What other ranks have dropped since it was reserved, which may include that communicator.
    dropped: Vec<(PeerId, ContextRange)>,
}

impl Contexts {
    /// New contexts are numbered from after `newest`.
    pub fn new(newest: ContextId) -> Self {
        let (open, reserved, deferred) = Default::default();
        Self { open, aborted: 0, must_recheck: false, newest, reserved, deferred }
    }

    /// The component's one event: the futures of all collectives must [check](Self::check_collective) again. It can
    /// follow `open`, `enter`, `check_message`, and whatever notes an abort, a death or a dropped communicator.
    #[inline]
    pub fn take_must_recheck(&mut self) -> bool {
        std::mem::take(&mut self.must_recheck)
    }

    pub fn world(&self) -> Arc<Group> {
        self.open[&ContextId::WORLD].group.clone()
    }

    /// A context for a new communicator. Ids come round again only after 2^30 of them. It counts as in use until
    /// [`end_reservation`](Self::end_reservation), since other members may open theirs first.
    pub fn reserve_context(&mut self, is_spent: impl Fn(ContextId) -> bool) -> ContextId {
        loop {
            self.newest = self.newest.next();
            if !self.open.contains_key(&self.newest) && !is_spent(self.newest) {
                self.reserved.push(Reservation { context: self.newest, dropped: Vec::new() });
                return self.newest;
            }
        }
    }

    /// Notes that a reserved context has been opened, or never will be.
    pub fn end_reservation(&mut self, context: ContextId) {
        self.reserved.retain(|reservation| reservation.context != context);
    }

    pub fn open(&mut self, context: ContextId, group: Arc<Group>) {
        // A `shrink` may have opened it before, with other members.
        self.deferred.forget(context);
        self.open.insert(context, ContextState { group, log: CollectiveLog::default() });
        if let Some(reservation) = self.reserved.iter_mut().find(|it| it.context == context) {
            for (peer, range) in std::mem::take(&mut reservation.dropped) {
                self.note_departed(context, peer, range);
            }
        }
    }

    /// Returns the communicator's group, if it was open.
    pub fn close(&mut self, context: ContextId) -> Option<Arc<Group>> {
        let ContextState { group, log } = self.open.remove(&context)?;
        self.aborted -= usize::from(log.is_aborted());
        Some(group)
    }

    /// Fails all collectives of a revoked communicator and of its halo plans, and tells the members that have a link.
    pub fn revoke(&mut self, cx: &mut Cx, revocation: Revocation) {
        let mut members = None;
        for ContextState { group, log } in self.open.values_mut() {
            if group.id == revocation.communicator && log.revocation.is_none() {
                self.aborted += usize::from(!log.is_aborted());
                (log.revocation, members) = (Some(revocation), Some(&*group));
            }
        }
        let Some(group) = members else { return };
        self.must_recheck = true;
        send_to_linked(cx, group, |_| Control::Revoke(revocation));
    }

    /// Notes that this rank is in the collective with `tag`. `is_alone` says that all earlier ones had ended when
    /// it started. If not, [`leave_collective`](Self::leave_collective) must follow.
    #[inline]
    pub fn enter(&mut self, me: PeerId, context: ContextId, tag: CollectiveTag, is_alone: bool) {
        let Some(state) = self.open.get_mut(&context) else { return };
        if let Some(other) = state.log.enter(me, tag, is_alone) {
            let cause = AbortCause::Disagreed([(me, tag), other]);
            self.note_abort(Abort { context, tag, cause });
        }
    }

    pub fn leave_collective(&mut self, context: ContextId, tag: CollectiveTag) {
        self.open.entry(context).and_modify(|state| state.log.leave(tag));
    }

    /// Checks the tag of a collective's message as it arrives, whether or not this rank was going to receive from
    /// its sender. Returns `false` if it disagrees, and is to be dropped.
    #[inline]
    pub fn check_message(&mut self, me: PeerId, context: ContextId, theirs: Party) -> bool {
        let other = self.open.get_mut(&context.base()).and_then(|it| it.log.on_message(me, theirs));
        if let Some(other) = other {
            let cause = AbortCause::Disagreed([other, theirs]);
            self.note_abort(Abort { context, tag: other.1, cause });
        }
        other.is_none()
    }

    /// Fails if the collective with `tag` cannot finish. `is_partner` says which ranks its present step sends to or
    /// receives from.
    #[inline]
    pub fn check_collective(
        &self,
        cx: &Cx,
        context: ContextId,
        tag: CollectiveTag,
        is_partner: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if self.aborted == 0 { Ok(()) } else { self.find_abort(cx, context, tag, &is_partner) }
    }

    #[cold]
    fn find_abort(
        &self,
        Cx { links, .. }: &Cx,
        context: ContextId,
        tag: CollectiveTag,
        is_partner: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let Some(ContextState { log, group }) = self.open.get(&context) else { return Ok(()) };
        if let Some(Revocation { by, .. }) = log.revocation {
            return Err(Error::Revoked { rank: by.index() });
        }
        let departed = log.departed.iter().copied().find(|&rank| is_partner(rank));
        let left = departed.map(|rank| AbortCause::Left(group.member(rank).peer));
        let Some(cause) = log.abort_cause(tag).or(left) else { return Ok(()) };
        Err(match cause {
            _ if let Some(reason) = links.closing() => reason.clone(),
            AbortCause::Lost(peer) => match links.check_open(peer) {
                Err(own @ Error::PeerLost { .. }) => own,
                _ => links.lost_error(peer, "another rank lost touch with it".into()),
            },
            AbortCause::Closed(peer) => links.closed_error(peer),
            AbortCause::Left(peer) => Error::CollectiveAbandoned { rank: peer.index() },
            AbortCause::Disagreed(parties) => disagreement(parties, links.me(), tag),
        })
    }

    /// Tells the other members that this rank will take no part in the collective with `tag`, nor in any later one.
    pub fn abort(&mut self, cx: &mut Cx, context: ContextId, tag: CollectiveTag, error: &Error) {
        let Some(state) = self.open.get(&context).filter(|_| cx.links.closing().is_none()) else {
            return;
        };
        let (me, peer) = (cx.links.me(), |rank| PeerId(rank as u32));
        let disagreed = |rank| AbortCause::Disagreed([(me, tag), (peer(rank), tag)]);
        // The others ignore an abort that blames a rank which is no member.
        let is_member = |rank| state.group.rank_of(peer(rank)).is_some();
        let cause = state.log.abort_cause(tag).unwrap_or(match *error {
            Error::PeerLost { rank, .. } if is_member(rank) => AbortCause::Lost(peer(rank)),
            Error::PeerClosed { rank, .. } if is_member(rank) => AbortCause::Closed(peer(rank)),
            Error::CollectiveAbandoned { rank } if is_member(rank) => AbortCause::Left(peer(rank)),
            // The disagreement may be over a later collective, which was under way at the same time.
            Error::Collective { rank, .. } => state.log.disagreement().unwrap_or(disagreed(rank)),
            _ => AbortCause::Left(me),
        });
        if let Error::CollectiveAbandoned { rank } | Error::PeerClosed { rank, .. } = *error {
            cx.report_departure(peer(rank));
        }
        self.note_abort(Abort { context, tag, cause });
        self.send_abort(cx, Abort { context, tag, cause });
    }

    /// Aborts the next collective of every communicator, for a rank that is about to close.
    pub fn abort_all(&self, cx: &mut Cx) {
        let mut open: Vec<_> = self.open.iter().collect();
        open.sort_unstable_by_key(|(context, _)| context.0);
        for (&context, ContextState { group, log }) in open {
            let (tag, cause) = (log.next_tag(), AbortCause::Closed(cx.links.me()));
            send_to_linked(cx, group, |member| Abort { context, tag, cause }.control_for(member));
        }
    }

    fn send_abort(&mut self, cx: &mut Cx, abort: Abort) {
        let Some(ContextState { group, .. }) = self.open.get(&abort.context) else { return };
        if !send_to_linked(cx, group, |member| abort.control_for(member)) {
            self.deferred.add(abort, group, |context| self.open.contains_key(&context));
        }
    }

    /// Handles another member's `Abort`.
    #[cold]
    pub fn on_abort(&mut self, cx: &mut Cx, sender: PeerId, abort: Abort) {
        // A `shrink` may propose several lists of members for one context. The abort may be about an earlier one.
        let Some(ContextState { group, .. }) = self.open.get(&abort.context.base()) else { return };
        let subject = match abort.cause {
            AbortCause::Left(peer) | AbortCause::Closed(peer) | AbortCause::Lost(peer) => peer,
            AbortCause::Disagreed(_) => sender,
        };
        if [sender, subject].iter().any(|&peer| group.rank_of(peer).is_none()) {
            return;
        }
        let is_new = self.note_abort(abort);
        // A rank that closes tells only its links, and those members may never enter the collective.
        if is_new && matches!(abort.cause, AbortCause::Closed(_)) && cx.links.closing().is_none() {
            let tag = CollectiveTag::numbered(abort.tag.sequence());
            self.send_abort(cx, Abort { context: abort.context.base(), tag, ..abort });
        }
    }

    /// Returns whether the abort is new.
    #[cold]
    pub fn note_abort(&mut self, Abort { context, tag, cause }: Abort) -> bool {
        let Some(state) = self.open.get_mut(&context.base()) else { return false };
        let is_new = state.log.abort_cause(tag).is_none();
        if is_new {
            self.aborted += usize::from(!state.log.is_aborted());
            self.must_recheck |= state.log.abort(tag, cause);
        }
        is_new
    }

    /// Fails the collectives of every communicator that has `peer`, which has died. Even one that does not need
    /// `peer` may be waiting for a rank that has learnt of the death, and so will never come.
    pub fn on_peer_lost(&mut self, peer: PeerId) {
        for context in Vec::from_iter(self.open.keys().copied()) {
            self.note_loss(context, peer);
        }
    }

    /// The same for one communicator.
    pub fn note_loss(&mut self, context: ContextId, peer: PeerId) {
        if let Some(ContextState { group, log }) = self.open.get_mut(&context)
            && group.rank_of(peer).is_some()
        {
            self.aborted += usize::from(!log.is_aborted());
            log.lost.get_or_insert(peer);
            self.must_recheck = true;
        }
    }

    /// Sends a peer whose link has just come up the revocations and aborts that it has missed.
    pub fn on_link_up(&self, cx: &mut Cx, peer: PeerId) {
        if cx.links.closing().is_none() {
            let states = (self.aborted > 0).then(|| self.open.values()).into_iter().flatten();
            let shared = states.filter(|state| state.group.rank_of(peer).is_some());
            for revocation in shared.filter_map(|state| state.log.revocation) {
                cx.links.queue_control(peer, Control::Revoke(revocation));
            }
            let in_use = self.open.keys().copied().chain(self.reserved.iter().map(|it| it.context));
            self.deferred.send_to(cx, peer, in_use, self.newest);
        }
    }

    /// Handles a peer's `Dropped`.
    #[cold]
    pub fn on_dropped(&mut self, peer: PeerId, range: ContextRange) {
        self.reserved.iter_mut().for_each(|reservation| reservation.dropped.push((peer, range)));
        for context in self.open.keys().copied().collect::<Vec<_>>() {
            self.note_departed(context, peer, range);
        }
    }

    /// Counts `peer` as having left a communicator, if its own context for that communicator is in `range`.
    fn note_departed(&mut self, context: ContextId, peer: PeerId, range: ContextRange) {
        if let Some(ContextState { group, log }) = self.open.get_mut(&context)
            && let Some(rank) = group.rank_of(peer)
            && range.contains(group.member(rank).context)
        {
            self.aborted += usize::from(!log.is_aborted());
            if !log.departed.contains(&rank) {
                log.departed.push(rank);
                self.must_recheck = true;
            }
        }
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> usize {
        self.reserved.len()
    }
}

/// Sends each other member that has a link its `control`. Returns whether all have one.
fn send_to_linked(cx: &mut Cx, group: &Group, control: impl Fn(Member) -> Control) -> bool {
    let mut unsent = group.size() - 1;
    for peer in cx.links.peers() {
        if peer != cx.links.me()
            && cx.links.has_connected(peer)
            && let Some(rank) = group.rank_of(peer)
        {
            cx.links.queue_control(peer, control(group.member(rank)));
            unsent -= 1;
        }
    }
    unsent == 0
}
