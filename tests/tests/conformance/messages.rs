//! Every way of sending, into every way of receiving.

use telpher::{Any, Communicator, Error, Peer, Status};
use telpher_harness::fabric::{Fabric, poll_once, posted, spawn, transfer, wait_until};
use telpher_harness::payload::{Guarded, assert_same, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

conformance!(
    every_send_reaches_the_sender_itself,
    bad_rank_is_refused;
    pairs:
    every_send_reaches_every_receive,
    short_buffer_gets_the_true_length_and_the_sender_completes,
    other_element_type_is_refused_and_bytes_match_anything,
    synchronous_send_waits_for_its_receive,
    buffered_send_completes_before_any_receive,
    sendrecv_swaps_long_messages,
    owned_buffers_move_without_being_polled,
);

#[derive(Clone, Copy, Debug)]
pub enum Sending {
    Borrowed,
    Synchronous,
    Buffered,
    Vector,
    Pool,
}

#[derive(Clone, Copy, Debug)]
pub enum Receiving {
    Borrowed,
    Fitted,
    Vector,
    Pool,
    Claimed,
}

impl Sending {
    pub const ALL: [Self; 5] =
        [Self::Borrowed, Self::Synchronous, Self::Buffered, Self::Vector, Self::Pool];

    pub async fn send(
        self,
        world: &Communicator,
        to: &Peer,
        tag: u64,
        data: &[u8],
    ) -> telpher::Result<()> {
        match self {
            Self::Borrowed => to.send(tag, data).await,
            Self::Synchronous => to.send_sync(tag, data).await,
            Self::Buffered => to.send_buffered(tag, data).await,
            Self::Vector => {
                let (result, back) = to.send_owned(tag, data.to_vec()).await;
                assert_same(&back, data);
                result
            }
            Self::Pool => {
                let mut buffer = world.buffer(data.len())?;
                buffer.copy_from_slice(data);
                let (result, back) = to.send_owned(tag, buffer).await;
                assert_same(&back, data);
                result
            }
        }
    }
}

impl Receiving {
    pub const ALL: [Self; 5] =
        [Self::Borrowed, Self::Fitted, Self::Vector, Self::Pool, Self::Claimed];

    pub async fn recv(
        self,
        world: &Communicator,
        from: &Peer,
        tag: u64,
        into: &mut [u8],
    ) -> telpher::Result<Status> {
        match self {
            Self::Borrowed => from.recv(tag, into).await,
            Self::Claimed => from.claim(tag).await?.recv(into).await,
            Self::Fitted => {
                let (bytes, status) = from.recv_vec(tag).await?;
                into[..bytes.len()].copy_from_slice(&bytes);
                Ok(status)
            }
            Self::Vector => {
                let (result, back) = from.recv_owned(tag, into.to_vec()).await;
                into.copy_from_slice(&back);
                result
            }
            Self::Pool => {
                let mut buffer = world.buffer(into.len())?;
                buffer.copy_from_slice(into);
                let (result, back) = from.recv_owned(tag, buffer).await;
                into.copy_from_slice(&back);
                result
            }
        }
    }
}

/// Every pair of an item of `left` and an item of `right`.
pub fn product<A: Copy, B: Copy>(left: &[A], right: &[B]) -> Vec<(A, B)> {
    left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b))).collect()
}

async fn cross(fabric: &Fabric, [sender, receiver]: [&Communicator; 2], (to, from): (Peer, Peer)) {
    for len in fabric.lengths() {
        let data = pattern(len, len);
        for (sending, receiving) in product(&Sending::ALL, &Receiving::ALL) {
            let mut into = Guarded::new(len + 5);
            let send = sending.send(sender, &to, u64::MAX, &data);
            let receive = receiving.recv(receiver, &from, u64::MAX, into.inside());
            let ((), status) = try_join!(send, receive).unwrap();
            let found = (status.source(), status.tag(), status.len());
            assert_eq!(found, (sender.rank(), u64::MAX, len), "{sending:?} to {receiving:?}");
            into.assert_holds(&data);
        }
    }
}

async fn every_send_reaches_every_receive(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let (a, b) = fabric.ends(&ranks).await;
    cross(fabric, [&ranks[1], &ranks[0]], (b, a)).await;
}

async fn every_send_reaches_the_sender_itself(fabric: &Fabric) {
    let [_, one] = fabric.ranks().await;
    cross(fabric, [&one, &one], (one.peer(1).unwrap(), one.peer(1).unwrap())).await;
}

