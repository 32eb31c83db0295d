//! For tests: a count of everything that an endpoint holds, to show that it has all come back.

use super::Core;
use crate::peer::PeerId;
use crate::protocol::link::{Link, Role};
use crate::protocol::wire::{Credit, Lane};
use crate::transport::Header;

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
    /// For each peer whose link has come up, and each lane, the messages and bytes that may still be sent to it.
    pub credit: Vec<Option<[(usize, usize); 3]>>,
    /// For the same, the credit that the peer is thought to have.
    pub lent: Vec<Option<[(usize, usize); 3]>>,
}

impl Audit {
    pub(crate) fn of(core: &Core) -> Self {
        let Core { cx, sender, receiver, origin, target, contexts, connector, connections, .. } =
            core;
        let links = || cx.links.peers().map(|peer| &cx.links[peer]);
        let ids = if cx.links.role() == Role::Listener { links().len() } else { cx.links.size() };
        let up =
            || (0..ids as u32).map(|id| cx.links.get(PeerId(id)).filter(|it| it.has_connected()));
        let by_lane = |get: fn(&Link, Lane) -> Credit| {
            let pairs =
                |link| Lane::ALL.map(|lane| get(link, lane)).map(|it| (it.messages, it.bytes));
            up().map(|link| link.map(pairs)).collect()
        };
        let (receives, messages) = receiver.records();
        let counted: usize = links().map(Link::messages).sum();
        assert_eq!(counted, messages, "the links have lost count of their messages");
        let shared = cx.waiters.records()
            + cx.scratch.records()
            + cx.ordered_transfers()
            + cx.unpolled.len()
            + links().map(Link::stalled).sum::<usize>();
        let one_sided = origin.records() + target.records();
        Self {
            records: shared
                + sender.records()
                + receives
                + one_sided
                + contexts.records()
                + core.agreements.records()
                + connector.pending(),
            messages,
            unexpected_bytes: up().flatten().map(|link| link.unexpected().bytes).sum(),
            connections: connections.clients(),
            buffered_bytes: sender.buffered_bytes(),
            credit: by_lane(|link, lane| link.queue(lane).credit()),
            lent: by_lane(|link, lane| link.receive_credit(lane).lent()),
        }
    }

    #[cfg(test)]
    pub(crate) fn has_link(core: &Core, peer: PeerId) -> bool {
        core.cx.links.get(peer).is_some()
    }

    /// Sends what the protocol never would. Returns `false` if there is no room, or the peer has gone.
    pub(crate) fn send_frame(
        Core { cx, .. }: &mut Core,
        peer: PeerId,
        header: Header,
        body: &[u8],
    ) -> bool {
        !cx.links.has_gone(peer) && cx.links.send_bytes(&mut cx.budget, peer, header, body)
    }

    /// Whether this rank can read the ordinary memory of `peer`, as far as is known.
    #[cfg(feature = "test-hooks")]
    pub(crate) fn can_read_heap(Core { cx, .. }: &mut Core, peer: PeerId) -> bool {
        cx.links.has_connected(peer)
            && !cx.links.has_gone(peer)
            && cx.links.transport(peer).direct().is_some_and(|direct| direct.reads_heap(peer))
    }
}
