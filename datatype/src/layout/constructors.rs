//! The constructors that take counts, strides and lists.

use super::{Block, Datatype, Shape};
use crate::Error;

pub(super) const UNEQUAL_LISTS: Error = Error::Invalid("the lists differ in length");

/// Every constructor fails with [`Error::Overflow`] if a size or bound does not fit in an `isize`, with
/// [`Error::TooDeep`] past [`MAX_DEPTH`](Self::MAX_DEPTH), and with [`Error::Invalid`] if lists that go together differ
/// in length. Empty blocks are allowed, and have no effect on the bounds.
#[expect(clippy::missing_errors_doc, reason = "they are the same for all, and stated above")]
impl Datatype {
    /// `count` instances, one after another. This is also how to say MPI's `count` argument.
    pub fn contiguous(&self, count: usize) -> Result<Self, Error> {
        self.hvector(1, count, 0)
    }

    /// `count` blocks of `block` instances, which start `stride` extents apart.
    ///
    /// ```
    /// # use telpher_datatype::Datatype;
    /// let backwards = Datatype::of::<i32>().vector(64, 1, -1)?;
    /// assert_eq!((backwards.lower_bound(), backwards.extent()), (-252, 256));
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    pub fn vector(&self, count: usize, block: usize, stride: isize) -> Result<Self, Error> {
        let stride = if count > 1 && block > 0 {
            stride.checked_mul(self.extent()).ok_or(Error::Overflow)?
        } else {
            0
        };
        self.hvector(count, block, stride)
    }

    /// `count` blocks of `block` instances, which start `stride` bytes apart.
    pub fn hvector(&self, count: usize, block: usize, stride: isize) -> Result<Self, Error> {
        Self::new(Shape::Vector { count, block, stride, of: self.clone() })
    }

    /// Blocks of `blocks[i]` instances, which start `at[i]` extents from the origin.
    pub fn indexed(&self, blocks: &[usize], at: &[isize]) -> Result<Self, Error> {
        self.list(paired(blocks, at)?, self.extent())
    }

    /// Blocks of `blocks[i]` instances, which start `at[i]` bytes from the origin.
    pub fn hindexed(&self, blocks: &[usize], at: &[isize]) -> Result<Self, Error> {
        self.list(paired(blocks, at)?, 1)
    }

    /// Blocks of `block` instances, which start `at[i]` extents from the origin.
    ///
    /// ```
    /// # use telpher_datatype::Datatype;
    /// let three_atoms = Datatype::of::<[f64; 3]>().indexed_block(1, &[7, 2, 40])?;
    /// assert_eq!((three_atoms.size(), three_atoms.true_lower_bound()), (72, 48));
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    pub fn indexed_block(&self, block: usize, at: &[isize]) -> Result<Self, Error> {
        self.list(at.iter().map(|&at| (block, at)), self.extent())
    }

    /// Blocks of `block` instances, which start `at[i]` bytes from the origin.
    pub fn hindexed_block(&self, block: usize, at: &[isize]) -> Result<Self, Error> {
        self.list(at.iter().map(|&at| (block, at)), 1)
    }

    /// Untyped bytes, from a list of `(offset, length)`.
    pub fn from_runs(runs: &[(isize, usize)]) -> Result<Self, Error> {
        Self::of::<u8>().list(runs.iter().map(|&(at, len)| (len, at)), 1)
    }

    /// MPI's struct: blocks of different layouts, each given as `(count, offset in bytes, layout)`.
    ///
    /// To describe a Rust struct, derive [`Element`](crate::Element) instead.
    ///
    /// ```
    /// # use telpher_datatype::Datatype;
    /// let record = Datatype::structure(&[(3, 0, &Datatype::of::<f64>()), (1, 24, &Datatype::of::<u8>())])?;
    /// assert_eq!((record.size(), record.extent()), (25, 32));
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    pub fn structure(fields: &[(usize, isize, &Self)]) -> Result<Self, Error> {
        Self::new(Shape::Struct(
            fields.iter().map(|&(count, at, of)| (Block { at, count }, of.clone())).collect(),
        ))
    }

    /// Nested loops, the outermost first: level `i` takes `counts[i]` steps of `strides[i]` bytes.
    ///
    /// ```
    /// # use telpher_datatype::Datatype;
    /// // A 4 by 5 matrix, column by column.
    /// let transposed = Datatype::of::<f64>().strided(&[5, 4], &[8, 40])?;
    /// assert_eq!(transposed.size(), 160);
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    pub fn strided(&self, counts: &[usize], strides: &[isize]) -> Result<Self, Error> {
        paired(counts, strides)?
            .try_rfold(self.clone(), |inner, (count, stride)| inner.hvector(count, 1, stride))
    }

    /// The same data with another lower bound and extent, in bytes, and so another spacing in outer layouts.
    pub fn resized(&self, lower_bound: isize, extent: isize) -> Result<Self, Error> {
        Self::new(Shape::Resized { lower_bound, extent, of: self.clone() })
    }

    fn list(
        &self,
        blocks: impl Iterator<Item = (usize, isize)>,
        unit: isize,
    ) -> Result<Self, Error> {
        let block = |(count, at): (usize, isize)| Some(Block { at: at.checked_mul(unit)?, count });
        let blocks = blocks.filter(|&(count, _)| count > 0).map(block).collect::<Option<_>>();
        Self::new(Shape::Indexed { blocks: blocks.ok_or(Error::Overflow)?, of: self.clone() })
    }
}

fn paired(
    counts: &[usize],
    offsets: &[isize],
) -> Result<impl DoubleEndedIterator<Item = (usize, isize)>, Error> {
    (counts.len() == offsets.len())
        .then(|| counts.iter().copied().zip(offsets.iter().copied()))
        .ok_or(UNEQUAL_LISTS)
}
