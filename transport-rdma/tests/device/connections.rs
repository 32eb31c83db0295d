//! What a process's listeners and clients share.

use std::sync::Arc;
use std::time::Duration;

use telpher_rdma::{Access, Anonymous, Config, Hooks, Rules};

use crate::harness::{Node, Seen, alone, client, config, drive, drive_for, listener, lost, next};
use crate::pinned;

#[test]
fn connections_share_a_device_that_grants_no_remote_rights_and_ranks_share_none() {
    let _alone = alone();
    let card = Hooks::new(Rules::default());
    let configs = [listener(), client(1), config(0, 2), config(1, 2)];
    let nodes = configs.map(|config| Node::open(Config { hooks: card.clone(), ..config }));
    let [listener, client, first, second] = nodes.each_ref().map(|node| node.endpoint.device());
    assert!(listener == client && first != client && second != client && first != second);
    for access in [Access::Read, Access::ReadWrite, Access::Atomic] {
        let refused = client.register(Arc::new(Anonymous::new(1).unwrap()), access).unwrap_err();
        assert!(refused.to_string().contains("remote rights"), "{refused}");
    }
}

/// No timer ticks, so a client whose edge another has taken would sleep for ever.
#[test]
fn clients_that_share_descriptors_each_get_their_own_events_and_leave_nothing_pinned() {
    const CLIENTS: usize = 56;
    let _alone = alone();
    let (card, before) = (Hooks::new(Rules::default()), pinned());
    let mut nodes = vec![Node::open(listener())];
    for number in 1..=CLIENTS as u32 {
        let (contact, config) = (nodes[0].endpoint.contact(), client(number));
        let node = nodes.push_mut(Node::open(Config { hooks: card.clone(), ..config }));
        node.endpoint.connect(0, contact);
    }
    (1..=CLIENTS).for_each(|index| assert_eq!(next(&mut nodes, index), Seen::Connected));
    drive(&mut nodes, |nodes| nodes[0].seen.len() == CLIENTS);
    drive_for(Duration::from_millis(200), &mut nodes, |_| false);

    // Each sleeps on a thread of its own, so that nothing but its own descriptor wakes it.
    let mut clients = nodes.split_off(1);
    std::thread::scope(|threads| {
        for (node, number) in clients.chunks_mut(1).zip(1..) {
            threads.spawn(move || {
                for round in 0..5 {
                    assert_eq!(next(node, 0), Seen::Frame([number, round, 0], vec![]));
                    drive(node, |node| node[0].send(0, [number, round, 0], &[]));
                }
                lost(node, 0);
            });
        }
        for round in 0..5 {
            nodes[0].seen.clear();
            for number in 1..=CLIENTS as u32 {
                drive(&mut nodes, |nodes| nodes[0].send(number, [number.into(), round, 0], &[]));
            }
            drive(&mut nodes, |nodes| nodes[0].seen.len() == CLIENTS);
        }
        (1..=CLIENTS as u32).for_each(|number| nodes[0].endpoint.disconnect(number));
    });
    while nodes[0].poll() {}
    assert_eq!(pinned(), before);
}
