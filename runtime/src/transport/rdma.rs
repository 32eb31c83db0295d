//! The adapter for RDMA verbs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;
use telpher_memory::{Arena, ForkGuard, Mapping};
use telpher_rdma::{self as verbs, Access, Contact, Device, Endpoint, MemoryRegion};

use super::{
    Atomic, Connecting, DataPath, Event, Fill, Handler, Header, Identity, Offload, Remote, Token,
    TransportKind, WIRE_VERSION, Waking,
};
use crate::config::Settings;
use crate::memory::{Pages, Registrar, Registration, Rights};
use crate::peer::PeerId;
use crate::{Config, Error, Result};

/// The longest wait for a peer that is known to be listening. rdma_cm repeats a lost request every
/// four seconds, so this allows for several.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Rdma {
    // Declared first, so that the device lets go of the pages before they are freed.
    endpoint: Endpoint,
    /// The pages that the device is reading into.
    lent: Slab<(Token, Pages)>,
    /// A forked child that drops its handles tries to close the rank, and must not reach the device.
    fork_guard: ForkGuard,
}

impl Rdma {
    /// For peers that come and go, `connections` is the most that there can be at once.
    pub fn open(
        identity: Identity,
        settings: &Settings,
        connections: Option<usize>,
    ) -> Result<Self> {
        let config = |address| verbs::Config {
            rank: identity.me.0,
            ranks: identity.ranks,
            connections,
            key: identity.key.into(),
            version: WIRE_VERSION,
            address,
            queue_depth: settings.queue_depth,
            connect_timeout: settings.start_timeout.min(CONNECT_TIMEOUT),
            link_timeout: settings.link_timeout,
            first_sequence: if settings.near_wrap { u32::MAX - 10 } else { 0 },
            hooks: settings.rdma_hooks.clone(),
        };
        let named = settings.network.named().map_err(unusable)?;
        let mut named = named.iter().map(|address| address.addr());
        let mut endpoint = Endpoint::open(config(named.next()));
        while let (Err(verbs::Error::WrongAddress { .. }), Some(next)) = (&endpoint, named.next()) {
            endpoint = Endpoint::open(config(Some(next)));
        }
        let endpoint = endpoint.map_err(unusable)?;
        Ok(Self { endpoint, lent: Slab::new(), fork_guard: ForkGuard::new() })
    }

    /// The endpoint, unless this process is a forked child.
    #[inline]
    fn own(&mut self) -> Option<&mut Endpoint> {
        (!self.fork_guard.is_forked_child()).then_some(&mut self.endpoint)
    }

    fn region<'a>(&self, pages: &'a Pages) -> Option<&'a MemoryRegion> {
        pages
            .registration::<MemoryRegion>()
            .filter(|region| region.device() == self.endpoint.device())
    }
}

