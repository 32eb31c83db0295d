//! All of one rank's links.
//!
//! Every completion, and every event that a call causes, joins one *backlog*, which `poll` works through in order. So a
//! handler can break off in the middle of a message, and a link can be torn down at once while its last frames are
//! still delivered before its `Lost`.

#![forbid(unsafe_code)]

mod close;
mod connect;
mod describe;
mod grants;
mod link;
mod loopback;
mod poll;
mod receives;
mod send;
mod service;
#[cfg(all(test, feature = "test-hooks"))]
mod tests;
mod transfer;

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use telpher_auth::{Authenticator, Key, Parameters};

pub use self::grants::GrantKey;
use self::link::{Link, Links};
use self::loopback::Loopback;
use self::poll::Pending;
use self::receives::Receives;
use self::service::Poller;
use crate::address::{self, Bound};
use crate::cm::{Channel, Id};
use crate::error::locked_memory_limit;
use crate::queue_sizes::{self, QueueSizes};
use crate::verbs::{CompletionQueue, Device, ReceiveQueue, SendSlots, Slot, device_names};
use crate::{Access, Contact, Error, Header, Hooks, Result};

/// Who an endpoint is, and how it is set up.
#[derive(Clone, Debug)]
pub struct Config {
    /// This endpoint's number.
    pub rank: u32,
    /// The number of endpoints. Every peer's number is below it.
    pub ranks: u32,
    /// For peers that come and go, the most links to have at once, which the locked-memory limit may lower. A peer's
    /// number can then be used again. `None` is for a fixed set of peers.
    pub connections: Option<usize>,
    /// The secret that peers must prove.
    pub key: Key,
    /// The version of the caller's protocol, which peers must share.
    pub version: u16,
    /// The local address, and with it the device. `None` finds one.
    pub address: Option<IpAddr>,
    /// The most work requests in flight on one link, from 4 to 4,096. `None` chooses.
    pub queue_depth: Option<usize>,
    /// How long a connection may take to be made.
    pub connect_timeout: Duration,
    /// How long a peer's device may leave a link unanswered, at most. It is at least 2 seconds.
    pub link_timeout: Duration,
    /// The number of each link's first work request. Tests start it just short of wrapping.
    pub first_sequence: u32,
    /// Stricter device limits and injected failures, for tests.
    pub hooks: Hooks,
}

/// Names an operation when it completes.
pub type Token = [u64; 2];

