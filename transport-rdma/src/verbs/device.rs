//! An open device with its protection domain.

use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io, slice};

use rdma_sys::{self as sys, ibv_event_type as event};
use telpher_memory::ForkGuard;

use super::{Owned, checked, created, found_event, set_nonblocking, step, string};
use crate::{Hooks, Result};

/// An endpoint's device, with which memory is [registered](Self::register).
///
/// Each endpoint opens its own context instead of sharing librdmacm's. It therefore gets all of its
/// asynchronous events and nobody else's, and its keys mean nothing to other endpoints' peers.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    // Declared first, so that it is destroyed before its context.
    domain: Owned<sys::ibv_pd>,
    context: Owned<sys::ibv_context>,
    port: Port,
    limits: Limits,
    hooks: Hooks,
}

// SAFETY: libibverbs is thread-safe, and no pointer changes.
unsafe impl Send for Opened {}
// SAFETY: as for `Send`.
unsafe impl Sync for Opened {}

/// One port of a device, as it was when it was queried.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    device: NonNull<sys::ibv_device>,
    pub name: String,
    pub number: u8,
    /// Whether the port is up and speaks InfiniBand or RoCE. iWARP has no immediate data.
    pub usable: bool,
    pub ethernet: bool,
    /// The packet size, coded as verbs does: `128 << mtu` bytes.
    pub mtu: u8,
    max_message: usize,
    /// The GID and the partition key (P_Key), big-endian, of the address that led to the port.
    pub(super) gid: [u8; 16],
    pub(super) pkey: u16,
}

/// The most that a device can do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub completions: usize,
    pub receives: usize,
    pub sends: usize,
    /// Reads and atomics in flight on one queue pair, in either direction.
    pub read_depth: u8,
    pub has_atomics: bool,
    /// Whether it has memory windows of type 2B, which stay bound while their queue pair is reset.
    pub has_windows: bool,
    /// Whether its windows have the two faults of soft-RoCE's (`check_rkey` in Linux's rxe_resp.c). A request is checked
    /// against the bounds of the registration, not of the window. And a packet that has been checked is still copied
    /// after another CPU has invalidated the window.
    pub has_loose_windows: bool,
    /// The bytes that one work request moves.
    pub message: usize,
    /// The unit in which memory is pinned.
    pub page: usize,
}

/// An asynchronous event.
pub(crate) enum AsyncEvent {
    /// The queue pair with this number has failed.
    QueuePair(u32, &'static str),
    /// Something that all links share has failed.
    Fatal(&'static str),
    /// Nothing to act on. A port that goes down may be back before any link runs out of retries.
    Other,
}

impl Port {
    /// Only soft-RoCE's devices have this attribute, which names their network interface. Its vendor id has varied.
    fn is_soft_roce(&self) -> bool {
        let description = format!("/sys/class/infiniband/{}/parent", self.name);
        std::path::Path::new(&description).exists()
    }

    /// # Safety
    /// `context` is one of librdmacm's, which stay open as long as an id or a channel exists. The
    /// result is passed to [`Device::open`] only while that holds.
    pub unsafe fn query(
        context: NonNull<sys::ibv_context>,
        number: u8,
        address: sys::rdma_ib_addr,
    ) -> io::Result<Self> {
        const LINK_LAYER_ETHERNET: u8 = 2;
        // SAFETY: the context and its device are live, and zeroes are valid attributes.
        unsafe {
            let mut port: sys::ibv_port_attr = mem::zeroed();
            checked(sys::ibv_query_port(context.as_ptr(), number, (&raw mut port).cast()))?;
            let device = created((*context.as_ptr()).device)?;
            Ok(Self {
                device,
                name: string(sys::ibv_get_device_name(device.as_ptr())),
                number,
                usable: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE
                    && device.as_ref().transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IB,
                ethernet: port.link_layer == LINK_LAYER_ETHERNET,
                mtu: port.active_mtu as u8,
                max_message: port.max_msg_sz as usize,
                gid: address.sgid.raw,
                pkey: address.pkey,
            })
        }
    }
}

impl Device {
    /// # Safety
    /// The id that `port` came from still exists.
    pub(crate) unsafe fn open(port: Port, hooks: &Hooks) -> Result<Self> {
        // SAFETY: neither call has preconditions. Kernels since 5.12 need no help across `fork`. On older ones the call
        // fails only if another library has registered memory already, which leaves the choice to that library.
        unsafe {
            if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
                sys::ibv_fork_init();
            }
        }
        let context = step(hooks, "open the RDMA device", || {
            // SAFETY: the caller's id keeps the device in the library's list. The context's objects hold a `Device`.
            unsafe { Owned::new(sys::ibv_open_device(port.device.as_ptr()), sys::ibv_close_device) }
        })?;
        let device = step(hooks, "query the RDMA device", || {
            // SAFETY: the context is open, and zeroes are valid attributes.
            unsafe {
                let mut device = mem::zeroed();
                checked(sys::ibv_query_device(context.as_ptr(), &mut device)).map(|()| device)
            }
        })?;
        let count = |limit: i32| limit.max(0) as usize;
        let read_depth = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
        let limits = hooks.lower_limits(Limits {
            completions: count(device.max_cqe),
            receives: count(device.max_srq_wr),
            sends: count(device.max_qp_wr),
            read_depth: read_depth.clamp(0, u8::MAX.into()) as u8,
            has_atomics: device.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE,
            has_windows: device.device_cap_flags
                & sys::ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0
                != 0,
            has_loose_windows: port.is_soft_roce(),
            message: port.max_message,
            page: rustix::param::page_size(),
        });
        let domain = step(hooks, "allocate a protection domain", || {
            // SAFETY: the context is open, and everything in the domain holds a `Device`.
            unsafe { Owned::new(sys::ibv_alloc_pd(context.as_ptr()), sys::ibv_dealloc_pd) }
        })?;
        let device = Self(Arc::new(Opened { domain, context, port, limits, hooks: hooks.clone() }));
        set_nonblocking(hooks, device.async_fd())?;
        Ok(device)
    }

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.port.name
    }

