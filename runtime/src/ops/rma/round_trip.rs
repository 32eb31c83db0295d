//! Flushes and advisory locks. Each sends one request to the target, and waits for the answer.

use super::WindowPart;
use crate::Result;
use crate::driver::{Endpoint, OpFuture, Operation, outline_operations};
use crate::ops::Shared;
use crate::peer::PeerId;
use crate::protocol::{Core, OpId, Recipient, WaiterId, WindowId};
use crate::trace::Label;

pub(crate) struct RoundTrip {
    peer: PeerId,
    kind: TripKind,
    id: OpId,
}

#[derive(Clone, Copy)]
enum TripKind {
    Flush,
    Lock { window: WindowId, is_exclusive: bool },
}

/// A lock that has been granted. Dropping it unlocks.
pub(crate) struct HeldLock<'a> {
    endpoint: &'a Endpoint,
    pub peer: PeerId,
    window: WindowId,
    pub is_exclusive: bool,
    id: OpId,
}

impl Shared {
    /// A round trip to `peer`, which is ordered behind every access that this rank has started there.
    pub fn flush(&self, peer: PeerId) -> OpFuture<'_, RoundTrip> {
        self.round_trip(peer, TripKind::Flush)
    }

    /// Waits until the owner of `part` grants a lock on it.
    pub async fn lock(&self, part: &WindowPart, is_exclusive: bool) -> Result<HeldLock<'_>> {
        let WindowPart { peer, id: window, .. } = *part;
        let mut request = self.round_trip(peer, TripKind::Lock { window, is_exclusive });
        (&mut request).await?;
        let id = request.operation.id;
        Ok(HeldLock { endpoint: &self.endpoint, peer, window, is_exclusive, id })
    }

    fn round_trip(&self, peer: PeerId, kind: TripKind) -> OpFuture<'_, RoundTrip> {
        OpFuture::new(&self.endpoint, RoundTrip { peer, kind, id: OpId::UNSET })
    }
}

impl Recipient for RoundTrip {}

outline_operations!(RoundTrip);

impl Operation for RoundTrip {
    type Output = Result<()>;

    fn label(&self) -> Option<Label> {
        let name = if let TripKind::Flush = self.kind { "flush" } else { "lock" };
        Some(Label::one_sided(name, self.peer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.id = match self.kind {
            TripKind::Flush => core.post_flush(self.peer, waiter.into()),
            TripKind::Lock { window, is_exclusive } => {
                core.post_lock(self.peer, window, is_exclusive, waiter.into())
            }
        };
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.step_wait(self.id)
    }

    fn cancel(&mut self, core: &mut Core) {
        match self.kind {
            TripKind::Flush => core.cancel_access(self.id),
            TripKind::Lock { window, .. } => core.cancel_lock(self.peer, window, self.id),
        }
    }
}

impl Drop for HeldLock<'_> {
    fn drop(&mut self) {
        self.endpoint.with_unless_forked(|core| core.unlock(self.peer, self.window, self.id));
    }
}
