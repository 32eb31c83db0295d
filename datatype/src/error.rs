use std::io;

use crate::{Datatype, Op, Operand, Signature};

/// Why a layout, a view or a reduction was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size, bound or extent does not fit in an `isize`.
    #[error("the layout's size or bounds do not fit in an isize")]
    Overflow,

    /// The layout is nested deeper than [`Datatype::MAX_DEPTH`].
    #[error("the layout is nested more than {} levels deep", Datatype::MAX_DEPTH)]
    TooDeep,

    /// The arguments of a constructor contradict each other.
    #[error("invalid layout: {0}")]
    Invalid(&'static str),

    /// The bytes are not a valid encoding of a layout or a reduction.
    #[error("malformed wire form: {0}")]
    Malformed(&'static str),

    /// The layout touches bytes that the buffer does not have.
    #[error("the layout reaches bytes {start}..{end} of a buffer of {len} bytes{}", origin_hint(*start))]
    OutOfBounds {
        /// The lowest byte touched, counted from the start of the buffer.
        start: i128,
        /// One past the highest.
        end: i128,
        /// The buffer's length in bytes.
        len: usize,
    },

    /// A destination names some byte twice.
    #[error("the layout covers some bytes twice, so it can be read from but not written to")]
    Overlap,

    /// One of the layouts of a [`Disjoint`](crate::Disjoint) is to write a byte that another reads or writes.
    #[error("byte {offset} of the array is to be written, and the layouts cover it twice")]
    NotDisjoint {
        /// Where one such byte is in the array.
        offset: isize,
    },

    /// There was no memory to check an irregular destination for overlap.
    #[error("cannot allocate {bytes} bytes to check the layout for overlap")]
    OutOfMemory {
        /// How much was needed.
        bytes: usize,
    },

    /// The layout touches padding or a skipped field of the buffer's elements.
    #[error("the layout touches byte {offset} of `{element}`, which is padding or a skipped field")]
    NotAField {
        /// The name of the buffer's element type.
        element: &'static str,
        /// The byte, counted from the start of an element.
        offset: usize,
    },

    /// The elements of a layout are not those of its buffer, or of a reduction.
    #[error("the layout holds {layout}, but is used with {used_with}")]
    Mismatch {
        /// The layout's elements.
        layout: Signature,
        /// The buffer's or the reduction's.
        used_with: Signature,
    },

    /// A segment lies beyond the packed length.
    #[error(
        "a segment of {len} bytes at offset {offset} does not fit in a message of {total} bytes"
    )]
    PastEnd {
        /// Where the segment starts.
        offset: usize,
        /// Its length.
        len: usize,
        /// The packed length of the view.
        total: usize,
    },

    /// The operation makes no sense on the type, as with a bitwise and of floats.
    #[error("{op} is not defined on {operand}")]
    Undefined {
        /// The operation.
        op: Op,
        /// The type.
        operand: Operand,
    },

    /// The two sides of a reduction, or data and the layout that it is for, differ in length.
    #[error("the lengths differ: the data has {from} bytes, and its destination or layout {into}")]
    Lengths {
        /// The destination's length in bytes.
        into: usize,
        /// The data's length in bytes.
        from: usize,
    },

    /// A reduction's destination, or the total data given to it, is not a whole number of elements.
    #[error("a reduction needs whole elements of {size} bytes")]
    PartialElement {
        /// The size of an element in bytes.
        size: usize,
    },

    /// A reduction could leave a `bool` that is neither true nor false.
    #[error("cannot reduce into `bool`s (use `u8`)")]
    ReducesBools,
}

fn origin_hint(start: i128) -> &'static str {
    if start < 0 { " (give an origin with `view_at`)" } else { "" }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}
