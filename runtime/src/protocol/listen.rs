//! The shortest way for a short message: from one peer's link straight into a receive that has no record.
//!
//! Whatever can be worked out is, before the wait begins. Anything unusual is left where it is, for the
//! [general way](super::events) to deal with.

use super::Core;
use super::credit::Credit;
use super::data::Recipient;
use super::envelope::{Context, Envelope};
use super::frame::MatchHeader;
use crate::Status;
use crate::peer::PeerId;

/// Once in so many waits the other links are looked at first, so that one busy peer starves none.
const LISTENS_PER_DRAIN: u8 = 8;

impl Core {
    /// Whether messages to and from `peer` can take the shortest way.
    #[inline(always)]
    pub fn is_near(&self, peer: PeerId) -> bool {
        self.links
            .get(peer)
            .is_some_and(|link| link.can_listen && link.is_made() && link.refusal.is_none())
    }

    /// Gives `sink` a brief chance to [intercept](Recipient::intercept) the next message from `peer` in `context`.
    /// Returns `true` if it has waited in vain.
    #[inline(always)]
    pub fn listen_to(&mut self, peer: PeerId, context: Context, sink: &mut impl Recipient) -> bool {
        let is_first = self.posted.is_empty() && self.unexpected.is_empty();
        if !is_first || self.has_work() || self.full_links > 0 || !self.is_near(peer) {
            return false;
        }
        if self.links[peer.index()].streams.as_ref().is_some_and(|streams| streams.discards_any()) {
            return false;
        }
        self.listens = self.listens.wrapping_add(1);
        if self.listens.is_multiple_of(LISTENS_PER_DRAIN) && self.drain_aside(sink) {
            return false;
        }
        let rank = match context {
            Context::WORLD => Some(self.links[peer.index()].number as usize),
            _ => self.rank_in(context, peer),
        };
        let Some(rank) = rank else { return false };
        // Submitting to this transport can wait, and by then need not wait for the frame to have left.
        if self.unsubmitted & !(1 << self.links[peer.index()].transport) != 0 {
            self.submit();
        }

        let link = &mut self.links[peer.index()];
        let (ledger, mut len) = (&mut link.lanes[context.lane() as usize].ledger, 0);
        let heard = self.transports[link.transport].poll_peer(peer, &mut |&header, body| {
            let Some(label) = MatchHeader::of_eager(header) else { return false };
            let envelope = Envelope { context: label.context, source: peer, tag: label.tag };
            len = body.len();
            let status = Status::new(rank, label.tag, len, label.signature);
            ledger.covers(Credit::eager(len))
                && sink.may_intercept(label)
                && sink.intercept(envelope, status, body)
        });
        if heard == Some(true) {
            ledger.spend(Credit::eager(len));
            link.count_received(len);
            self.burn(len);
            self.return_credit(peer, context.lane());
        }
        heard.is_none()
    }

    #[inline(never)]
    fn drain_aside(&mut self, sink: &mut impl Recipient) -> bool {
        self.drain(sink)
    }
}
