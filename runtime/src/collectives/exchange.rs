//! One step of a collective: a send, a receive, or both at once.

use std::mem;
use std::ops::{ControlFlow, Range};

use super::memory::PIECE;
use super::{Collective, Duplex, Load, Ranges, Store};
use crate::driver::{OpFuture, Operation, SlowPath, charge_for_copying, try_charge};
use crate::ops::descriptor;
use crate::protocol::{
    CollectiveTag, Core, Destination, MatchHeader, OpId, Pattern, Receipt, ReceiveKind,
    ReceiveMemory, Recipient, SendDescriptor, Source, WaiterId,
};
use crate::{Result, Status, TagMask};

/// The other rank of a message and the location of its bytes, or `None` for no message.
type Edge = Option<(usize, Ranges)>;

impl Collective<'_> {
    /// Sends one part of `memory` while it receives another.
    #[inline]
    pub fn exchange<M: Load + Store>(
        &self,
        memory: M,
        to: Edge,
        from: Edge,
    ) -> impl Future<Output = Result<()>> {
        let exchange =
            Exchange { collective: self, memory, send: Half::new(to), receive: Half::new(from) };
        OpFuture::new(&self.comm.shared.endpoint, exchange)
    }

    /// Sends all of `ours` while it fills `theirs`.
    pub async fn sendrecv(&self, to: (usize, &[u8]), from: (usize, &mut [u8])) -> Result<()> {
        match self.start_sendrecv(to, from) {
            Some(rest) => rest.await,
            None => Ok(()),
        }
    }

    /// Does as much of a [`sendrecv`](Self::sendrecv) as it can at once, and returns a future for the rest. A short
    /// collective calls this directly, since each level of futures costs it a tenth of its time.
    #[inline(always)]
    pub fn start_sendrecv(
        &self,
        (to, ours): (usize, &[u8]),
        (from, theirs): (usize, &mut [u8]),
    ) -> Option<impl Future<Output = Result<()>>> {
        let pattern = self.pattern(from);
        let mut reply = SwapReply { pattern, tag: &self.tag, into: theirs, has_arrived: false };
        let mut is_sent = false;
        if try_charge(ours.len()) {
            self.comm.shared.endpoint.poll_peer(
                true,
                &mut reply,
                #[inline(always)]
                |core| {
                    let is_partner = move |rank| rank == to || rank == from;
                    is_sent = self.check(core, is_partner).is_ok()
                        && core.try_send_now(&self.descriptor(to, ours.len()), ours);
                    self.enter(core);
                    is_sent && self.check(core, is_partner).is_ok()
                },
            );
        }
        if reply.has_arrived {
            return None;
        }
        let to = (!is_sent).then(|| (to, (0..ours.len()).into()));
        let from = Some((from, (0..theirs.len()).into()));
        Some(self.exchange(Duplex(ours, theirs), to, from))
    }

    /// The same for a receive alone.
    #[inline(always)]
    pub fn start_receive(
        &self,
        from: usize,
        into: &mut [u8],
    ) -> Option<impl Future<Output = Result<()>>> {
        let (pattern, len) = (self.pattern(from), into.len());
        let mut reply = SwapReply { pattern, tag: &self.tag, into, has_arrived: false };
        if try_charge(len) {
            self.comm.shared.endpoint.poll_peer(
                true,
                &mut reply,
                #[inline(always)]
                |core| {
                    self.enter(core);
                    self.check(core, |rank| rank == from).is_ok()
                },
            );
        }
        if reply.has_arrived { None } else { Some(self.receive(from, into, 0..len)) }
    }

    /// The same for a send alone.
    #[inline(always)]
    pub fn start_send(&self, to: usize, bytes: &[u8]) -> Option<impl Future<Output = Result<()>>> {
        let mut is_sent = false;
        let is_done = try_charge(bytes.len())
            && self.comm.shared.endpoint.with(
                #[inline(always)]
                |core| {
                    is_sent = self.check(core, |rank| rank == to).is_ok()
                        && core.try_send_now(&self.descriptor(to, bytes.len()), bytes);
                    self.enter(core);
                    is_sent && self.check(core, |rank| rank == to).is_ok()
                },
            );
        if is_done {
            return None;
        }
        let to = (!is_sent).then(|| (to, (0..bytes.len()).into()));
        Some(self.exchange(Duplex(bytes, &mut [][..]), to, None))
    }

    /// Sends a message if that needs no waiting. Returns whether it did.
    pub fn try_send(&self, to: usize, memory: impl Load, ranges: impl Into<Ranges>) -> bool {
        let (memory, send) = (Duplex(memory, &mut [][..]), Half::new(Some((to, ranges.into()))));
        let mut exchange = Exchange { collective: self, memory, send, receive: Half::new(None) };
        charge_for_copying(exchange.send.ranges.len().min(PIECE));
        matches!(self.comm.shared.endpoint.with(|core| exchange.attempt(core)), Some(Ok(())))
    }

    #[inline]
    pub fn send(
        &self,
        to: usize,
        memory: impl Load,
        ranges: impl Into<Ranges>,
    ) -> impl Future<Output = Result<()>> {
        self.exchange(Duplex(memory, &mut [][..]), Some((to, ranges.into())), None)
    }

    #[inline]
    pub fn receive(
        &self,
        from: usize,
        memory: impl Store,
        ranges: impl Into<Ranges>,
    ) -> impl Future<Output = Result<()>> {
        self.exchange(Duplex(&[][..], memory), None, Some((from, ranges.into())))
    }

    /// Copies a range of `memory` from one rank to another. It does nothing on other ranks, or if `from` is `to`.
    pub async fn forward(
        &self,
        from: usize,
        to: usize,
        memory: impl Load + Store,
        run: Range<usize>,
    ) -> Result<()> {
        match self.comm.rank() {
            me if me == from && me != to => self.send(to, memory, run).await,
            me if me == to && me != from => self.receive(from, memory, run).await,
            _ => Ok(()),
        }
    }

    /// A message of `len` bytes to `rank`.
    #[inline]
    pub fn descriptor(&self, rank: usize, len: usize) -> SendDescriptor {
        let member = self.comm.state.group.member(rank);
        let CollectiveTag { tag, len: total, elements: signature } = self.tag;
        let header = MatchHeader { context: member.context.collectives(), tag, signature, total };
        descriptor(member.peer, header, len)
    }

    /// Matches the next message from `rank` in this collective.
    #[inline]
    pub fn pattern(&self, rank: usize) -> Pattern {
        let source = Some(self.comm.peer(rank));
        Pattern {
            context: self.comm.context.collectives(),
            source,
            tags: TagMask::exact(self.tag.tag),
        }
    }

    /// Tells the core which collective this rank is in, before any of its messages is posted.
    #[inline]
    pub fn enter(&self, core: &mut Core) {
        core.enter_collective(self.comm.context, self.tag, self.is_alone);
    }

    /// Fails if it has become clear that the collective cannot finish. `is_partner` says which ranks this step
    /// sends to or receives from.
    #[inline]
    pub fn check(&self, core: &Core, is_partner: impl Fn(usize) -> bool) -> Result<()> {
        core.check_collective(self.comm.context, self.tag, is_partner)
    }
}

