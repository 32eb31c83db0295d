//! What a request to reach into another process's memory names.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

/// A place in a peer's memory. Adding `n` to `address` names the byte `n` further on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    /// The address, in the space that `key` names.
    pub address: u64,
    /// Means something only to the transport that made it.
    pub key: u32,
}

impl Remote {
    /// The place `offset` bytes further on. An address from a bad peer wraps, and the transport refuses the result.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// What a device can do to an aligned 8-byte word, in host byte order. It returns the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Atomic {
    /// Adds this, wrapping.
    Add(u64),
    /// Replaces the word if it has the expected value.
    CompareAndSwap {
        /// The value that the word must have.
        expected: u64,
        /// The value that it then gets.
        new: u64,
    },
}
