//! Finds the IP addresses that lead to RDMA ports.

#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;

use crate::cm::{Channel, Id};
use crate::port_choice::{self, Candidate};
use crate::topology::Topology;
use crate::verbs::{Port, device_names};
use crate::{Error, Result};

/// An id that is bound to an address of a usable port.
pub(crate) struct Bound {
    pub id: Id,
    pub address: SocketAddr,
    pub port: Port,
}

/// Loads the libraries, and checks that they find a device. No other call into them may come first.
pub(crate) fn find_devices() -> Result<()> {
    telpher_rdma_sys::load().map_err(|cause| {
        Error::Unusable(format!(
            "no RDMA device can be used without rdma-core: {cause} (install `libibverbs1`, `librdmacm1` and \
             `ibverbs-providers`)"
        ))
    })?;
    // The kernel is asked first, since libibverbs may print warnings as it starts.
    let cause = match &Topology::of_this_machine().devices()[..] {
        [] => "no RDMA device was found (without an RDMA card, make a soft-RoCE device with `rdma link add rxe0 \
               type rxe netdev INTERFACE`)"
            .into(),
        devices if device_names().is_empty() => format!(
            "libibverbs cannot open the RDMA device {} (install `ibverbs-providers`, and give a container \
             /dev/infiniband)",
            devices.join(" or ")
        ),
        _ => return Ok(()),
    };
    Err(Error::Unusable(cause))
}

/// Binds to the best of the addresses that are `named`, or of all if none is, for the last rank in `host_cpus`.
pub(crate) fn bind(
    channel: &Arc<Channel>,
    named: &[IpAddr],
    host_cpus: &[Vec<u16>],
) -> Result<Bound> {
    let (mut bound, candidates) = usable(channel, named)?;
    if let Some(index) = port_choice::choose(&candidates, !named.is_empty(), host_cpus) {
        return Ok(bound.swap_remove(index));
    }
    let others = if named.is_empty() { Vec::new() } else { usable(channel, &[])?.1 };
    Err(if others.is_empty() {
        let topology = Topology::of_this_machine();
        let why = topology.devices().into_iter().map(|device| topology.why_unusable(&device));
        Error::Unusable(format!("no RDMA device is usable: {}", Vec::from_iter(why).join("; ")))
    } else {
        let each = others.iter().map(|it| format!("{} is on {}", it.address.addr(), it.device));
        Error::WrongAddress { address: named[0], usable: Vec::from_iter(each).join(", ") }
    })
}

/// Binds to each address of a usable port, among those that are `named` if any is. The two lists correspond.
pub(crate) fn usable(
    channel: &Arc<Channel>,
    named: &[IpAddr],
) -> Result<(Vec<Bound>, Vec<Candidate>)> {
    let mut interfaces = if_addrs::get_if_addrs()
        .map_err(|cause| Error::System { action: "list network interfaces", cause })?;
    if !named.is_empty() {
        let place = |interface: &Interface| named.iter().position(|&ip| ip == interface.ip());
        interfaces.retain(|interface| place(interface).is_some());
        interfaces.sort_by_key(place);
    }
    let (topology, mut found) = (Topology::of_this_machine(), (Vec::new(), Vec::new()));
    for (address, subnet) in interfaces.iter().filter_map(address_of) {
        let mut id = Id::new(channel)?;
        if let Some(port) = id.bind(address).filter(|port| port.usable) {
            found.1.push(Candidate {
                address: subnet,
                device: port.name.clone(),
                port: port.number,
                speed: topology.speed(&port.name, port.number),
                distances: topology.distances(&port.name),
            });
            found.0.push(Bound { id, address, port });
        }
    }
    Ok(found)
}

/// The address to bind to, and its subnet, unless the interface is down or the address is a loopback one.
fn address_of(interface: &Interface) -> Option<(SocketAddr, IpNet)> {
    let address = match interface.ip() {
        _ if !interface.is_oper_up() || interface.is_loopback() => return None,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, 0, 0, interface.index?).into()
        }
        ip => SocketAddr::from((ip, 0)),
    };
    let prefix = match &interface.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    Some((address, IpNet::new(interface.ip(), prefix).ok()?))
}
