//! A count of everything that an endpoint holds, with which tests show that it has all come back.

use super::Core;
use crate::peer::PeerId;

/// What an endpoint holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Audit {
    /// Futures, operations, buffers and windows.
    pub records: usize,
    /// Messages that have arrived and not been received.
    pub messages: usize,
    /// The memory of those messages' payloads.
    pub unexpected_bytes: usize,
    /// The connections that a listener has not forgotten.
    pub connections: usize,
    /// The budget that buffered sends have taken.
    pub buffered_bytes: usize,
    /// For each peer whose link is made, and each lane, the messages and bytes that may still be sent to it.
    pub credit: Vec<Option<[(usize, usize); 3]>>,
    /// For each peer whose link is made, and each lane, the credit that it is thought to have.
    pub lent: Vec<Option<[(usize, usize); 3]>>,
}

impl Core {
    /// Sends what the protocol never would.
    #[cfg(feature = "test-hooks")]
    pub fn send_frame(&mut self, peer: PeerId, header: [u64; 3], body: &[u8]) -> bool {
        !self.has_gone(peer)
            && self.transmit(peer, header, body.len(), &mut |b| b.copy_from_slice(body))
    }

    pub fn audit(&self) -> Audit {
        let pair = |credit: super::Credit| (credit.messages, credit.bytes);
        let links = || self.peers().map(|peer| &self.links[peer.index()]);
        let made = |rank| self.links.get(PeerId(rank as u32)).filter(|link| link.is_made());
        let ids = if self.is_listener() { self.links.len() } else { self.links.ranks() };
        let lanes = || (0..ids).map(|rank| Some(made(rank)?.lanes.each_ref()));
        let operations =
            self.sends.len() + self.receives.len() + self.accesses.len() + self.lots.len();
        let memory = self.buffers.len() + self.lent.len() + self.parts.len();
        let memory = memory + self.scratch.wide_inflows + self.choices.len();
        let stalled: usize =
            links().map(|link| link.stalled.len() + link.announced + link.watchers.len()).sum();
        let orders = links().map(|link| {
            link.outbound.as_ref().map_or(0, |outbound| outbound.held())
                + link.inbound.as_ref().map_or(0, |inbound| inbound.held())
        });
        let orders = orders.sum::<usize>() + self.queued_orders + self.batched;
        let counted: usize = links().map(|link| link.messages).sum();
        assert_eq!(counted, self.messages.len(), "the links have lost count of their messages");
        Audit {
            records: self.waiters.len() + self.dials.len() + operations + memory + stalled + orders,
            messages: self.messages.len(),
            unexpected_bytes: lanes().flatten().flatten().map(|l| l.ledger.held().bytes).sum(),
            connections: self.count_connections(),
            buffered_bytes: self.buffered_bytes,
            credit: lanes().map(|lanes| Some(lanes?.map(|lane| pair(lane.credit)))).collect(),
            lent: lanes().map(|lanes| Some(lanes?.map(|l| pair(l.ledger.lent())))).collect(),
        }
    }
}
