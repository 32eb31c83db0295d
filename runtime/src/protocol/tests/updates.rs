//! Three ranks updating one part at random, while its latch is taken behind their backs, locks change
//! hands, futures are dropped and a rank ends. No update may be lost, repeated or reordered.

use std::sync::LazyLock;

use fastrand::Rng;
use telpher_datatype::{Datatype, Op, Reduction, View, bytes_of, bytes_of_mut};

use super::actor::{Actor, Fitted, Task, turn};
use super::for_each_seed;
use super::network::{Capability, Network, expose};
use crate::Error;
use crate::config::Settings;
use crate::memory::{Exposed, Location, Opcode};
use crate::peer::PeerId;
use crate::protocol::{AccessDescriptor, AccessPath, Core, OpId, WindowId};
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
    lots: [OpId; RANKS],
    /// For each word, the additions that must have been applied by the end, and that may have been.
    bounds: Vec<(u64, u64)>,
    tickets: Vec<u64>,
    locks: Vec<(usize, OpId, bool)>,
    /// The rank that holds the latch, as one that has the part mapped would.
    latched_by: Option<usize>,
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
        let counter = cores[0].count_by_device(word).then(|| cores[0].window_address(word, OWNER));
        let counter = counter.flatten().map(|start| (word, start));
        if counter.is_none() {
            cores.iter_mut().for_each(|core| turn(core, |core| core.release(OWNER, word)));
        }
        // The owner's batch has the part mapped.
        cores[0].reach_mapped(OWNER, part.0, part.1.clone());
        let lots = std::array::from_fn(|rank| cores[rank].open_lot(OWNER, part.0));
        let (actors, tickets, locks) = Default::default();
        let (bounds, latched_by, dead) = (vec![(0, 0); WORDS], None, None);
        Self {
            random,
            network,
            cores,
            part,
            counter,
            actors,
            lots,
            bounds,
            tickets,
            locks,
            latched_by,
            dead,
        }
    }

    fn random_addition(&mut self, fetches: bool) -> (AccessDescriptor<'static>, usize, usize) {
        let sum = Reduction::of::<u64>(Op::Sum).unwrap();
        let verb = if fetches { Opcode::GetAccumulate(sum) } else { Opcode::Accumulate(sum) };
        let (layout, step, count) = match self.random.usize(0..3 * LAYOUTS.len()) {
            n if n < LAYOUTS.len() => (Some(&LAYOUTS[n]), n + 2, WORDS / (n + 2)),
            n => (None, 1, if n % 8 == 0 { WORDS } else { n }),
        };
        let (site, window) = (Location { at: 0, layout }, self.part.0);
        (
            AccessDescriptor { peer: OWNER, window, verb, site, len: 8 * count, grain: 8 },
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
        span: AccessDescriptor<'static>,
        way: AccessPath,
    ) {
        let into = Fitted(vec![0; span.len * span.verb.fetches()]);
        let task = Task::Access(span, way, View::from(&ONES[..span.len / 8]), into);
        let actor = Actor::post(&mut self.cores[rank], task, |core, waiter| {
            core.post_access(&span, 0, waiter.into())
        });
        self.actors.push((rank, purpose, actor));
    }

    fn start_something(&mut self, rank: usize) {
        match (self.random.u8(0..8), self.counter) {
            (0, Some((window, start))) => {
                let (verb, site) = (Opcode::CompareAndSwap, Location { at: 0, layout: None });
                let span = AccessDescriptor { peer: OWNER, window, verb, site, len: 8, grain: 8 };
                let way = AccessPath::Atomic(Atomic::Add(1), (rank == 2).then_some(start));
                self.start(rank, Purpose::Count, span, way);
            }
            (1 | 2, _) => {
                let (window, is_exclusive) = (self.part.0, self.random.bool());
                let actor = Actor::post(&mut self.cores[rank], Task::Wait, |core, waiter| {
                    core.post_lock(OWNER, window, is_exclusive, waiter.into())
                });
                self.actors.push((rank, Purpose::Lock { is_exclusive }, actor));
            }
            (3 | 4, _) => {
                let ((span, step, _), mut done) = (self.random_addition(false), 0);
                let (key, insists) = (self.lots[rank], self.random.bool());
                let fill = |core: &mut Core| {
                    core.fill_lot(key, &span, &mut done, &bytes_of(&ONES), insists)
                };
                turn(&mut self.cores[rank], fill).unwrap();
                self.bound(step, step * done / 8, (u64::from(rank != 2), 1));
            }
            (kind, _) => {
                let (span, step, end) = self.random_addition(kind == 5);
                self.bound(step, end, (0, 1));
                self.start(rank, Purpose::Add { step, end }, span, AccessPath::Orders);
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
                self.locks.push((rank, actor.key, is_exclusive));
            }
            Purpose::Flush => {}
        }
    }

    fn unlock(&mut self, rank: usize, lock: OpId) {
        turn(&mut self.cores[rank], |core| core.unlock(OWNER, self.part.0, lock));
    }

    fn toggle_latch(&mut self, rank: usize) {
        let latch = self.part.1.latch().unwrap();
        match self.latched_by {
            None if self.dead != Some(rank) && latch.try_take(PeerId(rank as u32)) => {
                self.latched_by = Some(rank);
            }
            Some(holder) => {
                self.latched_by = None;
                if latch.release(PeerId(holder as u32)) {
                    turn(&mut self.cores[holder], |core| core.announce_unlatched(OWNER));
                }
            }
            None => {}
        }
    }

    fn words(&self) -> Vec<u64> {
        let (mut words, site) = (vec![0; WORDS], Location { at: 0, layout: None });
        self.part.1.perform(Opcode::Get, site, 0, &[], bytes_of_mut(&mut words)).unwrap();
        words
    }

    fn drive(&mut self, rank: usize) -> bool {
        turn(&mut self.cores[rank], |core| core.has_work() | core.drain(&mut ()) | core.has_work())
    }

    fn random_step(&mut self) {
        let (rank, other) = (self.random.usize(0..RANKS), self.random.usize(0..RANKS));
        let index = self.random.usize(0..self.actors.len().max(1));
        match self.random.u8(0..48) {
            0..20 => _ = self.network.lock().deliver(rank, other),
            20..28 => _ = self.drive(rank),
            28 => self.toggle_latch(rank),
            29 if !self.locks.is_empty() => {
                let (rank, lock, _) = self.locks.swap_remove(index % self.locks.len());
                self.unlock(rank, lock);
            }
            _ if self.actors.is_empty() => {}
            30 if other == 0 => {
                let (rank, purpose, actor) = self.actors.swap_remove(index);
                let key = actor.key;
                actor.cancel(&mut self.cores[rank]);
                if let Purpose::Lock { .. } = purpose {
                    self.unlock(rank, key);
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
                // With its latch and its locks still held.
                turn(&mut self.cores[2], |core| core.abort(&Error::Closed));
                self.locks.retain(|lock| lock.0 != 2);
                (self.dead, self.latched_by) = (Some(2), self.latched_by.filter(|&rank| rank != 2));
            } else if self.dead != Some(rank) {
                self.start_something(rank);
            }
            let latched = self.latched_by.map(|_| self.words());
            self.drive(0);
            assert!(latched.is_none_or(|words| words == self.words()), "the latch was ignored");
            (0..self.random.usize(0..40)).for_each(|_| self.random_step());
        }
        if self.latched_by.is_some() {
            self.toggle_latch(0);
        }
        self.fence();
        assert!(self.words().iter().zip(&self.bounds).all(|(word, b)| (b.0..=b.1).contains(word)));
        self.tickets.sort_unstable();
        assert!(self.tickets.is_sorted_by(|a, b| a < b), "a ticket came twice");
        self.check_everything_is_back();
    }

    fn fence(&mut self) {
        for rank in 0..RANKS {
            turn(&mut self.cores[rank], |core| core.abandon_lot(self.lots[rank]));
            for peer in turn(&mut self.cores[rank], Core::loose_ends) {
                let post = |core: &mut Core, waiter: _| core.post_flush(peer, From::from(waiter));
                self.actors.push((
                    rank,
                    Purpose::Flush,
                    Actor::post(&mut self.cores[rank], Task::Wait, post),
                ));
            }
        }
        self.settle();
    }

    fn check_everything_is_back(&mut self) {
        let windows = [Some(self.part.0), self.counter.map(|counter| counter.0)];
        for core in &mut self.cores {
            windows.iter().flatten().for_each(|&id| turn(core, |core| core.release(OWNER, id)));
        }
        self.settle();
        for (rank, core) in self.cores.iter().enumerate() {
            assert_eq!(core.audit().records, 0, "rank {rank}");
        }
    }
}

#[test]
fn random_updates_are_applied_once_whoever_holds_the_latch() {
    for_each_seed(|seed| Simulation::new(seed).run());
}
