use std::fmt;

use crate::Plain;

/// What a message's elements are, in 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Signature(u32);

impl Signature {
    /// Untyped bytes, which match anything.
    pub const BYTES: Self = Self(0);

    /// The signature of any number of `T`s.
    #[inline]
    pub const fn of<T: Plain>() -> Self {
        T::SIGNATURE
    }

    /// The form that travels.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits). Any value is allowed.
    #[inline]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    #[inline]
    pub(crate) fn agrees(self, other: Self) -> bool {
        self == other || self == Self::BYTES || other == Self::BYTES
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["bytes", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32", "f64"];
        f.write_str(names.get(self.0 as usize).unwrap_or(&"mixed elements"))
    }
}

/// Whether a message of `len` bytes with the signature `sent` is a whole number of `T`s.
#[inline]
pub fn fits<T: Plain>(sent: Signature, len: usize) -> bool {
    len == 0 || (len.is_multiple_of(size_of::<T>()) && sent.agrees(T::SIGNATURE))
}
