//! Which transport carries a link, and why no better one does.

use super::Core;
use crate::peer::PeerId;
use crate::{Result, Route, TransportKind};

impl Core {
    /// The route of the link to `peer`, or why it will never have one, once that is settled.
    pub fn step_link(&self, peer: PeerId) -> Option<Result<Route>> {
        self.route(peer).map(Ok).or_else(|| self.refusal(peer).err().map(Err))
    }

    /// The transport of the link to `peer`, if one has ever been made.
    pub fn transport_kind(&self, peer: PeerId) -> Option<TransportKind> {
        let transport = self.links.get(peer).filter(|link| link.is_made())?.transport;
        let column = self.directory.columns.iter().find(|c| c.transport() == Some(transport));
        Some(column.map_or(TransportKind::InProcess, |column| column.kind))
    }

    /// The same, with the reasons for it.
    pub(super) fn route(&self, peer: PeerId) -> Option<Route> {
        let transport = self.transport_kind(peer)?;
        if let Some(connection) = &self.links[peer.index()].connection {
            return Some(Route { transport, passed_over: connection.session.passed_over.clone() });
        }
        let is_better = |(kind, _): &(_, _)| *kind != transport && peer != self.me;
        let why = |(kind, why): (_, Option<String>)| {
            (kind, why.unwrap_or_else(|| format!("rank {} tried it first, and failed", peer.0)))
        };
        let passed_over = self.obstacles(peer).take_while(is_better).map(why).collect();
        Some(Route { transport, passed_over })
    }

    /// Each of the job's transports, with what this side knows to be in its way to `peer`.
    pub(super) fn obstacles(
        &self,
        peer: PeerId,
    ) -> impl Iterator<Item = (TransportKind, Option<String>)> {
        self.directory.columns.iter().enumerate().map(move |(index, column)| {
            let mut setbacks = self.links[peer.index()].setbacks.iter();
            let setback = setbacks.find(|(transport, _)| Some(*transport) == column.transport());
            let obstacle = self.directory.look_up(index, peer).err();
            (column.kind, obstacle.or_else(|| setback.map(|(_, cause)| cause.clone())))
        })
    }

    /// What to warn of, if this side has tried RDMA for the link to `peer` and settled for less.
    pub fn why_rdma_failed(&self, peer: PeerId) -> Option<String> {
        let rdma = self.directory.columns.iter().find(|c| c.kind == TransportKind::Rdma)?;
        let (rdma, link) = (rdma.transport()?, self.links.get(peer)?);
        let (_, cause) = link.setbacks.iter().find(|(transport, _)| *transport == rdma)?;
        let kind = self.transport_kind(peer).filter(|_| link.transport > rdma)?;
        Some(format!("rank {} reaches rank {} over {kind}: {cause}", self.me.0, peer.0))
    }
}
