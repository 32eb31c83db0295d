//! Three ranks updating one part at random, while its accumulate lock is taken behind their backs, locks change
//! hands, futures are dropped and a rank ends. No update may be lost, repeated or reordered.

use std::sync::LazyLock;

use fastrand::Rng;
use telpher_datatype::{Datatype, Op, Reduction, bytes_of, bytes_of_mut};

use super::actor::{Actor, ActorOp, locked};
use super::for_each_seed;
use super::network::{Capability, Network, expose};
use crate::Error;
use crate::config::Settings;
use crate::memory::{Exposed, Location, Opcode};
use crate::peer::PeerId;
use crate::protocol::{AccessDescriptor, AccessPath, Audit, Core, OpId, WindowId};
use crate::transport::{Atomic, Remote};

const RANKS: usize = 3;
const OWNER: PeerId = PeerId(0);
const WORDS: usize = 20_000;

static ONES: [u64; WORDS] = [1; WORDS];

/// More than a target keeps. Layout `n` takes every `n + 2`nd word.
static LAYOUTS: LazyLock<Vec<Datatype>> = LazyLock::new(|| {
    let every = |step: usize| Datatype::of::<u64>().vector(WORDS / step, 1, step.cast_signed());
    (2..42).map(|step| every(step).unwrap()).collect()
});

#[derive(Clone, Copy, Debug)]
enum Purpose {
    /// Adds one to every `step`th word of the first `end`.
    Add {
        step: usize,
        end: usize,
    },
    Count,
    Lock {
        is_exclusive: bool,
    },
    Flush,
}

