//! Credits, full queues and the `Room` event.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::harness::{Node, Seen, alone, drive, drive_for, mesh, next, probing};
use crate::{receiver_not_ready, tiny};

/// Has each `(from, to)` send `count` messages, each in a request of its own, and checks their order.
/// A sender that is refused tries again only on `Room`. `paused` starts two seconds late.
fn exchange(nodes: &mut [Node], pairs: &[(usize, usize)], count: u64, paused: Option<usize>) {
    let ranks = nodes.len();
    let mut sent = vec![vec![0; ranks]; ranks];
    let mut received = sent.clone();
    let mut refused = vec![vec![false; ranks]; ranks];
    // Every third is too long to go inline, and so competes for the send slots.
    let body = |number: u64| vec![number as u8; [8, 0, 200][number as usize % 3]];
    let mut step = |nodes: &mut [Node]| {
        for (rank, node) in nodes.iter_mut().enumerate() {
            node.rooms.drain(..).for_each(|peer| refused[rank][peer as usize] = false);
            for (peer, seen) in node.seen.drain(..) {
                let number = &mut received[peer as usize][rank];
                assert_eq!(seen, Seen::Frame([*number; 3], body(*number)));
                *number += 1;
            }
        }
        let awake = nodes.len();
        for &(from, to) in pairs.iter().filter(|(from, _)| *from < awake) {
            let (number, refused) = (&mut sent[from][to], &mut refused[from][to]);
            while *number < count && !*refused {
                *refused = !nodes[from].send(to as u32, [*number; 3], &body(*number));
                nodes[from].endpoint.submit();
                *number += u64::from(!*refused);
            }
        }
        pairs.iter().all(|&(from, to)| received[from][to] == count)
    };
    if let Some(paused) = paused {
        assert!(!drive_for(Duration::from_secs(2), &mut nodes[..paused], &mut step));
    }
    drive(nodes, step);
}

#[test]
fn eight_ranks_with_tiny_queues_never_outrun_a_receiver() {
    let _alone = alone();
    let nodes = &mut mesh((0..8).map(|rank| tiny(rank, 8)));
    let before = receiver_not_ready(&nodes[0]);
    let all = (0..8).flat_map(|from| (0..8).map(move |to| (from, to)));
    let both_ways: Vec<_> = all.clone().filter(|(from, to)| from != to).collect();
    let one_way: Vec<_> = all.filter(|(from, to)| from < to).collect();
    exchange(nodes, &both_ways, 10_000 / 56 + 1, None);
    exchange(nodes, &one_way, 10_000 / 28 + 1, Some(7));
    assert_eq!(receiver_not_ready(&nodes[0]), before);
}

#[test]
fn loss_of_a_peer_with_full_queues_leaves_the_others_working() {
    let _alone = alone();
    let mut nodes = mesh((0..3).map(|rank| tiny(rank, 3)));
    let long = vec![0; nodes[0].endpoint.max_body(2)];
    for (from, to) in [(0, 2), (1, 2), (2, 0), (2, 1)] {
        while nodes[from].send(to, [0; 3], &long) {}
    }
    drop(nodes.pop());
    for survivor in 0..2 {
        while !matches!(next(&mut nodes, survivor), Seen::Lost(_)) {}
        assert!(!nodes[survivor].send(2, [0; 3], &[]));
        nodes[survivor].rooms.clear();
    }
    exchange(&mut nodes, &[(0, 1), (1, 0)], 100, None);
}

#[test]
fn drained_frames_arrive_before_the_loss_of_their_sender() {
    let _alone = alone();
    let mut nodes = crate::pair();
    for number in 0..10 {
        assert!(nodes[1].send(0, [number; 3], &[]));
        nodes[1].endpoint.submit();
    }
    // No request has asked for a completion, and the receiver is not polled.
    assert!(!nodes[1].endpoint.is_drained(0));
    drive(&mut nodes[1..], |nodes| !nodes[0].rooms.is_empty());
    assert!(nodes[1].endpoint.is_drained(0));
    drop(nodes.pop());

    let started = Instant::now();
    while nodes[0].endpoint.is_connected(1) {
        assert!(started.elapsed() < Duration::from_secs(30));
        nodes[0].endpoint.service();
    }
    (0..10).for_each(|number| assert_eq!(next(&mut nodes, 0), Seen::Frame([number; 3], vec![])));
    assert!(matches!(next(&mut nodes, 0), Seen::Lost(_)));
}

#[test]
fn only_probes_wake_an_idle_endpoint() {
    let _alone = alone();
    let mut nodes = mesh([tiny(0, 2), probing(tiny(1, 2))]);
    let requests = |node: &Node| node.hooks.counts().requests;
    let before = [requests(&nodes[0]), requests(&nodes[1])];
    drive(&mut nodes, |nodes| requests(&nodes[1]) > before[1]);
    drive_for(Duration::from_millis(100), &mut nodes, |_| false);
    let quiet = &mut [PollFd::new(&nodes[0].endpoint, PollFlags::IN)];
    assert_eq!(poll(quiet, Some(&Timespec { tv_sec: 1, tv_nsec: 200_000_000 })), Ok(0));
    assert_eq!(requests(&nodes[0]), before[0]);
}
