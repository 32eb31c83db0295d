//! One-sided operations at their origin, where this CPU does not do them itself.

use std::ops::Range;

use super::bundle::Single;
use super::data::{Destination, Recipient, Source};
use super::frame::Command;
use super::inflow::Inflow;
use super::outbound::{Asker, Order};
use super::table::OpId;
use super::waiters::Waiter;
use super::{Core, Job, WindowId};
use crate::memory::{Location, Opcode};
use crate::peer::PeerId;
use crate::transport::{Atomic, Offload, Remote, Token};
use crate::{Error, Result};

/// An access, less its data. It has been checked against the part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AccessDescriptor<'a> {
    pub peer: PeerId,
    pub window: WindowId,
    pub verb: Opcode,
    pub site: Location<'a>,
    /// The bytes of the window that it touches.
    pub len: usize,
    /// It may be cut only at multiples of this.
    pub grain: usize,
}

/// How an access travels.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AccessPath {
    Orders,
    /// The device's writes or reads, one or more for each run, to a part that starts here.
    Device(Remote),
    /// The owner's device does this. It is asked directly if the part's start is given.
    Atomic(Atomic, Option<Remote>),
}

/// How far an access has got.
pub(crate) enum Stage {
    Issuing,
    /// All of it is on its way, ahead of whatever is started the same way from now on.
    Issued,
    /// Its record is gone.
    Done(Result<()>),
}

pub(super) struct Access {
    pub peer: PeerId,
    pub owner: Waiter,
    error: Option<Error>,
    pub stalled: bool,
    /// One of its pieces waits among the link's orders. The next is not made until that has left.
    pub is_queued: bool,
    issued: usize,
    /// The answers, flushes or grants that have yet to come.
    pub awaited: usize,
    /// The device has been given writes, and no flush since.
    pub needs_flush: bool,
    inflow: Option<Inflow>,
}

/// What a device's read is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reading {
    /// Part of the message that the sender calls this.
    Message(OpId),
    Access(OpId),
}

impl Reading {
    /// Offsets leave the top bit free.
    const ACCESS: u64 = 1 << 63;

    fn token(self, offset: usize) -> Token {
        match self {
            Self::Message(send) => Token([send.to_bits(), offset as u64]),
            Self::Access(access) => Token([access.to_bits(), offset as u64 | Self::ACCESS]),
        }
    }

    pub fn from_token(Token([key, offset]): Token) -> (Self, usize) {
        let kind = if offset & Self::ACCESS == 0 { Self::Message } else { Self::Access };
        (kind(OpId::from_bits(key)), (offset & !Self::ACCESS) as usize)
    }
}

impl Core {
    /// Makes the record of an access whose first `done` bytes have been seen to.
    pub fn post_access(&mut self, span: &AccessDescriptor<'_>, done: usize, owner: Waiter) -> OpId {
        let key = self.post_wait(span.peer, owner);
        let mut inflow = (span.verb.fetches() > 0).then(|| Inflow::new(span.len));
        inflow.iter_mut().for_each(|inflow| inflow.skip(done));
        let access = &mut self.accesses[key];
        (access.issued, access.awaited, access.inflow) = (done, 0, inflow);
        key
    }

    /// Makes a record that waits for one word from `peer`.
    pub(super) fn post_wait(&mut self, peer: PeerId, owner: Waiter) -> OpId {
        self.accesses.insert(Access {
            peer,
            owner,
            error: self.refusal(peer).err(),
            stalled: false,
            is_queued: false,
            issued: 0,
            awaited: 1,
            needs_flush: false,
            inflow: None,
        })
    }

    /// Asks to hear once all that this rank has started at `peer` has been done.
    pub fn post_flush(&mut self, peer: PeerId, owner: Waiter) -> OpId {
        let key = self.post_wait(peer, owner);
        self.links[peer.index()].outbound().has_loose_writes = false;
        // Nobody withdraws it: it is also what a later fence would find in place of those writes.
        self.tell(peer, WindowId::NONE, Command::Flush, Asker::Access(key));
        key
    }

    /// The result of a flush or a lock, if it has one. Its record is then gone.
    pub fn step_wait(&mut self, key: OpId) -> Option<Result<()>> {
        let access = &self.accesses[key];
        (access.awaited == 0 || access.error.is_some()).then(|| {
            let is_done = self.accesses[key].awaited == 0;
            self.remove_access(key).filter(|_| !is_done).map_or(Ok(()), Err)
        })
    }

