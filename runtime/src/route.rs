//! How a pair of ranks is connected, and why.

#![forbid(unsafe_code)]

use std::fmt;

use crate::TransportKind;

/// The transport that a pair of ranks has chosen, from [`Peer::route`](crate::Peer::route).
///
/// It displays as, for instance, `tcp (not shm: the ranks are on different hosts; not rdma: on rank
/// 0, …)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub(crate) transport: TransportKind,
    pub(crate) passed_over: Vec<(TransportKind, String)>,
}

impl Route {
    /// The transport that carries the pair's traffic. Both ranks see the same one.
    pub fn transport(&self) -> TransportKind {
        self.transport
    }

    /// Each faster transport, the fastest first, and why it is not used. The reasons are for people
    /// to read, and may change from one release to the next.
    pub fn passed_over(&self) -> impl Iterator<Item = (TransportKind, &str)> {
        self.passed_over.iter().map(|(kind, why)| (*kind, &why[..]))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.transport)?;
        for (index, (kind, why)) in self.passed_over().enumerate() {
            write!(f, "{}not {kind}: {why}", if index == 0 { " (" } else { "; " })?;
        }
        if self.passed_over.is_empty() { Ok(()) } else { f.write_str(")") }
    }
}
