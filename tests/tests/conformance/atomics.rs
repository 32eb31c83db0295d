//! Accumulates and atomics.

use std::pin::Pin;

use futures::future::{join_all, maybe_done, try_join_all};
use telpher::datatype::{Located, Op, Plain, Reducible, View, bytes_of, bytes_of_mut, reduce};
use telpher::{Communicator, Error};
use telpher_harness::fabric::{Fabric, Links, drop_after, spawn};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, one_sided};
use tokio::try_join;

use crate::windows::{contents, windows};

one_sided!(
    every_reduction_gives_the_local_result_and_the_old_values,
    accumulate_is_right_at_every_length_and_offset,
    scaled_sum_multiplies_what_it_adds,
    accumulates_and_fetch_adds_on_one_word_lose_nothing,
    fetch_adds_are_a_permutation_and_no_read_is_torn,
    compare_and_swap_lets_one_rank_win_each_round,
    structs_are_swapped_whole,
    accumulates_from_one_origin_apply_in_the_order_of_first_polls,
    dropped_accumulate_leaves_whole_values_by_the_fence,
    byte_window_has_typed_views,
    counters_hand_out_each_ticket_once,
);

async fn every_reduction_gives_the_local_result_and_the_old_values(fabric: &Fabric) {
    async fn check<T: Reducible + Default>(ranks: &[Communicator; 3]) {
        let windows = windows::<T, 3>(ranks, [37; 3]).await;
        let [mut before, mut data, mut old] = [[T::default(); 37]; 3];
        for (number, &op) in Op::ALL.iter().enumerate() {
            let (origin, owner) = [(0, 0), (0, 1), (1, 2), (2, 0)][number % 4];
            bytes_of_mut(&mut before).copy_from_slice(&pattern(number, 37 * size_of::<T>()));
            bytes_of_mut(&mut data).copy_from_slice(&pattern(99 + number, 37 * size_of::<T>()));
            windows[owner].write(0, &before).unwrap();
            let (target, mut expected) = (windows[origin].on(owner).unwrap(), before);

            let result = target.get_accumulate(0, op, &data, &mut old).await;
            if let Err(undefined) = reduce(op, &data, &mut expected) {
                assert_err!(result, Error::Datatype(error) if error == undefined);
                continue;
            }
            result.unwrap();
            assert_same(bytes_of(&old), bytes_of(&before));
            let fetched = target.fetch_and_op(36, op, data[0]).await.unwrap();
            assert_same(bytes_of(&[fetched]), bytes_of(&expected[36..]));
            target.accumulate(0, op, &data[..36]).await.unwrap();
            reduce(op, &data[..1], &mut expected[36..]).unwrap();
            reduce(op, &data[..36], &mut expected[..36]).unwrap();
            assert_same(bytes_of(&contents(&windows[owner])), bytes_of(&expected));
        }
    }
    let ranks = fabric.ranks().await;
    check::<i8>(&ranks).await;
    check::<u16>(&ranks).await;
    check::<f32>(&ranks).await;
    check::<i64>(&ranks).await;
    check::<[f64; 3]>(&ranks).await;
    check::<Located<f32>>(&ranks).await;
}

async fn accumulate_is_right_at_every_length_and_offset(fabric: &Fabric) {
    let size = fabric.long() / 12 + 1;
    let windows = windows::<Located<f32>, 2>(&fabric.ranks().await, [size; 2]).await;
    for owner in [0, 1] {
        let (target, mut expected) = (windows[0].on(owner).unwrap(), contents(&windows[owner]));
        // Elements have 12 bytes, so frame boundaries fall inside them.
        for (round, len) in (1..=65).chain([size - 3, size]).enumerate() {
            let (at, mut old) =
                (size - len - round % 3 * usize::from(len < 66), vec![Located::default(); len]);
            let data: Vec<_> =
                (0..len).map(|i| Located::new((round + i % 5) as f32, i as u64)).collect();
            target.get_accumulate(at, Op::Max, &data, &mut old).await.unwrap();
            assert!(old == expected[at..][..len]);
            reduce(Op::Max, &data, &mut expected[at..][..len]).unwrap();
        }
        let mut read = vec![Located::default(); size];
        target.get_atomic(0, &mut read).await.unwrap();
        assert!(read == expected && contents(&windows[owner]) == expected);
    }
}

async fn scaled_sum_multiplies_what_it_adds(fabric: &Fabric) {
    let len = fabric.long() / 8 + 3;
    let windows = windows::<f64, 2>(&fabric.ranks().await, [len + 1; 2]).await;
    let data: Vec<_> = (0..len).map(|i| i as f64).collect();
    for owner in [0, 1] {
        windows[0].on(owner).unwrap().add_scaled(1, 0.5, &data).await.unwrap();
        let mut batch = windows[0].batch();
        batch.add_scaled(owner, 1, -7.0, &data).await.unwrap();
        windows[0].shared_batch().add_scaled(owner, 1, 4.0, &data).await.unwrap();
        batch.finish().await.unwrap();
        assert!(contents(&windows[owner])[1..].iter().zip(&data).all(|(sum, x)| *sum == -2.5 * x));
    }
}

