//! Frames: whole, in order, in turn, and never left unannounced.

use std::io::Write;
use std::time::Duration;

use telpher_tcp::{MAX_BODY, Options};

use crate::node::*;

#[test]
fn frames_of_all_lengths_to_several_peers_arrive_in_order_through_full_sockets() {
    const COUNT: u64 = 1000;
    let len = |number: u64| [0, 1, 7, 8, 1000, 40_000, MAX_BODY - 1, MAX_BODY][number as usize % 8];
    let nodes = &mut [0, 1, 2].map(|me| Node::open(Options { depth: Some(1), ..options(me, 3) }));
    link(nodes, 1, 0);
    link(nodes, 2, 0);
    let (mut sent, mut received, mut rooms) = ([[0; 3]; 3], [[0; 3]; 3], 0);
    let routes = [(0, 1), (0, 2), (1, 0), (2, 0)];
    drive(nodes, |nodes| {
        for (to, node) in nodes.iter_mut().enumerate() {
            for seen in node.seen.drain(..) {
                let Seen::Frame(from, header, bytes) = seen else {
                    assert!(matches!(seen, Seen::Room(_)), "{seen:?}");
                    rooms += 1;
                    continue;
                };
                let number = &mut received[from as usize][to];
                assert_eq!(header, [*number, from.into(), to as u64]);
                assert!(bytes == body(*number, len(*number)), "frame {number}");
                *number += 1;
            }
        }
        for (from, to) in routes {
            let (endpoint, number) = (&mut nodes[from].endpoint, &mut sent[from][to]);
            while *number < COUNT
                && endpoint.send(to as u32, [*number, from as u64, to as u64], len(*number), |to| {
                    to.copy_from_slice(&body(*number, to.len()));
                })
            {
                *number += 1;
            }
        }
        nodes.iter_mut().for_each(|node| node.endpoint.submit());
        routes.iter().all(|&(from, to)| received[from][to] == COUNT)
    });
    assert!(rooms > 0, "no socket was ever full");
}

#[test]
fn frames_that_two_peers_write_a_byte_at_a_time_arrive_whole() {
    let nodes = &mut [Node::open(options(0, 3))];
    let mut streams = [1, 2].map(|me| plain_peer(nodes, me));
    let frames = [1, 2].map(|me| encode([me; 3], &body(me, 21)));
    for at in 0..frames[0].len() {
        assert_eq!(nodes[0].seen, []);
        for (stream, frame) in streams.iter_mut().zip(&frames) {
            stream.write_all(&frame[at..=at]).unwrap();
            assert!(nodes[0].is_readable(DEADLINE));
            nodes[0].run();
        }
    }
    let mut seen = [next(nodes, 0), next(nodes, 0)];
    seen.sort_by_key(|seen| matches!(seen, Seen::Frame(2, ..)));
    assert_eq!(seen, [1, 2].map(|me| Seen::Frame(me as u32, [me; 3], body(me, 21))));
}

#[test]
fn frames_are_held_back_until_they_are_submitted() {
    let nodes = &mut pair();
    assert!((0..3).all(|number| nodes[0].endpoint.send(1, [number; 3], 0, |_| ())));
    idle(&mut nodes[1..], Duration::from_millis(50));
    assert_eq!(nodes[1].seen, []);
    nodes[0].endpoint.submit();
    (0..3).for_each(|number| assert_eq!(next(nodes, 1), Seen::Frame(0, [number; 3], vec![])));
}

#[test]
fn peer_that_floods_does_not_starve_another() {
    let nodes = &mut [0, 1, 2].map(|me| Node::open(options(me, 3)));
    link(nodes, 1, 0);
    link(nodes, 2, 0);
    nodes[1].fill(0);
    nodes[0].endpoint.service();
    assert!(nodes[2].send(0, [0; 3], b"me too"));
    for _ in 0..20 {
        nodes[1].run();
        nodes[1].fill(0);
        nodes[0].endpoint.service();
        nodes[0].spin();
    }
    assert!(nodes[0].seen.iter().any(|seen| matches!(seen, Seen::Frame(2, ..))));
}

/// Plays ping-pong until node 0 reads its socket directly, with no help from its descriptor.
fn spin_up(nodes: &mut [Node; 2]) {
    nodes[0].endpoint.disarm();
    for _ in 0..50 {
        assert!(nodes[0].send(1, [0; 3], &[]));
        nodes[0].spin();
        nodes[1].next();
        assert!(nodes[1].send(0, [0; 3], &[]));
        while nodes[0].seen.pop_front().is_none() {
            nodes[0].endpoint.service();
            nodes[0].spin();
        }
    }
}

#[test]
fn link_that_is_being_spun_on_wakes_nobody_until_the_endpoint_is_armed() {
    let nodes = &mut pair();
    spin_up(nodes);
    idle(&mut nodes[1..], Duration::from_millis(300));
    nodes[0].endpoint.service();
    assert!(nodes[1].send(0, [1; 3], &[]));
    assert!(!nodes[0].is_readable(Duration::from_millis(20)));
    nodes[0].endpoint.arm();
    assert!(nodes[0].is_readable(Duration::from_secs(1)));
    assert_eq!(nodes[0].next(), Seen::Frame(1, [1; 3], vec![]));
}

#[test]
fn sleeper_is_woken_for_frames_that_a_spinner_has_read_and_left() {
    let nodes = &mut pair();
    exchange(nodes);
    idle(nodes, Duration::from_millis(300));
    assert!((0..2).all(|number| nodes[1].endpoint.send(0, [number; 3], 0, |_| ())));
    nodes[1].endpoint.submit();
    assert!(nodes[0].is_readable(DEADLINE));
    nodes[0].spin();
    assert_eq!(nodes[0].seen.len(), 1);
    assert!(nodes[0].is_readable(Duration::ZERO));
}

#[test]
fn link_that_has_settled_wakes_nobody() {
    let nodes =
        &mut pair_with(|me| Options { link_timeout: Duration::from_secs(2), ..options(me, 2) });
    exchange(nodes);
    idle(nodes, Duration::from_secs(1));
    assert!(!nodes[0].is_readable(Duration::from_secs(3)));
    exchange(nodes);
}
