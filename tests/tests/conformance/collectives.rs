//! The barrier, and what holds for every collective.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use telpher::{Communicator, Error};
use tokio::{join, try_join};

use crate::closing::kill;
use crate::fabric::{Fabric, post, spawn};

conformance!(
    no_rank_leaves_a_barrier_before_all_have_entered,
    second_collective_at_once_is_refused_and_harms_nothing,
    dropped_collective_fails_later_ones_on_every_rank,
    death_fails_a_barrier_on_ranks_that_never_hear_from_the_dead_one,
    ranks_in_different_collectives_get_an_error,
);

#[cfg(feature = "rdma")]
conformance!(@on mixed, Mixed, Default:
    no_rank_leaves_a_barrier_before_all_have_entered
    death_fails_a_barrier_on_ranks_that_never_hear_from_the_dead_one
);

async fn no_rank_leaves_a_barrier_before_all_have_entered(fabric: &Fabric) {
    let rounds = fabric.times(300);
    for size in [1, 2, 3, 4, 5] {
        let entered = Arc::new(AtomicUsize::new(0));
        let job = fabric.connect(size, fabric.config()).await;
        let ranks = job.into_iter().map(|world| {
            let entered = entered.clone();
            spawn(async move {
                for round in 1..=rounds {
                    if round % size == world.rank() {
                        tokio::task::yield_now().await;
                    }
                    entered.fetch_add(1, Ordering::Relaxed);
                    world.barrier().await.unwrap();
                    assert!(entered.load(Ordering::Relaxed) >= round * size);
                }
                world.close().await.unwrap();
            })
        });
        join_all(ranks).await;
    }
}

async fn second_collective_at_once_is_refused_and_harms_nothing(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    let mut first = pin!(zero.barrier());
    post(first.as_mut()).await;
    assert!(matches!(zero.clone().barrier().await, Err(Error::CollectiveBusy)));
    assert!(matches!(zero.window::<u8>(1).await, Err(Error::CollectiveBusy)));
    try_join!(first, one.barrier()).unwrap();

    drop(zero.barrier());
    try_join!(zero.barrier(), one.barrier()).unwrap();
}

async fn dropped_collective_fails_later_ones_on_every_rank(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    post(pin!(ranks[1].barrier())).await;
    for _ in 0..2 {
        for result in join_all(ranks.iter().map(Communicator::barrier)).await {
            assert!(
                matches!(result, Err(Error::CollectiveAbandoned { rank: 1, .. })),
                "{result:?}"
            );
        }
    }
    ranks[1].peer(0).unwrap().send(0, "messages go on").await.unwrap();
    assert_eq!(ranks[0].recv_vec::<u8>(0).await.unwrap().0, b"messages go on");
}

async fn death_fails_a_barrier_on_ranks_that_never_hear_from_the_dead_one(fabric: &Fabric) {
    let [dead, survivors @ ..] = fabric.unaudited::<4>().await;
    let mut barriers = pin!(join_all(survivors.iter().map(Communicator::barrier)));
    post(barriers.as_mut()).await;
    kill(dead);
    for result in barriers.await {
        assert!(matches!(result, Err(Error::PeerLost { rank: 0, .. })), "{result:?}");
    }
}

async fn ranks_in_different_collectives_get_an_error(fabric: &Fabric) {
    let [zero, one] = fabric.unaudited().await;
    let (barrier, window) = join!(zero.barrier(), one.window::<u8>(1));
    assert!(matches!(barrier, Err(Error::Collective { rank: 1, .. })), "{barrier:?}");
    assert!(matches!(window, Err(Error::Collective { rank: 0, .. })), "{window:?}");
}
