//! The adapter for TCP.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::Waker;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use telpher_shm::Origin;
use telpher_tcp::{Endpoint, MAX_BODY, Options};

use super::{
    Event, Fill, Handler, Header, Identity, PeerId, Transport, TransportKind, WIRE_VERSION,
};
use crate::config::Settings;
use crate::network::{self, Reach};
use crate::{Config, Error, Result};

/// The least time between two warnings, so that a stranger cannot fill the job's log.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Tcp {
    endpoint: Endpoint,
    /// Where it listens.
    own: Vec<IpNet>,
    refusals: Refusals,
    /// A forked child that drops its handles tries to close the rank, and must not reach the sockets.
    origin: Origin,
}

#[derive(Default)]
struct Refusals {
    last_warning: Option<Instant>,
    unreported: u64,
}

impl Tcp {
    /// Starts to listen.
    pub fn open(identity: Identity, settings: &Settings, reach: Reach) -> Result<Self> {
        let own = settings.network.listening(reach).map_err(unusable)?;
        let options = Options {
            me: identity.me.0,
            peers: identity.ranks,
            key: identity.key.into(),
            version: WIRE_VERSION,
            addresses: own.iter().map(IpNet::addr).collect(),
            depth: settings.queue_depth,
            link_timeout: settings.link_timeout,
            connect_timeout: settings.start_timeout,
        };
        let endpoint = Endpoint::open(options).map_err(|cause| unusable(cause.to_string()))?;
        Ok(Self { endpoint, own, refusals: Refusals::default(), origin: Origin::here() })
    }

    /// The endpoint, unless it is a parent's.
    #[inline]
    fn own(&mut self) -> Option<&mut Endpoint> {
        (!self.origin.is_left_behind()).then_some(&mut self.endpoint)
    }
}

/// The addresses and limits that a job would find. It listens on nothing but loopback.
pub(crate) fn describe() -> Result<Vec<(String, String)>> {
    let settings = Config::default().resolve()?;
    let alone = Identity { me: PeerId(0), ranks: 1, key: [0; 16] };
    let loopback = Tcp::open(alone, &settings, Reach::Loopback)?.own[0].addr();
    let between_machines = settings.network.listening(Reach::Network).map_or_else(
        |cause| format!("none: {cause}"),
        |own| own.iter().map(IpNet::to_string).collect::<Vec<_>>().join(", "),
    );
    let facts = [
        ("address within a machine", loopback.to_string()),
        ("addresses between machines", between_machines),
        ("longest frame", format!("{} KiB", MAX_BODY >> 10)),
    ];
    Ok(facts.map(|(name, value)| (name.to_owned(), value)).into())
}

fn unusable(cause: String) -> Error {
    Error::Transport { transport: TransportKind::Tcp, cause }
}

impl Refusals {
    /// The warning to give for one more, if it is time for one.
    fn note(&mut self, PeerId(me): PeerId, refusal: &str, now: Instant) -> Option<String> {
        if self.last_warning.is_some_and(|last| now - last < WARNING_INTERVAL) {
            self.unreported += 1;
            return None;
        }
        self.last_warning = Some(now);
        Some(match std::mem::take(&mut self.unreported) {
            0 => format!("rank {me} {refusal}"),
            more => format!("rank {me} {refusal} (and {more} more since the last such warning)"),
        })
    }

    #[inline]
    fn translate(
        &mut self,
        peer: PeerId,
        event: telpher_tcp::Event<'_>,
        handler: Handler<'_>,
    ) -> ControlFlow<()> {
        handler(match event {
            telpher_tcp::Event::Connected => Event::Connected(peer),
            telpher_tcp::Event::Frame(header, body) => Event::Frame { peer, header, body },
            telpher_tcp::Event::Room => Event::Room(peer),
            telpher_tcp::Event::Lost(cause) => Event::Lost { peer, cause },
            telpher_tcp::Event::Refused(refusal) => {
                match self.note(peer, &refusal, Instant::now()) {
                    Some(warning) => Event::Warning(warning),
                    None => return ControlFlow::Continue(()),
                }
            }
        })
    }
}

impl Transport for Tcp {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn address(&self) -> Vec<u8> {
        let addresses = self.endpoint.addresses().iter().map(SocketAddr::to_string);
        addresses.collect::<Vec<_>>().join(" ").into_bytes()
    }

    fn connect(&mut self, peer: PeerId, address: &[u8]) {
        let address = String::from_utf8_lossy(address);
        let mut theirs = address.split(' ').filter_map(|address| address.parse().ok()).collect();
        network::order(&mut theirs, &self.own);
        if let Some(own) = self.own() {
            own.connect(peer.0, &theirs);
        }
    }

    fn max_body(&self, _peer: PeerId) -> usize {
        MAX_BODY
    }

    fn send(&mut self, peer: PeerId, header: Header, len: usize, fill: Fill<'_>) -> bool {
        self.own().is_some_and(|own| own.send(peer.0, header, len, fill))
    }

    fn submit(&mut self) {
        if let Some(own) = self.own() {
            own.submit();
        }
    }

    fn poll(&mut self, handler: Handler<'_>) -> bool {
        let translate = |peer, event: telpher_tcp::Event<'_>| {
            self.refusals.translate(PeerId(peer), event, handler)
        };
        !self.origin.is_left_behind() && self.endpoint.poll(translate)
    }

    fn poll_patiently(&mut self, handler: Handler<'_>) -> bool {
        let translate = |peer, event: telpher_tcp::Event<'_>| {
            self.refusals.translate(PeerId(peer), event, handler)
        };
        !self.origin.is_left_behind() && self.endpoint.poll_patiently(translate)
    }

    fn arm(&mut self, _waker: &Waker) {
        if let Some(own) = self.own() {
            own.arm();
        }
    }

    fn disarm(&mut self) {
        self.endpoint.disarm();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.endpoint.as_fd())
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        Some(self.endpoint.listener())
    }

    fn is_handshaking(&self) -> bool {
        self.endpoint.is_handshaking()
    }

    fn service(&mut self) -> bool {
        self.own().is_some_and(Endpoint::service)
    }

    fn is_drained(&mut self, peer: PeerId) -> bool {
        self.own().is_none_or(|own| own.is_drained(peer.0))
    }

    fn disconnect(&mut self, peer: PeerId) {
        if let Some(own) = self.own() {
            own.disconnect(peer.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_make_one_warning_a_minute_which_counts_the_rest() {
        let (mut refusals, start) = (Refusals::default(), Instant::now());
        let note =
            |second| refusals.note(PeerId(3), "refused", start + Duration::from_secs(second));
        assert_eq!(
            (0..100).filter_map(note).collect::<Vec<_>>(),
            ["rank 3 refused", "rank 3 refused (and 59 more since the last such warning)"]
        );
    }
}
