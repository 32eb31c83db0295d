//! Transfers share a link with frames, and an endpoint's time with other links.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use telpher_memory::Direction;
use telpher_tcp::{MAX_BODY, Options};

use crate::node::*;
use crate::pages::*;

/// Each side has its own thread, and runs only when its descriptor is readable.
#[test]
fn two_peers_that_transfer_and_send_both_ways_at_once_finish_in_order() {
    const COUNT: u64 = 150;
    const HALF: usize = 2 * MIB;
    let frame = |number| body(number, [0, 5, 3000, MAX_BODY][number as usize % 4]);
    // The first half of a grant is only read, and the second only written.
    let granted = [0, 1].map(|me| lent(body(me, 2 * HALF)));
    let side = |nodes: &mut [Node], me: usize| {
        let (peer, mut rng) = (1 - me as u32, fastrand::Rng::with_seed(me as u64));
        let (source, mut reads) = (lent(body(9, HALF)), vec![]);
        for number in 0..COUNT {
            let most = if rng.bool() { 2000 } else { HALF / 2 };
            let (at, len) = (rng.usize(..HALF / 2), rng.usize(1..most));
            if rng.bool() {
                let pages = page(at, &lent(vec![0; len]));
                nodes[0].begin(peer, Direction::Read, &pages, number);
                reads.extend(pages);
            } else {
                let pages = page(HALF + at, &source.slice(at..at + len));
                nodes[0].begin(peer, Direction::Write, &pages, number);
            }
        }
        let (mut sent, mut received, mut finished, mut has_room) = (0, 0, 0, true);
        drive(nodes, |nodes| {
            for seen in nodes[0].seen.drain(..) {
                match seen {
                    Seen::Room(_) => has_room = true,
                    Seen::Frame(_, header, bytes) => {
                        assert!(header == [received; 3] && bytes == frame(received));
                        received += 1;
                    }
                    other => {
                        assert_eq!(other, Seen::Transferred(peer, [finished; 2], true));
                        finished += 1;
                    }
                }
            }
            // The last frame says that this side needs no more answers.
            while has_room && sent < COUNT + u64::from(finished == COUNT) {
                has_room = nodes[0].send(peer, [sent; 3], &frame(sent));
                sent += u64::from(has_room);
            }
            sent > COUNT && received > COUNT && nodes[0].endpoint.is_drained(peer)
        });
        assert_same(&reads, &granted[peer as usize]);
    };
    for mut nodes in [pair(), shallow_pair()] {
        (0..2).for_each(|me| assert!(nodes[me].endpoint.grant(1 - me as u32, GRANT, &granted[me])));
        std::thread::scope(|scope| {
            for (me, node) in nodes.chunks_mut(1).enumerate() {
                scope.spawn(move || side(node, me));
            }
        });
    }
}

#[test]
fn frames_wait_behind_one_chunk_at_most_beyond_what_the_socket_holds() {
    let nodes = &mut shallow_pair();
    assert!(nodes[0].endpoint.grant(1, GRANT, &lent(vec![0; 16 * MIB])));
    nodes[1].begin(0, Direction::Write, &page(0, &lent(vec![1; 16 * MIB])), 1);
    drive(nodes, |nodes| nodes[1].moved > MIB);
    nodes[1].run();
    let written = nodes[1].moved;
    assert!((0..100).all(|number| nodes[1].send(0, [number; 3], &[])));
    drive(nodes, |nodes| nodes[0].seen.len() == 100 || nodes[0].moved > written + MIB);
    let frames: Vec<_> = (0..100).map(|number| Seen::Frame(1, [number; 3], vec![])).collect();
    assert_eq!(nodes[0].seen, frames);
}

#[test]
fn transfer_finishes_while_frames_keep_the_socket_full() {
    for direction in DIRECTIONS {
        let nodes = &mut shallow_pair();
        assert!(nodes[0].endpoint.grant(1, GRANT, &lent(vec![0; 2 * MIB])));
        let mut frames = nodes[0].fill(1) + nodes[1].fill(0);
        nodes[1].begin(0, direction, &page(0, &lent(vec![1; 2 * MIB])), 1);
        drive(nodes, |nodes| {
            frames += nodes[0].fill(1) + nodes[1].fill(0);
            assert!(frames < 1000, "frames have starved the {direction:?}");
            nodes[1].seen.contains(&Seen::Transferred(0, [1; 2], true))
        });
    }
}

