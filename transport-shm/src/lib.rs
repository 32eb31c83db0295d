//! Rings, shared segments, doorbells and cross-process copies for Telpher.

mod arena;
mod limits;
mod mapping;
mod memfd;

pub use arena::{Arena, Block};
pub use mapping::Mapping;
