//! Types that a receive can make by itself.
#![allow(unsafe_code)]

use super::Element;
use super::plain::allocate_zeroed;
use crate::{Located, Plain};

/// An [`Element`] that a receive can allocate, as `recv_vec` does.
///
/// Every [`Plain`](crate::Plain) type is one, and so is `bool`. So is a struct that derives `Element`, if each of its
/// skipped fields has a `Default`, which it then gets.
#[diagnostic::on_unimplemented(
    note = "a struct can `#[derive(Element)]`, and each field with `#[telpher(skip)]` needs a `Default`"
)]
pub trait Receivable: Element {
    /// A value for a message to overwrite.
    #[doc(hidden)]
    fn blank() -> Self;
}

impl<T: Receivable, const N: usize> Receivable for [T; N] {
    fn blank() -> Self {
        std::array::from_fn(|_| T::blank())
    }
}

#[cfg(feature = "num-complex")]
impl<T: Receivable> Receivable for num_complex::Complex<T> {
    fn blank() -> Self {
        Self::new(T::blank(), T::blank())
    }
}

impl<T: Plain> Receivable for Located<T> {
    fn blank() -> Self {
        Self::new(T::blank(), 0)
    }
}

/// `len` blank values, or `None` if there is not that much memory.
pub fn blank_vec<T: Receivable>(len: usize) -> Option<Vec<T>> {
    if T::PLAIN && !T::SKIPS && !std::mem::needs_drop::<T>() {
        // SAFETY: any bytes make a valid value of a type that meets the demands of `Plain`, and hides no field.
        return unsafe { allocate_zeroed(len) };
    }
    let mut values = Vec::new();
    values.try_reserve_exact(len).ok()?;
    values.resize_with(len, T::blank);
    Some(values)
}
