//! What takes more than one component, but no random simulation.

use super::*;
use crate::protocol::tests::actor::{descriptor, locked};
use crate::protocol::tests::network::{Capability, Network, expose, expose_unshared};
use crate::protocol::wire::CollectiveTag;

const FLOOD: usize = 500;

fn pair() -> (Network, Vec<Core>) {
    let network = Network::new(2, 8);
    let cores = network.cores(Capability::Frames, &Settings::default());
    (network, cores)
}

/// Passes one frame each path.
fn exchange(network: &Network, cores: &mut [Core]) {
    for (from, to) in [(0, 1), (1, 0)] {
        network.lock().deliver(from, to);
        cores.iter_mut().for_each(|core| _ = locked(core, |core| core.poll(&mut ())));
    }
}

fn send(core: &mut Core) {
    let waiter = core.waiters().add().into();
    core.post_send(descriptor(1, 0, 0), &&[0u8; 0][..], waiter);
}

fn request(core: &mut Core) {
    let waiter = core.waiters().add().into();
    core.post_flush(PeerId(1), waiter);
}

/// Has rank 0 queue so many messages and requests. Returns how many of each rank 1 has had after 50 frames.
fn arrivals(messages: usize, requests: usize) -> (usize, usize) {
    let (network, mut cores) = pair();
    // The flood comes first, and fills the link.
    let mut kinds = [(messages, send as fn(&mut Core)), (requests, request)];
    kinds.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    for (count, start) in kinds {
        (0..count).for_each(|_| locked(&mut cores[0], start));
    }
    (0..50).for_each(|_| exchange(&network, &mut cores));
    (
        cores[1].stats(PeerId(0)).messages_received as usize,
        requests - cores[0].origin.pending().count(),
    )
}

#[test]
fn request_does_not_wait_for_a_flood_of_messages() {
    assert!(matches!(arrivals(FLOOD, 1), (..FLOOD, 1)));
}

#[test]
fn message_does_not_wait_for_a_flood_of_requests() {
    assert!(matches!(arrivals(1, FLOOD), (1, ..FLOOD)));
}

#[test]
fn message_leaves_even_if_the_work_budget_has_gone_to_other_work() {
    let (_, mut cores) = pair();
    for sent in 1..=3 {
        locked(&mut cores[0], |core| {
            send(core);
            core.cx.budget.spend_bytes(1 << 20);
        });
        assert_eq!(cores[0].stats(PeerId(1)).messages_sent, sent);
    }
}

#[test]
fn abort_releases_a_part_that_is_being_shared_and_keeps_another_from_being_so() {
    let ((network, mut cores), making) = (pair(), CollectiveTag::numbered(5));
    let [shared, unshared] = [(); 2].map(|()| expose_unshared(&mut cores[0], 8).0);
    cores[0].share_part(shared, ContextId::WORLD, making).unwrap();
    locked(&mut cores[1], |core| core.abort_collectives(ContextId::WORLD, making, &Error::Closed));
    exchange(&network, &mut cores);
    let result = cores[0].share_part(unshared, ContextId::WORLD, making);
    assert!(matches!(result, Err(Error::CollectiveAbandoned { rank: 1 })));
    cores[0].release_parts_of(PeerId(0));
    assert!(!cores[0].receiver.has_context(ContextId::notifications(shared)));
}

#[test]
fn id_of_a_part_is_not_used_again_when_its_context_is() {
    let core = &mut pair().1[0];
    let [kept, freed] = [(); 2].map(|()| expose(core, 8).0);
    core.free_part(freed);
    core.target = RmaTarget::new(kept.0 + (1 << 30) - 1);
    let (next, _) = expose(core, 8);
    assert!(ContextId::notifications(freed) == ContextId::notifications(next) && freed != next);
}

#[test]
fn thousands_of_ranks_that_time_out_in_one_tick_need_no_deep_stack() {
    let run = || {
        let (ranks, own) = (5000, Network::new(1, 8).port(0, Capability::Frames));
        let directory = Directory { me: PeerId(0), ranks, columns: Vec::new() };
        let core = &mut Core::new(vec![own], directory, &Settings::default());
        locked(core, |core| (1..ranks).for_each(|rank| core.connect(PeerId(rank))));
        while core.has_work() || core.needs_ticks() {
            locked(core, Core::tick);
        }
        assert!((1..ranks).all(|rank| core.check_open(PeerId(rank)).is_err()));
    };
    std::thread::Builder::new().stack_size(128 << 10).spawn(run).unwrap().join().unwrap();
}
