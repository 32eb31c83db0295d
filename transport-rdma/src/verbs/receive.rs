//! A queue pair's receives.
//!
//! Each pair has a receive queue of its own. Credits divide the receives among the links anyway, so a shared queue would
//! save no slots. Some cards lack one, its size would limit the ranks, and a pair that ends in the middle of a message
//! may take one of its receives away for good.

use std::collections::VecDeque;
use std::{io, mem, ptr};

use arrayvec::ArrayVec;
use telpher_rdma_sys as sys;

use super::completion::RECEIVE;
use super::{QueuePair, Received, Slot, checked};

/// Receives posted by one call.
const CHAIN: usize = 16;

/// The slots in the order in which messages fill them.
#[derive(Default)]
pub(super) struct Receives {
    slots: VecDeque<Slot>,
    /// How many of `slots` are posted.
    posted: usize,
    /// The sequence number of the first of `slots`.
    first: u32,
}

impl<T> QueuePair<T> {
    /// Adds a slot, for the next [`post_receives`](Self::post_receives). The receive queue must have room for it.
    #[inline]
    pub fn add_receive(&mut self, slot: Slot) {
        self.receives.slots.push_back(slot);
    }

    /// The bytes of the oldest message. `received` is a completion of this pair. It is `None` if that is for a later
    /// message, as it is after one that has failed.
    #[inline]
    pub fn message(&self, received: &Received) -> Option<&[u8]> {
        let Receives { slots, first, .. } = &self.receives;
        slots.front().filter(|_| received.sequence == *first)?.bytes().get(..received.len as usize)
    }

    /// Gives back the slot of the oldest [message](Self::message).
    #[inline]
    pub fn take_receive(&mut self, received: Received) -> Option<Slot> {
        let Receives { slots, posted, first } = &mut self.receives;
        let slot = slots.pop_front_if(|_| received.sequence == *first)?;
        (*posted, *first) = (*posted - 1, first.wrapping_add(1));
        Some(slot)
    }

    /// Posts the slots that have been added. After an error the pair is of no more use.
    #[inline]
    pub fn post_receives(&mut self) -> io::Result<()> {
        let Some(pair) = self.pointer() else { return Ok(()) };
        let Receives { slots, posted, first } = &mut self.receives;
        while *posted < slots.len() {
            let start = mem::replace(posted, slots.len().min(*posted + CHAIN));
            let mut entries: ArrayVec<_, CHAIN> =
                slots.range(start..*posted).map(|slot| slot.entry(usize::MAX)).collect();
            let mut chain: ArrayVec<_, CHAIN> = (entries.iter_mut().zip(start..))
                .map(|(entry, index)| sys::ibv_recv_wr {
                    wr_id: RECEIVE | u64::from(first.wrapping_add(index as u32)),
                    next: ptr::null_mut(),
                    sg_list: entry,
                    num_sge: 1,
                })
                .collect();
            let mut head = ptr::null_mut();
            for request in chain.iter_mut().rev() {
                request.next = head;
                head = request;
            }
            // SAFETY: the pair is live, and the chain outlives the call. Nothing can reach its slots until they
            // complete or the pair is destroyed.
            checked(unsafe { sys::ibv_post_recv(pair, head, &mut ptr::null_mut()) })?;
        }
        Ok(())
    }

    /// Gives back the slots of a pair that is destroyed. One that [is leaked](Self::is_leaked) keeps them for ever.
    pub fn abandon_receives(&mut self) -> VecDeque<Slot> {
        if self.is_leaked() {
            mem::forget(mem::take(&mut self.receives));
        }
        match self.pointer() {
            Some(_) => VecDeque::new(),
            None => mem::take(&mut self.receives).slots,
        }
    }
}
