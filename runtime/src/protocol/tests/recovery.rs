//! Ranks that agree, shrink and revoke while others die, close or lose a link, at any step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;

use super::actor::locked;
use super::network::{Capability, Network};
use super::{for_each_seed, for_seeds};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::protocol::{
    Agreed, AgreementCall, AgreementRequest, Audit, CollectiveTag, ContextId, Core, Group, Member,
    OpId, WaiterId,
};
use crate::transport::directory::Directory;
use crate::{Error, Result};

/// Each rank makes these calls, on the last communicator that it has got.
const CALLS: [AgreementCall; 4] =
    [AgreementCall::Agree, AgreementCall::Shrink, AgreementCall::Shrink, AgreementCall::Agree];

struct Rank {
    core: Core,
    is_running: bool,
    /// It has died, closed or been left out.
    has_left: bool,
    group: Arc<Group>,
    /// The calls that it has made.
    calls: usize,
    waiting: Option<(OpId, WaiterId)>,
}

/// What the ranks that have finished one call must have in common.
#[derive(Debug, PartialEq)]
struct Shared {
    flags: u64,
    missing: Vec<usize>,
    members: Option<(Vec<Member>, Vec<u32>)>,
}

struct Job {
    random: Rng,
    network: Network,
    ranks: Vec<Rank>,
    results: BTreeMap<usize, Shared>,
    /// For each call, the ranks that its callers knew to be dead.
    known: [BTreeSet<usize>; CALLS.len()],
    is_cut: bool,
    /// How many ranks have died in the middle of a call.
    deaths_in_calls: usize,
}

impl Job {
    fn new(seed: u64, least: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let size = random.usize(least..=9);
        let network = Network::new(size, random.usize(1..4));
        network.lock().max_body = random.usize(64..128);
        let settings = Settings { near_wrap: true, ..Settings::default() };
        let rank = |rank| {
            let directory = Directory::local(PeerId(rank as u32), size as u32);
            let core =
                Core::new(vec![network.port(rank, Capability::Frames)], directory, &settings);
            let group = core.world();
            Rank { core, is_running: true, has_left: false, group, calls: 0, waiting: None }
        };
        let (ranks, (results, known)) = ((0..size).map(rank).collect(), Default::default());
        let mut job =
            Self { random, network, ranks, results, known, is_cut: false, deaths_in_calls: 0 };
        job.settle(false);
        job
    }

