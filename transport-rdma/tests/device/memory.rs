//! The locked-memory limit, reused addresses and child processes.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::process::{Pid, WaitOptions, waitpid};
use telpher_memory::{GrantId, RemoteMemory};
use telpher_rdma::{Access, Anonymous, Atomic, Error, Memory};

use crate::harness::{
    Node, Seen, alone, config, contents, drive, mesh, next, pattern, transfer_every_way,
};
use crate::{Limit, pair, pinned};

fn register(node: &Node, len: usize) -> telpher_rdma::Result<telpher_rdma::MemoryRegion> {
    node.endpoint.device().register(Arc::new(Anonymous::new(len)?), Access::ReadWrite)
}

/// Registers all that the node is allowed to.
fn register_the_rest(node: &Node) -> Vec<telpher_rdma::MemoryRegion> {
    (12..24).rev().filter_map(|shift| register(node, 1 << shift).ok()).collect()
}

#[test]
fn limit_of_zero_is_one_error_that_names_the_limit_and_the_need() {
    let _alone = alone();
    let _limit = Limit::of(0);
    assert_eq!(
        Node::try_open(config(0, 2)).err().unwrap().to_string(),
        "cannot register 12 KiB for RDMA: the locked-memory limit is 0 bytes \
         (raise it with `ulimit -l`)"
    );
}

#[test]
fn links_shrink_to_fit_a_small_limit() {
    let _alone = alone();
    let _limit = Limit::of(64 << 10);
    let nodes = &mut pair();
    let most = nodes[0].endpoint.max_body(1);
    for seed in 0..200 {
        drive(nodes, |nodes| nodes[0].send(1, [seed; 3], &pattern(seed, most)));
    }
    (0..200)
        .for_each(|seed| assert!(next(nodes, 1) == Seen::Frame([seed; 3], pattern(seed, most))));
}

#[test]
fn link_shrinks_to_fit_what_is_left_and_the_peer_keeps_to_its_slots() {
    let _alone = alone();
    let nodes = &mut [Node::open(config(0, 2)), Node::open(config(1, 2))];
    let (contact, longest) = (nodes[0].endpoint.contact(), nodes[0].endpoint.max_body(1));
    nodes[1].endpoint.connect(0, contact);
    let limit = Limit::of((pinned() + (20 << 10)) as u64);
    assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected, Seen::Connected]);
    drop(limit);
    assert_eq!([nodes[0].endpoint.max_body(1), nodes[1].endpoint.max_body(0)], [4064; 2]);
    assert!(longest > 4064);
    transfer_every_way(nodes, 100_000);
}

#[test]
fn windows_cannot_take_the_room_of_links_that_are_yet_to_be_made() {
    let _alone = alone();
    let _limit = Limit::of(8 << 20);
    let nodes = &mut [Node::open(config(0, 8)), Node::open(config(1, 8))];
    let _windows = register_the_rest(&nodes[0]);
    // A card needs 60 KiB for each end of a link with slots of 8 KiB.
    assert!((14 * (60 << 10)..1 << 20).contains(&((8 << 20) - pinned())), "{}", pinned());
    let contact = nodes[0].endpoint.contact();
    nodes[1].endpoint.connect(0, contact);
    assert_eq!([next(nodes, 0), next(nodes, 1)], [Seen::Connected, Seen::Connected]);
    assert!(nodes[0].endpoint.max_body(1) > 8000);
}

#[test]
fn loopback_registers_nothing_at_its_first_use() {
    let _alone = alone();
    let nodes = &mut [Node::open(config(0, 2))];
    let word = nodes[0].expose(&[0; 8], Access::Atomic);
    let _limit = Limit::of(pinned() as u64);
    nodes[0].endpoint.own_atomic(word.region.remote(), Atomic::Add(1), [0; 2]);
    assert_eq!(next(nodes, 0), Seen::OwnAtomic([0; 2], Ok(0)));
}