/// Takes a sendrecv's incoming message straight from its frame, if it arrives at once and has the expected form.
struct SwapReply<'a> {
    pattern: Pattern,
    tag: &'a CollectiveTag,
    into: &'a mut [u8],
    has_arrived: bool,
}

impl Recipient for SwapReply<'_> {
    #[inline(always)]
    fn may_intercept(&self, header: MatchHeader) -> bool {
        header.collective_tag() == *self.tag
    }

    #[inline(always)]
    fn unposted(&self) -> Option<Pattern> {
        (!self.has_arrived).then(|| self.pattern.by_fields())
    }

    #[inline(always)]
    fn intercept(&mut self, status: Status, payload: &[u8]) -> bool {
        let is_taken =
            payload.len() == self.into.len() && status.signature().agrees(self.tag.elements);
        if is_taken {
            self.into.copy_from_slice(payload);
            self.has_arrived = true;
        }
        is_taken
    }
}

struct Exchange<'a, M> {
    collective: &'a Collective<'a>,
    memory: M,
    send: Half,
    receive: Half,
}

/// The send or the receive of an [`Exchange`].
struct Half {
    rank: usize,
    ranges: Ranges,
    state: HalfState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum HalfState {
    New,
    Posted(OpId),
    Done,
}

impl Half {
    /// The rank of a half that has no message.
    const NOBODY: usize = usize::MAX;

    #[inline]
    fn new(half: Edge) -> Self {
        let state = if half.is_some() { HalfState::New } else { HalfState::Done };
        let (rank, ranges) = half.unwrap_or((Self::NOBODY, Ranges::default()));
        Self { rank, ranges, state }
    }
}

impl<M: Load + Store> Exchange<'_, M> {
    #[inline]
    fn descriptor(&self) -> SendDescriptor {
        self.collective.descriptor(self.send.rank, self.send.ranges.len())
    }

    #[inline]
    fn check(&self, core: &Core) -> Result<()> {
        self.collective.check(core, |rank| rank == self.send.rank || rank == self.receive.rank)
    }

