//! Where a link's messages land.
//!
//! A queue pair that ends in the middle of a message may consume that receive without a completion. A fixed set of
//! peers shares one queue all the same, since each peer has only one link ever. Peers that come and go would drain a
//! shared queue, so each of their links has its own, which is freed with the link. Such a peer also cannot take
//! another's receives by sending without credit.

use std::io;

use foldhash::HashMap;

use crate::queue_sizes::QueueSizes;
use crate::verbs::{Device, ReceiveQueue, Received, Slot};
use crate::{Access, Result, credits};

pub(super) enum Receives {
    Shared(ReceiveQueue),
    Own {
        by_peer: HashMap<u32, ReceiveQueue>,
        /// The peers whose queues have slots to post. Some are named twice, or have gone.
        used: Vec<u32>,
    },
}

impl Receives {
    /// The queue for a new link to `peer`.
    pub fn open(&mut self, peer: u32, device: &Device, sizes: QueueSizes) -> Result<&ReceiveQueue> {
        match self {
            Self::Shared(queue) => Ok(queue),
            Self::Own { by_peer, .. } => {
                let count = sizes.credits + credits::RESERVE;
                let slots = Slot::pool(device, count, sizes.slot_bytes, Access::Local)?;
                Ok(by_peer.entry(peer).insert_entry(ReceiveQueue::new(device, slots)?).into_mut())
            }
        }
    }

    /// Frees the queue of a link that has no message left in the backlog.
    pub fn close(&mut self, peer: u32) {
        if let Self::Own { by_peer, .. } = self {
            by_peer.remove(&peer);
        }
    }

    /// Whether the completion queue and the send slots, which were made for `sizes`, allow another link.
    pub fn has_room(&self, sizes: QueueSizes) -> bool {
        !matches!(self, Self::Own { by_peer, .. } if by_peer.len() >= sizes.peers)
    }

    #[inline]
    pub fn message(&self, peer: u32, received: &Received) -> &[u8] {
        match self {
            Self::Shared(queue) => queue.message(received),
            Self::Own { by_peer, .. } => by_peer[&peer].message(received),
        }
    }

    /// Gives a slot back, for the next [`post`](Self::post). `peer` is `None` if its link has been closed.
    #[inline]
    pub fn release(&mut self, peer: Option<u32>, received: Received) {
        match self {
            Self::Shared(queue) => queue.release(received),
            Self::Own { by_peer, used } => {
                if let Some(queue) = peer.and_then(|peer| by_peer.get_mut(&peer)) {
                    queue.release(received);
                    used.extend(peer);
                }
            }
        }
    }

    #[inline]
    pub fn post(&mut self) -> io::Result<()> {
        match self {
            Self::Shared(queue) => queue.post(),
            Self::Own { by_peer, used } => used
                .drain(..)
                .try_for_each(|peer| by_peer.get_mut(&peer).map_or(Ok(()), |q| q.post())),
        }
    }
}
