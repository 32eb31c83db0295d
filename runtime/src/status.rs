//! The description of a message.

#![forbid(unsafe_code)]

use std::fmt;

use telpher_datatype::{Element, Signature, packed_size};

/// Where a message came from, its tag and its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    source: u32,
    signature: Signature,
    tag: u64,
    len: usize,
}

impl Status {
    #[inline]
    pub(crate) const fn new(source: usize, tag: u64, len: usize, signature: Signature) -> Self {
        Self { source: source as u32, signature, tag, len }
    }

    /// The sender's rank in the message's communicator. On a connection, it is the peer's [number](crate::Peer::rank).
    #[inline]
    pub fn source(&self) -> usize {
        self.source as usize
    }

    /// The tag that it was sent with.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many whole values of `T` it holds. A struct travels without its padding and skipped fields.
    #[inline]
    pub fn count<T: Element>(&self) -> usize {
        self.len.checked_div(packed_size::<T>()).unwrap_or(0)
    }

    /// The type of its elements.
    #[inline]
    pub fn signature(&self) -> Signature {
        self.signature
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a message of {} bytes from rank {} with tag {}", self.len, self.source, self.tag)
    }
}
