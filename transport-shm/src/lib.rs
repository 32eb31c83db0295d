//! Rings, shared segments, doorbells and cross-process copies for Telpher.
//!
//! An [`Endpoint`] carries frames to other processes of the same user on one machine. It never
//! blocks, and needs no privilege, no file system and no particular executor. An [`Arena`] holds
//! memory that its peers can map.

mod arena;
mod endpoint;
mod geometry;
mod grant;
mod greeting;
mod handshake;
mod heap;
mod limits;
mod link;
mod lobby;
mod mapping;
mod memfd;
mod ordering;
mod origin;
mod peer_arena;
mod ring;
mod segment;
mod socket;
mod streaming;
mod switchboard;
#[cfg(test)]
mod tests;
mod vendor;

pub use arena::{Arena, Block};
pub use endpoint::{Endpoint, Options};
pub use heap::{Denial, HeapAccess};
pub use limits::Limits;
pub use mapping::Mapping;
pub use ordering::{finish_loads, finish_stores};
pub use origin::Origin;
pub use ring::Header;
pub use switchboard::Event;
