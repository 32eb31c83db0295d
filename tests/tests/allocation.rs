//! Once its pools are warm, a small message allocates nothing, by any route.

use std::time::Duration;

use telpher::datatype::{Datatype, Op};
use telpher::{Any, Communicator, Config, InPlace, Result, Stencil};
use telpher_harness::allocator::{self, Counting};
use tokio::{join, try_join};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const ROUNDS: usize = 500;

/// The fewest allocations in any of several runs. Every rank and task of a test runs on the test's thread, so that
/// thread's count has them all. A pool may grow in one run, but an allocation per message would show in every run.
async fn allocations(mut round: impl AsyncFnMut() -> Result<()>) -> usize {
    let mut fewest = usize::MAX;
    for _ in 0..8 {
        let before = allocator::thread_allocations();
        for _ in 0..ROUNDS {
            round().await.unwrap();
        }
        fewest = fewest.min(allocator::thread_allocations() - before);
        if fewest == 0 {
            break;
        }
    }
    fewest
}

async fn check_every_route(ranks: Vec<Communicator>) {
    let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
    let (data, mut into) = (vec![1u64; 256], vec![0u64; 256]);
    let column = Datatype::of::<u64>().vector(16, 1, 16).unwrap();
    let mut owned = Some((data.clone(), into.clone()));
    let windows = try_join!(ranks[0].window::<u64>(256), ranks[1].window::<u64>(256)).unwrap();

    let counted = allocations(async || {
        a.send(0, &data).await?;
        b.recv_vec::<u64>(0).await.map(drop)
    });
    assert_eq!(counted.await, ROUNDS, "the counter sees the one vector that is asked for");

    for len in [1, 128] {
        let (data, into) = (&data[..len], &mut into[..len]);
        let expected = async || try_join!(biased; b.recv(0, &mut *into), a.send(0, data)).map(drop);
        assert_eq!(allocations(expected).await, 0, "expected");
        let unexpected = async || {
            a.send_buffered(0, data).await?;
            b.probe(0).await?;
            ranks[1].claim(Any).await?.recv(&mut *into).await.map(drop)
        };
        assert_eq!(allocations(unexpected).await, 0, "unexpected");
        let synchronous = async || try_join!(a.send_sync(0, data), b.recv(0, &mut *into)).map(drop);
        assert_eq!(allocations(synchronous).await, 0, "synchronous");
        let one_sided = async || {
            windows.0.on(1)?.put(0, data).await?;
            windows.0.on(1)?.accumulate(0, Op::Sum, data).await?;
            windows.0.on(1)?.fetch_add(0, 1).await?;
            windows.0.on(1)?.get(0, &mut *into).await
        };
        assert_eq!(allocations(one_sided).await, 0, "one-sided");
        let mut batch = windows.0.batch();
        let batched = async || batch.accumulate(1, 0, Op::Sum, data).await;
        assert_eq!(allocations(batched).await, 0, "batched");
    }
    let strided = async || {
        try_join!(a.send(0, column.view(&data)?), b.recv(0, column.view_mut(&mut into)?)).map(drop)
    };
    assert_eq!(allocations(strided).await, 0, "strided");
    let packed =
        async || try_join!(a.send_packed(0, column.view(&data)?), b.recv(0, &mut into)).map(drop);
    assert_eq!(allocations(packed).await, 0, "packed");
    let moved = async || {
        let (from, into) = owned.take().unwrap();
        let ((sent, from), (received, into)) = join!(a.send_owned(0, from), b.recv_owned(0, into));
        owned = Some((from, into));
        sent.and(received).map(drop)
    };
    assert_eq!(allocations(moved).await, 0, "owned");
    let sets = async || {
        let (mut sends, mut receives) = (ranks[0].requests(), ranks[1].requests());
        for (tag, (from, into)) in (0..).zip(data.chunks(32).zip(into.chunks_mut(32))) {
            receives.recv(&b, tag, into);
            sends.send(&a, tag, from);
        }
        try_join!(sends, receives).map(drop)
    };
    assert_eq!(allocations(sets).await, 0, "request sets");
    let barrier = async || try_join!(ranks[0].barrier(), ranks[1].barrier()).map(drop);
    assert_eq!(allocations(barrier).await, 0, "barrier");
    let mut other = into.clone();
    let allreduce = async || {
        let sum = ranks[0].allreduce(Op::Sum, &data, &mut into);
        try_join!(sum, ranks[1].allreduce(Op::Sum, InPlace, &mut other)).map(drop)
    };
    assert_eq!(allocations(allreduce).await, 0, "allreduce");

    // Two faces are long, and the others are short. Some go to the rank itself.
    let plan = async |rank: usize| {
        let grid = ranks[rank].grid([2, 1], [true; 2]).await?;
        grid.ghost_plan::<u64>([3, 2000], 1, Stencil::Box).await
    };
    let (mut ours, mut theirs) = try_join!(plan(0), plan(1)).unwrap();
    let (mut here, mut there) = (vec![0u64; 5 * 2002], vec![0u64; 5 * 2002]);
    let halo = async || try_join!(ours.exchange(&mut here), theirs.exchange(&mut there)).map(drop);
    assert_eq!(allocations(halo).await, 0, "halo");
}

async fn within_deadline(test: impl Future<Output = ()>) {
    tokio::time::timeout(Duration::from_secs(200), test).await.unwrap();
}

#[tokio::test]
async fn small_messages_allocate_nothing_in_process() {
    within_deadline(check_every_route(telpher::in_process(2).unwrap())).await;
}

#[tokio::test]
async fn small_messages_allocate_nothing_over_shared_memory() {
    let ranks = telpher::testing::connect(&[Config::new(), Config::new()]).await.unwrap();
    within_deadline(check_every_route(ranks)).await;
}

#[cfg(feature = "rdma")]
#[tokio::test]
async fn small_messages_allocate_nothing_over_rdma() {
    let config = Config::new().transport(telpher::TransportKind::Rdma);
    let ranks = telpher::testing::connect(&[config.clone(), config]).await.unwrap();
    let (a, b) = (ranks[0].peer(1).unwrap(), ranks[1].peer(0).unwrap());
    let swap = async || {
        let (mut at_a, mut at_b) = ([0u64], [0u64]);
        try_join!(a.sendrecv(0, &[1u64], 0, &mut at_a), b.sendrecv(0, &[2u64], 0, &mut at_b))
            .map(drop)
    };
    within_deadline(async { assert_eq!(allocations(swap).await, 0) }).await;
}
