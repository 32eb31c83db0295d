//! Messages as they arrive: matching each to a posted receive, or keeping it in the unexpected queue.

use super::transfer::{Transfer, TransferId};
use super::{GatherState, ReceiveMemory, ReceiveState, Receiver};
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Payload, Receipt, Recipient, log};
use crate::protocol::data::Destination;
use crate::protocol::report::Pending;
use crate::protocol::table::{OpId, OpRef};
use crate::protocol::wire::{
    Checked, ContextId, Control, Credit, Envelope, Lane, MatchHeader, Pattern, RemoteBuffer,
    Violation, Wildcards,
};
use crate::{Error, Status, TagMask};

const OVERDRAWN: Violation = Violation("a message that it had no credit for");
const NO_MEMBER: Violation = Violation("a message for a communicator that it is no member of");

/// An eager message or an RTS that has been [admitted](Receiver::admit).
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(super) envelope: Envelope,
    pub(super) status: Status,
}

pub(super) struct Message {
    pub envelope: Envelope,
    pub status: Status,
    /// Its place among all arrivals, to which a dropped receive returns it.
    pub order: u64,
    /// The receive that has matched it. Without one it is in the unexpected queue.
    pub receive: Option<OpId>,
    pub body: MessageBody,
}

pub(super) enum MessageBody {
    Eager(Payload),
    /// The id of its send.
    Rendezvous(OpId),
    /// It had been consumed, and has been [put back](Receiver::put_back). Its sender has already had its credit.
    Returned(Result<Vec<u8>, Box<Error>>),
}

impl Message {
    pub fn transfer(&self) -> Option<TransferId> {
        let MessageBody::Rendezvous(send) = self.body else { return None };
        Some((self.envelope.source, send))
    }

    fn cost(&self) -> Credit {
        match self.body {
            MessageBody::Eager(_) => Credit::eager(self.status.len()),
            MessageBody::Rendezvous(_) | MessageBody::Returned(_) => Credit::RTS,
        }
    }
}

impl Receiver {
    /// Spends the sender's credit for a message, and checks that it is a member. Returns `None` if the message is to
    /// be dropped, because this side is closing, or its stream has been dropped, or its communicator revoked.
    #[inline(always)]
    pub fn admit(
        &mut self,
        cx: &mut Cx,
        source: PeerId,
        header: MatchHeader,
        len: usize,
        cost: Credit,
    ) -> Checked<Option<Arrival>> {
        let MatchHeader { context, tag, signature, .. } = header;
        let link = &mut cx.links[source];
        if !link.receive_credit_mut(context.lane()).spend(cost) {
            return Err(OVERDRAWN);
        }
        link.count_received(len);
        let (number, is_hung_up) = (link.number(), link.is_hung_up());
        let rank = match context {
            ContextId::WORLD => number,
            _ => self.rank_in(cx, context, source).ok_or(NO_MEMBER)?,
        };
        let status = Status::new(rank, tag, len, signature);
        let arrival = Arrival { envelope: Envelope { context, source, tag }, status };
        let is_wanted = !is_hung_up
            && cx.links.closing().is_none()
            && !cx.is_revoked(context)
            && (self.streams.get(source).is_none() || self.screen_for_streams(cx, arrival));
        Ok(is_wanted.then_some(arrival))
    }

    /// Handles an eager message that has been admitted.
    #[inline(always)]
    pub fn on_eager(
        &mut self,
        cx: &mut Cx,
        arrival: Arrival,
        payload: &[u8],
        recipient: &mut (impl Recipient + ?Sized),
    ) {
        if self.offer_arrival(arrival, payload, recipient) {
            cx.waiters.note_delivery(true);
            cx.trace_received(arrival.envelope.source, arrival.envelope.context);
        } else {
            self.match_eager(cx, arrival, payload, recipient);
        }
    }

