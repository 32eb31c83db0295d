//! Collectives of a communicator that has lost a member, whatever the other survivors do.

use futures::future::try_join_all;
use telpher::{Communicator, Error, Stencil};
use telpher_harness::fabric::Fabric;
use telpher_harness::{assert_err, conformance};

conformance!(
    death_fails_a_collective_that_waits_for_a_live_rank,
    death_fails_halos_and_fences_far_from_it,
    close_fails_the_collectives_that_the_rank_has_not_entered,
    close_spares_the_collectives_that_the_rank_has_finished,
);

async fn death_fails_a_collective_that_waits_for_a_live_rank(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    let (result, ()) = tokio::join!(ranks[1].barrier(), async {
        fabric.settle().await;
        ranks[2].crash();
    });
    assert_err!(result, Error::PeerLost { rank: 2, .. });
}

async fn death_fails_halos_and_fences_far_from_it(fabric: &Fabric) {
    let ranks: [_; 6] = fabric.unaudited().await;
    let make = async |world: &Communicator| {
        let plan = world.grid([0], [true]).await?.ghost_plan::<u8>([1], 1, Stencil::Star).await?;
        let half = world.split(world.rank() / 3, 0).await?;
        Ok::<_, Error>((plan, half.window::<u8>(1).await?, half))
    };
    let mut made = try_join_all(ranks.iter().map(make)).await.unwrap();
    ranks[5].crash();
    let exchange = made[2].0.exchange(&mut [0u8; 3]).await;
    for result in [exchange, made[3].1.fence().await] {
        assert_err!(result, Error::PeerLost { rank: 5, .. });
    }
    try_join_all(made[..3].iter().map(|(_, _, half)| half.barrier())).await.unwrap();
}

async fn close_fails_the_collectives_that_the_rank_has_not_entered(fabric: &Fabric) {
    let ranks: [_; 6] = fabric.unaudited().await;
    let mut value = [0u8];
    // Rank 1 waits for rank 0 alone, and has no link to rank 4.
    let (result, closed) = tokio::join!(ranks[1].broadcast(0, &mut value), ranks[4].close());
    closed.unwrap();
    assert_err!(result, Error::PeerClosed { rank: 4, .. });
}

async fn close_spares_the_collectives_that_the_rank_has_finished(fabric: &Fabric) {
    let [root, others @ ..]: [_; 3] = fabric.unaudited().await;
    root.broadcast(0, &mut [7u8]).await.unwrap();
    root.close().await.unwrap();
    for world in &others {
        let mut value = [0u8];
        world.peer(0).unwrap().closed().await;
        world.broadcast(0, &mut value).await.unwrap();
        assert_eq!(value, [7]);
    }
}