    /// Lets an access go on. Every call is given the same `span` and `way`.
    pub fn step_access(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        way: AccessPath,
        from: &impl Source,
        into: &mut dyn Destination,
    ) -> Stage {
        if let Some(inflow) = &mut self.accesses[key].inflow {
            self.fuel -= inflow.deliver(into, &mut self.scratch).cast_signed();
        }
        if self.accesses[key].error.is_none() {
            self.issue(key, span, way, from);
        }
        let access = &self.accesses[key];
        let is_issued = access.issued == span.len && !access.needs_flush;
        let is_done = is_issued
            && access.awaited == 0
            && access.inflow.as_ref().is_none_or(Inflow::is_complete);
        if is_done || access.error.is_some() {
            return Stage::Done(self.remove_access(key).filter(|_| !is_done).map_or(Ok(()), Err));
        }
        if is_issued { Stage::Issued } else { Stage::Issuing }
    }

    fn issue(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        way: AccessPath,
        from: &impl Source,
    ) {
        let access = &mut self.accesses[key];
        let end = match &mut access.inflow {
            Some(inflow) => inflow.next_end(&mut self.scratch).unwrap_or(access.issued),
            None => span.len,
        };
        let end = if end == span.len { end } else { end / span.grain * span.grain };
        while let Access { issued, is_queued: false, .. } = self.accesses[key]
            && issued < end
        {
            if !self.has_fuel() {
                return self.rouse(Job::Access(key));
            }
            let len = match way {
                AccessPath::Orders => self.order_piece(key, span, issued..end, from),
                AccessPath::Device(start) => {
                    self.offload_pieces(key, span, start, issued..end, from)
                }
                AccessPath::Atomic(atomic, start) => self.start_atomic(key, span, atomic, start),
            };
            if len == 0 {
                return self.stall(span.peer, Job::Access(key));
            }
            let access = &mut self.accesses[key];
            access.issued += len;
            access.inflow.iter_mut().for_each(|inflow| inflow.request(issued + len));
        }
        if let (AccessPath::Device(start), true) = (way, self.accesses[key].needs_flush) {
            self.flush_writes(key, span.peer, start);
        }
    }

    /// Gives one order for as much of `range` as fits. Returns how much that is.
    fn order_piece(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        Range { start, end }: Range<usize>,
        from: &impl Source,
    ) -> usize {
        let capacity = self.links[span.peer.index()].max_body;
        let slot = span.site.layout.map(|layout| self.slot_for(span.peer, layout));
        if slot == Some(None) {
            let mut bundle = self.spare_bundles.pop().unwrap_or_default();
            let len = bundle.add(span, (start, end), from, capacity);
            let body = bundle.seal();
            let command = Command::Apply(body.summary);
            self.order_for(key, span, len, (command, body.len()), &mut |out| body.write(out));
            self.recycle_bundle(bundle);
            return len;
        }
        let piece = Single::new(span, slot.flatten(), start, end, capacity);
        let order = (piece.command(), piece.body_len());
        self.order_for(key, span, piece.len, order, &mut |out| piece.write(out, from));
        piece.len
    }

    fn order_for(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        covered: usize,
        (command, len): (Command, usize),
        fill: &mut dyn FnMut(&mut [u8]),
    ) {
        let (window, fetched) = (span.window, covered * span.verb.fetches());
        let order = Order { window, command, len, fetched, asker: Asker::Access(key) };
        let has_left = self.order(span.peer, order, fill);
        let access = &mut self.accesses[key];
        (access.is_queued, access.awaited) = (!has_left, access.awaited + 1);
    }

    /// Has the device write or read the runs at the start of `range`. Returns how many bytes there
    /// was room for.
    fn offload_pieces(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        start: Remote,
        range: Range<usize>,
        from: &impl Source,
    ) -> usize {
        let AccessDescriptor { peer, site, verb, .. } = *span;
        let limit = range.start + self.links[peer.index()].max_body;
        let range = range.start..range.end.min(limit);
        let (mut offset, mut has_room) = (range.start, true);
        let mut offload = |at: usize, len: usize| {
            // A run that the limit may have cut is left for the next call, to go in one request.
            has_room = has_room
                && (offset == range.start || offset + len < limit)
                && if verb.writes() {
                    self.start_write(peer, start.at(at), len, &mut |out| from.pack(offset, out))
                } else {
                    self.start_read(peer, start.at(at), len, Reading::Access(key).token(offset))
                };
            offset += if has_room { len } else { 0 };
        };
        match site.layout {
            None => offload(site.at + range.start, range.len()),
            Some(layout) => layout.runs().for_each_in(range.clone(), |at, len| {
                offload(site.at.wrapping_add_signed(at), len);
            }),
        }
        self.accesses[key].needs_flush |= verb.writes() && offset > range.start;
        offset - range.start
    }

    fn start_write(
        &mut self,
        peer: PeerId,
        to: Remote,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        let is_started = self.attempt(peer, |transport| {
            transport.offload().is_some_and(|o| o.write(peer, to, len, fill))
        });
        if is_started {
            self.burn(len);
        }
        is_started
    }

    fn start_read(&mut self, peer: PeerId, from: Remote, len: usize, token: Token) -> bool {
        self.await_device(peer, |offload| offload.read(peer, from, len, token))
    }