    #[inline]
    fn is_done(&self) -> bool {
        self.send.state == HalfState::Done && self.receive.state == HalfState::Done
    }

    #[inline]
    fn advance(&mut self, core: &mut Core) -> Result<()> {
        if let HalfState::Posted(id) = self.send.state
            && let Some(result) = core.step_send(id, self)
        {
            self.send.state = HalfState::Done;
            result?;
        }
        if let HalfState::Posted(id) = self.receive.state
            && let Some(result) = core.step_receive(id, self)
        {
            self.receive.state = HalfState::Done;
            result?;
        }
        Ok(())
    }
}

impl<M: Load> Source for Exchange<'_, M> {
    #[inline]
    fn ready(&self, offset: usize) -> usize {
        self.send.ranges.len() - offset
    }

    #[inline]
    fn pack(&self, offset: usize, out: &mut [u8]) {
        self.send.ranges.visit(offset, out.len(), |at, run| self.memory.load(at, &mut out[run]));
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        Some(&self.memory.as_bytes()?[self.send.ranges.as_one_run()?])
    }
}

impl<M: Store> Destination for Exchange<'_, M> {
    #[inline]
    fn prepare(&mut self, message: &Status) -> Result<()> {
        let Half { rank, ref ranges, .. } = self.receive;
        if !message.signature().agrees(self.collective.tag.elements) {
            Err(self.collective.wrong_elements(rank, message.signature()))
        } else if message.len() == ranges.len() || ranges.is_limit && message.len() < ranges.len() {
            Ok(())
        } else {
            Err(self.collective.wrong_length(rank, message.len(), ranges.len()))
        }
    }

    #[inline]
    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.receive
            .ranges
            .visit(offset, bytes.len(), |at, run| self.memory.store(at, &bytes[run]));
    }

    /// No collective offers its memory to be read.
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        None
    }
}

impl<M: Store> Recipient for Exchange<'_, M> {
    #[inline]
    fn unposted(&self) -> Option<Pattern> {
        let is_next = (self.send.state, self.receive.state) == (HalfState::Done, HalfState::New);
        is_next.then(|| self.collective.pattern(self.receive.rank))
    }

    #[inline]
    fn intercept(&mut self, status: Status, payload: &[u8]) -> bool {
        let is_taken = self.prepare(&status).is_ok();
        if is_taken {
            self.unpack(0, payload);
            self.receive.state = HalfState::Done;
        }
        is_taken
    }

    #[inline]
    fn destination(&mut self, _index: u32) -> Option<&mut dyn Destination> {
        Some(self)
    }

    #[inline]
    fn received(&mut self, _index: u32, _receipt: Receipt) -> ControlFlow<()> {
        self.receive.state = HalfState::Done;
        ControlFlow::Break(())
    }
}

impl<M: Load + Store> SlowPath for Exchange<'_, M> {}

impl<M: Load + Store> Operation for Exchange<'_, M> {
    type Output = Result<()>;

    const CPU_YIELDS_PER_POLL: u32 = 4;
    const SPINS_FIRST: bool = true;

    #[inline]
    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        self.collective.enter(core);
        if let Err(error) = self.check(core) {
            return Some(Err(error));
        }
        if self.send.state == HalfState::New && core.try_send(&self.descriptor(), self) {
            self.send.state = HalfState::Done;
        }
        self.intercepted()
    }

    #[inline]
    fn intercepted(&mut self) -> Option<Result<()>> {
        self.is_done().then_some(Ok(()))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.collective.enter(core);
        if self.send.state == HalfState::New {
            let id = core.post_send(self.descriptor(), self, waiter.into());
            self.as_bytes().inspect(|bytes| core.note_if_registered(id, bytes));
            self.send.state = HalfState::Posted(id);
        }
        if self.receive.state == HalfState::New {
            let pattern = self.collective.pattern(self.receive.rank);
            let id = core.post_receive(
                pattern,
                ReceiveKind::Receive,
                ReceiveMemory::Unknown,
                waiter.into(),
            );
            self.receive.state = HalfState::Posted(id);
        }
    }

    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        let advanced = self.advance(core);
        // The reason why the collective broke says more than the resulting error of one message.
        let result = self.check(core).and(advanced);
        if result.is_err() {
            self.cancel(core);
        }
        self.is_done().then_some(result)
    }

    fn cancel(&mut self, core: &mut Core) {
        if let HalfState::Posted(id) = mem::replace(&mut self.send.state, HalfState::Done) {
            core.cancel_send(id);
        }
        if let HalfState::Posted(id) = mem::replace(&mut self.receive.state, HalfState::Done) {
            core.cancel_receive(id, None);
        }
    }
}
