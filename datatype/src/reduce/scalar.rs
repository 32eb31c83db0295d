//! Single values that can be reduced.
#![forbid(unsafe_code)]

use super::{Op, Operand};
use crate::{Error, Plain, Primitive};

/// A value that a reduction can return: any [`Plain`] type, or `bool`.
///
/// A `bool` is reduced as a `u8` that is 0 or 1. It takes every [`Op`] but `Sum`.
pub trait Scalar: Copy + Send + Sync + 'static {
    /// The type that it is reduced as.
    type Plain: Plain;

    #[doc(hidden)]
    fn to_plain(self, op: Option<Op>) -> Result<Self::Plain, Error>;

    #[doc(hidden)]
    fn from_plain(value: Self::Plain) -> Self;
}

impl<T: Plain> Scalar for T {
    type Plain = T;

    #[inline]
    fn to_plain(self, _: Option<Op>) -> Result<T, Error> {
        Ok(self)
    }

    #[inline]
    fn from_plain(value: T) -> T {
        value
    }
}

impl Scalar for bool {
    type Plain = u8;

    #[inline]
    fn to_plain(self, op: Option<Op>) -> Result<u8, Error> {
        match op {
            Some(op @ Op::Sum) => {
                Err(Error::Undefined { op, operand: Operand::Real(Primitive::Bool) })
            }
            _ => Ok(self.into()),
        }
    }

    #[inline]
    fn from_plain(value: u8) -> bool {
        value != 0
    }
}