    fn survivors(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| !self.ranks[rank].has_left).collect()
    }

    /// Makes a rank's next call, or takes the result of its last. Returns whether it did either.
    fn act(&mut self, me: usize) -> bool {
        let Rank { core, has_left: false, group, calls, waiting, .. } = &mut self.ranks[me] else {
            return false;
        };
        if let Some((id, waiter)) = *waiting {
            let Some(result) = locked(core, |core| core.step_agreement(id)) else { return false };
            core.waiters().remove(waiter);
            *waiting = None;
            self.on_result(me, result);
            return true;
        }
        let Some(&call) = CALLS.get(*calls) else { return false };
        let peers = group.members().map(|member| member.peer);
        self.known[*calls]
            .extend(peers.filter(|&it| core.check_open(it).is_err()).map(PeerId::index));
        let (parent, flags, host) = (group.clone(), !(1 << me), me as u32 / 2);
        let request = AgreementRequest { call, parent, subset: None, flags, host };
        let waiter = core.waiters().add();
        *waiting =
            Some((locked(core, |core| core.start_agreement(request, waiter.into())), waiter));
        *calls += 1;
        true
    }

    fn on_result(&mut self, me: usize, result: Result<Agreed>) {
        let Agreed { flags, missing, communicator } = match result {
            Err(Error::PeerLost { rank, .. }) if rank == me && self.is_cut => {
                return self.close(me);
            }
            result => result.unwrap(),
        };
        let (call, old) = (self.ranks[me].calls - 1, self.ranks[me].group.clone());
        let missing: Vec<_> = missing.into_iter().map(|it| old.member(it).peer.index()).collect();
        for rank in old.members().map(|member| member.peer.index()) {
            let (is_missing, is_counted) = (missing.contains(&rank), flags >> rank & 1 == 0);
            assert!(is_missing || is_counted, "rank {rank} is neither counted nor missing");
            assert!(!is_counted || self.ranks[rank].calls > call, "rank {rank} made no call");
            assert!(!is_missing || self.ranks[rank].has_left || self.is_cut, "rank {rank} lives");
            let member = communicator.as_ref().map(|it| it.0.rank_of(PeerId(rank as u32)));
            assert!(member.is_none_or(|member| member.is_none() == is_missing));
        }
        let members = communicator.as_ref().map(|it| (it.0.members().collect(), it.1.clone()));
        let ours = Shared { flags, missing, members };
        // Ranks that have died or closed since must have had the same result too.
        match self.results.get(&call) {
            Some(first) => assert_eq!(*first, ours, "call {call} on rank {me}"),
            None => _ = self.results.insert(call, ours),
        }
        if let Some((group, _)) = communicator {
            self.ranks[me].group = group;
            let context = old.member(old.rank_of(PeerId(me as u32)).unwrap()).context;
            if context != ContextId::WORLD {
                locked(&mut self.ranks[me].core, |core| core.leave_communicator(context, None));
            }
        }
    }

    /// What the rank has not yet given to the network is lost with it.
    fn kill(&mut self, rank: usize) {
        self.deaths_in_calls += usize::from(self.ranks[rank].waiting.is_some());
        (self.ranks[rank].is_running, self.ranks[rank].has_left) = (false, true);
        self.network.lock().remove(rank);
    }

    fn close(&mut self, rank: usize) {
        self.ranks[rank].has_left = true;
        locked(&mut self.ranks[rank].core, |core| core.close(&Error::Closed));
    }

    fn drive(&mut self, rank: usize) -> bool {
        let Rank { core, is_running: is_running @ true, .. } = &mut self.ranks[rank] else {
            return false;
        };
        let any = locked(core, |core| core.has_work() | core.poll(&mut ()));
        if locked(core, Core::advance_close) {
            *is_running = false;
            self.network.lock().remove(rank);
            return true;
        }
        any || core.has_work()
    }

    fn run_at_random(&mut self) {
        let size = self.ranks.len();
        for _ in 0..self.random.usize(0..40 * size * size) {
            let (rank, other) = (self.random.usize(0..size), self.random.usize(0..size));
            match self.random.usize(0..size + 2) {
                0 => _ = self.drive(rank),
                1 => _ = self.act(rank),
                _ => _ = self.network.lock().deliver(rank, other),
            }
        }
    }

    /// Runs until nothing more can happen. Time passes only while nothing else does.
    fn settle(&mut self, makes_calls: bool) {
        loop {
            let mut any = false;
            for rank in 0..self.ranks.len() {
                (0..self.ranks.len()).for_each(|to| any |= self.network.lock().deliver(rank, to));
                any |= self.drive(rank) | (makes_calls && self.act(rank));
            }
            for Rank { core, is_running, .. } in
                self.ranks.iter_mut().filter(|_| !any).collect::<Vec<_>>()
            {
                if *is_running && core.needs_ticks() {
                    locked(core, Core::tick);
                    any = true;
                }
            }
            if !any {
                return;
            }
        }
    }

    /// Ends up to `count` ranks, one at a time, and leaves at least one. Half are the root at that time.
    fn end_ranks(&mut self, count: usize, may_close: bool) {
        for _ in 0..count {
            self.run_at_random();
            let live @ [lowest, _, ..] = &self.survivors()[..] else { return };
            let victim =
                if self.random.bool() { *lowest } else { live[self.random.usize(0..live.len())] };
            if may_close && self.random.u8(0..4) == 0 {
                self.close(victim)
            } else {
                self.kill(victim)
            }
        }
    }

    fn finish(&mut self) {
        self.run_at_random();
        self.settle(true);
        for me in self.survivors() {
            let Rank { core, calls, waiting, group, .. } = &self.ranks[me];
            let context = group.member(group.rank_of(PeerId(me as u32)).unwrap()).context;
            if let Err(
                Error::CollectiveAbandoned { rank }
                | Error::PeerClosed { rank, .. }
                | Error::PeerLost { rank, .. },
            ) = core.check_collective(context, CollectiveTag::numbered(1), |_| true)
            {
                assert!(group.rank_of(PeerId(rank as u32)).is_some(), "rank {rank} is no member");
            }
            assert!(*calls == CALLS.len() && waiting.is_none(), "{}", core.hang_report());
            assert_eq!(Audit::of(core).records, 0, "rank {me}");
        }
    }
}

