//! Connections that must not become links, and that must harm no other.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use telpher_auth::Key;
use telpher_tcp::{MAX_BODY, Options};

use crate::node::*;

#[test]
fn both_sides_learn_why_one_is_refused_and_the_real_peer_still_gets_in() {
    let mut nodes = vec![Node::open(options(0, 2))];
    let address = nodes[0].address();
    for (stranger, peer, why) in [
        (Options { key: Key::random(), ..options(1, 2) }, 0, "does not hold the same key"),
        (
            Options { version: 2, ..options(1, 2) },
            0,
            "of Telpher's protocol, and this side version",
        ),
        (options(1, 3), 2, "rank 2 was dialled, and rank 0 answered"),
        (options(2, 3), 0, "disagree on the ranks"),
    ] {
        nodes.push(Node::open(stranger));
        nodes[1].endpoint.connect(peer, &[address]);
        let (theirs, ours) = (lost(&mut nodes, 1), refusal(&mut nodes, 0));
        assert!(theirs.contains(why) && theirs.contains(&address.to_string()), "{theirs}");
        assert!(ours.contains(why) && ours.contains("from 127.0.0.1:"), "{ours}");
        nodes.pop();
    }
    nodes.push(Node::open(options(1, 2)));
    link(&mut nodes, 1, 0);
    exchange(&mut nodes);
}

#[test]
fn client_of_another_protocol_is_told_nothing_and_hung_up_on() {
    let nodes = &mut pair();
    let mut stranger = TcpStream::connect(nodes[0].address()).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let from = stranger.local_addr().unwrap();
    let expected =
        format!("refused a connection from {from}: it does not speak Telpher's protocol");
    assert_eq!(refusal(nodes, 0), expected);
    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
    exchange(nodes);
}

#[test]
fn server_of_another_protocol_is_no_peer() {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut node = Node::open(options(1, 2));
    node.endpoint.connect(0, &[server.local_addr().unwrap()]);
    let (mut stream, _) = server.accept().unwrap();
    stream.write_all(b"220 ready\r\n").unwrap();
    assert!(node.lost().ends_with("it does not speak Telpher's protocol"));
}

#[test]
fn callers_that_say_nothing_are_limited_in_number_and_do_not_keep_a_peer_out() {
    let nodes = &mut [0, 1].map(|me| Node::open(options(me, 2)));
    let _silent: Vec<_> =
        (0..200).map(|_| TcpStream::connect(nodes[0].address()).unwrap()).collect();
    let address = nodes[0].address();
    nodes[1].endpoint.connect(0, &[address]);
    assert_eq!(next(nodes, 1), Seen::Connected(0));
    // The peer was behind them in the queue, and had to wait for an eviction.
    let is_evicted = |seen: &Seen| matches!(seen, Seen::Refused(why) if why.ends_with("in 1 s"));
    assert!(is_evicted(&nodes[0].seen[0]), "{:?}", nodes[0].seen);
    drive(nodes, |nodes| nodes[0].seen.len() == 201);
    nodes[0].seen.retain(|seen| !matches!(seen, Seen::Refused(_)));
    assert_eq!(next(nodes, 0), Seen::Connected(1));
    assert!(!nodes[0].endpoint.is_handshaking());
    exchange(nodes);
}

#[test]
fn malformed_frame_ends_its_own_link_after_the_frames_before_it() {
    let nodes = &mut pair_with(|me| options(me, 5));
    for (peer, len) in (2..).zip([MAX_BODY as u64 + 1, 1 << 32, u64::MAX]) {
        let mut stream = plain_peer(nodes, peer);
        stream.write_all(&[&encode([7; 3], b"good")[..], &len.to_le_bytes()].concat()).unwrap();
        assert_eq!(next(nodes, 0), Seen::Frame(peer, [7; 3], b"good".into()));
        assert!(refusal(nodes, 0).starts_with(&format!("closed the link to rank {peer}")));
        assert!(lost(nodes, 0).contains(&format!("malformed frame, which claims {len} bytes")));
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        exchange(nodes);
    }
}
