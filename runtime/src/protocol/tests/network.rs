//! A transport whose links deliver only when they are told to.
//!
//! It also stands in for a device and for the kernel, and panics if either would touch memory that
//! has been freed.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;

use telpher_memory::{Allocator, Direction, GrantId, Mapping, Page, Piece, RemoteMemory, Span};

use super::actor::locked;
use crate::TransportKind;
use crate::config::Settings;
use crate::memory::{Address, Exposed, Pages};
use crate::peer::PeerId;
use crate::protocol::{CollectiveTag, ContextId, Core, LISTENER, Session, WindowId};
use crate::transport::directory::{Column, Directory};
use crate::transport::in_process::InProcess;
use crate::transport::{
    Atomic, Connecting, DataPath, Direct, Event, Fill, Grants, Handler, Header, InPlace, Offload,
    Remote, Token, Transport, Waking,
};

/// Marks the key of lent memory. The other bits are its owner's count of withdrawals.
const LENT: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capability {
    Frames,
    Direct,
    Offload,
}

#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

pub struct State {
    /// By sender and receiver.
    wires: Vec<Vec<Wire>>,
    inboxes: Vec<VecDeque<Inbound>>,
    regions: Vec<Region>,
    depth: usize,
    /// How many more direct copies succeed.
    pub copies_left: usize,
    pub max_body: usize,
}

#[derive(Default)]
struct Wire {
    items: VecDeque<Item>,
    was_refused: bool,
    is_cut: bool,
    /// How often the sender has taken back memory that it had lent.
    withdrawals: u32,
    /// What the receiver has granted to the sender.
    grants: HashMap<GrantId, Span>,
    /// The sender's requests on those have failed, and it has yet to be told.
    owes_failure: bool,
    /// Calls in this direction fail.
    is_blocked: bool,
    /// The sender has called, or has been told of a connection.
    is_calling: bool,
    is_connected: bool,
}

enum Item {
    Call,
    Answer,
    Frame(Header, Vec<u8>),
    Write(RemoteMemory, Vec<u8>),
    Flush(RemoteMemory, Token),
    Read(RemoteMemory, usize, Token),
    /// Only reads of messages are simulated.
    Transfer(RemoteMemory, Span, Token),
    Atomic(Remote, Atomic, Token),
    OwnAtomic(Remote, Atomic, Token),
    HangUp,
}

impl Item {
    fn grant(&self) -> Option<GrantId> {
        let (Self::Write(at, _) | Self::Flush(at, _) | Self::Read(at, ..) | Self::Transfer(at, ..)) =
            self
        else {
            return None;
        };
        if let &RemoteMemory::Granted(id, _) = at { Some(id) } else { None }
    }
}

