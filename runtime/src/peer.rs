//! How every layer names a peer, and the transports that can reach one.

#![forbid(unsafe_code)]

use std::fmt;

use serde::{Deserialize, Serialize};

/// An endpoint's index for one of its peers. In a job it is the peer's rank in the world.
///
/// A listener is 0. It gives each client a free id, which the client also uses for itself.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub(crate) struct PeerId(pub u32);

impl PeerId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The way in which messages travel between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// Queues within one process. A rank always reaches itself this way.
    InProcess,
    /// Shared memory, between processes on one machine.
    Shm,
    /// RDMA verbs.
    Rdma,
    /// TCP, over IPv4 or IPv6.
    Tcp,
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InProcess => "in-process",
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}
