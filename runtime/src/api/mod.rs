//! The handles that users hold, and their futures.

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
mod window;

pub use claim::Claim;
pub use communicator::Communicator;
pub use peer::Peer;
pub use requests::{Completion, Requests};
pub use tag::{Any, TagPattern};
pub use window::{
    Batch, Counters, Fetched, Place, SharedBatch, Target, Ticket, Window, WindowGuard,
};