    pub(crate) fn port(&self) -> &Port {
        &self.0.port
    }

    pub(crate) fn limits(&self) -> Limits {
        self.0.limits
    }

    pub(crate) fn hooks(&self) -> &Hooks {
        &self.0.hooks
    }

    pub(super) fn fork_guard(&self) -> ForkGuard {
        self.0.context.fork_guard
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        self.0.context.as_ptr()
    }

    pub(super) fn domain(&self) -> *mut sys::ibv_pd {
        self.0.domain.as_ptr()
    }

    /// Readable while [`next_async_event`](Self::next_async_event) has something.
    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    /// Takes an asynchronous event, and acknowledges it so that it cannot hold up a teardown.
    pub(crate) fn next_async_event(&self) -> io::Result<Option<AsyncEvent>> {
        let mut raw = MaybeUninit::<sys::ibv_async_event>::zeroed();
        // SAFETY: the context is open, and the event is valid for writes.
        if !found_event(unsafe { sys::ibv_get_async_event(self.context(), raw.as_mut_ptr()) })? {
            return Ok(None);
        }
        let raw = raw.as_mut_ptr();
        // SAFETY: the event is filled in. Its type is read as a number, since a newer kernel may
        // have types that the enum lacks.
        let kind = unsafe { (&raw const (*raw).event_type).cast::<u32>().read() };
        let is = |known: event| kind == known as u32;
        // SAFETY: called only for events about a queue pair, which lives until the acknowledgement.
        let queue_pair =
            |cause| AsyncEvent::QueuePair(unsafe { (*(*raw).element.qp).qp_num }, cause);
        let decoded = if is(event::IBV_EVENT_QP_FATAL) {
            queue_pair("the queue pair failed")
        } else if is(event::IBV_EVENT_QP_REQ_ERR) {
            queue_pair("the peer sent an invalid request")
        } else if is(event::IBV_EVENT_QP_ACCESS_ERR) {
            queue_pair("the peer reached for memory that is not exposed")
        } else if is(event::IBV_EVENT_CQ_ERR) {
            AsyncEvent::Fatal("the completion queue overran")
        } else if is(event::IBV_EVENT_SRQ_ERR) {
            AsyncEvent::Fatal("the receive queue failed")
        } else if is(event::IBV_EVENT_DEVICE_FATAL) {
            AsyncEvent::Fatal("the device failed")
        } else {
            AsyncEvent::Other
        };
        // SAFETY: the event came from the call above, and is acknowledged once.
        unsafe { sys::ibv_ack_async_event(raw) };
        Ok(Some(decoded))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// The names of this machine's devices. A kernel without RDMA has none.
pub(crate) fn device_names() -> Vec<String> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed.
    unsafe {
        let list = sys::ibv_get_device_list(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices = slice::from_raw_parts(list, count as usize);
        let names =
            devices.iter().map(|&device| string(sys::ibv_get_device_name(device))).collect();
        sys::ibv_free_device_list(list);
        names
    }
}
