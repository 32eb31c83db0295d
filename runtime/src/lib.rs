//! Async message passing over RDMA, shared memory and TCP, driven by tokio.
//!
//! ```no_run
//! #[tokio::main]
//! async fn main() -> telpher::Result<()> {
//!     let world = telpher::launch(2).await?; // runs this program as two ranks
//!     if world.rank() == 0 {
//!         world.peer(1)?.send(0, &[1.0, 2.0, 3.0]).await?;
//!     } else {
//!         let (values, status) = world.recv_vec::<f64>(telpher::Any).await?;
//!         println!("{values:?} from rank {}", status.source());
//!     }
//!     world.close().await
//! }
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | start or join a job | [`launch()`], [`init`], [`in_process`], and [`Config`] for settings |
//! | serve peers that come and go | [`listen`], [`connect`], [`Listener`] |
//! | make and serve calls | [`rpc`] |
//! | send and receive | [`Peer`], or [`Communicator`] to receive from any rank |
//! | run many sends and receives at once | [`Requests`] |
//! | broadcast, gather, reduce, or work in groups of ranks | [`Communicator`], [`Grid`], [`Graph`] |
//! | swap ghost cells while computing | [`HaloPlan`] |
//! | go on after a rank has died | [`Communicator::revoke`], [`agree`](Communicator::agree), [`shrink`](Communicator::shrink) |
//! | do without async | [`blocking`] |
//! | send columns, faces or structs | [`datatype`] |
//! | write, read and update other ranks' memory | [`Window`], [`Target`], [`Counters`], [`FrozenWindow`] |
//! | let peers read and write this side's memory | [`Region`], [`Arena`] |
//! | move data without copies | [`Buffer`], [`SharedBuffer`], [`Target::get_pages`] |
//! | use `Stream`, `Sink`, `AsyncRead` and `AsyncWrite` | [`Messages`], [`MessageSink`], [`ByteStream`] |
//! | find out why it hangs | [`Communicator::hang_report`], [`Peer::stats`] |
//! | find out where the time goes | [`Config::trace`], [`Communicator::phase`] |
//! | send many small accesses together | [`Batch`], [`SharedBatch`] |
//!
//! Every future can be dropped or forgotten soundly, and its "Cancel safety" section says what that does. A peer that
//! dies is an [`Error`] for the operations that need it. The runtime must have I/O and timers enabled.
//!
//! # Features
//! - `rdma-sys`: links libibverbs and librdmacm, which are otherwise loaded at run time. Building needs their headers
//!   and libclang.
//! - `serde`: serde values as messages, and as the requests and replies of calls.
//! - `tower`: both ends of a call as a `tower::Service`.
//! - `hyper`, `tonic`: a [`ByteStream`] as a connection of those crates.
//! - `metrics`: statistics go to that crate's recorder.
//! - `ndarray`, `half`, `num-complex`: those crates' types, as in [`datatype`].

mod api;
pub mod blocking;
mod bootstrap;
mod call_tag;
mod clock;
mod collectives;
mod config;
mod descriptors;
mod driver;
mod error;
mod launch;
mod libpmix;
mod memory;
#[cfg(feature = "serde")]
mod message_pack;
mod network;
mod ops;
mod peer;
mod protocol;
mod route;
pub mod rpc;
mod stats;
mod status;
mod tag_mask;
#[cfg(feature = "test-hooks")]
#[doc(hidden)]
pub mod testing;
mod trace;
mod transport;
mod warning;

#[cfg(feature = "serde")]
pub use api::RecvValue;
pub use api::{
    Agreement, Any, Batch, Blocks, ByteStream, Claim, Combine, Communicator, Completion, Counters,
    CountersTarget, Fetched, FrozenWindow, Graph, Grid, Halo, HaloPlan, InPlace, Input, Listener,
    MemberBuffer, MessageSink, Messages, Peer, Phase, Place, RecvFuture, RecvVec, Region,
    RegionHandle, RemoteRegion, Requests, SendFuture, SharedBatch, Stencil, TagPattern, Target,
    Ticket, Values, ValuesMut, Window, WindowGuard, connect, in_process, init, launch, listen,
};
pub use config::{Config, TransportChoice};
pub use error::{Error, Result};
pub use launch::Launcher;
pub use memory::{Arena, Buffer, Exposable, OwnedBuffer, OwnedBufferMut, SharedBuffer};
pub use peer::TransportKind;
pub use route::Route;
pub use stats::{ListenerStats, PeerStats};
pub use status::Status;
pub use tag_mask::TagMask;
#[doc(inline)]
pub use telpher_datatype as datatype;
