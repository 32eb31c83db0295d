//! The one loop behind every reduction, and the table of its instances.

use std::marker::PhantomData;

use super::arithmetic::{Bf16, F16, F32, F64, Number, extreme_located};
use crate::isa::Kernel;
use crate::plan::Places;
use crate::{Isa, Op, Operand, Primitive};

/// From this many bytes on, it pays to do a few elements first so that no store straddles two cache lines.
const ALIGN_FROM: usize = 2048;

/// A row of `len` bytes at each of `places` from `into`, to be combined with consecutive rows at `from`.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub into: *mut u8,
    pub from: *const u8,
    pub places: Places<'a>,
    pub len: usize,
}

/// An instance of [`combine`].
pub(super) type Combine = unsafe fn(Isa, &Rows<'_>);

/// Sets each `a` in the rows to `op(a, b)`.
///
/// # Safety
/// Each row is a whole number of `T`s, at any alignment, and any bytes are a valid `T`. Those of `into` can be read and
/// written, and are apart from those of `from`, which can be read.
#[inline(always)]
pub(super) unsafe fn combine<T: Copy>(isa: Isa, rows: &Rows<'_>, mut op: impl FnMut(T, T) -> T) {
    if rows.len != size_of::<T>() {
        // SAFETY: the caller's promise.
        return unsafe { isa.run(Combination { rows, op, element: PhantomData }) };
    }
    let (into, mut from) = (rows.into, rows.from.cast::<T>());
    rows.places.for_each(|offset| {
        let into = into.wrapping_offset(offset).cast::<T>();
        // SAFETY: each row is one `T`.
        unsafe { into.write_unaligned(op(into.read_unaligned(), from.read_unaligned())) }
        from = from.wrapping_add(1);
    });
}

struct Combination<'a, T, F> {
    rows: &'a Rows<'a>,
    op: F,
    element: PhantomData<T>,
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

impl<T: Copy, F: FnMut(T, T) -> T> Kernel for Combination<'_, T, F> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(mut self) {
        let Rows { into, from, places, len } = *self.rows;
        let (mut from, count) = (from.cast::<Unaligned<T>>(), len / size_of::<T>().max(1));
        places.for_each(
            #[inline(always)]
            |offset| {
                let mut into = into.wrapping_offset(offset).cast::<Unaligned<T>>();
                let misaligned = if len < ALIGN_FROM {
                    0
                } else {
                    into.addr().wrapping_neg() % WIDTH.max(1) / size_of::<T>()
                };
                let (mut next, mut rest) = (if misaligned > 0 { misaligned } else { count }, count);
                while rest > 0 {
                    // SAFETY: both are the next `next` elements of a row, and `combine`'s caller has vouched for those.
                    unsafe {
                        let slices = (
                            std::slice::from_raw_parts_mut(into, next),
                            std::slice::from_raw_parts(from, next),
                        );
                        zip::<T, WIDTH>(slices.0, slices.1, &mut self.op);
                        (into, from) = (into.add(next), from.add(next));
                    }
                    rest -= next;
                    next = rest;
                }
            },
        );
    }
}

#[inline(always)]
fn zip<T: Copy, const WIDTH: usize>(
    into: &mut [Unaligned<T>],
    from: &[Unaligned<T>],
    op: &mut impl FnMut(T, T) -> T,
) {
    for (a, b) in into.iter_mut().zip(from) {
        a.0 = op(a.0, b.0);
        if WIDTH == 0 {
            // Keeps the loop scalar, so that it is an independent reference for the others.
            std::hint::black_box(());
        }
    }
}

macro_rules! kernel {
    ($type:ty, $op:expr) => {
        // SAFETY: a `Combine` has the conditions of `combine`, and every type in the table is valid as any bytes.
        (|isa, rows| unsafe { combine::<$type>(isa, rows, $op) }) as Combine
    };
}

