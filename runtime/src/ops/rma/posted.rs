//! Accesses that go through the core: by the RDMA device, or as RMA requests that the target applies.

use super::PartView;
use crate::Result;
use crate::driver::{OpFuture, Operation, outline_operations};
use crate::protocol::{
    AccessDescriptor, AccessPath, AccessProgress, AnyDestination, AnySource, Core, Destination,
    OpId, Recipient, WaiterId,
};

impl<'a> PartView<'a, u8> {
    /// Prepares to post an access, of which the first `done` bytes have been done already.
    pub(super) fn start<'s>(
        self,
        access: &'s AccessDescriptor<'s>,
        path: AccessPath,
        done: usize,
        from: AnySource<'s>,
        into: AnyDestination<'s>,
    ) -> PostedAccess<'a, 's> {
        let (id, pauses, has_ended) = (OpId::UNSET, false, false);
        let operation = AccessOp { access, path, done, from, into, id, pauses, has_ended };
        PostedAccess(OpFuture::new(&self.shared.endpoint, operation))
    }
}

/// An access that is posted to the core by its first poll.
pub(super) struct PostedAccess<'a, 's>(OpFuture<'a, AccessOp<'s>>);

impl PostedAccess<'_, '_> {
    /// Waits until the whole access has been sent, which fixes its order at the target.
    pub async fn issue(&mut self) -> Result<()> {
        self.0.operation.pauses = true;
        (&mut self.0).await
    }

    pub async fn finish(mut self) -> Result<()> {
        self.0.operation.pauses = false;
        if self.0.operation.has_ended { Ok(()) } else { (&mut self.0).await }
    }
}

struct AccessOp<'s> {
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

    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        self.has_ended = self.access.len == 0;
        self.has_ended.then(|| core.check_open(self.access.peer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.id = core.post_access(self.access, self.done, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        match core.step_access(self.id, self.access, self.path, &self.from, self.into) {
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
        core.cancel_access(self.id, self.access, self.path);
    }
}