/// The devices, addresses and limits that a job of two ranks would find.
pub(crate) fn describe() -> Result<Vec<(String, String)>> {
    // Nobody can connect meanwhile, since the endpoint is never serviced.
    let identity = Identity { me: PeerId(0), ranks: 2, key: [0; 16] };
    let facts = Rdma::open(identity, &Config::default().resolve()?, None)?.endpoint.describe();
    Ok(facts.map_err(unusable)?.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// New pages for the owner of `forfeited`. The device may still write to the old pages, and their leaked region keeps
/// them from being reused.
#[cold]
fn replacement_pages(forfeited: Pages) -> Pages {
    let block = Arena::new().allocate(forfeited.block.len());
    Pages { registrations: Vec::new(), block: block.expect("there is address space for a buffer") }
}

fn unusable(cause: impl ToString) -> Error {
    Error::Transport { transport: TransportKind::Rdma, cause: cause.to_string() }
}

impl DataPath for Rdma {
    fn max_body(&self, peer: PeerId) -> usize {
        self.endpoint.max_body(peer.0)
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
        if self.fork_guard.is_forked_child() {
            return false;
        }
        self.endpoint.poll(|peer, event| {
            let peer = PeerId(peer);
            let mut give_back = |[key, _]: verbs::Token, complete| {
                let (token, pages) = self.lent.remove(key as usize);
                Event::ReadInto { peer, token, pages, complete }
            };
            handler(match event {
                verbs::Event::Connected => Event::Connected(peer),
                verbs::Event::Frame(header, body) => Event::Frame { peer, header, body },
                verbs::Event::Room => Event::Room(peer),
                verbs::Event::Read(token, bytes) => {
                    Event::Read { peer, token: Token(token), bytes }
                }
                verbs::Event::Filled(token) => give_back(token, true),
                verbs::Event::Abandoned(token) => give_back(token, false),
                verbs::Event::Forfeited([key, _]) => {
                    let (token, forfeited) = self.lent.remove(key as usize);
                    let pages = replacement_pages(forfeited);
                    Event::ReadInto { peer, token, pages, complete: false }
                }
                verbs::Event::Flushed(token) => Event::Flushed { peer, token: Token(token) },
                verbs::Event::OwnAtomic(token, old) => {
                    Event::OwnAtomic { token: Token(token), old }
                }
                verbs::Event::Lost(cause) => Event::Lost { peer, cause },
            })
        })
    }

    fn is_drained(&mut self, peer: PeerId) -> bool {
        self.own().is_none_or(|own| own.is_drained(peer.0))
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        Some(Arc::new(self.endpoint.device().clone()))
    }

    fn expose(&self, _peer: PeerId, pages: &Pages) -> Option<Remote> {
        self.region(pages).map(MemoryRegion::remote)
    }

    fn offload(&mut self) -> Option<&mut dyn Offload> {
        Some(self)
    }
}

impl Connecting for Rdma {
    fn kind(&self) -> TransportKind {
        TransportKind::Rdma
    }

    fn address(&self) -> Vec<u8> {
        self.endpoint.contact().to_string().into_bytes()
    }

    fn connect(&mut self, peer: PeerId, address: &[u8]) {
        match Contact::parse(&String::from_utf8_lossy(address)) {
            Some(contact) => self.endpoint.connect(peer.0, contact),
            None => self.endpoint.report_unreachable(peer.0, "the peer's address is malformed"),
        }
    }

    fn invite(&mut self, peer: PeerId, key: [u8; 16]) {
        self.endpoint.invite(peer.0, key.into());
    }

    fn is_handshaking(&self) -> bool {
        self.endpoint.is_handshaking()
    }

    fn disconnect(&mut self, peer: PeerId) {
        if let Some(own) = self.own() {
            own.disconnect(peer.0);
        }
    }
}

impl Waking for Rdma {
    fn arm(&mut self, _waker: &Waker) {
        if let Some(own) = self.own() {
            own.arm();
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.endpoint.as_fd())
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        Some(self.endpoint.listener())
    }

    fn service(&mut self) -> bool {
        self.own().is_some_and(Endpoint::service)
    }
}

impl Offload for Rdma {
    fn write(&mut self, peer: PeerId, to: Remote, len: usize, fill: Fill<'_>) -> bool {
        self.own().is_some_and(|own| own.write(peer.0, to, len, fill))
    }

    fn flush(&mut self, peer: PeerId, probe: Remote, token: Token) -> bool {
        self.own().is_some_and(|own| own.flush(peer.0, probe, token.0))
    }

    fn read(&mut self, peer: PeerId, from: Remote, len: usize, token: Token) -> bool {
        self.own().is_some_and(|own| own.read(peer.0, from, len, token.0))
    }

    fn has_atomics(&self) -> bool {
        self.endpoint.has_atomics()
    }

    fn atomic(&mut self, peer: PeerId, at: Remote, atomic: Atomic, token: Token) -> bool {
        self.own().is_some_and(|own| own.atomic(peer.0, at, atomic, token.0))
    }

    fn own_atomic(&mut self, at: Remote, atomic: Atomic, token: Token) {
        if let Some(own) = self.own() {
            own.own_atomic(at, atomic, token.0);
        }
    }

    fn read_into(
        &mut self,
        peer: PeerId,
        from: Remote,
        len: usize,
        pages: Pages,
        token: Token,
    ) -> Result<(), Pages> {
        let key = [self.lent.vacant_key() as u64, 0];
        let region = self.region(&pages).expect("`expose` accepts the pages");
        if self.fork_guard.is_forked_child()
            || !self.endpoint.read_into(peer.0, from, len, region, 0, key)
        {
            return Err(pages);
        }
        self.lent.insert((token, pages));
        Ok(())
    }
}

impl Registrar for Device {
    fn register(&self, memory: Arc<Mapping>, rights: Rights) -> io::Result<Registration> {
        let access = match rights {
            Rights::Read => Access::Read,
            Rights::Atomic => Access::Atomic,
            Rights::ReadWrite => Access::ReadWrite,
        };
        Ok(Box::new(Device::register(self, Arc::new(Mapped(memory)), access)?))
    }
}

struct Mapped(Arc<Mapping>);

#[allow(unsafe_code)]
// SAFETY: a mapping is writable and stays put while it exists. The device changes only pages that
// `read_into` has taken from their owner, and windows, which are accessed by copy or atomically.
unsafe impl verbs::Memory for Mapped {
    fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.0.as_ptr(), self.0.len())
    }
}
