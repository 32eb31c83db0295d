//! Revoking, agreeing and shrinking, and communicators of listed ranks.

use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use telpher::datatype::Op;
use telpher::{Any, Communicator, Error, Result, Stencil};
use telpher_harness::closing::waiting_operations;
use telpher_harness::fabric::{Fabric, drop_after, poll_counts, post, spawn};
use telpher_harness::{assert_err, conformance};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::{join, try_join};

conformance!(
    revocation_fails_what_waits_and_all_that_follows_on_every_rank,
    revocation_in_the_middle_of_a_transfer_leaves_nothing_behind,
    revocation_covers_halo_plans_and_notifications_and_no_other_communicator,
    survivors_of_two_deaths_agree_shrink_and_go_on,
    member_that_dies_during_a_shrink_fails_the_new_communicator_or_is_left_out,
    dropped_shrink_gives_the_others_a_communicator_that_fails,
    agree_beside_shrink_is_an_error_on_every_rank,
    subset_needs_only_its_own_ranks,
    fence_outlives_a_rank_of_another_communicator,
    bad_subset_is_an_error_on_every_listed_rank,
);

fn assert_revoked<T>(result: Result<T>) {
    assert_err!(result, Error::Revoked { rank: 2, .. });
}

async fn dups<const N: usize>(job: &[Communicator; N]) -> [Communicator; N] {
    try_join_all(job.iter().map(Communicator::dup)).await.unwrap().try_into().unwrap()
}

fn members(comm: &Communicator) -> Vec<usize> {
    (0..comm.size()).map(|rank| comm.peer(rank).unwrap().world_rank()).collect()
}

async fn revocation_fails_what_waits_and_all_that_follows_on_every_rank(fabric: &Fabric) {
    let job: [_; 5] = fabric.ranks().await;
    for ranks in [dups(&job).await, job.clone()] {
        let (to, long) = (ranks[0].peer(4).unwrap(), vec![1; fabric.long()]);
        ranks[3].peer(1).unwrap().send(0, "never received").await.unwrap();
        ranks[3].peer(1).unwrap().send_buffered(0, &long).await.unwrap();
        let (waiting, from_any, barrier, ()) = join!(
            waiting_operations(&to, &long),
            ranks[3].recv_vec::<u8>(Any),
            ranks[1].barrier(),
            async {
                fabric.settle().await;
                ranks[2].revoke();
            },
        );
        waiting.into_iter().chain([from_any.map(drop), barrier]).for_each(assert_revoked);
        for comm in &ranks {
            assert_revoked(comm.probe(7).await);
            assert!(comm.is_revoked());
            let peer = comm.peer(3).unwrap();
            assert_revoked(peer.send(0, "short").await);
            assert_revoked(peer.try_send(0, "short"));
            assert_revoked(peer.recv(Any, &mut [0u8; 20]).await);
            assert_revoked(comm.allreduce_one(Op::Sum, 1).await);
            let items: Vec<_> = comm.messages::<u8>(Any).collect().await;
            assert!(matches!(items[..], [Err(Error::Revoked { .. })]));
            let mut stream = peer.byte_stream(1);
            assert!(stream.write_all(b"x").await.is_err() && stream.read_u8().await.is_err());
        }
    }
}

async fn revocation_in_the_middle_of_a_transfer_leaves_nothing_behind(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    let (long, mut into) = (vec![1u8; fabric.long()], vec![0u8; fabric.long()]);
    for (polls, revoker) in (0..6).flat_map(|polls| [(polls, 0), (polls, 1)]) {
        let ranks = dups(&job).await;
        let (to, from) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
        let (send, send_owned) = (to.send(0, &long), to.send_owned(0, long.clone()));
        let (receive, receive_owned) = (from.recv(0, &mut into), from.recv_owned(0, long.clone()));
        let (sent, (sent_owned, _), received, (received_owned, back), ()) =
            join!(send, send_owned, receive, receive_owned, async {
                for _ in 0..polls {
                    tokio::task::yield_now().await;
                }
                ranks[revoker].revoke();
            });
        assert!(back == long || received_owned.is_err() && back.len() == long.len());
        for result in [sent, sent_owned, received.map(drop), received_owned.map(drop)] {
            assert!(matches!(result, Ok(()) | Err(Error::Revoked { .. })), "{result:?}");
        }
    }
}

