//! The Rust types that buffers are made of.
#![allow(unsafe_code)]

mod fields;
mod map;
mod plain;
mod receivable;
mod schema;

pub use fields::{Field, Fields};
pub use plain::{Plain, bytes_of, bytes_of_mut, values_of, zeroed_vec};
pub use receivable::{Receivable, blank_vec};
pub(crate) use schema::{Schema, Validity};

use crate::sequence::Sequence;
use crate::{Datatype, Error, Located, Primitive};

/// A type whose fields can be packed: any [`Plain`] type, `bool`, and structs that derive it.
///
/// The derive describes the fields in the order of their declaration, wherever the compiler has put them. Padding, and
/// fields marked `#[telpher(skip)]`, are never read or written: a layout that touches them gets no view.
///
/// ```
/// use telpher_datatype::{Element, View};
///
/// #[derive(Element)]
/// struct Particle {
///     position: [f64; 3],
///     alive: bool,
///     #[telpher(skip)]
///     name: String,
/// }
///
/// let particles = [Particle { position: [1.0; 3], alive: true, name: "muon".into() }];
/// assert_eq!(View::from(&particles).len(), 25);
/// ```
///
/// A `bool` takes any byte but zero as `true`. A `char`, an enum or a reference has invalid values that cannot be
/// repaired like that, so such a field must be skipped:
///
/// ```compile_fail,E0277
/// #[derive(telpher_datatype::Element)]
/// struct Key(u32, char);
/// ```
///
/// ```compile_fail,E0277
/// enum Kind { Electron, Muon }
/// #[derive(telpher_datatype::Element)]
/// struct Particle(f64, Kind);
/// ```
///
/// # Safety
/// Only the derive macros implement this trait. The layout that `describe` returns has the type's size as its extent,
/// and covers, once each, only bytes of the type that are initialised and that nothing changes through a shared
/// reference. Any value may be written to them, except to a [`Primitive::Bool`].
#[diagnostic::on_unimplemented(
    note = "a struct can `#[derive(Element)]`, with `#[telpher(skip)]` on fields that are not made of numbers or bools"
)]
pub unsafe trait Element: Sized + Send + Sync + 'static {
    /// Whether the type meets the demands of [`Plain`], and is described as one run from its first byte to its last.
    #[doc(hidden)]
    const PLAIN: bool;

    /// Whether it has a skipped field, at any depth. One of no size leaves it plain, but may have no value at all.
    #[doc(hidden)]
    const SKIPS: bool = false;

    #[doc(hidden)]
    const SEQUENCE: Sequence;

    #[doc(hidden)]
    const DERIVE_ELEMENT: Fields<Self> = Fields::NEW;

    #[doc(hidden)]
    fn describe() -> Result<Datatype, Error>;
}

macro_rules! elements {
    ($($type:ty => $primitive:ident),*) => {$(
        // SAFETY: the type is that primitive.
        unsafe impl Element for $type {
            const PLAIN: bool = !matches!(Primitive::$primitive, Primitive::Bool);
            const SEQUENCE: Sequence = Sequence::one(Primitive::$primitive);

            fn describe() -> Result<Datatype, Error> {
                Ok(Primitive::$primitive.into())
            }
        }

        impl Receivable for $type {
            fn blank() -> Self {
                Self::default()
            }
        }
    )*};
}

macro_rules! numbers {
    ($($type:ty => $primitive:ident),*) => {$(
        elements!($type => $primitive);
        // SAFETY: numbers have no padding and no invalid values.
        unsafe impl Plain for $type {}
    )*};
}

elements!(bool => Bool);
numbers!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, u128 => U128, usize => USIZE, f32 => F32);
numbers!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, i128 => I128, isize => ISIZE, f64 => F64);
#[cfg(feature = "half")]
numbers!(half::f16 => F16, half::bf16 => Bf16);

// SAFETY: an array is its elements, one extent apart.
unsafe impl<T: Element, const N: usize> Element for [T; N] {
    const PLAIN: bool = T::PLAIN;
    const SKIPS: bool = T::SKIPS;
    const SEQUENCE: Sequence = T::SEQUENCE.times(N);

    fn describe() -> Result<Datatype, Error> {
        Datatype::of::<T>().contiguous(N)
    }
}

// SAFETY: `Complex<T>` is `repr(C)`, with two `T`s.
#[cfg(feature = "num-complex")]
unsafe impl<T: Element> Element for num_complex::Complex<T> {
    const PLAIN: bool = T::PLAIN;
    const SKIPS: bool = T::SKIPS;
    const SEQUENCE: Sequence = <[T; 2]>::SEQUENCE;

    fn describe() -> Result<Datatype, Error> {
        <[T; 2]>::describe()
    }
}

// SAFETY: two fields of one type leave no room for padding.
#[cfg(feature = "num-complex")]
unsafe impl<T: Plain> Plain for num_complex::Complex<T> {}

// SAFETY: `Located<T>` is `repr(C, packed)`, with a `T` and then a `u64`.
unsafe impl<T: Plain> Element for Located<T> {
    const PLAIN: bool = true;
    const SEQUENCE: Sequence = T::SEQUENCE.then(u64::SEQUENCE);

    fn describe() -> Result<Datatype, Error> {
        Self::DERIVE_ELEMENT.describe(&[Field::of::<T>(0), Field::of::<u64>(size_of::<T>())])
    }
}

// SAFETY: a packed struct has no padding.
unsafe impl<T: Plain> Plain for Located<T> {}
