//! A target trusts nothing in a request. A bad one ends its link, and changes no byte outside the part.

use telpher_datatype::{Datatype, Op, Reduction};
use telpher_memory::GrantId;

use super::actor::{Actor, descriptor, locked};
use super::for_each_seed;
use super::network::{Capability, Network, expose, pool_buffer};
use crate::config::Settings;
use crate::memory::{Exposed, Opcode, Owned};
use crate::peer::PeerId;
use crate::protocol::wire::{Command, Control, Data, LayoutSlot, PacketSummary, RemoteBuffer};
use crate::protocol::{Audit, Core, OpId, WindowId};

/// The bytes of the part.
const LEN: usize = 64;

/// Rank 0 with a part, and rank 1 to send it frames.
struct Pair {
    network: Network,
    cores: Vec<Core>,
    window: WindowId,
    memory: Exposed,
}

impl Pair {
    fn new() -> Self {
        let network = Network::new(2, 8);
        let mut cores = network.cores(Capability::Frames, &Settings::default());
        let (window, memory) = expose(&mut cores[0], LEN);
        Self { network, cores, window, memory }
    }

    /// Returns whether the link has survived.
    fn send(&mut self, frame: Data, body: &[u8]) -> bool {
        assert!(Audit::send_frame(&mut self.cores[1], PeerId(0), frame.encode(), body));
        assert!(self.network.lock().deliver(1, 0));
        locked(&mut self.cores[0], |core| core.poll(&mut ()));
        let lock = self.memory.accumulate_lock().unwrap();
        assert!(lock.try_take(PeerId(7)) && !lock.release(PeerId(7)), "the lock has changed");
        self.cores[0].check_open(PeerId(1)).is_ok()
    }

    fn request(&mut self, command: Command, body: &[u8]) -> bool {
        self.send(Data::Request { window: self.window, command }, body)
    }

    fn define(&mut self, layout: &Datatype) {
        assert!(self.request(
            Command::DefineLayout { slot: LayoutSlot(0), is_last: true },
            &layout.encode()
        ));
    }

    /// One piece, with `layout` 0 for none, and its place.
    fn apply(&mut self, opcode: Opcode, layout: u32, len: usize, place: &[u64]) -> bool {
        let mut body = vec![0xff; len.min(1000) * opcode.sends()];
        let command = Command::Apply(PacketSummary {
            data: body.len(),
            fetched: len * opcode.fetches(),
            is_atomic: true,
        });
        body.extend(
            [opcode.to_bits() | layout << 24, len as u32, 1].map(u32::to_le_bytes).concat(),
        );
        body.extend(place.iter().flat_map(|word| word.to_le_bytes()));
        self.request(command, &body)
    }
}

fn opcodes() -> [Opcode; 6] {
    let sum = Reduction::of::<u64>(Op::Sum).unwrap();
    let atomic = [Opcode::Accumulate(sum), Opcode::GetAccumulate(sum)];
    [Opcode::Put, Opcode::Get, Opcode::GetAtomic, atomic[0], atomic[1], Opcode::CompareAndSwap]
}

#[test]
fn piece_outside_the_part_ends_the_link() {
    let pair_of_words = Datatype::of::<u64>().vector(2, 1, 3).unwrap();
    for opcode in opcodes() {
        assert!(Pair::new().apply(opcode, 0, 8, &[56]));
        for (len, at) in [(8, 57), (8, 64), (72, 0), (16, u64::MAX - 7), (u32::MAX as usize, 0)] {
            assert!(!Pair::new().apply(opcode, 0, len, &[at]), "{opcode:?} of {len} at {at}");
        }
        let laid_out = |slot, len, place: [u64; 2]| {
            let mut pair = Pair::new();
            pair.define(&pair_of_words);
            pair.apply(opcode, slot, len, &place)
        };
        assert!(laid_out(1, 16, [32, 0]) && laid_out(1, 8, [0, 8]));
        for (slot, len, place) in
            [(1, 8, [33, 0]), (1, 16, [0, 8]), (1, 8, [0, !7]), (2, 8, [0, 0])]
        {
            assert!(!laid_out(slot, len, place), "{opcode:?} of {len} at {place:?}");
        }
    }
}

