//! One step of a collective: a send, a receive, or both at once.

use std::ops::Range;

use super::Collective;
use super::memory::{AccessDescriptor, Apart, Load, Store};
use crate::driver::{Driven, Operation, SlowPath, may_go_on};
use crate::protocol::{
    Appetite, CollectiveTag, Core, Destination, Envelope, MatchHeader, OpId, Pattern, Receipt,
    ReceiveKind, Recipient, SendDescriptor, Source, WaiterId,
};
use crate::{Result, Status};

/// The other rank of a message, and where its bytes are.
pub(in crate::api) type Leg = Option<(usize, AccessDescriptor)>;

impl Collective<'_> {
    /// Sends one part of `memory` while it receives another.
    #[inline]
    pub(in crate::api) fn exchange<M: Load + Store>(
        &self,
        memory: M,
        to: Leg,
        from: Leg,
    ) -> impl Future<Output = Result<()>> {
        let exchange =
            Exchange { collective: self, memory, send: Half::new(to), receive: Half::new(from) };
        Driven::new(&self.world.shared.endpoint, exchange)
    }

    /// Sends all of `ours` while it fills `theirs`.
    pub(in crate::api) async fn swap(
        &self,
        to: (usize, &[u8]),
        from: (usize, &mut [u8]),
    ) -> Result<()> {
        match self.start_swap(to, from) {
            Some(rest) => rest.await,
            None => Ok(()),
        }
    }

    /// Does as much of a [`swap`](Self::swap) as it can at once, and returns the rest. Each level of futures
    /// costs a short collective a tenth of its time.
    #[inline(always)]
    pub(super) fn start_swap(
        &self,
        (to, ours): (usize, &[u8]),
        (from, theirs): (usize, &mut [u8]),
    ) -> Option<impl Future<Output = Result<()>>> {
        let pattern = self.pattern(from);
        let mut reply = Reply { pattern, stamp: &self.stamp, into: theirs, has_come: false };
        let mut has_left = false;
        if may_go_on(ours.len()) {
            let source = (self.world.membership.group.member(from).peer, pattern.context);
            self.world.shared.endpoint.ask(
                source,
                &mut reply,
                #[inline(always)]
                |core| {
                    let is_partner = move |rank| rank == to || rank == from;
                    has_left = self.check(core, is_partner).is_ok()
                        && core.try_send(&self.parcel(to, ours.len()), &ours);
                    self.enter(core);
                    has_left && self.check(core, is_partner).is_ok()
                },
            );
        }
        if reply.has_come {
            return None;
        }
        let to = (!has_left).then(|| (to, (0..ours.len()).into()));
        let from = Some((from, (0..theirs.len()).into()));
        Some(self.exchange(Apart(ours, theirs), to, from))
    }

    #[inline]
    pub(in crate::api) fn send(
        &self,
        to: usize,
        memory: impl Load,
        span: impl Into<AccessDescriptor>,
    ) -> impl Future<Output = Result<()>> {
        self.exchange(Apart(memory, &mut [][..]), Some((to, span.into())), None)
    }

    #[inline]
    pub(in crate::api) fn receive(
        &self,
        from: usize,
        memory: impl Store,
        span: impl Into<AccessDescriptor>,
    ) -> impl Future<Output = Result<()>> {
        self.exchange(Apart(&[][..], memory), None, Some((from, span.into())))
    }

    /// Copies a run of `memory` from one rank to another. It does nothing on the rest, or if the two are one.
    pub(super) async fn hand_over(
        &self,
        from: usize,
        to: usize,
        memory: impl Load + Store,
        run: Range<usize>,
    ) -> Result<()> {
        match self.world.rank() {
            me if me == from && me != to => self.send(to, memory, run).await,
            me if me == to && me != from => self.receive(from, memory, run).await,
            _ => Ok(()),
        }
    }

    /// A message of `len` bytes to `rank`.
    #[inline]
    pub(in crate::api) fn parcel(&self, rank: usize, len: usize) -> SendDescriptor {
        let member = self.world.membership.group.member(rank);
        let CollectiveTag { tag, len: total, elements: signature } = self.stamp;
        let label = MatchHeader { context: member.context.internal(), tag, signature, total };
        SendDescriptor { peer: member.peer, label, len, synchronous: false, replayable: true }
    }

    /// What accepts the next message from `rank`.
    #[inline]
    pub(in crate::api) fn pattern(&self, rank: usize) -> Pattern {
        let source = Some(self.world.membership.group.member(rank).peer);
        Pattern { context: self.world.context.internal(), source, tag: Some(self.stamp.tag) }
    }

    /// Tells the core which collective this rank is in, before any of its messages is posted.
    #[inline]
    pub(in crate::api) fn enter(&self, core: &mut Core) {
        core.enter_collective(self.world.context, self.stamp, self.is_alone);
    }

    /// Fails if it has become clear that the collective cannot finish. `is_partner` says which ranks this step
    /// sends to or receives from.
    #[inline]
    pub(in crate::api) fn check(
        &self,
        core: &Core,
        is_partner: impl Fn(usize) -> bool,
    ) -> Result<()> {
        core.check_collective(self.world.context, self.stamp, is_partner)
    }
}

/// Takes the other rank's half of a swap, if it comes at once and is as it should be.
struct Reply<'a> {
    pattern: Pattern,
    stamp: &'a CollectiveTag,
    into: &'a mut [u8],
    has_come: bool,
}

