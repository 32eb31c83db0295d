//! Element-wise reductions.
#![allow(unsafe_code)]

mod arithmetic;
pub(crate) mod kernel;
mod op;
mod scalar;

use kernel::{Combine, Rows};
pub use op::{Located, Op, Operand, Reducible};
pub use scalar::Scalar;

use crate::plan::Places;
use crate::sequence::Sequence;
use crate::{Error, Isa, Plain, Primitive, Signature, bytes_of, bytes_of_mut};

/// Sets each `into[i]` to `op(into[i], data[i])`.
///
/// ```
/// use telpher_datatype::{Op, reduce};
///
/// let mut totals = [1_u8, 200];
/// reduce(Op::Sum, &[2, 100], &mut totals)?;
/// assert_eq!(totals, [3, 44]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
///
/// # Errors
/// [`Error::Undefined`] if `op` makes no sense on `T`, and [`Error::Lengths`] if the slices differ in length.
#[inline]
pub fn reduce<T: Reducible>(op: Op, data: &[T], into: &mut [T]) -> Result<(), Error> {
    Reduction::of::<T>(op)?.apply(bytes_of(data), bytes_of_mut(into))
}

/// Sets each `into[i]` to `op(into[i], data[i])`, in order, in a loop compiled for the CPU's widest vectors.
///
/// ```
/// let mut levels = [200_u8, 10];
/// telpher_datatype::reduce_with(u8::saturating_add, &[100, 10], &mut levels)?;
/// assert_eq!(levels, [255, 20]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
///
/// # Errors
/// [`Error::Lengths`] if the slices differ in length.
pub fn reduce_with<T: Plain>(
    op: impl FnMut(T, T) -> T,
    data: &[T],
    into: &mut [T],
) -> Result<(), Error> {
    let rows = one_row(bytes_of_mut(into), bytes_of(data))?;
    if rows.len > 0 {
        // SAFETY: the row is two slices of `T`, one of them exclusive, and `T` is plain.
        unsafe { kernel::combine(Isa::detect(), &rows, op) }
    }
    Ok(())
}

/// As [`reduce_with`], on the bytes of `T`s at any alignment.
///
/// # Panics
/// Unless both slices hold the same whole number of values.
pub fn reduce_bytes_with<T: Plain>(into: &mut [u8], from: &[u8], op: impl FnMut(T, T) -> T) {
    let rows = one_row(into, from).ok().filter(|rows| rows.len.is_multiple_of(size_of::<T>()));
    let rows = rows.expect("both slices hold the same whole number of values");
    if rows.len > 0 {
        // SAFETY: the row is two slices, one of them exclusive, of whole `T`s, and `T` is plain.
        unsafe { kernel::combine(Isa::detect(), &rows, op) }
    }
}

#[inline]
fn one_row(into: &mut [u8], from: &[u8]) -> Result<Rows<'static>, Error> {
    if into.len() != from.len() {
        return Err(Error::Lengths { into: into.len(), from: from.len() });
    }
    Ok(Rows { into: into.as_mut_ptr(), from: from.as_ptr(), places: Places::ONE, len: from.len() })
}

/// A built-in operation on a type, both chosen at run time, as the target of an accumulate receives them.
///
/// ```
/// use telpher_datatype::{Op, Reduction, bytes_of, bytes_of_mut};
///
/// let bits = Reduction::of::<f32>(Op::Max)?.to_bits();
///
/// let mut peaks = [1.0_f32, 5.0];
/// Reduction::from_bits(bits)?.apply(bytes_of(&[3.0_f32, 4.0]), bytes_of_mut(&mut peaks))?;
/// assert_eq!(peaks, [3.0, 5.0]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    op: Op,
    operand: Operand,
    pub(crate) isa: Isa,
    pub(crate) kernel: Combine,
}

impl Reduction {
    /// `op` on `operand`.
    ///
    /// # Errors
    /// [`Error::Undefined`] if that makes no sense.
    #[inline]
    pub fn new(op: Op, operand: Operand) -> Result<Self, Error> {
        let kernel = kernel::select(op, operand).ok_or(Error::Undefined { op, operand })?;
        Ok(Self { op, operand, isa: Isa::detect(), kernel })
    }

    /// `op` on `T`.
    ///
    /// # Errors
    /// [`Error::Undefined`] if that makes no sense.
    #[inline]
    pub fn of<T: Reducible>(op: Op) -> Result<Self, Error> {
        Self::new(op, T::OPERAND)
    }

    /// The same reduction, done with `isa` instead of the widest instruction set.
    #[must_use]
    pub fn with_isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// The operation.
    pub fn op(self) -> Op {
        self.op
    }

    /// The type.
    pub fn operand(self) -> Operand {
        self.operand
    }

    /// The wire form of the operation and the type.
    pub fn to_bits(self) -> u16 {
        let (form, primitive) = match self.operand {
            Operand::Real(primitive) => (0, primitive),
            Operand::Complex(primitive) => (1, primitive),
            Operand::Located(primitive) => (2, primitive),
        };
        u16::from_be_bytes([self.op as u8, form << 6 | primitive as u8])
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    ///
    /// # Errors
    /// [`Error::Malformed`] or [`Error::Undefined`] if no reduction has these bits.
    pub fn from_bits(bits: u16) -> Result<Self, Error> {
        let [op, operand] = bits.to_be_bytes();
        let form =
            [Operand::Real, Operand::Complex, Operand::Located].get(usize::from(operand >> 6));
        match (Op::ALL.get(usize::from(op)), form, Primitive::from_id(u32::from(operand & 63))) {
            (Some(&op), Some(form), Some(primitive)) => Self::new(op, form(primitive)),
            _ => Err(Error::Malformed("unknown operation or type")),
        }
    }

    /// Reduces the elements in `data` into those in `into`. Neither has to be aligned.
    ///
    /// # Errors
    /// [`Error::Lengths`] if they differ in length, and [`Error::PartialElement`] if that is not a whole number of
    /// elements.
    #[inline]
    pub fn apply(self, data: &[u8], into: &mut [u8]) -> Result<(), Error> {
        let (rows, size) = (one_row(into, data)?, self.operand.size());
        if !rows.len.is_multiple_of(size) {
            return Err(Error::PartialElement { size });
        }
        // SAFETY: the row is two slices, one of them exclusive, of whole elements.
        unsafe { (self.kernel)(self.isa, &rows) }
        Ok(())
    }

    /// As [`apply`](Self::apply), with a kernel that is never inlined.
    ///
    /// # Safety
    /// `from.len()` bytes can be read and written at `into`, and do not overlap `from`.
    #[inline(always)]
    pub(crate) unsafe fn apply_opaque(self, into: *mut u8, from: &[u8]) -> Result<(), Error> {
        let (len, size) = (from.len(), self.operand.size());
        if len != size && !len.is_multiple_of(size) {
            return Err(Error::PartialElement { size });
        }
        let rows = Rows { into, from: from.as_ptr(), places: Places::ONE, len };
        // SAFETY: the row is of whole elements, and the caller vouches for its memory.
        unsafe { std::hint::black_box(self.kernel)(self.isa, &rows) }
        Ok(())
    }

    pub(crate) fn signature(self) -> Signature {
        match self.operand {
            Operand::Real(primitive) | Operand::Complex(primitive) => Signature::uniform(primitive),
            Operand::Located(value) => {
                Sequence::one(value).then(Sequence::one(Primitive::U64)).signature()
            }
        }
    }
}
