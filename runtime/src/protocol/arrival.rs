//! Messages that have arrived, until a receive has finished with them.

use super::credit::Credit;
use super::data::{Appetite, Recipient};
use super::effects::log;
use super::envelope::{Context, Envelope, Lane, Pattern};
use super::frame::{Control, MatchHeader, Offer, Violation};
use super::receive::Stage;
use super::scratch::Payload;
use super::table::OpId;
use super::transfer::Transfer;
use super::{Core, Job, Receipt};
use crate::peer::PeerId;
use crate::{Error, Status};

const OVERDRAWN: Violation = Violation("a message that it had no credit for");
const INTRUDING: Violation = Violation("a message for a communicator that it is no member of");

pub(super) struct Message {
    pub envelope: Envelope,
    pub status: Status,
    /// Its place among all arrivals, to which a dropped receive returns it.
    pub order: u64,
    /// The receive that has matched it. Without one it is in the unexpected queue.
    pub receive: Option<OpId>,
    pub body: Body,
}

pub(super) enum Body {
    Eager(Payload),
    /// The sender's name for it, under which its transfer is kept.
    Announced(OpId),
    /// It had been consumed, and has been [put back](Core::put_back). Its sender has long had its credit.
    Returned(Result<Vec<u8>, Box<Error>>),
}

impl Message {
    fn cost(&self) -> Credit {
        match self.body {
            Body::Eager(_) => Credit::eager(self.status.len()),
            Body::Announced(_) | Body::Returned(_) => Credit::HEADER,
        }
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        source: PeerId,
        label: MatchHeader,
        payload: &[u8],
        sink: &mut (impl Recipient + ?Sized),
    ) -> Result<(), Violation> {
        let Some((envelope, status)) =
            self.admit(source, label, payload.len(), Credit::eager(payload.len()))?
        else {
            self.return_credit(source, label.context.lane());
            return Ok(());
        };
        if self.is_nothing_queued() && sink.intercept(envelope, status, payload) {
            self.waiters.stir(true);
        } else {
            self.match_eager(envelope, status, payload, sink);
        }
        self.return_credit(source, label.context.lane());
        Ok(())
    }

    /// Whether a receive would be the first in its queue, and so would the next message.
    #[inline]
    pub fn is_nothing_queued(&self) -> bool {
        self.posted.is_empty() && self.unexpected.is_empty() && !self.has_had_trouble
    }

    #[inline]
    fn match_eager(
        &mut self,
        envelope: Envelope,
        status: Status,
        payload: &[u8],
        sink: &mut (impl Recipient + ?Sized),
    ) {
        self.rematch_displaced();
        let receive = self.posted.take(envelope).map(|slot| self.receives.key_at(slot));
        if let Some(key) = receive
            && let receive = &mut self.receives[key]
            && self.waiters.is_current(receive.owner)
            && let Some(into) = sink.destination(receive.owner.member)
            && into.prepare(&status).is_ok()
        {
            let member = receive.owner.member;
            into.unpack(0, payload);
            self.receives.discard(key);
            let receipt = Receipt { status, order: self.next_order() };
            self.waiters.stir(sink.received(member, receipt) == Appetite::Step);
        } else {
            let body = Body::Eager(Payload::copy(payload, &mut self.scratch));
            let slot = self.keep(envelope, status, body);
            self.place(slot, receive);
        }
    }

    pub(super) fn on_announce(
        &mut self,
        source: PeerId,
        label: MatchHeader,
        send: OpId,
        len: usize,
        offer: Option<Offer>,
    ) -> Result<(), Violation> {
        if self.transfers.get_mut(&(source, send)).is_some() {
            return Err(Violation("the same announcement twice"));
        }
        if let Some((envelope, status)) = self.admit(source, label, len, Credit::HEADER)? {
            let link = &mut self.links[source.index()];
            link.stats.rendezvous_received += 1;
            log!(self, TRACE, peer = link.number, tag = label.tag, len = len; "announcement received");
            self.rematch_displaced();
            let slot = self.keep(envelope, status, Body::Announced(send));
            self.transfers.insert((source, send), Transfer::new(slot, len, offer));
            self.rematch(slot);
        } else if self.takes_messages_from(source) && label.context.lane() == Lane::User {
            // It is of a stream that has been dropped.
            self.queue_control(source, Control::Ack { send });
        }
        self.return_credit(source, label.context.lane());
        Ok(())
    }

    #[inline(always)]
    fn takes_messages_from(&self, source: PeerId) -> bool {
        self.closing.is_none() && !self.links[source.index()].is_hung_up
    }

    /// Takes the sender's credit for a message. It is dropped if the endpoint or the link is closing, if it is of a
    /// collective that this rank disagrees about, or if it is of a stream that has been dropped.
    #[inline(always)]
    fn admit(
        &mut self,
        source: PeerId,
        label: MatchHeader,
        len: usize,
        cost: Credit,
    ) -> Result<Option<(Envelope, Status)>, Violation> {
        let (MatchHeader { context, tag, signature, .. }, link) =
            (label, &mut self.links[source.index()]);
        if !link.lane(context.lane()).ledger.spend(cost) {
            return Err(OVERDRAWN);
        }
        link.count_received(len);
        let has_streams = link.streams.is_some();
        let rank = match context {
            Context::WORLD => link.number as usize,
            _ => self.rank_in(context, source).ok_or(INTRUDING)?,
        };
        let envelope = Envelope { context, source, tag };
        let is_wanted = self.takes_messages_from(source)
            && match context.lane() {
                Lane::Internal => self.vet(context, source, label.stamp()),
                _ => !has_streams || self.screen_for_streams(envelope, signature),
            };
        Ok(is_wanted.then_some((envelope, Status::new(rank, tag, len, signature))))
    }