#[test]
fn survivors_get_the_same_value_and_the_same_members_whoever_dies_meanwhile() {
    let (mut seeds, mut deaths_in_calls) = (0, 0);
    for_seeds(10_000, |seed| {
        let mut job = Job::new(seed, 2);
        job.end_ranks(1 + seed as usize % 4, true);
        job.finish();
        (seeds, deaths_in_calls) = (seeds + 1, deaths_in_calls + job.deaths_in_calls);
    });
    assert!(seeds < 100 || deaths_in_calls > seeds, "{deaths_in_calls} deaths during calls");
}

#[test]
fn death_that_one_caller_knows_of_is_in_the_result() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, 2);
        job.end_ranks(1, false);
        job.finish();
        for (call, Shared { missing, .. }) in &job.results {
            assert!(job.known[*call].iter().all(|rank| missing.contains(rank)), "call {call}");
        }
    });
}

#[test]
fn link_that_fails_between_live_ranks_leaves_out_no_others_and_hangs_nobody() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, 4);
        let size = job.ranks.len();
        let first = job.random.usize(0..size);
        let pair = [first, (first + job.random.usize(1..size)) % size];
        job.run_at_random();
        job.network.lock().sever(pair);
        job.is_cut = true;
        job.finish();
        assert!((0..size).all(|rank| pair.contains(&rank) || !job.ranks[rank].has_left));
    });
}

#[test]
fn rank_that_drops_its_future_still_does_its_part_and_keeps_nothing() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, 2);
        job.run_at_random();
        let quitter = job.random.usize(0..job.ranks.len());
        let Rank { core, waiting, calls, has_left, group, .. } = &mut job.ranks[quitter];
        let Some((id, waiter)) = waiting.take() else { return };
        locked(core, |core| core.cancel_agreement(id));
        core.waiters().remove(waiter);
        let (last, context) = (*calls - 1, group.member(quitter).context);
        locked(core, |core| core.leave_communicator(context, None));
        *has_left = true;
        job.finish();
        assert!(job.results[&last].missing.is_empty());
        assert!(job.results.get(&(last + 1)).is_none_or(|next| next.missing == [quitter]));
        assert_eq!(Audit::of(&job.ranks[quitter].core).records, 0);
    });
}

#[test]
fn revocation_that_one_survivor_has_heard_of_reaches_all() {
    for_each_seed(|seed| {
        let mut job = Job::new(seed, 2);
        job.ranks.iter_mut().for_each(|rank| rank.calls = CALLS.len());
        job.end_ranks(seed as usize % 3, false);
        let (world, revoker) =
            (job.ranks[0].group.clone(), job.random.choice(job.survivors()).unwrap());
        locked(&mut job.ranks[revoker].core, |core| core.revoke_communicator(&world));
        job.end_ranks(seed as usize % 4, false);
        job.finish();
        let heard = job.survivors().into_iter().map(|rank| job.ranks[rank].core.is_revoked(&world));
        let heard = BTreeSet::from_iter(heard);
        assert!(heard.len() == 1 && (heard.contains(&true) || job.ranks[revoker].has_left));
    });
}
