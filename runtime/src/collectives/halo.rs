//! Halo plans: the same sends and receives on one array, step after step.
//!
//! A plan has a communicator of its own, and each exchange is a collective of that communicator, though only neighbours
//! exchange messages. So the messages need no user tags, and a rank that gives up fails the ranks that wait for it.

use std::ops::ControlFlow;

use telpher_datatype::{Datatype, Element, Reduction, View, zeroed_vec};

use super::{Collective, Comm, PIECE, copy};
use crate::driver::{Boxed, OpFuture, Operation, outline_operations, pause_after_copying};
use crate::memory::Owned;
use crate::protocol::{
    CollectiveArgs, CollectiveKind, CollectiveTag, Core, Destination, OpId, Receipt, ReceiveKind,
    ReceiveMemory, Recipient, Waiter, WaiterId,
};
use crate::trace::Label;
use crate::{Error, Result};

/// A longer message has a pool buffer, which its receiver reads without waiting for the sender's help. A shorter one is
/// as a rule eager: it is packed straight into its frame, and its receive keeps its buffer.
const SHORT: usize = 8 << 10;

/// The state behind a [`HaloPlan`](crate::HaloPlan).
pub(crate) struct HaloState {
    comm: Comm,
    /// Receives first, so that they are posted first.
    pub messages: Vec<HaloMessage>,
    /// Its sends and receives have changed places.
    is_reversed: bool,
}

/// One message of a plan. A message from this rank to itself only waits in the buffer.
pub(crate) struct HaloMessage {
    /// Its place in the plan as that was made.
    position: usize,
    rank: usize,
    sent: Option<Datatype>,
    received: Option<Datatype>,
    /// `None` while the core has it.
    buffer: Option<Owned>,
    id: Option<OpId>,
}

impl HaloMessage {
    /// Whether it is a send to another rank that is worth trying straight from the array.
    fn is_short_send(&self) -> bool {
        self.received.is_none() && self.sent.as_ref().is_some_and(|layout| layout.size() <= SHORT)
    }

    /// Returns its id, unless it is a send that has completed.
    fn post(
        &mut self,
        core: &mut Core,
        collective: &Collective<'_>,
        waiter: Waiter,
        view: ViewOf<'_, '_>,
    ) -> Option<OpId> {
        let len = self.buffer.as_ref()?.bytes().len();
        if self.received.is_some() {
            let pattern = collective.pattern(self.rank);
            return Some(match self.buffer.take_if(|_| len > SHORT) {
                Some(buffer) => core.post_owned_receive(pattern, buffer, waiter),
                None => core.post_receive(
                    pattern,
                    ReceiveKind::Receive,
                    ReceiveMemory::Borrowed(len),
                    waiter,
                ),
            });
        }
        let desc = collective.descriptor(self.rank, len);
        if self.is_short_send() {
            let view = view(self.sent.as_ref()?);
            if core.try_send(&desc, &view) {
                return None;
            }
            view.pack(0, self.buffer.as_mut()?.bytes_mut());
        }
        let buffer = self.buffer.take_if(|buffer| !core.try_send(&desc, buffer))?;
        let id = core.post_send(desc, &buffer, waiter);
        core.give_buffer(id, buffer);
        Some(id)
    }

    /// Lets it go on. Returns its result once it has one.
    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        let id = self.id?;
        let result;
        (result, self.buffer) = match (&self.received, &mut self.buffer) {
            (Some(_), Some(buffer)) => {
                (core.step_receive(id, buffer)?.map(drop), self.buffer.take())
            }
            (Some(_), None) => {
                core.step_owned_receive(id).map(|(it, buffer)| (it.map(drop), Some(buffer)))?
            }
            (None, _) => core.step_owned_send(id)?,
        };
        self.id = None;
        Some(result)
    }
}

