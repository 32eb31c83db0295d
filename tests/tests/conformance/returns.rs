//! Messages that go back to the queue, because their receive was dropped before it had reported them.

use std::pin::pin;

use futures::{StreamExt, stream};
use telpher::datatype::StreamPacker;
use telpher::{Any, Error, Peer};
use telpher_harness::fabric::{Fabric, ends, post, posted};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

conformance!(
    dropped_receive_from_any_rank_leaves_a_death_to_the_next,
    returned_message_comes_before_the_close_of_its_sender;
    pairs:
    later_receives_are_rematched_when_an_earlier_one_is_dropped,
    receives_are_rematched_across_wildcards_and_long_messages,
    receives_are_rematched_when_a_send_is_dropped,
    dropped_sendrecv_returns_the_message_that_it_had_received,
    dropped_set_returns_what_it_has_not_reported_in_order,
    message_that_did_not_fit_is_still_reported,
);

/// Returns once all that `from` has posted has arrived at `at`.
async fn arrive(from: &Peer, at: &Peer) {
    try_join!(from.send(99, ""), at.recv_vec::<u8>(99)).unwrap();
}

async fn next(peer: &Peer) -> u64 {
    peer.recv_vec::<u64>(Any).await.unwrap().0[0]
}

async fn later_receives_are_rematched_when_an_earlier_one_is_dropped(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for (posted, sent, dropped) in [(2, 2, 0), (4, 4, 1), (4, 3, 0), (4, 6, 2), (3, 2, 1)] {
        let mut receives: Vec<_> = (0..posted).map(|_| Box::pin(b.recv_vec::<u64>(0))).collect();
        for receive in &mut receives {
            post(receive.as_mut()).await;
        }
        for message in 0..sent {
            a.send(0, &[message]).await.unwrap();
        }
        arrive(&a, &b).await;
        drop(receives.remove(dropped));

        let mut got = Vec::new();
        // Await the last receive first. It must not take a message that is due to an earlier one.
        while let Some(receive) = receives.pop() {
            got.insert(0, receive.await.unwrap().0[0]);
        }
        while got.len() < sent as usize {
            got.push(next(&b).await);
        }
        assert_eq!(got, Vec::from_iter(0u64..sent), "{posted} posted, and {dropped} dropped");
    }
}

async fn receives_are_rematched_across_wildcards_and_long_messages(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let messages = [0, 1, 2].map(|seed| pattern(seed, fabric.long() + seed));
    let mut sends = a.requests();
    for (tag, message) in [5, 6, 6].into_iter().zip(&messages) {
        sends.send(&a, tag, message);
    }
    arrive(&a, &b).await;
    let first = posted(b.recv_vec::<u8>(5)).await;
    let second = posted(b.recv_vec::<u8>(Any)).await;
    let third = posted(b.recv_owned(6, vec![0u8; fabric.long() + 2])).await;
    drop(first);

    let (sent, second, (status, third), last) = join!(sends, second, third, b.recv_vec::<u8>(6));
    sent.unwrap();
    assert_same(&second.unwrap().0, &messages[0]);
    assert_same(&third[..status.unwrap().len()], &messages[1]);
    assert_same(&last.unwrap().0, &messages[2]);
}

async fn receives_are_rematched_when_a_send_is_dropped(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let first = posted(b.recv_vec::<u8>(0)).await;
    let second = posted(b.recv_vec::<u8>(0)).await;
    // A plain send goes on without being polled, and could arrive whole before it is dropped.
    let stalled = StreamPacker::new(fabric.long(), stream::pending::<std::io::Result<Vec<u8>>>());
    let withdrawn = posted(a.send_packed(0, stalled)).await;
    a.send(0, &[1u8]).await.unwrap();
    arrive(&a, &b).await;
    drop(withdrawn);
    arrive(&a, &b).await;
    a.send(0, &[2u8]).await.unwrap();
    assert_eq!((second.await.unwrap().0, first.await.unwrap().0), (vec![2], vec![1]));
}

async fn dropped_sendrecv_returns_the_message_that_it_had_received(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let unwanted = pattern(0, fabric.long());
    for len in [0, 8, fabric.long()] {
        let (message, mut into) = (pattern(1, len), vec![0u8; len + 5]);
        {
            let mut both = pin!(b.sendrecv(1, &unwanted, 0, &mut into));
            let sends = async {
                a.send_sync(0, &message).await.unwrap();
                a.send(0, "later").await.unwrap();
                arrive(&a, &b).await;
            };
            tokio::select! {
                result = both.as_mut() => panic!("{result:?}"),
                () = sends => {}
            }
        }
        let (returned, status) = b.recv_vec::<u8>(0).await.unwrap();
        assert_same(&returned, &message);
        assert_eq!((status.source(), status.tag()), (b.rank(), 0));
        assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"later");
    }
}

async fn dropped_set_returns_what_it_has_not_reported_in_order(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for is_early in [true, false] {
        let mut buffers = [[0u64; 2]; 5];
        let mut requests = b.requests();
        let sends = async || {
            for (tag, message) in [(3, 0u64), (2, 1), (7, 2), (1, 3), (0, 4)] {
                a.send(tag, &[message]).await.unwrap();
            }
            arrive(&a, &b).await;
        };
        if is_early {
            sends().await;
        }
        for (tag, buffer) in [3, 2, 1, 0, 4].into_iter().zip(&mut buffers) {
            requests.recv_any(tag, buffer);
        }
        if !is_early {
            tokio::select! {
                result = &mut requests => panic!("{result:?}"),
                () = sends() => {}
            }
        }
        post(pin!(&mut requests)).await;
        assert_eq!(requests.next().await.unwrap().index, 0);
        drop(requests);
        for message in 1..5 {
            assert_eq!(next(&b).await, message);
        }
    }
}

async fn message_that_did_not_fit_is_still_reported(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (long, mut into) = (pattern(0, fabric.long()), [0u8; 1]);
    tokio::select! {
        result = b.sendrecv(1, &long, 0, &mut into) => panic!("{result:?}"),
        result = a.send_sync(0, &long) => result.unwrap(),
    }
    assert_err!(b.recv_vec::<u8>(0).await, Error::Truncated { capacity: 1, .. });
}

async fn dropped_receive_from_any_rank_leaves_a_death_to_the_next(fabric: &Fabric) {
    let ranks: [_; 3] = fabric.unaudited().await;
    let receive = posted(ranks[0].recv_vec::<u8>(0)).await;
    ranks[1].crash();
    ranks[0].peer(1).unwrap().closed().await;
    drop(receive);
    assert_err!(ranks[0].recv_vec::<u8>(0).await, Error::PeerLost { rank: 1, .. });
}

async fn returned_message_comes_before_the_close_of_its_sender(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let (a, b) = ends(&ranks);
    let first = posted(b.recv_vec::<u64>(0)).await;
    let second = posted(b.recv_vec::<u64>(0)).await;
    a.send(0, &[7u64]).await.unwrap();
    ranks[0].close().await.unwrap();
    b.closed().await;
    drop(first);
    assert_eq!(second.await.unwrap().0, [7]);
}
