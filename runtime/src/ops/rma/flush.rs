//! Waiting until earlier RMA requests have been applied at their target.

use crate::Result;
use crate::driver::{Operation, outline_operations};
use crate::peer::PeerId;
use crate::protocol::{Core, OpId, Recipient, WaiterId};

/// A round trip to `peer`, which is ordered behind every access that this rank has started there.
pub(crate) struct Flush {
    pub peer: PeerId,
    pub id: OpId,
}

impl Recipient for Flush {}

outline_operations!(Flush);

impl Operation for Flush {
    type Output = Result<()>;

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.id = core.post_flush(self.peer, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.step_wait(self.id)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_flush(self.id);
    }
}
