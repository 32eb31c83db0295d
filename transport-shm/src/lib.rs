//! Rings, shared segments, doorbells and cross-process copies for Telpher.
//!
//! An [`Endpoint`] carries frames to other processes of the same user on one machine. It never blocks, and needs no
//! privilege, no file system and no particular executor.

mod describe;
mod endpoint;
mod geometry;
mod grants;
mod greeting;
mod handshake;
mod heap;
mod link;
mod non_temporal;
mod poll_set;
mod ring;
mod segment;
mod socket;
#[cfg(test)]
mod tests;
mod vendor;

pub use describe::describe;
pub use endpoint::{Endpoint, Options};
pub use heap::{Denial, HeapAccess};
pub use poll_set::{Event, Handler};
pub use ring::Header;
