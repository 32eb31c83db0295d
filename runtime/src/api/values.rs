//! Buffers whose element type the compiler checks, and infers for bare literals.

#[cfg(feature = "ndarray")]
use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};
use telpher_datatype::{Element, Plain, View, ViewMut};

use crate::collectives::Buffers;
use crate::{Buffer, SharedBuffer};

/// Values of `T` for a window or a collective to read: a slice, array, `Vec` or [`Buffer`], an
/// `ndarray` array, or a [`View`]. Text and `Bytes` are values of `u8`.
///
/// A view does not show its type, which is checked when the operation runs. Name `T` where no other
/// argument does: `world.allreduce::<f64>(..)`.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// let window = world.window::<u8>(8).await?;
/// window.write(0, &[1, 2, 3])?; // three bytes
/// window.write(4, telpher::datatype::View::from(&[0.5f32]))?; // four more
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0277
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// let window = world.window::<u8>(8).await?;
/// window.write(4, &[0.5f32])?;
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not lend values of `{T}`",
    note = "pass a reference to a slice or array of `{T}`, or a `View`, whose type is checked at run time"
)]
pub trait Values<'a, T>: Into<View<'a>> + sealed::Of<T> {}

/// Values of `T` for a window or a collective to write: a slice, array, `Vec` or [`Buffer`], an
/// `ndarray` array, or a [`ViewMut`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not lend room for values of `{T}`",
    note = "pass `&mut` a slice or array of `{T}`, or a `ViewMut`, whose type is checked at run time"
)]
pub trait ValuesMut<'a, T>: Into<ViewMut<'a>> + sealed::OfMut<T> {}

/// The input of a collective: [`Values`], or [`InPlace`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a collective's input of `{T}`",
    note = "pass `&values` or `&[value]`, a `View`, or `InPlace`"
)]
pub trait Input<'a, T>: sealed::Input<'a, T> {}

/// In place of a collective's `data`: the input is in `into`, and the result replaces it.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// use telpher::{InPlace, datatype::Op};
///
/// let mut peaks = [0.5, 2.0];
/// world.allreduce(Op::Max, InPlace, &mut peaks).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InPlace;

#[inline]
pub(super) fn buffers<'a, T>(data: impl Input<'a, T>, into: impl ValuesMut<'a, T>) -> Buffers<'a> {
    Buffers { data: data.view(), into: into.into() }
}

mod sealed {
    pub trait Of<T> {}

    pub trait OfMut<T> {}

    pub trait Input<'a, T> {
        /// `None` for [`InPlace`](super::InPlace).
        fn view(self) -> Option<super::View<'a>>;
    }
}

impl<T> Input<'_, T> for InPlace {}

impl<'a, T> sealed::Input<'a, T> for InPlace {
    #[inline]
    fn view(self) -> Option<View<'a>> {
        None
    }
}

/// Each line has an implementation's generics, its type, and the type of its values.
macro_rules! values {
    (read: $([$($generics:tt)*] $type:ty => $value:ty,)*) => {$(
        impl<'a, $($generics)*> Values<'a, $value> for $type {}
        impl<'a, $($generics)*> sealed::Of<$value> for $type {}
        impl<'a, $($generics)*> Input<'a, $value> for $type {}
        impl<'a, $($generics)*> sealed::Input<'a, $value> for $type {
            #[inline]
            fn view(self) -> Option<View<'a>> {
                Some(self.into())
            }
        }
    )*};
    (write: $([$($generics:tt)*] $type:ty => $value:ty,)*) => {$(
        impl<'a, $($generics)*> ValuesMut<'a, $value> for $type {}
        impl<'a, $($generics)*> sealed::OfMut<$value> for $type {}
    )*};
}

values! { read:
    [T: Element] &'a [T] => T,
    [T: Element] &'a mut [T] => T,
    [T: Element] &'a Vec<T> => T,
    [T: Element] &'a mut Vec<T> => T,
    [T: Element] &'a Box<[T]> => T,
    [T: Element, const N: usize] &'a [T; N] => T,
    [T: Element, const N: usize] &'a mut [T; N] => T,
    [T: Plain] &'a Buffer<T> => T,
    [T: Plain] &'a SharedBuffer<T> => T,
    [T: Element] View<'a> => T,
    [T: Element] &View<'a> => T,
    [] &'a str => u8,
    [] &'a String => u8,
    [] &'a bytes::Bytes => u8,
    [] &'a bytes::BytesMut => u8,
}

values! { write:
    [T: Element] &'a mut [T] => T,
    [T: Element] &'a mut Vec<T> => T,
    [T: Element] &'a mut Box<[T]> => T,
    [T: Element, const N: usize] &'a mut [T; N] => T,
    [T: Plain] &'a mut Buffer<T> => T,
    [T: Element] ViewMut<'a> => T,
    [T: Element] &'a mut ViewMut<'_> => T,
}

#[cfg(feature = "ndarray")]
values! { read:
    [T: Element, D: Dimension] ArrayView<'a, T, D> => T,
    [T: Element, D: Dimension] &'a ArrayRef<T, D> => T,
    [T: Element, S: Data<Elem = T>, D: Dimension] &'a ArrayBase<S, D> => T,
}

#[cfg(feature = "ndarray")]
values! { write:
    [T: Element, D: Dimension] ArrayViewMut<'a, T, D> => T,
    [T: Element, D: Dimension] &'a mut ArrayRef<T, D> => T,
    [T: Element, S: DataMut<Elem = T>, D: Dimension] &'a mut ArrayBase<S, D> => T,
}
