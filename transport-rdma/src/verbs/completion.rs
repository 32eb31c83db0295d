//! Completion queues.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io, ptr};

use telpher_rdma_sys::{self as sys, ibv_wc_status as status};

use super::queues::completion_queue_bytes;
use super::{CompletionChannel, Device, Owned, step, string};
use crate::Result;
use crate::locked_memory::Claim;

/// Marks the id of a receive. A failed completion has no valid opcode, so the id has to tell.
pub(super) const RECEIVE: u64 = 1 << 32;

/// Completions taken at a time: enough to spread the cost of the call, and 768 bytes of stack.
const BATCH: usize = 16;

/// The end of a work request.
pub(crate) enum Completion {
    Received(Received),
    Sent(Sent),
    /// The queue pair is in its error state.
    Failed(Status),
}

/// Proof that the device has let go of one receive slot.
pub(crate) struct Received {
    pub(super) sequence: u32,
    pub(super) len: u32,
    pub immediate: u32,
}

/// Proof that the device has finished a send queue's requests up to one of them.
pub(crate) struct Sent {
    pub(super) sequence: u32,
}

/// Why a work request failed.
#[derive(Clone, Copy)]
pub(crate) struct Status(status::Type);

/// Each field depends on the next, and so must be dropped first.
pub(crate) struct CompletionQueue {
    raw: Owned<sys::ibv_cq>,
    channel: Option<Arc<CompletionChannel>>,
    device: Device,
    entries: usize,
    /// The entries that queue pairs may need.
    pub(super) taken: AtomicUsize,
    _claim: Claim,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, entries: usize) -> Result<Self> {
        Self::create(&channel.device, Some(channel.clone()), entries)
    }

    /// A queue that is only ever polled.
    pub fn unwatched(device: &Device, entries: usize) -> Result<Self> {
        Self::create(device, None, entries)
    }

    fn create(
        device: &Device,
        channel: Option<Arc<CompletionChannel>>,
        entries: usize,
    ) -> Result<Self> {
        let (events, vector) =
            channel.as_ref().map_or((ptr::null_mut(), 0), |it| (it.raw.as_ptr(), it.vector));
        channel.iter().for_each(|_| device.hooks().before_interrupts(vector));
        // SAFETY: the channel belongs to the context, and each of the queue's pairs holds a reference to the queue.
        // The destructor cannot wait for long, since every event that is taken is acknowledged at once.
        let raw = step(device.hooks(), "create a completion queue", || unsafe {
            let raw =
                sys::ibv_create_cq(device.context(), entries as _, ptr::null_mut(), events, vector);
            Owned::new(raw, sys::ibv_destroy_cq)
        })?;
        let (taken, _claim) = (AtomicUsize::new(0), Claim::new(completion_queue_bytes(entries)));
        Ok(Self { raw, channel, device: device.clone(), entries, taken, _claim })
    }

    pub fn entries(&self) -> usize {
        self.entries
    }

    /// The entries that no queue pair may need.
    pub fn room(&self) -> usize {
        self.entries.saturating_sub(self.taken.load(Relaxed))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    /// Hands over a batch of completions, each with its queue pair's number, and counts them.
    #[inline]
    pub fn poll(&self, mut each: impl FnMut(u32, Completion)) -> io::Result<usize> {
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        // SAFETY: there is room for `BATCH` entries.
        let count = unsafe { sys::ibv_poll_cq(self.raw(), BATCH as _, batch.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))?;
        for entry in &batch[..count] {
            // SAFETY: the provider has just filled this entry in.
            let (queue_pair, completion) = unsafe { decode(entry.as_ptr()) };
            if let Completion::Sent(sent) = &completion {
                self.device.hooks().after_completion(queue_pair, sent.sequence.into());
            }
            each(queue_pair, completion);
        }
        Ok(count)
    }

    /// Asks that the next completion, but none that is queued already, make the channel readable. It does nothing
    /// until the channel has [taken](CompletionChannel::take_events) the event that answers the last call.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live, and is the channel's.
        self.channel.as_ref().map_or(Ok(()), |channel| unsafe { channel.arm(self.raw()) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.channel.iter().for_each(|channel| channel.forget(self.raw()));
    }
}

/// # Safety
/// `ibv_poll_cq` has filled `entry` in.
#[inline]
unsafe fn decode(entry: *const sys::ibv_wc) -> (u32, Completion) {
    // SAFETY: a provider sets only the fields that apply, and each is read only where it does.
    unsafe {
        let (id, code) = ((*entry).wr_id, (*entry).status);
        let completion = if code != status::IBV_WC_SUCCESS {
            Completion::Failed(Status(code))
        } else if id & RECEIVE == 0 {
            Completion::Sent(Sent { sequence: id as u32 })
        } else if (*entry).opcode != sys::ibv_wc_opcode::IBV_WC_RECV
            || (*entry).wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0
        {
            // A write with immediate data uses up a receive too, and leaves stale bytes in it.
            Completion::Failed(Status(status::IBV_WC_REM_INV_REQ_ERR))
        } else {
            Completion::Received(Received {
                sequence: id as u32,
                len: (*entry).byte_len,
                immediate: u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
            })
        };
        ((*entry).qp_num, completion)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the library has a static string for every value.
        let name = unsafe { string(sys::ibv_wc_status_str(self.0)) };
        match self.0 {
            status::IBV_WC_RETRY_EXC_ERR => write!(
                f,
                "the peer does not answer: {name} (if its machine is up, check the MTU on the way)"
            ),
            status::IBV_WC_REM_ACCESS_ERR => write!(f, "the peer's memory is not exposed: {name}"),
            _ => write!(f, "a work request failed: {name}"),
        }
    }
}
