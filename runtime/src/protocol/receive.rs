//! Receives and probes, from posting to their result.

use super::arrival::{Body, Message};
use super::data::Destination;
use super::effects::log;
use super::envelope::{Lane, Pattern};
use super::frame::Control;
use super::table::OpId;
use super::waiters::Waiter;
use super::{Core, Job};
use crate::memory::Owned;
use crate::peer::PeerId;
use crate::{Error, Result, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveKind {
    /// Takes a message. If its sender cancels it, the receive waits for another.
    Receive,
    /// Has told its caller which message it holds, and so cannot change to another.
    Claim,
    /// Reports a message that no receive has matched, and leaves it.
    Probe,
}

pub(super) struct Receive {
    pub pattern: Pattern,
    pub order: u64,
    pub role: ReceiveKind,
    pub owner: Waiter,
    pub stage: Stage,
    /// Its slot among the core's buffers, if it owns its memory. The slot is empty while a device
    /// has the pages.
    pub buffer: Option<usize>,
    pub stalled: bool,
}

pub(super) enum Stage {
    /// In the posted queue.
    Waiting,
    /// It holds the message in this slot.
    Matched(usize),
    /// It is to be [matched again](super::rematch).
    Displaced,
    Done(Status),
    Failed(Box<Error>),
}

impl Stage {
    /// Whether it has no result yet.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Waiting | Self::Matched(_) | Self::Displaced)
    }
}

