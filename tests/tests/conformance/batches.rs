//! Batches and shared batches.

use std::pin::pin;

use fastrand::Rng;
use futures::future::try_join_all;
use telpher::datatype::{Datatype, Op, View};
use telpher::{Error, Window};
use telpher_harness::fabric::{Fabric, Links, poll_once, spawn, wait_until};
use telpher_harness::warnings;
use telpher_harness::{assert_err, one_sided};
use tokio::try_join;

use crate::windows::{contents, windows};

one_sided!(
    random_batches_do_what_their_operations_do_one_by_one,
    batches_of_all_ranks_lose_no_increment,
    data_is_copied_in_and_may_be_misaligned,
    full_buffers_leave_before_the_batch_is_finished,
    many_idle_batches_stall_no_other,
    many_batches_wait_for_room_at_once,
    close_reports_a_lost_batch_that_is_still_in_scope,
    long_get_is_fetched_over_many_polls,
    dropped_or_forgotten_batch_takes_effect_by_the_fence,
    close_delivers_unfinished_batches,
    lost_batch_is_an_error_or_a_warning,
    dropped_get_leaves_the_other_tickets_right,
    lone_operation_of_a_shared_batch_leaves_by_itself,
    shared_batch_serves_many_tasks,
);

async fn random_batches_do_what_their_operations_do_one_by_one(fabric: &Fabric) {
    const LEN: usize = 12_000;
    let ranks = fabric.ranks().await;
    let batched = windows::<u32, 3>(&ranks, [LEN; 3]).await;
    let single = windows::<u32, 3>(&ranks, [LEN; 3]).await;
    for seed in 0..fabric.times(300) as u64 {
        let (mut random, origin) = (Rng::with_seed(seed), seed as usize % 3);
        let (mut batch, mut gets, mut next) = (batched[origin].batch(), Vec::new(), 0);
        if random.bool() {
            batch = batch.as_if_contended();
        }
        for _ in 0..random.usize(0..200) {
            let (rank, kind) = (random.usize(0..3), random.u8(0..4));
            let (count, stride) = match random.u8(0..50) {
                0 => (random.usize(0..LEN - 100), 1),
                1..8 => (random.usize(0..300), random.isize(2..6)),
                _ => (random.usize(1..4), 1),
            };
            // The ranges are often adjacent, and nearly always overlap other operations.
            let at = if random.bool() { next % 100 } else { random.usize(0..100) };
            next = at + count;
            let layout = Datatype::of::<u32>().vector(count, 1, stride).unwrap();
            let (place, target) = ((at, &layout), single[origin].on(rank).unwrap());
            let mut data: Vec<_> = (0..count).map(|_| random.u32(..)).collect();
            let op = Op::ALL[random.usize(0..Op::ALL.len())];
            match kind {
                0 => try_join!(batch.put(rank, place, &data), target.put(place, &data)),
                1 => try_join!(
                    batch.accumulate(rank, place, op, &data),
                    target.accumulate(place, op, &data)
                ),
                2 => try_join!(
                    batch.add_scaled(rank, place, 3, &data),
                    target.add_scaled(place, 3, &data)
                ),
                _ => try_join!(batch.get(rank, place, count), target.get(place, &mut data))
                    .map(|(ticket, ())| (gets.push((ticket, data)), ())),
            }
            .unwrap();
        }
        let fetched = batch.finish().await.unwrap();
        let agrees = gets.iter().all(|(ticket, data)| fetched.get(ticket).unwrap() == data);
        assert!(agrees, "seed {seed}");
        assert!(batched.each_ref().map(contents) == single.each_ref().map(contents), "seed {seed}");
    }
}

async fn batches_of_all_ranks_lose_no_increment(fabric: &Fabric) {
    let updates = fabric.times(300_000);
    let windows = windows::<u64, 3>(&fabric.ranks().await, [1000; 3]).await;
    let work = windows.clone().map(|window| async move {
        let mut batch = window.batch();
        for update in 0..updates {
            batch.accumulate(update % 3, update * 7 % 1000, Op::Sum, &[1u64]).await?;
        }
        batch.finish().await
    });
    try_join_all(work.map(spawn)).await.unwrap();
    for window in &windows {
        assert_eq!(contents(window), [3 * updates as u64 / 3000; 1000]);
    }
}

