//! How much a busy link gets in flight, and how that passes from one link to another.

use std::time::Duration;

use telpher_rdma::{Access, Config, Hooks, Remote, Rules};

use crate::harness::{Node, Seen, alone, client, config, drive, drive_for, listener, mesh, next};
use crate::{Limit, pinned, receiver_not_ready};

/// Has `from` send full frames to the first node until it is refused, while neither is polled, and then delivers them.
/// Returns the bytes of the bodies that the card had at once.
fn burst(nodes: &mut [Node], from: usize) -> usize {
    let (len, before) = (nodes[from].endpoint.max_body(0), nodes[from].hooks.counts());
    let mut count = 0;
    while nodes[from].endpoint.send(0, [count; 3], len, |body| body.fill(count as u8)) {
        count += 1;
    }
    let posted = nodes[from].hooks.counts().sent_bytes - before.sent_bytes;
    assert!(posted >= count as usize * len, "some frames were only queued");
    for number in 0..count {
        assert!(next(nodes, 0) == Seen::Frame([number; 3], vec![number as u8; len]));
    }
    drive(nodes, |nodes| nodes[from].endpoint.is_drained(0));
    drive_for(Duration::from_millis(20), nodes, |_| false);
    count as usize * len
}

/// Keeps a link busy until it has `bytes` in flight, four times in a row.
#[track_caller]
fn assert_reaches(bytes: usize, nodes: &mut [Node], from: usize) {
    let (not_ready, mut bursts) = (receiver_not_ready(&nodes[0]), Vec::new());
    while bursts.last_chunk::<4>().is_none_or(|last| last.iter().any(|&burst| burst < bytes)) {
        assert!(bursts.len() < 60, "{bursts:?}");
        bursts.push(burst(nodes, from));
    }
    println!("KiB in flight: {:?}", Vec::from_iter(bursts.iter().map(|bytes| bytes >> 10)));
    assert_eq!(receiver_not_ready(&nodes[0]), not_ready);
}

fn two_of(ranks: u32) -> Vec<Node> {
    mesh([config(0, ranks), config(1, ranks)])
}

/// A listener with so many clients, of which each has a pool of its own.
fn served(listener: Config, clients: u32) -> Vec<Node> {
    let mut nodes = vec![Node::open(listener)];
    for number in 1..=clients {
        let contact = nodes[0].endpoint.contact();
        nodes.push_mut(Node::open(client(number))).endpoint.connect(0, contact);
        for index in [0, number as usize] {
            assert_eq!(next(&mut nodes, index), Seen::Connected);
        }
    }
    nodes
}

/// These need more than 8 MiB of locked memory.
mod roomy {
    use super::*;

    #[test]
    fn busy_link_has_a_mebibyte_in_flight_in_a_large_job_and_on_a_default_listener() {
        let _alone = alone();
        for limit in [None, Some(64 << 20)] {
            let _limit = limit.map(Limit::of);
            assert_reaches(1 << 20, &mut two_of(1024), 1);
            assert_reaches(1 << 20, &mut served(listener(), 1), 1);
        }
    }

    #[test]
    fn job_of_ten_thousand_ranks_pins_only_what_its_links_need() {
        let _alone = alone();
        let before = pinned();
        let nodes = &mut two_of(10_000);
        assert!(pinned() - before <= 256 << 10, "{}", pinned() - before);
        assert_reaches(1 << 20, nodes, 1);
    }
}

#[test]
fn busy_link_has_256_kib_in_flight_under_a_limit_of_8_mib() {
    let _alone = alone();
    let _limit = Limit::of(8 << 20);
    for ranks in [2, 8, 64, 1024] {
        assert_reaches(256 << 10, &mut two_of(ranks), 1);
    }
    assert_reaches(256 << 10, &mut served(listener(), 1), 1);
}

/// It lends 40 receive slots, of which one link can take all.
fn small_listener() -> Config {
    Config { pinned_budget: Some(4 << 20), ..listener() }
}

#[test]
fn credits_of_a_link_that_has_gone_idle_go_to_another() {
    let _alone = alone();
    let nodes = &mut served(small_listener(), 2);
    assert_reaches(256 << 10, nodes, 1);
    let registrations = nodes[0].hooks.counts().registrations;
    drive_for(Duration::from_secs(5), nodes, |_| false);
    assert_reaches(256 << 10, nodes, 2);
    assert_eq!(nodes[0].hooks.counts().registrations, registrations);
    assert!(burst(nodes, 1) <= 32 << 10);
}