#[test]
fn each_call_moves_a_bounded_amount_and_links_take_turns() {
    const LEN: usize = 16 * MIB;
    for direction in DIRECTIONS {
        let nodes = &mut [0, 1, 2].map(|me| Node::open(options(me, 3)));
        for peer in [1, 2] {
            link(nodes, peer, 0);
            assert!(nodes[0].endpoint.grant(peer, GRANT, &lent(vec![0; LEN])));
            nodes[peer as usize].begin(0, direction, &page(0, &lent(vec![1; LEN])), 1);
        }
        let deadline = Instant::now() + DEADLINE;
        for round in 0.. {
            assert!(Instant::now() < deadline);
            if nodes[1..].iter().any(|node| !node.seen.is_empty()) {
                break;
            }
            nodes[1..].iter_mut().for_each(Node::run);
            // What `service` and `submit` move is reported by the poll that follows.
            let owner = &mut nodes[0];
            match round % 3 {
                0 => {}
                1 => _ = owner.endpoint.service(),
                _ => owner.endpoint.submit(),
            }
            let calls = if round % 3 == 0 { 1 } else { 2 };
            owner.moved = 0;
            owner.poll();
            assert!(owner.moved <= calls * 512 * KIB, "{} in round {round}", owner.moved);
        }
        assert!(nodes[1..].iter().all(|node| node.moved > LEN / 2), "{direction:?} was unfair");
    }
}

#[test]
fn leftover_writes_make_a_poll_return_true_and_wake_a_sleeper() {
    let nodes = &mut pair();
    let pages = scattered(&lent(vec![0; 4 * MIB]), 4 * KIB);
    idle(nodes, Duration::from_millis(20));
    nodes[1].begin(0, Direction::Write, &pages, 1);
    assert!(nodes[1].is_readable(Duration::ZERO));
    assert!(nodes[1].poll() && nodes[1].moved <= MIB);
}

#[test]
fn caller_that_spins_and_breaks_off_at_every_event_finishes_its_transfers() {
    let nodes = &mut shallow_pair();
    let (granted, local) = (lent(body(1, 4 * MIB)), lent(vec![0; 4 * MIB]));
    assert!(nodes[0].endpoint.grant(1, GRANT, &granted));
    nodes[1].begin(0, Direction::Read, &page(0, &local), 1);
    nodes[1].begin(0, Direction::Write, &page(0, &lent(body(1, 4 * MIB))), 2);
    let deadline = Instant::now() + DEADLINE;
    while nodes[1].seen.len() < 2 {
        assert!(Instant::now() < deadline);
        nodes[0].endpoint.service();
        nodes[0].endpoint.poll_spinning(|_, _| ControlFlow::Break(()));
        nodes[1].endpoint.service();
        nodes[1].spin();
    }
    assert!(outcome(nodes, 1) && outcome(nodes, 2));
    assert_same(&page(0, &local), &granted);
}

#[test]
fn backlog_and_draining_count_frames_and_not_transfers() {
    let nodes = &mut [Node::open(Options { depth: Some(1), ..options(0, 2) })];
    let _reads_nothing = plain_peer(nodes, 1);
    assert!(nodes[0].send(1, [0; 3], b"before"));
    nodes[0].begin(1, Direction::Write, &page(0, &lent(vec![0; 16 * MIB])), 1);
    drive(nodes, |nodes| nodes[0].endpoint.is_drained(1));
    idle(nodes, Duration::from_millis(300));
    assert!(nodes[0].seen.is_empty() && nodes[0].endpoint.is_drained(1));
    assert!(nodes[0].send(1, [0; 3], &[0; 8]));
    assert_eq!(nodes[0].endpoint.backlog(1), 40);
    assert!(!nodes[0].endpoint.is_drained(1));
}
