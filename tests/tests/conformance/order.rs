//! Messages match in the order of posting, whatever their size or path.

use std::pin::pin;

use futures::StreamExt;
use telpher::datatype::{Datatype, View};
use telpher::{Any, Communicator, Peer};
use telpher_harness::conformance;
use telpher_harness::fabric::{Fabric, Links, Variant, poll_once, post, posted, spawn};
use telpher_harness::payload::pattern;
use tokio::{join, try_join};

use crate::messages::product;

conformance!(
    kth_posted_receive_gets_the_kth_send,
    kth_late_receive_gets_the_kth_send;
    pairs:
    first_poll_fixes_the_order,
    first_poll_fixes_the_order_when_the_task_has_no_budget,
    send_that_is_not_polled_again_blocks_no_other,
    receive_that_is_not_polled_again_blocks_no_other,
    counters_wrap_without_loss,
);

/// How many messages are in flight at once.
const BATCH: usize = 120;

/// The lengths of one batch: both sides of the eager limit in turn, and a mebibyte once in each `period`.
fn lengths(fabric: &Fabric, period: usize) -> Vec<usize> {
    let (eager, long) =
        (fabric.eager_limit(), if fabric.is_emulated() { 64 << 10 } else { 1 << 20 });
    let mut short = [8, eager - 1, eager, eager + 1, 0].into_iter().cycle();
    let is_long = |k| k % period == BATCH / 2 % period;
    (0..BATCH).map(|k| if is_long(k) { long } else { short.next().unwrap() }).collect()
}

async fn send_numbered(world: Communicator, lengths: Vec<usize>, batches: usize) {
    let peer = world.peer(1).unwrap();
    let strided = Datatype::of::<u8>().vector(lengths[BATCH / 2] / 64, 64, 128).unwrap();
    let is_strided = |k: usize| lengths[k] == lengths[BATCH / 2];
    let mut messages: Vec<_> =
        (0..BATCH).map(|k| vec![0u8; lengths[k] << u8::from(is_strided(k))]).collect();
    for batch in 0..batches {
        let mut requests = world.requests();
        for (k, message) in messages.iter_mut().enumerate() {
            if let Some(start) = message.first_chunk_mut() {
                *start = (batch * BATCH + k).to_ne_bytes();
            }
            let view =
                if is_strided(k) { strided.view(message).unwrap() } else { View::from(&*message) };
            requests.send(&peer, 7, view);
        }
        // A marker after the whole batch, so that the receiver can tell when it has arrived.
        requests.send(&peer, 8, "");
        requests.await.unwrap();
        peer.recv(9, &mut [0u8; 0]).await.unwrap();
    }
}

async fn check_order(fabric: &Fabric, is_late: bool, period: usize) {
    let [sender, world] = fabric.ranks_with(fabric.config().unexpected_messages(2 * BATCH)).await;
    let (lengths, batches) = (lengths(fabric, period), fabric.times(100_000).div_ceil(BATCH));
    let send = spawn(send_numbered(sender, lengths.clone(), batches));
    let peer = world.peer(0).unwrap();
    let mut buffers: Vec<_> =
        lengths.iter().map(|&len| vec![0u8; len.max(fabric.eager_limit() + 1)]).collect();
    let receive = async {
        for batch in 0..batches {
            if is_late {
                peer.probe(8).await.unwrap();
            }
            let mut requests = world.requests();
            for (k, buffer) in buffers.iter_mut().enumerate() {
                match (batch % 2, k % 4) {
                    (1, 1) => requests.recv(&peer, Any, buffer),
                    (1, 2) => requests.recv_any(7, buffer),
                    (1, 3) => requests.recv_any(Any, buffer),
                    _ => requests.recv(&peer, 7, buffer),
                };
            }
            if batch > 0 && !is_late {
                peer.send(9, "").await.unwrap();
            }
            while let Some(completion) = requests.next().await {
                assert_eq!(completion.result.unwrap().len(), lengths[completion.index]);
            }
            drop(requests);
            for (k, buffer) in buffers.iter().enumerate().filter(|&(k, _)| lengths[k] > 0) {
                assert_eq!(usize::from_ne_bytes(*buffer.first_chunk().unwrap()), batch * BATCH + k);
            }
            peer.recv(8, &mut [0u8; 0]).await.unwrap();
            if is_late || batch + 1 == batches {
                peer.send(9, "").await.unwrap();
            }
        }
    };
    join!(send, receive);
}

