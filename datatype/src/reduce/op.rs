//! The operations, and the types that they work on.
#![forbid(unsafe_code)]

use std::fmt;

use crate::{Plain, Primitive};

/// A built-in reduction. Each combines an element of the destination with one of the source, and keeps the result.
///
/// | Operations | Types |
/// | --- | --- |
/// | `Sum`, `Product` | integers of 8 to 64 bits, floats, complex numbers |
/// | `Min`, `Max` | the same integers, floats, and either of them [`Located`] |
/// | bitwise and logical | the same integers |
/// | `Replace` | all |
///
/// Integers wrap. **If either operand is NaN, or the result is, then the result is the positive quiet NaN with no
/// payload**, for `Min` and `Max` too; only `Replace` keeps a NaN's bits. -0 is less than +0. So no result
/// depends on the instruction set, and none but `Replace`'s on the order of the operands.
// The discriminants are part of the wire form, so add new variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Op {
    /// `a + b`
    Sum,
    /// `a * b`
    Product,
    /// The lesser. On [`Located`] values it is MPI's `MINLOC`.
    #[doc(alias = "minloc")]
    Min,
    /// The greater. On [`Located`] values it is MPI's `MAXLOC`.
    #[doc(alias = "maxloc")]
    Max,
    /// `a & b`
    BitAnd,
    /// `a | b`
    BitOr,
    /// `a ^ b`
    BitXor,
    /// 1 if neither is zero, and else 0.
    LogicalAnd,
    /// 1 if either is not zero, and else 0.
    LogicalOr,
    /// 1 if just one is not zero, and else 0.
    LogicalXor,
    /// The source's element.
    Replace,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Self] = {
        use Op::*;
        &[Sum, Product, Min, Max, BitAnd, BitOr, BitXor, LogicalAnd, LogicalOr, LogicalXor, Replace]
    };
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The type of a reduction's elements, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operand {
    /// One number.
    Real(Primitive),
    /// A real part, then an imaginary part.
    Complex(Primitive),
    /// A [`Located`] number.
    Located(Primitive),
}

impl Operand {
    /// The size of an element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Real(number) => number.size(),
            Self::Complex(part) => 2 * part.size(),
            Self::Located(value) => value.size() + size_of::<u64>(),
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Real(number) => number.fmt(f),
            Self::Complex(part) => write!(f, "Complex<{part}>"),
            Self::Located(value) => write!(f, "Located<{value}>"),
        }
    }
}

/// A type that built-in reductions work on. An array is reduced element by element, and so can be a
/// struct of one kind of number that implements this.
#[diagnostic::on_unimplemented(
    note = "any other type can be reduced with a closure, by `reduce_with`"
)]
pub trait Reducible: Plain {
    /// The type as a value.
    const OPERAND: Operand;
}

impl<T: Reducible, const N: usize> Reducible for [T; N] {
    const OPERAND: Operand = T::OPERAND;
}

macro_rules! reducible {
    ($($type:ty => $primitive:ident),*) => {$(
        impl Reducible for $type {
            const OPERAND: Operand = Operand::Real(Primitive::$primitive);
        }

        impl Reducible for Located<$type> {
            const OPERAND: Operand = Operand::Located(Primitive::$primitive);
        }
    )*};
}

reducible!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => USIZE, f32 => F32);
reducible!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => ISIZE, f64 => F64);
#[cfg(feature = "half")]
reducible!(half::f16 => F16, half::bf16 => Bf16);

#[cfg(feature = "num-complex")]
impl Reducible for num_complex::Complex32 {
    const OPERAND: Operand = Operand::Complex(Primitive::F32);
}

#[cfg(feature = "num-complex")]
impl Reducible for num_complex::Complex64 {
    const OPERAND: Operand = Operand::Complex(Primitive::F64);
}

/// A value and where it was found, for [`Op::Min`] and [`Op::Max`] with location.
///
/// Of equal values the one with the lower index wins. A NaN wins over every number, so it is found rather than lost. It
/// has no padding, so it is [`Plain`].
///
/// ```
/// use telpher_datatype::{Located, Op, reduce};
///
/// let mut best = [Located::new(2.5, 0)];
/// reduce(Op::Min, &[Located::new(1.5, 7)], &mut best)?;
/// assert_eq!((best[0].value(), best[0].index()), (1.5, 7));
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C, packed)]
pub struct Located<T: Copy> {
    value: T,
    index: u64,
}

impl<T: Copy> Located<T> {
    /// `value`, found at `index`: a rank, say, or a position in an array.
    #[inline(always)]
    pub const fn new(value: T, index: u64) -> Self {
        Self { value, index }
    }

    /// The value.
    #[inline(always)]
    pub const fn value(self) -> T {
        self.value
    }

    /// Where it was found.
    #[inline(always)]
    pub const fn index(self) -> u64 {
        self.index
    }
}
