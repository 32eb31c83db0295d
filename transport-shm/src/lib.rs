//! Rings, shared segments, doorbells and cross-process copies for Telpher.

/// A range of an arena that this process owns.
#[derive(Debug)]
pub struct Block {}

/// Mapped memory that others may change at any time.
#[derive(Debug)]
pub struct Mapping {}
