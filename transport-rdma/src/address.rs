//! Finds the IP addresses that lead to RDMA ports.

#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use if_addrs::Interface;

use crate::cm::{Channel, Id};
use crate::verbs::{Port, device_names};
use crate::{Error, Result};

/// An id that is bound to an address of a usable port.
pub(crate) struct Bound {
    pub id: Id,
    pub address: SocketAddr,
    pub port: Port,
}

/// Binds to `wanted`, or else to the best address that there is.
pub(crate) fn bind(channel: &Arc<Channel>, wanted: Option<IpAddr>) -> Result<Bound> {
    let mut others = Vec::new();
    for bound in usable(channel)? {
        let bound = bound?;
        if wanted.is_none_or(|wanted| wanted == bound.address.ip()) {
            return Ok(bound);
        }
        others.push(format!("{} is on {}", bound.address.ip(), bound.port.name));
    }
    Err(match wanted {
        Some(address) if !others.is_empty() => {
            Error::WrongAddress { address, usable: others.join(", ") }
        }
        _ => Error::Unusable(format!(
            "no IP address belongs to an active InfiniBand or RoCE port of {} (give the port's network interface \
             an address, and check its state with `ip link` and `rdma link`)",
            device_names().join(", ")
        )),
    })
}

/// Binds to each address of a usable port, best first.
pub(crate) fn usable(channel: &Arc<Channel>) -> Result<impl Iterator<Item = Result<Bound>>> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|cause| Error::System { action: "list network interfaces", cause })?;
    let mut addresses: Vec<_> = interfaces.iter().filter_map(address_of).collect();
    // IPv4 is what clusters route, and a link-local address reaches only one segment.
    addresses.sort_by_key(|address| match address.ip() {
        IpAddr::V4(ip) => (ip.is_link_local(), 4),
        IpAddr::V6(ip) => (ip.is_unicast_link_local(), 6),
    });
    Ok(addresses.into_iter().filter_map(move |address| {
        let bound = Id::new(channel).map(|mut id| {
            let port = id.bind(address).filter(|port| port.usable)?;
            Some(Bound { id, address, port })
        });
        bound.transpose()
    }))
}

/// The address to bind to, unless the interface is down or the address is a loopback one.
fn address_of(interface: &Interface) -> Option<SocketAddr> {
    match interface.ip() {
        _ if !interface.is_oper_up() || interface.is_loopback() => None,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            Some(SocketAddrV6::new(ip, 0, 0, interface.index?).into())
        }
        ip => Some((ip, 0).into()),
    }
}