#[test]
fn request_that_makes_no_sense_ends_the_link() {
    let [_, _, _, sum, ..] = opcodes();
    let overlapping = Datatype::of::<u64>().vector(2, 1, 0).unwrap();
    let cases: [&dyn Fn(&mut Pair) -> bool; 12] = [
        &|pair| pair.send(Data::Gossip, &[1, 0]),
        &|pair| pair.send(Data::Gossip, &[1, 2, 0]),
        &|pair| pair.send(Data::Gossip, &[1, 0, 3]),
        &|pair| pair.apply(sum, 0, 12, &[0]),
        &|pair| pair.apply(Opcode::Put, 0, 8, &[]),
        &|pair| (pair.define(&overlapping), pair.apply(sum, 1, 16, &[0, 0])).1,
        &|pair| {
            pair.request(
                Command::Apply(PacketSummary { data: 9, ..PacketSummary::default() }),
                &[0; 8],
            )
        },
        &|pair| {
            pair.request(Command::DefineLayout { slot: LayoutSlot(0), is_last: true }, &[1, 0x80])
        },
        &|pair| pair.request(Command::DefineLayout { slot: LayoutSlot(32), is_last: false }, &[1]),
        &|pair| pair.request(Command::DeviceAtomic { at: 0 }, &[0; 8]),
        &|pair| pair.request(Command::Release, &[]) && pair.apply(Opcode::Put, 0, 8, &[0]),
        &|pair| pair.send(Data::Response { done: 1 }, &[]),
    ];
    for (number, survives) in cases.into_iter().enumerate() {
        assert!(!survives(&mut Pair::new()), "case {number}");
    }
}

#[test]
fn origin_that_reads_no_responses_is_cut_off_at_its_limit() {
    let mut pair = Pair::new();
    let served = (0..100_000).take_while(|_| pair.apply(Opcode::Get, 0, LEN, &[0])).count();
    // The wire takes eight responses.
    assert_eq!(served, 8 + (2 << 20) / (128 + LEN));
}

#[test]
fn read_of_a_cancelled_message_does_not_count_for_another_with_its_id() {
    let network = Network::new(2, 8);
    let core = &mut network.cores(Capability::Offload, &Settings::default()).remove(0);
    let (send, grant) = (OpId::from_bits(1), GrantId(1));
    let mut sender = network.port(1, Capability::Offload);
    sender.grants().unwrap().grant(PeerId(0), grant, pool_buffer(1).span());
    let rts =
        |len, buffer| Control::Rts { header: descriptor(0, 0, len).header, send, len, buffer };
    let mut receive = Actor::receive(core, Some(1), Some(Owned::new(vec![0u8; LEN])));
    let first = rts(1, Some(RemoteBuffer::Granted(grant)));
    for frame in [first, Control::Cancel { send, needs_fin: false }, rts(LEN, None)] {
        let buffer = &mut [0; _];
        let (header, body) = frame.encode(buffer);
        network.lock().inject(1, 0, header, body.into());
        assert!(receive.poll(core, 1).is_none());
    }
    while network.lock().deliver(0, 1) {}
    assert!(receive.poll(core, 3).is_none(), "the second message has sent no bytes");
    core.check_open(PeerId(1)).unwrap();
}

#[test]
fn random_requests_cause_no_panic_and_spare_the_accumulate_lock() {
    for_each_seed(|seed| {
        let (mut random, mut pair) = (fastrand::Rng::with_seed(seed), Pair::new());
        let layout = Datatype::of::<u8>().hvector(random.usize(0..5), 8, random.isize(-20..20));
        pair.define(&layout.unwrap());
        let mut is_up = true;
        while is_up {
            let (opcode, slot) = (opcodes()[random.usize(0..6)], random.u32(0..2));
            let place = [random.u64(0..80), random.u64(0..3) * 8];
            is_up = pair.apply(opcode, slot, random.usize(0..5) * 4, &place[..1 + slot as usize]);
        }
    });
}
