//! Making links: from either side, from both at once, and in vain.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use telpher_tcp::Options;

use crate::node::*;

fn two() -> [Node; 2] {
    [0, 1].map(|me| Node::open(options(me, 2)))
}

fn listener() -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()
}

/// An address that refuses, for as long as the socket keeps others from taking it.
fn closed_port() -> (socket2::Socket, std::net::SocketAddr) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

#[test]
fn either_side_connects_over_either_family() {
    for address in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
        for (from, to) in [(0, 1), (1, 0)] {
            let open = |me| Node::open(Options { addresses: vec![address], ..options(me, 2) });
            let nodes = &mut [0, 1].map(open);
            assert_eq!(nodes[0].address().ip(), address);
            link(nodes, from, to);
            exchange(nodes);
        }
    }
}

/// Each bit of `order` says which side takes the next step, so every interleaving is tried.
#[test]
fn sides_that_connect_at_once_get_one_link_in_every_order() {
    const STEPS: u32 = 10;
    for order in 0..1 << STEPS {
        let nodes = &mut two();
        let addresses = [nodes[0].address(), nodes[1].address()];
        let mut has_dialled = [false; 2];
        for me in (0..STEPS).map(|step| order >> step & 1).chain([0, 1]) {
            if std::mem::replace(&mut has_dialled[me], true) {
                nodes[me].endpoint.service();
            } else {
                nodes[me].endpoint.connect(1 - me as u32, &[addresses[1 - me]]);
            }
        }
        assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected(1), Seen::Connected(0)]);
        exchange(nodes);
        drive(nodes, |nodes| nodes.iter().all(|node| !node.endpoint.is_handshaking()));
        assert!(nodes.iter().all(|node| node.seen.is_empty()), "order {order:b}");
    }
}

#[test]
fn threads_that_all_connect_to_each_other_get_one_link_for_each_pair() {
    const PEERS: u32 = 6;
    for _ in 0..50 {
        let mut nodes: Vec<_> = (0..PEERS).map(|me| Node::open(options(me, PEERS))).collect();
        let addresses: &Vec<_> = &nodes.iter().map(Node::address).collect();
        std::thread::scope(|scope| {
            for (me, node) in (0..).zip(&mut nodes) {
                scope.spawn(move || {
                    let others = || (0..PEERS).filter(|&peer| peer != me);
                    others().for_each(|to| node.endpoint.connect(to, &[addresses[to as usize]]));
                    let (mut linked, mut received) = (vec![], vec![]);
                    while received.len() < others().count() {
                        match node.next() {
                            Seen::Connected(peer) if node.send(peer, [0; 3], &[]) => {
                                linked.push(peer)
                            }
                            Seen::Frame(peer, ..) => received.push(peer),
                            other => panic!("{other:?}"),
                        }
                    }
                    linked.sort();
                    assert!(linked.into_iter().eq(others()));
                });
            }
        });
    }
}

#[test]
fn one_direction_that_works_is_enough() {
    let filtered = listener();
    drop_all_packets(&filtered);
    for (blocked, open) in [(0, 1), (1, 0)] {
        let nodes = &mut two();
        nodes[blocked as usize].endpoint.connect(open, &[filtered.local_addr().unwrap()]);
        link(nodes, open, blocked);
        exchange(nodes);
    }
}

#[test]
fn addresses_that_refuse_stay_silent_or_are_anothers_are_passed_over() {
    let (filtered, (_held, closed)) = (listener(), closed_port());
    drop_all_packets(&filtered);
    let nodes = &mut [0, 1, 2].map(|me| Node::open(options(me, 3)));
    let addresses =
        [closed, filtered.local_addr().unwrap(), nodes[2].address(), nodes[0].address()];
    nodes[1].endpoint.connect(0, &addresses);
    assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected(1), Seen::Connected(0)]);
    exchange(nodes);
}

#[test]
fn attempt_that_fails_says_where_and_why() {
    let (filtered, mute, (_held, closed)) = (listener(), listener(), closed_port());
    drop_all_packets(&filtered);
    let limit = Duration::from_secs(2);
    for (address, why) in [
        (closed, "Connection refused (os error 111)"),
        (filtered.local_addr().unwrap(), "its machine does not answer"),
        (mute.local_addr().unwrap(), "it has not finished the handshake in 2 s"),
    ] {
        let mut node =
            Node::open(Options { link_timeout: limit, connect_timeout: limit, ..options(1, 2) });
        node.endpoint.connect(0, &[address]);
        assert_eq!(node.lost(), format!("cannot connect to {address}: {why}"));
    }
    let mut node = Node::open(options(1, 2));
    for (peer, why) in [(0, "no address"), (1, "disagree"), (2, "disagree")] {
        node.endpoint.connect(peer, &[]);
        assert!(node.is_readable(DEADLINE) && node.lost().contains(why));
    }
}

#[test]
fn peer_that_is_busy_for_longer_than_the_link_timeout_is_waited_for() {
    let open = |me| Node::open(Options { link_timeout: Duration::from_secs(2), ..options(me, 2) });
    let nodes = &mut [0, 1].map(open);
    let address = nodes[0].address();
    nodes[1].endpoint.connect(0, &[address]);
    idle(&mut nodes[1..], Duration::from_secs(4));
    assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected(1), Seen::Connected(0)]);
}

#[test]
fn connector_that_was_timed_out_for_being_busy_dials_again() {
    let nodes = &mut two();
    let address = nodes[0].address();
    nodes[1].endpoint.connect(0, &[address]);
    assert!(refusal(&mut nodes[..1], 0).ends_with("it has not finished the handshake in 10 s"));
    assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected(1), Seen::Connected(0)]);
    exchange(nodes);
}

#[test]
fn peer_that_could_not_be_reached_can_still_call() {
    let (nodes, (_held, closed)) = (&mut two(), closed_port());
    nodes[0].endpoint.connect(1, &[closed]);
    lost(nodes, 0);
    let address = nodes[0].address();
    nodes[1].endpoint.connect(0, &[address]);
    assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected(1), Seen::Connected(0)]);
    exchange(nodes);
}

#[test]
fn pair_that_has_been_connected_cannot_be_again() {
    let nodes = &mut pair();
    let address = nodes[0].address();
    for is_up in [true, false] {
        let twin = &mut Node::open(options(1, 2));
        twin.endpoint.connect(0, &[address]);
        std::mem::swap(twin, &mut nodes[1]);
        assert!(lost(nodes, 1).contains("connected before"));
        std::mem::swap(twin, &mut nodes[1]);
        if is_up {
            exchange(nodes);
            nodes[0].endpoint.disconnect(1);
            lost(nodes, 1);
        }
    }
}

#[test]
fn listener_is_readable_while_a_caller_waits_at_any_address() {
    let addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let has_caller = |node: &Node, tv_sec| {
        let mut watched = [PollFd::from_borrowed_fd(node.endpoint.listener(), PollFlags::IN)];
        poll(&mut watched, Some(&Timespec { tv_sec, tv_nsec: 0 })) == Ok(1)
    };
    let mut node = Node::open(Options { addresses, ..options(0, 2) });
    for address in node.endpoint.addresses().to_vec() {
        assert!(!has_caller(&node, 0));
        let _caller = std::net::TcpStream::connect(address).unwrap();
        assert!(has_caller(&node, 60));
        node.run();
        assert!(node.endpoint.is_handshaking());
    }
}
