//! Users' own packers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use futures::{StreamExt, stream};
use telpher::Error;
use telpher::datatype::{Pack, StreamPacker};
use telpher_harness::fabric::{Fabric, drop_after, posted, spawn, transfer, wait_until};
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::try_join;

conformance!(
    pairs:
    packer_that_waits_streams_its_message_and_keeps_its_place,
    packer_is_asked_for_little_until_the_receive_is_polled,
    dropped_receive_starts_a_packer_again_or_fails_it,
    failed_packer_withdraws_its_message,
    packer_may_use_the_rank_that_sends_it,
);

/// Packs a vector in uneven pieces, and counts them.
pub struct Recorded {
    data: Vec<u8>,
    can_replay: bool,
    packed: Arc<AtomicUsize>,
    /// It waits at this offset.
    limit: Arc<AtomicUsize>,
}

impl Recorded {
    pub fn new(data: Vec<u8>, can_replay: bool) -> Self {
        Self { data, can_replay, packed: Arc::default(), limit: Arc::new(usize::MAX.into()) }
    }

    /// A function that returns how many bytes have been packed so far.
    pub fn packed(&self) -> impl Fn() -> usize + use<> {
        let packed = self.packed.clone();
        move || packed.load(Ordering::Relaxed)
    }
}

impl Pack for Recorded {
    fn len(&self) -> usize {
        self.data.len()
    }

    fn can_replay(&self) -> bool {
        self.can_replay
    }

    fn poll_pack(
        &mut self,
        cx: &mut Context<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if offset >= self.limit.load(Ordering::Relaxed) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let len = out.len().min(4099);
        let packed = self.packed.fetch_add(len, Ordering::Relaxed);
        assert!(self.can_replay || offset == packed);
        out[..len].copy_from_slice(&self.data[offset..][..len]);
        Poll::Ready(Ok(len))
    }
}

async fn packer_that_waits_streams_its_message_and_keeps_its_place(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in fabric.lengths() {
        let data = pattern(0, len);
        let chunks = stream::iter(data.chunks(10_007).map(<[u8]>::to_vec)).then(async |chunk| {
            tokio::task::yield_now().await;
            Ok(chunk)
        });
        let send = a.send_packed(0, StreamPacker::new(len, Box::pin(chunks)));
        let receive = async { Ok([b.recv_vec::<u8>(0).await?.0, b.recv_vec::<u8>(0).await?.0]) };
        let (_, _, [first, second]) = try_join!(biased; send, a.send(0, "after"), receive).unwrap();
        assert_same(&first, &data);
        assert_eq!(second, b"after");
    }
}

async fn packer_is_asked_for_little_until_the_receive_is_polled(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(0, 2 * fabric.long());
    let packer = Recorded::new(data.clone(), false);
    let packed = packer.packed();
    let send = spawn(async move { a.send_packed(0, packer).await });
    b.probe(0).await.unwrap();
    fabric.settle().await;
    assert!(packed() <= 32 << 10);
    assert_same(&try_join!(send, b.recv_vec::<u8>(0)).unwrap().1.0, &data);
    assert_eq!(packed(), data.len());
}

async fn dropped_receive_starts_a_packer_again_or_fails_it(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(0, 2 * fabric.long());
    for can_replay in [true, false] {
        let packer = Recorded::new(data.clone(), can_replay);
        let (packed, limit, sender) = (packer.packed(), packer.limit.clone(), a.clone());
        limit.store(100_000, Ordering::Relaxed);
        let send = spawn(async move {
            let result = sender.send_packed(0, packer).await;
            sender.send(0, "next").await.and(result)
        });
        b.probe(0).await.unwrap();
        let mut dropped = posted(b.recv_vec::<u8>(0)).await;
        wait_until("the transfer is under way", || packed() >= 100_000).await;
        // The next receive could use segments that are still in flight, and need no replay. The link is ordered, so the
        // first segment has arrived once a later message has.
        try_join!(a.send(1, ""), b.recv_vec::<u8>(1)).unwrap();
        // Whatever the runtime has kept for the receive goes to it now, and so is lost with it.
        assert!(drop_after(8, &mut dropped).await.is_none());
        drop(dropped);
        limit.store(usize::MAX, Ordering::Relaxed);

        if can_replay {
            assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &data);
        }
        assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"next");
        match send.await {
            Ok(()) if can_replay => {}
            Err(Error::CannotReplay { rank: 1, .. }) if !can_replay => {}
            result => panic!("{result:?}"),
        }
    }
}

async fn failed_packer_withdraws_its_message(fabric: &Fabric) {
    /// Claims to have given this many bytes, whatever it is asked for.
    struct Miscounting(usize);

    impl Pack for Miscounting {
        fn len(&self) -> usize {
            10
        }

        fn poll_pack(
            &mut self,
            _: &mut Context<'_>,
            _: usize,
            _: &mut [u8],
        ) -> Poll<io::Result<usize>> {
            Poll::Ready(Ok(self.0))
        }
    }

    let (a, b) = fabric.pair().await;
    let send = async {
        let chunks = stream::iter([Ok(vec![0u8; 100_000]), Err(io::Error::other("disk failed"))]);
        let error = a.send_packed(0, StreamPacker::new(200_000, chunks)).await.unwrap_err();
        assert_eq!(error.to_string(), "the packer failed: disk failed");
        for count in [0, 11] {
            assert_err!(a.send_packed(0, Miscounting(count)).await, Error::Packer { .. });
        }
        a.send(0, "next").await
    };
    assert_eq!(try_join!(send, b.recv_vec::<u8>(0)).unwrap().1.0, b"next");
}

async fn packer_may_use_the_rank_that_sends_it(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let relayed = stream::iter(0..3).then(async |_| Ok(a.recv_vec::<u8>(1).await.unwrap().0));
    let send = posted(a.send_packed(0, StreamPacker::new(6, Box::pin(relayed)))).await;
    let other = async {
        for part in ["re", "la", "y!"] {
            b.send(1, part).await.unwrap();
        }
        b.recv_vec::<u8>(0).await.unwrap().0
    };
    assert_eq!(transfer(send, other).await, b"relay!");
}
