//! Receives and probes, from posting to their result.

mod adopted;
mod arrival;
mod backlog;
mod bypass;
mod contexts;
mod gather;
mod in_place;
mod matcher;
mod rematch;
mod streams;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::BTreeMap;

use dlv_list::Index;
use foldhash::HashMap;
use slab::Slab;
use telpher_datatype::View;

pub(crate) use self::arrival::Arrival;
use self::arrival::{Message, MessageBody};
use self::contexts::MatchingContext;
use self::gather::{GatherState, Gathering};
use self::in_place::LentBuffer;
use self::matcher::{Posted, Unexpected};
use self::rematch::MatchIndex;
use self::streams::Streams;
use self::transfer::{Pull, TransferId, Transfers};
use crate::memory::Owned;
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Garbage, Receipt, Waiter, log};
use crate::protocol::data::Destination;
use crate::protocol::link::Role;
use crate::protocol::report::Pending;
use crate::protocol::table::{OpId, OpRef, PeerMap, Table};
use crate::protocol::wire::{ContextId, Control, Lane, Pattern, Wildcards};
use crate::{Error, Result, Status};

#[derive(Default)]
pub(crate) struct Receiver {
    receives: Table<ReceiveRecord>,
    /// The memory of the receives that own theirs. A slot is empty while its buffer is in use, or a transport has it.
    buffers: Slab<Option<Owned>>,
    /// The buffers that transports have, by receive. Some of those receives have gone.
    lent: HashMap<OpId, LentBuffer>,
    /// The messages that have arrived, until a receive has finished with them. They are named by their slot.
    messages: Slab<Message>,
    transfers: Transfers,
    posted: Posted,
    probes: Posted,
    /// The slots of the receives and probes that are to be [matched again](rematch), by their order.
    displaced: BTreeMap<u64, usize>,
    unexpected: Unexpected,
    match_index: Option<MatchIndex>,
    gathering: Gathering,
    /// Numbers both arrivals and postings.
    last_order: u64,
    contexts: HashMap<ContextId, MatchingContext>,
    streams: PeerMap<Streams>,
    /// Some peer, or this side, has closed or gone. Until then no receive need check that a message can come.
    has_seen_departure: bool,
    /// Some receives from any rank wait only for what this rank has sent to itself.
    awaits_loopback: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveKind {
    /// Takes a message. If the sender cancels that, the receive waits for another.
    Receive,
    /// Has told its caller which message it holds, and so cannot change to another.
    Claim,
    /// Reports a message that no receive has matched, and leaves it.
    Probe,
}

/// Where a receive's message is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveMemory {
    /// Its future has memory of this capacity.
    Borrowed(usize),
    /// It has this slot in `buffers`.
    Owned(usize),
    /// Only its future can say. It is a probe, a claim or a step of a collective.
    Unknown,
}

struct ReceiveRecord {
    pattern: Pattern,
    order: u64,
    kind: ReceiveKind,
    waiter: Waiter,
    state: ReceiveState,
    memory: ReceiveMemory,
    /// Its place among the operations that wait for room on the link.
    stalled_at: Option<Index<OpRef>>,
}

enum ReceiveState {
    Posted,
    /// It holds the message in this slot.
    Matched(usize),
    /// It is to be [matched again](rematch).
    Displaced,
    Done(Status),
    Failed(Box<Error>),
}

impl ReceiveRecord {
    /// Whether it has no result yet.
    fn is_open(&self) -> bool {
        !matches!(self.state, ReceiveState::Done(_) | ReceiveState::Failed(_))
    }

    #[inline]
    fn matched(&self) -> Option<usize> {
        if let ReceiveState::Matched(slot) = self.state { Some(slot) } else { None }
    }

    #[inline]
    fn buffer(&self) -> Option<usize> {
        if let ReceiveMemory::Owned(slot) = self.memory { Some(slot) } else { None }
    }
}

impl Receiver {
    pub fn new(first_serial: u32) -> Self {
        Self { receives: Table::new(first_serial), ..Self::default() }
    }

    #[inline]
    fn next_order(&mut self) -> u64 {
        self.last_order += 1;
        self.last_order
    }