async fn accumulates_and_fetch_adds_on_one_word_lose_nothing(fabric: &Fabric) {
    async fn check<T>(ranks: &[Communicator; 4], rounds: usize)
    where
        T: Reducible + Default + Ord + From<u16>,
    {
        let windows = windows::<T, 4>(ranks, [1024, 0, 0, 0]).await;
        let work = windows.clone().map(|window| async move {
            let (target, mut fetched) = (window.on(0)?, Vec::new());
            for _ in 0..rounds {
                target.accumulate(0, Op::Sum, &[T::from(1); 1024]).await?;
                fetched.push(target.fetch_add(0, T::from(1)).await?);
            }
            Ok::<_, Error>(fetched)
        });
        let mut fetched = try_join_all(work.map(spawn)).await.unwrap().concat();
        fetched.sort_unstable();
        assert!(fetched.is_sorted_by(|a, b| a < b), "a value was fetched twice");
        let (sums, each) = (contents(&windows[0]), 4 * rounds as u16);
        assert!(sums[0] == T::from(2 * each) && sums[1..].iter().all(|sum| *sum == T::from(each)));
    }
    let ranks = fabric.ranks().await;
    check::<i32>(&ranks, fabric.times(1000)).await;
    check::<u64>(&ranks, fabric.times(1000)).await;
}

async fn fetch_adds_are_a_permutation_and_no_read_is_torn(fabric: &Fabric) {
    let rounds = fabric.times(50_000);
    let windows = windows::<u64, 3>(&fabric.ranks().await, [2, 0, 0]).await;
    let work = windows.clone().into_iter().enumerate().map(|(rank, window)| async move {
        let (target, mut fetched) = (window.on(0)?, Vec::new());
        for round in 0..rounds {
            fetched.push(target.fetch_add(0, 1).await?);
            if round % 8 < 2 {
                let word = match rank == round / 8 % 3 {
                    true => target.swap(1, [0, u64::MAX][round % 2]).await?,
                    false => target.load(1).await?,
                };
                assert!(word == 0 || word == u64::MAX, "{word:x} is torn");
            }
        }
        Ok::<_, Error>(fetched)
    });
    let mut fetched = try_join_all(work.map(spawn)).await.unwrap().concat();
    fetched.sort_unstable();
    assert!(fetched.into_iter().eq(0..3 * rounds as u64));
}

async fn compare_and_swap_lets_one_rank_win_each_round(fabric: &Fabric) {
    let rounds = fabric.times(3000) as u64;
    let windows = windows::<[u64; 2], 3>(&fabric.ranks().await, [0, 1, 0]).await;
    let work = windows.clone().map(|window| async move {
        let mut wins = 0;
        for round in 0..rounds {
            let old = window.on(1)?.compare_and_swap(0, [round; 2], [round + 1; 2]).await?;
            assert!(old[0] == old[1] && old[0] >= round);
            wins += u64::from(old[0] == round);
        }
        Ok::<_, Error>(wins)
    });
    assert_eq!(try_join_all(work.map(spawn)).await.unwrap().iter().sum::<u64>(), rounds);
    assert_eq!(contents(&windows[1]), [[rounds; 2]]);
}

async fn structs_are_swapped_whole(fabric: &Fabric) {
    #[derive(Clone, Copy, Debug, PartialEq, Plain)]
    #[repr(C)]
    struct Slot {
        key: u64,
        value: f64,
    }
    let [empty, first, second] = [0, 1, 2].map(|key| Slot { key, value: key as f64 });
    let windows = windows::<Slot, 2>(&fabric.ranks().await, [2; 2]).await;
    for target in [0, 1].map(|owner| windows[0].on(owner).unwrap()) {
        assert_eq!(target.compare_and_swap(1, empty, first).await.unwrap(), empty);
        assert_eq!(target.compare_and_swap(1, empty, second).await.unwrap(), first);
        assert_eq!(target.swap(1, second).await.unwrap(), first);
        assert_eq!(try_join!(target.load(0), target.load(1)).unwrap(), (empty, second));
    }
}

async fn accumulates_from_one_origin_apply_in_the_order_of_first_polls(fabric: &Fabric) {
    let len = fabric.long() / 8;
    let windows = windows::<u64, 2>(&fabric.ranks().await, [len; 2]).await;
    for owner in [0, 1] {
        let (target, tens) = (windows[0].on(owner).unwrap(), vec![10u64; len]);
        let last = try_join!(
            target.accumulate(0, Op::Replace, &tens),
            target.fetch_add(len - 1, 1),
            target.accumulate(0, Op::Product, &tens),
            target.load(len - 1),
        );
        assert_eq!(last.unwrap(), ((), 10, (), 110));

        // More than a task's budget allows in one poll.
        let swaps = (1..=1000).map(|number| maybe_done(Box::pin(target.swap(0, number))));
        let mut swaps: Vec<_> = swaps.collect();
        for swap in &mut swaps {
            _ = futures::poll!(swap);
        }
        join_all(swaps.iter_mut().rev()).await;
        let old = swaps.iter_mut().map(|swap| Pin::new(swap).take_output().unwrap().unwrap());
        assert!(old.eq([100].into_iter().chain(1..1000)));
    }
}

