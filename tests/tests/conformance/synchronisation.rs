//! Notifications, locks, fences and lending, and targets that do not await.

use std::pin::pin;

use futures::future::{join_all, try_join_all};
use telpher::datatype::{Datatype, Op};
use telpher::{Any, Error, Window};
use telpher_harness::fabric::{Fabric, poll_once, post, posted, spawn};
use telpher_harness::{assert_err, conformance, one_sided};
use tokio::runtime::Builder;
use tokio::{join, try_join};

use crate::windows::{contents, windows};

one_sided!(
    notification_never_arrives_before_its_data,
    notifications_match_within_their_window_alone,
    one_sided_traffic_passes_unreceived_messages,
    exclusive_lock_keeps_every_other_task_out,
    shared_locks_wait_only_for_exclusive_ones,
    locks_of_a_rank_that_dies_are_released,
    locks_of_a_rank_that_is_still_closing_are_released,
    waiting_on_a_target_that_dies_fails,
    dropped_and_forgotten_puts_land_by_the_fence,
    fences_of_different_windows_do_not_meet,
    part_is_lent_only_when_no_rank_can_reach_it,
    lending_that_is_dropped_ends_all_access,
);

conformance!(@on shm_apart, of_ranks, Shm, Default: operations_complete_while_the_target_computes);
#[cfg(feature = "rdma")]
conformance!(@on rdma_apart, of_ranks, Rdma, Default: operations_complete_while_the_target_computes);

async fn notification_never_arrives_before_its_data(fabric: &Fabric) {
    let (rounds, longest) = (fabric.times(3000).max(60) as u64, fabric.long() / 16);
    let [window, there] = windows::<u64, 2>(&fabric.ranks().await, [0, 2 * longest]).await;
    let layout = move |round| {
        let (count, stride) =
            if round % 30 < 2 { (longest, 1 + round % 2) } else { (round % 3 * 500, 1) };
        Datatype::of::<u64>().vector(count, 1, stride as isize).unwrap()
    };
    let produce = spawn(async move {
        for round in 0..rounds {
            let layout = layout(round as usize);
            window.on(1)?.put_notify((0, &layout), &vec![round; layout.size() / 8], round).await?;
            window.notified_by(1, round).await?;
        }
        Ok::<_, Error>(())
    });
    for round in 0..rounds {
        let (status, layout) = (there.notified(Any).await.unwrap(), layout(round as usize));
        let mut values = vec![u64::MAX; layout.size() / 8];
        there.read((0, &layout), &mut values).unwrap();
        assert_eq!((status.source(), status.tag()), (0, round));
        assert!(values.iter().all(|&value| value == round));
        there.on(0).unwrap().put_notify(0, &[0u64; 0], round).await.unwrap();
    }
    produce.await.unwrap();
}

async fn notifications_match_within_their_window_alone(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let (first, second) =
        (windows::<u8, 3>(&ranks, [1; 3]).await, windows::<u8, 3>(&ranks, [1; 3]).await);
    let mut message = posted(ranks[0].recv_vec::<u8>(Any)).await;
    for (window, tag) in [(&second[1], 1), (&first[1], 2), (&first[2], 1), (&first[0], 3)] {
        window.on(0).unwrap().put_notify(0, "x", tag).await.unwrap();
    }
    assert_eq!(first[0].notified(1).await.unwrap().source(), 2);
    assert_eq!(first[0].notified_by(0, Any).await.unwrap().tag(), 3);
    assert_err!(first[0].notified_by(3, Any).await, Error::NoSuchRank { .. });
    assert!(poll_once(message.as_mut()).await.is_pending());
    // The two unreceived notifications must be freed with their windows, or the final audit finds them.
}

