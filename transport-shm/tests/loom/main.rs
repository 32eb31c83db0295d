//! Checks the ring and the sleep handshake under the orders that the memory model allows, with a
//! bound on preemptions at which weakening any one ordering or fence still fails a test.
//!
//! The modules under test are the crate's own files, compiled against a model of the shared
//! memory. Every wait is a real sleep, so a lost wake-up is a deadlock, which loom reports.

#![allow(dead_code, reason = "the crate uses more of its modules than these tests do")]

#[path = "../../src/geometry.rs"]
mod geometry;
#[path = "../../src/poll_set/mod.rs"]
mod poll_set;
#[path = "../../src/ring.rs"]
mod ring;
mod segment;
#[path = "../../src/vendor.rs"]
mod vendor;

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow::Continue;
use std::rc::Rc;

use loom::thread::{self, Thread};

use geometry::Geometry;
use poll_set::{Channel, Doorbell, Event, PollSet};
use segment::{ReadyMask, RingMemory};

/// Stands for the socket. Like it, it orders memory only if the sleeper does wait on it.
#[derive(Default)]
struct Bell {
    rung: Cell<bool>,
    sleeper: RefCell<Option<Thread>>,
}

impl Doorbell for Rc<Bell> {
    fn ring(&self) {
        match self.sleeper.take() {
            Some(sleeper) => sleeper.unpark(),
            None => self.rung.set(true),
        }
    }
}

struct Node {
    number: u32,
    mask: ReadyMask,
    bell: Rc<Bell>,
    links: PollSet<Rc<Bell>>,
    /// The peer and number of each frame.
    received: Vec<(u32, u8)>,
}

impl Node {
    fn new(number: u32) -> Self {
        let mask = ReadyMask::default();
        let links = PollSet::new(mask.clone());
        Self { number, mask, bell: Rc::default(), links, received: Vec::new() }
    }

    fn join(&mut self, other: &mut Self, slots: u32) {
        let [there, back] = [(); 2].map(|()| RingMemory::new(Geometry::new(slots, 256).unwrap()));
        self.add(other, [there.clone(), back.clone()]);
        other.add(self, [back, there]);
    }

    fn add(&mut self, peer: &Self, memories: [RingMemory; 2]) {
        let (bell, mask) = (Rc::clone(&peer.bell), peer.mask.clone());
        self.links.insert(peer.number, Channel::new(bell, memories, u32::MAX, mask, self.number));
        self.poll();
    }

    fn try_send(&mut self, peer: u32, number: u8, len: usize) -> bool {
        let sent = self.links.send(peer, [number.into(); 3], len, |body| body.fill(number));
        self.links.submit();
        sent
    }

    fn send(&mut self, peer: u32, number: u8, len: usize) {
        while !self.try_send(peer, number, len) {
            self.wait();
        }
    }

    fn receive(&mut self, count: usize) {
        while self.received.len() < count {
            self.wait();
        }
    }

    fn poll(&mut self) -> bool {
        !self.links.is_idle()
            && self.links.poll(|peer, event| {
                assert!(!matches!(event, Event::Lost(_)), "{event:?}");
                if let Event::Frame(header, body) = event {
                    assert!(
                        header == [header[0]; 3] && body.iter().all(|&n| header[0] == n.into())
                    );
                    self.received.push((peer, header[0] as u8));
                }
                Continue(())
            })
    }

    fn wait(&mut self) {
        self.links.arm();
        self.sleep_unless_there_are_events();
        self.links.disarm();
    }

    fn sleep_unless_there_are_events(&mut self) {
        if !self.poll() && !self.bell.rung.take() {
            self.bell.sleeper.replace(Some(thread::current()));
            thread::park();
        }
    }
}

fn check(preemptions: usize, scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(scenario);
}

fn pair(slots: u32) -> (Node, Node) {
    let (mut a, mut b) = (Node::new(0), Node::new(1));
    a.join(&mut b, slots);
    (a, b)
}

/// Fills the ring, then sends one more frame while the receiver drains it.
fn overfill(slots: u32, len: usize) {
    let (mut sender, mut receiver) = pair(slots);
    let full = (1..).find(|&number| !sender.try_send(1, number, len)).unwrap();
    let sending = thread::spawn(move || sender.send(1, full, len));
    receiver.receive(full.into());
    sending.join().unwrap();
    assert_eq!(receiver.received, Vec::from_iter((1..=full).map(|number| (0, number))));
}

#[test]
fn frames_wake_a_sleeper_and_arrive_whole() {
    check(4, || {
        let (mut sender, mut receiver) = pair(2);
        let sending = thread::spawn(move || {
            sender.send(1, 1, 32);
            sender.send(1, 2, 64);
        });
        receiver.receive(2);
        sending.join().unwrap();
        assert_eq!(receiver.received, [(0, 1), (0, 2)]);
    });
}

#[test]
fn frames_whose_fence_is_deferred_wake_a_sleeper_by_the_next_fence() {
    check(4, || {
        let (mut sender, mut receiver) = pair(2);
        sender.links.defer_fences(true);
        let sending = thread::spawn(move || {
            assert!(sender.try_send(1, 1, 64));
            assert!(sender.links.try_send_inline(1, &[2; 3], &[2; 8]));
            sender.links.defer_fences(true);
        });
        receiver.receive(2);
        sending.join().unwrap();
        assert_eq!(receiver.received, [(0, 1), (0, 2)]);
    });
}

#[test]
fn a_free_slot_wakes_the_sender_and_is_reused_safely() {
    check(3, || overfill(2, 32));
}

#[test]
fn free_bulk_space_wakes_the_sender_and_is_reused_safely() {
    check(2, || overfill(8, 64));
}

#[test]
fn a_ring_that_fills_after_arming_still_wakes_the_sender() {
    check(3, || {
        let (mut sender, mut receiver) = pair(2);
        assert!(sender.try_send(1, 1, 0) && sender.try_send(1, 2, 0));
        sender.links.arm();
        let receiving = thread::spawn(move || receiver.receive(2));
        if !sender.try_send(1, 3, 0) {
            sender.sleep_unless_there_are_events();
        }
        receiving.join().unwrap();
    });
}

/// With fewer than eight slots every frame is released, and that notification would hide a lost one.
#[test]
fn a_ring_that_fills_while_a_notification_is_pending_strands_no_frame() {
    check(2, || {
        let (mut sender, mut receiver) = pair(8);
        sender.links.arm();
        assert!((1..=8).all(|number| sender.try_send(1, number, 0)));
        assert!(receiver.try_send(0, 77, 0));
        let receiving = thread::spawn(move || receiver.receive(8));
        sender.try_send(1, 9, 0);
        receiving.join().unwrap();
        sender.poll();
        assert_eq!(sender.received, [(1, 77)]);
    });
}

#[test]
fn peers_that_share_a_bit_of_the_ready_mask_are_both_heard() {
    check(2, || {
        let mut hub = Node::new(0);
        let mut peers = [1, 64].map(Node::new);
        peers.iter_mut().for_each(|peer| hub.join(peer, 2));
        let sending = peers.map(|mut peer| thread::spawn(move || peer.send(0, 1, 0)));
        hub.receive(2);
        sending.into_iter().for_each(|thread| thread.join().unwrap());
        hub.received.sort();
        assert_eq!(hub.received, [(1, 1), (64, 1)]);
    });
}
