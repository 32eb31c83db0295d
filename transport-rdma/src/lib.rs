//! Reliable links over RDMA verbs, behind a safe interface that never blocks.
//!
//! An [`Endpoint`] has one reliable-connected queue pair for each peer, made by rdma_cm, and one
//! completion queue and one receive queue for all of them. It carries frames in order, and writes,
//! reads and does atomics on the [`MemoryRegion`]s that peers have registered. It also [grants](Endpoint::grant)
//! ranges of memory to single peers.
//!
//! | Module | Job |
//! | --- | --- |
//! | `verbs`, `cm` | Own the C objects, and every buffer that the device may touch. All `unsafe` is here. |
//! | `address` | Finds the IP addresses that lead to RDMA ports. |
//! | `queue_sizes` | Sizes the queues and pools to fit the device and the locked-memory limit. |
//! | `handshake`, `wire`, `credits` | What crosses a link, and when it may. |
//! | `endpoint` | Connects, sends, polls and tears down. |
//! | `hooks` | In tests, holds a forgiving device to the rules of a strict one. |

mod address;
mod cm;
mod contact;
mod credits;
mod endpoint;
mod error;
mod handshake;
mod hooks;
mod queue_sizes;
mod verbs;
mod wire;

pub use contact::Contact;
pub use endpoint::{Config, Endpoint, Event, GrantKey, Handler, Token};
pub use error::{Error, Result};
pub use hooks::Hooks;
#[cfg(feature = "test-hooks")]
pub use hooks::{Counts, Rules};
pub use telpher_memory::{Atomic, Remote};
pub use verbs::{Access, Anonymous, Device, Memory, MemoryRegion};
pub use wire::Header;
