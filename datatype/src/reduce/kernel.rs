//! The one loop behind every reduction, and the table of its instances.

use std::array;
use std::ops::{BitAnd, BitOr, BitXor};

use super::arithmetic::{Bf16, F16, F32, F64, Number, extreme_located};
use crate::isa::Kernel;
use crate::plan::Places;
use crate::{Isa, Op, Operand, Primitive};

/// In a row of at least this many bytes, it pays to peel off a few elements so that no store straddles two cache lines.
const ALIGN_FROM: usize = 2048;
const LINE: usize = 64;
/// Rows of up to this many elements are too short for a vector loop. They are reduced a column at a time.
const SHORT_ROW: usize = 6;
/// How many short rows are done together. They must stay in the L1 cache from the first column to the last.
const TILE: usize = 128;
/// How many elements of a column are loaded before any is stored, which lets the compiler put them in a vector.
const GROUP: usize = 4;

/// A row of `len` bytes at each of `places` from `into`, to be combined with consecutive rows at `from`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub into: *mut u8,
    pub from: *const u8,
    pub places: Places<'a>,
    pub len: usize,
}

/// An instance of [`combine`].
pub(crate) type Combine = unsafe fn(Isa, &Rows<'_>);

/// Sets each `a` in the rows to `op(a, b)`.
///
/// # Safety
/// Each row is a whole number of `T`s, at any alignment, and any bytes are a valid `T`. The rows of `into` can be read
/// and written. The rows of `from` can be read, and do not overlap them.
#[inline(always)]
pub(crate) unsafe fn combine<T: Copy>(isa: Isa, rows: &Rows<'_>, mut op: impl FnMut(T, T) -> T) {
    if let Rows { into, from, places: Places::Strided { count: 1, .. }, len } = *rows {
        let (into, from) = (into.cast::<T>(), from.cast::<T>());
        if len == size_of::<T>() {
            // SAFETY: this is the one element.
            return unsafe {
                into.write_unaligned(op(into.read_unaligned(), from.read_unaligned()))
            };
        } else if len > SHORT_ROW * size_of::<T>() {
            // SAFETY: this is the one row.
            return unsafe { combine_row(isa, into, from, len / size_of::<T>().max(1), op) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { combine_many(isa, rows, op) }
}

/// Reduces a single row. It is separate from [`combine_many`], whose prologue would add 5% to a sum of 8 KiB.
///
/// # Safety
/// As for [`combine`], with one row of `count` elements.
#[inline(never)]
unsafe fn combine_row<T: Copy>(
    isa: Isa,
    into: *mut T,
    from: *const T,
    count: usize,
    mut op: impl FnMut(T, T) -> T,
) {
    // SAFETY: the caller's promise.
    unsafe { Row { into: into.cast(), from: from.cast(), count, op: &mut op }.combine(isa) }
}

/// Out of line, so that an atomic on one element sets up no stack frame.
///
/// # Safety
/// As for [`combine`].
#[inline(never)]
unsafe fn combine_many<T: Copy>(isa: Isa, rows: &Rows<'_>, mut op: impl FnMut(T, T) -> T) {
    let (Rows { into, mut from, places, len }, size) = (*rows, size_of::<T>());
    let count = len / size.max(1);
    if count > SHORT_ROW {
        return places.for_each(|offset| {
            let into = into.wrapping_offset(offset).cast();
            // SAFETY: this is one row.
            unsafe { Row { into, from: from.cast(), count, op: &mut op }.combine(isa) }
            from = from.wrapping_add(len);
        });
    }
    for first in (0..places.count()).step_by(TILE) {
        let (offset, places) = places.slice(first, TILE.min(places.count() - first));
        for column in (0..count).map(|i| i * size) {
            let into =
                |i| into.wrapping_offset(offset + places.get(i)).wrapping_add(column).cast::<T>();
            let from = |i| from.wrapping_add((first + i) * len + column).cast::<T>();
            // SAFETY: each is an element of a row.
            let mut combined =
                |i| unsafe { op(into(i).read_unaligned(), from(i).read_unaligned()) };
            let grouped = places.count() / GROUP * GROUP;
            for start in (0..grouped).step_by(GROUP) {
                let values: [T; GROUP] = array::from_fn(|i| combined(start + i));
                // SAFETY: likewise.
                (0..GROUP).for_each(|i| unsafe { into(start + i).write_unaligned(values[i]) });
            }
            // SAFETY: likewise.
            (grouped..places.count()).for_each(|i| unsafe { into(i).write_unaligned(combined(i)) });
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

struct Row<'a, T, F> {
    into: *mut Unaligned<T>,
    from: *const Unaligned<T>,
    count: usize,
    op: &'a mut F,
}

impl<T: Copy, F: FnMut(T, T) -> T> Row<'_, T, F> {
    /// Reduces the row. A long row is split at its first cache-line boundary, so that the main loop's stores are
    /// aligned.
    ///
    /// # Safety
    /// As for [`combine`].
    #[inline(always)]
    unsafe fn combine(self, isa: Isa) {
        let Self { into, from, count, op } = self;
        let misaligned = into.addr().wrapping_neg() % LINE / size_of::<T>().max(1);
        if misaligned == 0 || count * size_of::<T>() < ALIGN_FROM {
            // SAFETY: the caller's promise.
            return unsafe { isa.run(Row { into, from, count, op }) };
        }
        // SAFETY: these are the two parts of the row, which is longer than a line.
        unsafe {
            isa.run(Row { into, from, count: misaligned, op });
            let (into, from) = (into.add(misaligned), from.add(misaligned));
            isa.run(Row { into, from, count: count - misaligned, op });
        }
    }
}

impl<T: Copy, F: FnMut(T, T) -> T> Kernel for Row<'_, T, F> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        let Self { into, from, count, op } = self;
        for i in 0..count {
            // SAFETY: `combine`'s caller has vouched for the row. No reference is made, since it may be shared.
            unsafe { (*into.add(i)).0 = op((*into.add(i)).0, (*from.add(i)).0) }
            if WIDTH == 0 {
                // Keeps the loop scalar, so that it is an independent reference for the others.
                std::hint::black_box(());
            }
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
    match (op, operand) {
        (Op::Replace, _) => Some(kernel!(u8, |_, b| b)),
        (Op::Min | Op::Max, Operand::Real(number) | Operand::Located(number)) => match number {
            P::U8 => extreme::<u8>(op, operand),
            P::U16 => extreme::<u16>(op, operand),
            P::U32 => extreme::<u32>(op, operand),
            P::U64 => extreme::<u64>(op, operand),
            P::I8 => extreme::<i8>(op, operand),
            P::I16 => extreme::<i16>(op, operand),
            P::I32 => extreme::<i32>(op, operand),
            P::I64 => extreme::<i64>(op, operand),
            P::F16 => extreme::<F16>(op, operand),
            P::Bf16 => extreme::<Bf16>(op, operand),
            P::F32 => extreme::<F32>(op, operand),
            P::F64 => extreme::<F64>(op, operand),
            P::U128 | P::I128 | P::Bool => None,
        },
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

fn extreme<T: Number>(op: Op, operand: Operand) -> Option<Combine> {
    match (op, operand) {
        (Op::Min, Operand::Real(_)) => Some(kernel!(T, T::extreme::<false>)),
        (Op::Max, Operand::Real(_)) => Some(kernel!(T, T::extreme::<true>)),
        (Op::Min, Operand::Located(_)) => Some(kernel!(_, extreme_located::<false, T>)),
        (Op::Max, Operand::Located(_)) => Some(kernel!(_, extreme_located::<true, T>)),
        _ => None,
    }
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
    T: Number + From<bool> + Eq + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>,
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
