//! Communicators that are made from others.

use futures::future::{join_all, try_join_all};
use telpher::datatype::Op;
use telpher::{Any, Communicator, Error, InPlace};
use telpher_harness::fabric::{Fabric, posted, spawn, transfer, wait_until};
use telpher_harness::{assert_err, conformance};
use tokio::try_join;

use crate::reference;

conformance!(
    messages_of_one_communicator_never_match_in_another,
    split_numbers_ranks_by_key_and_everything_uses_those_numbers,
    tasks_make_communicators_and_run_collectives_at_the_same_time,
    dropped_communicator_frees_its_messages_and_hangs_nobody,
    death_fails_only_the_communicators_that_had_the_rank,
    split_by_host_groups_the_ranks_of_each_host,
    grid_knows_its_neighbours_at_edges_that_wrap_and_that_do_not,
);

async fn split(job: &[Communicator], how: impl Fn(usize) -> (usize, usize)) -> Vec<Communicator> {
    let splits = job.iter().map(|world| world.split(how(world.rank()).0, how(world.rank()).1));
    try_join_all(splits).await.unwrap()
}

async fn messages_of_one_communicator_never_match_in_another(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    // The ranks now number their next contexts differently.
    let (alone, _) = try_join!(zero.split(0, 0), one.split(1, 0)).unwrap();
    drop(alone.dup().await.unwrap());
    let (ours, theirs) = try_join!(zero.dup(), one.dup()).unwrap();

    let wildcard = posted(one.recv_vec::<u8>(Any)).await;
    for len in [1, fabric.long()] {
        let (peer, data) = (ours.peer(1).unwrap(), vec![7u8; len]);
        let (_, (got, _)) = try_join!(peer.send(0, &data), theirs.recv_vec::<u8>(Any)).unwrap();
        assert!(got == data);
    }
    zero.peer(1).unwrap().send(0, "world").await.unwrap();
    assert_eq!(wildcard.await.unwrap().0, b"world");

    let mut requests = zero.requests();
    requests.send(&ours.peer(1).unwrap(), 0, "astray");
    assert_err!(requests.await, Error::ForeignPeer);
}

async fn split_numbers_ranks_by_key_and_everything_uses_those_numbers(fabric: &Fabric) {
    let job: [_; 5] = fabric.ranks().await;
    let parts = split(&job, |rank| (rank % 2, [9, 3, 9, 3, 1][rank])).await;
    let places: Vec<_> = parts.iter().map(|part| (part.rank(), part.size())).collect();
    assert_eq!(places, [(1, 3), (0, 2), (2, 3), (1, 2), (0, 3)]);
    let even = [4, 0, 2].map(|rank| parts[rank].clone());
    reference::check(&even, &[33], true).await;

    let peer = even[0].peer(1).unwrap();
    assert_eq!((peer.rank(), peer.world_rank()), (1, 0));
    assert_err!(even[0].peer(3), Error::NoSuchRank { rank: 3, size: 3, .. });
    peer.send(5, &[1u8; 2]).await.unwrap();
    assert_eq!(even[1].probe(Any).await.unwrap().source(), 0);
    let Err(Error::Truncated { message, .. }) = even[1].recv(5, &mut [0u8]).await else { panic!() };
    assert_eq!(message.source(), 0);

    let windows = even.iter().map(|part| part.window::<u64>(part.rank() + 1));
    let windows = try_join_all(windows).await.unwrap();
    let target = windows[0].on(2).unwrap();
    assert_eq!((target.rank(), target.len()), (2, 3));
    target.put_notify(2, &[8u64], 6).await.unwrap();
    assert_eq!(windows[2].notified(Any).await.unwrap().source(), 0);
    let mut batch = windows[1].batch();
    let ticket = batch.get(2, 2, 1).await.unwrap();
    assert_eq!(batch.finish().await.unwrap().get(&ticket).unwrap(), [8]);
    try_join_all(windows.iter().map(|window| window.fence())).await.unwrap();
}

