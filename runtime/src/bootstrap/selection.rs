//! Which transports a rank opens, and which of them each of its pairs has in common.

use telpher_memory::Allocator;

use super::endpoint_info::{EndpointInfo, NetworkAddresses, Report, TransportAddress};
use super::site::LocalMachine;
use super::world::to_itself;
use crate::config::Settings;
use crate::network::Reach;
use crate::peer::PeerId;
use crate::transport::directory::{Column, Directory, Listing};
use crate::transport::open::{KINDS, Peers, cause_of, open};
use crate::transport::{Identity, Transport};
use crate::{Error, Result, TransportKind};

/// A rank's transports, while it opens them.
pub(super) struct TransportSelection<'a> {
    identity: Identity,
    pub settings: Settings,
    local: &'a LocalMachine,
    /// Empty until the first exchange.
    pub infos: Vec<EndpointInfo>,
    pub allocator: Allocator,
    pub transports: Vec<Box<dyn Transport>>,
    /// For each of [`KINDS`] so far, its index in `transports`, or why it is not open.
    outcomes: Vec<Result<usize, String>>,
}

impl<'a> TransportSelection<'a> {
    pub fn new(identity: Identity, settings: &Settings, local: &'a LocalMachine) -> Self {
        Self {
            identity,
            settings: settings.clone(),
            local,
            infos: Vec::new(),
            allocator: Allocator::new(),
            transports: to_itself(identity.me, settings),
            outcomes: Vec::new(),
        }
    }

    fn own(&self) -> &EndpointInfo {
        &self.infos[self.identity.me.index()]
    }

    pub fn others(&self) -> impl Iterator<Item = &EndpointInfo> {
        let me = self.identity.me.index();
        self.infos.iter().take(me).chain(self.infos.iter().skip(me + 1))
    }

    pub fn shares_memory_with(&self, other: &EndpointInfo) -> bool {
        other.site == self.own().site && other.shm.is_ok() && self.own().shm.is_ok()
    }

    /// Opens the next of [`KINDS`] if it has been asked for, or if it `may_be_needed` and some other rank will have it.
    pub fn open(&mut self, kind: TransportKind, may_be_needed: bool) -> TransportAddress {
        let has_users = || match kind {
            TransportKind::Shm => self.identity.ranks > 1,
            _ => self.others().any(|info| info.accepts(kind)),
        };
        let opened = match self.settings.transport {
            Some(named) if named != kind => Err(format!("the transport is set to {named}")),
            None if !has_users() => Err("no other rank would use it".to_owned()),
            None if !may_be_needed => Err("it is not opened where memory can be shared".to_owned()),
            _ => self.open_transport(kind).map_err(cause_of),
        };
        let address = opened.as_deref().map(&self.local.address_of).map_err(String::clone);
        self.outcomes.push(address.clone().map(|_| self.transports.len()));
        self.transports.extend(opened);
        address
    }

    fn open_transport(&self, kind: TransportKind) -> Result<Box<dyn Transport>> {
        let is_local = self.others().all(|info| info.site == self.own().site);
        let peers = Peers::Ranks(if is_local { Reach::Loopback } else { Reach::Network });
        open(kind, self.identity, peers, &self.settings, &self.allocator)
    }

    /// Lists every rank's addresses. It fails, on all ranks alike, if some rank lacks the transport that it has named.
    pub fn directory(&self, addresses: &[NetworkAddresses]) -> Result<Directory> {
        let Identity { me, ranks, .. } = self.identity;
        let mut columns = Vec::new();
        for (column, (kind, own)) in KINDS.into_iter().zip(&self.outcomes).enumerate() {
            let opened = |rank: usize| match column.checked_sub(1) {
                Some(place) => &addresses[rank].addresses[place],
                None => &self.infos[rank].shm,
            };
            for rank in std::iter::once(me.index()).chain(0..self.infos.len()) {
                if self.infos[rank].transport() == Some(kind)
                    && let Err(cause) = opened(rank)
                {
                    let is_me = rank == me.index();
                    let place = if is_me { String::new() } else { format!("on rank {rank}, ") };
                    return Err(Error::Transport { transport: kind, cause: place + cause });
                }
            }
            let listing = |(rank, info): (usize, &EndpointInfo)| match (kind, opened(rank)) {
                (TransportKind::Shm, _) if info.site != self.own().site => Listing::Elsewhere,
                (_, Ok(address)) => Listing::At(address),
                (_, Err(cause)) => Listing::Absent(cause),
            };
            let listings = self.infos.iter().enumerate().map(listing);
            columns.push(Column::new(kind, own.clone(), listings));
        }
        Ok(Directory { me, ranks, columns })
    }

    /// Reports the problems that the directory shows without any link being tried.
    pub fn survey(&self, directory: &Directory) -> Report {
        let (me, mut report) = (self.identity.me, Report::default());
        for (peer, info) in (0..).map(PeerId).zip(&self.infos).filter(|(peer, _)| *peer != me) {
            let routes = || (0..KINDS.len()).map(|column| directory.look_up(column, peer));
            if report.failure.is_none() && routes().all(|route| route.is_err()) {
                let causes = KINDS.into_iter().zip(routes().filter_map(Result::err));
                let causes: Vec<_> = causes
                    .filter(|&(kind, _)| info.accepts(kind) && self.own().accepts(kind))
                    .map(|(kind, why)| format!("over {kind}, {why}"))
                    .collect();
                report.failure = Some(unreachable(me, peer, &causes.join("; ")));
            }
            // A user who names a transport needs no warning of an unused device.
            let is_auto = info.transport().or(self.own().transport()).is_none();
            let is_far = info.site.machine != self.own().site.machine;
            if let (Some(device), None) = (&self.local.rdma_device, &report.unused_device)
                && is_auto
                && is_far
                && let Some((_, Err(why))) =
                    KINDS.into_iter().zip(routes()).find(|(kind, _)| *kind == TransportKind::Rdma)
            {
                let pair = format!("rank {} has {device}, and reaches rank {}", me.0, peer.0);
                report.unused_device = Some(format!("{pair} over tcp: {why}"));
            }
        }
        report
    }
}

pub(super) fn unreachable(from: PeerId, to: PeerId, cause: &str) -> String {
    format!("rank {} cannot reach rank {}: {cause}", from.0, to.0)
}