/// Something that happened on the link to a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// The link has carried a round trip. This comes before its other events.
    Connected,
    /// A frame, with its body.
    Frame(Header, &'a [u8]),
    /// A call that returned `false` is worth making again.
    Room,
    /// The bytes of an [`Endpoint::read`], or the old value of an [`Endpoint::atomic`] in the host's byte order.
    Read(Token, &'a [u8]),
    /// An [`Endpoint::transfer`] has ended, complete or not, and the endpoint has dropped its spans. If the device
    /// could not be stopped, they are leaked instead.
    Transferred(Token, bool),
    /// Every read, write and flush that was under way on the peer's grants is lost, and has no event. The link goes on.
    GrantsFailed,
    /// Every write before an [`Endpoint::flush`] is visible at the peer.
    Flushed(Token),
    /// The old value of an [`Endpoint::own_atomic`], or why it failed, in which case it may have been
    /// done all the same. The peer is the endpoint itself.
    OwnAtomic(Token, Result<u64, String>),
    /// The link has ended or could not be made, for this reason. Nothing follows.
    Lost(String),
}

/// Takes one event with its peer, and says whether the caller wants more.
pub trait Handler: FnMut(u32, Event<'_>) -> ControlFlow<()> {}

impl<F: FnMut(u32, Event<'_>) -> ControlFlow<()>> Handler for F {}

/// Reliable links to peers, over one RDMA device.
///
/// No call waits for a peer. A call that cannot go ahead returns `false`, and [`Event::Room`] or [`Event::Lost`]
/// follows. Dropping the endpoint ends its links without delivering what is still in flight: see
/// [`is_drained`](Self::is_drained).
///
/// A forked child must do nothing with an endpoint but drop it, which leaves the links alone.
pub struct Endpoint {
    links: Links,
    loopback: Loopback,
    /// The peer that each queue pair leads to. The loopback's is this endpoint.
    peers: HashMap<u32, u32>,
    backlog: VecDeque<Pending>,
    /// Send slots that no request holds.
    free: SendSlots,
    /// Peers with requests that `submit` has yet to post.
    staged: Vec<u32>,
    /// Peers whose credits may be overdue.
    creditors: Vec<u32>,
    /// Peers that may have notices to be sent, and peers whose origin pair may have requests.
    with_notices: Vec<u32>,
    with_requests: Vec<u32>,
    receives: Receives,
    completions: Arc<CompletionQueue>,
    /// Whether the completion queue is armed, or has an event that is not yet taken.
    armed: bool,
    poller: Poller,
    /// `None` once the device has failed.
    listener: Option<Id>,
    channel: Arc<Channel>,
    address: SocketAddr,
    authenticator: Authenticator,
    sizes: QueueSizes,
    device: Device,
    config: Config,
}

impl Endpoint {
    /// Opens a device, registers the pools and starts to listen.
    ///
    /// # Errors
    /// If there is no usable device, or not even the smallest pools can be registered.
    pub fn open(config: Config) -> Result<Self> {
        if device_names().is_empty() {
            let cause = "no RDMA device was found (install `ibverbs-providers`; without an RDMA card, make a \
                         soft-RoCE device with `rdma link add rxe0 type rxe netdev INTERFACE`)";
            return Err(Error::Unusable(cause.into()));
        }
        let channel = Channel::new(&config.hooks)?;
        let Bound { id: mut listener, mut address, .. } = address::bind(&channel, config.address)?;
        let device = listener.open_device()?;
        let (sizes, mut slots, loopback) = register_pools(&device, &config)?;
        let free = slots.split_off(slots.len() - sizes.send_slots());
        let free = SendSlots::new(free, sizes.peers, sizes.send_slots_per_link());
        let completions = Arc::new(CompletionQueue::new(&device, sizes.completions())?);
        let receives = match config.connections {
            Some(_) => Receives::Own { by_peer: HashMap::default(), used: Vec::new() },
            None => Receives::Shared(ReceiveQueue::new(&device, slots)?),
        };
        let poller = Poller::new(&device, &completions, &channel)?;
        address.set_port(listener.listen(sizes.peers.max(128))?);
        let Config { key, version, rank: me, .. } = config;
        Ok(Self {
            links: Links::new(config.ranks, config.connections.is_some()),
            loopback,
            peers: HashMap::default(),
            backlog: VecDeque::with_capacity(64),
            free,
            staged: Vec::with_capacity(sizes.peers),
            creditors: Vec::with_capacity(sizes.peers),
            with_notices: Vec::new(),
            with_requests: Vec::new(),
            receives,
            completions,
            armed: false,
            poller,
            listener: Some(listener),
            channel,
            address,
            authenticator: Authenticator::new(Parameters { key, version, purpose: *b"rdma", me }),
            sizes,
            device,
            config,
        })
    }

    /// What a peer passes to [`connect`](Self::connect) to reach this endpoint.
    pub fn contact(&self) -> Contact {
        Contact { address: self.address, challenge: *self.authenticator.challenge() }
    }

    /// The device, for registering memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the link to `peer` is up.
    pub fn is_connected(&self, peer: u32) -> bool {
        self.links.get(peer).is_some_and(Link::is_up)
    }
}

/// Registers the best pools that the locked-memory limit, and what else is pinned, leave room for.
fn register_pools(device: &Device, config: &Config) -> Result<(QueueSizes, Vec<Slot>, Loopback)> {
    let peers = match config.connections {
        Some(wanted) => wanted.min(queue_sizes::connections(locked_memory_limit())),
        None => (config.ranks as usize).saturating_sub(1),
    };
    let peers = peers.max(1);
    let too_small = || format!("the queues of {} are too small for {peers} peers", device.name());
    let plan = |budget| {
        QueueSizes::plan(peers, budget, config.queue_depth, device.limits())
            .ok_or_else(|| Error::Unusable(too_small()))
    };
    let register = |sizes: QueueSizes| {
        let count = if config.connections.is_some() { sizes.send_slots() } else { sizes.slots() };
        let slots = Slot::pool(device, count, sizes.slot_bytes, Access::Local)?;
        let loopback = Loopback::new(device)?;
        // The queues are created later. Only a trial registration tells whether they will fit, since a process may be
        // exempt from the limit.
        Slot::pool(device, 1, sizes.queue_bytes(), Access::Local)?;
        Ok((sizes, slots, loopback))
    };
    let mut sizes = plan(queue_sizes::budget(peers, locked_memory_limit()))?;
    loop {
        let smaller = plan(sizes.bytes() / 2)?;
        match register(sizes) {
            Err(Error::LockedMemory { .. }) if smaller.bytes() < sizes.bytes() => sizes = smaller,
            result => return result,
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("device", &self.device)
            .field("address", &self.address)
            .field("sizes", &self.sizes)
            .finish_non_exhaustive()
    }
}
