//! The operations behind sends.

use std::future::poll_fn;
use std::io;

use telpher_datatype::{View, ViewMut};

use super::receiving::Receive;
use crate::driver::{
    Driven, Endpoint, Operation, Outline, may_go_on, outline_operations, pause_after_copying,
};
use crate::memory::Owned;
use crate::protocol::{
    Appetite, Core, Destination, Envelope, OpId, Receipt, Recipient, SendDescriptor, Source,
    WaiterId,
};
use crate::{Error, Result, Status};

/// How much of a buffered send is copied between looks at the task's budget.
const COPY_PIECE: usize = 512 << 10;

outline_operations!(Send<View<'_>>, SendOwned, SendBuffered<'_>, SendReceive<'_>,);

/// A send of borrowed bytes.
pub(super) struct Send<S> {
    pub parcel: SendDescriptor,
    pub source: S,
    pub key: OpId,
}

impl<S> Send<S> {
    #[inline]
    pub fn new(parcel: SendDescriptor, source: S) -> Self {
        Self { parcel, source, key: OpId::UNSET }
    }
}

impl<S> Recipient for Send<S> {}

impl<S: Source> Operation for Send<S> {
    type Output = Result<()>;

    #[inline(always)]
    fn fast_path(&mut self, endpoint: &Endpoint) -> Option<Result<()>> {
        let bytes = self.source.as_bytes().filter(|bytes| may_go_on(bytes.len()))?;
        let parcel = &self.parcel;
        endpoint
            .with(
                #[inline(always)]
                move |core| core.is_near(parcel.peer) && core.try_send(parcel, &bytes),
            )
            .then_some(Ok(()))
    }

    #[inline]
    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.try_send(&self.parcel, &self.source).then_some(Ok(()))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.key = core.post_send(self.parcel, &self.source, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.step_send(self.key, &self.source)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_send(self.key);
    }
}

/// A send whose buffer goes to the core, unless the message is short enough to be copied at once.
pub(super) struct SendOwned {
    pub parcel: SendDescriptor,
    pub buffer: Option<Owned>,
    pub key: OpId,
}

impl Recipient for SendOwned {}

impl Operation for SendOwned {
    type Output = (Result<()>, Owned);

    fn attempt(&mut self, core: &mut Core) -> Option<Self::Output> {
        let buffer = self.buffer.take_if(|buffer| core.try_send(&self.parcel, buffer))?;
        Some((Ok(()), buffer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let buffer = self.buffer.take().expect("a send is posted once");
        self.key = core.post_send(self.parcel, &buffer, waiter.into());
        core.adopt(self.key, buffer);
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        let (result, buffer) = core.step_owned_send(self.key)?;
        Some((result, buffer.expect("the core has the buffer")))
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_send(self.key);
    }
}

/// A buffered send. It is posted first, which fixes its order, and copied afterwards without the lock.
struct SendBuffered<'a> {
    send: Send<View<'a>>,
    stage: Buffering,
}

enum Buffering {
    Unpaid,
    /// The budget is used up, so it waits as an ordinary send.
    Ordinary,
    Copying,
    Copied(Vec<u8>),
}

impl Recipient for SendBuffered<'_> {}

impl Operation for SendBuffered<'_> {
    /// `None` asks for the copy.
    type Output = Option<Result<()>>;

    fn attempt(&mut self, core: &mut Core) -> Option<Self::Output> {
        self.send.attempt(core).map(Some)
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.send.post(core, waiter);
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        let key = self.send.key;
        match std::mem::replace(&mut self.stage, Buffering::Ordinary) {
            Buffering::Unpaid if core.charge(key) => {
                if core.needs_source(key) {
                    self.stage = Buffering::Copying;
                    return Some(None);
                }
            }
            Buffering::Copied(copy) => core.adopt(key, Owned::new(copy)),
            _ => return self.send.step(core).map(Some),
        }
        Some(Some(core.detach(key)))
    }

    fn goes_on(&self) -> bool {
        matches!(self.stage, Buffering::Copying)
    }

    fn cancel(&mut self, core: &mut Core) {
        self.send.cancel(core);
    }
}

#[inline(never)]
pub(super) fn send_buffered(
    endpoint: &Endpoint,
    send: Send<View<'_>>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || send_or_copy(endpoint, send))
}

async fn send_or_copy(endpoint: &Endpoint, send: Send<View<'_>>) -> Result<()> {
    let mut driven = Driven::new(endpoint, SendBuffered { send, stage: Buffering::Unpaid });
    loop {
        if let Some(result) = poll_fn(|cx| driven.poll_output(cx)).await {
            return result;
        }
        let view = driven.operation.send.source.clone();
        let mut copy = telpher_datatype::zeroed_vec::<u8>(view.len()).ok_or_else(|| {
            Error::system(format!("copy {} bytes", view.len()), io::ErrorKind::OutOfMemory)
        })?;
        for offset in (0..copy.len()).step_by(COPY_PIECE) {
            let piece = &mut copy[offset..view.len().min(offset + COPY_PIECE)];
            view.pack(offset, piece);
            pause_after_copying(piece.len()).await;
        }
        driven.operation.stage = Buffering::Copied(copy);
    }
}

/// A send and a receive under one future, so that the receive takes its data without a stop-over.
pub(super) struct SendReceive<'a> {
    send: Send<View<'a>>,
    receive: Receive<ViewMut<'a>>,
    sent: Option<Result<()>>,
    received: Option<Result<Status>>,
    /// Of the message that has been received, while the send goes on.
    receipt: Option<Receipt>,
}

impl<'a> SendReceive<'a> {
    #[inline]
    pub fn new(send: Send<View<'a>>, receive: Receive<ViewMut<'a>>) -> Self {
        Self { send, receive, sent: None, received: None, receipt: None }
    }
}

impl Recipient for SendReceive<'_> {
    #[inline]
    fn intercept(&mut self, envelope: Envelope, status: Status, payload: &[u8]) -> bool {
        self.receive.intercept(envelope, status, payload)
    }

    #[inline]
    fn destination(&mut self, member: u32) -> Option<&mut dyn Destination> {
        self.receive.destination(member)
    }

    #[inline]
    fn received(&mut self, member: u32, receipt: Receipt) -> Appetite {
        (self.received, self.receipt) = (Some(Ok(receipt.status)), Some(receipt));
        self.receive.received(member, receipt)
    }
}

impl Operation for SendReceive<'_> {
    type Output = Result<Status>;

    #[inline]
    fn attempt(&mut self, core: &mut Core) -> Option<Result<Status>> {
        self.sent = self.send.attempt(core);
        None
    }

    #[inline]
    fn listens(&self) -> bool {
        self.sent.is_some()
    }

    #[inline]
    fn heard(&mut self) -> Option<Result<Status>> {
        self.receive.heard()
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
        // A receive that fails lets the send finish, since the peer is waiting for it.
        if self.received.is_none() {
            self.receipt = core.receipt(self.receive.key);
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
