//! The receive queue that all of an endpoint's queue pairs share.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use arrayvec::ArrayVec;
use rdma_sys as sys;

use super::completion::RECEIVE;
use super::{Device, Received, Slot, checked, created, step};
use crate::Result;

/// Receives posted by one call.
const CHAIN: usize = 16;

/// Each slot is either posted, or named by one [`Received`], or listed in `released`.
pub(crate) struct ReceiveQueue {
    pub(super) shared: Arc<RawReceiveQueue>,
    released: Vec<u32>,
}

/// What queue pairs keep alive, since the device may fill a slot as long as one of them exists.
pub(super) struct RawReceiveQueue {
    pub raw: NonNull<sys::ibv_srq>,
    slots: Vec<Slot>,
    device: Device,
}

// SAFETY: libibverbs is thread-safe, and no field changes.
unsafe impl Send for RawReceiveQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawReceiveQueue {}

impl ReceiveQueue {
    /// Creates the queue, and posts every slot.
    pub fn new(device: &Device, slots: Vec<Slot>) -> Result<Self> {
        let count = slots.len() as u32;
        let raw = step(device.hooks(), "create a shared receive queue", || {
            let attr = sys::ibv_srq_attr { max_wr: count, max_sge: 1, srq_limit: 0 };
            let mut init = sys::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
            // SAFETY: the domain is live.
            created(unsafe { sys::ibv_create_srq(device.domain(), &mut init) })
        })?;
        let shared = Arc::new(RawReceiveQueue { raw, slots, device: device.clone() });
        let mut queue = Self { shared, released: (0..count).collect() };
        step(device.hooks(), "post receives", || queue.post())?;
        Ok(queue)
    }

    #[inline]
    pub fn message(&self, received: &Received) -> &[u8] {
        &self.shared.slots[received.index as usize].bytes()[..received.len as usize]
    }

    /// Gives a slot back, for the next [`post`](Self::post).
    #[inline]
    pub fn release(&mut self, received: Received) {
        self.released.push(received.index);
    }

    /// Posts the slots that were released. After an error the queue is of no more use.
    pub fn post(&mut self) -> io::Result<()> {
        let result = self.released.chunks(CHAIN).try_for_each(|chain| self.shared.post(chain));
        self.released.clear();
        result
    }
}

impl RawReceiveQueue {
    fn post(&self, indices: &[u32]) -> io::Result<()> {
        let mut entries: ArrayVec<_, CHAIN> =
            indices.iter().map(|&index| self.slots[index as usize].entry(usize::MAX)).collect();
        let mut chain: ArrayVec<_, CHAIN> = (indices.iter().zip(&mut entries))
            .map(|(&index, entry)| sys::ibv_recv_wr {
                wr_id: RECEIVE | u64::from(index),
                next: ptr::null_mut(),
                sg_list: entry,
                num_sge: 1,
            })
            .collect();
        let mut first = ptr::null_mut();
        for request in chain.iter_mut().rev() {
            request.next = first;
            first = request;
        }
        // SAFETY: the chain outlives the call. Its slots were released, so nothing refers to them,
        // and they live as long as the queue.
        checked(unsafe { sys::ibv_post_srq_recv(self.raw.as_ptr(), first, &mut ptr::null_mut()) })
    }
}

impl Drop for RawReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held references, and so have gone.
        let destroy = || unsafe { sys::ibv_destroy_srq(self.raw.as_ptr()) } == 0;
        if !(self.device.fork_guard().is_owner() && destroy()) {
            // The device still has the slots.
            mem::forget(mem::take(&mut self.slots));
        }
    }
}
