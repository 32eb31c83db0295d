//! How links end, and when they must not.

use std::io::Write;
use std::time::{Duration, Instant};

use telpher_tcp::{MAX_BODY, Options};

use crate::node::*;

const TIMEOUT: Duration = Duration::from_secs(2);

fn short_timeout(me: u32) -> Options {
    Options { link_timeout: TIMEOUT, ..options(me, 2) }
}

#[track_caller]
fn expect_filling(nodes: &mut [Node], index: usize, from: u32, count: u64) {
    for number in 0..count {
        let expected = Seen::Frame(from, [number; 3], body(number, MAX_BODY));
        assert!(next(nodes, index) == expected, "frame {number} of {count}");
    }
}

/// The unread frame makes the close a reset, which discards whatever is still in the sender's kernel.
#[test]
fn sender_that_goes_once_drained_loses_no_tail_though_it_has_left_a_frame_unread() {
    let [mut sender, mut receiver] = pair();
    assert!(receiver.send(0, [0; 3], b"never read"));
    let count = sender.fill(1);
    assert!(!sender.endpoint.is_drained(1));
    let sending = std::thread::spawn(move || {
        while !sender.endpoint.is_drained(1) {
            assert!(sender.is_readable(DEADLINE));
            sender.endpoint.service();
        }
    });
    // One frame at a time, so that the sender is done while the receiver still has some to read.
    while !sending.is_finished() {
        receiver.endpoint.service();
        receiver.spin();
        std::thread::sleep(Duration::from_millis(2));
    }
    sending.join().unwrap();
    let nodes = &mut [receiver];
    expect_filling(nodes, 0, 0, count);
    assert_eq!(lost(nodes, 0), "it has closed the connection or ended");
}

#[test]
fn write_that_fails_is_reported_after_the_frames_that_had_arrived() {
    let [mut first, mut second] = pair();
    assert!(first.send(1, [1; 3], b"last words"));
    drop(first);
    while second.send(0, [0; 3], b"too late") {}
    assert_eq!(second.next(), Seen::Frame(0, [1; 3], b"last words".into()));
    assert_eq!(second.lost(), "it has closed the connection or ended");
    assert!(!second.send(0, [0; 3], &[]) && second.endpoint.is_drained(0));
}

#[test]
fn end_in_the_middle_of_a_frame_is_a_loss() {
    let nodes = &mut [Node::open(options(0, 2))];
    plain_peer(nodes, 1).write_all(&encode([0; 3], &[1; 100])[..70]).unwrap();
    assert_eq!(lost(nodes, 0), "it has closed the connection or ended");
}

#[test]
fn disconnecting_delivers_what_was_held_back_and_is_followed_by_no_event() {
    let nodes = &mut pair();
    assert!((0..2).all(|_| nodes[1].send(0, [0; 3], &[])));
    nodes[0].endpoint.service();
    nodes[0].spin();
    nodes[0].seen.clear();
    assert!(nodes[0].endpoint.send(1, [1; 3], 0, |_| ()));
    nodes[0].endpoint.disconnect(1);
    assert_eq!(next(nodes, 1), Seen::Frame(0, [1; 3], vec![]));
    lost(nodes, 1);
    assert_eq!(nodes[0].seen, []);
}

#[test]
fn silent_link_fails_whether_it_is_idle_or_sending_or_full() {
    let case = |case| {
        let nodes = &mut [Node::open(short_timeout(0))];
        let start = Instant::now();
        let peer = plain_peer(nodes, 1);
        if case == "full" {
            nodes[0].fill(1);
            idle(nodes, Duration::from_millis(500));
        }
        drop_all_packets(&peer);
        assert!(case != "sending" || nodes[0].send(1, [0; 3], &[]));
        drive(nodes, |nodes| matches!(nodes[0].seen.back(), Some(Seen::Lost(..))));
        let expected = Seen::Lost(1, "its machine does not answer".into());
        assert_eq!(nodes[0].seen.back(), Some(&expected), "{case}");
        assert!(start.elapsed() >= TIMEOUT - Duration::from_millis(100), "{case}");
    };
    std::thread::scope(|scope| {
        for name in ["idle", "sending", "full"] {
            scope.spawn(move || case(name));
        }
    });
}

#[test]
fn peer_that_reads_nothing_for_long_is_not_silent() {
    let nodes = &mut pair_with(short_timeout);
    let count = nodes[0].fill(1);
    idle(&mut nodes[..1], 4 * TIMEOUT);
    expect_filling(nodes, 1, 0, count);
    assert_eq!(next(nodes, 0), Seen::Room(1));
    exchange(nodes);
}

/// As where a switch's MTU is below the hosts'. The peer's short frames show that its machine is up.
#[test]
fn link_that_loses_long_packets_ends_on_both_sides() {
    use libc::{BPF_JGT, BPF_JMP, BPF_K, BPF_LD, BPF_LEN, BPF_RET, BPF_W};

    let nodes = &mut [Node::open(short_timeout(0))];
    let mut peer = plain_peer(nodes, 1);
    let step = |code, skip, value| socket2::SockFilter::new(code as u16, 0, skip, value);
    let drop_long = [
        step(BPF_LD | BPF_W | BPF_LEN, 0, 0),
        step(BPF_JMP | BPF_JGT | BPF_K, 1, 1500),
        step(BPF_RET | BPF_K, 0, 0),
        step(BPF_RET | BPF_K, 0, u32::MAX),
    ];
    socket2::SockRef::from(&peer).attach_filter(&drop_long).unwrap();
    assert!(nodes[0].send(1, [0; 3], &[0; 8000]));

    let start = Instant::now();
    while peer.write_all(&encode([0; 3], &[0; 8])).is_ok() {
        assert!(start.elapsed() < 4 * TIMEOUT, "the link has not ended");
        idle(nodes, TIMEOUT / 10);
    }
    let Some(Seen::Lost(1, cause)) = nodes[0].seen.back() else { panic!("{:?}", nodes[0].seen) };
    assert!(cause.contains("MTU"), "{cause}");
}
