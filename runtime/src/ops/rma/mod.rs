//! One-sided operations.

pub(crate) mod flush;