struct Simulation {
    random: Rng,
    network: Network,
    cores: Vec<Core>,
    part: (WindowId, Exposed),
    /// A word that the owner's device counts in, if there is a device.
    counter: Option<(WindowId, Remote)>,
    actors: Vec<(usize, Purpose, Actor)>,
    batches: [OpId; RANKS],
    /// For each word, the additions that must have been applied by the end, and that may have been.
    bounds: Vec<(u64, u64)>,
    tickets: Vec<u64>,
    locks: Vec<(usize, OpId, bool)>,
    /// The rank that holds the accumulate lock, as one that has the part mapped would.
    lock_holder: Option<usize>,
    dead: Option<usize>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let network = Network::new(RANKS, random.usize(1..8));
        let capability = [Capability::Frames, Capability::Offload][random.usize(0..2)];
        let settings = Settings { near_wrap: true, ..Settings::default() };
        let mut cores = network.cores(capability, &settings);
        let (part, (word, _)) = (expose(&mut cores[0], 8 * WORDS), expose(&mut cores[0], 8));
        let counter = cores[0].use_device_atomics(word).then(|| cores[0].part_address(word, OWNER));
        let counter = counter.flatten().map(|start| (word, start));
        if counter.is_none() {
            cores.iter_mut().for_each(|core| locked(core, |core| core.release_part(OWNER, word)));
        }
        // The owner's batch has the part mapped.
        cores[0].map_part(OWNER, part.0, part.1.clone());
        let batches = std::array::from_fn(|rank| cores[rank].open_batch(OWNER, part.0));
        let (actors, tickets, locks) = Default::default();
        let (bounds, lock_holder, dead) = (vec![(0, 0); WORDS], None, None);
        Self {
            random,
            network,
            cores,
            part,
            counter,
            actors,
            batches,
            bounds,
            tickets,
            locks,
            lock_holder,
            dead,
        }
    }

    fn random_addition(&mut self, fetches: bool) -> (AccessDescriptor<'static>, usize, usize) {
        let sum = Reduction::of::<u64>(Op::Sum).unwrap();
        let opcode = if fetches { Opcode::GetAccumulate(sum) } else { Opcode::Accumulate(sum) };
        let (layout, step, count) = match self.random.usize(0..3 * LAYOUTS.len()) {
            n if n < LAYOUTS.len() => (Some(&LAYOUTS[n]), n + 2, WORDS / (n + 2)),
            n => (None, 1, if n % 8 == 0 { WORDS } else { n }),
        };
        let (location, window) = (Location { at: 0, layout }, self.part.0);
        (
            AccessDescriptor {
                peer: OWNER,
                window,
                opcode,
                location,
                len: 8 * count,
                element_size: 8,
            },
            step,
            step * count,
        )
    }

    fn bound(&mut self, step: usize, end: usize, (least, most): (u64, u64)) {
        for word in self.bounds[..end].iter_mut().step_by(step) {
            *word = (word.0 + least, word.1 + most);
        }
    }

    fn start(
        &mut self,
        rank: usize,
        purpose: Purpose,
        access: AccessDescriptor<'static>,
        path: AccessPath,
    ) {
        let actor =
            Actor::access(&mut self.cores[rank], access, path, ONES[..access.len / 8].into());
        self.actors.push((rank, purpose, actor));
    }

    fn start_something(&mut self, rank: usize) {
        match (self.random.u8(0..8), self.counter) {
            (0, Some((window, start))) => {
                let (opcode, location) = (Opcode::CompareAndSwap, Location { at: 0, layout: None });
                let access = AccessDescriptor {
                    peer: OWNER,
                    window,
                    opcode,
                    location,
                    len: 8,
                    element_size: 8,
                };
                let path = AccessPath::Atomic(Atomic::Add(1), (rank == 2).then_some(start));
                self.start(rank, Purpose::Count, access, path);
            }
            (1 | 2, _) => {
                let (window, is_exclusive) = (self.part.0, self.random.bool());
                let actor = Actor::post(&mut self.cores[rank], ActorOp::Wait, |core, waiter| {
                    core.post_lock(OWNER, window, is_exclusive, waiter)
                });
                self.actors.push((rank, Purpose::Lock { is_exclusive }, actor));
            }
            (3 | 4, _) => {
                let ((access, step, _), mut done) = (self.random_addition(false), 0);
                let (id, insists) = (self.batches[rank], self.random.bool());
                let fill = |core: &mut Core| {
                    core.fill_batch(id, &access, &mut done, &bytes_of(&ONES), insists)
                };
                locked(&mut self.cores[rank], fill).unwrap();
                self.bound(step, step * done / 8, (u64::from(rank != 2), 1));
            }
            (kind, _) => {
                let (access, step, end) = self.random_addition(kind == 5);
                self.bound(step, end, (0, 1));
                self.start(rank, Purpose::Add { step, end }, access, AccessPath::Requests);
            }
        }
    }

    fn poll(&mut self, index: usize) {
        let (rank, _, actor) = &mut self.actors[index];
        let Some(outcome) = actor.poll(&mut self.cores[*rank], self.random.usize(0..4)) else {
            return;
        };
        let (rank, purpose, actor) = self.actors.swap_remove(index);
        let Ok((_, fetched)) = outcome else { return assert_eq!(self.dead, Some(rank)) };
        match purpose {
            Purpose::Add { step, end } => {
                let old = fetched.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
                assert!(old.zip(self.bounds.iter().step_by(step)).all(|(old, word)| old < word.1));
                self.bound(step, end, (1, 0));
            }
            Purpose::Count => self.tickets.push(u64::from_ne_bytes(fetched.try_into().unwrap())),
            Purpose::Lock { .. } if self.dead == Some(rank) => {}
            Purpose::Lock { is_exclusive } => {
                assert!(
                    self.locks.iter().all(|held| !held.2 && !is_exclusive),
                    "two hold one lock"
                );
                self.locks.push((rank, actor.id, is_exclusive));
            }
            Purpose::Flush => {}
        }
    }

    fn unlock(&mut self, rank: usize, lock: OpId) {
        locked(&mut self.cores[rank], |core| core.unlock(OWNER, self.part.0, lock));
    }

    fn toggle_accumulate_lock(&mut self, rank: usize) {
        let lock = self.part.1.accumulate_lock().unwrap();
        match self.lock_holder {
            None if self.dead != Some(rank) && lock.try_take(PeerId(rank as u32)) => {
                self.lock_holder = Some(rank);
            }
            Some(holder) => {
                self.lock_holder = None;
                if lock.release(PeerId(holder as u32)) {
                    locked(&mut self.cores[holder], |core| core.notify_lock_released(OWNER));
                }
            }
            None => {}
        }
    }

    fn words(&self) -> Vec<u64> {
        let (mut words, location) = (vec![0; WORDS], Location { at: 0, layout: None });
        self.part.1.perform(Opcode::Get, location, 0, &[], bytes_of_mut(&mut words)).unwrap();
        words
    }

    fn drive(&mut self, rank: usize) -> bool {
        locked(&mut self.cores[rank], |core| core.has_work() | core.poll(&mut ()) | core.has_work())
    }

    fn random_step(&mut self) {
        let (rank, other) = (self.random.usize(0..RANKS), self.random.usize(0..RANKS));
        let index = self.random.usize(0..self.actors.len().max(1));
        match self.random.u8(0..48) {
            0..20 => _ = self.network.lock().deliver(rank, other),
            20..28 => _ = self.drive(rank),
            28 => self.toggle_accumulate_lock(rank),
            29 if !self.locks.is_empty() => {
                let (rank, lock, _) = self.locks.swap_remove(index % self.locks.len());
                self.unlock(rank, lock);
            }
            _ if self.actors.is_empty() => {}
            30 if other == 0 => {
                let (rank, purpose, actor) = self.actors.swap_remove(index);
                let id = actor.id;
                actor.cancel(&mut self.cores[rank]);
                if let Purpose::Lock { .. } = purpose {
                    self.unlock(rank, id);
                }
            }
            _ if self.actors[index].2.is_woken() => self.poll(index),
            _ => {}
        }
    }

    /// Runs until nothing more can happen, and gives up each lock as it is granted.
    fn settle(&mut self) {
        let mut any = true;
        while std::mem::take(&mut any) {
            for (rank, lock, _) in std::mem::take(&mut self.locks) {
                self.unlock(rank, lock);
            }
            for rank in 0..RANKS {
                (0..RANKS).for_each(|to| any |= self.network.lock().deliver(rank, to));
                any |= self.drive(rank);
            }
            for index in (0..self.actors.len()).rev() {
                if self.actors[index].2.is_woken() {
                    self.poll(index);
                    any = true;
                }
            }
        }
        assert!(self.actors.is_empty(), "{:?} hangs", self.actors[0].1);
    }

    fn run(mut self) {
        let dies_at = self.random.usize(0..120);
        for operation in 0..60 {
            let rank = self.random.usize(0..RANKS);
            if operation == dies_at {
                // With its accumulate lock and its locks still held.
                locked(&mut self.cores[2], |core| core.abort(&Error::Closed));
                self.locks.retain(|lock| lock.0 != 2);
                (self.dead, self.lock_holder) =
                    (Some(2), self.lock_holder.filter(|&rank| rank != 2));
            } else if self.dead != Some(rank) {
                self.start_something(rank);
            }
            let before = self.lock_holder.map(|_| self.words());
            self.drive(0);
            assert!(
                before.is_none_or(|words| words == self.words()),
                "the accumulate lock was ignored"
            );
            (0..self.random.usize(0..40)).for_each(|_| self.random_step());
        }
        if self.lock_holder.is_some() {
            self.toggle_accumulate_lock(0);
        }
        self.fence();
        assert!(self.words().iter().zip(&self.bounds).all(|(word, b)| (b.0..=b.1).contains(word)));
        self.tickets.sort_unstable();
        assert!(self.tickets.is_sorted_by(|a, b| a < b), "a ticket came twice");
        self.check_everything_is_back();
    }

    fn fence(&mut self) {
        for rank in 0..RANKS {
            locked(&mut self.cores[rank], |core| core.abandon_batch(self.batches[rank]));
            for peer in locked(&mut self.cores[rank], Core::unflushed_targets) {
                let post = |core: &mut Core, waiter| core.post_flush(peer, waiter);
                self.actors.push((
                    rank,
                    Purpose::Flush,
                    Actor::post(&mut self.cores[rank], ActorOp::Wait, post),
                ));
            }
        }
        self.settle();
    }

    fn check_everything_is_back(&mut self) {
        let windows = [Some(self.part.0), self.counter.map(|counter| counter.0)];
        for core in &mut self.cores {
            windows
                .iter()
                .flatten()
                .for_each(|&id| locked(core, |core| core.release_part(OWNER, id)));
        }
        self.settle();
        for (rank, core) in self.cores.iter().enumerate() {
            assert_eq!(Audit::of(core).records, 0, "rank {rank}");
        }
    }
}

#[test]
fn random_updates_are_applied_once_whoever_holds_the_accumulate_lock() {
    for_each_seed(|seed| Simulation::new(seed).run());
}
