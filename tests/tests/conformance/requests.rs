//! The request set.

use std::pin::{Pin, pin};

use futures::StreamExt;
use telpher::Error;
use telpher_harness::fabric::{Fabric, poll_once, post};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::try_join;

conformance!(
    pairs:
    members_are_posted_as_they_are_added,
    stream_reports_members_as_they_complete_and_can_be_refilled,
    awaiting_stops_at_an_error_and_can_go_on,
    dropped_stream_loses_no_message_that_it_has_not_reported,
    peer_of_another_rank_is_refused,
);

async fn members_are_posted_as_they_are_added(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (long, mut reply) = (pattern(0, fabric.long()), [0u8; 5]);
    let mut requests = a.requests();
    requests.send(&a, 0, "short");
    requests.send(&a, 1, &long);
    requests.recv(&a, 0, &mut reply);

    assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"short");
    assert_eq!(b.probe(1).await.unwrap().len(), long.len());
    b.send(0, "first").await.unwrap();
    b.send(0, "later").await.unwrap();
    assert_eq!(a.recv_vec::<u8>(0).await.unwrap().0, b"later");
    assert_same(&try_join!(requests, b.recv_vec::<u8>(1)).unwrap().1.0, &long);
    assert_eq!(&reply, b"first");
}

async fn stream_reports_members_as_they_complete_and_can_be_refilled(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let mut buffers = [[0u64]; 6];
    let mut requests = b.requests();
    assert!(requests.next().await.is_none());
    for (first, buffers) in [0, 3].into_iter().zip(buffers.chunks_mut(3)) {
        for (tag, buffer) in (first..).zip(buffers) {
            assert_eq!(requests.recv(&b, tag, buffer) as u64, tag);
        }
        for tag in [first + 2, first, first + 1] {
            post(pin!(requests.next())).await;
            a.send(tag, &[10 * tag]).await.unwrap();
            let completion = requests.next().await.unwrap();
            assert_eq!((completion.index as u64, completion.result.unwrap().tag()), (tag, tag));
        }
        assert!(requests.is_empty() && requests.next().await.is_none());
    }
    drop(requests);
    assert_eq!(buffers.concat(), [0, 10, 20, 30, 40, 50]);
}

async fn awaiting_stops_at_an_error_and_can_go_on(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let [mut first, mut second, mut third] = [[0u8; 2]; 3];
    let mut requests = b.requests();
    for buffer in [&mut first, &mut second, &mut third] {
        requests.recv(&b, 0, buffer);
    }
    a.send(0, "ok").await.unwrap();
    a.send(0, "too long").await.unwrap();
    assert_err!((&mut requests).await, Error::Truncated { .. });
    assert!(poll_once(Pin::new(&mut requests)).await.is_pending());
    assert_eq!(requests.next().await.unwrap().index, 0);
    assert_eq!(requests.len(), 1);
    a.send(0, "no").await.unwrap();
    requests.await.unwrap();
    assert_eq!([first, second, third], [*b"ok", [0; 2], *b"no"]);
}

async fn dropped_stream_loses_no_message_that_it_has_not_reported(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for is_late in [false, true] {
        let mut buffers = [[0u64]; 4];
        let mut requests = b.requests();
        for buffer in &mut buffers {
            requests.recv(&b, 0, buffer);
        }
        for number in 0..3u64 {
            a.send(0, &[number]).await.unwrap();
        }
        if is_late {
            fabric.settle().await;
        }
        assert_eq!(requests.next().await.unwrap().index, 0);
        drop(requests);
        for number in 1..3 {
            assert_eq!(b.recv_vec::<u64>(0).await.unwrap().0, [number]);
        }
    }
}

async fn peer_of_another_rank_is_refused(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let mut requests = a.requests();
    requests.send(&b, 0, "");
    assert_err!(requests.await, Error::ForeignPeer);
}
