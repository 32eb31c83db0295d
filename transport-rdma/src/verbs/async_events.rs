//! A device's asynchronous events. Whichever endpoint reads one passes it on to all that share the device.

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;
use telpher_rdma_sys::{self as sys, ibv_event_type as event};

use super::{Device, found_event};

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum AsyncEvent {
    /// The queue pair with this number has failed.
    QueuePair(u32, &'static str),
    /// The port's table of GIDs, and so of addresses, has changed.
    AddressChanged,
    /// Something that all links share has failed.
    Fatal(String),
}

#[derive(Default)]
pub(super) struct Inboxes(Mutex<InboxList>);

#[derive(Default)]
struct InboxList {
    /// Each endpoint's events, and the eventfd that wakes it.
    inboxes: Slab<(Vec<AsyncEvent>, Arc<OwnedFd>)>,
    has_failed: bool,
}

/// One endpoint's copy of the events.
pub(crate) struct AsyncInbox {
    device: Device,
    index: usize,
}

/// Makes an eventfd readable.
pub(crate) fn wake(eventfd: &OwnedFd) {
    // It fails only if the counter is full, and then it is readable.
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}

impl InboxList {
    fn deliver(&mut self, event: &AsyncEvent) {
        self.has_failed |= matches!(event, AsyncEvent::Fatal(_));
        for (_, (events, waker)) in self.inboxes.iter_mut().filter(|it| !it.1.0.contains(event)) {
            events.push(event.clone());
            wake(waker);
        }
    }
}

impl AsyncInbox {
    pub fn new(device: &Device, waker: Arc<OwnedFd>) -> Self {
        let index = device.lock_inboxes().inboxes.insert((Vec::new(), waker));
        Self { device: device.clone(), index }
    }

    pub fn take(&self) -> Vec<AsyncEvent> {
        mem::take(&mut self.device.lock_inboxes().inboxes[self.index].0)
    }
}

impl Drop for AsyncInbox {
    fn drop(&mut self) {
        // In a forked child, the lock's holder may not exist.
        if !self.device.fork_guard().is_forked_child() {
            self.device.lock_inboxes().inboxes.remove(self.index);
        }
    }
}

impl Device {
    /// Readable while [`read_async_event`](Self::read_async_event) has something.
    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    /// Moves an event to the inboxes, and acknowledges it so that it cannot hold up a teardown. Says if there was one.
    pub(crate) fn read_async_event(&self) -> io::Result<bool> {
        let mut inboxes = self.lock_inboxes();
        let mut raw = MaybeUninit::<sys::ibv_async_event>::zeroed();
        // SAFETY: the context is open, and the event is valid for writes.
        if !found_event(unsafe { sys::ibv_get_async_event(self.context(), raw.as_mut_ptr()) })? {
            return Ok(false);
        }
        // SAFETY: the event came from the call above, and is acknowledged once.
        unsafe {
            decode(raw.as_ptr()).inspect(|event| inboxes.deliver(event));
            sys::ibv_ack_async_event(raw.as_mut_ptr());
        }
        Ok(true)
    }

    /// Tells every endpoint that the device is of no more use.
    pub(crate) fn report_failure(&self, cause: String) {
        self.lock_inboxes().deliver(&AsyncEvent::Fatal(cause));
    }

    /// Whether another endpoint can use the device, and what else has been made for it.
    pub(crate) fn can_be_shared(&self) -> bool {
        self.fork_guard().is_owner() && !self.lock_inboxes().has_failed
    }

    /// Drops the events of a queue pair that has been destroyed, since another may get its number.
    pub(super) fn forget_events_of(&self, pair: u32) {
        for (_, (events, _)) in &mut self.lock_inboxes().inboxes {
            events.retain(|event| !matches!(event, AsyncEvent::QueuePair(it, _) if *it == pair));
        }
    }

    fn lock_inboxes(&self) -> MutexGuard<'_, InboxList> {
        self.inboxes().0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `None` if there is nothing to act on. A port that goes down may be back before any link runs out of retries.
///
/// # Safety
/// `raw` is an event that is not yet acknowledged.
unsafe fn decode(raw: *const sys::ibv_async_event) -> Option<AsyncEvent> {
    // SAFETY: the event is filled in. Its type is read as a number, since a newer kernel may
    // have types that the enum lacks.
    let kind = unsafe { (&raw const (*raw).event_type).cast::<u32>().read() };
    let is = |known: event| kind == known as u32;
    // SAFETY: called only for events about a queue pair, which lives until the acknowledgement.
    let queue_pair = |cause| AsyncEvent::QueuePair(unsafe { (*(*raw).element.qp).qp_num }, cause);
    Some(if is(event::IBV_EVENT_QP_FATAL) {
        queue_pair("the queue pair failed")
    } else if is(event::IBV_EVENT_QP_REQ_ERR) {
        queue_pair("the peer sent an invalid request")
    } else if is(event::IBV_EVENT_QP_ACCESS_ERR) {
        queue_pair("the peer reached for memory that is not exposed")
    } else if is(event::IBV_EVENT_GID_CHANGE) {
        AsyncEvent::AddressChanged
    } else if is(event::IBV_EVENT_CQ_ERR) {
        AsyncEvent::Fatal("a completion queue overran".into())
    } else if is(event::IBV_EVENT_DEVICE_FATAL) {
        AsyncEvent::Fatal("the device failed".into())
    } else {
        return None;
    })
}