/// The kernel for `op` on `operand`, if that is defined. Where the bits come out the same, types share a kernel.
pub(super) fn select(op: Op, operand: Operand) -> Option<Combine> {
    use Primitive as P;
    macro_rules! by_type {
        ($function:ident, $number:expr) => {
            match $number {
                P::U8 => $function::<u8>(op),
                P::U16 => $function::<u16>(op),
                P::U32 => $function::<u32>(op),
                P::U64 => $function::<u64>(op),
                P::I8 => $function::<i8>(op),
                P::I16 => $function::<i16>(op),
                P::I32 => $function::<i32>(op),
                P::I64 => $function::<i64>(op),
                P::F16 => $function::<F16>(op),
                P::Bf16 => $function::<Bf16>(op),
                P::F32 => $function::<F32>(op),
                P::F64 => $function::<F64>(op),
                P::U128 | P::I128 | P::Bool => None,
            }
        };
    }
    match (op, operand) {
        (Op::Replace, _) => Some(kernel!(u8, |_, b| b)),
        (Op::Min | Op::Max, Operand::Real(number)) => by_type!(extreme, number),
        (Op::Min | Op::Max, Operand::Located(number)) => by_type!(located, number),
        (_, Operand::Real(P::U8 | P::I8)) => integer::<u8>(op),
        (_, Operand::Real(P::U16 | P::I16)) => integer::<u16>(op),
        (_, Operand::Real(P::U32 | P::I32)) => integer::<u32>(op),
        (_, Operand::Real(P::U64 | P::I64)) => integer::<u64>(op),
        (_, Operand::Real(P::F16)) => arithmetic::<F16>(op),
        (_, Operand::Real(P::Bf16)) => arithmetic::<Bf16>(op),
        (_, Operand::Real(P::F32)) | (Op::Sum, Operand::Complex(P::F32)) => arithmetic::<F32>(op),
        (_, Operand::Real(P::F64)) | (Op::Sum, Operand::Complex(P::F64)) => arithmetic::<F64>(op),
        (Op::Product, Operand::Complex(P::F32)) => Some(kernel!([F32; 2], F32::complex_product)),
        (Op::Product, Operand::Complex(P::F64)) => Some(kernel!([F64; 2], F64::complex_product)),
        _ => None,
    }
}

fn extreme<T: Number>(op: Op) -> Option<Combine> {
    Some(if op == Op::Max {
        kernel!(T, T::extreme::<true>)
    } else {
        kernel!(T, T::extreme::<false>)
    })
}

fn located<T: Number>(op: Op) -> Option<Combine> {
    Some(if op == Op::Max {
        kernel!(_, extreme_located::<true, T>)
    } else {
        kernel!(_, extreme_located::<false, T>)
    })
}

fn arithmetic<T: Number>(op: Op) -> Option<Combine> {
    match op {
        Op::Sum => Some(kernel!(T, T::sum)),
        Op::Product => Some(kernel!(T, T::product)),
        _ => None,
    }
}

fn integer<T>(op: Op) -> Option<Combine>
where
    T: Number
        + From<bool>
        + Eq
        + std::ops::BitAnd<Output = T>
        + std::ops::BitOr<Output = T>
        + std::ops::BitXor<Output = T>,
{
    #[inline(always)]
    fn truth<T: From<bool> + Eq>(value: T) -> bool {
        value != T::from(false)
    }
    Some(match op {
        Op::BitAnd => kernel!(T, |a, b| a & b),
        Op::BitOr => kernel!(T, |a, b| a | b),
        Op::BitXor => kernel!(T, |a, b| a ^ b),
        Op::LogicalAnd => kernel!(T, |a, b| T::from(truth(a) & truth(b))),
        Op::LogicalOr => kernel!(T, |a, b| T::from(truth(a) | truth(b))),
        Op::LogicalXor => kernel!(T, |a, b| T::from(truth(a) ^ truth(b))),
        _ => return arithmetic::<T>(op),
    })
}