async fn one_sided_traffic_passes_unreceived_messages(fabric: &Fabric) {
    let ranks = fabric.ranks_with(fabric.config().unexpected_messages(4)).await;
    let [window, there] = windows::<u64, 2>(&ranks, [0, 1]).await;
    let (peer, target) = (ranks[0].peer(1).unwrap(), window.on(1).unwrap());
    let sends = posted(try_join_all((0..8).map(|_| peer.send(0, "")))).await;

    let guard = target.lock().await.unwrap();
    target.fetch_add(0, 1).await.unwrap();
    try_join!(target.put_notify(0, &[2u64], 0), there.notified(0)).unwrap();
    drop(guard);
    try_join!(window.fence(), there.fence()).unwrap();
    try_join!(sends, try_join_all((0..8).map(|_| ranks[1].recv_vec::<u8>(0)))).unwrap();
}

async fn exclusive_lock_keeps_every_other_task_out(fabric: &Fabric) {
    let rounds = fabric.times(1000);
    let windows = windows::<usize, 3>(&fabric.ranks().await, [2, 0, 0]).await;
    let work = windows.iter().chain(&windows).cloned().map(|window| async move {
        let (target, mut pair) = (window.on(0)?, [0usize; 2]);
        for _ in 0..rounds {
            let guard = target.lock().await?;
            target.get(0, &mut pair).await?;
            target.put(0, &[pair[0] + 1]).await?;
            tokio::task::yield_now().await;
            target.put(1, &[pair[1] + 1]).await?;
            drop(guard);

            let _guard = target.lock_shared().await?;
            target.get(0, &mut pair).await?;
            assert_eq!(pair[0], pair[1]);
        }
        Ok::<_, Error>(())
    });
    try_join_all(work.map(spawn)).await.unwrap();
    assert_eq!(contents(&windows[0]), [6 * rounds; 2]);
}

async fn shared_locks_wait_only_for_exclusive_ones(fabric: &Fabric) {
    let windows = windows::<u8, 3>(&fabric.ranks().await, [0; 3]).await;
    let [own, near, far] = windows.each_ref().map(|window| window.on(0).unwrap());
    let readers = try_join!(own.lock_shared(), near.lock_shared(), far.lock_shared()).unwrap();
    let mut writer = posted(far.lock()).await;
    let mut late_reader = posted(far.lock_shared()).await;
    fabric.settle().await;
    post(writer.as_mut()).await;
    post(late_reader.as_mut()).await;

    // Another part's lock is another lock.
    drop(windows[0].on(1).unwrap().lock().await.unwrap());
    drop(writer);
    drop((late_reader.await.unwrap(), readers));
    drop(near.lock().await.unwrap());
}

async fn locks_of_a_rank_that_dies_are_released(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let windows = windows::<u8, 3>(&ranks, [1; 3]).await;
    let _held = windows[2].on(0).unwrap().lock().await.unwrap();
    let waiting = posted(windows[1].on(0).unwrap().lock()).await;
    ranks[2].crash();
    drop(waiting.await.unwrap());
}

async fn locks_of_a_rank_that_is_still_closing_are_released(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let [window, there] = windows::<u8, 2>(&ranks, [1; 2]).await;
    let _held = window.on(1).unwrap().lock().await.unwrap();
    ranks[0].peer(1).unwrap().send_buffered(0, &vec![0u8; 100_000]).await.unwrap();
    let receive = async {
        let _guard = there.on(1)?.lock().await?;
        ranks[1].recv_vec::<u8>(0).await
    };
    try_join!(ranks[0].close(), receive).unwrap();
}

async fn waiting_on_a_target_that_dies_fails(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let [window, there] = windows::<u64, 2>(&ranks, [1; 2]).await;
    let (_held, target) = (there.on(1).unwrap().lock().await.unwrap(), window.on(1).unwrap());
    let all = async { join!(target.lock(), window.notified_by(1, Any), window.fence()) };
    let waiting = posted(all).await;
    ranks[1].crash();
    let (locked, notified, fenced) = waiting.await;
    let results = [
        locked.map(drop),
        notified.map(drop),
        fenced,
        target.fetch_add(0, 1).await.map(drop),
        target.accumulate(0, Op::Sum, &[0u64; 0]).await,
        window.shared_batch().put(1, 0, &[1u64]).await,
    ];
    results.iter().for_each(|result| assert_err!(*result, Error::PeerLost { rank: 1, .. }));
}

