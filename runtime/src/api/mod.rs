//! The handles that users hold, and their futures.

mod claim;
mod collectives;
mod communicator;
mod grid;
mod halo;
mod inbox;
mod membership;
mod packed;
mod peer;
mod receiving;
mod requests;
mod route;
mod sending;
mod shared;
mod split;
mod tag;
mod window;

pub use claim::Claim;
pub use collectives::{Combine, InPlace, Values, ValuesMut};
pub use communicator::Communicator;
pub use grid::{Grid, Stencil};
pub use halo::{Halo, HaloPlan};
pub use peer::Peer;
pub use requests::{Completion, Requests};
pub use tag::{Any, TagPattern};
pub use window::{
    Batch, Counters, Fetched, Place, SharedBatch, Target, Ticket, Window, WindowGuard,
};
