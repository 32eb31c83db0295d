//! Atomics, on a peer's words and on an endpoint's own.

use telpher_rdma::{Access, Atomic, Config, Hooks, Remote, Rules};

use crate::harness::{Node, Seen, alone, config, drive, lost, mesh, next, transfer_every_way};
use crate::{pair, tiny};

/// Two nodes, of which the first has this card.
fn pair_with(rules: Rules) -> Vec<Node> {
    mesh([Config { hooks: Hooks::new(rules), ..config(0, 2) }, config(1, 2)])
}

/// Has rank 0 start an atomic at rank 1. It tries again only once `Room` has been reported.
fn start(nodes: &mut [Node], at: Remote, atomic: Atomic) {
    nodes[0].rooms.clear();
    while !nodes[0].endpoint.atomic(1, at, atomic, [1, 2]) {
        drive(nodes, |nodes| nodes[0].rooms.pop().is_some());
    }
}

#[track_caller]
fn old_value(nodes: &mut [Node], index: usize) -> u64 {
    match next(nodes, index) {
        Seen::Read([1, 2], bytes) => u64::from_ne_bytes(bytes.try_into().unwrap()),
        Seen::OwnAtomic([1, 2], Ok(old)) => old,
        other => panic!("expected an old value, and got {other:?}"),
    }
}

#[track_caller]
fn refusal(nodes: &mut [Node], number: u64) -> String {
    match next(nodes, 0) {
        Seen::OwnAtomic(token, Err(cause)) if token == [number; 2] => cause,
        other => panic!("expected atomic {number} to fail, and got {other:?}"),
    }
}

#[test]
fn atomics_apply_in_order_and_return_old_values_whatever_the_cards_byte_order() {
    const FIRST: u64 = 0x1122_3344_5566_77ff;
    let _alone = alone();
    let steps = [
        (Atomic::Add(1), FIRST),
        (Atomic::CompareAndSwap { expected: FIRST, new: 0 }, FIRST + 1),
        (Atomic::CompareAndSwap { expected: FIRST + 1, new: u64::MAX }, FIRST + 1),
        (Atomic::Add(3), u64::MAX),
    ];
    let words = |middle: u64| [7, middle, 9].map(u64::to_ne_bytes).concat();
    for atomic_result in [|old| old, u64::swap_bytes] {
        let nodes = &mut pair_with(Rules { atomic_result, ..Rules::default() });
        for owner in [1, 0] {
            let target = nodes[owner].expose(&words(FIRST), Access::Atomic);
            let first = target.region.remote();
            let at = Remote { address: first.address + 8, ..first };
            for (atomic, _) in steps {
                match owner {
                    0 => nodes[0].endpoint.own_atomic(at, atomic, [1, 2]),
                    _ => start(nodes, at, atomic),
                }
            }
            steps.iter().for_each(|&(_, old)| assert_eq!(old_value(nodes, 0), old));
            assert_eq!(target.contents(), words(2));
        }
    }
}

#[test]
fn owner_and_peer_with_tiny_queues_fetch_each_value_once() {
    const EACH: u64 = 200;
    let _alone = alone();
    let nodes = &mut mesh([tiny(0, 2), tiny(1, 2)]);
    let word = nodes[1].expose(&[0; 8], Access::Atomic);
    let at = word.region.remote();
    (0..EACH).for_each(|_| nodes[1].endpoint.own_atomic(at, Atomic::Add(1), [1, 2]));
    (0..EACH).for_each(|_| start(nodes, at, Atomic::Add(1)));
    let each = [0, 1].map(|rank| (0..EACH).map(|_| old_value(nodes, rank)).collect::<Vec<_>>());
    assert!(each.iter().all(|fetched| fetched.is_sorted()));
    let mut all = each.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..2 * EACH));
}