impl Collective<'_> {
    /// The inner error is one that all ranks agree on, so it leaves later collectives working.
    pub(super) fn plan_halo(
        &self,
        sends: Vec<(usize, Datatype)>,
        receives: Vec<(usize, Datatype)>,
    ) -> Boxed<'_, Result<Result<HaloState>>> {
        Box::pin(async move {
            let describe = |messages: &[(usize, Datatype)]| {
                Vec::from_iter(messages.iter().map(|(rank, it)| (*rank, it.size(), it.signature())))
            };
            if let Some(error) = self.find_mismatch(describe(&sends), describe(&receives)).await? {
                return Ok(Err(error));
            }
            let me = self.comm.rank();
            let (own, sends): (Vec<_>, Vec<_>) =
                sends.into_iter().partition(|(rank, _)| *rank == me);
            let mut own = own.into_iter().map(|(_, layout)| layout);
            let receives = receives.into_iter().map(|(rank, layout)| {
                let sent = if rank == me { own.next() } else { None };
                (rank, layout.size(), sent, Some(layout))
            });
            let sends =
                sends.into_iter().map(|(rank, layout)| (rank, layout.size(), Some(layout), None));
            let mut messages = Vec::new();
            for (position, (rank, len, sent, received)) in receives.chain(sends).enumerate() {
                let buffer = Some(self.buffer(rank, len)?);
                messages.push(HaloMessage { position, rank, sent, received, buffer, id: None });
            }
            Ok(Ok(HaloState { comm: self.dup().await?, messages, is_reversed: false }))
        })
    }

    fn buffer(&self, rank: usize, len: usize) -> Result<Owned> {
        // The pool can fail where the heap does not, if locked memory is short.
        let is_pooled = len > SHORT && rank != self.comm.rank();
        if let Some(Ok(buffer)) = is_pooled.then(|| self.comm.shared.buffer::<u8>(len)) {
            return Ok(Owned::new(buffer));
        }
        let buffer = zeroed_vec::<u8>(len).map(Owned::new);
        buffer.ok_or_else(|| Error::out_of_memory(format!("allocate {len} bytes for a halo")))
    }
}

impl HaloState {
    pub async fn plan(
        comm: &Comm,
        sends: Vec<(usize, Datatype)>,
        receives: Vec<(usize, Datatype)>,
    ) -> Result<Self> {
        let collective = Collective::start(comm, CollectiveKind::HaloPlan)?;
        let result = collective.plan_halo(sends, receives).await;
        collective.finish(result)?
    }

    /// With a `reduction`, the messages go the other way, and are combined with what is at their destinations.
    pub fn start<T: Element>(
        &mut self,
        array: &[T],
        reduction: Option<Reduction>,
    ) -> Result<OpFuture<'_, HaloExchange<'_>>> {
        if self.is_reversed != reduction.is_some() {
            self.reverse();
        }
        for message in &mut self.messages {
            let is_short = message.is_short_send();
            let HaloMessage { sent, received, buffer, .. } = message;
            received.as_ref().map(|layout| layout.view(array)).transpose()?;
            let view = sent.as_ref().map(|layout| layout.view(array)).transpose()?;
            if let (Some(view), Some(buffer), false) = (view, buffer, is_short) {
                view.pack(0, buffer.bytes_mut());
            }
        }
        self.post(&|layout| layout.view(array).expect("it has just been checked"), reduction)
    }

    fn reverse(&mut self) {
        self.messages.iter_mut().for_each(|it| std::mem::swap(&mut it.sent, &mut it.received));
        self.messages.sort_unstable_by_key(|it| (it.received.is_none(), it.position));
        self.is_reversed ^= true;
    }

    /// Starts the receives, and the sends. Those that are not short have been packed.
    fn post(
        &mut self,
        view: ViewOf<'_, '_>,
        reduction: Option<Reduction>,
    ) -> Result<OpFuture<'_, HaloExchange<'_>>> {
        let Self { comm, messages, is_reversed } = self;
        let kind = if *is_reversed { CollectiveKind::ReverseHalo } else { CollectiveKind::Halo };
        let args = CollectiveArgs { op: reduction.map(Reduction::op), ..kind.into() };
        let mut collective = Collective::start(comm, args)?;
        if !collective.is_alone {
            // The previous exchange was forgotten, and still has the buffers. Neighbours may be waiting in that
            // exchange.
            collective.tag = CollectiveTag::numbered(collective.serial - 1);
            let rank = comm.shared.me.index();
            return collective.finish(Err(Error::CollectiveAbandoned { rank }));
        }
        let endpoint = &comm.shared.endpoint;
        let mut exchange =
            endpoint.with(|core| HaloExchange::post(core, collective, messages, view, reduction));
        exchange.collective.end_span();
        let waiter = exchange.waiter;
        Ok(OpFuture::resume(endpoint, exchange, waiter))
    }
}

