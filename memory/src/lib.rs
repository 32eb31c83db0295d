//! Memory that Telpher's processes, and their devices, share.
//!
//! An [`Arena`] hands out [`Block`]s of one [`Memfd`], which another process reads and maps as a [`PeerArena`].
//! A [`Mapping`] is a range of pages that others may change at any time.

mod arena;
mod fork_guard;
mod grant;
pub mod limits;
mod mapping;
mod memfd;
mod ordering;
mod peer_arena;
mod remote;

use std::sync::atomic::fence;

pub use arena::{Arena, Block};
pub use fork_guard::ForkGuard;
pub use mapping::{Mapping, prefetch_for_write};
pub use memfd::Memfd;
pub use ordering::{finish_loads, finish_stores};
pub use peer_arena::PeerArena;
pub use remote::{Atomic, Remote};