    /// Starts something that reads the peer's memory, and so ends with an event.
    fn await_device(&mut self, peer: PeerId, start: impl FnOnce(&mut dyn Offload) -> bool) -> bool {
        let is_started = self.attempt(peer, |transport| transport.offload().is_some_and(start));
        self.links[peer.index()].reads_started += u64::from(is_started);
        is_started
    }

    fn flush_writes(&mut self, key: OpId, peer: PeerId, probe: Remote) {
        if self.await_device(peer, |offload| offload.flush(peer, probe, Token([key.to_bits(), 0])))
        {
            let access = &mut self.accesses[key];
            (access.needs_flush, access.awaited) = (false, access.awaited + 1);
        } else {
            self.stall(peer, Job::Access(key));
        }
    }

    /// Returns the length of the word, or 0 if there is no room.
    fn start_atomic(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        atomic: Atomic,
        start: Option<Remote>,
    ) -> usize {
        let AccessDescriptor { peer, site: Location { at, .. }, len, .. } = *span;
        let Some(start) = start else {
            let order = (Command::Count { at }, atomic.len());
            self.order_for(key, span, len, order, &mut |body| atomic.write(body));
            return len;
        };
        let token = Reading::Access(key).token(0);
        let is_started = self.await_device(peer, |o| o.atomic(peer, start.at(at), atomic, token));
        if is_started { len } else { 0 }
    }

    /// Has the device read `range` of what starts at `from`. Returns how far there was room for.
    pub(super) fn start_reads(
        &mut self,
        peer: PeerId,
        from: Remote,
        range: Range<usize>,
        reading: Reading,
    ) -> usize {
        let max_body = self.links[peer.index()].max_body;
        let is_refused = |&offset: &usize| {
            let len = max_body.min(range.end - offset);
            !self.start_read(peer, from.at(offset), len, reading.token(offset))
        };
        range.clone().step_by(max_body).find(is_refused).unwrap_or(range.end)
    }

    /// Ends an access that has not finished. What has left still takes effect.
    pub fn cancel_access(&mut self, key: OpId, span: &AccessDescriptor<'_>, way: AccessPath) {
        let is_offloaded = matches!(way, AccessPath::Device(_) | AccessPath::Atomic(_, Some(_)));
        if is_offloaded && span.verb.writes() && self.refusal(span.peer).is_ok() {
            self.links[span.peer.index()].outbound().has_loose_writes = true;
        }
        self.remove_access(key);
    }

    /// Removes a record, and returns its error.
    pub fn remove_access(&mut self, key: OpId) -> Option<Error> {
        let mut access = self.accesses.remove(key);
        access.inflow.iter_mut().for_each(|inflow| inflow.restart(&mut self.scratch));
        if access.stalled {
            self.links[access.peer.index()].stalled.withdraw(Job::Access(key));
        }
        if access.is_queued {
            self.withdraw_order(access.peer, key);
        }
        access.error
    }

    pub(super) fn on_piece_left(&mut self, key: OpId) {
        if let Some(access) = self.accesses.get_mut(key)
            && std::mem::take(&mut access.is_queued)
        {
            self.waiters.notify(access.owner);
        }
    }

    /// Takes fetched bytes, which are the next ones unless their `offset` is given.
    pub(super) fn on_fetched(
        &mut self,
        peer: PeerId,
        key: OpId,
        offset: Option<usize>,
        bytes: &[u8],
        sink: &mut dyn Recipient,
    ) {
        let Some(Access { inflow: Some(inflow), owner, .. }) =
            self.accesses.get_mut(key).filter(|access| access.peer == peer)
        else {
            return;
        };
        let into =
            if self.waiters.is_current(*owner) { sink.destination(owner.member) } else { None };
        self.should_give_way |= into.is_none();
        inflow.accept(offset.unwrap_or(inflow.arrived()), bytes, into, &mut self.scratch);
        self.waiters.notify(*owner);
    }

    /// Takes an answer, a flush or a grant.
    pub(super) fn on_confirmed(&mut self, peer: PeerId, key: OpId) {
        if let Some(access) = self.accesses.get_mut(key).filter(|access| access.peer == peer) {
            access.awaited = access.awaited.saturating_sub(1);
            if access.awaited == 0 {
                self.waiters.notify(access.owner);
            }
        }
    }

    pub(super) fn fail_accesses(&mut self, peer: PeerId, error: &Error) {
        for key in self.accesses.select(|access| access.peer == peer && access.error.is_none()) {
            self.fail_access(key, error.clone());
        }
    }

    /// Fails an access, unless it has gone or has failed already.
    pub(super) fn fail_access(&mut self, key: OpId, error: Error) {
        if let Some(access) = self.accesses.get_mut(key) {
            access.error.get_or_insert(error);
            self.waiters.notify(access.owner);
        }
    }
}