async fn dropped_accumulate_leaves_whole_values_by_the_fence(fabric: &Fabric) {
    const STEP: u64 = 0x0101_0101_0101_0101;
    let ranks = fabric.ranks().await;
    for len in [1, fabric.eager_limit() / 8 + 1, fabric.long() / 2] {
        let windows = windows::<u64, 2>(&ranks, [0, len]).await;
        let target = windows[0].on(1).unwrap();
        for polls in 0..6 {
            windows[1].write(0, &vec![0u64; len]).unwrap();
            let data = vec![STEP; len];
            drop_after(polls, target.accumulate(0, Op::Sum, &data)).await;
            drop(data);
            let sentinel = vec![u64::MAX; len];

            try_join!(windows[0].fence(), windows[1].fence()).unwrap();
            let fenced = contents(&windows[1]);
            assert!(fenced.iter().all(|&value| value == 0 || value == STEP));
            assert_eq!(target.load(len - 1).await.unwrap(), fenced[len - 1]);
            assert!(contents(&windows[1]) == fenced && sentinel == vec![u64::MAX; len]);
        }
    }
}

async fn byte_window_has_typed_views(fabric: &Fabric) {
    let [bytes, there] = windows::<u8, 2>(&fabric.ranks().await, [3, 30]).await;
    let (words, halves) = (bytes.view::<u64>(8).unwrap(), bytes.view::<i16>(2).unwrap());
    assert_eq!((words.len(), words.on(1).unwrap().len(), halves.on(1).unwrap().len()), (0, 2, 14));
    assert_eq!(words.on(1).unwrap().fetch_add(1, u64::MAX).await.unwrap(), 0);
    assert_eq!(halves.on(1).unwrap().swap(7, 0).await.unwrap(), -1);
    assert_eq!(contents(&there)[15..25], [0, 0, 0, 255, 255, 255, 255, 255, 255, 0]);

    let bytewise = bytes.on(1).unwrap().accumulate(0, Op::Sum, View::from(&[1.0])).await;
    assert_err!(bytewise, Error::WindowType { .. });
    assert_err!(bytes.view::<u64>(4), Error::Misaligned { alignment: 8, .. });
    assert_err!(words.on(1).unwrap().load(2).await, Error::OutOfBounds { .. });
    let beyond = bytes.view::<u8>(usize::MAX).unwrap();
    beyond.on(1).unwrap().put(0, "").await.unwrap();
    assert_err!(beyond.on(1).unwrap().put(0, "x").await, Error::OutOfBounds { .. });
}

async fn counters_hand_out_each_ticket_once(fabric: &Fabric) {
    let (ranks, rounds) = (fabric.ranks::<3>().await, fabric.times(10_000) as u64);
    let counters = try_join_all(ranks.iter().map(|world| world.counters(3))).await.unwrap();
    let has_device = matches!(fabric.links, Links::Rdma | Links::Mixed);
    assert_eq!(counters[2].on(0).unwrap().uses_device(), has_device);
    let work = counters.iter().cloned().zip(0..).map(|(counters, rank)| async move {
        let (mut tickets, mut swapped, mut wins) = (Vec::new(), Vec::new(), 0);
        for round in 0..rounds {
            tickets.push(counters.on(0)?.fetch_add(0, 1).await?);
            let old = counters.on(0)?.compare_and_swap(1, round, round + 1).await?;
            wins += u64::from(old == round);
            if round % 10 == 0 {
                swapped.push(counters.on(0)?.swap(2, 1 + 3 * round / 10 + rank).await?);
            }
        }
        assert_err!(counters.on(0)?.load(3).await, Error::OutOfBounds { .. });
        counters.fence().await?;
        Ok::<_, Error>((tickets, swapped, wins))
    });
    let (mut tickets, mut swapped, mut wins) = (Vec::new(), Vec::new(), 0);
    for result in try_join_all(work.map(spawn)).await.unwrap() {
        tickets.extend(result.0);
        swapped.extend(result.1);
        wins += result.2;
    }
    swapped.push(counters[1].on(0).unwrap().load(2).await.unwrap());
    tickets.sort_unstable();
    swapped.sort_unstable();
    assert!(tickets.into_iter().eq(0..3 * rounds) && swapped.into_iter().eq(0..=3 * rounds / 10));
    assert_eq!(wins, rounds);
}
