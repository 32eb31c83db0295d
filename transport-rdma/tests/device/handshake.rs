//! Connections that cross, and those that must not be made.

use std::net::Ipv4Addr;
use std::time::Duration;

use telpher_rdma::{Config, Contact, Error};

use crate::harness::{Node, Seen, alone, config, lost, next, transfer_every_way};

#[test]
fn stranger_is_refused_with_the_reason_and_does_not_keep_the_real_peer_out() {
    let _alone = alone();
    let mut nodes = vec![Node::open(config(0, 2))];
    let contact @ Contact { address, .. } = nodes[0].endpoint.contact();
    for (stranger, peer, contact, reason) in [
        (Config { key: [0; 16].into(), ..config(1, 2) }, 0, contact, "different jobs"),
        (config(1, 2), 0, Contact { challenge: [0; 16], ..contact }, "different jobs"),
        (Config { version: 2, ..config(1, 2) }, 0, contact, "different versions"),
        (config(1, 3), 2, contact, "another rank"),
        (config(2, 3), 0, contact, "another rank"),
    ] {
        nodes.push(Node::open(stranger));
        nodes[1].endpoint.connect(peer, contact);
        let cause = lost(&mut nodes, 1);
        assert!(cause.contains(reason) && cause.contains(&address.to_string()), "{cause}");
        nodes.pop();
    }
    nodes.push(Node::open(config(1, 2)));
    nodes[1].endpoint.connect(0, contact);
    assert_eq!([next(&mut nodes, 0), next(&mut nodes, 1)], [Seen::Connected, Seen::Connected]);
}

#[test]
fn sides_that_connect_at_once_get_one_link() {
    let _alone = alone();
    for (first, head_start) in [0, 1].into_iter().flat_map(|first| (0..8).map(move |n| (first, n)))
    {
        let nodes = &mut [Node::open(config(0, 2)), Node::open(config(1, 2))];
        let addresses = [nodes[0].endpoint.contact(), nodes[1].endpoint.contact()];
        nodes[first].endpoint.connect(1 - first as u32, addresses[1 - first]);
        nodes[1 - first].endpoint.connect(first as u32, addresses[first]);
        // The first side's request is sent, and perhaps refused, before the other's.
        for step in 0..head_start {
            std::thread::sleep(Duration::from_millis(3));
            nodes[if step < 3 { first } else { (first + step) % 2 }].endpoint.service();
        }
        assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected, Seen::Connected]);
        transfer_every_way(nodes, 100);
    }
}

#[test]
fn closed_port_refuses_and_the_attempt_can_be_made_again() {
    let _alone = alone();
    let nodes = &mut [Node::open(config(0, 2)), Node::open(config(1, 2))];
    let closed = Node::open(config(0, 2)).endpoint.contact();
    nodes[1].endpoint.connect(0, closed);
    let cause = lost(nodes, 1);
    assert!(
        cause.contains("refused") && cause.contains(nodes[1].endpoint.device().name()),
        "{cause}"
    );

    let open = nodes[0].endpoint.contact();
    nodes[1].endpoint.connect(0, open);
    assert_eq!(next(nodes, 1), Seen::Connected);
}

#[test]
fn pair_that_has_been_connected_cannot_be_again() {
    let _alone = alone();
    let nodes = &mut crate::pair();
    nodes[1].endpoint.disconnect(0);
    lost(nodes, 0);
    let address = nodes[0].endpoint.contact();
    nodes[1] = Node::open(config(1, 2));
    nodes[1].endpoint.connect(0, address);
    assert!(lost(nodes, 1).contains("connected before"));
}

#[test]
fn peer_that_never_accepts_is_given_up() {
    let _alone = alone();
    let deaf = Node::open(config(0, 2));
    let nodes =
        &mut [Node::open(Config { connect_timeout: Duration::from_secs(1), ..config(1, 2) })];
    nodes[0].endpoint.connect(0, deaf.endpoint.contact());
    assert!(lost(nodes, 0).contains("no answer in 1s"));
}

#[test]
fn address_that_is_not_a_devices_is_an_error_that_lists_those_that_are() {
    let _alone = alone();
    let usable = Node::open(config(0, 2)).endpoint.contact().address.ip();
    let wrong = Config { addresses: vec![Ipv4Addr::LOCALHOST.into()], ..config(0, 2) };
    let error = Node::try_open(wrong).err().unwrap();
    assert!(matches!(error, Error::WrongAddress { .. }), "{error}");
    assert!(error.to_string().contains(&usable.to_string()), "{error}");
}
