//! Opening and closing communicators, revoking them, and the agreements with which survivors go on.

use std::sync::Arc;

use super::Core;
use crate::peer::PeerId;
use crate::protocol::agreement::{Agreed, AgreementEvent, AgreementRequest};
use crate::protocol::cx::Waiter;
use crate::protocol::group::Group;
use crate::protocol::table::OpId;
use crate::protocol::wire::{AgreementCall, CollectiveTag, ContextId, Revocation};
use crate::{Error, Result};

impl Core {
    /// A context for a new communicator, until [`end_reservation`](Self::end_reservation).
    pub fn reserve_context(&mut self) -> ContextId {
        // Ids wrap, and a revocation is remembered for good.
        let me = self.me();
        self.contexts
            .reserve_context(|context| self.ring.revocation((me, context).into()).is_some())
    }

    pub fn open_communicator(&mut self, context: ContextId, group: Arc<Group>) {
        if group.has_own_id() {
            self.agreements.open_communicator(group.id);
        }
        self.contexts.open(context, group.clone());
        self.open_context(context, group.clone());
        // A member may have died since it joined.
        let members = self.cx.links.has_any_ended().then(|| group.members()).into_iter().flatten();
        for peer in members.map(|member| member.peer) {
            if let Err(Error::PeerLost { .. }) = self.check_open(peer) {
                self.receiver.note_loss(context, peer);
                self.contexts.note_loss(context, peer);
            }
        }
        self.on_context_events();
    }

    /// Starts to receive in a context, which is revoked if its communicator is.
    pub(super) fn open_context(&mut self, context: ContextId, group: Arc<Group>) {
        let revocation = self.ring.revocation(group.id);
        self.receiver.open_context(context, group);
        revocation.inspect(|&revocation| self.apply_revocation(revocation));
    }

    /// Drops a communicator. `next` is the collective that its other members must not wait for, unless they know.
    pub fn leave_communicator(&mut self, context: ContextId, next: Option<CollectiveTag>) {
        let error = Error::CollectiveAbandoned { rank: self.me().index() };
        next.inspect(|&next| self.abort_collectives(context, next, &error));
        if let Some(group) = self.contexts.close(context).filter(|group| group.has_own_id()) {
            self.agreements.close_communicator(group.id);
        }
        self.receiver.close_context(&mut self.cx, context);
        self.on_agreement_events();
    }

    /// Has everything on a communicator fail, on every rank.
    pub fn revoke_communicator(&mut self, group: &Group) {
        self.on_revocation(Revocation { communicator: group.id, by: self.me() });
    }

    pub fn is_revoked(&self, group: &Group) -> bool {
        self.ring.revocation(group.id).is_some()
    }

    /// The ring takes a revocation to every rank. Members that have a link to this one are told directly, which is
    /// quicker, and comes before whatever else the revocation makes this rank send them.
    #[cold]
    pub(super) fn on_revocation(&mut self, revocation: Revocation) {
        if self.ring.spread(&mut self.cx, revocation) {
            self.apply_revocation(revocation);
        }
    }

    fn apply_revocation(&mut self, revocation: Revocation) {
        self.contexts.revoke(&mut self.cx, revocation);
        self.receiver.revoke(&mut self.cx, revocation);
        self.sender.fail_revoked(&mut self.cx);
        self.on_context_events();
    }

    pub fn start_agreement(&mut self, request: AgreementRequest, waiter: Waiter) -> OpId {
        let context = (request.call != AgreementCall::Agree).then(|| self.reserve_context());
        let id = self.agreements.start(&mut self.cx, request, context, waiter);
        self.on_agreement_events();
        id
    }

    pub fn step_agreement(&mut self, id: OpId) -> Option<Result<Agreed>> {
        self.agreements.step(id)
    }

    pub fn cancel_agreement(&mut self, id: OpId) {
        self.agreements.cancel(id);
        self.on_agreement_events();
    }

    pub(super) fn agree_without(&mut self, peer: PeerId) {
        self.agreements.on_peer_gone(&mut self.cx, peer);
        self.on_agreement_events();
    }

    pub(super) fn on_agreement_events(&mut self) {
        while let Some(event) = self.agreements.next_event() {
            match event {
                AgreementEvent::Send(peer, id, step) => {
                    self.connect(peer);
                    self.agreements.queue(&mut self.cx, peer, id, &step);
                }
                AgreementEvent::Open(context, group) => self.open_communicator(context, group),
                AgreementEvent::Close(context) => self.leave_communicator(context, None),
                AgreementEvent::Leave(context) => {
                    self.leave_communicator(context, Some(CollectiveTag::numbered(1)))
                }
                AgreementEvent::Settled(context) => self.end_reservation(context),
            }
        }
    }
}