#[test]
fn busy_links_share_the_credits_and_a_peer_that_has_stopped_blocks_nobody() {
    let _alone = alone();
    let nodes = &mut served(small_listener(), 2);
    assert_reaches(256 << 10, nodes, 2);
    // The last node is not polled, and so surrenders nothing.
    (0..5).for_each(|_| assert!(burst(&mut nodes[..2], 1) >= 16_000));

    let is_fair = |bursts: [usize; 2]| bursts.iter().all(|&bytes| bytes >= 160 << 10);
    let rounds = (0..40).map(|_| [1, 2].map(|from| burst(nodes, from)));
    assert!(rounds.into_iter().any(is_fair));
}

#[test]
fn users_budget_bounds_what_is_pinned_and_refuses_the_links_beyond_it() {
    const BUDGET: usize = 64 << 10;
    let _alone = alone();
    let before = pinned();
    // The two sides of a link share the pool here, since they have one card and one budget.
    let card = Hooks::new(Rules::default());
    let tight = |config| Config { pinned_budget: Some(BUDGET), hooks: card.clone(), ..config };
    let mut nodes = vec![Node::open(tight(listener()))];
    let refusal = (1..10).find_map(|number| {
        let contact = nodes[0].endpoint.contact();
        nodes.push_mut(Node::open(tight(client(number)))).endpoint.connect(0, contact);
        if let Seen::Lost(cause) = next(&mut nodes, number as usize) {
            return Some(cause);
        }
        assert_eq!(next(&mut nodes, 0), Seen::Connected);
        (0..4).for_each(|_| _ = burst(&mut nodes, number as usize));
        None
    });
    assert!(refusal.unwrap().contains("TELPHER_PINNED_BUDGET") && nodes.len() > 2);
    assert!(pinned() - before <= BUDGET);
}

#[test]
fn sixty_four_puts_are_on_the_wire_together_and_share_their_flush_reads() {
    const LEN: usize = 4096;
    let _alone = alone();
    let nodes = &mut two_of(2);
    let target = nodes[1].expose(&[0; 64 * LEN], Access::ReadWrite);
    let (start, before) = (target.region.remote(), nodes[0].hooks.counts());
    for put in 0..64 {
        let to = Remote::at(start, put * LEN);
        assert!(nodes[0].endpoint.write(1, to, LEN, |bytes| bytes.fill(put as u8 + 1)));
        assert!(nodes[0].endpoint.flush(1, start, [put as u64; 2]));
        nodes[0].endpoint.submit();
    }
    // The card takes two reads at once, so neither a fence nor a read holds up a write.
    let posted = nodes[0].hooks.counts();
    assert_eq!((posted.writes - before.writes, posted.reads, posted.fenced), (64, 1, 0));

    for put in 0..64 {
        assert_eq!(next(nodes, 0), Seen::Flushed([put as u64; 2]));
        assert!(target.contents()[put * LEN..][..LEN] == [put as u8 + 1; LEN]);
    }
    assert_eq!(nodes[0].hooks.counts().reads, 2);
}

#[test]
fn flushes_that_wait_are_proved_by_a_later_read_and_end_before_it() {
    let _alone = alone();
    let nodes = &mut two_of(2);
    let target = nodes[1].expose(&[0; 3], Access::ReadWrite);
    let start = target.region.remote();
    for put in 0..3 {
        assert!(nodes[0].endpoint.write(1, start.at(put), 1, |byte| byte[0] = 7));
        assert!(nodes[0].endpoint.flush(1, start, [put as u64; 2]));
    }
    assert!(nodes[0].endpoint.read(1, start, 3, [9; 2]));
    (0..3).for_each(|put| assert_eq!(next(nodes, 0), Seen::Flushed([put; 2])));
    assert_eq!(next(nodes, 0), Seen::Read([9; 2], vec![7; 3]));
    assert_eq!(nodes[0].hooks.counts().reads, 2);
}

#[test]
fn writes_in_place_whose_flush_still_waits_end_with_their_link() {
    let _alone = alone();
    let nodes = &mut two_of(2);
    let (target, source) = (nodes[1].expose(&[0; 8], Access::ReadWrite), nodes[0].lend(&[1; 8]));
    let pages = [telpher_memory::Page { offset: 0, local: source.clone() }];
    for number in 0..3 {
        let (to, write) = (target.region.remote().into(), telpher_memory::Direction::Write);
        assert!(nodes[0].endpoint.transfer(1, to, write, &pages, [number; 2]));
    }
    nodes[0].endpoint.disconnect(1);
    (0..3).for_each(|number| assert_eq!(next(nodes, 0), Seen::Transferred([number; 2], false)));
    drop(pages);
    assert!(source.reclaim().is_ok());
}
