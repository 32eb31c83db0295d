//! Rings and poll sets on real shared memory, without sockets.

use std::collections::VecDeque;
use std::ops::ControlFlow::{Break, Continue};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::Event;
use crate::geometry::{Geometry, LINE, STATUS_BYTES};
use crate::poll_set::{Channel, Doorbell, PollSet};
use crate::ring::{Consumer, Producer};
use crate::segment::{ReadyMask, RingMemory};
use crate::vendor::Vendor;
use telpher_memory::Memfd;

struct Mute;

impl Doorbell for Mute {
    fn ring(&self) {}
}

struct Node {
    number: u32,
    mask: Memfd,
    links: PollSet<Mute>,
}

impl Node {
    fn new(number: u32) -> Self {
        let mask = Memfd::create("test", ReadyMask::BYTES as u64).unwrap();
        Self { number, links: PollSet::new(ReadyMask::map(&mask).unwrap()), mask }
    }

    /// Returns the rings. This node sends in the first.
    fn join(&mut self, other: &mut Self, geometry: Geometry) -> Memfd {
        let rings = Memfd::create("test", geometry.link_bytes() as u64).unwrap();
        let mut memories = [(); 2].map(|()| RingMemory::pair(&rings, geometry).unwrap());
        memories[1].reverse();
        let [ours, theirs] = memories;
        self.add(other, ours);
        other.add(self, theirs);
        rings
    }

    fn add(&mut self, peer: &Self, memories: [RingMemory; 2]) {
        let mask = ReadyMask::map(&peer.mask).unwrap();
        self.links.insert(peer.number, Channel::new(Mute, memories, 0, mask, self.number));
        assert_eq!(self.events(), [format!("{} Connected", peer.number)]);
    }

    fn send(&mut self, peer: u32) -> bool {
        let sent = self.links.send(peer, [1, 2, 3], 0, |_| {});
        self.links.submit();
        sent
    }

    fn events(&mut self) -> Vec<String> {
        let mut events = Vec::new();
        while self.links.poll(|peer, event| {
            events.push(format!("{peer} {event:?}"));
            Continue(())
        }) {}
        events
    }
}

fn tiny() -> Geometry {
    Geometry::choose(Some(4), 2, u64::MAX, Vendor::Other)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_ring_is_a_queue_that_has_room_once_drained(
        (slots, bulk) in (1..6_u32, 8..14_u32),
        first in prop_oneof![Just(0), u32::MAX - 40.., any::<u32>()],
        steps in prop::collection::vec(prop::option::weighted(0.6, 0..=64_usize), 0..400),
    ) {
        let geometry = Geometry::new(1 << slots, 1 << bulk).unwrap();
        let file = Memfd::create("test", geometry.link_bytes() as u64).unwrap();
        let [[ours, _], [theirs, _]] = [(); 2].map(|()| RingMemory::pair(&file, geometry).unwrap());
        let (mut producer, mut consumer) = (Producer::new(ours, first), Consumer::new(theirs, first));
        let mut model = VecDeque::new();

        for (number, step) in (0..).zip(steps) {
            if let Some(size) = step {
                let len = if number % 2 == 0 { size } else { geometry.max_body() * size / 64 };
                if producer.has_room(len) {
                    let frame = ([number; 3], Vec::from_iter((number..).take(len).map(|n| n as u8)));
                    producer.send(frame.0, len, |body| body.copy_from_slice(&frame.1));
                    model.push_back(frame);
                } else {
                    prop_assert!(!model.is_empty());
                }
            } else {
                let len = consumer.peek().unwrap();
                let frame = len.map(|len| consumer.read(len, |head, body| (head, body.to_vec())));
                len.inspect(|&len| consumer.advance(len));
                consumer.release();
                prop_assert_eq!(frame, model.pop_front());
            }
        }
    }

    #[test]
    fn scribbling_on_the_rings_causes_no_panic(
        scribbles in prop::collection::vec((0..2_usize, 0..512_usize, any::<u8>()), 0..40),
    ) {
        let (mut a, mut b) = (Node::new(0), Node::new(1));
        let rings = a.join(&mut b, tiny());
        for (ring, offset, byte) in scribbles {
            a.links.send(1, [0; 3], offset, |body| body.fill(byte));
            rustix::io::pwrite(&rings, &[byte], (ring * tiny().ring_bytes() + offset) as u64)?;
            for node in [&mut a, &mut b] {
                node.links.poll(|_, event| match event {
                    Event::Frame(_, body) if body.len() > tiny().max_body() => panic!("too long"),
                    _ => Continue(()),
                });
            }
        }
    }

    #[test]
    fn rings_shrink_to_the_file_size_limit(
        depth: Option<u16>,
        peers in 0..300_u32,
        budget in 2048..1_u64 << 20,
    ) {
        for vendor in [Vendor::Amd, Vendor::Intel] {
            let chosen = Geometry::choose(depth.map(usize::from), peers, budget, vendor);
            prop_assert_eq!(Geometry::new(chosen.slots(), chosen.bulk()), Some(chosen));
            prop_assert!(chosen.link_bytes() as u64 <= budget && chosen.max_body() >= 64);
        }
    }
}