async fn dropped_and_forgotten_puts_land_by_the_fence(fabric: &Fabric) {
    let (ranks, len) = (fabric.unaudited().await, fabric.long());
    let windows = windows::<u8, 3>(&ranks, [0, 0, len]).await;
    for round in 1..=8 {
        let data = vec![round; len];
        let mut put = Box::pin(windows[1].on(2).unwrap().put(0, &data));
        _ = poll_once(put.as_mut()).await;
        if round % 2 == 0 {
            drop(put)
        } else {
            std::mem::forget(put)
        }
        try_join_all(windows.iter().map(Window::fence)).await.unwrap();
        windows[2].write(0, &vec![0u8; len]).unwrap();
        fabric.settle().await;
        assert!(contents(&windows[2]).iter().all(|&byte| byte == 0), "it landed after the fence");
    }
}

async fn fences_of_different_windows_do_not_meet(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let (first, second) =
        (windows::<u8, 2>(&ranks, [1; 2]).await, windows::<u8, 2>(&ranks, [1; 2]).await);
    let results = <[_; 2]>::from(join!(first[0].fence(), second[1].fence()));
    assert!(results.iter().all(Result::is_err), "{results:?}");
    assert!(results.iter().any(|result| matches!(result, Err(Error::Collective { .. }))));
}

async fn part_is_lent_only_when_no_rank_can_reach_it(fabric: &Fabric) {
    let mut windows = windows::<u32, 3>(&fabric.ranks().await, [2, 0, 3]).await;
    let batch = windows[1].batch();
    for window in join_all(windows.iter_mut().map(|w| w.lend(|_| panic!()))).await {
        assert_err!(window, Error::WindowInUse { rank: 1, .. });
    }
    drop(batch);
    assert!(windows[1].shared_batch().put(0, 2, &[0u32]).await.is_err());

    let mut dropped = windows[1].batch();
    dropped.accumulate(2, 1, Op::Sum, &[5u32]).await.unwrap();
    drop(dropped);
    let add_ten = |values: &mut [u32]| values.iter_mut().map(|value| *value += 10).count();
    let lengths = try_join_all(windows.iter_mut().map(|window| window.lend(add_ten))).await;
    assert_eq!(lengths.unwrap(), [2, 0, 3]);
    assert_eq!(windows[0].on(2).unwrap().load(1).await.unwrap(), 15);
}

async fn lending_that_is_dropped_ends_all_access(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let [mut window, mut there] = windows::<u32, 2>(&ranks, [1; 2]).await;
    post(pin!(window.lend(|_| ()))).await;
    assert_err!(window.on(1), Error::WindowLent);
    assert_err!(window.batch().put(1, 0, &[1u32]).await, Error::WindowLent);
    assert_err!(there.lend(|_| ()).await, Error::CollectiveAbandoned { rank: 0, .. });
}

/// The origin runs on another thread, while the only thread of both ranks' runtime is blocked.
async fn operations_complete_while_the_target_computes(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let [window, there] = windows::<u64, 2>(&ranks, [0, 64]).await;
    let (counters, _theirs) = try_join!(ranks[0].counters(0), ranks[1].counters(1)).unwrap();
    let column = Datatype::of::<u64>().vector(8, 1, 8).unwrap();
    for round in 0..20 {
        // The target has just been polling in odd rounds, and has gone to sleep in even ones.
        try_join!(window.fence(), there.fence()).unwrap();
        if round % 2 == 0 {
            fabric.settle().await;
        }
        let operate = async {
            let target = window.on(1)?;
            let _guard = target.lock().await?;
            target.accumulate((1, &column), Op::Sum, &[1u64; 8]).await?;
            let mut batch = window.batch();
            batch.accumulate(1, 0, Op::Sum, &[1u64]).await?;
            batch.finish().await?;
            Ok::<_, Error>((target.load(57).await?, counters.on(1)?.fetch_add(0, 1).await?))
        };
        let apart = || Builder::new_current_thread().build().unwrap().block_on(operate);
        let result = std::thread::scope(|scope| scope.spawn(apart).join().unwrap());
        assert_eq!((result.unwrap(), contents(&there)[0]), ((round + 1, round), round + 1));
    }
}
