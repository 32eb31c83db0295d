//! What this process's limits mean for its links.

#![forbid(unsafe_code)]

use telpher_memory::limits::{descriptors, file_size, memory};

use crate::geometry::Geometry;
use crate::heap::{Denial, Heap};
use crate::vendor::VENDOR;

/// What this process can do with shared memory, given its limits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The frames in flight in each direction of a link, by default and among few peers.
    pub depth: usize,
    /// The longest body of a frame on such a link.
    pub max_body: usize,
    /// The memory that the two ends of such a link share once all of it has been used.
    pub link_bytes: usize,
    /// The limit on open files. A link takes one, and a second while half of them are free.
    pub descriptors: u64,
    /// The limit on file size, if there is one. All blocks that peers ever map must fit in it.
    pub file_size: Option<u64>,
    /// The longest block that can be allocated.
    pub memory: u64,
    /// Why `process_vm_readv` fails even on this process itself, if it does.
    pub heap_denial: Option<Denial>,
}

impl Limits {
    /// Asks the system.
    pub fn of_this_process() -> Self {
        let (geometry, cookie) = (Geometry::choose(None, 2, file_size(), *VENDOR), 1_u64);
        let heap = Heap::probe(std::process::id() as i32, [&raw const cookie as u64, cookie]);
        Self {
            depth: geometry.slots() as usize,
            max_body: geometry.max_body(),
            link_bytes: geometry.link_bytes(),
            descriptors: descriptors(),
            file_size: Some(file_size()).filter(|&limit| limit != u64::MAX),
            memory: memory(),
            heap_denial: heap.denial(),
        }
    }
}
