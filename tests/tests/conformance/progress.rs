//! Sharing the executor, sleeping, and waking up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures::future::{join_all, poll_fn};
use telpher_harness::conformance;
use telpher_harness::fabric::{Fabric, spawn};
use telpher_harness::payload::pattern;
use tokio::{join, try_join};

conformance!(
    long_transfer_yields_between_segments,
    loop_of_sends_that_never_wait_still_yields,
    many_tasks_share_one_peer;
    pairs:
    no_wake_up_is_lost_around_the_end_of_the_spin,
    waiting_receive_is_not_polled_while_nothing_happens,
    siblings_in_one_task_share_its_budget_for_copying,
);

async fn no_wake_up_is_lost_around_the_end_of_the_spin(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let rounds = fabric.times(10_000);
    let sides = [(a, 0), (b, 1)].map(|(peer, side)| async move {
        let mut random = fastrand::Rng::with_seed(side as u64);
        for round in 0..2 * rounds {
            if round % 2 == side {
                let until = Instant::now() + Duration::from_micros(random.u64(0..100));
                while Instant::now() < until {
                    tokio::task::yield_now().await;
                }
                peer.send(0, &[round]).await.unwrap();
            } else {
                assert_eq!(peer.recv_vec::<usize>(0).await.unwrap().0, [round]);
            }
        }
    });
    join_all(sides.map(spawn)).await;
}

/// Counts the polls of a future.
async fn counted<F: Future>(polls: &AtomicUsize, future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    poll_fn(|cx| {
        polls.fetch_add(1, Ordering::Relaxed);
        future.as_mut().poll(cx)
    })
    .await
}

async fn waiting_receive_is_not_polled_while_nothing_happens(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let polls = Arc::new(AtomicUsize::new(0));
    let receive = spawn({
        let polls = polls.clone();
        async move { counted(&polls, b.recv_vec::<u8>(0)).await }
    });
    // Wait until the receive has stopped spinning, and then for much longer than any of the runtime's timers.
    let mut before = 0;
    while before == 0 || before != polls.load(Ordering::Relaxed) {
        before = polls.load(Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(polls.load(Ordering::Relaxed), before);
    try_join!(a.send(0, ""), receive).unwrap();
}

async fn long_transfer_yields_between_segments(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    let (a, b) = (zero.peer(1).unwrap(), one.peer(0).unwrap());
    let len = if fabric.is_emulated() { 3 << 20 } else { 64 << 20 };
    let (data, mut into) = (pattern(0, len), vec![0u8; len]);
    let check = |what: &str, polls: &AtomicUsize| {
        let polls = polls.swap(0, Ordering::Relaxed);
        assert!(polls >= len / (2 << 20), "{what} took {polls} polls");
    };
    let polls = AtomicUsize::new(0);

    counted(&polls, a.send_buffered(0, &data)).await.unwrap();
    check("a buffered send", &polls);
    counted(&polls, b.recv(0, &mut into)).await.unwrap();
    check("a receive", &polls);
    let buffer = zero.buffer::<u8>(len).unwrap();
    let send = spawn(async move { a.send_owned(0, buffer).await.0 });
    counted(&polls, b.recv(0, &mut into)).await.and(send.await).unwrap();
    check("a receive from a pool buffer", &polls);

    let (window, _other) = try_join!(zero.window::<u8>(0), one.window::<u8>(len)).unwrap();
    counted(&polls, window.on(1).unwrap().put(0, &data)).await.unwrap();
    check("a put", &polls);
    counted(&polls, window.on(1).unwrap().get(0, &mut into)).await.unwrap();
    check("a get", &polls);
}

async fn loop_of_sends_that_never_wait_still_yields(fabric: &Fabric) {
    let [world, _] = fabric.ranks().await;
    let (itself, polls) = (world.peer(0).unwrap(), AtomicUsize::new(0));
    let busy = async {
        for _ in 0..1000 {
            itself.send(0, "").await.unwrap();
            itself.recv(0, &mut [0u8; 0]).await.unwrap();
        }
    };
    counted(&polls, busy).await;
    assert!(polls.into_inner() > 10);
}

async fn siblings_in_one_task_share_its_budget_for_copying(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (data, polls) = (pattern(0, 400 << 10), AtomicUsize::new(0));
    let sends = async {
        for _ in 0..20 {
            a.send_buffered(0, &data).await.unwrap();
        }
    };
    counted(&polls, sends).await;
    assert!(polls.swap(0, Ordering::Relaxed) >= 4);
    let received = counted(&polls, join_all((0..20).map(|_| b.recv_vec::<u8>(0)))).await;
    assert!(received.into_iter().all(|result| result.unwrap().0 == data));
    assert!(polls.into_inner() >= 4);
}

async fn many_tasks_share_one_peer(fabric: &Fabric) {
    let [zero, one] = fabric.ranks_with(fabric.roomy_config()).await;
    let tasks = (0..fabric.times(2000)).map(|number| {
        let (a, b) = (zero.peer(1).unwrap(), one.peer(0).unwrap());
        let data = pattern(number, number * 7919 % 50_000);
        let receive = spawn(async move { b.recv_vec::<u8>(number as u64).await.unwrap().0 });
        let send = spawn(async move { a.send(number as u64, &data).await.map(|()| data).unwrap() });
        async { matches!(join!(send, receive), (sent, received) if sent == received) }
    });
    assert!(join_all(tasks).await.into_iter().all(|is_same| is_same));
}
