//! Work on many operations at once must grow with their number, and not with its square.
//!
//! No test reads a clock. Each has so many operations that quadratic work would take far longer than the
//! harness's deadline, while linear work takes a few seconds.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use telpher::datatype::{Datatype, Op};
use telpher::{Config, Error, Stencil};
use telpher_harness::fabric::{Fabric, ends, transfer};
use telpher_harness::payload::stalled;
use telpher_harness::{assert_err, conformance};
use tokio::task::coop::unconstrained;

conformance!(@on in_process, of_ranks, InProcess, Default:
    set_reports_many_failures_after_many_successes
    many_queued_sends_are_dropped_in_any_order
    many_matched_receives_are_dropped_in_any_order
    many_claims_are_dropped_in_any_order
    set_outlives_many_dropped_sends
    many_accesses_and_waits_are_dropped_in_any_order
    huge_segment_is_refused
    batch_gets_any_number_of_empty_values
    ghost_plan_of_many_axes_works_or_is_refused
);

fn post_all<F: Future>(futures: impl Iterator<Item = F>) -> Vec<Pin<Box<impl Future>>> {
    let cx = &mut Context::from_waker(Waker::noop());
    let mut futures: Vec<_> = futures.map(|future| Box::pin(unconstrained(future))).collect();
    futures.iter_mut().for_each(|future| _ = future.as_mut().poll(cx));
    futures
}

fn drop_in_random_order<T>(mut items: Vec<T>) {
    fastrand::Rng::with_seed(1).shuffle(&mut items);
}

fn pair(config: Config) -> [telpher::Communicator; 2] {
    config.in_process(2).unwrap().try_into().unwrap()
}

async fn set_reports_many_failures_after_many_successes(_: &Fabric) {
    const EACH: usize = 1_000_000;
    let (ranks, others) = (pair(Config::new()), pair(Config::new()));
    let ((a, b), foreign) = (ends(&ranks), ends(&others).0);
    let mut requests = a.requests();
    for _ in 0..EACH / 1000 {
        (0..1000).for_each(|_| _ = requests.send(&a, 0, ""));
        for _ in 0..1000 {
            b.recv(0, &mut [0u8; 0]).await.unwrap();
        }
    }
    (0..EACH).for_each(|_| _ = requests.send(&foreign, 0, ""));
    let mut failures = 0;
    while let Err(Error::ForeignPeer) = (&mut requests).await {
        failures += 1;
    }
    assert_eq!((failures, requests.len()), (EACH, 0));
}

async fn many_queued_sends_are_dropped_in_any_order(_: &Fabric) {
    let ranks = pair(Config::new().unexpected_messages(1));
    let (a, b) = ends(&ranks);
    a.send(1, "").await.unwrap();
    let sends = post_all((0..1_500_000).map(|_| a.send(0, "")));
    assert_eq!(a.stats().queued_sends, sends.len());
    drop_in_random_order(sends);
    assert_eq!(a.stats().queued_sends, 0);
    b.recv_vec::<u8>(1).await.unwrap();
    assert_eq!(transfer(a.send(0, "last"), b.recv_vec::<u8>(0)).await.unwrap().0, b"last");
}

async fn many_matched_receives_are_dropped_in_any_order(_: &Fabric) {
    const COUNT: u64 = 200_000;
    let ranks = pair(Config::new());
    let (a, b) = ends(&ranks);
    for (tags, is_shuffled) in [(1, false), (1, true), (2, false), (COUNT, false)] {
        let receives = post_all((0..COUNT).map(|index| b.recv_vec::<u64>(index % tags)));
        for index in 0..COUNT {
            a.send(index % tags, &[index]).await.unwrap();
        }
        tokio::try_join!(a.send(COUNT, ""), b.recv_vec::<u8>(COUNT)).unwrap();
        if is_shuffled {
            drop_in_random_order(receives)
        } else {
            drop(receives)
        }
        for index in 0..COUNT {
            assert_eq!(b.recv_vec::<u64>(index % tags).await.unwrap().0, [index]);
        }
    }
}

