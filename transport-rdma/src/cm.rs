//! Owners of rdma_cm's channel and ids.
//!
//! rdma_cm finds the device, GID and route for an IP address, and carries the handshake. It does not own the queue
//! pairs, so that they can live in an endpoint's own context and take the smaller of two ports' packet sizes.
//!
//! Endpoints can [share](Channel::share) a channel's descriptor. Whichever reads an event keeps it for the one that it is for.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem, slice};

use slab::Slab;
use socket2::SockAddr;
use telpher_rdma_sys::{self as sys, rdma_cm_event_type as kind};

use crate::verbs::{
    Device, Ece, Owned, Port, checked, created, found_event, set_nonblocking, step, string,
};
use crate::{Hooks, Result};

/// How an endpoint's packets are marked. `None` leaves a value to the system.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marking {
    /// The byte of the IP header that holds the DSCP and ECN bits, or InfiniBand's traffic class.
    pub traffic_class: Option<u8>,
    /// InfiniBand's service level, from 0 to 15. On RoCE it is the VLAN priority.
    pub service_level: Option<u8>,
}

/// One endpoint's part of an event channel.
pub(crate) struct Channel {
    shared: Arc<SharedChannel>,
    inbox: usize,
    marking: Marking,
    hooks: Hooks,
}

pub(crate) struct SharedChannel {
    raw: Owned<sys::rdma_event_channel, ()>,
    /// For each endpoint, the events that another has read.
    inboxes: Mutex<Slab<VecDeque<CmEvent>>>,
}

/// One end of a connection, or a listener. Dropping a connected one tells the peer.
pub(crate) struct Id {
    raw: NonNull<sys::rdma_cm_id>,
    channel: Arc<Channel>,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Id {}

/// An event, copied out of the library's and already acknowledged.
pub(crate) enum CmEvent {
    /// Somebody wants to connect, and sent this.
    Request(Id, Vec<u8>),
    /// An event of the id that was [assigned](Id::set_peer) to this peer.
    Peer(u32, Progress),
    DeviceRemoved,
    /// An address may have moved to another port, as when a bond fails over.
    AddressChanged,
    Other,
}

pub(crate) enum Progress {
    AddressResolved,
    /// The address is not resolved yet. It can be tried again.
    AddressTimedOut,
    RouteResolved,
    /// InfiniBand's subnet administrator has not answered the query for a path.
    RouteTimedOut,
    /// The peer has accepted, and sent this.
    Accepted(Vec<u8>),
    Established,
    Rejected(Vec<u8>),
    Disconnected,
    Failed(String),
}

impl Channel {
    pub fn new(marking: Marking, hooks: &Hooks) -> Result<Arc<Self>> {
        let raw = step(hooks, "open rdma_cm, which needs the rdma_ucm module", || {
            // SAFETY: the call has no preconditions, and each of the channel's ids holds a reference to it.
            unsafe { Owned::new(sys::rdma_create_event_channel(), sys::rdma_destroy_event_channel) }
        })?;
        let shared = Arc::new(SharedChannel { raw, inboxes: Mutex::default() });
        set_nonblocking(hooks, shared.as_fd())?;
        Ok(Self::share(shared, marking, hooks))
    }

    /// A part of a channel that other endpoints have parts of. None of them may listen.
    pub fn share(shared: Arc<SharedChannel>, marking: Marking, hooks: &Hooks) -> Arc<Self> {
        let inbox = shared.inboxes().insert(VecDeque::new());
        Arc::new(Self { shared, inbox, marking, hooks: hooks.clone() })
    }

    pub fn shared(&self) -> &Arc<SharedChannel> {
        &self.shared
    }

    /// Takes this endpoint's next event. Unless the descriptor `is_readable`, only one that another endpoint has read.
    pub fn next_event(self: &Arc<Self>, is_readable: bool) -> io::Result<Option<CmEvent>> {
        let mut inboxes = self.shared.inboxes();
        while is_readable && inboxes[self.inbox].is_empty() {
            let mut raw = ptr::null_mut();
            // SAFETY: the event is valid until it is acknowledged, which happens once, on every path. An event left
            // unacknowledged would make its id's destruction wait for ever. So the id lives until then.
            unsafe {
                if !found_event(sys::rdma_get_cm_event(self.shared.raw.as_ptr(), &mut raw))? {
                    break;
                }
                let owner = (*raw).id.as_ref().and_then(|id| Owner::decode(id.context));
                let event = self.decode(&*raw, owner.map(|owner| owner.peer));
                inboxes[owner.map_or(self.inbox, |owner| owner.inbox)].push_back(event);
                sys::rdma_ack_cm_event(raw);
            }
        }
        Ok(inboxes[self.inbox].pop_front())
    }

