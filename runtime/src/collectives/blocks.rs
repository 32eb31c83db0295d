//! How a buffer is split into one block for each rank.

use std::ops::Range;

use telpher_datatype::Element;

use super::{Collective, Ranges, Subgroup};
use crate::Result;
use crate::status::packed_size;

/// Consecutive blocks, measured in packed bytes.
pub(super) enum Blocks {
    /// `count` blocks from `start` on, which share `len` bytes as evenly as whole `unit`s allow.
    Even { start: usize, len: usize, unit: usize, count: usize },
    /// The offset at which each block begins, and at which the last ends.
    Listed(Vec<usize>),
}

impl Blocks {
    /// `count` blocks of `len` bytes each.
    pub fn equal(count: usize, len: usize) -> Self {
        Self::shares(0..count * len, len, count)
    }

    pub fn shares(run: Range<usize>, unit: usize, count: usize) -> Self {
        Self::Even { start: run.start, len: run.len(), unit: unit.max(1), count }
    }

    pub fn start(&self, block: usize) -> usize {
        match *self {
            Self::Even { start, len, unit, count } => {
                let (each, over) = (len / unit / count, len / unit % count);
                start + (each * block + over.min(block)) * unit
            }
            Self::Listed(ref starts) => starts[block],
        }
    }

    pub fn get(&self, block: usize) -> Range<usize> {
        self.run(block..block + 1)
    }

    pub fn run(&self, blocks: Range<usize>) -> Range<usize> {
        self.start(blocks.start)..self.start(blocks.end)
    }

    /// The blocks of the ranks at these `distances` after this rank, round the ring of `group`.
    pub fn around(&self, group: Subgroup<'_>, distances: Range<usize>) -> Ranges {
        let first = group.after(distances.start);
        let end = first + distances.len();
        let (head, tail) = (first..end.min(group.size), 0..end.saturating_sub(group.size));
        Ranges::wrapped(self.run(head), self.run(tail))
    }
}

/// How a collective's arguments split a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Partition<'a> {
    /// Equal numbers of values. The field is the packed size of a value.
    Equal(usize),
    /// The number of values for each rank, and the packed size of a value.
    Counts(&'a [usize], usize),
}

impl<'a> Partition<'a> {
    pub fn counts<T: Element>(counts: &'a [usize]) -> Self {
        Self::Counts(counts, packed_size::<T>())
    }

    pub fn equal<T: Element>() -> Self {
        Self::Equal(packed_size::<T>())
    }
}

impl Collective<'_> {
    /// Splits the `len` bytes of the argument called `name`.
    pub fn partition(&self, name: &str, len: usize, partition: Partition<'_>) -> Result<Blocks> {
        let size = self.comm.size();
        let (counts, unit) = match partition {
            Partition::Counts(counts, unit) => (counts, unit),
            Partition::Equal(unit) => {
                self.require(len.is_multiple_of(size.saturating_mul(unit.max(1))), || {
                    format!("the {len} bytes of `{name}` do not divide among {size} ranks, in values of {unit}")
                })?;
                return Ok(Blocks::equal(size, len / size));
            }
        };
        self.require(counts.len() == size, || {
            format!("there are {} counts for `{name}`, and {size} ranks", counts.len())
        })?;
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        self.require(total.checked_mul(unit as u128) == Some(len as u128), || {
            let has = match len.checked_div(unit) {
                Some(count) if len.is_multiple_of(unit) => count.to_string(),
                _ => format!("{len} bytes, at {unit} a value"),
            };
            format!("the counts add up to {total} values, and `{name}` has {has}")
        })?;
        let mut starts = Vec::with_capacity(size + 1);
        starts.push(0);
        counts.iter().for_each(|count| starts.push(starts[starts.len() - 1] + count * unit));
        Ok(Blocks::Listed(starts))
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
