//! Receives that are never posted: a short message goes to the future that is being polled, without a record of either.
//!
//! That is right whenever the two would have matched: no earlier receive accepts the message, and no earlier message
//! suits the receive. Receives and messages with other tags do not matter.

use super::Receiver;
use super::arrival::{Arrival, Message, MessageBody};
use crate::Status;
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Recipient};
use crate::protocol::wire::{Envelope, MatchHeader, Pattern};

impl Receiver {
    /// Shows `recipient` the oldest unexpected message that `pattern` accepts, if that is a short one. Returns `false`
    /// if the receive is free to wait for the next message instead.
    #[inline(always)]
    pub fn offer_unexpected(
        &mut self,
        cx: &mut Cx,
        pattern: Pattern,
        recipient: &mut impl Recipient,
    ) -> bool {
        self.has_displaced()
            || self.first_unexpected(pattern).map(|slot| self.offer(cx, slot, recipient)).is_some()
    }

    #[inline(never)]
    fn offer(&mut self, cx: &mut Cx, slot: usize, recipient: &mut dyn Recipient) {
        if let Message { status, envelope, order, body: MessageBody::Eager(ref payload), .. } =
            self.messages[slot]
            && recipient.intercept(status, payload.bytes())
        {
            cx.budget.spend_frame(status.len());
            cx.trace_taken(slot, envelope);
            self.note_taken(envelope, order, None);
            self.drop_unexpected(cx, slot);
        }
    }

    /// Shows `recipient` a message that has just arrived, if the two match. Returns whether it has consumed it.
    #[inline(always)]
    pub(super) fn offer_arrival(
        &mut self,
        Arrival { envelope, status }: Arrival,
        payload: &[u8],
        recipient: &mut (impl Recipient + ?Sized),
    ) -> bool {
        recipient.unposted().is_some_and(|pattern| {
            pattern.accepts(envelope)
                && !self.is_dropped(envelope.context)
                && !self.has_displaced()
                && !self.gathering.blocks(envelope.source)
                && !self.gathering.may_hold(envelope.source)
                && self.first_unexpected(pattern).is_none()
                && !self.posted.accepts(envelope)
        }) && recipient.intercept(status, payload)
    }

    /// Whether the next message from `source` that `pattern` accepts may be for no posted receive, and is for no dropped
    /// stream. For an exact tag the answer is certain, and asking before the message has come keeps it out of the latency.
    #[inline(always)]
    pub fn may_bypass(&mut self, source: PeerId, Pattern { context, tags, .. }: Pattern) -> bool {
        tags.only().is_none_or(|tag| !self.posted.accepts(Envelope { context, source, tag }))
            && self.streams.get(source).is_none_or(|it| it.dropped.is_empty())
            && !self.gathering.may_hold(source)
    }

    /// The fast path: shows `recipient` the next frame from `peer`, if `pattern` accepts it. Anything unusual is left
    /// for the general path. Returns `true` if no frame came.
    #[inline(always)]
    pub fn poll_peer(
        &mut self,
        cx: &mut Cx,
        (peer, pattern): (PeerId, Pattern),
        waits: usize,
        recipient: &mut impl Recipient,
    ) -> bool {
        let Some(rank) = self.rank_in(cx, pattern.context, peer) else { return false };
        if cx.is_revoked(pattern.context) || self.is_dropped(pattern.context) {
            return false;
        }
        let intercept = |header: MatchHeader, body: &[u8]| {
            let envelope = Envelope { context: header.context, source: peer, tag: header.tag };
            let status = Status::new(rank, header.tag, body.len(), header.signature);
            pattern.accepts(envelope)
                && (pattern.tags.only().is_some() || !self.posted.accepts(envelope))
                && recipient.may_intercept(header)
                && recipient.intercept(status, body)
        };
        let is_taken =
            cx.links.poll_peer(&mut cx.budget, peer, pattern.context.lane(), waits, intercept);
        if is_taken == Some(true) {
            cx.trace_received(peer, pattern.context);
        }
        is_taken.is_none()
    }
}
