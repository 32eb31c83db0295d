//! A matched probe: a receive that stops once it has a message, and is resumed later with a buffer.

use std::sync::Arc;

use super::{FittedVec, Mailbox, RecvOp, Shared};
use crate::driver::OpFuture;
use crate::protocol::{OpId, Pattern, ReceiveBuffer, WaiterId};
use crate::{Result, Status};

/// Dropping it returns the message to the queue, unless the receive has been resumed.
pub(crate) struct ClaimedMessage {
    pub shared: Arc<Shared>,
    pub status: Status,
    pattern: Pattern,
    id: OpId,
    /// Taken by the future that receives the message.
    waiter: Option<WaiterId>,
}

impl ClaimedMessage {
    pub async fn claim(mailbox @ Mailbox { shared, pattern }: Mailbox<'_>) -> Result<Self> {
        let mut probe = mailbox.probe(true);
        let status = (&mut probe).await?;
        let id = probe.operation.id;
        Ok(Self { shared: shared.clone(), status, pattern, id, waiter: probe.suspend() })
    }

    pub fn resume<D: ReceiveBuffer>(&mut self, into: D) -> OpFuture<'_, RecvOp<D>> {
        let receive = RecvOp { id: self.id, ..RecvOp::new(self.pattern, into) };
        let waiter = self.waiter.take().expect("a claim is received once");
        OpFuture::resume(&self.shared.endpoint, receive, waiter)
    }
}

impl Drop for ClaimedMessage {
    fn drop(&mut self) {
        if self.waiter.is_some() {
            self.resume(FittedVec::<u8>::new(0)).cancel();
        }
    }
}
