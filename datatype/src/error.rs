/// Why a layout or a view of it was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A size, bound or offset does not fit in 63 bits.
    #[error("the layout's size or bounds overflow 63 bits")]
    Overflow,
    /// The layout touches bytes that the buffer does not have.
    #[error("the layout reaches bytes {start}..{end} of a buffer of {len} bytes")]
    OutOfBounds {
        /// The lowest byte touched, from the start of the buffer.
        start: i128,
        /// One past the highest.
        end: i128,
        /// The buffer's length in bytes.
        len: usize,
    },
    /// The arguments of a constructor contradict each other.
    #[error("invalid layout: {0}")]
    Invalid(&'static str),
}
