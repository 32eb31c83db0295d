//! The memory of one part of a window, as its owner or a peer has it mapped.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use telpher_datatype::{Error, Plain, SharedBytes};
use telpher_memory::Mapping;

use super::accessible::start;
use super::{Accessible, AccumulateLock, Location, Opcode};

/// The accumulate lock has a cache line to itself, after the data.
const LINE: usize = 64;

/// Others may change these bytes at any time, so they are reached only by copies and kernels that
/// are defined under races.
#[derive(Clone)]
pub(crate) struct Exposed {
    mapping: Arc<Mapping>,
    len: usize,
}

impl Exposed {
    /// The length of the pages of a part of `len` bytes. It saturates.
    pub fn footprint(len: usize) -> usize {
        if len == 0 { 0 } else { len.saturating_add(2 * LINE - 1) / LINE * LINE }
    }

    /// # Panics
    /// If the mapping is shorter than the [`footprint`](Self::footprint), or is that of a buffer.
    pub fn new(mapping: Arc<Mapping>, len: usize) -> Self {
        assert!(mapping.len() >= Self::footprint(len));
        // Once a mapping has been read by copy it refuses to lend slices, which would race with peers.
        mapping.read(0, &mut []);
        Self { mapping, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// An empty part has no access that could need it, and no page for it.
    #[inline]
    pub fn accumulate_lock(&self) -> Option<AccumulateLock<'_>> {
        let word = self.mapping.as_ptr().wrapping_add(self.len.next_multiple_of(LINE));
        // SAFETY: the word is aligned, is within the footprint, and is only accessed atomically.
        (self.len > 0).then(|| AccumulateLock(unsafe { AtomicU64::from_ptr(word.cast()) }))
    }

    /// As [`Accessible::perform`]. For an atomic opcode the caller holds the accumulate lock.
    #[inline(always)]
    pub fn perform(
        mut self: &Self,
        opcode: Opcode,
        location: Location<'_>,
        offset: usize,
        data: &[u8],
        fetched: &mut [u8],
    ) -> Result<(), Error> {
        Accessible::perform(&mut self, opcode, location, offset, data, fetched)
    }

    #[inline(always)]
    fn bytes(&self) -> SharedBytes<'_> {
        // SAFETY: the pages stay mapped while `self` is borrowed, and `new` has made sure that the
        // mapping lends no slice of them. `as_mut_slice` leaves the rest to its caller.
        unsafe { SharedBytes::new(ptr::slice_from_raw_parts_mut(self.mapping.as_ptr(), self.len)) }
    }

    /// # Safety
    /// No thread, process or device writes the part while the slice is in use.
    #[inline]
    pub unsafe fn as_bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while `self` is borrowed, and the caller vouches that they do not change.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr(), self.len) }
    }

    /// The whole values from byte `start` on.
    ///
    /// # Safety
    /// No thread, process or device accesses the part in any other way while the slice is in use.
    ///
    /// # Panics
    /// If `start` is not aligned for `T`.
    #[expect(clippy::mut_from_ref, reason = "exclusion is among processes")]
    pub unsafe fn as_mut_slice<T: Plain>(&self, start: usize) -> &mut [T] {
        let count = self.len.saturating_sub(start).checked_div(size_of::<T>()).unwrap_or(0);
        if count == 0 {
            return &mut [];
        }
        let first = self.mapping.as_ptr().wrapping_add(start).cast::<T>();
        assert!(first.is_aligned());
        // SAFETY: the values are aligned and within the mapping, any bytes make a valid `T` and a `T`
        // leaves no padding, and the caller vouches for the exclusion.
        unsafe { slice::from_raw_parts_mut(first, count) }
    }
}

impl Accessible for &Exposed {
    #[inline(always)]
    fn read(&self, location: Location<'_>, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        match location.layout {
            Some(layout) => self.bytes().pack(layout, location.at, offset, into),
            None => start(location.at, offset, into.len(), self.len)
                .map(|at| self.mapping.read(at, into)),
        }
    }

    #[inline(always)]
    fn write(&mut self, location: Location<'_>, offset: usize, from: &[u8]) -> Result<(), Error> {
        match location.layout {
            Some(layout) => self.bytes().unpack(layout, location.at, offset, from),
            None => start(location.at, offset, from.len(), self.len)
                .map(|at| self.mapping.write(at, from)),
        }
    }

    #[inline(always)]
    fn writable_bytes(&mut self) -> SharedBytes<'_> {
        self.bytes()
    }

    #[inline]
    fn prepare_to_write(&self, at: usize) {
        self.mapping.prepare_to_write(at);
    }
}

/// A value to be overwritten by a fetch.
#[inline]
pub(crate) fn zeroed<T: Plain>() -> T {
    // SAFETY: any bytes make a valid `Plain` value.
    unsafe { std::mem::zeroed() }
}
