//! Ranks that connect on first use over two networks, on which calls are slow, cross or fail, while
//! some ranks close or die.

use std::collections::BTreeSet;

use fastrand::Rng;
use telpher_datatype::View;

use super::actor::{Actor, Outcome, descriptor, locked, send_buffered};
use super::for_each_seed;
use super::network::{Capability, Network};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::protocol::{Audit, Core};
use crate::transport::directory::{Column, Directory};
use crate::{Error, TransportKind};

const RANKS: usize = 7;
const KINDS: [TransportKind; 2] = [TransportKind::Shm, TransportKind::Rdma];

static BYTES: [u8; 3000] = [7; 3000];

#[derive(Clone, Copy, Debug)]
enum Purpose {
    Send(usize),
    Receive(Option<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Open,
    Closing,
    Closed,
    Dead,
}

#[derive(Debug)]
struct Message {
    from: usize,
    to: usize,
    len: usize,
    has_completed: bool,
    is_buffered: bool,
    is_received: bool,
}

struct Job {
    random: Rng,
    networks: [Network; 2],
    cores: Vec<Core>,
    lives: [Life; RANKS],
    actors: Vec<(usize, Purpose, Actor)>,
    messages: Vec<Message>,
    /// The pairs of which one rank has named the other.
    used: BTreeSet<(usize, usize)>,
    /// Two ranks that no network connects, and that are not neighbours.
    cut_off: Option<(usize, usize)>,
    /// Each rank, with a loss that a receive from any rank has reported to it.
    reports: Vec<(usize, usize)>,
    /// The ranks that such a receive has told that nobody is left.
    alone: BTreeSet<usize>,
}

fn pair(a: usize, b: usize) -> (usize, usize) {
    (a.min(b), a.max(b))
}

impl Job {
    /// As `init` leaves it: with the ring up.
    fn new(seed: u64, has_cut: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let networks = [(); 2].map(|()| Network::new(RANKS, random.usize(1..4)));
        networks.iter().for_each(|network| network.lock().max_body = random.usize(64..2000));
        for _ in 0..random.usize(0..RANKS * RANKS) {
            networks[0].lock().block(random.usize(0..RANKS), random.usize(0..RANKS));
        }
        let cut_off = has_cut.then(|| (1, random.usize(3..RANKS)));
        for ((a, b), network) in cut_off.into_iter().cycle().zip(&networks) {
            network.lock().block(a, b);
            network.lock().block(b, a);
        }
        let mut core = |rank: usize| {
            // They differ, so that a rank cannot know a peer's until they have met.
            let settings = Settings {
                eager_limit: 1000,
                unexpected_bytes: random.usize(0..4000),
                unexpected_messages: random.usize(1..10),
                ..Settings::default()
            };
            let columns = (0..2).map(|index| Column::new(KINDS[index], Ok(index), [])).collect();
            let directory = Directory { me: PeerId(rank as u32), ranks: RANKS as u32, columns };
            let ports = networks.iter().map(|network| network.port(rank, Capability::Frames));
            Core::new(ports.collect(), directory, &settings)
        };
        let cores = (0..RANKS).map(&mut core).collect();
        let mut job = Self {
            random,
            networks,
            cores,
            lives: [Life::Open; RANKS],
            actors: Vec::new(),
            messages: Vec::new(),
            used: (0..RANKS).map(|rank| pair(rank, (rank + 1) % RANKS)).collect(),
            cut_off,
            reports: Vec::new(),
            alone: BTreeSet::new(),
        };
        job.settle();
        job
    }

    fn send(&mut self, from: usize, to: usize) {
        let longest = [8, 1000, BYTES.len()][self.random.usize(0..3)];
        let (number, len) = (self.messages.len(), self.random.usize(0..=longest));
        let (desc, view) = (descriptor(to, number as u64, len), View::from(&BYTES[..len]));
        let (core, is_buffered) = (&mut self.cores[from], self.random.bool());
        let mut has_completed = locked(core, |core| core.try_send(&desc, &view));
        if !has_completed && is_buffered {
            has_completed = send_buffered(core, desc, &BYTES[..len]);
        } else if !has_completed {
            self.actors.push((
                from,
                Purpose::Send(number),
                Actor::send(core, desc, &BYTES[..len], None),
            ));
        }
        self.used.insert(pair(from, to));
        self.messages.push(Message {
            from,
            to,
            len,
            has_completed,
            is_buffered,
            is_received: false,
        });
    }

    fn receive(&mut self, rank: usize, source: Option<usize>) {
        let actor = Actor::receive(&mut self.cores[rank], source, None);
        self.used.extend(source.map(|source| pair(rank, source)));
        self.actors.push((rank, Purpose::Receive(source), actor));
    }