/// What a layout selects from the array of an exchange.
type ViewOf<'a, 'array> = &'a dyn Fn(&Datatype) -> View<'array>;

/// The messages of one exchange.
pub(crate) struct HaloExchange<'a> {
    collective: Collective<'a>,
    messages: &'a mut [HaloMessage],
    waiter: WaiterId,
    pub pending: usize,
    reduction: Option<Reduction>,
}

impl<'a> HaloExchange<'a> {
    fn post(
        core: &mut Core,
        collective: Collective<'a>,
        messages: &'a mut [HaloMessage],
        view: ViewOf<'_, '_>,
        reduction: Option<Reduction>,
    ) -> Self {
        collective.enter(core);
        let (waiter, mut pending) = (core.waiters().add_set(), 0);
        for (index, message) in (0..).zip(messages.iter_mut()) {
            if message.rank != collective.comm.rank() {
                message.id = message.post(core, &collective, Waiter { id: waiter, index }, view);
                pending += usize::from(message.id.is_some());
            }
        }
        Self { collective, messages, waiter, pending, reduction }
    }

    /// Waits for the messages, and copies those that were received into `array`.
    pub async fn finish<T: Element>(this: &mut OpFuture<'_, Self>, array: &mut [T]) -> Result<()> {
        (&mut *this).await.map_err(|error| this.operation.collective.fail(error))?;
        let Self { collective, messages, reduction, .. } = &mut this.operation;
        let unpack = async {
            for HaloMessage { received, buffer, .. } in messages.iter() {
                let (Some(layout), Some(buffer)) = (received, buffer) else { continue };
                let into = layout.view_mut(array)?;
                let Some(reduction) = *reduction else {
                    copy(buffer.bytes(), 0..layout.size(), into, 0).await;
                    continue;
                };
                let mut reducer = into.reducer(reduction)?;
                let piece = PIECE.next_multiple_of(reduction.operand().size());
                for (nth, bytes) in buffer.bytes().chunks(piece).enumerate() {
                    reducer.reduce(nth * piece, bytes)?;
                    pause_after_copying(bytes.len()).await;
                }
            }
            Ok(())
        };
        let result = unpack.await;
        collective.set_result(result)
    }

    fn advance(&mut self, core: &mut Core) -> Result<()> {
        while core.budget().has_remaining()
            && let Some(index) = core.waiters().next_ready(self.waiter)
        {
            if let Some(result) = self.messages[index as usize].step(core) {
                self.pending -= 1;
                result?;
            }
        }
        Ok(())
    }
}

impl Recipient for HaloExchange<'_> {
    #[inline]
    fn destination(&mut self, index: u32) -> Option<&mut dyn Destination> {
        Some(self.messages[index as usize].buffer.as_mut()?)
    }

    #[inline]
    fn received(&mut self, index: u32, _receipt: Receipt) -> ControlFlow<()> {
        self.messages[index as usize].id = None;
        self.pending -= 1;
        if self.pending == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

outline_operations!(HaloExchange<'_>);

impl Operation for HaloExchange<'_> {
    type Output = Result<()>;

    fn label(&self) -> Option<Label> {
        Some(Label::collective(self.collective.tag.name(), None))
    }

    /// The messages were posted when the exchange started.
    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        let advanced = self.advance(core);
        let is_partner = |rank| self.messages.iter().any(|message| message.rank == rank);
        match self.collective.check(core, is_partner).and(advanced) {
            Ok(()) => (self.pending == 0).then_some(Ok(())),
            Err(error) => {
                self.cancel(core);
                Some(Err(error))
            }
        }
    }

    fn cancel(&mut self, core: &mut Core) {
        for message in self.messages.iter_mut().rev() {
            match (message.id.take(), &message.received) {
                (Some(id), Some(_)) => {
                    let contents = message.buffer.as_ref().map(|it| View::from(it.bytes()));
                    core.cancel_receive(id, contents.as_ref());
                }
                (Some(id), None) => core.cancel_send(id),
                (None, _) => {}
            }
        }
    }
}
