//! Proving which ranks share a host.
//!
//! Machines that were started from one snapshot have the same boot id, and the same numbers for their namespaces. So
//! each rank binds an abstract socket, which only processes in its own network namespace can reach.

#![forbid(unsafe_code)]

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use telpher_proof::Key;

use crate::transport::Identity;
use crate::{Error, Result};

/// A rank keeps its own from before it gives out its card until every rank has tried the others'.
pub(super) struct Beacon {
    /// It takes datagrams, since connecting to such a socket never waits for its owner.
    _socket: UnixDatagram,
    probe: UnixDatagram,
    prefix: String,
}

impl Beacon {
    pub fn new(Identity { me, key, .. }: Identity) -> Result<Self> {
        let prefix = super::hex(Key::from(key).prove(&[b"telpher beacon"]));
        let bind = || {
            let _socket = UnixDatagram::bind_addr(&address(&prefix, me.index())?)?;
            io::Result::Ok((_socket, UnixDatagram::unbound()?))
        };
        let (_socket, probe) =
            bind().map_err(|cause| Error::system("open a Unix socket", cause))?;
        Ok(Self { _socket, probe, prefix })
    }

    /// Whether `rank` is on this host.
    pub fn reaches(&self, rank: usize) -> bool {
        address(&self.prefix, rank).and_then(|address| self.probe.connect_addr(&address)).is_ok()
    }
}

fn address(prefix: &str, rank: usize) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("telpher-rank-{prefix}-{rank}"))
}
