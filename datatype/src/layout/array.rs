//! Parts of multi-dimensional arrays.

use super::Datatype;
use super::bounds::fit;
use super::constructors::UNEQUAL_LISTS;
use crate::Error;

/// Which index of an array varies fastest in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The last.
    C,
    /// The first.
    Fortran,
}

/// How one dimension of an array is distributed over the processes along the same dimension of a grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// It is not divided.
    None,
    /// One chunk for each process, of the smallest length that covers the dimension.
    Block,
    /// One chunk of this length for each process, until the dimension is used up.
    BlockOf(usize),
    /// Chunks of this length, assigned to the processes round-robin.
    Cyclic(usize),
}

impl Distribution {
    fn chunk(self, len: usize, processes: usize) -> Result<usize, Error> {
        match self {
            Self::BlockOf(0) | Self::Cyclic(0) => Err(Error::Invalid("a chunk is empty")),
            Self::BlockOf(chunk) if chunk.saturating_mul(processes) < len => {
                Err(Error::Invalid("the blocks do not cover the array"))
            }
            Self::None => Ok(len.max(1)),
            Self::Block => Ok(len.div_ceil(processes).max(1)),
            Self::BlockOf(chunk) | Self::Cyclic(chunk) => Ok(chunk.min(len.max(1))),
        }
    }
}

impl Datatype {
    /// The box of shape `part` that begins at index `start` of an array of shape `shape`. Its extent is the whole
    /// array's.
    ///
    /// ```
    /// # use telpher_datatype::{Datatype, Order};
    /// let face = Datatype::of::<f64>().subarray(&[130, 130, 130], &[128, 128, 1], &[1, 1, 1], Order::C)?;
    /// assert_eq!(face.size(), 128 * 128 * 8);
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for every constructor, and [`Error::Invalid`] if the box is not inside the array.
    pub fn subarray(
        &self,
        shape: &[usize],
        part: &[usize],
        start: &[usize],
        order: Order,
    ) -> Result<Self, Error> {
        if part.len() != shape.len() || start.len() != shape.len() {
            return Err(UNEQUAL_LISTS);
        }
        self.select(shape, order, |axis, pitch, inner| {
            if start[axis].checked_add(part[axis]).is_none_or(|end| end > shape[axis]) {
                return Err(Error::Invalid("the box is not inside the array"));
            }
            Ok((start[axis], inner.hvector(part[axis], 1, pitch)?))
        })
    }

    /// The share of process `rank` in an array of shape `shape` that is distributed over a grid of processes. Ranks
    /// number the grid in C order, whatever the array's `order`. The extent is the whole array's.
    ///
    /// ```
    /// # use telpher_datatype::{Datatype, Distribution::*, Order};
    /// let mine = Datatype::of::<f64>().darray(&[100, 100], &[Cyclic(10), Block], &[2, 2], 3, Order::Fortran)?;
    /// assert_eq!(mine.size(), 50 * 50 * 8);
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for every constructor, and [`Error::Invalid`] if `rank` is not in the grid, a chunk is empty, or blocks do
    /// not cover their dimension.
    pub fn darray(
        &self,
        shape: &[usize],
        distributions: &[Distribution],
        grid: &[usize],
        rank: usize,
        order: Order,
    ) -> Result<Self, Error> {
        if distributions.len() != shape.len() || grid.len() != shape.len() {
            return Err(UNEQUAL_LISTS);
        }
        let quotient = |axes: &[usize]| {
            axes.iter().try_fold(rank, |rest, &processes| rest.checked_div(processes))
        };
        if quotient(grid) != Some(0) {
            return Err(Error::Invalid("the rank is not in the grid"));
        }
        self.select(shape, order, |axis, pitch, inner| {
            let (len, processes) = (shape[axis], grid[axis]);
            let chunk = distributions[axis].chunk(len, processes)?;
            let position = quotient(&grid[axis + 1..]).unwrap_or_default() % processes;

            let start = chunk.saturating_mul(position).min(len);
            let cycle = chunk.saturating_mul(processes).min(len.max(1));
            let (cycles, rest) = ((len - start) / cycle, (len - start) % cycle);
            let chunks = cycles + usize::from(rest >= chunk);
            let whole = inner.hvector(chunk, 1, pitch)?.hvector(chunks, 1, bytes(cycle, pitch)?)?;
            if rest == 0 || rest >= chunk {
                return Ok((start, whole));
            }
            let last = inner.hvector(rest, 1, pitch)?;
            let last_at = bytes(cycles * cycle, pitch)?;
            Ok((start, Self::structure(&[(1, 0, &whole), (1, last_at, &last)])?))
        })
    }

    /// Builds a layout from the fastest axis outwards. `pick` gets an axis, its pitch in bytes and the layout so far.
    /// It returns the first index that it selects on that axis, and the layout of the selection from that index.
    fn select(
        &self,
        shape: &[usize],
        order: Order,
        pick: impl Fn(usize, isize, &Self) -> Result<(usize, Self), Error>,
    ) -> Result<Self, Error> {
        let (mut layout, mut offset, mut pitch) = (self.clone(), 0, self.extent());
        for i in 0..shape.len() {
            let axis = if order == Order::C { shape.len() - 1 - i } else { i };
            let start;
            (start, layout) = pick(axis, pitch, &layout)?;
            offset = bytes(start, pitch)?.checked_add(offset).ok_or(Error::Overflow)?;
            pitch = bytes(shape[axis], pitch)?;
        }
        layout.hindexed_block(1, &[offset])?.resized(0, pitch)
    }
}

fn bytes(count: usize, pitch: isize) -> Result<isize, Error> {
    fit(count as i128 * pitch as i128)
}
