//! Async message passing over RDMA and shared memory, driven by tokio.

mod api;
mod bootstrap;
mod config;
mod driver;
mod error;
mod launch;
mod memory;
mod protocol;
mod status;
#[cfg(feature = "test-hooks")]
#[doc(hidden)]
pub mod testing;
mod transport;
mod warning;

pub use api::{Any, Claim, Communicator, Completion, Peer, Requests, TagPattern, Target, Window};
pub use bootstrap::in_process::in_process;
pub use bootstrap::join::{init, launch};
pub use config::{Config, TransportChoice};
pub use error::{Error, Result};
pub use launch::Launcher;
pub use memory::{Buffer, OwnedBuffer};
pub use status::Status;
#[doc(inline)]
pub use telpher_datatype as datatype;
pub use transport::TransportKind;