async fn revocation_covers_halo_plans_and_notifications_and_no_other_communicator(fabric: &Fabric) {
    let job: [_; 3] = fabric.ranks().await;
    let make = async |world: &Communicator| {
        let ring = world.grid([0], [true]).await?;
        let plan = ring.ghost_plan::<u8>([1], 1, Stencil::Star).await?;
        Ok::<_, Error>((plan, ring.window::<u8>(1).await?, ring.dup().await?, ring))
    };
    let [(mut plan, _, zero, ring), (_, window, one, _), (_plan, _, two, revoker)] =
        try_join_all(job.iter().map(make)).await.unwrap().try_into().unwrap();
    drop(ring);
    let (notified, ()) = join!(window.notified(0), async { revoker.revoke() });
    assert_revoked(notified);
    assert_revoked(window.fence().await);
    window.on(1).unwrap().put(0, &[1]).await.unwrap();
    try_join!(zero.barrier(), one.barrier(), two.barrier()).unwrap();
    try_join_all(job.iter().map(Communicator::barrier)).await.unwrap();
    assert_revoked(plan.exchange(&mut [0u8; 3]).await);
}

async fn survivors_of_two_deaths_agree_shrink_and_go_on(fabric: &Fabric) {
    let ranks: [_; 6] = fabric.unaudited().await;
    let survive = |world: &Communicator| {
        let world = world.clone();
        spawn(async move {
            // Some wait for a dead rank, and some for a live one that has given up.
            let next = world.peer((world.rank() + 1) % 6).unwrap();
            let error = next.recv(0, &mut [0u8]).await.unwrap_err();
            assert!(matches!(error, Error::PeerLost { .. } | Error::Revoked { .. }), "{error}");
            world.revoke();
            let agreed = world.agree(!(1u32 << world.rank())).await.unwrap();
            assert_eq!((!agreed.value, agreed.missing), (0b110110, vec![0, 3]));
            let rest = world.shrink().await.unwrap();
            assert_eq!(members(&rest), [1, 2, 4, 5]);
            assert_eq!(rest.allreduce_one(Op::Sum, world.rank()).await.unwrap(), 12);
            let halves = rest.split(rest.rank() / 2, 0).await.unwrap();
            let other = halves.peer(halves.rank() ^ 1).unwrap();
            other.sendrecv(0, "x", 0, &mut [0u8]).await.unwrap();
            assert!(rest.agree(true).await.unwrap().value);
        })
    };
    let survivors = join_all([1, 2, 4, 5].map(|rank| survive(&ranks[rank])));
    ranks[0].crash();
    ranks[3].crash();
    survivors.await;
}

async fn member_that_dies_during_a_shrink_fails_the_new_communicator_or_is_left_out(
    fabric: &Fabric,
) {
    for (polls, victim) in [(1, 0), (1, 3), (3, 0), (3, 2), (8, 1)] {
        let mut ranks = Vec::from(fabric.unaudited::<4>().await);
        let victim = ranks.remove(victim);
        let survive = async |world: &Communicator| {
            let mut comm = world.shrink().await.unwrap();
            if comm.size() == 4 {
                assert_err!(comm.recv(0, &mut [0u8]).await, Error::PeerLost { .. });
                comm = comm.shrink().await.unwrap();
            }
            comm.barrier().await.unwrap();
            members(&comm)
        };
        let (lists, _) = join!(join_all(ranks.iter().map(survive)), async {
            let mut shrink = Box::pin(victim.shrink());
            let kept = drop_after(polls, &mut shrink).await;
            victim.crash();
            kept
        });
        let expected = Vec::from_iter(ranks.iter().map(Communicator::rank));
        assert!(lists.iter().all(|list| *list == expected), "{lists:?}");
    }
}

