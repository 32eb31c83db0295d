//! What transports are told of grants, and of transfers that move bytes in place.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

use crate::Span;

/// The owner's name for a range that one peer may reach. No id is used twice, and none is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GrantId(pub u64);

/// Which way a transfer moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory, into spans that are [lent](Span::is_lent).
    Read,
    /// To the peer's memory.
    Write,
}

/// One entry of a transfer's list. It can have any length but zero.
#[derive(Clone, Debug)]
pub struct Page {
    /// Where it starts in the peer's range.
    pub offset: usize,
    /// This side's bytes.
    pub local: Span,
}
