//! Writes and reads.

use telpher_rdma::{Access, Config, Hooks, Remote, Rules};

use crate::harness::{Seen, alone, config, drive, lost, mesh, next, pattern, transfer_every_way};
use crate::{pair, tiny};

#[test]
fn bytes_of_every_size_are_sent_written_and_read() {
    let _alone = alone();
    for mut nodes in [pair(), mesh([tiny(0, 2), tiny(1, 2)])] {
        // The longest read takes more requests than a tiny send queue holds.
        for len in [1, 60, 61, 4097, 256 << 10, (256 << 10) + 1, 3 << 19] {
            transfer_every_way(&mut nodes, len);
        }
    }
}

#[test]
fn sides_with_different_read_depths_use_the_smaller() {
    let _alone = alone();
    for depths in [[1, 16], [16, 1]] {
        let nodes = &mut mesh((0..2).map(|rank| {
            let rules = Rules { read_depth: depths[rank as usize], ..Rules::default() };
            Config { hooks: Hooks::new(rules), ..config(rank, 2) }
        }));
        let source = nodes[1].expose(b"abc", Access::Read);
        for number in 0..40 {
            drive(nodes, |nodes| nodes[0].endpoint.read(1, source.region.remote(), 3, [number, 0]));
        }
        (0..40)
            .for_each(|number| assert_eq!(next(nodes, 0), Seen::Read([number, 0], b"abc".into())));
    }
}

#[test]
fn run_of_writes_is_posted_as_one_chain_and_a_frame_does_not_overtake_it() {
    let _alone = alone();
    let nodes = &mut pair();
    let target = nodes[1].expose(&[0; 8], Access::ReadWrite);
    let (start, before) = (target.region.remote(), nodes[0].hooks.counts());
    for offset in 0..8 {
        let to = Remote { address: start.address + offset, ..start };
        assert!(nodes[0].endpoint.write(1, to, 1, |byte| byte[0] = offset as u8 + 1));
    }
    assert!(nodes[0].send(1, [0; 3], &[]));
    nodes[0].endpoint.submit();
    let after = nodes[0].hooks.counts();
    assert_eq!((after.doorbells - before.doorbells, after.requests - before.requests), (1, 9));
    assert_eq!(next(nodes, 1), Seen::Frame([0; 3], vec![]));
    assert_eq!(target.contents(), [1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn write_waits_for_an_earlier_read() {
    let _alone = alone();
    let nodes = &mut pair();
    let target = nodes[1].expose(b"old", Access::ReadWrite);
    assert!(nodes[0].endpoint.read(1, target.region.remote(), 3, [0; 2]));
    assert!(nodes[0].endpoint.write(1, target.region.remote(), 3, |to| to.copy_from_slice(b"new")));
    assert_eq!(next(nodes, 0), Seen::Read([0; 2], b"old".into()));
    // Soft-RoCE would keep the order anyway, so look at what was asked of it.
    assert_eq!(nodes[0].hooks.counts().fenced, 1);
}

#[test]
fn write_to_memory_that_is_only_readable_ends_the_link_on_both_sides() {
    let _alone = alone();
    let nodes = &mut pair();
    let target = nodes[1].expose(b"kept", Access::Read);
    assert!(nodes[0].endpoint.write(1, target.region.remote(), 4, |to| to.fill(0)));
    let cause = lost(nodes, 0);
    assert!(cause.contains("not exposed"), "{cause}");
    lost(nodes, 1);
    assert_eq!(target.contents(), b"kept");
}

#[test]
fn span_is_given_back_when_a_read_into_it_fails_or_is_cut_off() {
    let _alone = alone();
    for disconnects in [false, true] {
        let nodes = &mut pair();
        let source = nodes[1].expose(&pattern(0, 1 << 20), Access::Read);
        let target = nodes[0].lend(&vec![0; 2 << 20]);
        // The second half is out of bounds, so the read cannot complete.
        let from = source.region.remote();
        assert!(nodes[0].read_into(1, from, &target, [9, 9]));
        nodes[0].endpoint.submit();
        let target = target.reclaim().unwrap_err();
        if disconnects {
            nodes[0].endpoint.disconnect(1);
        }
        assert_eq!(next(nodes, 0), Seen::Transferred([9, 9], false));
        assert!(target.reclaim().is_ok());
        lost(nodes, 1);
        while nodes[0].poll() {}
        assert_eq!(nodes[0].seen.len(), usize::from(!disconnects), "{:?}", nodes[0].seen);
    }
}