async fn data_is_copied_in_and_may_be_misaligned(fabric: &Fabric) {
    let [window, there] = windows::<f32, 2>(&fabric.ranks().await, [0, 12]).await;
    let (mut batch, mut values) = (window.batch().as_if_contended(), [1.5f32; 8]);
    let three_bytes = Datatype::from_runs(&[(0, 3)]).unwrap();
    batch.put(1, (0, &three_bytes), View::from(&[0u8; 3])).await.unwrap();
    for at in 1..=4 {
        batch.accumulate(1, at, Op::Sum, &values).await.unwrap();
        values.fill(1.0);
    }
    let ticket = batch.get(1, 0, 1).await.unwrap();
    let other = window.batch().finish().await.unwrap();
    assert_err!(other.get(&ticket), Error::ForeignTicket);
    batch.finish().await.unwrap();
    assert_eq!(contents(&there), [0.0, 1.5, 2.5, 3.5, 4.5, 4.5, 4.5, 4.5, 4.5, 3.0, 2.0, 1.0]);
}

async fn full_buffers_leave_before_the_batch_is_finished(fabric: &Fabric) {
    let [window, there] = windows::<u64, 2>(&fabric.ranks().await, [0, 1]).await;
    let mut batch = window.batch().as_if_contended();
    for _ in 0..5000 {
        batch.accumulate(1, 0, Op::Sum, &[1u64]).await.unwrap();
    }
    wait_until("full buffers have arrived", || contents(&there)[0] >= 2900).await;
    batch.finish().await.unwrap();
    assert_eq!(contents(&there), [5000]);
}

/// Together the batches exceed the limit on batch buffers.
async fn many_idle_batches_stall_no_other(fabric: &Fabric) {
    let count = if fabric.is_emulated() { 1500 } else { 30_000 };
    let [window, there] = windows::<u64, 2>(&fabric.ranks().await, [0, 50]).await;
    let mut batches: Vec<_> = (0..count).map(|_| window.batch().as_if_contended()).collect();
    for batch in &mut batches {
        batch.accumulate(1, 0, Op::Sum, &[1u64; 50]).await.unwrap();
    }
    wait_until("a batch has been sent", || contents(&there)[49] > 0).await;
    for batch in batches {
        batch.finish().await.unwrap();
    }
    assert_eq!(contents(&there), [count; 50]);
}

async fn many_batches_wait_for_room_at_once(fabric: &Fabric) {
    let count = if fabric.is_emulated() { 400 } else { 16_000 };
    let [window, there] = windows::<u64, 2>(&fabric.ranks().await, [0, 512]).await;
    let work = (0..count).map(|_| {
        let mut batch = window.batch().as_if_contended();
        spawn(async move {
            batch.accumulate(1, 0, Op::Sum, &[1u64; 512]).await?;
            batch.finish().await
        })
    });
    try_join_all(work.collect::<Vec<_>>()).await.unwrap();
    assert_eq!(contents(&there), [count; 512]);
}

async fn close_reports_a_lost_batch_that_is_still_in_scope(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let [window, _dead] = windows::<u64, 2>(&ranks, [1; 2]).await;
    let _batch = add_one(&window, 1).await;
    ranks[1].crash();
    assert!(ranks[0].peer(1).unwrap().recv(0, &mut [0u8]).await.is_err());
    assert_err!(ranks[0].close().await, Error::Undelivered { count: 1, .. });
}

async fn long_get_is_fetched_over_many_polls(fabric: &Fabric) {
    async fn polls<T>(future: impl Future<Output = T>) -> usize {
        let (mut future, mut polls) = (pin!(future), 1);
        while poll_once(future.as_mut()).await.is_pending() {
            polls += 1;
        }
        polls
    }
    let [window] = windows::<u8, 1>(&fabric.ranks().await, [1 << 20]).await;
    let repeated = Datatype::of::<u8>().hvector(32, 1 << 20, 0).unwrap();
    let mut batch = window.batch().as_if_contended();
    // One poll may zero or copy about a mebibyte.
    assert!(polls(batch.get(0, (0, &repeated), 32 << 20)).await >= 32);
    assert!(polls(batch.finish()).await >= 16);
}

async fn add_one(window: &Window<u64>, rank: usize) -> telpher::Batch<u64> {
    let mut batch = window.batch().as_if_contended();
    batch.accumulate(rank, 0, Op::Sum, &[1u64]).await.unwrap();
    batch
}

