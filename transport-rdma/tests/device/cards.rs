//! What cards and fabrics need and soft-RoCE does not, with the hooks in their place.

use std::sync::Arc;
use std::time::Duration;

use telpher_rdma::{Access, Anonymous, Atomic, Config, Hooks, Marking, Rules};

use crate::harness::{Node, Seen, alone, config, lost, mesh, next, transfer_every_way};
use crate::tiny;

fn with(rules: Rules, config: Config) -> Config {
    Config { hooks: Hooks::new(rules), ..config }
}

#[test]
fn loopback_has_a_global_route_header_on_an_infiniband_port_that_requires_one() {
    let _alone = alone();
    let rules = Rules { requires_grh: true, ..Rules::default() };
    let nodes = &mut [Node::open(with(rules, config(0, 2)))];
    let word = nodes[0].expose(&5u64.to_ne_bytes(), Access::Atomic);
    nodes[0].endpoint.own_atomic(word.region.remote(), Atomic::Add(1), [0; 2]);
    assert_eq!(next(nodes, 0), Seen::OwnAtomic([0; 2], Ok(5)));
}

#[test]
fn each_side_marks_its_own_packets_and_one_that_does_not_follows_the_side_that_connects() {
    let _alone = alone();
    let marked = |rank, class, level| Config {
        marking: Marking { traffic_class: class, service_level: level },
        ..config(rank, 2)
    };
    let applied =
        |node: &Node| (node.hooks.applied().traffic_class, node.hooks.applied().service_level);
    let nodes = &mut mesh([marked(0, Some(104), Some(3)), marked(1, Some(32), Some(5))]);
    assert_eq!([&nodes[0], &nodes[1]].map(applied), [(104, 3), (32, 5)]);
    transfer_every_way(nodes, 100);

    let nodes = mesh([marked(0, None, None), marked(1, Some(106), None)]);
    assert_eq!([&nodes[0], &nodes[1]].map(applied), [(106, 0); 2]);
}

#[test]
fn cards_of_one_vendor_agree_on_the_options_that_both_have_and_others_on_none() {
    let _alone = alone();
    for (cards, agreed) in [
        ([Some((0x15b3, 0b0110)), Some((0x15b3, 0b1100))], [Some(0b0100); 2]),
        ([Some((0x15b3, 0b0110)), Some((0x14e4, 0b0110))], [Some(0); 2]),
        ([None, Some((0x15b3, 0b0110))], [None, Some(0)]),
        ([Some((0x15b3, 0b0110)), None], [Some(0), None]),
    ] {
        let card = |rank: u32| Rules { ece: cards[rank as usize], ..Rules::default() };
        let nodes = mesh([0, 1].map(|rank| with(card(rank), config(rank, 2))));
        assert_eq!([0, 1].map(|rank| nodes[rank].hooks.applied().ece_options), agreed);
    }
}

#[test]
fn memory_has_relaxed_ordering_unless_a_peer_could_write_it() {
    let _alone = alone();
    for has_windows in [true, false] {
        let rules = Rules { has_windows, ..Rules::default() };
        let nodes = mesh([with(rules, config(0, 2)), config(1, 2)]);
        let counts = || nodes[0].hooks.counts();
        assert_eq!(counts().registrations - counts().relaxed, 1, "all but the loopback's word");
        for access in [Access::Local, Access::Read, Access::ReadWrite, Access::Atomic] {
            let (before, memory) = (counts().relaxed, Arc::new(Anonymous::new(1).unwrap()));
            nodes[0].endpoint.device().register(memory, access).unwrap();
            let is_safe = !has_windows && matches!(access, Access::Local | Access::Read);
            assert_eq!(counts().relaxed - before, usize::from(is_safe), "{access:?}");
        }
    }
}

#[test]
fn links_go_on_being_made_when_a_completion_queue_is_full() {
    let _alone = alone();
    // A tiny link takes nine entries.
    let rules = Rules { completions: 20, ..Rules::default() };
    let nodes = &mut mesh((0..6).map(|rank| with(rules, tiny(rank, 6))));
    for from in 1..6 {
        assert!(nodes[from].send(0, [from as u64; 3], &[]));
        assert_eq!(next(nodes, 0), Seen::Frame([from as u64; 3], vec![]));
    }
}

#[test]
fn query_for_a_path_is_repeated_until_the_attempt_times_out() {
    let _alone = alone();
    let losing = |lost_routes| with(Rules { lost_routes, ..Rules::default() }, config(1, 2));
    transfer_every_way(&mut mesh([config(0, 2), losing(3)]), 100);

    let hasty = Config { connect_timeout: Duration::from_secs(1), ..losing(usize::MAX) };
    let nodes = &mut [Node::open(config(0, 2)), Node::open(hasty)];
    let contact = nodes[0].endpoint.contact();
    nodes[1].endpoint.connect(0, contact);
    let cause = lost(nodes, 1);
    assert!(cause.contains("queries for a path unanswered"), "{cause}");
}

/// Soft-RoCE has an interrupt for each CPU.
#[test]
fn ranks_of_a_host_take_different_interrupts() {
    let _alone = alone();
    let placed = |rank| Config { host_cpus: vec![vec![0]; rank as usize + 1], ..config(rank, 2) };
    let nodes = mesh([0, 1].map(placed));
    assert_eq!([0, 1].map(|rank| nodes[rank].hooks.applied().vector), [0, 1]);
}
