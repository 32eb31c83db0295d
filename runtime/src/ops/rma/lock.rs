//! Advisory locks on a part.

use super::PartView;
use crate::Result;
use crate::driver::{Endpoint, OpFuture, Operation, outline_operations};
use crate::peer::PeerId;
use crate::protocol::{Core, OpId, Recipient, WaiterId, WindowId};

/// A lock that has been granted. Dropping it unlocks.
pub(crate) struct HeldLock<'a> {
    endpoint: &'a Endpoint,
    pub request: LockOp,
}

impl<'a> PartView<'a, u8> {
    pub async fn lock(self, is_exclusive: bool) -> Result<HeldLock<'a>> {
        let (endpoint, peer, window) = (&*self.shared.endpoint, self.part.peer, self.part.id);
        let request = LockOp { peer, window, is_exclusive, id: OpId::UNSET };
        let mut waiting = OpFuture::new(endpoint, request);
        (&mut waiting).await?;
        Ok(HeldLock { endpoint, request: waiting.operation })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LockOp {
    pub peer: PeerId,
    window: WindowId,
    pub is_exclusive: bool,
    id: OpId,
}

impl Recipient for LockOp {}

outline_operations!(LockOp);

impl Operation for LockOp {
    type Output = Result<()>;

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.id = core.post_lock(self.peer, self.window, self.is_exclusive, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.step_wait(self.id)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_lock(self.peer, self.window, self.id);
    }
}

impl Drop for HeldLock<'_> {
    fn drop(&mut self) {
        let LockOp { peer, window, id, .. } = self.request;
        self.endpoint.with_unless_forked(|core| core.unlock(peer, window, id));
    }
}
