//! Mapped pages, and copies to and from them that are defined under races.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::ForkGuard;
use crate::memfd::Memfd;

/// Mapped memory that others may change at any time.
///
/// Copies behave like relaxed atomic accesses: a race yields old bytes, new bytes or a mixture,
/// and never undefined behaviour. A copy of exactly one aligned 8-byte word is not torn.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// [`UNUSED`], then [`COPIES`] or [`SLICES`] for good.
    access: AtomicU8,
    /// Whether dropping the mapping frees the file's pages.
    frees_pages: AtomicBool,
    fork_guard: ForkGuard,
}

const UNUSED: u8 = 0;
const COPIES: u8 = 1;
const SLICES: u8 = 2;

// SAFETY: The pages belong to no thread.
unsafe impl Send for Mapping {}
// SAFETY: Through a shared reference the pages are reached only atomically.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes of `file`, from `offset`, which is a multiple of the page size.
    ///
    /// # Errors
    /// If the range is outside the file, or the kernel refuses.
    pub fn shared(file: &Memfd, offset: u64, len: usize) -> io::Result<Self> {
        file.check_range(offset, len)?;
        // SAFETY: The kernel picks an unused address. The file is sealed, and covers the range.
        Self::new(len, |rights| unsafe {
            mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset)
        })
    }

    /// Maps `len` zeros that no other process can reach.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        // SAFETY: The kernel picks an unused address.
        Self::new(len, |rights| unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE)
        })
    }

    fn new(
        len: usize,
        map: impl FnOnce(ProtFlags) -> rustix::io::Result<*mut c_void>,
    ) -> io::Result<Self> {
        let start = match len {
            0 => ptr::without_provenance_mut(rustix::param::page_size()),
            _ => map(ProtFlags::READ | ProtFlags::WRITE)?,
        };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self {
            start,
            len,
            access: UNUSED.into(),
            frees_pages: false.into(),
            fork_guard: ForkGuard::new(),
        })
    }

    /// The process that mapped the pages.
    pub fn fork_guard(&self) -> ForkGuard {
        self.fork_guard
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte's address, which is page-aligned.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Fills `into` with the bytes from `offset` on.
    ///
    /// # Panics
    /// If the range is out of bounds, or this is the mapping of a [`Block`](crate::Block) that has
    /// been used through slices.
    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.range(offset, into.len());
        match <&mut [u8; 8]>::try_from(&mut *into) {
            Ok(word) if offset.is_multiple_of(8) => {
                // SAFETY: The word is aligned and in bounds, and no slice of it exists.
                *word = unsafe { AtomicU64::from_ptr(from.cast()) }.load(Relaxed).to_ne_bytes();
            }
            // SAFETY: The range is in bounds. No slice of it exists, so `into` lies elsewhere.
            _ => unsafe { racing_copy(from, into.as_mut_ptr(), into.len()) },
        }
    }

    /// Overwrites the bytes from `offset` on with `from`.
    ///
    /// # Panics
    /// As [`read`](Self::read) does.
    #[inline(always)]
    pub fn write(&self, offset: usize, from: &[u8]) {
        let to = self.range(offset, from.len());
        match <[u8; 8]>::try_from(from) {
            Ok(word) if offset.is_multiple_of(8) => {
                // SAFETY: The word is aligned and in bounds, and no slice of it exists.
                unsafe { AtomicU64::from_ptr(to.cast()) }.store(u64::from_ne_bytes(word), Relaxed);
            }
            // SAFETY: The range is in bounds. No slice of it exists, so `from` lies elsewhere.
            _ => unsafe { racing_copy(from.as_ptr(), to, from.len()) },
        }
    }

    /// Starts to fetch the cache line at `offset`, to be written soon. Any offset will do.
    #[inline]
    pub fn prepare_to_write(&self, offset: usize) {
        if offset < self.len {
            prefetch_for_write(self.as_ptr().wrapping_add(offset));
        }
    }

    /// The address of `len` bytes that are in bounds and will never be part of a slice.
    #[inline(always)]
    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "the range is outside the mapping");
        self.use_through(COPIES);
        self.as_ptr().wrapping_add(offset)
    }

    #[inline]
    fn use_through(&self, access: u8) {
        if self.access.load(Relaxed) != access {
            self.first_use(access);
        }
    }

    #[cold]
    fn first_use(&self, access: u8) {
        let earlier = self.access.compare_exchange(UNUSED, access, Relaxed, Relaxed).err();
        assert!(
            earlier.is_none_or(|earlier| earlier == access),
            "a block is used through slices or through its mapping's copies, never both"
        );
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len == 0 {
            return;
        }
        let start = self.as_ptr().cast();
        if *self.frees_pages.get_mut() && self.fork_guard.is_owner() {
            // SAFETY: Nothing borrows the pages any more. A failure only leaves them allocated.
            let _ = unsafe { mm::madvise(start, self.len, Advice::LinuxRemove) };
        }
        // SAFETY: This is the range that was mapped, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(start, self.len) };
    }
}