    fn end(&mut self, rank: usize, is_clean: bool) {
        // As the driver does, it first takes what has arrived.
        while is_clean && self.drive(rank) {}
        let end = if is_clean { Core::close } else { Core::abort };
        locked(&mut self.cores[rank], |core| end(core, &Error::Closed));
        self.lives[rank] = if is_clean { Life::Closing } else { Life::Dead };
        if !is_clean {
            self.networks.iter().for_each(|network| network.lock().remove(rank));
        }
    }

    fn drive(&mut self, rank: usize) -> bool {
        if matches!(self.lives[rank], Life::Closed | Life::Dead) {
            return false;
        }
        let core = &mut self.cores[rank];
        let any = locked(core, |core| core.has_work() | core.poll(&mut ()));
        let is_closed = locked(core, Core::advance_close);
        let has_work = core.has_work();
        if is_closed {
            self.lives[rank] = Life::Closed;
            self.networks.iter().for_each(|network| network.lock().remove(rank));
        }
        any || has_work || is_closed
    }

    fn poll(&mut self, index: usize) -> bool {
        let (rank, _, actor) = &mut self.actors[index];
        let is_woken = actor.is_woken();
        if is_woken && let Some(outcome) = actor.poll(&mut self.cores[*rank], 1) {
            let (rank, purpose, _) = self.actors.swap_remove(index);
            self.check(rank, purpose, outcome);
        }
        is_woken
    }

    fn check(&mut self, rank: usize, purpose: Purpose, outcome: Outcome) {
        let is_open = |peer: usize| self.lives[peer] == Life::Open;
        let is_cut = |peer| self.cut_off == Some(pair(rank, peer));
        match (purpose, outcome) {
            (Purpose::Send(number), Ok(_)) => self.messages[number].has_completed = true,
            (Purpose::Receive(_), Ok((status, bytes))) => {
                let message = &mut self.messages[status.unwrap().tag() as usize];
                assert_eq!((message.to, &bytes[..]), (rank, &BYTES[..message.len]));
                assert!(!std::mem::replace(&mut message.is_received, true), "{message:?}");
            }
            (_, Err(Error::Closed)) => assert!(!is_open(rank)),
            (_, Err(Error::PeerClosed { rank: peer, .. })) => {
                assert!(!is_open(peer) || is_cut(peer))
            }
            (purpose, Err(Error::PeerLost { rank: peer, cause, .. })) => {
                // A closed rank is taken for lost only along with one that is.
                let is_excused = !is_open(peer) && self.lives.contains(&Life::Dead);
                assert!(
                    is_excused || self.cut_off.is_some() && (is_cut(peer) || !is_open(peer)),
                    "{rank} lost {peer}: {cause}"
                );
                self.reports
                    .extend(matches!(purpose, Purpose::Receive(None)).then_some((rank, peer)));
            }
            (_, Err(Error::NoPeers)) => {
                assert!((0..RANKS).all(|peer| peer == rank || !is_open(peer) || is_cut(peer)));
                self.alone.insert(rank);
            }
            (purpose, Err(error)) => panic!("{purpose:?}: {error}"),
        }
    }

    fn run_at_random(&mut self) {
        for _ in 0..self.random.usize(0..300) {
            let (rank, other) = (self.random.usize(0..RANKS), self.random.usize(0..RANKS));
            match self.random.usize(0..12) {
                choice @ 0..10 => _ = self.networks[choice % 2].lock().deliver(rank, other),
                10 => _ = self.drive(rank),
                _ if self.actors.is_empty() => {}
                _ => {
                    let index = self.random.usize(0..self.actors.len());
                    self.poll(index);
                }
            }
        }
    }

    /// Runs until nothing more can happen. Time passes only while nothing else does.
    fn settle(&mut self) {
        loop {
            let mut any = false;
            for rank in 0..RANKS {
                for network in &self.networks {
                    (0..RANKS).for_each(|to| any |= network.lock().deliver(rank, to));
                }
                any |= self.drive(rank);
            }
            (0..self.actors.len()).rev().for_each(|index| any |= self.poll(index));
            if !any && !self.cores.iter().any(Core::needs_ticks) {
                return;
            } else if !any {
                self.cores.iter_mut().for_each(|core| locked(core, Core::tick));
            }
        }
    }

    /// Receives from any rank until each open rank waits or is alone.
    fn receive_the_rest(&mut self) {
        loop {
            self.settle();
            let is_done = |rank: &usize| {
                let is_wildcard = |(at, purpose, _): &(_, _, _)| {
                    at == rank && matches!(purpose, Purpose::Receive(None))
                };
                self.lives[*rank] != Life::Open
                    || self.alone.contains(rank)
                    || self.actors.iter().any(is_wildcard)
            };
            let Some(rank) = (0..RANKS).find(|rank| !is_done(rank)) else { return };
            self.receive(rank, None);
        }
    }

    fn open_ranks(&self) -> Vec<usize> {
        (0..RANKS).filter(|&rank| self.lives[rank] == Life::Open).collect()
    }

