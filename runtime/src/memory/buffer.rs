//! Typed memory from an endpoint's pool.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, slice};

use telpher_datatype::{Plain, View, ViewMut};

use super::Pages;

/// Values in memory that peers can map and devices can reach, from
/// [`Communicator::buffer`](crate::Communicator::buffer).
///
/// It is used as a slice. A long message that is sent from one with
/// [`send_owned`](crate::Peer::send_owned) is copied once over shared memory. Over RDMA the device
/// reads it, and if it is also received into one, no CPU copies it at all.
///
/// Making one takes system calls, so keep it and use it again.
pub struct Buffer<T> {
    pages: Pages,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Plain> Buffer<T> {
    /// # Panics
    /// If the pages are too few for `len` values.
    pub(crate) fn new(pages: Pages, len: usize) -> Self {
        const { assert!(align_of::<T>() <= 4096, "a buffer is aligned to a page at most") };
        let bytes = pages.block.bytes();
        assert!(size_of::<T>().checked_mul(len).is_some_and(|needed| needed <= bytes.len()));
        assert!(Self::has_no_bytes(len) || bytes.as_ptr().cast::<T>().is_aligned());
        Self { pages, len, element: PhantomData }
    }

    pub(super) fn into_pages(self) -> Pages {
        self.pages
    }

    fn has_no_bytes(len: usize) -> bool {
        len == 0 || size_of::<T>() == 0
    }
}

impl<T: Plain> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let bytes = NonNull::from(self.pages.block.bytes());
        let start = if Self::has_no_bytes(self.len) { NonNull::dangling() } else { bytes.cast() };
        // SAFETY: `new` checked the length and alignment of the bytes, which stay borrowed with
        // `self`, and any bytes make a valid `Plain` value.
        unsafe { slice::from_raw_parts(start.as_ptr(), self.len) }
    }
}

impl<T: Plain> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes = NonNull::from(self.pages.block.bytes_mut());
        let start = if Self::has_no_bytes(self.len) { NonNull::dangling() } else { bytes.cast() };
        // SAFETY: as in `deref`, and a `Plain` value has no padding to leave in the bytes.
        unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len) }
    }
}

impl<T: Plain + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<'a, T: Plain> From<&'a Buffer<T>> for View<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer[..].into()
    }
}

impl<'a, T: Plain> From<&'a mut Buffer<T>> for ViewMut<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        (&mut buffer[..]).into()
    }
}