async fn many_claims_are_dropped_in_any_order(_: &Fabric) {
    const COUNT: u64 = 250_000;
    let ranks = pair(Config::new());
    let ((a, b), mut claims) = (ends(&ranks), Vec::new());
    for index in 0..COUNT {
        a.send(0, &[index]).await.unwrap();
        claims.push(b.claim(0).await.unwrap());
    }
    drop_in_random_order(claims);
    for index in 0..COUNT {
        assert_eq!(b.recv_vec::<u64>(0).await.unwrap().0, [index]);
    }
}

async fn set_outlives_many_dropped_sends(_: &Fabric) {
    const COUNT: usize = 30_000;
    let ranks = pair(Config::new());
    let ((a, b), mut buffers) = (ends(&ranks), vec![[0u8; 100]; COUNT]);
    let mut requests = b.requests();
    buffers.iter_mut().for_each(|buffer| _ = requests.recv(&b, 0, buffer));
    let sends = post_all((0..COUNT).map(|_| a.send_packed(0, stalled(100))));
    // Every send is matched, and has no data to transfer.
    while a.stats().queued_sends > 0 {
        tokio::task::yield_now().await;
    }
    drop(sends);
    let sender = async {
        for _ in 0..COUNT {
            a.send(0, &[1u8]).await?;
        }
        Ok(())
    };
    tokio::try_join!(requests, sender).unwrap();
    assert!(buffers.iter().all(|buffer| buffer[0] == 1));
}

async fn many_accesses_and_waits_are_dropped_in_any_order(_: &Fabric) {
    const COUNT: usize = 1_000_000;
    let ranks = pair(Config::new());
    let (window, _other) =
        tokio::try_join!(ranks[0].window::<u64>(1), ranks[1].window::<u64>(1)).unwrap();
    let (target, peer) = (window.on(1).unwrap(), ranks[0].peer(1).unwrap());
    drop_in_random_order(post_all((0..COUNT / 2).map(|_| target.put(0, &[0]))));
    drop_in_random_order(post_all((0..COUNT).map(|_| peer.closed())));
    target.accumulate(0, Op::Sum, &[1]).await.unwrap();
    assert_eq!(target.load(0).await.unwrap(), 1);
}

async fn huge_segment_is_refused(_: &Fabric) {
    let layout = Datatype::of::<u8>().vector(1 << 50, 1, 0).unwrap();
    let mut segments = layout.view(&[0u8]).unwrap().segments(1 << 50);
    let error = futures::StreamExt::next(&mut segments).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::OutOfMemory);
}

async fn batch_gets_any_number_of_empty_values(_: &Fabric) {
    let world = telpher::in_process(1).unwrap().remove(0);
    let window = world.window::<[u8; 0]>(usize::MAX).await.unwrap();
    let mut batch = window.batch();
    let get = tokio::time::timeout(Duration::from_secs(100), batch.get(0, 0, usize::MAX));
    let ticket = get.await.unwrap().unwrap();
    assert_eq!(batch.finish().await.unwrap().get(&ticket).unwrap().len(), usize::MAX);
}

async fn ghost_plan_of_many_axes_works_or_is_refused(_: &Fabric) {
    let world = telpher::in_process(1).unwrap().remove(0);
    let grid = world.grid([1; 24], [true; 24]).await.unwrap();
    grid.ghost_plan::<u8>([1; 24], 1, Stencil::Star).await.unwrap();
    assert_err!(grid.ghost_plan::<u8>([1; 24], 1, Stencil::Box).await, Error::Arguments { .. });

    let grid = world.grid([1; 24], [false; 24]).await.unwrap();
    grid.ghost_plan::<u8>([1; 24], 1, Stencil::Box).await.unwrap();
}
