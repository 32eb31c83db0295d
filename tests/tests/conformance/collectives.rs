//! What holds for every collective: order, failures, disagreements and reproducible results.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all, try_join_all};
use telpher::datatype::{Located, Op, View};
use telpher::{Communicator, Error, InPlace, Result};
use telpher_harness::fabric::{Fabric, Links, Variant, alone, poll_once, post, posted, spawn};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

use crate::closing::kill;
use crate::reference::{HOSTS, place};

conformance!(
    no_rank_leaves_a_barrier_before_all_have_entered,
    collective_that_is_never_polled_takes_no_place_in_the_order,
    dropped_collective_fails_later_ones_on_every_rank,
    death_fails_a_barrier_on_ranks_that_never_hear_from_the_dead_one,
    ranks_in_different_collectives_get_an_error,
    ranks_that_disagree_get_an_error_that_says_on_what,
    two_roots_that_both_finish_fail_the_next_collective,
    ranks_whose_lengths_choose_different_algorithms_do_not_hang,
    bad_arguments_on_one_rank_fail_the_others,
    long_collective_dropped_or_killed_at_any_point_hangs_nobody,
    panic_in_a_users_reduction_fails_the_others,
    sums_have_the_same_bits_on_every_rank_whatever_the_timing,
);

#[cfg(feature = "rdma")]
conformance!(@on mixed, of_ranks, Mixed, Default:
    no_rank_leaves_a_barrier_before_all_have_entered
    death_fails_a_barrier_on_ranks_that_never_hear_from_the_dead_one
);

