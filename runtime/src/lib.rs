//! Async message passing over RDMA and shared memory, driven by tokio.

mod bootstrap;
mod config;
mod error;
mod launch;
mod memory;
mod transport;
mod warning;

pub use config::{Config, TransportChoice};
pub use error::{Error, Result};
pub use launch::Launcher;
pub use transport::TransportKind;