    /// `endings` ranks end meanwhile, of which some die if they `may_die`.
    fn run(&mut self, mut endings: usize, may_die: bool) {
        for left in (1..=20).rev() {
            let open = self.open_ranks();
            let (rank, other) =
                (open[self.random.usize(0..open.len())], self.random.usize(0..RANKS));
            match self.random.u8(0..8) {
                _ if self.random.usize(0..left) < endings => {
                    let is_clean = !may_die || self.random.bool();
                    self.end(rank, is_clean);
                    endings -= 1;
                }
                0..3 => self.send(rank, other),
                3 if self.lives[other] == Life::Open => {
                    self.send(rank, other);
                    self.send(other, rank);
                }
                4 => self.receive(rank, None),
                _ => self.receive(rank, Some(other)),
            }
            self.run_at_random();
        }
        // A rank that was alone may have sent to itself since.
        self.alone.clear();
        self.receive_the_rest();
        self.check_the_end();
    }

    fn check_the_end(&self) {
        assert!(!self.lives.contains(&Life::Closing), "closing hangs");
        let can_talk =
            |a: usize, b: usize| self.lives[b] == Life::Open && self.cut_off != Some(pair(a, b));
        for (rank, purpose, _) in &self.actors {
            let is_hopeful = matches!(purpose, Purpose::Receive(source) if source.is_none_or(|s| can_talk(*rank, s)));
            assert!(is_hopeful, "{purpose:?} hangs on rank {rank}");
        }
        for message in self.messages.iter().filter(|message| can_talk(message.from, message.to)) {
            let has_died = message.is_buffered && self.lives[message.from] == Life::Dead;
            assert!(
                message.is_received == message.has_completed
                    || has_died
                    || self.lives[message.from] != Life::Open && message.is_received,
                "{message:?}"
            );
        }
        for a in self.open_ranks() {
            for b in self.open_ranks().into_iter().filter(|&b| b != a) {
                let kind = |at: usize, of: usize| self.cores[at].transport_kind(PeerId(of as u32));
                let connected =
                    (0..2).filter(|&index| self.networks[index].lock().is_connected(a, b));
                let connected: Vec<_> = connected.map(|index| KINDS[index]).collect();
                assert_eq!(
                    (kind(a, b), &connected[..]),
                    (kind(b, a), kind(a, b).as_slice()),
                    "{a} and {b}"
                );
            }
        }
    }
}

#[test]
fn pairs_that_talk_come_to_one_link_and_the_others_to_none() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, false);
        job.run(0, false);
        for (a, b) in (0..RANKS).flat_map(|b| (0..b).map(move |a| (a, b))) {
            assert_eq!(
                Audit::has_link(&job.cores[a], PeerId(b as u32)),
                job.used.contains(&(a, b))
            );
        }
    });
}

#[test]
fn pair_that_cannot_connect_fails_and_the_others_go_on() {
    for_each_seed(|seed| Job::new(seed, true).run(seed as usize % 3, true));
}

#[test]
fn every_rank_hears_once_of_a_death() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, false);
        job.run(0, false);
        for (rank, _, actor) in std::mem::take(&mut job.actors) {
            actor.cancel(&mut job.cores[rank]);
        }
        let victim = job.random.usize(0..RANKS);
        job.end(victim, false);
        job.run_at_random();
        job.receive_the_rest();
        job.reports.sort_unstable();
        assert_eq!(
            job.reports,
            Vec::from_iter(job.open_ranks().into_iter().map(|rank| (rank, victim)))
        );
    });
}

#[test]
fn ranks_that_close_deliver_their_messages_and_are_not_taken_for_lost() {
    for_each_seed(|seed| Job::new(seed, false).run(1 + seed as usize % (RANKS - 1), false));
}

#[test]
fn rank_that_closes_while_it_greets_spreads_no_false_suspicion() {
    for seed in [1055, 1185, 1595] {
        Job::new(seed, false).run(1 + seed as usize % (RANKS - 1), false);
    }
}

#[test]
fn rank_that_is_slow_to_close_is_not_taken_for_lost_and_passes_on_what_it_knows() {
    for seed in [31503, 42945, 53980, 74003] {
        Job::new(seed, false).run(1 + seed as usize % (RANKS - 1), false);
    }
}

#[test]
fn peer_that_disconnects_after_a_goodbye_is_not_reported_lost() {
    Job::new(2801, false).run(1 + 2801 % (RANKS - 1), false);
}

#[test]
fn rank_is_not_alone_while_its_send_to_itself_is_about_to_leave() {
    Job::new(47609, false).run(RANKS - 1, true);
}

#[test]
fn last_rank_learns_that_it_is_alone() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, false);
        job.run(RANKS - 1, true);
        assert!(job.alone.contains(&job.open_ranks()[0]));
    });
}
