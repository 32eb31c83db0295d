//! Stepping and cancelling the members of a request set.

use std::ops::ControlFlow;

use super::slots::{MemberData, RequestSlots, SetMember};
use crate::driver::{Operation, outline_operations};
use crate::protocol::{ContextId, Core, Destination, OpId, Receipt, Recipient, WaiterId};
use crate::trace::Label;
use crate::{Result, Status};

pub(super) struct SetOp<'a> {
    /// The context in which this side receives.
    pub context: ContextId,
    /// The set has none until a member is posted.
    pub waiter: Option<WaiterId>,
    pub slots: RequestSlots<'a>,
    /// Whether the caller waits for all members, and not for the next.
    pub wants_all: bool,
}

impl SetOp<'_> {
    #[inline]
    pub fn is_satisfied(&self) -> bool {
        let Self { slots, wants_all, .. } = self;
        slots.pending() == 0 || slots.has_failure() || !wants_all && slots.has_success()
    }
}

impl MemberData<'_> {
    #[inline]
    fn step(&mut self, core: &mut Core, id: OpId) -> Option<Result<Status>> {
        match self {
            Self::Send(view, status) => Some(core.step_send(id, view)?.map(|()| *status)),
            Self::Receive(into) => core.step_receive(id, into),
            Self::OwnedSend(buffer, status) => {
                let result;
                (result, *buffer) = core.step_owned_send(id)?;
                Some(result.map(|()| *status))
            }
            Self::OwnedReceive(place) => {
                let (result, buffer) = core.step_owned_receive(id)?;
                *place = Some(buffer);
                Some(result)
            }
        }
    }
}

impl Recipient for SetOp<'_> {
    #[inline]
    fn destination(&mut self, number: u32) -> Option<&mut dyn Destination> {
        Some(self.slots.destination(number)?)
    }

    #[inline(always)]
    fn received(&mut self, number: u32, receipt: Receipt) -> ControlFlow<()> {
        self.slots.complete_receive(number, receipt);
        if self.is_satisfied() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

outline_operations!(SetOp<'_>);

impl Operation for SetOp<'_> {
    type Output = ();

    fn label(&self) -> Option<Label> {
        Some(Label::messages("requests", None, None))
    }

    /// Members are posted as they are added.
    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    /// Stops at the first completion that the caller will see. A message that fails its receive is therefore reported
    /// by the same poll that consumes it.
    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<()> {
        while !self.is_satisfied() {
            let number = core.waiters().next_ready(self.waiter?)?;
            let member = self.slots.get_mut(number).filter(|member| member.id != OpId::UNSET);
            let Some(SetMember { id, data, .. }) = member else { continue };
            let is_receive = matches!(data, MemberData::Receive(_) | MemberData::OwnedReceive(_));
            let receipt = is_receive.then(|| core.receipt(*id)).flatten();
            match (data.step(core, *id), receipt) {
                (None, _) => {}
                (Some(Ok(_)), Some(receipt)) => self.slots.complete_receive(number, receipt),
                (Some(result), _) => self.slots.complete(number, result),
            }
            if !core.budget().has_remaining() && !self.is_satisfied() {
                return None;
            }
        }
        Some(())
    }

    fn stays_posted(&self) -> bool {
        true
    }

    /// Cancels the newest member first, so that a message that is put back cannot match another member.
    fn cancel(&mut self, core: &mut Core) {
        if self.slots.unreported() == 0 {
            return;
        }
        let mut pending: Vec<_> = self.slots.pending_members().collect();
        pending.sort_unstable_by_key(|member| member.index);
        for SetMember { id, data, .. } in pending.into_iter().rev() {
            match data {
                MemberData::Send(..) | MemberData::OwnedSend(..) => core.cancel_send(*id),
                MemberData::Receive(into) => core.cancel_receive(*id, Some(&into.as_view())),
                MemberData::OwnedReceive(_) => core.cancel_receive(*id, None),
            }
        }
        let mut unreported: Vec<_> = self.slots.unreported_messages().collect();
        unreported.sort_unstable_by_key(|(receipt, _)| receipt.order);
        for (receipt, contents) in unreported.into_iter().rev() {
            core.put_back(self.context, receipt, Ok(&contents));
        }
    }
}