async fn dropped_shrink_gives_the_others_a_communicator_that_fails(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.ranks().await;
    for polls in poll_counts().skip(1).take(5) {
        let others = join_all(ranks[1..].iter().map(async |it| it.shrink().await?.barrier().await));
        let (results, ()) =
            join!(others, async { drop(drop_after(polls, ranks[0].shrink()).await) });
        for result in results {
            assert_err!(result, Error::CollectiveAbandoned { rank: 0, .. });
        }
    }
}

async fn agree_beside_shrink_is_an_error_on_every_rank(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.ranks().await;
    let (first, second, odd) = join!(ranks[0].shrink(), ranks[1].shrink(), ranks[2].agree(true));
    for result in [first, second] {
        assert_err!(result, Error::Collective { rank: 2, ref cause, .. } if cause.contains("`agree`"));
    }
    assert_err!(odd, Error::Collective { rank: 0 | 1, .. });
    try_join_all(ranks.iter().map(|world| world.agree(true))).await.unwrap();
}

async fn subset_needs_only_its_own_ranks(fabric: &Fabric) {
    let ranks: [_; 5] = fabric.unaudited().await;
    ranks[0].crash();
    ranks[4].revoke();
    // Rank 3 starts its two calls in the other order than rank 1 does.
    let mut early = Box::pin(ranks[3].subset([3, 1]));
    post(early.as_mut()).await;
    let three = try_join_all([1, 2, 3].map(|rank| ranks[rank].subset([2, 3, 1]))).await.unwrap();
    let two = <[_; 2]>::from(try_join!(ranks[1].subset([3, 1]), early).unwrap());
    let again = try_join_all([1, 3].map(|rank| ranks[rank].subset([1, 3]))).await.unwrap();
    let alone = [ranks[2].subset([2]).await.unwrap()];
    for (comms, expected) in
        [(&three[..], &[2, 3, 1][..]), (&two, &[3, 1]), (&again, &[1, 3]), (&alone, &[2])]
    {
        assert!(comms.iter().all(|comm| members(comm) == expected));
        let sums = try_join_all(comms.iter().map(|it| it.allreduce_one(Op::Sum, 1))).await.unwrap();
        assert_eq!(sums, vec![expected.len(); expected.len()]);
    }
}

async fn fence_outlives_a_rank_of_another_communicator(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    let wide = try_join_all(ranks.iter().map(|world| world.window::<u8>(1))).await.unwrap();
    let of_two = async |world: &Communicator| world.subset([0, 1]).await?.window::<u8>(1).await;
    let narrow = try_join_all(ranks[..2].iter().map(of_two)).await.unwrap();
    let mut batch = wide[0].batch();
    batch.put(2, 0, &[1]).await.unwrap();
    drop(batch);
    ranks[2].crash();
    try_join!(narrow[0].fence(), narrow[1].fence()).unwrap();
}

async fn bad_subset_is_an_error_on_every_listed_rank(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    assert_err!(ranks[0].subset([0, 3]).await, Error::NoSuchRank { rank: 3, .. });
    for list in [&[][..], &[1, 2]] {
        assert_err!(ranks[0].subset(list.to_vec()).await, Error::Arguments { .. });
    }
    assert_err!(ranks[0].subset([0, 1, 0]).await, Error::Arguments { .. });
    assert_err!(ranks[1].subset([0, 1]).await, Error::Collective { rank: 0, .. });
    let (first, second) = join!(ranks[0].subset([0, 1]), ranks[1].subset([1, 0]));
    assert_err!(first, Error::Collective { rank: 1, .. });
    assert_err!(second, Error::Collective { rank: 0, .. });

    ranks[2].crash();
    for result in join_all(ranks[..2].iter().map(|world| world.subset(0..3))).await {
        assert_err!(result, Error::PeerLost { rank: 2, .. });
    }
}
