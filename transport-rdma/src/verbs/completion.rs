//! The completion queue and its channel.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io, ptr};

use rdma_sys::{self as sys, ibv_wc_status as status};

use super::{Device, Owned, checked, found_event, set_nonblocking, step, string};
use crate::Result;

/// Marks the id of a receive. A failed completion has no valid opcode, so the id has to tell.
pub(super) const RECEIVE: u64 = 1 << 32;

/// Completions taken at a time: enough to spread the cost of the call, and 768 bytes of stack.
const BATCH: usize = 16;

/// The end of a work request.
pub(crate) enum Completion {
    Received(Received),
    Sent(Sent),
    /// The queue pair is in its error state. If this was a receive, its slot comes back empty.
    Failed(Status, Option<Received>),
}

/// Proof that the device has let go of one receive slot.
pub(crate) struct Received {
    pub(super) index: u32,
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
    channel: Option<Arc<Owned<sys::ibv_comp_channel>>>,
    device: Device,
}

impl CompletionQueue {
    pub fn new(device: &Device, entries: usize) -> Result<Self> {
        let (hooks, context) = (device.hooks(), device.context());
        let channel = step(hooks, "create a completion channel", || {
            // SAFETY: the context is open. Should one of the channel's queues not have been destroyed, the destructor
            // is refused.
            unsafe {
                Owned::new(sys::ibv_create_comp_channel(context), sys::ibv_destroy_comp_channel)
            }
        })?;
        let queue = Self::create(device, Some(Arc::new(channel)), entries, None)?;
        set_nonblocking(hooks, queue.as_fd())?;
        Ok(queue)
    }

    /// Another queue on the same channel, whose events come with `name`.
    pub fn sibling(&self, entries: usize, name: u32) -> Result<Self> {
        Self::create(&self.device, self.channel.clone(), entries, Some(name))
    }

    /// A queue that is only ever polled.
    pub fn unwatched(device: &Device, entries: usize) -> Result<Self> {
        Self::create(device, None, entries, None)
    }

    fn create(
        device: &Device,
        channel: Option<Arc<Owned<sys::ibv_comp_channel>>>,
        entries: usize,
        name: Option<u32>,
    ) -> Result<Self> {
        let name = ptr::without_provenance_mut(name.map_or(0, |name| name as usize + 1));
        let events = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.as_ptr());
        // SAFETY: the channel belongs to the context, and each of the queue's pairs holds a reference to the queue.
        // The destructor cannot wait, since every event that is taken is acknowledged.
        let raw = step(device.hooks(), "create a completion queue", || unsafe {
            let raw = sys::ibv_create_cq(device.context(), entries as _, name, events, 0);
            Owned::new(raw, sys::ibv_destroy_cq)
        })?;
        Ok(Self { raw, channel, device: device.clone() })
    }

    fn channel(&self) -> *mut sys::ibv_comp_channel {
        self.channel.as_ref().expect("the queue is watched").as_ptr()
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

    /// Asks that the next completion, but none that is queued already, make the channel readable.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        checked(unsafe { sys::ibv_req_notify_cq(self.raw(), 0) })
    }

    /// Takes and acknowledges an event that answers [`arm`](Self::arm), if one has come. Returns the name of its
    /// queue, if that is a [sibling](Self::sibling).
    pub fn take_event(&self) -> io::Result<Option<Option<u32>>> {
        let (mut queue, mut name) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live. The event is acknowledged on the queue that it names.
        unsafe {
            if !found_event(sys::ibv_get_cq_event(self.channel(), &mut queue, &mut name))? {
                return Ok(None);
            }
            sys::ibv_ack_cq_events(queue, 1);
        }
        Ok(Some(name.addr().checked_sub(1).map(|name| name as u32)))
    }

    /// Whether other queues share the channel.
    pub fn has_siblings(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| Arc::strong_count(channel) > 1)
    }
}

/// # Safety
/// `ibv_poll_cq` has filled `entry` in.
#[inline]
unsafe fn decode(entry: *const sys::ibv_wc) -> (u32, Completion) {
    // SAFETY: a provider sets only the fields that apply, and each is read only where it does.
    unsafe {
        let (id, code) = ((*entry).wr_id, (*entry).status);
        let receive =
            (id & RECEIVE != 0).then_some(Received { index: id as u32, len: 0, immediate: 0 });
        let completion = match receive {
            _ if code != status::IBV_WC_SUCCESS => Completion::Failed(Status(code), receive),
            None => Completion::Sent(Sent { sequence: id as u32 }),
            // A write with immediate data uses up a receive too, and leaves stale bytes in it.
            Some(_)
                if (*entry).opcode != sys::ibv_wc_opcode::IBV_WC_RECV
                    || (*entry).wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0 =>
            {
                Completion::Failed(Status(status::IBV_WC_REM_INV_REQ_ERR), receive)
            }
            Some(received) => Completion::Received(Received {
                len: (*entry).byte_len,
                immediate: u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
                ..received
            }),
        };
        ((*entry).qp_num, completion)
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel()).fd) }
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
