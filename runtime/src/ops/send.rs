//! Sends of borrowed, owned and buffered data.
//!
//! A send first tries `Core::try_send`, which writes a short message straight into a frame and keeps no record. Failing
//! that, the send is posted to the core and stepped until it completes.

use std::future::poll_fn;
use std::hint::black_box;

use telpher_datatype::{Signature, View, zeroed_vec};

use super::{Channel, ChannelFuture, ChannelHold};
use crate::driver::{
    Endpoint, OpFuture, Operation, Outline, outline_operations, pause_after_copying, try_charge,
};
use crate::memory::Owned;
use crate::peer::PeerId;
use crate::protocol::{Core, MatchHeader, OpId, Recipient, SendDescriptor, Source, WaiterId};
use crate::trace::Label;
use crate::{Error, Result};

/// How many bytes a buffered send copies between checks of the task's budget.
const COPY_PIECE: usize = 512 << 10;

const LONGEST_FRAME: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4 << 10;

/// Describes an ordinary send: not synchronous, and from data that can be read again.
#[inline]
pub(crate) fn descriptor(peer: PeerId, header: MatchHeader, len: usize) -> SendDescriptor {
    SendDescriptor { peer, header, len, synchronous: false, replayable: true }
}

impl Channel {
    #[inline]
    pub fn descriptor(&self, tag: u64, signature: Signature, len: usize) -> SendDescriptor {
        let header = MatchHeader { context: self.peer_context, tag, signature, total: 0 };
        descriptor(self.peer, header, len)
    }

    #[inline]
    pub fn send<'a>(&self, tag: u64, data: View<'a>) -> ChannelFuture<SendOp<View<'a>>> {
        self.future(self.send_op(tag, data))
    }

    pub fn try_send(&self, tag: u64, data: &View<'_>) -> Result<()> {
        let desc = self.descriptor(tag, data.signature(), data.len());
        let endpoint = &self.shared.endpoint;
        let is_sent = data
            .as_bytes()
            .is_some_and(|bytes| endpoint.with_quiet(|core| core.try_send_now(&desc, bytes)));
        if is_sent || endpoint.with(|core| core.try_send(&desc, data)) {
            return Ok(());
        }
        // A program that only sends has had no reason to poll for the credit and room that came back.
        let retry = |core: &mut Core| {
            core.connect(self.peer);
            core.work();
            core.check_send(self.peer, self.peer_context)
                .map(|()| core.try_send(&desc, data).then_some(()))
                .transpose()
        };
        endpoint.poll_for(retry).unwrap_or(Err(Error::WouldBlock))
    }

    #[inline]
    pub fn send_owned(&self, tag: u64, buffer: Owned) -> ChannelFuture<SendOwned> {
        let desc = self.descriptor(tag, buffer.shape().signature, buffer.bytes().len());
        self.future(SendOwned { desc, buffer: Some(buffer), id: OpId::UNSET })
    }

    #[inline(never)]
    pub fn send_buffered<'a>(
        &self,
        tag: u64,
        data: View<'a>,
    ) -> Outline<impl Sized + use<'a>, impl Future<Output = Result<()>> + use<'a>> {
        let (endpoint, send) = (self.hold(), self.send_op(tag, data));
        Outline::new(move || send_buffered(endpoint, send))
    }

    #[inline]
    pub(super) fn send_op<'a>(&self, tag: u64, data: View<'a>) -> SendOp<View<'a>> {
        SendOp::new(self.descriptor(tag, data.signature(), data.len()), data)
    }
}

outline_operations!(SendOp<View<'_>>, SendOwned, SendBuffered<'_>);

/// A send of borrowed bytes.
pub(crate) struct SendOp<S> {
    pub desc: SendDescriptor,
    pub source: S,
    pub id: OpId,
}

impl<S> SendOp<S> {
    #[inline]
    pub fn new(desc: SendDescriptor, source: S) -> Self {
        Self { desc, source, id: OpId::UNSET }
    }
}

impl<S> Recipient for SendOp<S> {}

impl<S: Source> Operation for SendOp<S> {
    type Output = Result<()>;

    fn label(&self) -> Option<Label> {
        Some(self.desc.label("send"))
    }

    #[inline(always)]
    fn fast_path(&mut self, endpoint: &Endpoint) -> Option<Result<()>> {
        let bytes = self.source.as_bytes().filter(|bytes| try_charge(bytes.len()))?;
        let desc = &self.desc;
        endpoint
            .with_quiet(
                #[inline(always)]
                move |core| core.try_send_now(desc, bytes),
            )
            .then_some(Ok(()))
    }

