//! What this process's limits mean for its links, for people to read.

#![forbid(unsafe_code)]

use telpher_memory::limits::{descriptors, file_size, memory};

use crate::geometry::Geometry;
use crate::heap::Heap;
use crate::vendor::VENDOR;

/// What this process can do with shared memory, as names and values. The rings are the default ones among few peers.
pub fn describe() -> [(&'static str, String); 7] {
    let (geometry, cookie) = (Geometry::choose(None, 2, file_size(), *VENDOR), 1_u64);
    let own_heap = Heap::probe(std::process::id() as i32, [&raw const cookie as u64, cookie]);
    let single_copy = match own_heap.denial() {
        None => "process_vm_readv, where a trial on the peer succeeds".to_owned(),
        Some(denial) => format!("pool buffers only ({denial})"),
    };
    let bytes = |count: u64| match count {
        ..0x2800 => format!("{count} bytes"),
        0x2800..0xa0_0000 => format!("{} KiB", count >> 10),
        _ => format!("{} MiB", count >> 20),
    };
    [
        ("frames in flight", geometry.slots().to_string()),
        ("longest frame", bytes(geometry.max_body() as u64)),
        ("memory per pair, at most", bytes(geometry.link_bytes() as u64)),
        ("largest window or buffer", bytes(memory())),
        ("open-file limit", descriptors().to_string()),
        (
            "file size limit",
            if file_size() == u64::MAX { "none".into() } else { bytes(file_size()) },
        ),
        ("single copy", single_copy),
    ]
}
