//! Receives and probes. [`Mailbox`](super::Mailbox) starts them.
//!
//! A receive first polls briefly for a message that it can take straight from its frame, which needs no record in the
//! core. Failing that, the receive is posted and stepped until it completes.

use std::ops::ControlFlow;

use telpher_datatype::ViewMut;

use crate::driver::{Endpoint, Operation, outline_operations, try_charge};
use crate::memory::Owned;
use crate::protocol::{
    AnyReceiveBuffer, Core, Destination, OpId, Pattern, Receipt, ReceiveBuffer, ReceiveKind,
    ReceiveMemory, Recipient, WaiterId,
};
use crate::trace::Label;
use crate::{Result, Status};

/// What the fast path's poll of up to half a microsecond counts as against the task's budget, in bytes copied. A loop
/// of receives then yields within 0.7 ms.
const FAST_PATH_COST: usize = 256;

outline_operations!(RecvOp<ViewMut<'_>>, RecvOp<AnyReceiveBuffer<'_>>, RecvOwned, ProbeOp);
outline_operations!(RecvOp<ViewMut<'_>, true>);

fn label(name: &'static str, Pattern { source, tags, .. }: Pattern) -> Label {
    Label::messages(name, source, tags.only())
}

/// A receive into memory that stays with the future.
pub(crate) struct RecvOp<D, const IS_PASSIVE: bool = false> {
    pub pattern: Pattern,
    pub into: D,
    pub id: OpId,
    /// Set if the message was unpacked straight from its frame. The core then has no record of the receive.
    pub received: Option<Status>,
    pub has_polled_peer: bool,
}

impl<D> RecvOp<D> {
    #[inline]
    pub fn new(pattern: Pattern, into: D) -> Self {
        Self { pattern, into, id: OpId::UNSET, received: None, has_polled_peer: false }
    }

    pub fn passive(self) -> RecvOp<D, true> {
        let Self { pattern, into, id, received, has_polled_peer } = self;
        RecvOp { pattern, into, id, received, has_polled_peer }
    }

    /// The same receive, with its memory in another form.
    #[inline]
    pub fn with<E>(&self, into: E) -> RecvOp<E> {
        let Self { pattern, id, received, has_polled_peer, .. } = *self;
        RecvOp { pattern, into, id, received, has_polled_peer }
    }
}

impl<D: Destination, const IS_PASSIVE: bool> Recipient for RecvOp<D, IS_PASSIVE> {
    #[inline(always)]
    fn unposted(&self) -> Option<Pattern> {
        (self.id == OpId::UNSET && self.received.is_none()).then(|| self.pattern.by_fields())
    }

    #[inline(always)]
    fn intercept(&mut self, status: Status, payload: &[u8]) -> bool {
        let is_taken = self.into.prepare(&status).is_ok();
        if is_taken {
            self.into.unpack(0, payload);
            self.received = Some(status);
        }
        is_taken
    }

    #[inline]
    fn destination(&mut self, _index: u32) -> Option<&mut dyn Destination> {
        Some(&mut self.into)
    }

    #[inline]
    fn received(&mut self, _index: u32, receipt: Receipt) -> ControlFlow<()> {
        self.received = Some(receipt.status);
        ControlFlow::Break(())
    }
}

impl<D: ReceiveBuffer, const IS_PASSIVE: bool> Operation for RecvOp<D, IS_PASSIVE> {
    type Output = Result<Status>;

    fn label(&self) -> Option<Label> {
        Some(label("recv", self.pattern))
    }

    const IS_PASSIVE: bool = IS_PASSIVE;

    #[inline(always)]
    fn fast_path(&mut self, endpoint: &Endpoint) -> Option<Result<Status>> {
        self.pattern.source.filter(|_| !IS_PASSIVE && try_charge(FAST_PATH_COST))?;
        self.has_polled_peer = endpoint.poll_peer(false, self, |_| true);
        // Copied field by field: one wide load of a value that has just been written stalls the processor.
        self.received.as_ref().map(|s| Ok(Status::new(s.source(), s.tag(), s.len(), s.signature())))
    }

    #[inline]
    fn has_waited(&self) -> bool {
        self.has_polled_peer
    }

    #[inline]
    fn intercepted(&mut self) -> Option<Result<Status>> {
        self.received.map(Ok)
    }

    #[inline]
    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let memory = ReceiveMemory::Borrowed(self.into.capacity());
        self.id = core.post_receive(self.pattern, ReceiveKind::Receive, memory, waiter.into());
    }

    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<Result<Status>> {
        match self.received {
            Some(status) => Some(Ok(status)),
            None => core.step_receive(self.id, &mut self.into),
        }
    }

    fn cancel(&mut self, core: &mut Core) {
        if self.received.is_none() {
            core.cancel_receive(self.id, self.into.contents().as_ref());
        }
    }
}

/// A receive whose buffer goes to the core.
pub(crate) struct RecvOwned {
    pattern: Pattern,
    buffer: Option<Owned>,
    id: OpId,
}

impl RecvOwned {
    pub fn new(pattern: Pattern, buffer: Owned) -> Self {
        Self { pattern, buffer: Some(buffer), id: OpId::UNSET }
    }
}

impl Recipient for RecvOwned {}

impl Operation for RecvOwned {
    type Output = (Result<Status>, Owned);

    fn label(&self) -> Option<Label> {
        Some(label("recv", self.pattern))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let buffer = self.buffer.take().expect("it is posted once");
        self.id = core.post_owned_receive(self.pattern, buffer, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        core.step_owned_receive(self.id)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_receive(self.id, None);
    }
}

/// A probe. A probe that `claims` is posted as a receive, and stops once it has matched a message.
pub(crate) struct ProbeOp {
    pub pattern: Pattern,
    pub claims: bool,
    holds_message: bool,
    pub id: OpId,
    /// Set if it has seen its message without being posted. The message may still be in the transport, from where the
    /// receive that follows can take it with one copy.
    seen: Option<Status>,
}

impl ProbeOp {
    #[inline]
    pub fn new(pattern: Pattern, claims: bool) -> Self {
        Self { pattern, claims, holds_message: false, id: OpId::UNSET, seen: None }
    }
}

impl Recipient for ProbeOp {
    #[inline]
    fn unposted(&self) -> Option<Pattern> {
        (self.id == OpId::UNSET && self.seen.is_none() && !self.claims).then_some(self.pattern)
    }

    #[inline]
    fn intercept(&mut self, status: Status, _payload: &[u8]) -> bool {
        self.seen = Some(status);
        false
    }
}

impl Operation for ProbeOp {
    type Output = Result<Status>;

    fn label(&self) -> Option<Label> {
        Some(label("probe", self.pattern))
    }

    #[inline(never)]
    fn fast_path(&mut self, endpoint: &Endpoint) -> Option<Result<Status>> {
        self.unposted()?.source.filter(|_| try_charge(FAST_PATH_COST))?;
        endpoint.poll_peer(false, self, |_| true);
        self.intercepted()
    }

    fn intercepted(&mut self) -> Option<Result<Status>> {
        self.seen.map(Ok)
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let kind = if self.claims { ReceiveKind::Receive } else { ReceiveKind::Probe };
        self.id = core.post_receive(self.pattern, kind, ReceiveMemory::Unknown, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<Status>> {
        let result = if self.claims { core.step_claim(self.id) } else { core.step_probe(self.id) };
        self.holds_message = self.claims && matches!(result, Some(Ok(_)));
        result
    }

    fn stays_posted(&self) -> bool {
        self.holds_message
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_receive(self.id, None);
    }
}