#[test]
fn registration_over_the_limit_says_so_and_harms_nothing() {
    let _alone = alone();
    let _limit = Limit::of(8 << 20);
    let nodes = &mut pair();
    assert_eq!(
        register(&nodes[0], 64 << 20).unwrap_err().to_string(),
        "cannot register 64 MiB for RDMA: the locked-memory limit is 8 MiB \
         (raise it with `ulimit -l`)"
    );
    let error = register(&nodes[0], 8 << 20).unwrap_err();
    assert!(matches!(error, Error::LockedMemory { pinned: 1.., .. }), "{error}");
    transfer_every_way(nodes, 100);
}

#[test]
fn memory_mapped_again_at_the_same_address_is_read_afresh() {
    let _alone = alone();
    let nodes = &mut pair();
    let (mut last, mut reuses) = (None, 0);
    for round in 0..1000 {
        let bytes = pattern(round, 8 << 10);
        let source = nodes[1].expose(&bytes, Access::Read);
        let from = source.region.remote();
        reuses += usize::from(last.replace(from.address) == Some(from.address));
        drive(nodes, |nodes| nodes[0].endpoint.read(1, from, bytes.len(), [round, 0]));
        assert!(next(nodes, 0) == Seen::Read([round, 0], bytes));
    }
    assert!(reuses > 500, "the address was reused only {reuses} times");
}

#[test]
fn children_forked_during_a_transfer_harm_nothing_and_inherit_no_descriptor() {
    const LEN: usize = 640 << 10;
    let _alone = alone();
    let descriptors_of_a_child = || {
        let mut command = Command::new("ls");
        // SAFETY: the closure does nothing. Having one makes this a real `fork`.
        unsafe { command.arg("/proc/self/fd").pre_exec(|| Ok(())) };
        let output = command.output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    let inherited = descriptors_of_a_child();
    let nodes = &mut mesh([config(0, 2), config(1, 2)]);
    let source = nodes[1].expose(&vec![0; LEN], Access::Read);
    let target = nodes[0].lend(&vec![0; LEN]);
    for round in 0..100 {
        // Were the pages copied on write after a fork, this would part them from the device's.
        let bytes = pattern(round, LEN);
        // SAFETY: the pages are this long, and no read of them is in flight.
        unsafe { source.memory.bytes().cast::<u8>().copy_from(bytes.as_ptr(), LEN) };
        let from = source.region.remote();
        drive(nodes, |nodes| nodes[0].read_into(1, from, &target, [0; 2]));
        assert_eq!(descriptors_of_a_child(), inherited);
        assert_eq!(next(nodes, 0), Seen::Transferred([0; 2], true));
        assert!(contents(&target) == bytes);
    }
}

#[test]
fn forked_child_that_drops_everything_leaves_its_parents_links_and_regions_alone() {
    let _alone = alone();
    let mut nodes = pair();
    let source = nodes[1].expose(b"still here", Access::Read);
    let granted = nodes[1].lend(b"this too");
    assert!(nodes[1].endpoint.grant(0, GrantId(1), &granted));
    drive(&mut nodes, |nodes| nodes[0].endpoint.key_of(1, GrantId(1)).is_some());
    // SAFETY: the child takes no lock but the allocator's, which the C library keeps usable.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        drop((nodes, source, granted));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(0) }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert!(nodes[0].endpoint.read(1, source.region.remote(), 10, [0; 2]));
    assert_eq!(next(&mut nodes, 0), Seen::Read([0; 2], b"still here".into()));
    let at = RemoteMemory::Granted(GrantId(1), 0);
    drive(&mut nodes, |nodes| nodes[0].endpoint.read(1, at, 8, [0; 2]));
    assert_eq!(next(&mut nodes, 0), Seen::Read([0; 2], b"this too".into()));
    transfer_every_way(&mut nodes, 100_000);
}