#[test]
fn atomic_waits_for_an_earlier_read_and_a_frame_for_the_atomic() {
    let _alone = alone();
    let nodes = &mut pair();
    let word = nodes[1].expose(&[0; 8], Access::Atomic);
    start(nodes, word.region.remote(), Atomic::Add(0));
    assert_eq!((old_value(nodes, 0), nodes[0].hooks.counts().fenced), (0, 0));

    assert!(nodes[0].endpoint.read(1, word.region.remote(), 8, [1, 2]));
    assert!(nodes[0].endpoint.atomic(1, word.region.remote(), Atomic::Add(5), [1, 2]));
    assert!(nodes[0].send(1, [0; 3], &[]));
    assert_eq!(next(nodes, 1), Seen::Frame([0; 3], vec![]));
    assert_eq!(word.contents(), 5u64.to_ne_bytes());
    assert_eq!([old_value(nodes, 0), old_value(nodes, 0)], [0, 0]);
    assert!(nodes[0].send(1, [0; 3], &[]));
    next(nodes, 1);
    // Soft-RoCE would keep the order anyway, so look at what was asked of it.
    assert_eq!(nodes[0].hooks.counts().fenced, 2);
}

#[test]
fn atomic_on_memory_that_does_not_allow_it_ends_the_link() {
    let _alone = alone();
    let nodes = &mut pair();
    let word = nodes[1].expose(&[0; 8], Access::ReadWrite);
    start(nodes, word.region.remote(), Atomic::Add(1));
    let cause = lost(nodes, 0);
    assert!(cause.contains("not exposed"), "{cause}");
    assert_eq!(word.contents(), [0; 8]);
}

#[test]
fn failed_own_atomic_fails_those_after_it_and_harms_no_link() {
    let _alone = alone();
    let nodes = &mut pair();
    let [good, bad] = [Access::Atomic, Access::Read].map(|access| nodes[0].expose(&[0; 8], access));
    for (number, word) in (0..).zip([&good, &bad, &good]) {
        nodes[0].endpoint.own_atomic(word.region.remote(), Atomic::Add(1), [number; 2]);
    }
    assert_eq!(next(nodes, 0), Seen::OwnAtomic([0; 2], Ok(0)));
    let cause = refusal(nodes, 1);
    assert!(
        cause.starts_with("cannot do atomics through") && refusal(nodes, 2) == cause,
        "{cause}"
    );
    nodes[0].endpoint.own_atomic(good.region.remote(), Atomic::Add(1), [3; 2]);
    assert_eq!(refusal(nodes, 3), cause);
    assert!(!nodes[0].endpoint.has_atomics() && good.contents() == 1u64.to_ne_bytes());
    transfer_every_way(nodes, 100);
}

#[test]
fn card_with_no_atomics_or_wrong_ones_does_all_else_and_says_why_it_does_none() {
    let _alone = alone();
    for (rules, reason) in [
        (Rules { has_atomics: false, ..Rules::default() }, "the device has none"),
        (Rules { atomic_result: |old| old.rotate_left(32), ..Rules::default() }, "byte order"),
    ] {
        let nodes = &mut pair_with(rules);
        assert_eq!(nodes[0].endpoint.has_atomics(), rules.has_atomics);
        let words = [0, 1].map(|rank| nodes[rank].expose(&[0; 8], Access::Atomic));
        nodes[0].endpoint.own_atomic(words[0].region.remote(), Atomic::Add(1), [0; 2]);
        assert!(refusal(nodes, 0).contains(reason) && !nodes[0].endpoint.has_atomics());
        transfer_every_way(nodes, 100);

        assert!(!nodes[0].endpoint.atomic(1, words[1].region.remote(), Atomic::Add(1), [0; 2]));
        assert!(lost(nodes, 0).contains(reason));
        assert!(words.iter().all(|word| word.contents() == [0; 8]));
    }
}

#[test]
fn atomic_that_waits_for_a_trial_that_fails_is_released() {
    let _alone = alone();
    let nodes = &mut pair_with(Rules { atomic_result: |_| 0, ..Rules::default() });
    assert!(!nodes[0].endpoint.atomic(1, Remote::default(), Atomic::Add(1), [0; 2]));
    drive(nodes, |nodes| nodes[0].rooms == [1]);
    assert!(!nodes[0].endpoint.atomic(1, Remote::default(), Atomic::Add(1), [0; 2]));
    assert!(lost(nodes, 0).contains("byte order"));
}