enum Inbound {
    Frame(PeerId, Header, Vec<u8>),
    Read(PeerId, Token, Vec<u8>),
    Other(Event<'static>),
}

struct Region {
    contents: Contents,
    /// It goes with the pages. Heap memory has none.
    registration: Option<Weak<()>>,
}

enum Contents {
    /// An offered buffer does not change, so a copy will do.
    Snapshot(Vec<u8>),
    Window(Arc<Mapping>),
}

/// A buffer of the rank's pool, which the simulated transport can expose.
pub fn pool_buffer(len: usize) -> Piece {
    let piece = Piece::from(Allocator::new().allocate(len).unwrap());
    piece.span().add_registration(Box::new(Arc::new(())));
    piece
}

pub fn window_memory(len: usize) -> (Pages, Exposed) {
    let block = Allocator::new().allocate(Exposed::footprint(len)).unwrap();
    let pages = Pages { registrations: vec![Box::new(Arc::new(()))], block };
    let memory = Exposed::new(pages.block.mapping().clone(), len);
    (pages, memory)
}

pub fn session() -> Session {
    Session { address: ([0; 4], 0).into(), nonce: 0, key_name: None, passed_over: Vec::new() }
}

/// Gives a rank a part of `len` bytes, whose window is still being made.
pub fn expose_unshared(core: &mut Core, len: usize) -> (WindowId, Exposed) {
    let (pages, memory) = window_memory(len);
    (core.expose_part(pages, memory.clone(), core.world()), memory)
}

/// Gives a rank a part of `len` bytes.
pub fn expose(core: &mut Core, len: usize) -> (WindowId, Exposed) {
    let (id, memory) = expose_unshared(core, len);
    core.share_part(id, ContextId::WORLD, CollectiveTag::numbered(0)).unwrap();
    core.finish_part(id);
    (id, memory)
}

impl Network {
    pub fn new(ranks: usize, depth: usize) -> Self {
        let wires = (0..ranks).map(|_| (0..ranks).map(|_| Wire::default()).collect()).collect();
        let inboxes = (0..ranks).map(|_| VecDeque::new()).collect();
        let state = State {
            wires,
            inboxes,
            regions: Vec::new(),
            depth,
            copies_left: usize::MAX,
            max_body: 50_000,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn port(&self, rank: usize, capability: Capability) -> Box<dyn Transport> {
        Box::new(Port { network: self.clone(), me: rank, capability, exposed: Mutex::default() })
    }

    /// The core of a listener, whose clients have the other ids.
    pub fn listener(&self, settings: &Settings) -> Core {
        let directory = Directory::local(LISTENER, self.lock().wires.len() as u32);
        self.service(directory, settings)
    }

    /// A new client of `listener`, with its id, if there is room. The link has yet to be made, and its
    /// handshake holds it.
    pub fn client(&self, listener: &mut Core, settings: &Settings) -> Option<(PeerId, Core)> {
        let (id, number) = locked(listener, |core| core.invite(session(), [0; 16]))?;
        locked(listener, |core| core.note_choice(number, Vec::new(), None));
        self.lock().renew(id.index());
        let mut core = self.service(Directory::local(id, id.0 + 1), settings);
        core.add_connection(LISTENER, 0, session());
        locked(&mut core, |core| core.connect(LISTENER));
        Some((id, core))
    }

    fn service(&self, local: Directory, settings: &Settings) -> Core {
        let me = local.me;
        let own = InProcess::mesh(me.0..me.0 + 1, settings).map(|own| Box::new(own) as _);
        let transports = own.chain([self.port(me.index(), Capability::Frames)]).collect();
        let columns = vec![Column::new(TransportKind::Tcp, Ok(1), [])];
        Core::for_connections(transports, Directory { columns, ..local }, settings)
    }

    /// Every rank, with a link to every other.
    pub fn cores(&self, capability: Capability, settings: &Settings) -> Vec<Core> {
        let ranks = self.lock().wires.len();
        let core = |rank: usize| {
            let directory = Directory::local(PeerId(rank as u32), ranks as u32);
            let mut core = Core::new(vec![self.port(rank, capability)], directory, settings);
            (0..ranks as u32).for_each(|peer| core.connect(PeerId(peer)));
            core
        };
        let mut cores: Vec<_> = (0..ranks).map(core).collect();
        while cores.iter().any(Core::is_connecting) {
            for (rank, core) in cores.iter_mut().enumerate() {
                (0..ranks).for_each(|from| while self.lock().deliver(from, rank) {});
                locked(core, |core| core.poll(&mut ()));
            }
        }
        cores
    }
}

impl State {
    pub fn block(&mut self, from: usize, to: usize) {
        self.wires[from][to].is_blocked = true;
    }

    /// Whether `from` has a connection to `to` that neither has hung up.
    pub fn is_connected(&self, from: usize, to: usize) -> bool {
        let (there, back) = (&self.wires[from][to], &self.wires[to][from]);
        there.is_connected && !there.is_cut && !back.is_cut
    }

    /// Ends a rank's process: its connections hang up, and calls to it are refused.
    pub fn remove(&mut self, rank: usize) {
        (0..self.wires.len()).for_each(|other| self.cut(rank, other));
    }

    /// Ends the link between two ranks, or keeps them from making one.
    pub fn sever(&mut self, [a, b]: [usize; 2]) {
        self.cut(a, b);
        self.cut(b, a);
    }

    /// Gives a listener's client id to a new connection. Nothing of the last one follows.
    fn renew(&mut self, id: usize) {
        (self.wires[0][id], self.wires[id][0], self.inboxes[id]) = Default::default();
        self.inboxes[0].retain(|arrival| match arrival {
            Inbound::Frame(peer, ..)
            | Inbound::Other(
                Event::Connected(peer) | Event::Room(peer) | Event::Lost { peer, .. },
            ) => peer.index() != id,
            _ => true,
        });
    }

    /// Has `to` find a frame that `from` has never sent.
    pub fn inject(&mut self, from: usize, to: usize, header: Header, body: Vec<u8>) {
        self.inboxes[to].push_back(Inbound::Frame(PeerId(from as u32), header, body));
    }

    /// Takes the frames off a wire, which is left empty.
    pub fn take_frames(&mut self, from: usize, to: usize) -> Vec<(Header, Vec<u8>)> {
        let frame =
            |item| if let Item::Frame(header, body) = item { Some((header, body)) } else { None };
        self.wires[from][to].items.drain(..).filter_map(frame).collect()
    }

    fn cut(&mut self, from: usize, to: usize) {
        self.wires[to][from].grants.clear();
        let wire = &mut self.wires[from][to];
        if !std::mem::replace(&mut wire.is_cut, true)
            && (wire.is_connected || wire.is_calling || from == to)
        {
            wire.items.push_back(Item::HangUp);
        }
    }

    fn report_connection(&mut self, rank: usize, peer: usize) {
        let wire = &mut self.wires[rank][peer];
        if !wire.is_cut && !std::mem::replace(&mut wire.is_connected, true) {
            self.inboxes[rank].push_back(Inbound::Other(Event::Connected(PeerId(peer as u32))));
        }
    }

    fn on_call(&mut self, from: usize, to: usize) {
        if self.wires[from][to].is_connected || self.wires[to][from].is_connected {
            // The calls have crossed, and the other has been answered.
        } else if self.wires[from][to].is_blocked || self.wires[to][from].is_cut {
            self.wires[from][to].is_calling = false;
            let lost = Event::Lost { peer: PeerId(to as u32), cause: "refused".to_owned() };
            self.inboxes[from].push_back(Inbound::Other(lost));
        } else {
            self.report_connection(to, from);
            self.wires[to][from].items.push_back(Item::Answer);
        }
    }

    /// Loses all that `from` has under way on the grants of `to`, as a refusal or a restart does.
    pub fn fail_grants(&mut self, from: usize, to: usize) {
        let (wire, peer) = (&mut self.wires[from][to], PeerId(to as u32));
        let (lost, kept): (Vec<_>, Vec<_>) =
            wire.items.drain(..).partition(|item| item.grant().is_some());
        wire.items = kept.into();
        if lost.is_empty() {
            return;
        }
        wire.owes_failure = true;
        let transfers = lost.into_iter().filter_map(|item| match item {
            Item::Transfer(.., token) => {
                Some(Event::Transferred { peer, token, is_complete: false })
            }
            _ => None,
        });
        let events = transfers.chain([Event::GrantsFailed(peer), Event::Room(peer)]);
        self.inboxes[from].extend(events.map(Inbound::Other));
    }

    /// Moves one item from `from` to `to`. Returns whether there was one.
    pub fn deliver(&mut self, from: usize, to: usize) -> bool {
        let wire = &self.wires[from][to];
        if wire.items.front().and_then(Item::grant).is_some_and(|id| !wire.grants.contains_key(&id))
        {
            self.fail_grants(from, to);
            return true;
        }
        let Some(item) = self.wires[from][to].items.pop_front() else { return false };
        let (origin, peer) = (PeerId(from as u32), PeerId(to as u32));
        let is_up = !self.wires[to][from].is_cut && !self.wires[from][to].is_cut;
        match item {
            Item::Call => self.on_call(from, to),
            Item::Answer => self.report_connection(to, from),
            Item::Frame(header, body) => {
                self.inboxes[to].push_back(Inbound::Frame(origin, header, body))
            }
            Item::HangUp => {
                let lost = Event::Lost { peer: origin, cause: "it hung up".to_owned() };
                self.inboxes[to].push_back(Inbound::Other(lost));
            }
            Item::Transfer(at, into, token) => {
                if is_up {
                    into.write(0, &self.fetch((from, to), at, into.len()));
                }
                let event = Event::Transferred { peer, token, is_complete: is_up };
                self.inboxes[from].push_back(Inbound::Other(event));
            }
            Item::OwnAtomic(at, atomic, token) => {
                let old = Ok(self.count(at, atomic));
                self.inboxes[from].push_back(Inbound::Other(Event::OwnAtomic { token, old }));
            }
            _ if !is_up => {}
            Item::Atomic(at, atomic, token) => {
                let old = self.count(at, atomic).to_ne_bytes();
                self.inboxes[from].push_back(Inbound::Read(peer, token, old.into()));
            }
            Item::Read(at, len, token) => {
                let bytes = self.fetch((from, to), at, len);
                self.inboxes[from].push_back(Inbound::Read(peer, token, bytes));
            }
            Item::Write(RemoteMemory::Granted(id, at), bytes) => {
                self.wires[from][to].grants[&id].write(at, &bytes)
            }
            Item::Write(RemoteMemory::Exposed(at), bytes) => match self.contents(at) {
                Contents::Window(memory) => memory.write(at.address as usize, &bytes),
                Contents::Snapshot(_) => panic!("a write to an offered buffer"),
            },
            Item::Flush(probe, token) => {
                self.fetch((from, to), probe, 1);
                self.inboxes[from].push_back(Inbound::Other(Event::Flushed { peer, token }));
            }
        }
        if std::mem::take(&mut self.wires[from][to].was_refused) {
            self.inboxes[from].push_back(Inbound::Other(Event::Room(peer)));
        }
        true
    }

    fn contents(&self, at: Remote) -> &Contents {
        let region = &self.regions[at.key as usize];
        assert!(region.registration.as_ref().is_none_or(|r| r.strong_count() > 0), "freed memory");
        &region.contents
    }

    fn fetch(&self, (reader, owner): (usize, usize), at: RemoteMemory, len: usize) -> Vec<u8> {
        match at {
            RemoteMemory::Exposed(at) => self.read(at, len),
            RemoteMemory::Granted(id, at) => {
                filled(len, &mut |into| self.wires[reader][owner].grants[&id].read(at, into))
            }
        }
    }

    /// The grants that have not been revoked.
    pub fn grants(&self) -> usize {
        self.wires.iter().flatten().map(|wire| wire.grants.len()).sum()
    }

    fn read(&self, at: Remote, len: usize) -> Vec<u8> {
        match self.contents(at) {
            Contents::Snapshot(bytes) => bytes[at.address as usize..][..len].to_vec(),
            Contents::Window(memory) => {
                let mut bytes = vec![0; len];
                memory.read(at.address as usize, &mut bytes);
                bytes
            }
        }
    }

    fn count(&self, at: Remote, atomic: Atomic) -> u64 {
        let Contents::Window(memory) = self.contents(at) else { panic!("an atomic on a buffer") };
        let old = u64::from_ne_bytes(self.read(at, 8).try_into().unwrap());
        let new = match atomic {
            Atomic::Add(value) => old.wrapping_add(value),
            Atomic::CompareAndSwap { expected, new } if expected == old => new,
            Atomic::CompareAndSwap { .. } => old,
        };
        memory.write(at.address as usize, &new.to_ne_bytes());
        old
    }

    fn add_region(&mut self, contents: Contents, registration: Option<Weak<()>>) -> Remote {
        self.regions.push(Region { contents, registration });
        Remote { address: 0, key: self.regions.len() as u32 - 1 }
    }
}

struct Port {
    network: Network,
    me: usize,
    capability: Capability,
    /// By registration, which the region's `Weak` keeps from being reused.
    exposed: Mutex<HashMap<usize, Remote>>,
}

impl Port {
    fn expose_as(
        &self,
        registration: &Arc<()>,
        contents: impl FnOnce() -> Contents,
    ) -> Option<Remote> {
        let mut exposed = self.exposed.lock().unwrap();
        let remote = exposed.entry(Arc::as_ptr(registration).addr()).or_insert_with(|| {
            self.network.lock().add_region(contents(), Some(Arc::downgrade(registration)))
        });
        (self.capability != Capability::Frames).then_some(*remote)
    }

    fn push(&mut self, peer: PeerId, item: impl FnOnce() -> Item) -> bool {
        let state = &mut *self.network.lock();
        let wire = &mut state.wires[self.me][peer.index()];
        let has_room = wire.items.len() < state.depth && !wire.is_cut;
        wire.was_refused |= !has_room;
        wire.items.extend(has_room.then(item));
        has_room
    }
}

fn filled(len: usize, fill: Fill<'_>) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes);
    bytes
}

impl DataPath for Port {
    fn max_body(&self, _: PeerId) -> usize {
        self.network.lock().max_body
    }

    fn send(&mut self, peer: PeerId, header: Header, len: usize, fill: Fill<'_>) -> bool {
        self.push(peer, || Item::Frame(header, filled(len, fill)))
    }

    fn poll(&mut self, handler: Handler<'_>) -> bool {
        let mut any = false;
        loop {
            let Some(arrival) = self.network.lock().inboxes[self.me].pop_front() else {
                return any;
            };
            any = true;
            let flow = match arrival {
                Inbound::Frame(peer, header, body) => {
                    handler(Event::Frame { peer, header, body: &body })
                }
                Inbound::Read(peer, token, bytes) => {
                    handler(Event::Read { peer, token, bytes: &bytes })
                }
                Inbound::Other(event) => {
                    if let Event::GrantsFailed(peer) = event {
                        self.network.lock().wires[self.me][peer.index()].owes_failure = false;
                    }
                    handler(event)
                }
            };
            if flow.is_break() {
                return true;
            }
        }
    }

    fn expose(&self, _: PeerId, pages: &Pages) -> Option<Remote> {
        self.expose_as(pages.registration()?, || Contents::Window(pages.block.mapping().clone()))
    }

    fn expose_buffer(&self, _: PeerId, buffer: &Span) -> Option<Remote> {
        let snapshot =
            || Contents::Snapshot(filled(buffer.len(), &mut |into| buffer.read(0, into)));
        self.expose_as(&buffer.registration(|_| true)?, snapshot)
    }

    fn in_place(&mut self) -> Option<&mut dyn InPlace> {
        (self.capability == Capability::Offload).then_some(self)
    }

    fn grants(&mut self) -> Option<&mut dyn Grants> {
        (self.capability != Capability::Frames).then_some(self)
    }

    fn expose_heap(&self, _: PeerId, bytes: &[u8]) -> Option<Remote> {
        let expose = || self.network.lock().add_region(Contents::Snapshot(bytes.to_vec()), None);
        (self.capability == Capability::Direct).then(expose)
    }

    fn lend(&self, peer: PeerId, address: usize) -> Option<Remote> {
        let key = LENT | self.network.lock().wires[self.me][peer.index()].withdrawals;
        (self.capability == Capability::Direct).then_some(Remote { address: address as u64, key })
    }

    fn withdraw(&mut self, peer: PeerId) {
        self.network.lock().wires[self.me][peer.index()].withdrawals += 1;
    }

    fn direct(&mut self) -> Option<&mut dyn Direct> {
        (self.capability == Capability::Direct).then_some(self)
    }

    fn offload(&mut self) -> Option<&mut dyn Offload> {
        (self.capability == Capability::Offload).then_some(self)
    }
}

impl Connecting for Port {
    fn kind(&self) -> TransportKind {
        TransportKind::InProcess
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, peer: PeerId, _: &[u8]) {
        let state = &mut *self.network.lock();
        let has_hung_up = state.wires[peer.index()][self.me].is_cut;
        let wire = &mut state.wires[self.me][peer.index()];
        // As on RDMA, a pair that has been connected cannot be again.
        if wire.is_cut || wire.is_connected && has_hung_up {
            let lost = Event::Lost { peer, cause: "spent".to_owned() };
            state.inboxes[self.me].push_back(Inbound::Other(lost));
        } else if !wire.is_connected && !std::mem::replace(&mut wire.is_calling, true) {
            wire.items.push_back(Item::Call);
        }
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.network.lock().cut(self.me, peer.index());
    }
}

impl Waking for Port {
    fn arm(&mut self, _: &Waker) {}
}

impl Direct for Port {
    fn copy(&mut self, peer: PeerId, at: RemoteMemory, into: &mut [u8]) -> io::Result<()> {
        let mut state = self.network.lock();
        let Wire { is_cut, withdrawals, .. } = state.wires[peer.index()][self.me];
        let is_gone = match at {
            RemoteMemory::Exposed(from) => from.key >= LENT && from.key != LENT | withdrawals,
            RemoteMemory::Granted(id, _) => {
                !state.wires[self.me][peer.index()].grants.contains_key(&id)
            }
        };
        if state.copies_left == 0 || is_cut || is_gone {
            // A copy that fails may have got anywhere.
            into.fill(0xee);
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        state.copies_left -= 1;
        if let RemoteMemory::Exposed(from @ Remote { key: LENT.., .. }) = at {
            return Address::starting_at(from.address as usize).read(0, into);
        }
        into.copy_from_slice(&state.fetch((self.me, peer.index()), at, into.len()));
        Ok(())
    }

    fn reads_heap(&self, _: PeerId) -> bool {
        true
    }

    fn map(&mut self, _: PeerId, _: Remote, _: usize) -> io::Result<Mapping> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Offload for Port {
    fn write(&mut self, peer: PeerId, to: RemoteMemory, len: usize, fill: Fill<'_>) -> bool {
        self.push(peer, || Item::Write(to, filled(len, fill)))
    }

    fn flush(&mut self, peer: PeerId, probe: RemoteMemory, token: Token) -> bool {
        self.push(peer, || Item::Flush(probe, token))
    }

    fn read(&mut self, peer: PeerId, from: RemoteMemory, len: usize, token: Token) -> bool {
        self.push(peer, || Item::Read(from, len, token))
    }

    fn has_atomics(&self) -> bool {
        true
    }

    fn atomic(&mut self, peer: PeerId, at: Remote, atomic: Atomic, token: Token) -> bool {
        self.push(peer, || Item::Atomic(at, atomic, token))
    }

    fn own_atomic(&mut self, at: Remote, atomic: Atomic, token: Token) {
        let wire = &mut self.network.lock().wires[self.me][self.me];
        wire.items.push_back(Item::OwnAtomic(at, atomic, token));
    }
}

impl InPlace for Port {
    fn transfer(
        &mut self,
        peer: PeerId,
        start: RemoteMemory,
        _: Direction,
        pages: &[Page],
        token: Token,
    ) -> bool {
        let [Page { offset: 0, local }] = pages else { panic!("a message is one page") };
        self.push(peer, || Item::Transfer(start, local.clone(), token))
    }

    /// Odd ranks can, as TCP does, and even ones cannot, like a device.
    fn abandon(&mut self, peer: PeerId, token: Token) -> bool {
        let items = &mut self.network.lock().wires[self.me][peer.index()].items;
        let is_wanted = |item: &Item| matches!(item, Item::Transfer(.., it) if it.0 == token.0);
        let place = items.iter().position(is_wanted).filter(|_| self.me % 2 == 1);
        place.and_then(|place| items.remove(place)).is_some()
    }
}

impl Grants for Port {
    fn grant(&mut self, peer: PeerId, id: GrantId, memory: &Span) -> bool {
        self.network.lock().wires[peer.index()][self.me].grants.insert(id, memory.clone());
        true
    }

    fn revoke(&mut self, peer: PeerId, id: GrantId, _: bool) {
        self.network.lock().wires[peer.index()][self.me].grants.remove(&id);
    }

    fn reaches(&mut self, peer: PeerId, id: GrantId, _: usize, direction: Direction) -> bool {
        let wire = &self.network.lock().wires[self.me][peer.index()];
        let is_possible = direction == Direction::Read || self.capability == Capability::Offload;
        is_possible && !wire.owes_failure && wire.grants.contains_key(&id)
    }
}