async fn kth_posted_receive_gets_the_kth_send(fabric: &Fabric) {
    check_order(fabric, false, BATCH).await;
}

async fn kth_late_receive_gets_the_kth_send(fabric: &Fabric) {
    check_order(fabric, true, BATCH).await;
}

/// It moves 16 GiB each time, so it runs once for each transport that is not emulated.
#[test]
fn order_holds_when_every_sixth_message_is_long_and_strided() {
    for (links, is_late) in product(&[Links::Shm, Links::Tcp], &[false, true]) {
        Fabric::of_ranks(links, Variant::Threads)
            .run(async |fabric| check_order(fabric, is_late, 6).await);
    }
}

async fn next_len(peer: &Peer) -> usize {
    peer.recv_vec::<u8>(0).await.unwrap().1.len()
}

async fn first_poll_fixes_the_order(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let long = pattern(0, fabric.long());
    let (made_first, mut made_second) = (a.send(0, "short"), pin!(a.send(0, &long)));
    post(made_second.as_mut()).await;
    made_first.await.unwrap();
    assert_eq!(join!(made_second, next_len(&b)).1, long.len());
    assert_eq!(next_len(&b).await, 5);

    let (mut made_first, mut made_second) = (pin!(b.recv_vec::<u8>(0)), pin!(b.recv_vec::<u8>(0)));
    post(made_second.as_mut()).await;
    post(made_first.as_mut()).await;
    a.send(0, "1").await.unwrap();
    a.send(0, "2").await.unwrap();
    assert_eq!(made_first.await.unwrap().0, b"2");
    assert_eq!(made_second.await.unwrap().0, b"1");
}

async fn first_poll_fixes_the_order_when_the_task_has_no_budget(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::consume_budget().await;
    }
    let mut first = pin!(a.send(0, "1"));
    assert!(futures::poll!(first.as_mut()).is_pending());
    tokio::task::yield_now().await;
    a.send(0, "22").await.unwrap();
    first.await.unwrap();
    assert_eq!((next_len(&b).await, next_len(&b).await), (1, 2));
}

async fn send_that_is_not_polled_again_blocks_no_other(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let long = pattern(0, fabric.long());
    // Poll until the CTS has allowed the send more data than the link has room for.
    let mut idle = posted(futures::future::maybe_done(a.send(1, &long))).await;
    b.probe(1).await.unwrap();
    let its_receive = posted(b.recv_vec::<u8>(1)).await;
    fabric.settle().await;
    _ = poll_once(idle.as_mut()).await;

    assert_eq!(join!(a.send(0, &long), next_len(&b)).1, long.len());
    assert!(join!(&mut idle, its_receive).1.unwrap().0 == long);
    idle.as_mut().take_output().unwrap().unwrap();
}

async fn receive_that_is_not_polled_again_blocks_no_other(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let long = pattern(0, fabric.long());
    let its_send = spawn({
        let (a, long) = (a.clone(), long.clone());
        async move { a.send(1, &long).await }
    });
    b.probe(1).await.unwrap();
    let idle = posted(b.recv_vec::<u8>(1)).await;

    assert_eq!(join!(a.send(0, &long), next_len(&b)).1, long.len());
    assert!(try_join!(its_send, idle).unwrap().1.0 == long);
}

async fn counters_wrap_without_loss(fabric: &Fabric) {
    let (a, b) = fabric.pair_with(fabric.config().near_wrap(true)).await;
    let count = fabric.times(200_000);
    let send = spawn(async move {
        for number in 0..count {
            a.send(0, &[number]).await.unwrap();
        }
        for number in count..count + 30 {
            a.send_sync(0, &[number]).await.unwrap();
        }
    });
    fabric.settle().await;
    for expected in 0..count + 30 {
        let mut number = [usize::MAX];
        b.recv(0, &mut number).await.unwrap();
        assert_eq!(number, [expected]);
    }
    send.await;
}