    /// # Safety
    /// `event` came from this channel and is not yet acknowledged.
    unsafe fn decode(self: &Arc<Self>, event: &sys::rdma_cm_event, peer: Option<u32>) -> CmEvent {
        // SAFETY: every id here is a connected one, so `conn` is the member that is in use.
        let data = || unsafe {
            let sys::rdma_conn_param { private_data, private_data_len, .. } = event.param.conn;
            if private_data.is_null() {
                return Vec::new();
            }
            slice::from_raw_parts(private_data.cast(), private_data_len.into()).to_vec()
        };
        let Some(raw) = NonNull::new(event.id) else { return CmEvent::Other };
        let progress = match event.event {
            kind::RDMA_CM_EVENT_CONNECT_REQUEST => {
                return CmEvent::Request(Id { raw, channel: self.clone() }, data());
            }
            kind::RDMA_CM_EVENT_DEVICE_REMOVAL => return CmEvent::DeviceRemoved,
            kind::RDMA_CM_EVENT_ADDR_CHANGE => return CmEvent::AddressChanged,
            kind::RDMA_CM_EVENT_ADDR_RESOLVED => Progress::AddressResolved,
            kind::RDMA_CM_EVENT_ADDR_ERROR if event.status == -libc::ETIMEDOUT => {
                Progress::AddressTimedOut
            }
            kind::RDMA_CM_EVENT_ROUTE_RESOLVED if self.hooks.loses_route() => {
                Progress::RouteTimedOut
            }
            kind::RDMA_CM_EVENT_ROUTE_RESOLVED => Progress::RouteResolved,
            kind::RDMA_CM_EVENT_ROUTE_ERROR if event.status == -libc::ETIMEDOUT => {
                Progress::RouteTimedOut
            }
            kind::RDMA_CM_EVENT_CONNECT_RESPONSE => Progress::Accepted(data()),
            kind::RDMA_CM_EVENT_ESTABLISHED => Progress::Established,
            kind::RDMA_CM_EVENT_REJECTED => Progress::Rejected(data()),
            kind::RDMA_CM_EVENT_DISCONNECTED => Progress::Disconnected,
            kind::RDMA_CM_EVENT_ADDR_ERROR
            | kind::RDMA_CM_EVENT_ROUTE_ERROR
            | kind::RDMA_CM_EVENT_CONNECT_ERROR
            | kind::RDMA_CM_EVENT_UNREACHABLE => {
                // SAFETY: the library has a static string for every value.
                let name = unsafe { string(sys::rdma_event_str(event.event)) };
                Progress::Failed(match event.status {
                    ..0 => format!("{name}: {}", io::Error::from_raw_os_error(-event.status)),
                    code => format!("{name}: status {code}"),
                })
            }
            _ => return CmEvent::Other,
        };
        peer.map_or(CmEvent::Other, |peer| CmEvent::Peer(peer, progress))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // In a forked child, the lock's holder may not exist.
        if !self.shared.raw.fork_guard.is_forked_child() {
            self.shared.inboxes().remove(self.inbox);
        }
    }
}

impl SharedChannel {
    fn inboxes(&self) -> MutexGuard<'_, Slab<VecDeque<CmEvent>>> {
        self.inboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for SharedChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

/// Whom an id's events are for, as its context holds it.
#[derive(Clone, Copy)]
struct Owner {
    inbox: usize,
    peer: u32,
}

impl Owner {
    fn encode(self) -> *mut c_void {
        ptr::without_provenance_mut((self.inbox + 1) << 32 | self.peer as usize)
    }

