//! A send and a receive under one future, so that the message is unpacked straight into the receive's buffer.

use std::ops::ControlFlow;

use delegate::delegate;
use telpher_datatype::{View, ViewMut};

use super::{Channel, ChannelFuture, RecvOp, SendOp};
use crate::driver::{Endpoint, Operation, outline_operations};
use crate::protocol::{Core, Destination, Pattern, Receipt, Recipient, Source, WaiterId};
use crate::trace::Label;
use crate::{Result, Status, TagMask};

pub(crate) struct SendRecv<'a> {
    send: SendOp<View<'a>>,
    receive: RecvOp<ViewMut<'a>>,
    sent: Option<Result<()>>,
    received: Option<Result<Status>>,
    /// Lets the received message be put back, if the future is dropped before the send completes.
    receipt: Option<Receipt>,
}

impl Channel {
    #[inline]
    pub fn sendrecv<'a>(
        &self,
        (send_tag, data): (u64, View<'a>),
        (recv_tag, into): (TagMask, ViewMut<'a>),
    ) -> ChannelFuture<SendRecv<'a>> {
        let send = self.send_op(send_tag, data);
        let receive = RecvOp::new(self.mailbox(recv_tag).pattern, into);
        self.future(SendRecv { send, receive, sent: None, received: None, receipt: None })
    }
}

outline_operations!(SendRecv<'_>);

impl Recipient for SendRecv<'_> {
    #[inline]
    fn unposted(&self) -> Option<Pattern> {
        self.receive.unposted().filter(|_| self.sent.is_some())
    }

    delegate! {
        to self.receive {
            fn intercept(&mut self, status: Status, payload: &[u8]) -> bool;
            fn destination(&mut self, index: u32) -> Option<&mut dyn Destination>;
        }
    }

    #[inline]
    fn received(&mut self, index: u32, receipt: Receipt) -> ControlFlow<()> {
        (self.received, self.receipt) = (Some(Ok(receipt.status)), Some(receipt));
        self.receive.received(index, receipt)
    }
}

impl Operation for SendRecv<'_> {
    type Output = Result<Status>;

    fn label(&self) -> Option<Label> {
        Some(self.send.desc.label("sendrecv"))
    }

    #[inline(always)]
    fn fast_path(&mut self, endpoint: &Endpoint) -> Option<Result<Status>> {
        self.sent = Some(self.send.fast_path(endpoint)?);
        self.receive.fast_path(endpoint)
    }

    #[inline]
    fn attempt(&mut self, core: &mut Core) -> Option<Result<Status>> {
        if self.sent.is_none() {
            self.sent = self.send.attempt(core);
        }
        None
    }

    #[inline]
    fn has_waited(&self) -> bool {
        self.receive.has_waited()
    }

    #[inline]
    fn intercepted(&mut self) -> Option<Result<Status>> {
        self.receive.intercepted()
    }

    #[inline]
    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        if self.sent.is_none() {
            self.send.post(core, waiter);
        }
        self.receive.post(core, waiter);
    }

    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<Result<Status>> {
        if self.sent.is_none() {
            self.sent = self.send.step(core);
        }
        if let Some(Err(error)) = &self.sent {
            let error = error.clone();
            self.cancel(core);
            return Some(Err(error));
        }
        // A failed receive lets the send finish, since the peer is waiting for that message.
        if self.received.is_none() {
            self.receipt = core.receipt(self.receive.id);
            self.received = self.receive.step(core);
        }
        self.received.take_if(|_| self.sent.is_some())
    }

    fn cancel(&mut self, core: &mut Core) {
        if self.sent.is_none() {
            self.send.cancel(core);
        }
        match (self.received.take(), self.receipt) {
            (None, _) => self.receive.cancel(core),
            (Some(result), Some(receipt)) => {
                let (context, into) = (self.receive.pattern.context, self.receive.into.as_view());
                core.put_back(context, receipt, result.map(|_| &into as &dyn Source));
            }
            (Some(_), None) => {}
        }
    }
}
