//! Accesses that go through the core: by the RDMA device, or as RMA requests that the target applies.

use super::PartView;
use crate::Result;
use crate::driver::{OpFuture, Operation, outline_operations};
use crate::memory::Opcode;
use crate::protocol::{
    AccessDescriptor, AccessPath, AccessProgress, AnyDestination, AnySource, Core, Destination,
    OpId, Recipient, WaiterId,
};
use crate::trace::Label;

impl<'a> PartView<'a, u8> {
    /// The future of an access, which is posted by its first poll. The first `done` bytes have been done already.
    pub(super) fn start<'s>(
        self,
        access: &'s AccessDescriptor<'s>,
        path: AccessPath,
        done: usize,
        from: AnySource<'s>,
        into: AnyDestination<'s>,
    ) -> OpFuture<'a, AccessOp<'s>> {
        let (id, pauses, has_ended) = (OpId::UNSET, false, false);
        let operation = AccessOp { access, path, done, from, into, id, pauses, has_ended };
        OpFuture::new(&self.shared.endpoint, operation)
    }
}

impl OpFuture<'_, AccessOp<'_>> {
    /// Waits until the whole access has been sent, which fixes its order at the target.
    pub(super) async fn issue(&mut self) -> Result<()> {
        self.operation.pauses = true;
        self.await
    }

    pub(super) async fn finish(mut self) -> Result<()> {
        self.operation.pauses = false;
        if self.operation.has_ended { Ok(()) } else { (&mut self).await }
    }
}

pub(super) struct AccessOp<'s> {
    access: &'s AccessDescriptor<'s>,
    path: AccessPath,
    done: usize,
    from: AnySource<'s>,
    into: AnyDestination<'s>,
    id: OpId,
    /// The operation gives an output once the access has been issued, and stays posted.
    pauses: bool,
    has_ended: bool,
}

outline_operations!(AccessOp<'_>);

impl Recipient for AccessOp<'_> {
    fn destination(&mut self, _index: u32) -> Option<&mut dyn Destination> {
        Some(self.into)
    }
}

impl Operation for AccessOp<'_> {
    type Output = Result<()>;

    fn label(&self) -> Option<Label> {
        let name = match self.access.opcode {
            Opcode::Put => "put",
            Opcode::Get => "get",
            _ => "atomic",
        };
        Some(Label::one_sided(name, self.access.peer).with_bytes(self.access.len))
    }

    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        self.has_ended = self.access.len == 0;
        self.has_ended.then(|| core.check_open(self.access.peer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.id = core.post_access(self.access, self.path, self.done, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        match core.step_access(self.id, self.access, &self.from, self.into) {
            AccessProgress::Issuing => None,
            AccessProgress::Issued => self.pauses.then_some(Ok(())),
            AccessProgress::Done(result) => {
                self.has_ended = true;
                Some(result)
            }
        }
    }

    fn stays_posted(&self) -> bool {
        !self.has_ended
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_access(self.id);
    }
}