    #[inline]
    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.try_send(&self.desc, &self.source).then_some(Ok(()))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.id = core.post_send(self.desc, &self.source, waiter.into());
        self.source.as_view().inspect(|view| core.give_address(self.id, view));
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.step_send(self.id, &self.source)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_send(self.id);
    }
}

/// A send whose buffer goes to the core, unless the message is short enough to be copied at once.
pub(crate) struct SendOwned {
    desc: SendDescriptor,
    buffer: Option<Owned>,
    id: OpId,
}

impl Recipient for SendOwned {}

/// A short message is copied under the lock. If it is in a mapped file, this takes its page faults beforehand.
pub(crate) fn fault_in(message: &[u8]) {
    if message.len() <= LONGEST_FRAME {
        let firsts = message.iter().step_by(SMALLEST_PAGE);
        black_box(firsts.chain(message.last()).fold(0, |all, byte| all | byte));
    }
}

impl Operation for SendOwned {
    type Output = (Result<()>, Owned);

    fn label(&self) -> Option<Label> {
        Some(self.desc.label("send"))
    }

    fn fast_path(&mut self, _endpoint: &Endpoint) -> Option<Self::Output> {
        fault_in(self.buffer.as_ref().filter(|it| it.may_be_file())?.bytes());
        None
    }

    fn attempt(&mut self, core: &mut Core) -> Option<Self::Output> {
        let buffer = self.buffer.take_if(|buffer| core.try_send(&self.desc, buffer))?;
        Some((Ok(()), buffer))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        let buffer = self.buffer.take().expect("a send is posted once");
        self.id = core.post_send(self.desc, &buffer, waiter.into());
        core.give_buffer(self.id, buffer);
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        let (result, buffer) = core.step_owned_send(self.id)?;
        Some((result, buffer.expect("the core has the buffer")))
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_send(self.id);
    }
}

/// A buffered send. It is posted first, which fixes its order, and its data is copied afterwards without the lock.
struct SendBuffered<'a> {
    send: SendOp<View<'a>>,
    state: BufferingState,
}

enum BufferingState {
    Uncharged,
    /// The budget for buffered bytes is used up, so the send waits as an ordinary send does.
    Ordinary,
    Copying,
    Copied(Vec<u8>),
}

impl Recipient for SendBuffered<'_> {}

impl Operation for SendBuffered<'_> {
    /// `None` asks the caller to copy the data.
    type Output = Option<Result<()>>;

    fn label(&self) -> Option<Label> {
        self.send.label()
    }

    fn attempt(&mut self, core: &mut Core) -> Option<Self::Output> {
        self.send.attempt(core).map(Some)
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        // It has no address unless it turns out to be an ordinary send, so that no peer reads what is being copied.
        self.send.id = core.post_send(self.send.desc, &self.send.source, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Self::Output> {
        let id = self.send.id;
        match std::mem::replace(&mut self.state, BufferingState::Ordinary) {
            BufferingState::Uncharged if core.charge_buffered(id) => {
                if core.needs_source(id) {
                    self.state = BufferingState::Copying;
                    return Some(None);
                }
            }
            BufferingState::Copied(copy) => core.give_buffer(id, Owned::new(copy)),
            BufferingState::Uncharged => {
                core.give_address(id, &self.send.source);
                return self.send.step(core).map(Some);
            }
            _ => return self.send.step(core).map(Some),
        }
        Some(Some(core.detach(id)))
    }

    fn stays_posted(&self) -> bool {
        matches!(self.state, BufferingState::Copying)
    }

    fn cancel(&mut self, core: &mut Core) {
        self.send.cancel(core);
    }
}

async fn send_buffered(endpoint: ChannelHold, send: SendOp<View<'_>>) -> Result<()> {
    let mut future =
        OpFuture::new(&endpoint, SendBuffered { send, state: BufferingState::Uncharged });
    loop {
        if let Some(result) = poll_fn(|cx| future.poll_output(cx)).await {
            return result;
        }
        let view = future.operation.send.source.clone();
        let no_memory = || Error::out_of_memory(format!("copy {} bytes", view.len()));
        let mut copy = zeroed_vec::<u8>(view.len()).ok_or_else(no_memory)?;
        for offset in (0..copy.len()).step_by(COPY_PIECE) {
            let piece = &mut copy[offset..view.len().min(offset + COPY_PIECE)];
            view.pack(offset, piece);
            pause_after_copying(piece.len()).await;
        }
        future.operation.state = BufferingState::Copied(copy);
    }
}