async fn short_buffer_gets_the_true_length_and_the_sender_completes(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let (a, b) = fabric.ends(&ranks).await;
    let ways = [
        (Sending::Borrowed, Receiving::Borrowed),
        (Sending::Vector, Receiving::Claimed),
        (Sending::Pool, Receiving::Pool),
    ];
    for len in [100, fabric.eager_limit() + 1, fabric.long()] {
        let data = pattern(0, len);
        for (capacity, is_early) in product(&[0, 1, len - 1], &[true, false]) {
            for (sending, receiving) in ways {
                let mut into = Guarded::new(capacity);
                let receive = async {
                    if !is_early {
                        b.probe(0).await.unwrap();
                    }
                    receiving.recv(&ranks[1], &b, 0, into.inside()).await
                };
                let (received, sent) =
                    join!(biased; receive, sending.send(&ranks[0], &a, 0, &data));
                sent.unwrap();
                let Err(Error::Truncated { message, capacity: found, .. }) = received else {
                    panic!("{received:?}");
                };
                assert_eq!((message.len(), found), (len, capacity));
                into.assert_holds(&[]);

                let ((), (next, _)) = try_join!(a.send(0, "next"), b.recv_vec::<u8>(0)).unwrap();
                assert_eq!(next, b"next");
            }
        }
    }
}

async fn other_element_type_is_refused_and_bytes_match_anything(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for count in [2, fabric.eager_limit()] {
        let (floats, mut integers) = (vec![1.0f64; count], vec![0i32; 2 * count]);
        let error = transfer(a.send(0, &floats), b.recv(0, &mut integers)).await.unwrap_err();
        assert!(matches!(error, Error::TypeMismatch { .. }));
        assert!(error.to_string().contains("holds f64, and cannot be received as i32"), "{error}");
        assert!(integers.iter().all(|&value| value == 0));

        let result = transfer(a.send(0, &floats), b.recv_vec::<u64>(0)).await;
        assert_err!(result, Error::TypeMismatch { .. });
        let (received, _) = transfer(a.send(0, &floats), b.recv_owned(0, integers)).await;
        assert_err!(received, Error::TypeMismatch { .. });

        let ((), (bytes, _)) = try_join!(a.send(0, &floats), b.recv_vec::<u8>(0)).unwrap();
        let ((), (back, _)) = try_join!(a.send(0, &bytes), b.recv_vec::<f64>(0)).unwrap();
        assert_eq!(back, floats);
    }
    let part_of_a_value = transfer(a.send(0, &[0u8; 7]), b.recv_vec::<f64>(0)).await;
    assert_err!(part_of_a_value, Error::TypeMismatch { .. });
}

async fn synchronous_send_waits_for_its_receive(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in [0, 8] {
        let data = pattern(0, len);
        let mut send = posted(a.send_sync(0, &data)).await;
        let claim = b.claim(0).await.unwrap();
        fabric.settle().await;
        assert!(poll_once(send.as_mut()).await.is_pending());
        let ((), (received, _)) = try_join!(send, claim.recv_vec::<u8>()).unwrap();
        assert_eq!(received, data);
    }
}

async fn buffered_send_completes_before_any_receive(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let lengths = fabric.lengths().repeat(3);
    for (seed, &len) in lengths.iter().enumerate() {
        a.send_buffered(0, &pattern(seed, len)).await.unwrap();
    }
    for (seed, &len) in lengths.iter().enumerate() {
        assert_same(&b.recv_vec::<u8>(Any).await.unwrap().0, &pattern(seed, len));
    }
}

async fn sendrecv_swaps_long_messages(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in fabric.lengths() {
        let (first, second) = (pattern(1, len), pattern(2, len / 2));
        let (mut at_a, mut at_b) = (Guarded::new(len), Guarded::new(len));
        let from_a = a.sendrecv(1, &first, 2, at_a.inside());
        try_join!(from_a, b.sendrecv(2, &second, Any, at_b.inside())).unwrap();
        at_a.assert_holds(&second);
        at_b.assert_holds(&first);
    }
}

async fn owned_buffers_move_without_being_polled(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(0, fabric.long());

    let send = posted(a.send_owned(0, data.clone())).await;
    assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &data);
    send.await.0.unwrap();

    // A packer shows how far the transfer has come while the receive is not polled.
    let receive = posted(b.recv_owned(0, vec![0u8; data.len()])).await;
    let packer = crate::packers::Recorded::new(data.clone(), true);
    let (packed, len) = (packer.packed(), data.len());
    let send = spawn(async move { a.send_packed(0, packer).await });
    wait_until("all is packed", || packed() >= len).await;
    assert_same(&receive.await.1, &data);
    send.await.unwrap();
}

async fn bad_rank_is_refused(fabric: &Fabric) {
    let [zero, _] = fabric.ranks().await;
    for rank in [2, 1 << 32, usize::MAX] {
        assert_err!(zero.peer(rank), Error::NoSuchRank { size: 2, .. });
    }
}
