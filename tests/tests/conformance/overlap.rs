//! Several collectives under way on one communicator.

use futures::future::{join_all, try_join_all};
use telpher::datatype::Op;
use telpher::{Communicator, Error, InPlace};
use telpher_harness::fabric::{Fabric, posted};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

conformance!(
    collectives_pair_up_in_the_order_of_their_first_polls,
    later_collective_finishes_while_an_earlier_one_is_not_polled,
    collectives_of_every_kind_overlap,
    dropped_collective_fails_the_later_ones_and_spares_the_earlier,
    disagreement_shows_among_overlapping_collectives,
    earlier_collective_that_is_dropped_for_a_disagreement_says_what_that_was,
);

async fn sum(world: &Communicator, value: u64) -> telpher::Result<u64> {
    let mut sum = [value];
    world.allreduce(Op::Sum, InPlace, &mut sum).await.map(|()| sum[0])
}

async fn collectives_pair_up_in_the_order_of_their_first_polls(fabric: &Fabric) {
    let ranks: [_; 2] = fabric.ranks().await;
    let sums = ranks.iter().map(async |world| {
        if world.rank() == 1 {
            fabric.settle().await;
        }
        let (one, ten) = join!(sum(world, 1), sum(world, 10));
        [one.ok(), ten.ok(), sum(world, 1000).await.ok()]
    });
    assert_eq!(join_all(sums).await, [[2, 20, 2000].map(Some); 2]);
}

async fn later_collective_finishes_while_an_earlier_one_is_not_polled(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    let first = posted(sum(&zero, 1)).await;
    let second = async { Ok::<_, Error>((sum(&one, 1).await?, sum(&one, 10).await?)) };
    assert_eq!(try_join!(sum(&zero, 10), second).unwrap(), (20, (2, 20)));
    assert_eq!(first.await.unwrap(), 2);
}

async fn collectives_of_every_kind_overlap(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.ranks().await;
    let ranks = ranks.iter().map(async |world| {
        let me = world.rank() as u64;
        let (mut long, mut all, mut chosen) = (vec![me; fabric.long() / 32], [0; 3], [me]);
        let many = try_join_all((0..20).map(|value| sum(world, value)));
        let ((), (), window, (), copy, (), many) = try_join!(
            biased;
            world.allreduce(Op::Sum, InPlace, &mut long),
            world.barrier(),
            world.window::<u64>(1),
            world.broadcast(2, &mut chosen),
            world.dup(),
            world.allgather(std::slice::from_ref(&me), &mut all),
            many,
        )
        .unwrap();
        assert!(long.iter().all(|&sum| sum == 3) && many.into_iter().eq((0..60).step_by(3)));
        assert_eq!((all, chosen), ([0, 1, 2], [2]));
        try_join!(biased; window.fence(), world.barrier(), window.fence(), copy.barrier()).unwrap();
    });
    join_all(ranks).await;
}

async fn dropped_collective_fails_the_later_ones_and_spares_the_earlier(fabric: &Fabric) {
    let [zero, one] = fabric.unaudited().await;
    let earlier = posted(sum(&zero, 1)).await;
    let dropped = posted(zero.barrier()).await;
    let later = posted(zero.barrier()).await;
    drop(dropped);
    assert_err!(later.await, Error::CollectiveAbandoned { rank: 0, .. });
    assert_eq!(try_join!(earlier, sum(&one, 1)).unwrap(), (2, 2));
    // What was sent before the drop may complete two barriers.
    let result = one.barrier().await.and(one.barrier().await).and(one.barrier().await);
    assert_err!(result, Error::CollectiveAbandoned { rank: 0, .. });
}

async fn disagreement_shows_among_overlapping_collectives(fabric: &Fabric) {
    let ranks: [_; 2] = fabric.unaudited().await;
    let ranks = ranks.iter().map(async |world| {
        let mut value = [0u8];
        // Each takes itself for the root, and so waits for nobody.
        let (_, broadcast, barrier) =
            join!(biased; world.barrier(), world.broadcast(world.rank(), &mut value), world.barrier());
        broadcast.and(barrier).unwrap_err().to_string()
    });
    for error in join_all(ranks).await {
        assert!(error.contains("`broadcast`"), "{error}");
    }
}

async fn earlier_collective_that_is_dropped_for_a_disagreement_says_what_that_was(fabric: &Fabric) {
    let [zero, one, two] = fabric.unaudited().await;
    let _kept = posted(zero.barrier()).await;
    let dropped = posted(one.barrier()).await;
    let (mut short, mut long) = ([0u8; 1], [0u8; 2]);
    join!(zero.broadcast(0, &mut short), one.broadcast(0, &mut long)).1.unwrap_err();
    drop(dropped);
    let error = two.barrier().await.unwrap_err().to_string();
    assert!(error.contains("`broadcast`") && error.contains("another length"), "{error}");
}
