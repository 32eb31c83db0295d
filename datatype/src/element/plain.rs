//! Types that are nothing but their bytes.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, alloc_zeroed};
use std::hint::black_box;
use std::ptr::NonNull;

use super::{Fields, Receivable};

/// A type that can be sent and received as it lies in memory: numbers, arrays of them, and structs without padding.
///
/// Derive it on a `#[repr(C)]` struct. That implements [`Element`](super::Element) and [`Receivable`] too.
///
/// ```
/// use telpher_datatype::{Plain, bytes_of};
///
/// #[derive(Clone, Copy, Plain)]
/// #[repr(C)]
/// struct Sample {
///     time: f64,
///     channel: u32,
///     level: f32,
/// }
///
/// assert_eq!(bytes_of(&[Sample { time: 0.5, channel: 1, level: 2.0 }]).len(), 16);
/// ```
///
/// Padding is a compile error,
///
/// ```compile_fail,E0080
/// #[derive(Clone, Copy, telpher_datatype::Plain)]
/// #[repr(C)]
/// struct Padded(u8, f64);
/// ```
///
/// and so is a field that has invalid values. For both, derive [`Element`](super::Element) instead.
///
/// ```compile_fail,E0277
/// #[derive(Clone, Copy, telpher_datatype::Plain)]
/// #[repr(C)]
/// struct Flagged(u8, bool);
/// ```
///
/// # Safety
/// The type has no padding, and every bit pattern is a valid value of it.
#[diagnostic::on_unimplemented(
    note = "a `#[repr(C)]` struct of numbers without padding can `#[derive(Plain)]`; others can `#[derive(Element)]`"
)]
pub unsafe trait Plain: Receivable + Copy {
    #[doc(hidden)]
    const DERIVE_PLAIN: Fields<Self> = Fields::NEW;

    /// Where the derive puts its checks.
    #[doc(hidden)]
    const CHECK_PLAIN: () = ();
}

// SAFETY: an array has no bytes but those of its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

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

/// The whole values in `bytes`.
///
/// # Panics
/// If there are any, and they are not aligned.
#[inline]
pub fn values_of<T: Plain>(bytes: &[u8]) -> &[T] {
    let count = bytes.len().checked_div(size_of::<T>()).unwrap_or(0);
    let first = if count > 0 { bytes.as_ptr().cast::<T>() } else { std::ptr::dangling() };
    assert!(first.is_aligned(), "the values are aligned");
    // SAFETY: the values are aligned and within `bytes`, and any bytes make a valid `T`.
    unsafe { std::slice::from_raw_parts(first, count) }
}

/// `len` zeroed values, or `None` if there is not that much memory. Large allocations are not touched.
pub fn zeroed_vec<T: Plain>(len: usize) -> Option<Vec<T>> {
    // SAFETY: any bytes make a valid `T`.
    unsafe { allocate_zeroed(len) }
}

/// # Safety
/// Zeros are a valid `T`.
pub(super) unsafe fn allocate_zeroed<T>(len: usize) -> Option<Vec<T>> {
    /// glibc keeps blocks of up to this size in a cache for each thread, which its `calloc` does not use.
    const CACHED: usize = 1024;
    let layout = Layout::array::<T>(len).ok()?;
    let start = match layout.size() {
        0 => std::ptr::dangling_mut(),
        size @ ..=CACHED => {
            // SAFETY: the size is not zero. `black_box` keeps the compiler from making a `calloc` of these two calls.
            let start = NonNull::new(black_box(unsafe { alloc(layout) }))?;
            // SAFETY: so many bytes have just been allocated.
            unsafe { start.write_bytes(0, size) };
            start.as_ptr().cast()
        }
        // SAFETY: the size is not zero.
        _ => unsafe { alloc_zeroed(layout) }.cast::<T>(),
    };
    // SAFETY: `start` is the global allocator's, for `len` values (or needs no memory), and zeros are a valid `T`.
    (!start.is_null()).then(|| unsafe { Vec::from_raw_parts(start, len, len) })
}
