//! The layout of the memory that the two ends of a link share.
//!
//! A link's segment holds one ring for each direction:
//!
//! ```text
//! | status of the consumer | slots, a cache line each | bulk area |
//! ```
//!
//! Unless the limit on file size forbids it, each direction's [table of grants](crate::grants) follows the rings.
//!
//! All zeros is the initial state, so a page costs nothing until traffic reaches it. The loom
//! tests put a model with the same interface in this module's place.

#![allow(unsafe_code)]

use std::io;
use std::slice;
use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use telpher_memory::{ForkGuard, Mapping, Memfd, prefetch_for_write};

use crate::geometry::{GRANT_TABLE_BYTES, Geometry, LINE, STATUS_BYTES};
use crate::ring::{Slot, Status};
use crate::vendor::{VENDOR, Vendor};

const _: () = assert!(size_of::<Slot>() == LINE as usize && align_of::<Slot>() <= LINE as usize);
const _: () = assert!(size_of::<Status>() <= STATUS_BYTES as usize);
const _: () = assert!(align_of::<Status>() <= LINE as usize);

/// One direction of a link, as one of its ends sees it.
///
/// No other value in this process reaches the same addresses. The process at the other end is
/// trusted to leave alone the part of the bulk area that the ring protocol gives to this one.
#[derive(Debug)]
pub(crate) struct RingMemory {
    start: *mut u8,
    geometry: Geometry,
    segment: Arc<Mapping>,
    /// Where the producer's table of grants is in the segment.
    table: Option<usize>,
}

// SAFETY: The ring keeps its pages mapped, and they belong to no thread.
unsafe impl Send for RingMemory {}

impl RingMemory {
    /// Maps both rings of a link.
    pub fn pair(file: &Memfd, geometry: Geometry) -> io::Result<[Self; 2]> {
        let has_tables = file.size() >= geometry.bytes_with_tables() as u64;
        let len = if has_tables { geometry.bytes_with_tables() } else { geometry.link_bytes() };
        let segment = Arc::new(Mapping::shared(file, 0, len)?);
        Ok([0, 1].map(|index| Self {
            start: segment.as_ptr().wrapping_add(index * geometry.ring_bytes()),
            geometry,
            segment: Arc::clone(&segment),
            table: has_tables.then_some(geometry.link_bytes() + index * GRANT_TABLE_BYTES),
        }))
    }

    /// The segment, and the offset there of the producer's table of grants.
    pub fn grant_table(&self) -> Option<(Arc<Mapping>, usize)> {
        Some((self.segment.clone(), self.table?))
    }

    #[inline]
    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    #[inline]
    pub fn status(&self) -> &Status {
        // SAFETY: The ring starts, aligned, with a status, whose atomics allow any bits.
        unsafe { &*self.start.cast() }
    }

    /// The slot at a [place](Geometry::place).
    #[inline]
    pub fn slot(&self, place: u32) -> &Slot {
        let index = place & (self.geometry.slots() - 1);
        // SAFETY: The index is below the number of slots, whose atomics allow any bits.
        unsafe { &*self.start.add((STATUS_BYTES + index * LINE) as usize).cast() }
    }

    #[inline]
    pub fn read_bulk<R>(&self, offset: u32, len: usize, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: The range is in the bulk area, which only `write_bulk` changes in this process.
        read(unsafe { slice::from_raw_parts(self.bulk(offset, len), len) })
    }

    #[inline]
    pub fn write_bulk(&mut self, offset: u32, len: usize, write: impl FnOnce(&mut [u8])) {
        // SAFETY: The range is in the bulk area, and the ring is borrowed exclusively.
        write(unsafe { slice::from_raw_parts_mut(self.bulk(offset, len), len) });
    }

    /// Hints that this end will soon write the slot at this place.
    #[inline]
    pub fn prefetch_slot_for_write(&self, place: u32) {
        prefetch_for_write(std::ptr::from_ref(self.slot(place)).cast());
    }

    /// Hints that this end will soon read the slot at this place.
    #[inline]
    pub fn prefetch_slot_for_read(&self, _place: u32) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: Every x86-64 processor has it, and it has no effect that a program can see.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(self.slot(_place)).cast());
        }
    }

    /// Hints that this end will soon write this range of the bulk area.
    #[inline]
    pub fn prefetch_bulk_for_write(&self, offset: u32, len: usize) {
        let start = self.bulk(offset, len);
        (0..len).step_by(LINE as usize).for_each(|at| prefetch_for_write(start.wrapping_add(at)));
    }

    #[inline]
    fn bulk(&self, offset: u32, len: usize) -> *mut u8 {
        let room = self.geometry.bulk().checked_sub(offset);
        assert!(room.is_some_and(|room| len <= room as usize), "a body is outside the bulk area");
        self.start.wrapping_add((STATUS_BYTES + self.geometry.slots() * LINE + offset) as usize)
    }
}

/// Whether `memcpy` fills lines faster after a prefetch for writing. It does on Intel's Skylake. AMD's
/// Zen 5 overwrites whole lines without fetching them, and only loses by it.
pub(crate) fn long_copies_gain_by_prefetch() -> bool {
    *VENDOR == Vendor::Intel
}

/// The word in which an endpoint's peers mark their parked channels as ready.
#[derive(Debug)]
pub(crate) struct ReadyMask(Mapping);

impl ReadyMask {
    pub const BYTES: usize = size_of::<AtomicU64>();

    pub fn map(file: &Memfd) -> io::Result<Self> {
        Mapping::shared(file, 0, Self::BYTES).map(Self)
    }

    pub fn fork_guard(&self) -> ForkGuard {
        self.0.fork_guard()
    }

    #[inline]
    pub fn word(&self) -> &AtomicU64 {
        // SAFETY: The mapping is one aligned word, and this is the only way to it.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().cast()) }
    }
}
