//! How a buffer is split into one block for each rank.

use std::ops::Range;

use super::{Ranges, Subgroup};

/// Consecutive blocks, measured in packed bytes.
pub(super) enum Blocks {
    /// Each has this length.
    Equal(usize),
    /// `count` blocks from `start` on, which share `len` bytes as evenly as whole `unit`s allow.
    Even { start: usize, len: usize, unit: usize, count: usize },
    /// The offset at which each block begins, and at which the last ends.
    Listed(Vec<usize>),
}

impl Blocks {
    pub fn listed(lengths: impl Iterator<Item = usize>) -> Self {
        let ends = lengths.scan(0, |end, len| {
            *end += len;
            Some(*end)
        });
        Self::Listed(std::iter::once(0).chain(ends).collect())
    }

    pub fn shares(run: Range<usize>, unit: usize, count: usize) -> Self {
        Self::Even { start: run.start, len: run.len(), unit: unit.max(1), count }
    }

    #[inline]
    pub fn start(&self, block: usize) -> usize {
        match *self {
            Self::Equal(len) => block * len,
            Self::Even { start, len, unit, count } => {
                let (each, over) = (len / unit / count, len / unit % count);
                start + (each * block + over.min(block)) * unit
            }
            Self::Listed(ref starts) => starts[block],
        }
    }

    #[inline]
    pub fn get(&self, block: usize) -> Range<usize> {
        self.run(block..block + 1)
    }

    #[inline]
    pub fn run(&self, blocks: Range<usize>) -> Range<usize> {
        self.start(blocks.start)..self.start(blocks.end)
    }

    /// The blocks of the ranks at these `distances` after this rank, round the ring of `group`.
    #[inline(always)]
    pub fn around(&self, group: Subgroup<'_>, distances: Range<usize>) -> Ranges {
        let first = group.after(distances.start);
        let end = first + distances.len();
        let (head, tail) = (first..end.min(group.size), 0..end.saturating_sub(group.size));
        Ranges::wrapped(self.run(head), self.run(tail))
    }
}

/// A hash of `values` and their order, cut to the 48 bits that a collective tag has for a length. It is the same on
/// every rank, whichever compiler built the program.
pub(super) fn digest(values: impl IntoIterator<Item = usize>) -> usize {
    // SplitMix64's step, in which every bit of the input affects every bit of the output.
    let mix = |state: u64, value: usize| {
        let state = (state ^ value as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    };
    (values.into_iter().fold(0, mix) >> 16) as usize
}