async fn tasks_make_communicators_and_run_collectives_at_the_same_time(fabric: &Fabric) {
    let (job, rounds) = (fabric.job(3, fabric.config()).await, fabric.times(200));
    let mut tasks = Vec::new();
    for task in 0..3 {
        for parent in split(&job, |_| (0, 0)).await {
            tasks.push(spawn(async move {
                for round in 0..rounds {
                    let own = parent.split(0, (parent.rank() + task) % 3).await.unwrap();
                    let mut sum = [100 * task + round];
                    own.allreduce(Op::Sum, InPlace, &mut sum).await.unwrap();
                    assert_eq!(sum, [3 * (100 * task + round)]);
                }
            }));
        }
    }
    join_all(tasks).await;
}

async fn dropped_communicator_frees_its_messages_and_hangs_nobody(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    let (ours, theirs) = try_join!(zero.dup(), one.dup()).unwrap();
    let (peer, long) = (ours.peer(1).unwrap(), vec![0u8; fabric.long()]);
    for tag in 0..2 {
        peer.send(tag, "early").await.unwrap();
    }
    let claim = theirs.claim(0).await.unwrap();
    let early = posted(peer.send(2, &long)).await;
    let barrier = posted(ours.barrier()).await;
    theirs.probe(2).await.unwrap();
    drop(theirs);
    drop(claim);

    for result in [early.await, peer.send_sync(3, "late").await] {
        assert_err!(result, Error::CommunicatorDropped { rank: 1, .. });
    }
    assert_err!(barrier.await, Error::CollectiveAbandoned { rank: 1, .. });
    wait_until("the messages are freed", || one.audit().messages == 0).await;
    try_join!(zero.barrier(), one.barrier()).unwrap();
}

async fn death_fails_only_the_communicators_that_had_the_rank(fabric: &Fabric) {
    let job: [_; 4] = fabric.unaudited().await;
    let [a, b, c, d]: [_; 4] = split(&job, |rank| (rank / 2, 0)).await.try_into().unwrap();
    let unaffected = posted(a.recv_vec::<u8>(Any)).await;
    let affected = posted(c.recv_vec::<u8>(Any)).await;
    d.crash();
    assert_err!(affected.await, Error::PeerLost { rank: 3, .. });
    assert_err!(c.recv_vec::<u8>(Any).await, Error::NoPeers);
    assert_err!(c.barrier().await, Error::PeerLost { rank: 3, .. });
    assert_err!(job[0].recv_vec::<u8>(Any).await, Error::PeerLost { rank: 3, .. });

    let peer = b.peer(0).unwrap();
    transfer(peer.send(0, "still here"), unaffected).await.unwrap();
    try_join!(a.barrier(), b.barrier()).unwrap();
}

async fn split_by_host_groups_the_ranks_of_each_host(fabric: &Fabric) {
    let job = fabric.job(3, fabric.config()).await;
    for (job, expected) in [
        (job.clone(), [(0, 3), (1, 3), (2, 3)]),
        (reference::place(&job, reference::HOSTS[1]).await, [(0, 2), (0, 1), (1, 2)]),
    ] {
        let hosts = try_join_all(job.iter().map(Communicator::split_by_host)).await.unwrap();
        assert!(hosts.iter().map(|host| (host.rank(), host.size())).eq(expected));
    }
}

async fn grid_knows_its_neighbours_at_edges_that_wrap_and_that_do_not(fabric: &Fabric) {
    let job = fabric.job(6, fabric.config()).await;
    let grids =
        try_join_all(job.iter().map(|world| world.grid([0, 0], [true, false]))).await.unwrap();
    let grid = &grids[1];
    assert_eq!((grid.shape(), grid.position()), ([3, 2], [0, 1]));
    assert_eq!([4, 6].map(|rank| grid.position_of(rank)), [Some([2, 0]), None]);
    assert_eq!([[2, 1], [1, 2]].map(|position| grid.rank_at(position)), [Some(5), None]);
    let offsets = [[-1, 0], [4, -1], [0, 1], [0, -2], [isize::MIN, 0], [0, isize::MAX]];
    let found = offsets.map(|offset| grid.neighbour(offset).map(|peer| peer.rank()));
    assert_eq!(found, [Some(5), Some(2), None, None, Some(3), None]);
}
