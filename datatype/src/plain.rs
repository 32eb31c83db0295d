//! Types that are nothing but their bytes.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed};

use crate::Signature;

/// A type that can be sent and received as it lies in memory.
///
/// # Safety
/// The type has no padding, and every bit pattern is a valid value of it.
pub unsafe trait Plain: Copy + Send + Sync + 'static {
    #[doc(hidden)]
    const SIGNATURE: Signature;
}

macro_rules! plain {
    ($($id:literal $t:ty),*) => {$(
        // SAFETY: numbers have no padding and no invalid values.
        unsafe impl Plain for $t {
            const SIGNATURE: Signature = Signature::from_bits($id);
        }
    )*};
}
plain!(0 u8, 1 i8, 2 u16, 3 i16, 4 u32, 5 i32, 6 u64, 7 i64, 8 f32, 9 f64, 6 usize, 7 isize);

// SAFETY: an array has no bytes but those of its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {
    const SIGNATURE: Signature = T::SIGNATURE;
}

/// The bytes of `values`.
#[inline]
pub fn bytes_of<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: `T` has no padding, so every byte is initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// The bytes of `values`, for writing.
#[inline]
pub fn bytes_of_mut<T: Plain>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: every byte is initialised, and whatever is written makes a valid `T`.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}

/// `len` zeroed values, or `None` if there is not that much memory. Large allocations are not touched.
pub fn zeroed_vec<T: Plain>(len: usize) -> Option<Vec<T>> {
    let layout = Layout::array::<T>(len).ok()?;
    let start = match layout.size() {
        0 => std::ptr::dangling_mut(),
        // SAFETY: the size is not zero.
        _ => unsafe { alloc_zeroed(layout) }.cast::<T>(),
    };
    // SAFETY: `start` is the global allocator's, for `len` values (or needs no memory), and zeros are a valid `T`.
    (!start.is_null()).then(|| unsafe { Vec::from_raw_parts(start, len, len) })
}
