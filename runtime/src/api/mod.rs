//! The public handles and their documentation. Their futures are in [`ops`](crate::ops) and
//! [`collectives`](crate::collectives).

#![forbid(unsafe_code)]

mod any_source;
mod blocks;
mod byte_stream;
mod claim;
mod collectives;
mod communicator;
mod debug;
mod describe;
mod graph;
mod grid;
mod halo;
mod link;
mod listener;
mod memory;
mod peer;
mod peer_futures;
mod phase;
mod recovery;
mod reductions;
mod requests;
mod scalars;
#[cfg(feature = "serde")]
mod serialised;
mod split;
mod start;
mod streams;
mod tag;
mod values;
mod window;

pub use blocks::Blocks;
pub use byte_stream::ByteStream;
pub use claim::Claim;
pub use communicator::Communicator;
use debug::impl_debug;
pub use graph::Graph;
pub use grid::{Grid, Stencil};
pub use halo::{Halo, HaloPlan};
pub use listener::Listener;
pub use peer::Peer;
pub use peer_futures::{RecvFuture, RecvVec, SendFuture};
pub use phase::Phase;
pub use recovery::Agreement;
pub use reductions::Combine;
pub use requests::{Completion, MemberBuffer, Requests};
#[cfg(feature = "serde")]
pub use serialised::RecvValue;
pub use start::{connect, in_process, init, launch, listen};
pub use streams::{MessageSink, Messages};
pub use tag::{Any, TagPattern};
pub use values::{InPlace, Input, Values, ValuesMut};
pub use window::{
    Batch, Counters, CountersTarget, Fetched, FrozenWindow, Place, Region, RegionHandle,
    RemoteRegion, SharedBatch, Target, Ticket, Window, WindowGuard,
};
