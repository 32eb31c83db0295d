//! Proving which ranks share a host.
//!
//! Machines that were started from one snapshot have the same boot id, and the same numbers for their namespaces. So
//! each rank binds an abstract socket, which only processes in its own network namespace can reach.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use telpher_auth::nonce;

use crate::{Error, Result};

/// A rank keeps its beacon from before it publishes the name until every rank has probed the others' beacons.
pub(super) struct Beacon {
    /// A datagram socket, since connecting to one never waits for its owner.
    _socket: UnixDatagram,
    probe: UnixDatagram,
    /// Random, so that nobody can bind it first.
    pub name: [u8; 16],
}

impl Beacon {
    pub fn new() -> Result<Self> {
        let name = nonce();
        let bind = || {
            let _socket = UnixDatagram::bind_addr(&address(name)?)?;
            io::Result::Ok(Self { _socket, probe: UnixDatagram::unbound()?, name })
        };
        bind().map_err(|cause| Error::system("open a Unix socket", cause))
    }

    /// Whether the beacon with `name` is on this host.
    pub fn reaches(&self, name: [u8; 16]) -> bool {
        address(name).and_then(|address| self.probe.connect_addr(&address)).is_ok()
    }
}

fn address(name: [u8; 16]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("telpher-rank-{}", super::hex(name)))
}
