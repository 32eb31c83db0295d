//! Streams, sinks, `Bytes` and serde values.

use std::collections::BTreeMap;
use std::pin::pin;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use telpher::{Any, Error};
use telpher_harness::fabric::{Fabric, drop_after, post, spawn, transfer};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, service};
use tokio::{join, try_join};

use crate::{accepted, assert_works};

service!(
    sink_feeds_a_stream_which_ends_when_the_peer_closes,
    stream_gives_a_lost_peers_messages_and_then_one_error,
    next_can_be_dropped_and_tried_again,
    listeners_stream_goes_on_past_bad_and_dead_clients,
    bytes_are_sent_borrowed_and_owned,
    values_travel_and_bad_ones_are_errors,
);

async fn sink_feeds_a_stream_which_ends_when_the_peer_closes(fabric: &Fabric) {
    let (a, b) = fabric.unaudited_pair(fabric.config()).await;
    let messages: Vec<_> = fabric.lengths().into_iter().map(|len| pattern(len, len)).collect();
    let send = async {
        stream::iter(messages.clone()).map(Ok).forward(a.sink(4)).await?;
        a.close().await
    };
    let receive = b.messages::<u8>(4).map_ok(|(bytes, _)| bytes).try_collect::<Vec<_>>();
    assert!(try_join!(send, receive).unwrap().1 == messages);
    assert_err!(b.sink(0).send(vec![0u8]).await, Error::PeerClosed { .. });
}

async fn stream_gives_a_lost_peers_messages_and_then_one_error(fabric: &Fabric) {
    let (a, b) = fabric.unaudited_pair(fabric.config()).await;
    b.send(0, "last").await.unwrap();
    a.probe(0).await.unwrap();
    b.crash();
    let items: Vec<_> = a.messages::<u8>(Any).collect().await;
    assert!(matches!(&items[..], [Ok((text, _)), Err(Error::PeerLost { .. })] if text == b"last"));
}

async fn next_can_be_dropped_and_tried_again(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (long, mut messages) = (pattern(0, fabric.long()), b.messages::<u8>(0));
    let receive = async {
        loop {
            if let Some(item) = drop_after(1, messages.next()).await {
                break item.unwrap();
            }
        }
    };
    assert_same(&try_join!(a.send(0, &long), receive).unwrap().1.0, &long);

    post(pin!(messages.next())).await;
    a.send(0, "kept").await.unwrap();
    fabric.settle().await;
    drop(messages);
    assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"kept");
}

async fn listeners_stream_goes_on_past_bad_and_dead_clients(fabric: &Fabric) {
    let listener = fabric.listen(fabric.config()).await;
    let (bad, good) = (accepted(fabric, &listener).await, accepted(fabric, &listener).await);
    let mut requests = listener.messages::<u32>(0);
    bad.1.send(0, &[1.0f32]).await.unwrap();
    assert!(matches!(requests.next().await, Some(Err(Error::TypeMismatch { .. }))));
    bad.1.crash();
    bad.0.closed().await;
    good.1.send(0, &[7u32]).await.unwrap();
    assert_eq!(requests.next().await.unwrap().unwrap().0, [7]);
    assert!(matches!(join!(requests.next(), listener.close()), (None, Ok(()))));
}

async fn bytes_are_sent_borrowed_and_owned(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in fabric.lengths() {
        let bytes = Bytes::from(pattern(len, len + 1)).slice(1..);
        assert_same(&try_join!(a.send(0, &bytes), b.recv_vec::<u8>(0)).unwrap().1.0, &bytes);
        let ((sent, back), received) = join!(a.send_owned(0, bytes.clone()), b.recv_vec::<u8>(0));
        assert_same(&sent.and(received).unwrap().0, &bytes);
        assert_eq!(back.as_ptr_range(), bytes.as_ptr_range());
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf(BTreeMap<String, Option<f64>>),
    Branch(Vec<Tree>),
}

async fn values_travel_and_bad_ones_are_errors(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let leaf = Tree::Leaf((0..2000).map(|key| (key.to_string(), Some(key.into()))).collect());
    let tree = Tree::Branch(vec![leaf, Tree::Branch(Vec::new())]);
    let receiver = b.clone();
    let received = spawn(async move { receiver.recv_value::<Tree>(0).await });
    assert_eq!(try_join!(a.send_value(0, &tree), received).unwrap().1.0, tree);

    // Another type, an array that claims 2³² elements, and one that nests without end.
    let deep = b"\x81\xa6Branch\x91".repeat(50_000);
    for bytes in [&b"\x07"[..], b"\x81\xa6Branch\xdd\xff\xff\xff\xff", &deep] {
        let result = transfer(a.send(0, bytes), b.recv_value::<Tree>(0)).await;
        assert_err!(result, Error::Serde { message: Some(_), .. });
    }
    assert_works((&a, &b)).await;
}