    #[inline(always)]
    fn match_eager(
        &mut self,
        cx: &mut Cx,
        arrival: Arrival,
        payload: &[u8],
        recipient: &mut (impl Recipient + ?Sized),
    ) {
        self.rematch_displaced(cx);
        let Arrival { envelope, status } = arrival;
        let receive = self.take_posted(envelope);
        if let Some(id) = receive
            && let waiter = self.receives[id].waiter
            && cx.waiters.is_current(waiter)
            && let Some(into) = recipient.destination(waiter.index)
            && into.prepare(&status).is_ok()
        {
            into.unpack(0, payload);
            cx.trace_received(envelope.source, envelope.context);
            self.receives.discard(id);
            let receipt = Receipt { status, order: self.next_order() };
            self.note_taken(envelope, receipt.order, None);
            cx.waiters.note_delivery(recipient.received(waiter.index, receipt).is_break());
        } else {
            self.keep_eager(cx, arrival, payload, receive);
        }
    }

    /// Copies a message that cannot go straight to its `receive`, or has none.
    #[inline(never)]
    fn keep_eager(&mut self, cx: &mut Cx, arrival: Arrival, payload: &[u8], receive: Option<OpId>) {
        let body = MessageBody::Eager(Payload::copy(payload, &mut cx.scratch));
        let slot = self.keep(cx, arrival, body);
        self.place(cx, slot, receive);
    }

    /// Handles an RTS that has been admitted.
    pub fn on_rts(
        &mut self,
        cx: &mut Cx,
        arrival: Arrival,
        send: OpId,
        buffer: Option<RemoteBuffer>,
    ) -> Checked {
        let Arrival { envelope, status } = arrival;
        if self.transfers.get_mut((envelope.source, send)).is_some() {
            return Err(Violation("the same message twice"));
        }
        let link = &mut cx.links[envelope.source];
        link.stats_mut().rendezvous_received += 1;
        log!(cx, TRACE, peer = link.number(), tag = status.tag(), len = status.len(); "announcement received");
        self.rematch_displaced(cx);
        let slot = self.keep(cx, arrival, MessageBody::Rendezvous(send));
        let transfer = Transfer::new(cx, envelope, slot, status, buffer);
        self.transfers.insert((envelope.source, send), transfer);
        self.match_or_queue(cx, slot);
        Ok(())
    }

    /// Handles an RTS that was not admitted. Its sender needs an answer if the message was for a dropped stream or a
    /// revoked communicator. In the other cases, closing or an abort ends the send.
    pub fn on_dropped_rts(&self, cx: &mut Cx, source: PeerId, context: ContextId, send: OpId) {
        match cx.links.takes_messages_from(source) {
            true if cx.is_revoked(context) => {
                cx.links.queue_control(source, Control::Decline { send })
            }
            true if context.lane() == Lane::User => {
                cx.links.queue_control(source, Control::Fin { send })
            }
            _ => {}
        }
    }

    /// Handles a segment of a rendezvous message, or what a device has read of one.
    pub fn on_segment(
        &mut self,
        cx: &mut Cx,
        transfer: TransferId,
        offset: usize,
        bytes: &[u8],
        recipient: &mut dyn Recipient,
    ) {
        let count = &mut cx.links[transfer.0].segments_received;
        *count = count.wrapping_add(1);
        let Some(transfer) = self.transfers.get_mut(transfer) else { return };
        let id = self.messages[transfer.message].receive;
        let into = id.map(|id| &self.receives[id]).and_then(|receive| match receive.memory {
            ReceiveMemory::Owned(slot) => {
                self.buffers[slot].as_mut().map(|buffer| buffer as &mut dyn Destination)
            }
            _ if cx.waiters.is_current(receive.waiter) => {
                recipient.destination(receive.waiter.index)
            }
            _ => None,
        });
        transfer.accept(cx, offset, bytes, into);
        match id {
            Some(id) if transfer.has_begun() => self.mark_ready(cx, id),
            None if transfer.gather == GatherState::Gathering => {
                cx.run_soon(OpRef::Message(transfer.message))
            }
            _ => {}
        }
    }