async fn dropped_or_forgotten_batch_takes_effect_by_the_fence(fabric: &Fabric) {
    let windows = windows::<u64, 3>(&fabric.unaudited().await, [1; 3]).await;
    for rank in 0..3 {
        drop(add_one(&windows[0], rank).await);
        _ = poll_once(pin!(add_one(&windows[0], rank).await.finish())).await;
    }
    // An idle batch behaves like a forgotten one.
    let idle = futures::future::join_all((0..3).map(|rank| add_one(&windows[0], rank))).await;
    try_join_all(windows.iter().map(Window::fence)).await.unwrap();
    assert_eq!(windows.each_ref().map(contents), [[3]; 3]);
    drop(idle);
}

async fn close_delivers_unfinished_batches(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let [window, there] = windows::<u64, 2>(&ranks, [0, 1]).await;
    drop(add_one(&window, 1).await);
    let mut batch = add_one(&window, 1).await;
    ranks[0].close().await.unwrap();
    assert_eq!(contents(&there), [2]);
    assert_err!(batch.put(1, 0, &[0u64]).await, Error::Closed);
    batch.finish().await.unwrap();
    assert_err!(ranks[0].window::<u8>(1).await, Error::Closed);
}

async fn lost_batch_is_an_error_or_a_warning(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let [window, survivor, _dead] = windows::<u64, 3>(&ranks, [1; 3]).await;
    let (mut finished, dropped) = (add_one(&window, 2).await, add_one(&window, 2).await);
    finished.accumulate(1, 0, Op::Sum, &[1u64]).await.unwrap();
    ranks[2].crash();
    assert!(ranks[0].peer(2).unwrap().recv(0, &mut [0u8]).await.is_err());

    assert_err!(finished.finish().await, Error::PeerLost { rank: 2, .. });
    assert_eq!((contents(&survivor), warnings::count("batch")), (vec![1], 0));
    drop(dropped);
    warnings::expect("batch", 1).await;
    assert_err!(ranks[0].close().await, Error::Undelivered { count: 1, .. });
}

async fn dropped_get_leaves_the_other_tickets_right(fabric: &Fabric) {
    let len = fabric.long() / 4;
    let [window, there] = windows::<[u32; 3], 2>(&fabric.ranks().await, [0, len]).await;
    there.write(0, &(0..len as u32).map(|i| [i; 3]).collect::<Vec<_>>()).unwrap();
    let mut batch = window.batch().as_if_contended();
    _ = poll_once(pin!(batch.get(1, 0, len))).await;
    let ticket = batch.get(1, 7, 2).await.unwrap();
    assert_eq!(batch.finish().await.unwrap().get(&ticket).unwrap(), [[7; 3], [8; 3]]);
}

async fn lone_operation_of_a_shared_batch_leaves_by_itself(fabric: &Fabric) {
    let [window, there] = windows::<u64, 2>(&fabric.ranks().await, [0, 2]).await;
    let batch = window.shared_batch();
    batch.put(1, 0, &[5u64]).await.unwrap();
    assert_eq!(contents(&there), [5, 0]);

    // The operation is sent even if its future is not polled again. On a mapped part it completes in the first poll. On
    // other parts it may do so too, if a second thread sends it meanwhile.
    let mut put = Box::pin(batch.put(1, 1, &[6u64]));
    assert!(poll_once(put.as_mut()).await.is_ready() || fabric.links != Links::Shm);
    wait_until("the put has arrived", || contents(&there) == [5, 6]).await;
}

async fn shared_batch_serves_many_tasks(fabric: &Fabric) {
    let tasks = fabric.times(10_000).max(300);
    let windows = windows::<usize, 3>(&fabric.ranks().await, [1 + 2 * tasks; 3]).await;
    let batch = windows[0].shared_batch();
    let work = (0..tasks).map(|task| {
        let (batch, rank, at) = (batch.clone(), task % 3, 1 + 2 * task);
        spawn(async move {
            let mut back = [0; 2];
            batch.put(rank, at, &[task; 2]).await?;
            let count = batch.accumulate(rank, 0, Op::Sum, &[1usize]);
            try_join!(count, batch.get(rank, at, &mut back))?;
            assert_eq!(back, [task; 2]);
            Ok::<_, Error>(())
        })
    });
    try_join_all(work).await.unwrap();
    assert_eq!(windows.iter().map(|window| contents(window)[0]).sum::<usize>(), tasks);
}