    /// Takes the memory of a receive that is about to be posted. Passing the memory itself to
    /// [`post`](Self::post) would slow down the receives that have none.
    pub fn add_buffer(&mut self, buffer: Owned) -> ReceiveMemory {
        ReceiveMemory::Owned(self.buffers.insert(Some(buffer)))
    }

    /// Posts a receive or a probe. A source that it names must have a link.
    #[inline(always)]
    pub fn post(
        &mut self,
        cx: &mut Cx,
        pattern: Pattern,
        kind: ReceiveKind,
        memory: ReceiveMemory,
        waiter: Waiter,
    ) -> OpId {
        self.rematch_displaced(cx);
        let order = self.next_order();
        let id = self.receives.insert_with(|| ReceiveRecord {
            pattern: pattern.by_fields(),
            order,
            kind,
            waiter,
            state: ReceiveState::Posted,
            memory,
            stalled_at: None,
        });
        let may_wait = !self.has_seen_departure && !self.is_dropped(pattern.context);
        if kind == ReceiveKind::Receive && self.unexpected.is_empty() && may_wait {
            self.posted.insert(pattern.by_fields(), id.slot(), order);
        } else {
            self.match_or_post(cx, id);
        }
        id
    }

    /// Finds a message for a receive that is in no queue, or else queues the receive in its original place.
    fn match_or_post(&mut self, cx: &mut Cx, id: OpId) {
        let ReceiveRecord { pattern, order, kind, .. } = self.receives[id];
        self.receives[id].state = match self.first_unexpected(pattern) {
            Some(slot) if kind == ReceiveKind::Probe => {
                self.note_probed(pattern, slot);
                ReceiveState::Done(self.messages[slot].status)
            }
            Some(slot) => {
                self.dequeue_message(cx, slot);
                return self.pair(cx, id, slot);
            }
            None if let Some(error) = self.why_none_can_come(cx, pattern) => {
                ReceiveState::Failed(error.into())
            }
            None => {
                self.receives[id].state = ReceiveState::Posted;
                let queue =
                    if kind == ReceiveKind::Probe { &mut self.probes } else { &mut self.posted };
                return queue.insert(pattern, id.slot(), order);
            }
        };
        self.mark_ready(cx, id);
    }

    /// Lets a receive go on. Unless it owns its memory or has been adopted, only its own future can do that.
    #[inline]
    fn mark_ready(&mut self, cx: &mut Cx, id: OpId) {
        let receive = &self.receives[id];
        if receive.buffer().is_some() {
            cx.run_soon(OpRef::Receive(id));
        } else if let Some(transfer) = self.transfer_of(id) {
            self.mark_transfer_ready(cx, id, transfer);
        } else {
            cx.waiters.notify(receive.waiter);
        }
    }

    #[inline(always)]
    fn first_unexpected(&mut self, pattern: Pattern) -> Option<usize> {
        if self.unexpected.is_empty() { None } else { self.search_unexpected(pattern) }
    }

    #[inline(never)]
    fn search_unexpected(&mut self, pattern: Pattern) -> Option<usize> {
        if pattern.source.is_none() && self.gathering.is_any() {
            return self.first_unblocked(pattern);
        }
        self.unexpected.first(pattern, |slot| self.messages[slot].envelope)
    }

    /// Lets a receive go on that was waiting for room.
    pub fn resume(&mut self, cx: &mut Cx, id: OpId) {
        self.receives[id].stalled_at = None;
        self.mark_ready(cx, id);
    }

    fn unstall(&mut self, cx: &mut Cx, id: OpId, peer: PeerId) {
        cx.links[peer].unstall(&mut self.receives[id].stalled_at);
    }

    /// The oldest message that `pattern` accepts and no receive has matched.
    pub fn peek(&mut self, cx: &mut Cx, pattern: Pattern) -> Result<Option<Status>> {
        self.rematch_displaced(cx);
        if let Some(slot) = self.first_unexpected(pattern) {
            self.note_probed(pattern, slot);
            return Ok(Some(self.messages[slot].status));
        }
        self.why_none_can_come(cx, pattern)
            .map_or(Ok(None), |error| Err(self.report(pattern, error)))
    }

