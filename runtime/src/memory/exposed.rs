//! The memory of one part of a window, as its owner or a peer has it mapped.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use telpher_datatype::{Error, Plain, SharedBytes};
use telpher_shm::Mapping;

use super::{Latch, Site, Verb};

/// The latch has a cache line to itself, after the data.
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
        // From its first copy on, a mapping refuses to lend slices.
        mapping.read(0, &mut []);
        Self { mapping, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// An empty part has no access that could need it, and no page for it.
    #[inline]
    pub fn latch(&self) -> Option<Latch<'_>> {
        let word = self.mapping.as_ptr().wrapping_add(self.len.next_multiple_of(LINE));
        // SAFETY: the word is aligned, is within the footprint, and is only accessed atomically.
        (self.len > 0).then(|| Latch(unsafe { AtomicU64::from_ptr(word.cast()) }))
    }

    #[inline]
    pub fn prepare_to_write(&self, at: usize) {
        self.mapping.prepare_to_write(at);
    }

    /// Does `verb` to the packed bytes of `site` from `offset` on. `data` and `fetched` have the
    /// lengths that the verb calls for. For an atomic verb the caller holds the latch.
    #[inline(always)]
    pub fn perform(
        &self,
        verb: Verb,
        site: Site<'_>,
        offset: usize,
        data: &[u8],
        fetched: &mut [u8],
    ) -> Result<(), Error> {
        if verb.fetches() > 0 {
            self.read(site, offset, fetched)?;
        }
        match verb {
            Verb::Put => self.write(site, offset, data),
            Verb::Accumulate(reduction) | Verb::GetAccumulate(reduction) => match site.layout {
                Some(layout) => self.bytes().reduce_into(layout, site.at, offset, reduction, data),
                None => self.bytes().reduce(site.at.saturating_add(offset), reduction, data),
            },
            Verb::CompareAndSwap => match data.split_at(fetched.len()) {
                (expected, new) if expected == fetched => self.write(site, offset, new),
                _ => Ok(()),
            },
            Verb::Get | Verb::GetAtomic => Ok(()),
        }
    }

    #[inline(always)]
    fn read(&self, site: Site<'_>, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        match site.layout {
            Some(layout) => self.bytes().pack(layout, site.at, offset, into),
            None => self.start(site.at, offset, into.len()).map(|at| self.mapping.read(at, into)),
        }
    }

    #[inline(always)]
    fn write(&self, site: Site<'_>, offset: usize, from: &[u8]) -> Result<(), Error> {
        match site.layout {
            Some(layout) => self.bytes().unpack(layout, site.at, offset, from),
            None => self.start(site.at, offset, from.len()).map(|at| self.mapping.write(at, from)),
        }
    }

    #[inline(always)]
    fn start(&self, at: usize, offset: usize, len: usize) -> Result<usize, Error> {
        let offset = at.saturating_add(offset);
        let is_inside = offset <= self.len && len <= self.len - offset;
        if is_inside { Ok(offset) } else { Err(Error::PastEnd { offset, len, total: self.len }) }
    }

    #[inline(always)]
    fn bytes(&self) -> SharedBytes<'_> {
        // SAFETY: the pages stay mapped while `self` is borrowed, and `new` has made sure that the
        // mapping lends no slice of them. `as_mut_slice` leaves the rest to its caller.
        unsafe { SharedBytes::new(ptr::slice_from_raw_parts_mut(self.mapping.as_ptr(), self.len)) }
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

/// A value to be overwritten by a fetch.
#[inline]
pub(crate) fn zeroed<T: Plain>() -> T {
    // SAFETY: any bytes make a valid `Plain` value.
    unsafe { std::mem::zeroed() }
}
