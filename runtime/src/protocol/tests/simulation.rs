//! Three ranks doing random things, after which everything must have arrived and come back.
//!
//! Sends and receives are dropped at random, or left unpolled. Those that are left must hold up no other operation.

use std::mem::take;
use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use telpher_datatype::View;
use telpher_memory::{Piece, RemoteMemory};

use super::actor::{
    Actor, Outcome, descriptor, drive, locked, pattern, send_buffered, wait_out_periods,
};
use super::for_each_seed;
use super::network::{Capability, Network, expose, pool_buffer};
use crate::Error;
use crate::config::Settings;
use crate::memory::{Buffer, Loan, Location, Opcode, Owned};
use crate::peer::PeerId;
use crate::protocol::cx::WIDE_LOOKAHEAD;
use crate::protocol::{
    AccessDescriptor, AccessPath, Audit, Core, PartPath, SendDescriptor, WindowId,
};
use crate::transport::Remote;

const RANKS: usize = 3;
const OPERATIONS: usize = 40;
const LONGEST: usize = WIDE_LOOKAHEAD + 150_000;

/// Message `n` is this from offset `n`. A window holds it from offset 0, before and after any put.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LONGEST + OPERATIONS];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

#[derive(Clone, Copy, Debug)]
enum Purpose {
    Send(usize),
    /// With the number of receives that were posted before it.
    Receive(Option<usize>, usize),
    Access {
        owner: usize,
        at: usize,
    },
}

#[derive(Debug)]
struct Message {
    from: usize,
    to: usize,
    len: usize,
    has_completed: bool,
    is_buffered: bool,
    /// The number of the receive that got it.
    received_by: Option<usize>,
}