    /// The result of a probe, or of a receive that holds no message. Its record is gone once this returns one.
    #[inline]
    pub fn step_probe(&mut self, cx: &mut Cx, id: OpId) -> Option<Result<Status>> {
        let ReceiveRecord { ref state, order, pattern, .. } = self.receives[id];
        let result = match state {
            ReceiveState::Posted | ReceiveState::Matched(_) => return None,
            ReceiveState::Displaced => {
                self.rematch_displaced_up_to(cx, order);
                return None;
            }
            &ReceiveState::Done(status) => Ok(status),
            ReceiveState::Failed(error) => Err(Error::clone(error)),
        };
        if result.is_err() && self.retry_if_returned(cx, id) {
            return None;
        }
        self.receives.discard(id);
        Some(result.map_err(|error| self.report(pattern, error)))
    }

    /// Goes on with a receive that has failed for want of a message, if one has since come back to the queue.
    #[cold]
    fn retry_if_returned(&mut self, cx: &mut Cx, id: OpId) -> bool {
        let ReceiveRecord { pattern, kind, .. } = self.receives[id];
        self.rematch_displaced(cx);
        let is_found = kind != ReceiveKind::Claim
            && pattern.context.lane() != Lane::Collectives
            && self.first_unexpected(pattern).is_some();
        if is_found {
            self.match_or_post(cx, id);
        }
        is_found
    }

    /// Turns a receive that has a message into a claim on it. Its record is gone only on an error.
    pub fn step_claim(&mut self, cx: &mut Cx, id: OpId) -> Option<Result<Status>> {
        let Some(slot) = self.receives[id].matched() else { return self.step_probe(cx, id) };
        self.receives[id].kind = ReceiveKind::Claim;
        Some(Ok(self.messages[slot].status))
    }

    /// Lets a receive go on. Its record is gone once this returns its result.
    #[inline]
    pub fn step_receive(
        &mut self,
        cx: &mut Cx,
        id: OpId,
        into: &mut dyn Destination,
    ) -> Option<Result<Status>> {
        match self.receives[id].matched() {
            Some(slot) => self.consume(cx, id, slot, into),
            None => self.step_probe(cx, id),
        }
    }

    /// Copies as much of a receive's message as has arrived. Completes the receive if that is all of it.
    fn consume(
        &mut self,
        cx: &mut Cx,
        id: OpId,
        slot: usize,
        into: &mut dyn Destination,
    ) -> Option<Result<Status>> {
        let Message { status, envelope, ref body, .. } = self.messages[slot];
        cx.trace_taken(slot, envelope);
        let result = match body {
            MessageBody::Eager(payload) => {
                into.prepare(&status).map(|()| into.unpack(0, payload.bytes()))
            }
            &MessageBody::Rendezvous(send) => self.pull(cx, id, (envelope.source, send), into)?,
            MessageBody::Returned(Ok(bytes)) => {
                into.prepare(&status).map(|()| into.unpack(0, bytes))
            }
            MessageBody::Returned(Err(error)) => {
                into.prepare(&status).and(Err(Error::clone(error)))
            }
        };
        if result.as_ref().is_err_and(|error| self.outlives_sender(cx, id, error)) {
            self.replace_message(cx, id, slot);
            return None;
        }
        match self.messages[slot].transfer() {
            Some(transfer) => self.acknowledge(cx, id, transfer),
            None => cx.budget.spend_frame(status.len()),
        }
        self.free_message(cx, slot);
        let pattern = self.receives.remove(id).pattern;
        Some(result.map(|()| status).map_err(|error| self.report(pattern, error)))
    }

    /// Brings more of a rendezvous message. Returns a result once all of it is there, or if it cannot be.
    fn pull(
        &mut self,
        cx: &mut Cx,
        id: OpId,
        transfer: TransferId,
        into: &mut dyn Destination,
    ) -> Option<Result<()>> {
        if let Err(error) = self.transfers[transfer].prepare(cx, into) {
            return Some(Err(error));
        } else if self.transfers[transfer].gather == GatherState::Leaving {
            self.give_way(cx, id, transfer, into.contents().as_ref());
            return None;
        }
        let pull = self.transfers.pull(cx, transfer, into);
        self.after_pull(cx, id, transfer, pull)
    }