impl Recipient for Reply<'_> {
    #[inline(always)]
    fn may_intercept(&self, label: MatchHeader) -> bool {
        label.stamp() == *self.stamp
    }

    #[inline(always)]
    fn intercept(&mut self, envelope: Envelope, status: Status, payload: &[u8]) -> bool {
        let is_taken = !self.has_come
            && self.pattern.accepts(envelope)
            && payload.len() == self.into.len()
            && status.signature().agrees(self.stamp.elements);
        if is_taken {
            self.into.copy_from_slice(payload);
            self.has_come = true;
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

struct Half {
    rank: usize,
    span: AccessDescriptor,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    Posted(OpId),
    Done,
}

impl Half {
    /// The rank of a half that has no message.
    const NOBODY: usize = usize::MAX;

    #[inline]
    fn new(leg: Leg) -> Self {
        let stage = if leg.is_some() { Stage::New } else { Stage::Done };
        let (rank, span) = leg.unwrap_or((Self::NOBODY, AccessDescriptor::default()));
        Self { rank, span, stage }
    }
}

impl<M: Load + Store> Exchange<'_, M> {
    #[inline]
    fn parcel(&self) -> SendDescriptor {
        self.collective.parcel(self.send.rank, self.send.span.len())
    }

    #[inline]
    fn check(&self, core: &Core) -> Result<()> {
        self.collective.check(core, |rank| rank == self.send.rank || rank == self.receive.rank)
    }

    #[inline]
    fn is_done(&self) -> bool {
        self.send.stage == Stage::Done && self.receive.stage == Stage::Done
    }

    #[inline]
    fn advance(&mut self, core: &mut Core) -> Result<()> {
        if let Stage::Posted(key) = self.send.stage
            && let Some(result) = core.step_send(key, self)
        {
            self.send.stage = Stage::Done;
            result?;
        }
        if let Stage::Posted(key) = self.receive.stage
            && let Some(result) = core.step_receive(key, self)
        {
            self.receive.stage = Stage::Done;
            result?;
        }
        Ok(())
    }
}

impl<M: Load> Source for Exchange<'_, M> {
    #[inline]
    fn ready(&self, offset: usize) -> usize {
        self.send.span.len() - offset
    }

    #[inline]
    fn pack(&self, offset: usize, out: &mut [u8]) {
        self.send.span.visit(offset, out.len(), |at, run| self.memory.load(at, &mut out[run]));
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        Some(&self.memory.bytes()?[self.send.span.as_one_run()?])
    }
}

impl<M: Store> Destination for Exchange<'_, M> {
    #[inline]
    fn prepare(&mut self, message: &Status) -> Result<()> {
        let Half { rank, ref span, .. } = self.receive;
        if !message.signature().agrees(self.collective.stamp.elements) {
            Err(self.collective.wrong_elements(rank, message.signature()))
        } else if message.len() == span.len() || span.is_limit && message.len() < span.len() {
            Ok(())
        } else {
            Err(self.collective.wrong_length(rank, message.len(), span.len()))
        }
    }

    #[inline]
    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.receive.span.visit(offset, bytes.len(), |at, run| self.memory.store(at, &bytes[run]));
    }

    /// No collective offers its memory to be read.
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        None
    }
}

impl<M: Store> Recipient for Exchange<'_, M> {
    #[inline]
    fn intercept(&mut self, envelope: Envelope, status: Status, payload: &[u8]) -> bool {
        let is_taken = (self.send.stage, self.receive.stage) == (Stage::Done, Stage::New)
            && self.collective.pattern(self.receive.rank).accepts(envelope)
            && self.prepare(&status).is_ok();
        if is_taken {
            self.unpack(0, payload);
            self.receive.stage = Stage::Done;
        }
        is_taken
    }

    #[inline]
    fn destination(&mut self, _member: u32) -> Option<&mut dyn Destination> {
        Some(self)
    }

    #[inline]
    fn received(&mut self, _member: u32, _receipt: Receipt) -> Appetite {
        self.receive.stage = Stage::Done;
        Appetite::Step
    }
}

impl<M: Load + Store> SlowPath for Exchange<'_, M> {}

impl<M: Load + Store> Operation for Exchange<'_, M> {
    type Output = Result<()>;

    const OFFERS_PER_POLL: u32 = 4;

    #[inline]
    fn attempt(&mut self, core: &mut Core) -> Option<Result<()>> {
        self.collective.enter(core);
        if let Err(error) = self.check(core) {
            return Some(Err(error));
        }
        if self.send.stage == Stage::New && core.try_send(&self.parcel(), self) {
            self.send.stage = Stage::Done;
        }
        self.heard()
    }

    #[inline]
    fn listens(&self) -> bool {
        self.send.stage == Stage::Done
    }

    #[inline]
    fn heard(&mut self) -> Option<Result<()>> {
        self.is_done().then_some(Ok(()))
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.collective.enter(core);
        if self.send.stage == Stage::New {
            self.send.stage = Stage::Posted(core.post_send(self.parcel(), self, waiter.into()));
        }
        if self.receive.stage == Stage::New {
            let pattern = self.collective.pattern(self.receive.rank);
            let key = core.post_receive(pattern, ReceiveKind::Receive, None, waiter.into());
            self.receive.stage = Stage::Posted(key);
        }
    }

    #[inline]
    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        let advanced = self.advance(core);
        // What broke the collective says more than what then became of a message.
        let result = self.check(core).and(advanced);
        if result.is_err() {
            self.cancel(core);
        }
        self.is_done().then_some(result)
    }

    fn cancel(&mut self, core: &mut Core) {
        if let Stage::Posted(key) = std::mem::replace(&mut self.send.stage, Stage::Done) {
            core.cancel_send(key);
        }
        if let Stage::Posted(key) = std::mem::replace(&mut self.receive.stage, Stage::Done) {
            core.cancel_receive(key);
        }
    }
}
