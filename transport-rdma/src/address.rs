//! Finds the IP addresses that lead to RDMA ports.

#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::{io, iter, ptr};

use crate::cm::{Channel, Id};
use crate::verbs::{Port, checked, device_names};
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
        _ => Error::NoAddress { devices: device_names().join(", ") },
    })
}

/// Binds to each address of a usable port, best first.
pub(crate) fn usable(channel: &Arc<Channel>) -> Result<impl Iterator<Item = Result<Bound>>> {
    let mut addresses =
        local().map_err(|cause| Error::System { action: "list network interfaces", cause })?;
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

/// The addresses of the interfaces that are up, loopback aside.
fn local() -> io::Result<Vec<SocketAddr>> {
    let mut list = ptr::null_mut();
    // SAFETY: the entries and their addresses are valid until the list is freed.
    unsafe {
        checked(libc::getifaddrs(&mut list))?;
        let addresses = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
            .filter(|entry| entry.ifa_flags & libc::IFF_UP as u32 != 0)
            .filter_map(|entry| decode(entry.ifa_addr))
            .filter(|address| !address.ip().is_loopback())
            .collect();
        libc::freeifaddrs(list);
        Ok(addresses)
    }
}

/// # Safety
/// `address` is null, or points to a socket address of the family that it states.
unsafe fn decode(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes()), 0).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), 0, 0, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// A socket address as C has it.
#[repr(C)]
pub(crate) union RawAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl RawAddress {
    pub fn as_mut_ptr(&mut self) -> *mut libc::sockaddr {
        ptr::from_mut(self).cast()
    }
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(address) => Self {
                v6: libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: 0,
                    sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: address.scope_id(),
                },
            },
        }
    }
}