/// The one handle to a mapping that may lend its bytes as slices.
#[derive(Debug)]
pub(crate) struct Owner(Arc<Mapping>);

impl Owner {
    pub fn new(mapping: Mapping) -> Self {
        Self(Arc::new(mapping))
    }

    #[inline]
    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.0
    }

    /// Sets whether the file's pages are freed, for every process, once this one unmaps them.
    pub fn free_pages_on_drop(&self, free: bool) {
        self.0.frees_pages.store(free, Relaxed);
    }

    /// Forbids slices for good. Returns `false`, and does nothing, if a slice has been lent already.
    pub fn rule_out_slices(&self) -> bool {
        self.0.access.compare_exchange(UNUSED, COPIES, Relaxed, Relaxed) != Err(SLICES)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.use_through(SLICES);
        // SAFETY: The pages are mapped and initialised. The mapping's copies now refuse them, and
        // no peer may map them, so only `bytes_mut` of this, the one owner, could change them.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.use_through(SLICES);
        // SAFETY: As in `bytes`, and the one owner is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len) }
    }
}

/// Starts to take a cache line from other cores, so that a later store to it need not wait.
#[inline]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a prefetch accepts any address")]
pub fn prefetch_for_write(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: A prefetch has no effect that a program can see, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

/// The C library's `memcpy`, out of the compiler's sight.
///
/// The compiler assumes that nobody races with a `memcpy` that it recognises, but assumes nothing about a call through
/// an opaque pointer. To the processor, `memcpy`'s loads and stores are the same as relaxed atomics.
///
/// # Safety
/// Both ranges are valid for `len` bytes, and do not overlap.
#[inline]
pub(crate) unsafe fn racing_copy(from: *const u8, to: *mut u8, len: usize) {
    type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMCPY: Memcpy = libc::memcpy;
    // SAFETY: A static can be read, and the caller vouches for the ranges.
    unsafe { ptr::read_volatile(&raw const MEMCPY)(to.cast(), from.cast(), len) };
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn copies_change_exactly_their_range() {
        let pattern: Vec<u8> = (1..=80).collect();
        for (offset, len) in (0..17).flat_map(|offset| (0..=80).map(move |len| (offset, len))) {
            let mapping = Mapping::private(100).unwrap();
            mapping.write(offset, &pattern[..len]);

            let (mut whole, mut expected, mut part) = ([9; 100], [0; 100], vec![0; len]);
            expected[offset..][..len].copy_from_slice(&pattern[..len]);
            mapping.read(0, &mut whole);
            mapping.read(offset, &mut part);
            assert_eq!((whole, &part[..]), (expected, &pattern[..len]));
        }
    }

    #[test]
    fn copies_out_of_bounds_are_refused() {
        let mapping = Mapping::private(16).unwrap();
        mapping.write(16, &[]);
        for (offset, len) in [(17, 0), (16, 1), (9, 8), (usize::MAX - 7, 8)] {
            assert!(catch_unwind(|| mapping.write(offset, &vec![0; len])).is_err());
            assert!(catch_unwind(|| mapping.read(offset, &mut vec![0; len])).is_err());
        }
    }

    #[test]
    fn a_file_is_not_mapped_past_its_end() {
        let file = Memfd::create("test", 1 << 16).unwrap();
        assert!(Mapping::shared(&file, 0, 1 << 16).is_ok());
        for (offset, len) in [(0, (1 << 16) + 1), (1 << 16, 1), (u64::MAX << 16, 1 << 17)] {
            let error = Mapping::shared(&file, offset, len).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn slices_and_copies_exclude_each_other() {
        let lent = Owner::new(Mapping::private(8).unwrap());
        assert_eq!(lent.bytes(), [0; 8]);
        assert!(catch_unwind(|| lent.mapping().write(0, &[1])).is_err());

        let copied = Owner::new(Mapping::private(8).unwrap());
        copied.mapping().write(0, &[1]);
        assert!(catch_unwind(|| copied.bytes().len()).is_err());
    }
}