async fn no_rank_leaves_a_barrier_before_all_have_entered(fabric: &Fabric) {
    let rounds = fabric.times(300);
    for size in [1, 2, 3, 4, 5, 6] {
        let entered = Arc::new(AtomicUsize::new(0));
        let job = fabric.connect(size, fabric.config()).await;
        let job = if size == 6 { place(&job, HOSTS[0]).await } else { job };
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

async fn collective_that_is_never_polled_takes_no_place_in_the_order(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    drop(zero.barrier());
    try_join!(zero.barrier(), one.barrier()).unwrap();
}

async fn dropped_collective_fails_later_ones_on_every_rank(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    post(pin!(ranks[1].barrier())).await;
    for _ in 0..2 {
        for result in join_all(ranks.iter().map(Communicator::barrier)).await {
            assert_err!(result, Error::CollectiveAbandoned { rank: 1, .. });
        }
    }
    ranks[1].peer(0).unwrap().send(0, "messages go on").await.unwrap();
    assert_eq!(ranks[0].recv_vec::<u8>(0).await.unwrap().0, b"messages go on");
}

async fn death_fails_a_barrier_on_ranks_that_never_hear_from_the_dead_one(fabric: &Fabric) {
    let [dead, survivors @ ..] = fabric.unaudited::<4>().await;
    let barriers = posted(join_all(survivors.iter().map(Communicator::barrier))).await;
    kill(dead);
    for result in barriers.await {
        assert_err!(result, Error::PeerLost { rank: 0, .. });
    }
}

async fn ranks_in_different_collectives_get_an_error(fabric: &Fabric) {
    let [zero, one] = fabric.unaudited().await;
    let (barrier, window) = join!(zero.barrier(), one.window::<u8>(1));
    assert_err!(barrier, Error::Collective { rank: 1, .. });
    let error = window.unwrap_err().to_string();
    assert!(error.ends_with("rank 0 is in `barrier`, while this rank is in `window`"), "{error}");
}

pub async fn duplicates(job: &[Communicator]) -> Vec<Communicator> {
    try_join_all(job.iter().map(Communicator::dup)).await.unwrap()
}

/// Runs `call` on all ranks of a new communicator. A barrier follows, so that ranks that only sent see the error too.
/// Every rank must fail. Returns the errors as text.
async fn failures(
    job: &[Communicator],
    call: impl for<'a> Fn(&'a Communicator) -> BoxFuture<'a, Result<()>>,
) -> Vec<String> {
    let job = duplicates(job).await;
    let ranks = job.iter().map(async |world| {
        let result = call(world).await;
        result.and(world.barrier().await).unwrap_err().to_string()
    });
    join_all(ranks).await
}

async fn ranks_that_disagree_get_an_error_that_says_on_what(fabric: &Fabric) {
    let job: [_; 3] = fabric.ranks().await;
    // Rank 2 has `odd` set.
    macro_rules! disagree {
        ($expected:literal, |$world:ident, $odd:ident| { $($call:tt)* }) => {
            let errors = failures(&job, |$world| {
                let $odd = usize::from($world.rank() == 2);
                async move { $($call)* }.boxed()
            });
            let errors = errors.await;
            assert!(errors.iter().any(|error| error.contains($expected)), "{errors:?}");
            let has_failed = |error: &String| error.starts_with("the collective failed");
            assert!(errors.iter().all(has_failed), "{errors:?}");
        };
    }
    disagree!("`allreduce` another reduction", |world, odd| {
        world.allreduce([Op::Sum, Op::Max][odd], InPlace, &mut [1u8]).await
    });
    disagree!("`scan` another length", |world, odd| {
        world.scan(Op::Sum, InPlace, &mut vec![1; 1 + odd]).await
    });
    disagree!("`broadcast` another root", |world, odd| { world.broadcast(odd, &mut [0]).await });
    disagree!("`allgather_varying` other counts", |world, odd| {
        world.allgather_varying(InPlace, &mut [0; 4], &[1 + odd, 2 - odd, 1]).await
    });
    disagree!("`allreduce` other elements (u32, against f32)", |world, odd| {
        match odd {
            0 => world.allreduce(Op::Sum, InPlace, &mut [1f32]).await,
            _ => world.allreduce(Op::Sum, InPlace, &mut [1u32]).await,
        }
    });
    disagree!(
        "rank 2 has a block of 3001 bytes in `gather`, where this rank has 1",
        |world, odd| { world.gather(0, &vec![0u8; 1 + 3000 * odd], &mut [0; 3]).await }
    );
    disagree!(
        "rank 0 has a block of 1 bytes in `scatter`, where this rank has 3001",
        |world, odd| { world.scatter(0, &[0u8; 3], &mut vec![0; 1 + 3000 * odd]).await }
    );
    disagree!(
        "rank 2 has a block of 0 bytes in `alltoall_varying`, where this rank has 1",
        |world, odd| {
            let data = vec![0u8; 3 - odd];
            world.alltoall_varying(&data, &[1 - odd, 1, 1], &mut [0; 3], &[1; 3]).await
        }
    );
}

async fn two_roots_that_both_finish_fail_the_next_collective(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    for len in [1, fabric.long()] {
        let errors = failures(&job, |world| {
            async move { world.broadcast(world.rank(), &mut vec![0u8; len]).await }.boxed()
        });
        let errors = errors.await;
        assert!(errors.iter().any(|error| error.contains("`broadcast`")), "{errors:?}");
    }
}

async fn ranks_whose_lengths_choose_different_algorithms_do_not_hang(fabric: &Fabric) {
    let job: [_; 5] = fabric.ranks().await;
    for odd in 0..fabric.times(500).min(job.len()) {
        let errors = failures(&job, |world| {
            let mut values = vec![1u8; if world.rank() == odd { 100_000 } else { 1 }];
            async move { world.allreduce(Op::Sum, InPlace, &mut values).await }.boxed()
        });
        let errors = errors.await;
        assert!(errors.iter().any(|error| error.contains("another length")), "{errors:?}");
    }
}

async fn bad_arguments_on_one_rank_fail_the_others(fabric: &Fabric) {
    let job: [_; 2] = fabric.ranks().await;
    macro_rules! refuse {
        ($expected:literal, |$world:ident| $call:expr) => {
            let errors = failures(&job, |$world| match $world.rank() {
                0 => async move { $call.await.map(drop) }.boxed(),
                _ => $world.barrier().boxed(),
            });
            let errors = errors.await;
            assert!(errors[0].contains($expected), "{errors:?}");
            assert!(errors[1].starts_with("rank 0 failed"), "{errors:?}");
        };
    }
    refuse!("there is no rank 2 among 2", |world| world.broadcast(2, &mut [0]));
    refuse!("there is no rank 9 among 2", |world| world.reduce(9, Op::Sum, &[0], &mut [0]));
    refuse!("there is no rank 2 among 2", |world| world.scatter(2, &[0; 2], &mut [0]));
    refuse!("BitOr", |world| world.allreduce(Op::BitOr, InPlace, &mut [0.5]));
    refuse!("the result has 4 bytes, and `into` has 8", |world| world.allreduce(
        Op::Sum,
        &[0],
        &mut [0; 2]
    ));
    refuse!("3 values do not divide among 2", |world| world.reduce_scatter(
        Op::Sum,
        InPlace,
        &mut [0; 3]
    ));
    refuse!("`data` holds 4 bytes of f32", |world| world.scan(
        Op::Sum,
        View::from(&[0f32]),
        &mut [0u32]
    ));
    refuse!("the 3 bytes of `into` do not divide", |world| world.gather(0, &[0u8], &mut [0; 3]));
    refuse!("own block has 1 bytes in `data`, and 2", |world| world.allgather(&[0u8], &mut [0; 4]));
    refuse!("holds f32, and `into` holds u32", |world| world
        .allgather(View::from(&[0f32]), &mut [0u32; 2]));
    refuse!("there are 1 counts for `into`", |world| world.allgather_varying(&[0], &mut [0], &[1]));
    refuse!("the counts add up to", |world| world.scatter_varying(
        0,
        &[0],
        &[2, usize::MAX],
        &mut [0; 2]
    ));
    refuse!("2 ranks do not form [3, 0]", |world| world.grid([3, 0], [false; 2]));
}

async fn long_collective_dropped_or_killed_at_any_point_hangs_nobody(fabric: &Fabric) {
    for (polls, is_killed) in [(1, false), (2, true), (3, false), (5, true), (8, false)] {
        let [dropper, others @ ..] = fabric.unaudited::<3>().await;
        // Each poll copies a mebibyte at most.
        let mut values = vec![1u8; 16 << 20];
        let others = others.map(|world| {
            let mut values = values.clone();
            spawn(async move { (world.allreduce(Op::Sum, InPlace, &mut values).await, world) })
        });
        let mut collective = Box::pin(dropper.allreduce(Op::Sum, InPlace, &mut values));
        for _ in 0..polls {
            assert!(poll_once(collective.as_mut()).await.is_pending());
        }
        if is_killed {
            dropper.crash();
        }
        drop(collective);
        for (result, _) in join_all(others).await {
            match result {
                Err(Error::PeerLost { rank: 0, .. }) if is_killed => {}
                Err(Error::CollectiveAbandoned { rank: 0, .. }) if !is_killed => {}
                result => panic!("after {polls} polls: {result:?}"),
            }
        }
    }
}

async fn panic_in_a_users_reduction_fails_the_others(fabric: &Fabric) {
    let [zero, one] = fabric.unaudited().await;
    let root = zero.clone();
    let root = tokio::spawn(async move {
        let refuse = |_: u8, _: u8| -> u8 { std::panic::resume_unwind(Box::new(())) };
        root.reduce(0, refuse, InPlace, &mut [1]).await
    });
    one.reduce(0, |a: u8, _: u8| a, &[1], &mut []).await.unwrap();
    assert!(root.await.unwrap_err().is_panic());
    for world in [zero, one] {
        assert_err!(world.barrier().await, Error::CollectiveAbandoned { rank: 0, .. });
    }
}

async fn sums_have_the_same_bits_on_every_rank_whatever_the_timing(fabric: &Fabric) {
    let flat = fabric.job(5, fabric.config()).await;
    for (job, len) in [(&flat, 100), (&flat, 5000), (&place(&flat, HOSTS[0]).await, 5000)] {
        let mut results = Vec::new();
        for run in 0..fabric.times(200).min(6) {
            let ranks = job.iter().cloned().map(|world| {
                // The magnitudes differ so much that any other order of summation would change the result.
                let mut random = fastrand::Rng::with_seed(world.rank() as u64);
                let values: Vec<_> =
                    (0..len).map(|_| (random.f64() - 0.5) * 10f64.powi(random.i32(0..9))).collect();
                spawn(async move {
                    for _ in 0..(world.rank() + run) % 5 * 20 {
                        tokio::task::yield_now().await;
                    }
                    let (mut built_in, mut own) = (values.clone(), values.clone());
                    world.allreduce(Op::Sum, InPlace, &mut built_in).await.unwrap();
                    world.allreduce(|a: f64, b: f64| a + b, InPlace, &mut own).await.unwrap();
                    built_in.into_iter().chain(own).map(f64::to_bits).collect::<Vec<_>>()
                })
            });
            results.extend(join_all(ranks).await);
        }
        assert!(results.iter().all(|result| *result == results[0]));
    }
}

#[test]
fn sums_have_the_same_bits_whether_or_not_ranks_share_cores() {
    alone(async {
        for size in (3..=40).chain([63, 64, 255, 300, 600]) {
            let mut results = Vec::new();
            for force in [false, true] {
                let job = telpher::in_process(size).unwrap();
                job.iter().filter(|_| force).for_each(Communicator::force_oversubscribed);
                let ranks = job.iter().map(async |world| {
                    let mut random = fastrand::Rng::with_seed(world.rank() as u64);
                    let mut sums = [(); 32].map(|()| random.f64() * 10f64.powi(random.i32(0..9)));
                    world.barrier().await.unwrap();
                    world.allreduce(Op::Sum, InPlace, &mut sums).await.unwrap();
                    sums.map(f64::to_bits)
                });
                results.extend(join_all(ranks).await);
            }
            assert!(results.iter().all(|result| *result == results[0]), "{size} ranks");
        }
    });
}

#[test]
fn rank_with_an_empty_block_hides_no_disagreement_about_those_that_it_passes_on() {
    alone(async {
        let (job, counts) = (telpher::in_process(4).unwrap(), [1, 0, 0, 1]);
        let (mut into, mut none) = ([0f32; 2], [[0u32; 0]; 3]);
        let [one, two, three] = &mut none;
        let (at_root, ..) = join!(
            job[0].gather_varying(0, &[1f32], &mut into, &counts),
            job[1].gather_varying(0, &[0u32; 0], one, &counts),
            job[2].gather_varying(0, &[0u32; 0], two, &counts),
            job[3].gather_varying(0, &[1u32], three, &counts),
        );
        assert_err!(at_root, Error::Collective { rank: 3, .. });
    });
}

#[test]
fn located_values_and_replace_reduce_at_every_length() {
    // Frames of the tiny fabric end inside these values of 9 bytes.
    Fabric::of_ranks(Links::Shm, Variant::Tiny).run(async |fabric| {
        let job = fabric.job(3, fabric.config()).await;
        let ranks = job.iter().map(async |world| {
            for len in [1, 30_001] {
                let of = |rank: usize| {
                    (0..len).map(move |i| Located::new(((i + rank) % 3) as u8, rank as u64))
                };
                let (own, mut result): (Vec<_>, Vec<_>) =
                    (of(world.rank()).collect(), of(9).collect());
                world.allreduce(Op::Max, &own, &mut result).await.unwrap();
                assert!((0..len).all(|i| result[i] == Located::new(2, (2 - i % 3) as u64)));
                world.allreduce(Op::Replace, &own, &mut result).await.unwrap();
                assert!(result.into_iter().eq(of(2)));
            }
        });
        join_all(ranks).await;
    });
}
