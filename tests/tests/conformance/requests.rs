//! The request set.

use std::pin::{Pin, pin};

use bytes::Bytes;
use futures::StreamExt;
use telpher::Error;
use telpher::datatype::{Datatype, Disjoint, Element, Order, ViewMut};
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
    synchronous_member_completes_only_once_it_is_matched,
    owned_members_give_their_buffers_back_whatever_the_result,
    dropped_set_returns_the_messages_of_its_owned_members,
    completed_buffer_can_be_used_and_posted_again_while_others_wait,
    set_keeps_a_sent_buffer_until_it_waits_for_a_further_member,
    disjoint_views_of_one_array_are_sent_and_received_in_one_set,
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

async fn synchronous_member_completes_only_once_it_is_matched(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let mut set = a.requests();
    set.send_sync(&a, 0, "short");
    b.probe(0).await.unwrap();
    fabric.settle().await;
    assert!(!set.test().unwrap());
    assert_eq!(try_join!(set, b.recv_vec::<u8>(0)).unwrap().1.0, b"short");
}

async fn owned_members_give_their_buffers_back_whatever_the_result(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in fabric.lengths() {
        let (data, mut sends, mut receives) = (pattern(0, len), a.requests(), b.requests());
        let sent = sends.send_owned(&a, 0, data.clone());
        let refused = sends.send_owned(&b, 0, Bytes::from("foreign"));
        let received = receives.recv_owned(&b, 0, vec![0u8; len]);
        assert_eq!(receives.take_buffer::<Vec<u8>>(received), None);
        assert_err!((&mut sends).await, Error::ForeignPeer);
        assert_eq!(sends.take_buffer::<Bytes>(refused).unwrap(), "foreign");
        try_join!(&mut sends, &mut receives).unwrap();

        assert_eq!(receives.take_buffer::<Vec<i8>>(received), None);
        assert_eq!(receives.take_buffer::<&mut [u8]>(received), None);
        assert_same(&receives.take_buffer::<Vec<u8>>(received).unwrap(), &data);
        assert_eq!(receives.take_buffer::<Vec<u8>>(received), None);
        assert_same(&sends.take_buffer::<Vec<u8>>(sent).unwrap(), &data);
    }
}

async fn dropped_set_returns_the_messages_of_its_owned_members(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (long, mut set) = (pattern(0, fabric.long()), b.requests());
    [0, 0, 1].into_iter().for_each(|tag| _ = set.recv_owned(&b, tag, vec![0u8; long.len()]));
    a.send(0, &long).await.and(a.send_sync(0, "short").await).unwrap();
    assert!(!set.test().unwrap());
    drop(set);
    assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &long);
    assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"short");
}

async fn completed_buffer_can_be_used_and_posted_again_while_others_wait(fabric: &Fabric) {
    #[derive(Element, Clone, Copy, Debug, PartialEq)]
    #[repr(C)]
    struct Padded(bool, u32);

    let (a, b) = fabric.pair().await;
    let (mut waiting, mut reused) = ([0u8; 4], [Padded(false, 0); 2]);
    let mut set = b.requests();
    let other = set.recv(
        &b,
        1,
        Datatype::of::<u8>().vector(2, 1, 3).unwrap().view_mut(&mut waiting).unwrap(),
    );
    set.recv(&b, 0, &mut reused);
    for round in 1..4 {
        a.send(0, &[Padded(true, round)]).await.unwrap();
        let index = set.next().await.unwrap().index;
        assert_eq!(set.take_buffer::<&mut [u64]>(index), None);
        let buffer: &mut [Padded] = set.take_buffer(index).unwrap();
        assert_eq!(buffer, [Padded(true, round), Padded(false, round - 1)]);
        buffer[1].1 += 1;
        set.recv(&b, 0, buffer);
    }
    a.send(1, "ab").await.unwrap();
    assert_eq!(set.next().await.unwrap().index, other);
    assert_eq!(set.take_buffer::<&mut [u8]>(other), None);
    assert_eq!(set.take_buffer::<ViewMut<'_>>(other).unwrap().as_view().to_vec(), b"ab");
}

async fn set_keeps_a_sent_buffer_until_it_waits_for_a_further_member(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (bytes, mut set) = (Bytes::from(vec![1; 100]), a.requests());
    set.send_owned(&a, 0, bytes.clone());
    try_join!(&mut set, b.recv_vec::<u8>(0)).unwrap();
    assert!(set.next().await.is_none() && set.try_next().is_none());
    set.send(&a, 0, "next");
    assert!(!bytes.is_unique());
    try_join!(&mut set, b.recv_vec::<u8>(0)).unwrap();
    assert!(bytes.is_unique());
}

async fn disjoint_views_of_one_array_are_sent_and_received_in_one_set(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let rows = fabric.eager_limit();
    let column = |at| Datatype::of::<u32>().subarray(&[rows, 4], &[rows, 1], &[0, at], Order::C);
    let halo =
        Disjoint::new([1, 2].map(|at| column(at).unwrap()), [3, 0].map(|at| column(at).unwrap()));
    let exchange = async |peer: &telpher::Peer, me: u32| {
        let mut grid: Vec<u32> = (0..rows as u32).flat_map(|row| [0, row, me, 0]).collect();
        let ((edges, ghosts), mut set) = (halo.views(&mut grid).unwrap(), peer.requests());
        for (tag, (edge, ghost)) in (0..).zip(edges.into_iter().zip(ghosts)) {
            set.recv(peer, tag, ghost);
            set.send(peer, tag, edge);
        }
        set.await.unwrap();
        assert!(grid.into_iter().eq((0..rows as u32).flat_map(|row| [3 - me, row, me, row])));
    };
    tokio::join!(exchange(&a, 1), exchange(&b, 2));
}