struct Simulation {
    random: Rng,
    network: Network,
    cores: Vec<Core>,
    windows: Vec<(WindowId, Option<Remote>)>,
    /// With their owners. Each holds what a window does.
    regions: Vec<(usize, WindowId, Loan)>,
    actors: Vec<(usize, Purpose, Actor)>,
    messages: Vec<Message>,
    receives_posted: usize,
    /// Dropping a receive, or a send that it has matched, may change the order.
    drops: bool,
    /// The rank that has ended, and whether it closed cleanly.
    ended: Option<(usize, bool)>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let network = Network::new(RANKS, random.usize(1..8));
        network.lock().copies_left = random.usize(0..40);
        let capability =
            [Capability::Frames, Capability::Direct, Capability::Offload][random.usize(0..3)];
        let settings = Settings {
            eager_limit: 1000,
            unexpected_bytes: random.usize(0..4000),
            unexpected_messages: random.usize(1..10),
            near_wrap: true,
            ..Settings::default()
        };
        let mut cores = network.cores(capability, &settings);
        let windows = cores.iter_mut().map(|core| {
            let (id, memory) = expose(core, LONGEST);
            memory
                .perform(
                    Opcode::Put,
                    Location { at: 0, layout: None },
                    0,
                    &NOISE[..LONGEST],
                    &mut [],
                )
                .unwrap();
            let remote = core.part_address(id, PeerId(0));
            let reach = core.part_path(PeerId(0), id, remote, LONGEST);
            (id, if let PartPath::Device(remote) = reach { Some(remote) } else { None })
        });
        let (windows, drops) = (windows.collect(), random.u8(0..4) > 0);
        let (actors, messages) = (Vec::new(), Vec::new());
        Self {
            random,
            network,
            cores,
            windows,
            regions: Vec::new(),
            actors,
            messages,
            receives_posted: 0,
            drops,
            ended: None,
        }
    }

    fn random_len(&mut self) -> usize {
        let longest = [0, 40, 1100, 1100, 150_000, LONGEST][self.random.usize(0..6)];
        self.random.usize(longest * 3 / 4..=longest)
    }

    fn owned(&mut self, bytes: &[u8]) -> Owned {
        if self.random.bool() {
            return Owned::new(bytes.to_vec());
        }
        let is_pooled = self.random.bool();
        let piece =
            if is_pooled { pool_buffer(bytes.len()) } else { Piece::shared(bytes.len()).unwrap() };
        let mut buffer = Buffer::new(piece, bytes.len());
        buffer.copy_from_slice(bytes);
        Owned::new(buffer)
    }

    fn start_send(&mut self, from: usize, to: usize) {
        let (number, len, mode) = (self.messages.len(), self.random_len(), self.random.u8(0..4));
        let bytes: &'static [u8] = &NOISE[number..][..len];
        let desc = SendDescriptor { synchronous: mode == 1, ..descriptor(to, number as u64, len) };
        let (view, buffer) = (View::from(bytes), (mode >= 2).then(|| self.owned(bytes)));
        let core = &mut self.cores[from];
        let mut has_completed = locked(core, |core| core.try_send(&desc, &view));
        if !has_completed && mode == 3 {
            has_completed = send_buffered(core, desc, bytes);
        } else if !has_completed {
            self.actors.push((from, Purpose::Send(number), Actor::send(core, desc, bytes, buffer)));
        }
        self.messages.push(Message {
            from,
            to,
            len,
            has_completed,
            is_buffered: mode == 3,
            received_by: None,
        });
    }

    fn start_receive(&mut self, rank: usize, source: Option<usize>) {
        let buffer = match self.random.u8(0..4) {
            0 => Some(Owned::new(vec![0u8; LONGEST])),
            1 => Some(Owned::new(Buffer::<u8>::new(pool_buffer(LONGEST), LONGEST))),
            _ => None,
        };
        let actor = Actor::receive(&mut self.cores[rank], source, buffer);
        self.actors.push((rank, Purpose::Receive(source, self.receives_posted), actor));
        self.receives_posted += 1;
    }

    fn start_access(&mut self, rank: usize, owner: usize) {
        let len = self.random_len().max(1);
        let (at, (mut window, remote)) =
            (self.random.usize(0..=LONGEST - len), self.windows[owner]);
        let mut path =
            remote.map_or(AccessPath::Requests, |start| AccessPath::Device(start.into()));
        if self.random.bool() {
            let loan = Loan::for_writing(Owned::new(NOISE[..at + len].to_vec()));
            let expose =
                |core: &mut Core| core.expose_region(PeerId(rank as u32), loan.span().clone());
            window = locked(&mut self.cores[owner], expose);
            path = AccessPath::Device(RemoteMemory::Granted(window.into(), 0));
            self.regions.push((owner, window, loan));
        }
        let (opcode, location) =
            ([Opcode::Put, Opcode::Get][self.random.usize(0..2)], Location { at, layout: None });
        let access = AccessDescriptor {
            peer: PeerId(owner as u32),
            window,
            opcode,
            location,
            len,
            element_size: 1,
        };
        let actor = Actor::access(&mut self.cores[rank], access, path, NOISE[at..][..len].into());
        self.actors.push((rank, Purpose::Access { owner, at }, actor));
    }

    /// Polls an actor, and checks its result if it has one.
    fn poll(&mut self, index: usize) {
        let (rank, _, actor) = &mut self.actors[index];
        if let Some(outcome) = actor.poll(&mut self.cores[*rank], self.random.usize(0..4)) {
            let (rank, purpose, _) = self.actors.swap_remove(index);
            self.check(rank, purpose, outcome);
        }
    }

    fn check(&mut self, rank: usize, purpose: Purpose, outcome: Outcome) {
        let Ok((status, bytes)) = outcome else {
            let peer = match purpose {
                Purpose::Send(number) => Some(self.messages[number].to),
                Purpose::Receive(source, _) => source,
                Purpose::Access { owner, .. } => Some(owner),
            };
            let is_excused = |(ended, _)| ended == rank || peer.is_none_or(|peer| peer == ended);
            return assert!(self.ended.is_some_and(is_excused), "{purpose:?}: {outcome:?}");
        };
        match (purpose, status) {
            (Purpose::Send(number), _) => self.messages[number].has_completed = true,
            (Purpose::Access { at, .. }, _) => assert!(bytes == NOISE[at..][..bytes.len()]),
            (Purpose::Receive(source, order), status) => {
                let (status, number) = (status.unwrap(), status.unwrap().tag() as usize);
                let message = &mut self.messages[number];
                assert_eq!((status.source(), rank), (source.unwrap_or(message.from), message.to));
                assert!(bytes == NOISE[number..][..message.len], "message {number} is corrupt");
                assert_eq!(message.received_by.replace(order), None, "message {number} came twice");
            }
        }
    }

    fn random_step(&mut self) {
        let (rank, other) = (self.random.usize(0..RANKS), self.random.usize(0..RANKS));
        let index = self.random.usize(0..self.actors.len().max(1));
        match self.random.u8(0..40) {
            0 if other == 0 => self.network.lock().fail_grants(rank, index % RANKS),
            0..20 => _ = self.network.lock().deliver(rank, other),
            20..26 => _ = drive(&mut self.cores[rank]),
            26 if other == 0 => locked(&mut self.cores[rank], Core::on_period),
            26 => {
                let lull = [Duration::ZERO, Duration::MAX][other % 2];
                locked(&mut self.cores[rank], |core| core.on_lull(lull));
            }
            _ if self.actors.is_empty() => {}
            27 if self.drops => {
                let (rank, _, actor) = self.actors.swap_remove(index);
                actor.cancel(&mut self.cores[rank]);
            }
            28 if !matches!(self.actors[index].1, Purpose::Access { .. }) => {
                self.actors[index].2.is_neglected ^= true;
            }
            _ if self.actors[index].2.is_woken() => self.poll(index),
            _ => {}
        }
    }

    /// Runs until nothing more can happen.
    fn settle(&mut self) {
        let mut any = true;
        while take(&mut any) {
            for rank in 0..RANKS {
                (0..RANKS).for_each(|to| any |= self.network.lock().deliver(rank, to));
                any |= drive(&mut self.cores[rank]);
            }
            for index in (0..self.actors.len())
                .rev()
                .filter(|&i| self.actors[i].2.is_woken())
                .collect::<Vec<_>>()
            {
                self.poll(index);
                any = true;
            }
        }
    }

    /// As [`settle`](Self::settle), while time passes for the transfers that stand still.
    fn settle_with_time(&mut self) {
        loop {
            self.settle();
            // This matches displaced receives again, as a tick would.
            self.cores
                .iter_mut()
                .for_each(|core| _ = locked(core, |core| core.peek(pattern(None))));
            self.settle();
            if !self.cores.iter().any(Core::has_stalled) {
                return;
            }
            self.cores.iter_mut().for_each(wait_out_periods);
        }
    }

    fn is_alive(&self, rank: usize) -> bool {
        self.ended.is_none_or(|(ended, _)| ended != rank)
    }

    fn run(mut self) {
        let ends_at = self.random.usize(0..2 * OPERATIONS);
        for operation in 0..OPERATIONS {
            let (rank, other) = (self.random.usize(0..RANKS), self.random.usize(0..RANKS));
            match self.random.u8(0..8) {
                _ if operation == ends_at => {
                    let is_clean = self.random.bool();
                    let end = if is_clean { Core::close } else { Core::abort };
                    locked(&mut self.cores[rank], |core| end(core, &Error::Closed));
                    self.ended = Some((rank, is_clean));
                }
                0..3 => self.start_send(rank, other),
                3..5 => self.start_receive(rank, None),
                5..7 => self.start_receive(rank, Some(other)),
                _ => self.start_access(rank, other),
            }
            (0..self.random.usize(0..60)).for_each(|_| self.random_step());
        }
        self.receive_the_rest();
        self.check_only_the_neglected_wait();
        for index in (0..self.actors.len()).rev() {
            if take(&mut self.actors[index].2.is_neglected) && self.drops && self.random.bool() {
                let (rank, _, actor) = self.actors.swap_remove(index);
                actor.cancel(&mut self.cores[rank]);
            }
        }
        self.receive_the_rest();
        self.cancel_the_receives();
        self.check_messages();
        for (owner, id, _) in take(&mut self.regions) {
            locked(&mut self.cores[owner], |core| core.revoke(id));
        }
        self.settle();
        assert_eq!(self.network.lock().grants(), 0);
        self.check_everything_is_back();
    }

    fn receive_the_rest(&mut self) {
        loop {
            self.settle_with_time();
            let is_waiting = |rank| {
                let mut polled = self.actors.iter().filter(|(.., actor)| !actor.is_neglected);
                polled.any(|a| a.0 == rank && matches!(a.1, Purpose::Receive(None, _)))
            };
            let Some(rank) = (0..RANKS).find(|&rank| self.is_alive(rank) && !is_waiting(rank))
            else {
                break;
            };
            self.start_receive(rank, None);
        }
    }

    fn check_only_the_neglected_wait(&self) {
        for (rank, purpose, actor) in self.actors.iter().filter(|(.., actor)| !actor.is_neglected) {
            let has_no_message = matches!(purpose, Purpose::Receive(..))
                && self.cores[*rank].receipt(actor.id).is_none();
            assert!(has_no_message, "{purpose:?} waits for a future that is not polled");
        }
    }

    fn cancel_the_receives(&mut self) {
        for (rank, purpose, actor) in take(&mut self.actors) {
            let is_hopeful =
                |source: Option<_>| self.is_alive(rank) && source.is_none_or(|s| self.is_alive(s));
            assert!(
                matches!(purpose, Purpose::Receive(source, _) if is_hopeful(source)),
                "{purpose:?} hangs"
            );
            actor.cancel(&mut self.cores[rank]);
        }
    }

    fn check_messages(&self) {
        for (number, message) in self.messages.iter().enumerate() {
            let has_died = self.ended == Some((message.from, false));
            let may_be_lost = !self.is_alive(message.to) || has_died && message.is_buffered;
            let is_lost = message.has_completed && message.received_by.is_none();
            assert!(!is_lost || may_be_lost, "{message:?} is lost");

            let is_same_pair =
                |earlier: &&Message| (earlier.from, earlier.to) == (message.from, message.to);
            let latest = self.messages[..number]
                .iter()
                .filter(is_same_pair)
                .filter_map(|m| m.received_by)
                .max();
            let keeps_order = message.received_by.is_none() || latest < message.received_by;
            assert!(keeps_order || self.drops || self.ended.is_some(), "{message:?} overtook");
        }
    }

    fn check_everything_is_back(&mut self) {
        for (core, (owner, window)) in
            (0..RANKS).flat_map(|rank| (0..).zip(self.windows.clone()).map(move |w| (rank, w)))
        {
            locked(&mut self.cores[core], |core| core.release_part(PeerId(owner), window.0));
        }
        self.settle();
        if let Some((rank, _)) = self.ended {
            assert!(self.cores[rank].advance_close(), "closing hangs");
            _ = locked(&mut self.cores[rank], Core::finish_close);
        }
        let audits: Vec<_> = self.cores.iter().map(Audit::of).collect();
        for (rank, audit) in audits.iter().enumerate() {
            assert_eq!(
                (audit.records, audit.messages, audit.buffered_bytes),
                (0, 0, 0),
                "rank {rank}"
            );
            for peer in (0..RANKS).filter(|&peer| self.is_alive(rank) && self.is_alive(peer)) {
                assert_eq!(
                    (audit.credit[peer], audit.unexpected_bytes),
                    (audits[peer].lent[rank], 0)
                );
            }
        }
    }
}

#[test]
fn random_jobs_deliver_every_message_once_and_return_every_credit() {
    for_each_seed(|seed| Simulation::new(seed).run());
}
