//! A target trusts nothing in an order. A bad one ends its link, and changes no byte outside the part.

use telpher_datatype::{Datatype, Op, Reduction};

use super::for_each_seed;
use super::pair::{LEN, Pair};
use crate::memory::Opcode;
use crate::peer::PeerId;
use crate::protocol::bundle::Summary;
use crate::protocol::frame::{Command, Data};
use crate::protocol::layouts::Slot;

impl Pair {
    /// Returns whether the link has survived.
    fn send(&mut self, frame: Data, body: &[u8]) -> bool {
        let fill = &mut |out: &mut [u8]| out.copy_from_slice(body);
        assert!(self.cores[1].transmit(PeerId(0), frame.encode(), body.len(), fill));
        self.deliver();
        let latch = self.cores[0].parts[&self.window].latch().unwrap();
        assert!(latch.try_take(PeerId(7)) && !latch.release(PeerId(7)), "the latch has changed");
        self.cores[0].refusal(PeerId(1)).is_ok()
    }

    fn order(&mut self, command: Command, body: &[u8]) -> bool {
        self.send(Data::Order { window: self.window, command }, body)
    }

    fn define(&mut self, layout: &Datatype) {
        assert!(self.order(Command::Define { slot: Slot(0), is_last: true }, &layout.encode()));
    }

    /// One piece, with `layout` 0 for none, and its place.
    fn apply(&mut self, verb: Opcode, layout: u32, len: usize, place: &[u64]) -> bool {
        let mut body = vec![0xff; len.min(1000) * verb.sends()];
        let command = Command::Apply(Summary {
            data: body.len(),
            fetched: len * verb.fetches(),
            is_atomic: true,
        });
        body.extend([verb.to_bits() | layout << 24, len as u32, 1].map(u32::to_le_bytes).concat());
        body.extend(place.iter().flat_map(|word| word.to_le_bytes()));
        self.order(command, &body)
    }
}

fn verbs() -> [Opcode; 6] {
    let sum = Reduction::of::<u64>(Op::Sum).unwrap();
    let atomic = [Opcode::Accumulate(sum), Opcode::GetAccumulate(sum)];
    [Opcode::Put, Opcode::Get, Opcode::GetAtomic, atomic[0], atomic[1], Opcode::CompareAndSwap]
}

#[test]
fn piece_outside_the_part_ends_the_link() {
    let pair_of_words = Datatype::of::<u64>().vector(2, 1, 3).unwrap();
    for verb in verbs() {
        assert!(Pair::new().apply(verb, 0, 8, &[56]));
        for (len, at) in [(8, 57), (8, 64), (72, 0), (16, u64::MAX - 7), (u32::MAX as usize, 0)] {
            assert!(!Pair::new().apply(verb, 0, len, &[at]), "{verb:?} of {len} at {at}");
        }
        let laid_out = |slot, len, place: [u64; 2]| {
            let mut pair = Pair::new();
            pair.define(&pair_of_words);
            pair.apply(verb, slot, len, &place)
        };
        assert!(laid_out(1, 16, [32, 0]) && laid_out(1, 8, [0, 8]));
        for (slot, len, place) in
            [(1, 8, [33, 0]), (1, 16, [0, 8]), (1, 8, [0, !7]), (2, 8, [0, 0])]
        {
            assert!(!laid_out(slot, len, place), "{verb:?} of {len} at {place:?}");
        }
    }
}

#[test]
fn order_that_makes_no_sense_ends_the_link() {
    let [_, _, _, sum, ..] = verbs();
    let overlapping = Datatype::of::<u64>().vector(2, 1, 0).unwrap();
    let cases: [&dyn Fn(&mut Pair) -> bool; 12] = [
        &|pair| pair.send(Data::News, &[0; 4]),
        &|pair| pair.send(Data::News, &[2, 0, 0, 0, 0]),
        &|pair| pair.send(Data::News, &[0, 0, 0, 0, 3]),
        &|pair| pair.apply(sum, 0, 12, &[0]),
        &|pair| pair.apply(Opcode::Put, 0, 8, &[]),
        &|pair| (pair.define(&overlapping), pair.apply(sum, 1, 16, &[0, 0])).1,
        &|pair| pair.order(Command::Apply(Summary { data: 9, ..Summary::default() }), &[0; 8]),
        &|pair| pair.order(Command::Define { slot: Slot(0), is_last: true }, &[1, 0x80]),
        &|pair| pair.order(Command::Define { slot: Slot(32), is_last: false }, &[1]),
        &|pair| pair.order(Command::Count { at: 0 }, &[0; 8]),
        &|pair| pair.order(Command::Release, &[]) && pair.apply(Opcode::Put, 0, 8, &[0]),
        &|pair| pair.send(Data::Answer { done: 1 }, &[]),
    ];
    for (number, survives) in cases.into_iter().enumerate() {
        assert!(!survives(&mut Pair::new()), "case {number}");
    }
}

#[test]
fn origin_that_reads_no_answers_is_cut_off_at_its_budget() {
    let mut pair = Pair::new();
    let served = (0..100_000).take_while(|_| pair.apply(Opcode::Get, 0, LEN, &[0])).count();
    // The wire takes eight answers.
    assert_eq!(served, 8 + (2 << 20) / (128 + LEN));
}

#[test]
fn random_orders_cause_no_panic_and_spare_the_latch() {
    for_each_seed(|seed| {
        let (mut random, mut pair) = (fastrand::Rng::with_seed(seed), Pair::new());
        let layout = Datatype::of::<u8>().hvector(random.usize(0..5), 8, random.isize(-20..20));
        pair.define(&layout.unwrap());
        let mut is_up = true;
        while is_up {
            let (verb, slot) = (verbs()[random.usize(0..6)], random.u32(0..2));
            let place = [random.u64(0..80), random.u64(0..3) * 8];
            is_up = pair.apply(verb, slot, random.usize(0..5) * 4, &place[..1 + slot as usize]);
        }
    });
}