#[test]
fn links_are_smaller_among_many_peers_and_on_intel() {
    let kib = |vendor| {
        [2, 8, 9, 64, 128, 129, u32::MAX].map(|peers| {
            Geometry::choose(None, peers, u64::MAX, vendor).link_bytes().div_ceil(1024)
        })
    };
    assert_eq!(kib(Vendor::Amd), [4129, 4129, 2081, 545, 289, 161, 161]);
    assert_eq!(kib(Vendor::Intel), [545, 545, 545, 545, 289, 161, 161]);
}

const CORRUPT: &str = r#"Lost("the shared ring is corrupt")"#;

#[test]
fn a_bad_sequence_word_ends_the_link_after_the_good_frames() {
    // The second frame's mark with too long a body, and a mark from nowhere.
    for sequence in [3 << 32 | (tiny().max_body() as u64 + 1), 77 << 32] {
        let (mut a, mut b) = (Node::new(0), Node::new(1));
        let rings = a.join(&mut b, tiny());
        assert!(a.send(1));
        let second = STATUS_BYTES + tiny().place(1) * LINE;
        rustix::io::pwrite(&rings, &sequence.to_ne_bytes(), second.into()).unwrap();
        assert_eq!(b.events(), ["0 Frame([1, 2, 3], [])".to_owned(), format!("0 {CORRUPT}")]);
        assert!(!b.send(0));
    }
}

#[test]
fn releasing_more_than_was_sent_ends_the_link() {
    let (mut a, mut b) = (Node::new(0), Node::new(1));
    let rings = a.join(&mut b, tiny());
    rustix::io::pwrite(&rings, &(5_u64 << 32).to_ne_bytes(), 0).unwrap();
    assert_eq!((0..10).filter(|_| a.send(1)).count(), 4);
    assert_eq!(a.events(), [format!("1 {CORRUPT}")]);
}

#[test]
fn room_is_reported_even_if_a_later_send_found_it_first() {
    let (mut a, mut b) = (Node::new(0), Node::new(1));
    a.join(&mut b, tiny());
    while a.send(1) {}
    assert_eq!(b.events().len(), 4);
    assert!(a.send(1));
    assert_eq!(a.events(), ["1 Room"]);
}

#[test]
fn quiet_peers_are_parked_and_heard_again() {
    let mut hub = Node::new(0);
    let mut peers = Vec::from_iter((1..200).map(Node::new));
    for peer in &mut peers {
        hub.join(peer, tiny());
    }
    for _ in 0..2 {
        assert!((0..3000).all(|_| hub.events().is_empty()));
        let parked = |peer: &Node| {
            let wants = &peer.links.get(0).unwrap().theirs().wants;
            wants.load(std::sync::atomic::Ordering::Relaxed) != 0
        };
        assert!(peers.iter().all(parked));
        for peer in &mut peers {
            assert!(peer.send(0));
            assert_eq!(hub.events(), [format!("{} Frame([1, 2, 3], [])", peer.number)]);
        }
    }
}

#[test]
fn a_handler_that_breaks_off_polls_every_peer_in_turn() {
    let mut hub = Node::new(0);
    let mut peers = [1, 2, 3].map(Node::new);
    for peer in &mut peers {
        hub.join(peer, tiny());
    }
    assert!(peers.iter_mut().all(|peer| peer.send(0) && peer.send(0)));
    let mut order = Vec::new();
    while hub.links.poll(|peer, _| {
        order.push(peer);
        Break(())
    }) {}
    order.chunks_mut(3).for_each(<[u32]>::sort);
    assert_eq!(order, [1, 2, 3, 1, 2, 3]);
}

#[test]
fn every_lap_takes_each_slot_once_even_across_the_wrap() {
    for slots in (1..=16).map(|bits| 1u32 << bits) {
        let geometry = Geometry::new(slots, 4 * LINE).unwrap();
        let numbers = (0..slots).map(|step| step.wrapping_sub(slots / 3));
        assert!(
            numbers.clone().all(|n| geometry.place(n) == geometry.place(n.wrapping_add(slots)))
        );
        let mut places: Vec<_> = numbers.map(|number| geometry.place(number)).collect();
        places.sort_unstable();
        assert!(places.into_iter().eq(0..slots));
    }
}