    pub fn on_late_buffer(&mut self, cx: &mut Cx, transfer: TransferId, buffer: RemoteBuffer) {
        let Some(transfer) = self.transfers.get_mut(transfer) else { return };
        transfer.buffer = Some(buffer);
        let slot = transfer.message;
        self.resume_message(cx, slot);
    }

    /// Forgets a rendezvous message whose send has been dropped, unless it has been acknowledged.
    pub fn on_cancel(&mut self, cx: &mut Cx, (peer, send): TransferId, needs_fin: bool) {
        let transfer = self.transfers.get_mut((peer, send)).filter(|it| !it.is_acknowledged);
        if let Some(slot) = transfer.map(|transfer| transfer.message) {
            if let Some(id) = self.messages[slot].receive {
                // More cancellations may follow. Polling goes on, so that the receives are matched again only once.
                let (had_to_step, budget) = (cx.waiters.must_step(), cx.budget.allowance);
                self.replace_message(cx, id, slot);
                cx.waiters.defer_step(had_to_step);
                cx.budget.allowance = budget;
            } else {
                self.drop_unexpected(cx, slot);
            }
        }
        if needs_fin {
            cx.links.queue_after_reads(peer, Control::Fin { send });
        }
    }

    /// Makes the record of a message, which is in no queue yet.
    #[inline(always)]
    pub(super) fn keep(&mut self, cx: &mut Cx, arrival: Arrival, body: MessageBody) -> usize {
        let (Arrival { envelope, status }, order) = (arrival, self.next_order());
        cx.links.hold_message(envelope.source);
        let is_new = !matches!(body, MessageBody::Returned(_));
        cx.trace_kept(self.messages.vacant_key(), envelope.source, is_new);
        self.messages.insert(Message { envelope, status, order, receive: None, body })
    }

    /// Gives a message to the oldest receive that accepts it, or else puts it in the unexpected queue.
    pub(super) fn match_or_queue(&mut self, cx: &mut Cx, slot: usize) {
        let receive = self.take_posted(self.messages[slot].envelope);
        self.place(cx, slot, receive);
    }

    /// The oldest receive that accepts `envelope`, unless it may have to skip the message.
    #[inline(always)]
    fn take_posted(&mut self, envelope: Envelope) -> Option<OpId> {
        if self.gathering.blocks(envelope.source) {
            return None;
        }
        self.posted.take(envelope).map(|slot| self.receives.id_at(slot))
    }

    fn place(&mut self, cx: &mut Cx, slot: usize, receive: Option<OpId>) {
        if let Some(id) = receive {
            return self.pair(cx, id, slot);
        }
        self.queue_message(cx, slot);
        let Message { envelope, status, .. } = self.messages[slot];
        if envelope.context != ContextId::WORLD && !self.has_context(envelope.context) {
            return self.decline(cx, slot);
        }
        self.note_waiting(cx);
        if self.gathering.blocks(envelope.source) {
            self.displace_posted(cx, envelope);
            return self.rematch_displaced(cx);
        }
        while let Some(probe) = self.probes.take(envelope) {
            let id = self.receives.id_at(probe);
            self.note_probed(self.receives[id].pattern, slot);
            self.receives[id].state = ReceiveState::Done(status);
            cx.waiters.notify(self.receives[id].waiter);
        }
    }

    /// Matches a receive and a message, neither of which is in a queue.
    #[inline]
    pub(super) fn pair(&mut self, cx: &mut Cx, id: OpId, slot: usize) {
        self.messages[slot].receive = Some(id);
        self.receives[id].state = ReceiveState::Matched(slot);
        self.note_match(id, slot);
        let message @ &Message { envelope, order, .. } = &self.messages[slot];
        let is_long = message.transfer().is_some();
        self.note_taken(envelope, order, is_long.then(|| self.receives[id].pattern));
        if is_long {
            self.note_holder(cx, id, envelope.source);
        }
        self.mark_ready(cx, id);
    }

