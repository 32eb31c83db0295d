//! A listener or a client whose peer sends whatever an input spells. The fuzzer runs this too.
//!
//! It must not panic, touch a region that it has not exposed for writing to that peer, fail another
//! connection, or keep anything once the link has ended.

use telpher_datatype::View;

use super::actor::{Actor, Fitted, Task, parcel, pattern, turn};
use super::network::Network;
use crate::config::Settings;
use crate::memory::{Loan, Location, Opcode, Owned};
use crate::peer::PeerId;
use crate::protocol::{AccessDescriptor, AccessPath, Core, LISTENER, ReceiveKind, WindowId};

static DATA: [u8; 120_000] = [7; _];

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().map_or(0, |&byte| byte)
    }

    /// Small numbers, keys and pairs of halves are short to spell.
    fn word(&mut self) -> u64 {
        match self.byte() {
            small @ ..128 => u64::from(small % 16) << (small / 64 * 3),
            high @ ..240 => u64::from(high % 16) << 32 | u64::from(self.byte() % 32),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    fn frame(&mut self) -> ([u64; 3], Vec<u8>) {
        let (kind, flags, field) = (self.byte() % 21, self.byte() % 8, self.word());
        let header =
            [u64::from(kind) | u64::from(flags) << 8 | field << 32, self.word(), self.word()];
        let (shape, mut body) = (self.byte(), Vec::new());
        if shape & 0x80 != 0 {
            body.resize(self.word() as usize % 50_000, 0xee);
        }
        for _ in 0..shape % 8 {
            let width = if shape & 0x40 == 0 { 8 } else { [1, 4, 8][usize::from(self.byte() % 3)] };
            body.extend(&self.word().to_le_bytes()[..width]);
        }
        (header, body)
    }
}

/// One of each operation that waits for `peer`.
fn operations(core: &mut Core, peer: PeerId) -> Vec<Actor> {
    let mut actors = Vec::new();
    for is_owned in [false, true] {
        let (view, owned) = (View::from(&DATA), || is_owned.then(|| Owned::new(DATA.to_vec())));
        let task = if is_owned { Task::SendOwned } else { Task::Send(view.clone()) };
        actors.push(Actor::post(core, task, |core, waiter| {
            let key = core.post_send(parcel(peer.index(), 0, DATA.len()), &view, waiter.into());
            owned().into_iter().for_each(|buffer| core.adopt(key, buffer));
            key
        }));
        let task = if is_owned { Task::ReceiveOwned } else { Task::Receive(Fitted::default()) };
        let pattern = pattern(is_owned.then_some(peer.index()));
        actors.push(Actor::post(core, task, |core, waiter| {
            core.post_receive(pattern, ReceiveKind::Receive, owned(), waiter.into())
        }));
    }
    for verb in [Opcode::Get, Opcode::Put] {
        let site = Location { at: 0, layout: None };
        let span = AccessDescriptor { peer, window: WindowId(0), verb, site, len: 16, grain: 1 };
        let task =
            Task::Access(span, AccessPath::Orders, View::from(&DATA[..16]), Fitted(vec![0; 16]));
        actors.push(Actor::post(core, task, |core, w| core.post_access(&span, 0, w.into())));
    }
    actors
}

fn settle(network: &Network, cores: &mut [Core]) {
    let mut any = true;
    while std::mem::take(&mut any) {
        for (id, core) in cores.iter_mut().enumerate() {
            (0..3).for_each(|from| any |= network.lock().deliver(from, id));
            any |= turn(core, |core| core.has_work() | core.drain(&mut ()));
        }
    }
}

pub(crate) fn frames(bytes: &[u8]) {
    let (mut input, network) = (Input(bytes), Network::new(3, 4));
    let settings =
        Settings { unexpected_bytes: 4000, unexpected_messages: 6, ..Settings::default() };
    let mut cores = vec![network.listener(&settings)];
    for _ in 0..2 {
        let (_, client) = network.client(&mut cores[0], &settings).unwrap();
        cores.push(client);
    }
    settle(&network, &mut cores);

    let (victim, bad) = if input.byte() < 192 { (0, PeerId(1)) } else { (1, LISTENER) };
    let core = &mut cores[victim];
    let other = if victim == 0 { PeerId(2) } else { core.me() };
    let regions = [(bad, true), (bad, false), (other, true)].map(|(peer, is_writable)| {
        let loan = Loan::new(Owned::new(DATA[..128].to_vec()), is_writable);
        (peer, turn(core, |core| core.expose_region(peer, loan)))
    });
    let mut actors = operations(core, bad);
    while !input.0.is_empty() {
        let (step, index) = (input.byte(), usize::from(input.byte()) % actors.len().max(1));
        match step % 16 {
            0..9 => {
                let (header, body) = input.frame();
                network.lock().inject(bad.index(), victim, header, body);
            }
            9 | 10 => _ = turn(core, |core| core.drain(&mut ())),
            11 => while network.lock().deliver(victim, bad.index()) {},
            12 if actors.is_empty() => actors = operations(core, bad),
            _ if actors.is_empty() => {}
            12 => actors.swap_remove(index).cancel(core),
            _ if actors[index].poll(core, 2).is_some() => _ = actors.swap_remove(index),
            _ => {}
        }
    }
    while turn(core, |core| core.drain(&mut ())) {}

    network.lock().remove(bad.index());
    while network.lock().deliver(bad.index(), victim) {}
    while turn(core, |core| core.has_work() | core.drain(&mut ())) {}
    actors.into_iter().for_each(|actor| actor.cancel(core));
    let buffers = regions.map(|(peer, id)| turn(core, |core| core.revoke(peer, id)));
    assert!(buffers[1..].iter().all(|buffer| buffer.bytes() == &DATA[..128]));
    if victim == 0 {
        assert!(core.refusal(other).is_ok());
        turn(core, |core| core.hang_up(bad));
        turn(core, |core| core.let_go(bad));
        assert_eq!(core.audit().connections, 1);
    } else {
        turn(core, |core| core.abort(&crate::Error::Closed));
    }
    let audit = core.audit();
    assert_eq!((audit.records, audit.messages), (0, 0));
}

#[test]
fn random_frames_harm_only_their_own_connection() {
    super::for_each_seed(|seed| {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), vec![0; 200]);
        // Most bytes are zero, or hardly a frame would be well formed.
        bytes.fill_with(|| if random.u8(0..5) < 2 { random.u8(..) } else { 0 });
        frames(&bytes);
    });
}