    fn decode(context: *mut c_void) -> Option<Self> {
        Some(Self { inbox: (context.addr() >> 32).checked_sub(1)?, peer: context.addr() as u32 })
    }
}

impl Id {
    pub fn new(channel: &Arc<Channel>) -> Result<Self> {
        let raw = step(&channel.hooks, "create an rdma_cm id", || {
            let (mut id, space) = (ptr::null_mut(), sys::rdma_port_space::RDMA_PS_TCP);
            // SAFETY: the channel is live, and the id keeps it so.
            checked(unsafe {
                sys::rdma_create_id(channel.shared.raw.as_ptr(), &mut id, ptr::null_mut(), space)
            })?;
            created(id)
        })?;
        Ok(Self { raw, channel: channel.clone() })
    }

    /// Has rdma_cm choose the path for the endpoint's traffic class. On RoCE the class also selects the VLAN priority.
    fn set_traffic_class(&self) -> Result<()> {
        let Some(mut class) = self.channel.marking.traffic_class else { return Ok(()) };
        let (level, name) = (sys::RDMA_OPTION_ID.into(), sys::RDMA_OPTION_ID_TOS.into());
        // SAFETY: the id is live, and the option is one byte.
        self.call("set the traffic class", |id| unsafe {
            sys::rdma_set_option(id, level, name, (&raw mut class).cast(), 1)
        })
    }

    fn call(
        &self,
        action: &'static str,
        call: impl FnOnce(*mut sys::rdma_cm_id) -> i32,
    ) -> Result<()> {
        step(&self.channel.hooks, action, || checked(call(self.raw.as_ptr())))
    }

    /// Names the peer that this id's events are about. Call it before starting anything.
    pub fn set_peer(&mut self, peer: u32) {
        let owner = Owner { inbox: self.channel.inbox, peer };
        // SAFETY: the field is the user's. No event of the id is being read: it has none yet, or its channel is not shared.
        unsafe { (*self.raw.as_ptr()).context = owner.encode() };
    }

    /// Binds to `address`, and returns the RDMA port that it belongs to, if any.
    pub fn bind(&mut self, address: SocketAddr) -> Option<Port> {
        // SAFETY: the id is live, and the address outlives the call, which only reads it.
        checked(unsafe { sys::rdma_bind_addr(self.raw.as_ptr(), as_raw(&address.into())) }).ok()?;
        self.port().ok()
    }

    fn port(&self) -> io::Result<Port> {
        let id = self.raw.as_ptr();
        // SAFETY: the id is live, the context is librdmacm's, and the union has only one member.
        unsafe {
            let context = NonNull::new((*id).verbs).ok_or(io::ErrorKind::NotFound)?;
            Port::query(context, (*id).port_num, (*id).route.addr.addr.ibaddr)
        }
    }

    /// Opens the device that this id is bound to. One that `is_shared` may be open already.
    pub fn open_device(&self, is_shared: bool) -> Result<Device> {
        let hooks = &self.channel.hooks;
        let port = step(hooks, "query the RDMA port", || self.port())?;
        // SAFETY: the port came from this id.
        unsafe { if is_shared { Device::share(port, hooks) } else { Device::open(port, hooks) } }
    }

    /// Starts to listen, and returns the port number that the kernel chose.
    pub fn listen(&mut self, backlog: usize) -> Result<u16> {
        self.set_traffic_class()?;
        let backlog = backlog.try_into().unwrap_or(i32::MAX);
        // SAFETY: the id is live.
        self.call("listen for RDMA connections", |id| unsafe { sys::rdma_listen(id, backlog) })?;
        // SAFETY: the id is live.
        Ok(u16::from_be(unsafe { sys::rdma_get_src_port(self.raw.as_ptr()) }))
    }

    /// Starts to resolve `to`, from any port of `from`.
    pub fn resolve_address(
        &mut self,
        mut from: SocketAddr,
        to: SocketAddr,
        limit: Duration,
    ) -> Result<()> {
        from.set_port(0);
        // SAFETY: the id is live, and the addresses outlive the call, which only reads them.
        self.call("resolve the peer's address", |id| unsafe {
            sys::rdma_resolve_addr(
                id,
                as_raw(&from.into()),
                as_raw(&to.into()),
                milliseconds(limit),
            )
        })
    }

