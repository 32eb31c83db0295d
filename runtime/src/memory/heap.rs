//! A `Vec` whose element type has been erased, without the allocation that a `Box<dyn _>` takes.

#![allow(unsafe_code)]

use std::any::TypeId;
use std::mem::ManuallyDrop;
use std::slice;

use telpher_datatype::Plain;

/// The parts of a `Vec<T>` for some `T: Plain`, which this value owns.
pub(super) struct Heap {
    start: *mut u8,
    len: usize,
    capacity: usize,
    bytes: usize,
    element: TypeId,
    /// `free::<T>`.
    free: unsafe fn(&mut Self),
}

// SAFETY: it owns a `Vec<T>`, and `Plain` types are `Send`.
unsafe impl Send for Heap {}
// SAFETY: such a vector is `Sync` too, and a shared reference only reads it.
unsafe impl Sync for Heap {}

impl Heap {
    pub fn new<T: Plain>(values: Vec<T>) -> Self {
        let bytes = size_of_val(&values[..]);
        let (start, len, capacity) = values.into_raw_parts();
        let (element, free) = (TypeId::of::<T>(), Self::free::<T>);
        Self { start: start.cast(), len, capacity, bytes, element, free }
    }

    /// # Panics
    /// If it was made from another type.
    pub fn into_vec<T: Plain>(self) -> Vec<T> {
        assert_eq!(self.element, TypeId::of::<T>());
        let this = ManuallyDrop::new(self);
        // SAFETY: these are the parts of a `Vec<T>`, and `this` will not free them.
        unsafe { Vec::from_raw_parts(this.start.cast(), this.len, this.capacity) }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the vector's elements fill these bytes, and a `Plain` type has no padding.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and any bytes make a valid `Plain` value.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }

    /// # Safety
    /// It was made from a `Vec<T>`, and is not used again.
    unsafe fn free<T>(&mut self) {
        // SAFETY: these are that vector's parts, by the caller's promise.
        drop(unsafe { Vec::from_raw_parts(self.start.cast::<T>(), self.len, self.capacity) });
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `new` chose the function for the vector's type, and this is the last use.
        unsafe { (self.free)(self) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_comes_back_with_its_capacity_and_what_was_written() {
        let mut values = Vec::with_capacity(10);
        values.extend([1u32, 2]);
        let mut heap = Heap::new(values);
        heap.bytes_mut()[4..].copy_from_slice(&7u32.to_ne_bytes());
        let values = heap.into_vec::<u32>();
        assert_eq!((&values[..], values.capacity()), (&[1, 7][..], 10));
    }
}