    /// Arranges for a receive to go on, unless its transfer has a result.
    fn after_pull(
        &mut self,
        cx: &mut Cx,
        id: OpId,
        (peer, _): TransferId,
        pull: Pull,
    ) -> Option<Result<()>> {
        match pull {
            Pull::Done(result) => return Some(result),
            Pull::Waiting => {}
            Pull::OutOfBudget => self.mark_ready(cx, id),
            Pull::LinkFull => {
                cx.links[peer].stall(OpRef::Receive(id), &mut self.receives[id].stalled_at)
            }
        }
        None
    }

    /// Completes the send of a message that this side needs no more of, unless that has been done.
    fn acknowledge(&mut self, cx: &mut Cx, id: OpId, transfer @ (peer, send): TransferId) {
        let transfer = &mut self.transfers[transfer];
        cx.unpolled.remove(&mut transfer.unpolled_at);
        if !std::mem::replace(&mut transfer.is_acknowledged, true) {
            log!(cx, TRACE, peer = cx.links.number_of(peer), tag = transfer.status.tag(); "rendezvous received");
            cx.links.queue_after_reads(peer, Control::Fin { send });
        }
        self.unstall(cx, id, peer);
    }

    /// Whether a receive goes on as if the send had been dropped. A listener's receive from any peer does,
    /// so that a client which ends in the middle of a message is no error to the server.
    #[cold]
    fn outlives_sender(&self, cx: &Cx, id: OpId, error: &Error) -> bool {
        let ReceiveRecord { pattern, kind, .. } = self.receives[id];
        matches!(error, Error::PeerLost { .. } | Error::PeerClosed { .. } | Error::Closed)
            && cx.links.role() == Role::Listener
            && pattern.source.is_none()
            && kind == ReceiveKind::Receive
    }

    /// What a receive would consume if it completed now.
    #[inline]
    pub fn receipt(&self, id: OpId) -> Option<Receipt> {
        let Message { status, order, .. } = self.messages[self.receives[id].matched()?];
        Some(Receipt { status, order })
    }

    /// As [`step_receive`](Self::step_receive), for a receive that was posted with a buffer.
    pub fn step_owned_receive(&mut self, cx: &mut Cx, id: OpId) -> Option<(Result<Status>, Owned)> {
        let (slot, mut buffer) = self.take_buffer(cx, id)?;
        let Some(result) = self.step_receive(cx, id, &mut buffer) else {
            self.buffers[slot] = Some(buffer);
            return None;
        };
        self.buffers.remove(slot);
        Some((result, buffer))
    }

    /// Brings the message of a receive that needs no future for that, if the receive is still there. Its future is
    /// woken once it has only to collect the result.
    pub fn run(&mut self, cx: &mut Cx, id: OpId) {
        self.give_way_in_place(cx, id);
        self.recall_buffer(cx, id);
        let Some((slot, mut buffer)) = self.take_buffer(cx, id) else {
            return self.run_adopted(cx, id);
        };
        let is_ready = match self.transfer_of(id) {
            Some(transfer) => {
                let result = self.pull(cx, id, transfer, &mut buffer);
                result.map(|result| self.end_without_future(cx, id, transfer, result)).is_some()
            }
            None => !matches!(self.receives[id].state, ReceiveState::Posted),
        };
        self.buffers[slot] = Some(buffer);
        if is_ready {
            cx.waiters.notify(self.receives[id].waiter);
        }
    }

    /// The rendezvous message that a receive holds.
    #[inline]
    fn transfer_of(&self, id: OpId) -> Option<TransferId> {
        self.messages[self.receives[id].matched()?].transfer()
    }

    /// The same for a receive that may have gone.
    fn transfer_of_live(&self, id: OpId) -> Option<TransferId> {
        self.receives.get(id).and_then(|_| self.transfer_of(id))
    }

