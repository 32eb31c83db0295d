//! Which port each rank of a host takes.
//!
//! Speed comes first, then NUMA distance, and then the port that the fewest ranks have taken. Every rank works out the
//! choices of those before it, so they need not talk.
//!
//! A rank has one port, from which it must reach all of the others'. Cards on different subnets are often on separate
//! switches, so ranks are spread only over one subnet, unless the user has named a network that holds several.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::topology::LOCAL;

/// An address that leads to a usable port.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub address: IpNet,
    pub device: String,
    pub port: u8,
    /// In Mb/s.
    pub speed: u32,
    /// The NUMA distance to each CPU, as far as it is known.
    pub distances: Vec<u32>,
}

impl Candidate {
    /// The mean NUMA distance to `cpus`.
    pub fn distance(&self, cpus: &[u16]) -> u32 {
        let to = |&cpu: &u16| self.distances.get(usize::from(cpu)).copied().unwrap_or(LOCAL);
        cpus.iter().map(to).sum::<u32>().checked_div(cpus.len() as u32).unwrap_or(LOCAL)
    }

    fn is_link_local(&self) -> bool {
        match self.address.addr() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Lower is better. A link-local address reaches only one segment, and IPv4 is what clusters route.
    fn preference(&self) -> impl Ord + use<> {
        (self.is_link_local(), Reverse(self.speed), self.address.addr().is_ipv6())
    }
}

/// The indices of the best candidate and of its equals, one for each port. If the candidates `are_named`, they are
/// known to reach each other.
pub(crate) fn equals(candidates: &[Candidate], are_named: bool) -> Vec<usize> {
    let Some(first) = (0..candidates.len()).min_by_key(|&index| candidates[index].preference())
    else {
        return Vec::new();
    };
    let (best, mut equals) = (&candidates[first], vec![first]);
    for (index, other) in candidates.iter().enumerate() {
        let is_on_subnet = best.address.contains(&other.address.addr()) && !best.is_link_local();
        let is_same_port = |&taken: &usize| {
            (&candidates[taken].device, candidates[taken].port) == (&other.device, other.port)
        };
        if other.preference() == best.preference()
            && (are_named || is_on_subnet)
            && !equals.iter().any(is_same_port)
        {
            equals.push(index);
        }
    }
    equals
}

/// The index of the candidate for the last of the ranks whose CPUs are `host_cpus`.
pub(crate) fn choose(
    candidates: &[Candidate],
    are_named: bool,
    host_cpus: &[Vec<u16>],
) -> Option<usize> {
    let equals = equals(candidates, are_named);
    let (mut chosen, mut takers) = (*equals.first()?, vec![0; candidates.len()]);
    for cpus in host_cpus {
        let cost = |&index: &usize| (candidates[index].distance(cpus), takers[index]);
        chosen = equals.iter().copied().min_by_key(cost)?;
        takers[chosen] += 1;
    }
    Some(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a device, its address, its speed in Gb/s and its NUMA node. CPU 0 is on node 0, and CPU 1 on node 1.
    type Machine<'a> = &'a [(&'a str, &'a str, u32, usize)];

    fn devices_taken(machine: Machine<'_>, are_named: bool, ranks: &[&[u16]]) -> String {
        let candidate = |&(device, address, speed, node): &(&str, &str, u32, usize)| Candidate {
            address: address.parse().unwrap(),
            device: device.into(),
            port: 1,
            speed: speed * 1000,
            distances: (0..2).map(|cpu| if cpu == node { 10 } else { 32 }).collect(),
        };
        let candidates: Vec<_> = machine.iter().map(candidate).collect();
        let cpus: Vec<_> = ranks.iter().map(|cpus| cpus.to_vec()).collect();
        let taken = |count| choose(&candidates, are_named, &cpus[..count]).unwrap();
        (1..=ranks.len()).map(|count| machine[taken(count)].0).collect()
    }

    #[test]
    fn fast_port_beats_a_near_one_unless_it_has_only_a_link_local_address() {
        let machine = [
            ("a", "192.0.2.1/24", 25, 0),
            ("b", "fe80::1/64", 400, 0),
            ("c", "2001:db8::1/64", 200, 1),
        ];
        assert_eq!(devices_taken(&machine, false, &[&[0], &[0]]), "cc");
    }

    #[test]
    fn bound_ranks_share_out_the_nearest_ports_and_free_ones_all() {
        let machine = [
            ("a", "10.0.0.1/16", 400, 0),
            ("a", "10.0.0.9/16", 400, 0),
            ("b", "10.0.0.2/16", 400, 0),
            ("c", "10.0.0.3/16", 400, 1),
            ("d", "10.0.0.4/16", 400, 1),
        ];
        assert_eq!(devices_taken(&machine, false, &[&[0][..], &[1]].repeat(3)), "acbdac");
        assert_eq!(devices_taken(&machine, false, &[&[0, 1][..]; 5]), "abcda");
    }

    #[test]
    fn ranks_are_spread_over_subnets_only_if_those_are_named() {
        let machine = [("a", "10.1.0.1/16", 100, 0), ("b", "10.2.0.1/16", 100, 1)];
        assert_eq!(devices_taken(&machine, false, &[&[0], &[1]]), "aa");
        assert_eq!(devices_taken(&machine, true, &[&[0], &[1]]), "ab");
    }
}
