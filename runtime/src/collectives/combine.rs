//! How a reduction combines two values: a built-in operation, or the user's function.

use telpher_datatype::derived::reduce_bytes_with;
use telpher_datatype::{Op, Plain, Reducible, Reduction};

use super::{Load, PIECE, RankOrder, Store};
use crate::Result;
use crate::driver::pause_after_copying;

/// Whether an incoming partial result comes from lower or higher ranks than the result that it is combined into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Lower,
    Higher,
}

/// The sealed part of [`Combine`](crate::Combine).
pub trait Fold<T>: Send + Sync {
    fn op(&self) -> Option<Op> {
        None
    }

    /// The kernel, if the operation is built in and commutes.
    fn kernel(&self) -> Result<Option<Reduction>> {
        Ok(None)
    }

    /// Combines whole values, for an operation that has no kernel.
    fn fold(&self, into: &mut [u8], other: &[u8], side: Side);
}

impl<T: Reducible> Fold<T> for Op {
    #[inline]
    fn op(&self) -> Option<Op> {
        Some(*self)
    }

    #[inline]
    fn kernel(&self) -> Result<Option<Reduction>> {
        Ok((*self != Op::Replace).then(|| Reduction::of::<T>(*self)).transpose()?)
    }

    fn fold(&self, into: &mut [u8], other: &[u8], side: Side) {
        if side == Side::Higher {
            into.copy_from_slice(other);
        }
    }
}

impl<T: Plain, F: Fn(T, T) -> T + Send + Sync> Fold<T> for F {
    fn fold(&self, into: &mut [u8], other: &[u8], side: Side) {
        match side {
            Side::Lower => reduce_bytes_with(into, other, |ours, theirs| self(theirs, ours)),
            Side::Higher => reduce_bytes_with(into, other, self),
        }
    }
}

type ErasedFold<'a> = &'a (dyn Fn(&mut [u8], &[u8], Side) + Sync);

/// An operation with its type erased.
#[derive(Clone, Copy)]
pub(super) struct Combiner<'a> {
    /// The size of a value, or 1 for a zero-sized type.
    pub unit: usize,
    pub kernel: Option<Reduction>,
    pub fold: ErasedFold<'a>,
}

impl Combiner<'_> {
    pub fn order(&self) -> RankOrder {
        if self.kernel.is_some() { RankOrder::Any } else { RankOrder::ByRank }
    }

    /// Combines `other` into `into`, and lets other tasks run meanwhile.
    #[inline]
    pub async fn combine(&self, into: &mut [u8], other: &[u8], side: Side) {
        if into.len() <= PIECE {
            return self.combine_now(into, other, side);
        }
        let piece = PIECE.next_multiple_of(self.unit);
        for (into, other) in into.chunks_mut(piece).zip(other.chunks(piece)) {
            self.combine_now(into, other, side);
            pause_after_copying(other.len()).await;
        }
    }

    #[inline]
    pub fn combine_now(&self, into: &mut [u8], other: &[u8], side: Side) {
        match self.kernel {
            Some(kernel) => apply(kernel, into, other),
            None => (self.fold)(into, other, side),
        }
    }
}

#[inline]
fn apply(kernel: Reduction, into: &mut [u8], other: &[u8]) {
    kernel.apply(other, into).expect("both have the same number of whole values");
}

/// A partial result into which a kernel combines messages as they arrive, straight from their frames. A user's function
/// cannot be used that way, since the endpoint is locked meanwhile.
pub(super) struct FusedReduction<'a> {
    kernel: Reduction,
    /// This rank's input, if `partial` does not hold it yet.
    input: Option<&'a [u8]>,
    partial: &'a mut [u8],
    /// The first bytes of a value that straddles two frames.
    carry: [u8; 16],
}

impl<'a> FusedReduction<'a> {
    pub fn new(kernel: Reduction, input: Option<&'a [u8]>, partial: &'a mut [u8]) -> Self {
        Self { kernel, input, partial, carry: [0; _] }
    }

    fn combine(&mut self, at: usize, values: &[u8]) {
        let into = &mut self.partial[at..][..values.len()];
        if let Some(input) = self.input {
            into.copy_from_slice(&input[at..][..values.len()]);
        }
        apply(self.kernel, into, values);
    }
}

impl Load for FusedReduction<'_> {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        self.input.unwrap_or(self.partial).load(at, out);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        Some(self.input.unwrap_or(self.partial))
    }
}

impl Store for FusedReduction<'_> {
    fn store(&mut self, at: usize, bytes: &[u8]) {
        let size = self.kernel.operand().size();
        let (head, rest) = bytes.split_at((at.next_multiple_of(size) - at).min(bytes.len()));
        let (whole, tail) = rest.split_at(rest.len() - rest.len() % size);
        self.carry[at % size..][..head.len()].copy_from_slice(head);
        if at % size + head.len() == size {
            let value = self.carry;
            self.combine(at - at % size, &value[..size]);
        }
        self.combine(at + head.len(), whole);
        self.carry[..tail.len()].copy_from_slice(tail);
    }
}

#[cfg(test)]
mod tests {
    use telpher_datatype::{Located, bytes_of, bytes_of_mut};

    use super::*;

    #[test]
    fn values_split_anywhere_between_frames_are_combined_whole() {
        let values =
            |factor: u32| [1, 2, 3, 4].map(|i| Located::new(factor * i % 7, factor.into()));
        let (ours, theirs) = (values(2), values(3));
        let mut expected = ours;
        telpher_datatype::reduce(Op::Max, &theirs, &mut expected).unwrap();

        let kernel = Reduction::of::<Located<u32>>(Op::Max).unwrap();
        for frame in 1..=size_of_val(&ours) {
            for (input, mut partial) in [(None, ours), (Some(bytes_of(&ours)), values(5))] {
                let mut fused = FusedReduction::new(kernel, input, bytes_of_mut(&mut partial));
                for (index, bytes) in bytes_of(&theirs).chunks(frame).enumerate() {
                    fused.store(index * frame, bytes);
                }
                assert_eq!(partial, expected, "frames of {frame} bytes");
            }
        }
    }
}