    pub(super) fn keep(&mut self, envelope: Envelope, status: Status, body: Body) -> usize {
        let order = self.next_order();
        self.links[envelope.source.index()].messages += 1;
        self.messages.insert(Message { envelope, status, order, receive: None, body })
    }

    /// Gives a message to the oldest receive that accepts it, or else its place in the queue.
    pub(super) fn rematch(&mut self, slot: usize) {
        let receive = self.posted.take(self.messages[slot].envelope);
        self.place(slot, receive.map(|slot| self.receives.key_at(slot)));
    }

    fn place(&mut self, slot: usize, receive: Option<OpId>) {
        if let Some(key) = receive {
            return self.hand_to(key, slot);
        }
        self.queue_message(slot);
        let Message { envelope, status, .. } = self.messages[slot];
        if envelope.context != Context::WORLD
            && !self.scopes.contains_key(&envelope.context.scope())
        {
            return self.decline(slot);
        }
        while let Some(probe) = self.probes.take(envelope) {
            let key = self.receives.key_at(probe);
            self.receives[key].stage = Stage::Done(status);
            self.waiters.notify(self.receives[key].owner);
        }
    }

    /// Matches a receive and a message, neither of which is in a queue.
    #[inline]
    pub(super) fn hand_to(&mut self, key: OpId, slot: usize) {
        self.messages[slot].receive = Some(key);
        self.receives[key].stage = Stage::Matched(slot);
        self.note_match(key, slot);
        self.rouse(Job::Receive(key));
    }

    /// Puts a message in its place in the unexpected queue, where it takes up credit.
    #[inline]
    pub(super) fn queue_message(&mut self, slot: usize) {
        let message = &mut self.messages[slot];
        let Message { envelope, order, .. } = *message;
        message.receive = None;
        let lane = self.links[envelope.source.index()].lane(envelope.context.lane());
        lane.ledger.hold(message.cost());
        self.unexpected.insert(envelope, slot, order);
    }

    /// Takes a message out of the unexpected queue, which frees its credit.
    pub(super) fn unqueue_message(&mut self, slot: usize) {
        let message = &self.messages[slot];
        let (source, lane) = (message.envelope.source, message.envelope.context.lane());
        self.unexpected.remove(slot);
        self.links[source.index()].lane(lane).ledger.release(message.cost());
        self.return_credit(source, lane);
    }

    #[inline(always)]
    pub(super) fn return_credit(&mut self, peer: PeerId, lane: Lane) {
        if let Some(credit) = self.links[peer.index()].lane(lane).ledger.lend() {
            self.queue_control(peer, Control::Credit { lane, credit });
        }
    }

    /// Frees a message that is in no queue. Returns its sender's name for it, if it was announced.
    pub(super) fn free_message(&mut self, slot: usize) -> Option<OpId> {
        let message = self.messages.remove(slot);
        let link = &mut self.links[message.envelope.source.index()];
        link.messages -= 1;
        if link.has_ended() {
            self.vacate(message.envelope.source);
        }
        match message.body {
            Body::Eager(payload) => {
                payload.recycle(&mut self.scratch);
                None
            }
            Body::Returned(_) => None,
            Body::Announced(send) => {
                if let Some(mut transfer) = self.transfers.remove(&(message.envelope.source, send))
                {
                    transfer.restart(&mut self.scratch);
                }
                Some(send)
            }
        }
    }

    /// Frees the unexpected messages of a scope in which nothing will be received any more.
    pub(super) fn decline_messages(&mut self, scope: Context) {
        for slot in self.unmatched(|envelope| envelope.context.scope() == scope) {
            self.decline(slot);
        }
    }

    /// Frees the unexpected messages of a link that is closing, which is answer enough for their sender.
    pub(super) fn drop_messages_from(&mut self, peer: PeerId) {
        let sent_by_it = Pattern { context: Context::WORLD, source: Some(peer), tag: None };
        while self.links[peer.index()].messages > 0
            && let Some(slot) = self.first_unexpected(sent_by_it)
        {
            self.unqueue_message(slot);
            self.free_message(slot);
        }
        // Looking for notifications takes time in proportion to all messages.
        if self.links[peer.index()].lane(Lane::Notifications).ledger.held().messages > 0 {
            for slot in self.unmatched(|envelope| envelope.source == peer) {
                self.unqueue_message(slot);
                self.free_message(slot);
            }
        }
    }

    fn unmatched(&self, is_wanted: impl Fn(Envelope) -> bool) -> Vec<usize> {
        let unmatched = self.messages.iter().filter(|(_, message)| message.receive.is_none());
        unmatched.filter(|(_, message)| is_wanted(message.envelope)).map(|(slot, _)| slot).collect()
    }

    #[cold]
    fn decline(&mut self, slot: usize) {
        let source = self.messages[slot].envelope.source;
        self.unqueue_message(slot);
        if let Some(send) = self.free_message(slot) {
            self.queue_after_reads(source, Control::Decline { send });
        }
    }

    /// Forgets an announced message whose send has been dropped.
    pub(super) fn on_cancel(&mut self, peer: PeerId, send: OpId, needs_ack: bool) {
        if let Some(slot) = self.transfers.get_mut(&(peer, send)).map(|transfer| transfer.message) {
            if let Some(receive) = self.messages[slot].receive {
                // More may follow, and the receives that they displace are best matched again once.
                let (was_stirred, fuel) = (self.waiters.is_stirred(), self.fuel);
                self.seek_again(receive, slot);
                self.waiters.defer_step(was_stirred);
                self.fuel = fuel;
            } else {
                self.unqueue_message(slot);
                self.free_message(slot);
            }
        }
        if needs_ack {
            self.queue_after_reads(peer, Control::Ack { send });
        }
    }
}
