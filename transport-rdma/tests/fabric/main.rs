//! Two soft-RoCE devices with a cable between them, and what can go wrong with it.
//!
//! The tests make and remove network interfaces, so they run in the guest, with `CAP_NET_ADMIN`.

#![allow(unsafe_code)]

mod cable;
#[allow(dead_code, reason = "the device tests use the rest")]
#[path = "../harness/mod.rs"]
mod harness;

use std::time::Duration;

use cable::{ADDRESSES, Cable, DEVICES, Packets, run};
use harness::{
    Node, Seen, config, drive, drive_for, lost, mesh, next, probing, transfer_every_way,
};
use telpher_rdma::{Config, Marking, Remote};

fn at(rank: u32, address: &str) -> Config {
    Config { addresses: vec![address.parse().unwrap()], ..config(rank, 2) }
}

fn across() -> Vec<Node> {
    mesh([at(0, ADDRESSES[0]), at(1, ADDRESSES[1])])
}

#[test]
fn link_follows_the_chosen_address_wherever_its_gid_is() {
    Cable::with([1500, 1500], |_| {
        // Remove and restore the first address, so that the two ends' GID tables are in different orders.
        run("ip address add 203.0.113.1/24 dev wire0; ip address add 203.0.113.2/24 dev wire1
             ip address del 198.51.100.1/24 dev wire0
             ip address add fe80::1/64 dev wire0 nodad; ip address add fe80::2/64 dev wire1 nodad
             ip address add 198.51.100.1/24 dev wire0");
        for addresses in [ADDRESSES, ["203.0.113.1", "203.0.113.2"], ["fe80::1", "fe80::2"]] {
            addresses.into_iter().for_each(cable::await_address);
            let nodes = &mut mesh([at(0, addresses[0]), at(1, addresses[1])]);
            for (node, (device, address)) in nodes.iter().zip(DEVICES.into_iter().zip(addresses)) {
                assert_eq!(node.endpoint.device().name(), device);
                assert_eq!(node.endpoint.contact().address.ip().to_string(), address);
            }
            transfer_every_way(nodes, 10_000);
        }
    });
}

/// Has rank 1 connect to `address`, or else to rank 0, and returns the nodes and why it failed.
fn failed_attempt(address: Option<&str>, seconds: u64) -> ([Node; 2], String) {
    let asking = Config { connect_timeout: Duration::from_secs(seconds), ..at(1, ADDRESSES[1]) };
    let mut nodes = [Node::open(at(0, ADDRESSES[0])), Node::open(asking)];
    let mut contact = nodes[0].endpoint.contact();
    contact.address = address.map_or(contact.address, |address| address.parse().unwrap());
    nodes[1].endpoint.connect(0, contact);
    let cause = lost(&mut nodes, 1);
    let names = [DEVICES[1], ADDRESSES[1], &contact.address.to_string()];
    assert!(names.iter().all(|name| cause.contains(name)), "{cause}");
    (nodes, cause)
}

#[test]
fn dead_path_fails_at_connect_and_names_the_device_and_the_addresses() {
    Cable::with([1500, 1500], |cable| {
        cable.block(Packets::Roce);
        let (nodes, cause) = failed_attempt(None, 2);
        assert!(cause.contains("no answer") && nodes[0].seen.is_empty(), "{cause}");
    });
}

#[test]
fn path_that_carries_only_the_handshake_is_never_reported_as_connected() {
    Cable::with([1500, 1500], |cable| {
        cable.block(Packets::Connected);
        let (mut nodes, _) = failed_attempt(None, 2);
        lost(&mut nodes, 0);
        assert_ne!(nodes[0].hooks.counts().requests, 0, "rdma_cm's handshake did not pass");
    });
}

#[test]
fn address_that_nobody_has_fails_at_connect() {
    Cable::with([1500, 1500], |_| {
        let (_, cause) = failed_attempt(Some("198.51.100.9:1"), 30);
        assert!(cause.contains("no machine answers"), "{cause}");
    });
}

#[test]
fn ends_with_different_mtus_use_the_smaller() {
    Cable::with([9000, 1500], |_| {
        for ends in [[0, 1], [1, 0]] {
            let nodes = &mut mesh([at(0, ADDRESSES[ends[0]]), at(1, ADDRESSES[ends[1]])]);
            let facts = format!("{:?}", nodes[0].endpoint.describe().unwrap());
            assert!(facts.contains("rxe_wire0 port 1, RoCE, MTU 4096"), "{facts}");
            assert!(facts.contains("rxe_wire1 port 1, RoCE, MTU 1024"), "{facts}");
            [1024, 1025, 4097, 1 << 20].into_iter().for_each(|len| transfer_every_way(nodes, len));
        }
    });
}

#[test]
fn dead_machine_is_noticed_by_a_side_that_sends_nothing() {
    Cable::with([1500, 1500], |cable| {
        let mut nodes = mesh([probing(at(0, ADDRESSES[0])), at(1, ADDRESSES[1])]);
        cable.block(Packets::Roce);
        let cause = lost(&mut nodes[..1], 0);
        assert!(cause.contains("does not answer"), "{cause}");
    });
}

#[test]
fn dead_machine_is_noticed_within_the_link_timeout() {
    Cable::with([1500, 1500], |cable| {
        let link_timeout = Duration::from_secs(4);
        let hasty = Config { link_timeout, ..probing(at(0, ADDRESSES[0])) };
        let mut nodes = mesh([hasty, at(1, ADDRESSES[1])]);
        cable.block(Packets::Roce);
        let start = std::time::Instant::now();
        lost(&mut nodes[..1], 0);
        assert!(start.elapsed() < link_timeout, "{:?}", start.elapsed());
    });
}

#[test]
fn dead_peers_that_hold_all_the_slots_they_can_leave_one_for_a_live_peer() {
    Cable::with([1500, 1500], |cable| {
        let place = |rank| Config { ranks: 5, ..at(rank, ADDRESSES[usize::from(rank > 1)]) };
        let mut nodes = mesh((0..5).map(place));
        cable.block(Packets::Roce);
        for dead in 2..5 {
            while nodes[0].endpoint.write(dead, Remote::default(), 400, |_| ()) {}
        }
        assert!(nodes[0].send(1, [0; 3], &[0; 400]));
        drive(&mut nodes[..2], |nodes| nodes[0].send(1, [1; 3], &[1; 400]));
        for number in 0..2 {
            let frame = Seen::Frame([number.into(); 3], vec![number; 400]);
            assert_eq!(next(&mut nodes[..2], 1), frame);
        }
    });
}

#[test]
fn short_outage_loses_nothing() {
    Cable::with([1500, 1500], |cable| {
        let nodes = &mut across();
        cable.block(Packets::Roce);
        assert!(nodes[0].send(1, [1; 3], b"late"));
        drive_for(Duration::from_millis(100), nodes, |_| false);
        assert!(nodes[1].seen.is_empty());
        cable.unblock();
        assert_eq!(next(nodes, 1), Seen::Frame([1; 3], b"late".into()));
    });
}

#[test]
fn removal_of_the_device_ends_its_links_and_later_attempts() {
    Cable::with([1500, 1500], |_| {
        let nodes =
            &mut mesh([0, 1].map(|rank| Config { ranks: 3, ..at(rank, ADDRESSES[rank as usize]) }));
        // The removal ends only when this process does.
        run("rdma link delete rxe_wire0 >/dev/null 2>&1 &");
        lost(nodes, 0);
        lost(nodes, 1);
        let address = nodes[1].endpoint.contact();
        nodes[0].endpoint.connect(2, address);
        lost(nodes, 0);
    });
}

#[test]
fn ranks_of_a_host_take_turns_at_the_fastest_ports() {
    Cable::with([1500, 1500], |_| {
        let placed =
            |rank| Config { host_cpus: vec![vec![0]; rank as usize + 1], ..config(rank, 3) };
        // The guest's own device has the first address, and is slower.
        let nodes = &mut mesh((0..3).map(placed));
        let devices = [0, 1, 2].map(|rank| nodes[rank].endpoint.device().name().to_owned());
        assert!(devices[0] == devices[2] && devices[0] != devices[1], "{devices:?}");
        assert!(devices.iter().all(|device| DEVICES.contains(&&**device)), "{devices:?}");
        transfer_every_way(nodes, 10_000);
    });
}

#[test]
fn packets_carry_the_traffic_class() {
    Cable::with([1500, 1500], |cable| {
        cable.block(Packets::NotOfClass(104));
        let marking = Marking { traffic_class: Some(104), service_level: None };
        let marked = |rank| Config { marking, ..at(rank, ADDRESSES[rank as usize]) };
        transfer_every_way(&mut mesh([0, 1].map(marked)), 10_000);

        let (_, cause) = failed_attempt(None, 2);
        assert!(cause.contains("no answer"), "{cause}");
    });
}

#[test]
fn removed_address_is_named_in_errors_until_it_is_back() {
    Cable::with([1500, 1500], |_| {
        let link_timeout = Duration::from_secs(4);
        let hasty = |rank, end: usize| Config {
            link_timeout,
            ranks: 3,
            ..probing(at(rank, ADDRESSES[end]))
        };
        let mut nodes = mesh([hasty(0, 0), hasty(1, 1)]);
        nodes.push(Node::open(hasty(2, 1)));
        let contacts = [0, 2].map(|rank| nodes[rank].endpoint.contact());
        run("ip address del 198.51.100.1/24 dev wire0");
        let cause = lost(&mut nodes, 0);
        assert!(cause.starts_with("198.51.100.1 no longer belongs to rxe_wire0"), "{cause}");
        nodes[0].endpoint.connect(2, contacts[1]);
        assert!(lost(&mut nodes, 0).contains("no longer belongs"));

        run("ip address add 198.51.100.1/24 dev wire0");
        cable::await_address(ADDRESSES[0]);
        nodes[2].endpoint.connect(0, contacts[0]);
        assert_eq!([next(&mut nodes, 0), next(&mut nodes, 2)], [Seen::Connected, Seen::Connected]);
    });
}
