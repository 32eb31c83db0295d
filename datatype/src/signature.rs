use std::fmt;

use crate::{Datatype, Element, Primitive};

/// What a message's elements are, in 32 bits, so that a receiver can refuse the wrong type.
///
/// It depends only on the sequence of primitives: not on where they lie in memory, nor on how often the whole sequence
/// is repeated. Sequences of a single primitive are told apart exactly. Mixed ones are hashed, so two of them are
/// confused about once in 2^31.
///
/// ```
/// use telpher_datatype::{Datatype, Signature};
///
/// let column = Datatype::of::<f64>().vector(100, 1, 100)?;
/// assert_eq!(column.signature(), Signature::of::<[f64; 3]>());
/// assert_eq!(column.signature().to_string(), "f64");
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Signature(u32);

impl Signature {
    /// Untyped bytes (`u8`), which match anything in either direction.
    pub const BYTES: Self = Self::uniform(Primitive::U8);

    const MIXED: u32 = 1 << 31;

    /// The signature of any number of `T`s.
    #[inline]
    pub const fn of<T: Element>() -> Self {
        const { T::SEQUENCE.signature() }
    }

    /// The wire form.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits). Any value is allowed.
    #[inline]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    pub(crate) const fn uniform(primitive: Primitive) -> Self {
        Self(primitive as u32)
    }

    pub(crate) const fn mixed(hash: u64) -> Self {
        Self(hash as u32 | Self::MIXED)
    }

    #[inline]
    pub(crate) const fn is_mixed(self) -> bool {
        self.0 & Self::MIXED != 0
    }

    /// Whether data with either signature can be used as the other: they are equal, or one of them is bytes.
    #[inline]
    pub fn agrees(self, other: Self) -> bool {
        self == other || self == Self::BYTES || other == Self::BYTES
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Primitive::from_id(self.0) {
            Some(Primitive::U8) => f.write_str("bytes"),
            Some(primitive) => primitive.fmt(f),
            None => write!(f, "mixed elements (signature {:08x})", self.0),
        }
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Whether a message of `len` bytes with the signature `sent` is a whole number of `T`s.
///
/// ```
/// use telpher_datatype::{Signature, fits};
///
/// assert!(fits::<[f64; 3]>(Signature::of::<f64>(), 48));
/// assert!(!fits::<[f64; 3]>(Signature::of::<f64>(), 40));
/// assert!(!fits::<i32>(Signature::of::<f64>(), 48));
/// ```
#[inline]
pub fn fits<T: Element>(sent: Signature, len: usize) -> bool {
    len == 0 || (len.is_multiple_of(packed_size::<T>()) && sent.agrees(Signature::of::<T>()))
}

/// The size of a `T` in a message: without padding and skipped fields.
#[inline]
pub fn packed_size<T: Element>() -> usize {
    if T::PLAIN { size_of::<T>() } else { Datatype::of::<T>().size() }
}
