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
        if let Message { status, body: MessageBody::Eager(ref payload), .. } = self.messages[slot]
            && recipient.intercept(status, payload.bytes())
        {
            cx.budget.spend_frame(status.len());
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
                && !self.has_displaced()
                && self.first_unexpected(pattern).is_none()
                && !self.posted.accepts(envelope)
        }) && recipient.intercept(status, payload)
    }

    /// Whether the next message from `peer` that `pattern` accepts is sure to be for no posted receive and no dropped
    /// stream. Asking before the message has come keeps the answer out of its latency.
    #[inline(always)]
    pub fn may_bypass(&mut self, source: PeerId, Pattern { context, tag, .. }: Pattern) -> bool {
        let is_unclaimed = match tag {
            Some(tag) => !self.posted.accepts(Envelope { context, source, tag }),
            None => self.posted.is_empty(),
        };
        is_unclaimed && self.streams.get(source).is_none_or(|it| it.dropped.is_empty())
    }

    /// The fast path: shows `recipient` the next frame from `peer`, if `pattern` accepts it. Anything unusual is left
    /// for the general path. Returns `true` if no frame came.
    #[inline(always)]
    pub fn poll_peer(
        &self,
        cx: &mut Cx,
        (peer, pattern): (PeerId, Pattern),
        may_wait: bool,
        recipient: &mut impl Recipient,
    ) -> bool {
        let Some(rank) = self.rank_in(cx, pattern.context, peer) else { return false };
        let intercept = |header: MatchHeader, body: &[u8]| {
            let envelope = Envelope { context: header.context, source: peer, tag: header.tag };
            let status = Status::new(rank, header.tag, body.len(), header.signature);
            pattern.accepts(envelope)
                && recipient.may_intercept(header)
                && recipient.intercept(status, body)
        };
        cx.links.poll_peer(&mut cx.budget, peer, pattern.context.lane(), may_wait, intercept)
    }
}
