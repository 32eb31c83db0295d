//! The descriptor that completion queues make readable.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use foldhash::HashSet;
use telpher_rdma_sys as sys;

use super::{Device, Owned, checked, found_event, set_nonblocking, step};
use crate::Result;

/// Any number of queues, of any number of endpoints, can share one.
pub(crate) struct CompletionChannel {
    // Declared first, so that it is destroyed before its device.
    pub(super) raw: Owned<sys::ibv_comp_channel>,
    /// The addresses of the queues that are armed, or whose event is not yet taken.
    armed: Mutex<HashSet<usize>>,
    /// The interrupt that its queues use.
    pub(super) vector: i32,
    pub(super) device: Device,
}

impl CompletionChannel {
    /// Channels whose `place` differs use different interrupts, as far as the device has them.
    pub fn new(device: &Device, place: usize) -> Result<Self> {
        let (hooks, context) = (device.hooks(), device.context());
        // SAFETY: the context is open. Each of the channel's queues holds a reference to it.
        let raw = step(hooks, "create a completion channel", || unsafe {
            Owned::new(sys::ibv_create_comp_channel(context), sys::ibv_destroy_comp_channel)
        })?;
        // SAFETY: the context is open.
        let vectors = unsafe { (*context).num_comp_vectors }.max(1);
        let vector = (place % vectors as usize) as i32;
        let channel = Self { raw, armed: Mutex::default(), vector, device: device.clone() };
        set_nonblocking(hooks, channel.as_fd())?;
        Ok(channel)
    }

    /// # Safety
    /// `queue` is a live queue of this channel.
    pub(super) unsafe fn arm(&self, queue: *mut sys::ibv_cq) -> io::Result<()> {
        if !self.armed().insert(queue.addr()) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        checked(unsafe { sys::ibv_req_notify_cq(queue, 0) })
    }

    /// Forgets a queue that is about to be destroyed.
    pub(super) fn forget(&self, queue: *mut sys::ibv_cq) {
        // In a forked child, the lock's holder may not exist.
        if !self.raw.fork_guard.is_forked_child() {
            self.armed().remove(&queue.addr());
        }
    }

    /// Takes and acknowledges all events, after which their queues can be armed again.
    pub fn take_events(&self) -> io::Result<()> {
        let mut armed = self.armed();
        loop {
            let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel is live. The event is acknowledged on the queue that it names, which lives until then.
            unsafe {
                if !found_event(sys::ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut context))?
                {
                    return Ok(());
                }
                sys::ibv_ack_cq_events(queue, 1);
            }
            armed.remove(&queue.addr());
            // Only an armed queue has an event, so this spares the usual wake-up a system call.
            if armed.is_empty() {
                return Ok(());
            }
        }
    }

    fn armed(&self) -> MutexGuard<'_, HashSet<usize>> {
        self.armed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}