impl Core {
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        pattern: Pattern,
        role: ReceiveKind,
        buffer: Option<Owned>,
        owner: Waiter,
    ) -> OpId {
        pattern.source.inspect(|&peer| self.engage(peer));
        self.rematch_displaced();
        let order = self.next_order();
        let buffer = buffer.map(|buffer| self.buffers.insert(Some(buffer)));
        let key = self.receives.insert_with(|| Receive {
            pattern: pattern.by_fields(),
            order,
            role,
            owner,
            stage: Stage::Waiting,
            buffer,
            stalled: false,
        });
        if role == ReceiveKind::Receive && self.unexpected.is_empty() && !self.has_had_trouble {
            self.posted.insert(pattern.by_fields(), key.slot(), order);
        } else {
            self.seek(key);
        }
        key
    }

    /// Finds a message for a receive that is in no queue, or else posts it in its place.
    pub(super) fn seek(&mut self, key: OpId) {
        let Receive { pattern, order, role, .. } = self.receives[key];
        let stage = if let Some(slot) = self.first_unexpected(pattern) {
            if role == ReceiveKind::Probe {
                Stage::Done(self.messages[slot].status)
            } else {
                self.unqueue_message(slot);
                return self.hand_to(key, slot);
            }
        } else if let Some(error) = self.why_none_can_come(pattern) {
            Stage::Failed(Box::new(error))
        } else {
            let queue =
                if role == ReceiveKind::Probe { &mut self.probes } else { &mut self.posted };
            return queue.insert(pattern, key.slot(), order);
        };
        self.receives[key].stage = stage;
        self.rouse(Job::Receive(key));
    }

    #[inline]
    pub(super) fn first_unexpected(&mut self, pattern: Pattern) -> Option<usize> {
        self.unexpected.first(pattern, |slot| self.messages[slot].envelope)
    }

    /// Frees a message that will never arrive whole, and goes on with the receive that held it.
    pub(super) fn seek_again(&mut self, key: OpId, slot: usize) {
        let Message { envelope, order, .. } = self.messages[slot];
        let rank = self.number_of(envelope.source);
        self.unstall_receive(key, envelope.source);
        self.free_message(slot);
        self.burn(0);
        let receive = &mut self.receives[key];
        if receive.role != ReceiveKind::Claim {
            return self.replace_withdrawn(key, envelope, order);
        }
        receive.stage = Stage::Failed(Box::new(Error::Withdrawn { rank }));
        self.waiters.notify(receive.owner);
    }

    pub(super) fn unstall_receive(&mut self, key: OpId, peer: PeerId) {
        if std::mem::take(&mut self.receives[key].stalled) {
            self.links[peer.index()].stalled.withdraw(Job::Receive(key));
        }
    }

    /// The oldest message that `pattern` accepts and no receive has matched.
    pub fn peek(&mut self, pattern: Pattern) -> Result<Option<Status>> {
        pattern.source.inspect(|&peer| self.engage(peer));
        self.rematch_displaced();
        if let Some(slot) = self.first_unexpected(pattern) {
            return Ok(Some(self.messages[slot].status));
        }
        let error = self.why_none_can_come(pattern);
        error.inspect(|error| self.note_report(pattern, error)).map_or(Ok(None), Err)
    }

    /// The result of a probe. Its record is gone once this returns one.
    #[inline]
    pub fn step_probe(&mut self, key: OpId) -> Option<Result<Status>> {
        match self.receives[key] {
            Receive { stage: Stage::Waiting | Stage::Matched(_), .. } => return None,
            Receive { stage: Stage::Displaced, order, .. } => {
                self.rematch_displaced_up_to(order);
                return None;
            }
            _ => {}
        }
        if matches!(self.receives[key].stage, Stage::Failed(_)) && self.finds_returned(key) {
            return None;
        }
        match self.receives.remove(key) {
            Receive { stage: Stage::Done(status), .. } => Some(Ok(status)),
            Receive { stage: Stage::Failed(error), pattern, .. } => {
                self.note_report(pattern, &error);
                Some(Err(*error))
            }
            _ => unreachable!("the stage was just seen"),
        }
    }

    /// Goes on with a receive that has failed for want of a message, if one has since come back to the queue.
    #[cold]
    fn finds_returned(&mut self, key: OpId) -> bool {
        let Receive { pattern, role, .. } = self.receives[key];
        self.rematch_displaced();
        let is_found = role != ReceiveKind::Claim
            && pattern.context.lane() != Lane::Internal
            && self.first_unexpected(pattern).is_some();
        if is_found {
            self.receives[key].stage = Stage::Waiting;
            self.seek(key);
        }
        is_found
    }

    /// Turns a receive that has a message into a claim on it. Its record is gone only on an error.
    pub fn step_claim(&mut self, key: OpId) -> Option<Result<Status>> {
        let receive = &mut self.receives[key];
        let Stage::Matched(slot) = receive.stage else { return self.step_probe(key) };
        receive.role = ReceiveKind::Claim;
        Some(Ok(self.messages[slot].status))
    }

    /// Lets a receive go on. Its record is gone once this returns its result.
    #[inline]
    pub fn step_receive(
        &mut self,
        key: OpId,
        into: &mut dyn Destination,
    ) -> Option<Result<Status>> {
        match self.receives[key].stage {
            Stage::Matched(slot) => self.consume(key, slot, into),
            _ => self.step_probe(key),
        }
    }

    fn consume(
        &mut self,
        key: OpId,
        slot: usize,
        into: &mut dyn Destination,
    ) -> Option<Result<Status>> {
        let message = &self.messages[slot];
        let (status, source) = (message.status, message.envelope.source);
        let result = match &message.body {
            Body::Eager(payload) => into.prepare(&status).map(|()| into.unpack(0, payload.bytes())),
            &Body::Announced(send) => self.pull(key, source, send, into)?,
            Body::Returned(Ok(bytes)) => into.prepare(&status).map(|()| into.unpack(0, bytes)),
            Body::Returned(Err(error)) => Err(Error::clone(error)),
        };
        if result.is_err() && self.outlives_sender(key, &result) {
            self.seek_again(key, slot);
            return None;
        }
        if let Some(send) = self.free_message(slot) {
            log!(self, TRACE, peer = self.number_of(source), tag = status.tag(); "rendezvous received");
            self.queue_after_reads(source, Control::Ack { send });
        } else {
            self.burn(status.len());
        }
        self.unstall_receive(key, source);
        let pattern = self.receives.remove(key).pattern;
        if let Err(error) = &result {
            self.note_report(pattern, error);
        }
        Some(result.map(|()| status))
    }

    /// Whether a receive goes on as if the send had been dropped. A listener's receive from any peer
    /// does, so that a client which ends in the middle of a message is no error to the server.
    #[cold]
    fn outlives_sender(&self, key: OpId, result: &Result<()>) -> bool {
        let Receive { pattern, role, .. } = self.receives[key];
        let has_gone = matches!(
            result,
            Err(Error::PeerLost { .. } | Error::PeerClosed { .. } | Error::Closed)
        );
        has_gone && self.is_listener() && pattern.source.is_none() && role == ReceiveKind::Receive
    }

    /// As [`step_receive`](Self::step_receive), for a receive that was posted with a buffer.
    pub fn step_owned_receive(&mut self, key: OpId) -> Option<(Result<Status>, Owned)> {
        let slot = self.receives[key].buffer?;
        let mut buffer = self.take_unless_lent(key, slot)?;
        let Some(result) = self.step_receive(key, &mut buffer) else {
            self.buffers[slot] = Some(buffer);
            return None;
        };
        self.buffers.remove(slot);
        Some((result, buffer))
    }

    /// Ends the receive of a future that has been dropped, and passes its message on.
    pub fn cancel_receive(&mut self, key: OpId) {
        let slot = self.leave_queue(key);
        let buffer = self.receives.remove(key).buffer.and_then(|slot| self.buffers.remove(slot));
        self.discard(buffer);
        let Some(slot) = slot else { return };
        let message = &self.messages[slot];
        if self.links[message.envelope.source.index()].is_hung_up {
            self.free_message(slot);
            return;
        }
        self.restart_transfer(slot);
        self.give_back(slot);
    }

    /// Has a long message start again from its first byte, for another receive.
    pub(super) fn restart_transfer(&mut self, slot: usize) {
        let message = &self.messages[slot];
        if let Body::Announced(send) = message.body
            && let Some(transfer) = self.transfers.get_mut(&(message.envelope.source, send))
        {
            transfer.restart(&mut self.scratch);
        }
    }

    /// Fails a receive that is waiting. One that has a message drops it.
    pub(super) fn fail_receive(&mut self, key: OpId, error: Error) {
        if let Some(slot) = self.leave_queue(key) {
            self.free_message(slot);
        }
        self.receives[key].stage = Stage::Failed(Box::new(error));
        self.waiters.notify(self.receives[key].owner);
    }

    /// Takes a receive out of whatever queue it is in. Returns the message that it holds.
    fn leave_queue(&mut self, key: OpId) -> Option<usize> {
        let Receive { pattern, role, order, .. } = self.receives[key];
        match self.receives[key].stage {
            Stage::Displaced => self.posted.remove_displaced(order),
            Stage::Waiting if role == ReceiveKind::Probe => self.probes.remove(pattern, key.slot()),
            Stage::Waiting => self.posted.remove(pattern, key.slot()),
            Stage::Matched(slot) => {
                self.unstall_receive(key, self.messages[slot].envelope.source);
                return Some(slot);
            }
            Stage::Done(_) | Stage::Failed(_) => {}
        }
        None
    }
}
