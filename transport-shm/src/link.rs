//! An established link: its doorbell, and the ways into the peer's memory.

#![forbid(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use telpher_memory::PeerBlocks;

use crate::grants::Grants;
use crate::heap::{Heap, HeapAccess};
use crate::poll_set::{Channel, Doorbell};
use crate::socket::Socket;

/// What a [`Channel`] holds besides its rings.
#[derive(Debug)]
pub(crate) struct Link {
    pub socket: Socket,
    pub heap: Heap,
    pub blocks: Option<PeerBlocks>,
    pub grants: Grants,
}

impl Doorbell for Link {
    fn ring(&self) {
        // A full socket is readable already, and a dead peer shows as a hang-up.
        let _ = self.socket.send(&[0], &[]);
    }
}

impl Channel<Link> {
    /// Tells the peer whether this end can read its heap and map its block file.
    pub fn publish_access(&self) {
        let heap = self.link.heap.denial().map_or(HeapAccess::Allowed, HeapAccess::Denied);
        self.ours().heap_access.store(heap.to_word(), Relaxed);
        self.ours().lacks_blocks.store(self.link.blocks.is_none().into(), Relaxed);
    }

    pub fn blocks(&mut self) -> io::Result<&mut PeerBlocks> {
        let missing =
            || io::Error::new(io::ErrorKind::Unsupported, "the peer's blocks are unmapped");
        self.link.blocks.as_mut().ok_or_else(missing)
    }

    pub fn read_heap(&mut self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let result = self.link.heap.read(address, into);
        if self.link.heap.denial().is_some() {
            self.ours().heap_access.store(HeapAccess::Abandoned.to_word(), Relaxed);
        }
        result.and_then(|()| self.check_open())
    }

    /// The fence orders the new count before whatever the program then does to the memory.
    pub fn withdraw(&self) {
        self.ours().withdrawals.fetch_add(1, Relaxed);
        fence(SeqCst);
    }

    /// Fails if the peer has left the link, and so may have freed what has just been read.
    pub fn check_open(&self) -> io::Result<()> {
        fence(Acquire);
        match self.theirs().closed.load(Relaxed) {
            0 => Ok(()),
            _ => Err(io::Error::new(io::ErrorKind::ConnectionReset, "the peer has disconnected")),
        }
    }
}

impl<L> Drop for Channel<L> {
    fn drop(&mut self) {
        if self.ready_mask.fork_guard().is_owner() {
            self.ours().closed.store(1, Relaxed);
            fence(SeqCst);
        }
    }
}
