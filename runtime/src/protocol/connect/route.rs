//! Which transport carries a link, and why no better one does.

use super::Connector;
use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::link::Links;
use crate::warning::unused_device;
use crate::{Route, TransportKind};

impl Connector {
    /// The transport of the link to `peer`, if that has ever come up.
    pub fn transport_kind(&self, links: &Links, peer: PeerId) -> Option<TransportKind> {
        let transport = links.get(peer)?.transport()?;
        let column = self.directory.columns.iter().find(|c| c.transport() == Some(transport));
        Some(column.map_or(TransportKind::InProcess, |column| column.kind))
    }

    /// The same for two ranks, with the reasons for it.
    pub fn route(&self, links: &Links, peer: PeerId) -> Option<Route> {
        let transport = self.transport_kind(links, peer)?;
        let is_better = |(kind, _): &(_, _)| *kind != transport && peer != links.me();
        let why = |(kind, why): (_, Option<String>)| {
            (kind, why.unwrap_or_else(|| format!("rank {} tried it first, and failed", peer.0)))
        };
        let passed_over = self.obstacles(peer).take_while(is_better).map(why).collect();
        Some(Route { transport, passed_over })
    }

    /// Why no transport reaches `peer`.
    pub fn why_unreachable(&self, links: &Links, peer: PeerId) -> String {
        if links[peer].is_connection() {
            let last = self.failures.get(&peer).and_then(|failures| failures.last());
            return last.map(|(_, cause)| cause.clone()).unwrap_or_default();
        }
        let why = |(kind, why): (_, Option<_>)| Some(format!("; over {kind}, {}", why?));
        format!("it cannot be reached{}", self.obstacles(peer).filter_map(why).collect::<String>())
    }

    /// Each of the job's transports, with the reason why it does not reach `peer` if this side knows one.
    fn obstacles(&self, peer: PeerId) -> impl Iterator<Item = (TransportKind, Option<String>)> {
        self.directory.columns.iter().enumerate().map(move |(index, column)| {
            let failure = || self.failure(peer, column.transport()?).cloned();
            (column.kind, self.directory.look_up(index, peer).err().or_else(failure))
        })
    }

    fn failure(&self, peer: PeerId, transport: usize) -> Option<&String> {
        self.failures.get(&peer)?.iter().find(|(it, _)| *it == transport).map(|(_, cause)| cause)
    }

    /// The reason, if this side has tried RDMA for the link to `peer` and has fallen back on a slower transport.
    pub fn why_rdma_failed(&self, links: &Links, peer: PeerId) -> Option<String> {
        let rdma =
            self.directory.columns.iter().find(|c| c.kind == TransportKind::Rdma)?.transport()?;
        let cause = self.failure(peer, rdma)?;
        let kind =
            self.transport_kind(links, peer).filter(|_| links[peer].transport() > Some(rdma))?;
        Some(format!("rank {} reaches rank {} over {kind}: {cause}", links.me().0, peer.0))
    }

    pub fn warn_of_next_fallback(&mut self) {
        self.warns_of_fallback = true;
    }

    /// Gives that warning, if the link that has just come up calls for it.
    pub fn check_fallback(&mut self, cx: &mut Cx, peer: PeerId) {
        if self.warns_of_fallback
            && let Some(why) = self.why_rdma_failed(&cx.links, peer)
        {
            self.warns_of_fallback = false;
            cx.effects.warn(unused_device(&why));
        }
    }
}
