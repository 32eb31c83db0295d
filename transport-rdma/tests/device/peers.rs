//! Peers in other processes, which are stopped and killed.

use std::env;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use telpher_rdma::Config;

use crate::harness::{Node, Seen, alone, config, drive, lost, next, probing, this_test_again};
use crate::tiny;

const PARENT: &str = "TELPHER_TEST_PARENT";

/// A process that sends back every frame. It is killed when this is dropped.
struct Echo(Child);

impl Echo {
    /// Runs the calling test again in a child, where this function plays the peer and then exits.
    fn start(config: fn(u32, u32) -> Config) -> ([Node; 1], Self) {
        if let Ok(parent) = env::var(PARENT) {
            let nodes = &mut [Node::open(config(1, 2))];
            nodes[0].endpoint.connect(0, telpher_rdma::Contact::parse(&parent).unwrap());
            assert_eq!(next(nodes, 0), Seen::Connected);
            while let Seen::Frame(header, body) = next(nodes, 0) {
                drive(nodes, |nodes| nodes[0].send(0, header, &body));
            }
            std::process::exit(0);
        }
        let mut nodes = [Node::open(config(0, 2))];
        let child = this_test_again()
            .env(PARENT, nodes[0].endpoint.contact().to_string())
            .stdout(Stdio::null())
            .spawn();
        let echo = Self(child.unwrap());
        assert_eq!(next(&mut nodes, 0), Seen::Connected);
        assert!(nodes[0].send(1, [0; 3], b"hello"));
        assert_eq!(next(&mut nodes, 0), Seen::Frame([0; 3], b"hello".into()));
        (nodes, echo)
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn killed_peer_is_noticed_by_a_side_that_only_receives() {
    let _alone = alone();
    let (mut nodes, echo) = Echo::start(config);
    echo.signal(Signal::KILL);
    lost(&mut nodes, 0);
    assert!(!nodes[0].send(1, [0; 3], &[]));
}

#[test]
fn killed_peer_releases_a_sender_that_waits_for_credits() {
    let _alone = alone();
    let (mut nodes, echo) = Echo::start(tiny);
    echo.signal(Signal::STOP);
    let long = vec![0; nodes[0].endpoint.max_body(1)];
    while nodes[0].send(1, [0; 3], &long) {}
    echo.signal(Signal::KILL);
    while !matches!(next(&mut nodes, 0), Seen::Lost(_)) {}
    assert!(nodes[0].endpoint.is_drained(1));
}

/// The stop is longer than it takes to find that a machine has died.
#[test]
fn stopped_peer_is_not_dead_and_loses_nothing() {
    let _alone = alone();
    let (mut nodes, echo) = Echo::start(|rank, ranks| probing(tiny(rank, ranks)));
    echo.signal(Signal::STOP);
    let (stopped, mut sent) = (Instant::now(), 0);
    drive(&mut nodes, |nodes| {
        sent += u64::from(nodes[0].send(1, [sent; 3], &[]));
        stopped.elapsed() > Duration::from_secs(10)
    });
    echo.signal(Signal::CONT);
    assert!(sent >= 2);
    (0..sent).for_each(|number| assert_eq!(next(&mut nodes, 0), Seen::Frame([number; 3], vec![])));
}