    /// Ends the receive of a future that has been dropped, and passes its message on. `contents` is the memory that it
    /// borrows, if it does.
    pub fn cancel_receive(&mut self, cx: &mut Cx, id: OpId, contents: Option<&View<'_>>) {
        let slot = self.dequeue_receive(cx, id);
        let is_wanted =
            slot.is_some_and(|slot| !cx.links[self.messages[slot].envelope.source].is_hung_up());
        if is_wanted {
            self.restart_transfer(cx, id, contents);
        }
        let buffer = self.receives.remove(id).buffer().and_then(|slot| self.buffers.remove(slot));
        cx.effects.free_later(buffer.map(Garbage::Buffer));
        match slot {
            Some(slot) if is_wanted => self.give_back(cx, slot),
            Some(slot) => _ = self.free_message(cx, slot),
            None => {}
        }
    }

    /// Makes the rendezvous message that a receive holds, if it holds one, ready for another receive.
    fn restart_transfer(&mut self, cx: &mut Cx, id: OpId, borrowed: Option<&View<'_>>) {
        let Some(transfer) = self.transfer_of(id) else { return };
        let owned = self.receives[id].buffer().and_then(|slot| self.buffers[slot].as_ref());
        let owned = owned.map(|buffer| View::from(buffer.bytes()));
        if let Err(error) = self.transfers[transfer].restart(cx, owned.as_ref().or(borrowed)) {
            self.discard_payload(cx, transfer, error);
        }
    }

    /// Fails the receives that `is_hit` accepts. One that holds a message drops it.
    fn fail(&mut self, cx: &mut Cx, error: &Error, is_hit: impl Fn(&ReceiveRecord) -> bool) {
        for id in self.receives.select(is_hit) {
            self.fail_receive(cx, id, error).map(|slot| self.free_message(cx, slot));
        }
    }

    /// Returns the message that the receive held, which is in no queue.
    fn fail_receive(&mut self, cx: &mut Cx, id: OpId, error: &Error) -> Option<usize> {
        let slot = self.dequeue_receive(cx, id);
        self.receives[id].state = ReceiveState::Failed(Box::new(error.clone()));
        cx.waiters.notify(self.receives[id].waiter);
        slot
    }

    /// Takes a receive out of whatever queue it is in. Returns the message that it holds.
    fn dequeue_receive(&mut self, cx: &mut Cx, id: OpId) -> Option<usize> {
        let ReceiveRecord { pattern, kind, order, ref state, .. } = self.receives[id];
        match *state {
            ReceiveState::Displaced => _ = self.displaced.remove(&order),
            ReceiveState::Posted if kind == ReceiveKind::Probe => {
                self.probes.remove(pattern, id.slot())
            }
            ReceiveState::Posted => self.posted.remove(pattern, id.slot()),
            ReceiveState::Matched(slot) => {
                self.unstall(cx, id, self.messages[slot].envelope.source)
            }
            ReceiveState::Done(_) | ReceiveState::Failed(_) => {}
        }
        self.receives[id].matched()
    }

    /// Wakes the futures of all receives in a lane.
    pub fn wake_lane(&self, cx: &mut Cx, lane: Lane) {
        for id in self.receives.select(|receive| receive.pattern.context.lane() == lane) {
            cx.waiters.notify(self.receives[id].waiter);
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.receives.is_empty()
    }

    pub fn pending(&self) -> impl Iterator<Item = (OpRef, Pending)> {
        let ids =
            self.receives.select(|receive| receive.is_open() && receive.kind != ReceiveKind::Claim);
        ids.into_iter().map(|id| {
            let begun = ", which has begun";
            let held = self.receives[id]
                .matched()
                .map(|slot| self.messages[slot].envelope.pattern(Wildcards::NONE));
            let (pattern, why) = held.map_or((self.receives[id].pattern, ""), |held| (held, begun));
            (OpRef::Receive(id), Pending::Message(pattern, why))
        })
    }

    /// The records of receives, and the messages.
    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> (usize, usize) {
        (
            self.receives.len() + self.buffers.len() + self.lent.len() + self.gathering.records(),
            self.messages.len(),
        )
    }
}