    pub fn resolve_route(&mut self, limit: Duration) -> Result<()> {
        self.set_traffic_class()?;
        // SAFETY: the id is live.
        self.call("resolve the route", |id| unsafe {
            sys::rdma_resolve_route(id, milliseconds(limit))
        })
    }

    /// Has the request or the reply carry `ece`. An old library cannot, and the peer then sees none.
    pub fn offer_ece(&mut self, ece: Ece) {
        let mut ece = sys::ibv_ece { vendor_id: ece.vendor, options: ece.options, comp_mask: 0 };
        // SAFETY: the id is live.
        unsafe { sys::rdma_set_local_ece(self.raw.as_ptr(), &mut ece) };
    }

    /// What the peer's request or reply has carried. Its vendor is zero if that is nothing.
    pub fn peer_ece(&self) -> Ece {
        let mut ece = sys::ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
        // SAFETY: the id is live. A call that fails changes nothing.
        unsafe { sys::rdma_get_remote_ece(self.raw.as_ptr(), &mut ece) };
        Ece { vendor: ece.vendor_id, options: ece.options }
    }

    pub fn connect(&mut self, queue_pair: u32, read_depth: u8, data: &[u8]) -> Result<()> {
        let mut parameters = parameters(queue_pair, read_depth, data);
        // SAFETY: the id is live, and the data outlives the call.
        self.call("ask to connect", |id| unsafe { sys::rdma_connect(id, &mut parameters) })
    }

    pub fn accept(&mut self, queue_pair: u32, read_depth: u8, data: &[u8]) -> Result<()> {
        let mut parameters = parameters(queue_pair, read_depth, data);
        // SAFETY: the id is live, and the data outlives the call.
        self.call("accept a connection", |id| unsafe { sys::rdma_accept(id, &mut parameters) })
    }

    /// Answers [`Progress::Accepted`], once the queue pair is ready.
    pub fn establish(&mut self) -> Result<()> {
        // SAFETY: the id is live.
        self.call("confirm a connection", |id| unsafe { sys::rdma_establish(id) })
    }

    /// Rejects a request. If that call fails, dropping the id rejects the request without `data`.
    pub fn reject(self, data: &[u8]) {
        // SAFETY: the id is live, and the data outlives the call.
        unsafe { sys::rdma_reject(self.raw.as_ptr(), data.as_ptr().cast(), data.len() as u8) };
    }

    /// The attributes that take this connection's queue pair to `state`, and their mask.
    pub fn route(&self, state: sys::ibv_qp_state::Type) -> io::Result<(sys::ibv_qp_attr, i32)> {
        // SAFETY: the id is live, and zeroes are valid attributes.
        unsafe {
            let (mut attr, mut mask): (sys::ibv_qp_attr, _) = (mem::zeroed(), 0);
            attr.qp_state = state;
            checked(sys::rdma_init_qp_attr(self.raw.as_ptr(), &mut attr, &mut mask))?;
            // The accepting side's path is the one that its peer has asked for.
            let (Marking { traffic_class, service_level }, path) =
                (self.channel.marking, &mut attr.ah_attr);
            path.grh.traffic_class = traffic_class.unwrap_or(path.grh.traffic_class);
            path.sl = service_level.unwrap_or(path.sl);
            Ok((attr, mask))
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if !self.channel.shared.raw.fork_guard.is_owner() {
            return;
        }
        // SAFETY: the id is live. Neither call waits: not for the peer, and not for an event, since
        // each that was taken has been acknowledged. The first fails if there is no connection.
        unsafe {
            if !(*self.raw.as_ptr()).verbs.is_null() {
                sys::rdma_disconnect(self.raw.as_ptr());
            }
            sys::rdma_destroy_id(self.raw.as_ptr());
        }
    }
}

/// The retry counts are left out, since each side sets those of its own queue pair.
fn parameters(qp_num: u32, read_depth: u8, data: &[u8]) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        responder_resources: read_depth,
        initiator_depth: read_depth,
        flow_control: 0,
        retry_count: 0,
        rnr_retry_count: 0,
        srq: 0,
        qp_num,
    }
}

fn as_raw(address: &SockAddr) -> *mut libc::sockaddr {
    address.as_ptr().cast_mut().cast()
}

fn milliseconds(duration: Duration) -> i32 {
    duration.as_millis().clamp(1, i32::MAX as u128) as i32
}