    /// Puts a message in its place in the unexpected queue, where it takes up credit.
    #[inline]
    pub(super) fn queue_message(&mut self, cx: &mut Cx, slot: usize) {
        let message = &mut self.messages[slot];
        let Message { envelope, order, .. } = *message;
        message.receive = None;
        cx.links[envelope.source].receive_credit_mut(envelope.context.lane()).hold(message.cost());
        self.unexpected.insert(envelope, slot, order);
    }

    /// Takes a message out of the unexpected queue, which frees its credit.
    pub(super) fn dequeue_message(&mut self, cx: &mut Cx, slot: usize) {
        let message = &self.messages[slot];
        let (source, lane) = (message.envelope.source, message.envelope.context.lane());
        self.unexpected.remove(message.envelope, slot);
        cx.links[source].receive_credit_mut(lane).release(message.cost());
        cx.links.return_credit(source, lane);
        if let Some(transfer) = message.transfer() {
            self.stop_gathering(cx, message.envelope, transfer);
        }
    }

    /// Frees a message that is in no queue. Returns the id of its send if that waits for a FIN.
    pub(super) fn free_message(&mut self, cx: &mut Cx, slot: usize) -> Option<OpId> {
        let Message { envelope, body, .. } = self.messages.remove(slot);
        cx.links.release_message(envelope.source);
        match body {
            MessageBody::Eager(payload) => payload.recycle(&mut cx.scratch),
            MessageBody::Returned(_) => {}
            MessageBody::Rendezvous(send) => {
                return self.transfers.remove(cx, (envelope.source, send)).then_some(send);
            }
        }
        None
    }

    /// The same for a message in the unexpected queue.
    pub(super) fn drop_unexpected(&mut self, cx: &mut Cx, slot: usize) -> Option<OpId> {
        self.dequeue_message(cx, slot);
        self.free_message(cx, slot)
    }

    /// Drops an unexpected message whose context has been closed, and fails its send if that is still waiting.
    #[cold]
    pub(super) fn decline(&mut self, cx: &mut Cx, slot: usize) {
        let source = self.messages[slot].envelope.source;
        if let Some(send) = self.drop_unexpected(cx, slot) {
            cx.links.queue_after_reads(source, Control::Decline { send });
        }
    }

    /// Drops the unexpected messages of a connection that this side hangs up. Its `Goodbye` fails their sends.
    pub fn drop_messages_from(&mut self, cx: &mut Cx, peer: PeerId) {
        let from_peer =
            Pattern { context: ContextId::WORLD, source: Some(peer), tags: TagMask::ANY };
        while cx.links[peer].messages() > 0
            && let Some(slot) = self.first_unexpected(from_peer)
        {
            self.drop_unexpected(cx, slot);
        }
        if cx.links[peer].receive_credit(Lane::Notifications).held().messages > 0 {
            for slot in self.scan_unexpected(|envelope| envelope.source == peer) {
                self.drop_unexpected(cx, slot);
            }
        }
    }

    /// It takes time in proportion to all messages, so callers avoid it where they can.
    pub(super) fn scan_unexpected(&self, is_wanted: impl Fn(Envelope) -> bool) -> Vec<usize> {
        let unmatched = self.messages.iter().filter(|(_, message)| message.receive.is_none());
        unmatched.filter(|(_, message)| is_wanted(message.envelope)).map(|(slot, _)| slot).collect()
    }

    /// The unexpected messages, for a hang report.
    pub fn unexpected(&self) -> impl Iterator<Item = Pending> {
        self.scan_unexpected(|_| true).into_iter().map(|slot| {
            let message = &self.messages[slot];
            let is_waiting =
                message.transfer().is_some_and(|it| !self.transfers[it].is_acknowledged);
            let why = if is_waiting { ", whose sender is waiting" } else { "" };
            Pending::Message(message.envelope.pattern(Wildcards::NONE), why)
        })
    }
}
