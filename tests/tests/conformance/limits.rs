//! Credits and budgets: a slow receiver's memory is bounded, and nothing is lost.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::join_all;
use telpher::Error;
use telpher_harness::fabric::{Fabric, ends, poll_once, post, posted, spawn, transfer, wait_until};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, conformance, warnings};
use tokio::try_join;

conformance!(
    past_the_byte_budget_only_headers_are_sent,
    past_the_message_limit_senders_wait_with_a_warning,
    buffered_send_past_its_budget_waits_with_a_warning,
    all_to_all_traffic_finishes_with_full_queues;
    pairs:
    sends_dropped_while_they_wait_for_credit_give_it_back,
    recv_vec_refuses_a_message_above_its_limit,
    budgets_may_be_unlimited,
);

async fn past_the_byte_budget_only_headers_are_sent(fabric: &Fabric) {
    let config = fabric.roomy_config().eager_limit(1024).unexpected_bytes(64 << 10);
    let ranks = fabric.ranks_with(config).await;
    let (a, b) = ends(&ranks);
    let (window, _other) = try_join!(ranks[0].window::<u8>(0), ranks[1].window::<u8>(8)).unwrap();
    let messages: Vec<_> = (0..fabric.times(10_000)).map(|tag| pattern(tag, 1024)).collect();
    let mut requests = ranks[0].requests();
    for (tag, message) in (0..).zip(&messages) {
        requests.send(&a, tag, message);
    }
    let receive = async {
        b.probe(messages.len() as u64 - 1).await?;
        let audit = ranks[1].audit();
        assert_eq!((audit.messages, audit.unexpected_bytes), (messages.len(), 64 << 10));
        window.on(1)?.put(0, "passes").await?;
        for (tag, message) in messages.iter().enumerate().rev() {
            assert_same(&b.recv_vec::<u8>(tag as u64).await?.0, message);
        }
        Ok(())
    };
    try_join!(requests, receive).unwrap();
}

async fn past_the_message_limit_senders_wait_with_a_warning(fabric: &Fabric) {
    let ranks = fabric.ranks_with(fabric.config().unexpected_messages(20)).await;
    let (a, b) = ends(&ranks);
    let sent = Arc::new(AtomicUsize::new(0));
    let send = spawn({
        let (a, sent) = (a.clone(), sent.clone());
        async move {
            for tag in 0..100 {
                a.send(tag, "").await.unwrap();
                sent.fetch_add(1, Ordering::Relaxed);
            }
        }
    });
    b.probe(19).await.unwrap();
    fabric.settle().await;
    assert_eq!((sent.load(Ordering::Relaxed), ranks[1].audit().messages), (20, 20));

    // Collectives, one-sided traffic and the replies to the other direction all pass.
    let (window, _other) = try_join!(ranks[0].window::<u8>(0), ranks[1].window::<u8>(8)).unwrap();
    window.on(1).unwrap().put(0, "passes").await.unwrap();
    window.on(1).unwrap().get(0, &mut [0u8; 8]).await.unwrap();
    try_join!(ranks[0].barrier(), ranks[1].barrier()).unwrap();
    try_join!(b.send_sync(0, "back"), a.recv_vec::<u8>(0)).unwrap();

    for tag in 0..100 {
        assert_eq!(b.recv_vec::<u8>(telpher::Any).await.unwrap().1.tag(), tag);
    }
    send.await;
    warnings::expect("TELPHER_UNEXPECTED_MESSAGES", 1).await;
}

async fn sends_dropped_while_they_wait_for_credit_give_it_back(fabric: &Fabric) {
    let (a, b) = fabric.pair_with(fabric.config().unexpected_messages(1)).await;
    a.send(0, "fills the limit").await.unwrap();
    for len in fabric.lengths() {
        post(pin!(a.send(0, &pattern(0, len)))).await;
    }
    let receive = async { Ok([b.recv_vec::<u8>(0).await?.0, b.recv_vec::<u8>(0).await?.0]) };
    let ((), received) = try_join!(a.send(0, "last"), receive).unwrap();
    assert_eq!(received, [&b"fills the limit"[..], b"last"]);
}

async fn buffered_send_past_its_budget_waits_with_a_warning(fabric: &Fabric) {
    let ranks = fabric.ranks_with(fabric.config().buffered_bytes(250_000)).await;
    let (a, b) = ends(&ranks);
    let data = pattern(0, 100_000);
    for _ in 0..2 {
        a.send_buffered(0, &data).await.unwrap();
        a.send_buffered(0, &data).await.unwrap();
        let mut third = posted(a.send_buffered(0, &data)).await;
        fabric.settle().await;
        assert!(poll_once(third.as_mut()).await.is_pending());
        let received = transfer(third, join_all((0..3).map(|_| b.recv_vec::<u8>(0)))).await;
        received.into_iter().for_each(|result| assert_same(&result.unwrap().0, &data));
        wait_until("the copies are freed", || ranks[0].audit().buffered_bytes == 0).await;
    }
    warnings::expect("TELPHER_BUFFERED_BYTES", 1).await;
}

async fn recv_vec_refuses_a_message_above_its_limit(fabric: &Fabric) {
    let (a, b) = fabric.pair_with(fabric.config().recv_vec_limit(20_000)).await;
    let data = pattern(0, 20_001);
    let result = transfer(a.send(0, &data), b.recv_vec::<u8>(0)).await;
    assert_err!(result, Error::TooLong { limit: 20_000, .. });
    assert_same(&try_join!(a.send(0, &data[1..]), b.recv_vec::<u8>(0)).unwrap().1.0, &data[1..]);
}

async fn budgets_may_be_unlimited(fabric: &Fabric) {
    let config = fabric.config().unexpected_bytes(usize::MAX).buffered_bytes(usize::MAX);
    let (a, b) = fabric.pair_with(config.unexpected_messages(4)).await;
    let data = pattern(0, 100);
    for _ in 0..20 {
        a.send_buffered(0, &data).await.unwrap();
        drop(b.claim(0).await.unwrap());
        assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &data);
    }
}

async fn all_to_all_traffic_finishes_with_full_queues(fabric: &Fabric) {
    let (rounds, lengths) = (fabric.times(300), [0, 40, fabric.eager_limit(), 40_000]);
    let ranks = fabric.ranks::<4>().await.map(|world| async move {
        let peers: Vec<_> = (0..world.size()).map(|rank| world.peer(rank).unwrap()).collect();
        let outgoing = lengths.map(|len| pattern(world.rank(), len));
        let expected: Vec<_> = (0..4).map(|rank| lengths.map(|len| pattern(rank, len))).collect();
        for _ in 0..rounds {
            let mut incoming = vec![lengths.map(|len| vec![0; len]); 4];
            let mut requests = world.requests();
            for (peer, incoming) in peers.iter().zip(&mut incoming) {
                for (from, into) in outgoing.iter().zip(incoming) {
                    requests.send(peer, 0, from);
                    requests.recv(peer, 0, into);
                }
            }
            requests.await.unwrap();
            assert!(incoming == expected);
        }
    });
    join_all(ranks.map(spawn)).await;
}
