//! The handles that users hold, and their futures.

#![forbid(unsafe_code)]

mod barrier;
mod claim;
mod collective;
mod communicator;
mod inbox;
mod packed;
mod peer;
mod receiving;
mod requests;
mod sending;
mod shared;
mod tag;
mod target;
mod window;

pub use claim::Claim;
pub use communicator::Communicator;
pub use peer::Peer;
pub use requests::{Completion, Requests};
pub use tag::{Any, TagPattern};
pub use target::Target;
pub use window::Window;
