//! MPI's progress rule: what has been posted completes at its peer, whether or not its future is polled again.

use std::time::{Duration, Instant};

use futures::StreamExt;
use telpher::datatype::Datatype;
use telpher::{Communicator, Error, Peer, TransportKind};
use telpher_harness::fabric::{Fabric, drop_after, ends, poll_counts, posted};
use telpher_harness::payload::{SENTINEL, assert_same, assert_untouched, pattern};
use telpher_harness::{assert_err, conformance};
use tokio::{join, try_join};

conformance!(
    receive_in_a_set_then_a_plain_send_on_both_ranks,
    send_in_a_set_then_a_plain_receive_on_both_ranks,
    two_sets_awaited_one_after_the_other,
    posted_receive_then_a_barrier_against_a_synchronous_send,
    two_halo_plans_finished_in_opposite_orders,
    futures_that_were_polled_once_complete_at_their_peers,
    send_with_gaps_is_read_while_its_set_is_not_polled,
    message_moves_while_the_thread_of_its_runtime_computes,
    send_that_is_not_polled_arrives_while_others_keep_its_link_busy,
    receive_goes_on_while_its_rank_only_finds_messages_that_have_arrived,
    receive_takes_over_from_a_dropped_one_while_its_rank_computes,
    sets_complete_in_loops_that_only_test_them;
    pairs:
    receive_dropped_after_its_send_completed_loses_no_message,
    receive_that_is_too_short_and_not_polled_lets_its_send_complete,
);

/// Runs `program` on two ranks for each length. It gets the other rank, what to send, and where to receive.
async fn on_both_ranks(
    fabric: &Fabric,
    program: impl AsyncFn(&Communicator, &Peer, &[u8], &mut [u8]) -> telpher::Result<()>,
) {
    let ranks = fabric.ranks::<2>().await;
    for len in fabric.lengths() {
        let run = async |me: usize| {
            let (peer, mut into) = (ranks[me].peer(1 - me).unwrap(), vec![SENTINEL; len]);
            program(&ranks[me], &peer, &pattern(me, len), &mut into).await.unwrap();
            assert_same(&into, &pattern(1 - me, len));
        };
        join!(run(0), run(1));
    }
}

async fn receive_in_a_set_then_a_plain_send_on_both_ranks(fabric: &Fabric) {
    on_both_ranks(fabric, async |world, peer, data, into| {
        let mut set = world.requests();
        set.recv(peer, 0, into);
        peer.send(0, data).await?;
        set.await
    })
    .await;
}

async fn send_in_a_set_then_a_plain_receive_on_both_ranks(fabric: &Fabric) {
    on_both_ranks(fabric, async |world, peer, data, into| {
        let mut set = world.requests();
        set.send(peer, 0, data);
        peer.recv(0, into).await?;
        set.await
    })
    .await;
}

async fn two_sets_awaited_one_after_the_other(fabric: &Fabric) {
    for awaits_sends_first in [false, true] {
        on_both_ranks(fabric, async |world, peer, data, into| {
            let (mut sends, mut receives) = (world.requests(), world.requests());
            sends.send_sync(peer, 0, data);
            receives.recv(peer, 0, into);
            let [first, second] =
                if awaits_sends_first { [sends, receives] } else { [receives, sends] };
            first.await?;
            second.await
        })
        .await;
    }
}

async fn posted_receive_then_a_barrier_against_a_synchronous_send(fabric: &Fabric) {
    on_both_ranks(fabric, async |world, peer, data, into| {
        for sender in [0, 1] {
            let mut set = world.requests();
            if world.rank() == sender {
                peer.send_sync(0, data).await?;
            } else {
                set.recv(peer, 0, &mut *into);
            }
            world.barrier().await?;
            set.await?;
        }
        Ok(())
    })
    .await;
}

async fn two_halo_plans_finished_in_opposite_orders(fabric: &Fabric) {
    on_both_ranks(fabric, async |world, peer, data, into| {
        let (len, other) = (data.len(), peer.rank());
        let half = |at: usize| Datatype::of::<u8>().indexed_block(len, &[at as isize]).unwrap();
        let plan = async || world.halo_plan([(other, half(0))], [(other, half(len))]).await;
        let (mut first, mut second) = (plan().await?, plan().await?);
        let mut arrays = [(); 2].map(|()| [data, into].concat());
        let mut halos = [first.start(&arrays[0])?, second.start(&arrays[1])?];
        halos.rotate_left(world.rank());
        for (halo, array) in halos.into_iter().zip(&mut arrays) {
            halo.finish(array).await?;
        }
        assert_same(&arrays[0], &arrays[1]);
        into.copy_from_slice(&arrays[0][len..]);
        Ok(())
    })
    .await;
}

async fn futures_that_were_polled_once_complete_at_their_peers(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks().await);
    let (data, mut into) = (pattern(0, fabric.long()), vec![0; fabric.long()]);
    let receive = posted(b.recv(0, &mut into)).await;
    a.send(0, &data).await.unwrap();
    receive.await.unwrap();
    assert_same(&into, &data);

    let receive = posted(b.recv_owned(0, vec![0u8; data.len()])).await;
    a.send(0, &data).await.unwrap();
    assert_same(&receive.await.1, &data);

    let send = posted(a.send(0, &data)).await;
    assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &data);
    send.await.unwrap();
}

async fn send_with_gaps_is_read_while_its_set_is_not_polled(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks().await);
    let data = pattern(0, fabric.long());
    for (block, stride) in [(3, 7), (100, 1000)] {
        let layout = Datatype::of::<u8>().vector(data.len() / stride, block, stride as isize);
        let (view, mut set) = (layout.unwrap().view(&data).unwrap(), a.requests());
        set.send_sync(&a, 0, view.clone());
        assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &view.to_vec());
        set.await.unwrap();
    }
}

async fn message_moves_while_the_thread_of_its_runtime_computes(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks().await);
    let (data, mut into) = (pattern(0, fabric.long()), vec![0; fabric.long()]);
    let (mut sends, mut receives) = (a.requests(), b.requests());
    receives.recv(&b, 0, &mut into);
    sends.send(&a, 0, &data);
    compute_until(fabric, || a.stats().rendezvous_sent == 1 && a.stats().unacknowledged_sends == 0)
        .await;
    try_join!(sends, receives).unwrap();
    assert_same(&into, &data);
}

/// Keeps this thread from its runtime, unless the ranks are in-process ones, which that runtime alone serves.
async fn compute_until(fabric: &Fabric, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(100), "the send stands still");
        match fabric.transport() {
            TransportKind::InProcess => tokio::time::sleep(Duration::from_millis(1)).await,
            _ => std::thread::sleep(Duration::from_micros(100)),
        }
    }
}

async fn send_that_is_not_polled_arrives_while_others_keep_its_link_busy(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks().await);
    let (data, mut into) = (pattern(0, fabric.long()), vec![0; fabric.long()]);
    let (other, mut other_into) = (&data[..128 << 10], vec![0u8; 128 << 10]);
    let (mut unpolled, mut long) = (a.requests(), b.requests());
    unpolled.send(&a, 0, &data);
    long.recv(&b, 0, &mut into);
    // A rank that only tests has no lulls.
    while !long.test().unwrap() {
        let (mut sends, mut receives) = (a.requests(), b.requests());
        sends.send(&a, 1, other);
        receives.recv(&b, 1, &mut other_into);
        while !sends.test().unwrap() | !receives.test().unwrap() {}
        if fabric.transport() == TransportKind::InProcess {
            tokio::task::yield_now().await;
        }
    }
    drop(long);
    unpolled.await.unwrap();
    assert_same(&into, &data);
}

async fn receive_goes_on_while_its_rank_only_finds_messages_that_have_arrived(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks().await);
    let (data, mut into) = (pattern(0, fabric.long()), vec![0; fabric.long()]);
    a.send(1, &[0u8]).await.unwrap();
    b.probe(1).await.unwrap();
    let (mut sends, mut receives) = (a.requests(), b.requests());
    receives.recv(&b, 0, &mut into);
    sends.send(&a, 0, &data);
    compute_until(fabric, || b.try_probe(1).unwrap().is_some() && sends.test().unwrap()).await;
    receives.await.unwrap();
    assert_same(&into, &data);
    b.recv(1, &mut [0u8]).await.unwrap();
}

async fn receive_takes_over_from_a_dropped_one_while_its_rank_computes(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks().await);
    let data = [0, 1].map(|seed| pattern(seed, fabric.long()));
    let [mut unused, mut into] = [(); 2].map(|()| vec![0; fabric.long()]);
    let (mut first, mut second) = (a.requests(), a.requests());
    first.send(&a, 0, &data[0]);
    second.send(&a, 0, &data[1]);
    a.send(1, &[0u8]).await.unwrap();
    b.recv(1, &mut [0u8]).await.unwrap();
    let (mut dropped, mut kept) = (b.requests(), b.requests());
    dropped.recv(&b, 0, &mut unused);
    kept.recv(&b, 0, &mut into);
    drop(dropped);
    compute_until(fabric, || first.test().unwrap()).await;
    kept.await.unwrap();
    assert_same(&into, &data[0]);
    assert_same(&try_join!(second, b.recv_vec::<u8>(0)).unwrap().1.0, &data[1]);
}

async fn sets_complete_in_loops_that_only_test_them(fabric: &Fabric) {
    let (a, b) = ends(&fabric.ranks_with(fabric.roomy_config()).await);
    let lengths = fabric.lengths();
    let data = pattern(0, fabric.long() + 3);
    let mut buffers: Vec<_> = lengths.iter().map(|&len| vec![0u8; len]).collect();
    let (mut sends, mut receives) = (a.requests(), b.requests());
    for into in &mut buffers {
        sends.send(&a, 0, &data[..into.len()]);
        receives.recv(&b, 0, into);
    }
    let mut reported = Vec::new();
    while !sends.test().unwrap() | !receives.is_empty() {
        let Some(done) = receives.try_next() else { continue };
        assert_same(
            receives.take_buffer::<&mut [u8]>(done.index).unwrap(),
            &data[..lengths[done.index]],
        );
        reported.push((done.index, done.result.unwrap().len()));
    }
    reported.sort_unstable();
    assert_eq!(reported, Vec::from_iter(lengths.into_iter().enumerate()));
    assert!(receives.try_next().is_none() && receives.next().await.is_none());
}

async fn receive_dropped_after_its_send_completed_loses_no_message(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (data, mut into) = (pattern(0, fabric.long()), vec![0; fabric.long()]);
    for polls in poll_counts().take(12) {
        let mut set = b.requests();
        set.recv(&b, 0, &mut into);
        // The set takes the start of the message itself, and the runtime the rest.
        let (sent, received) = join!(a.send(0, &data), drop_after(polls, &mut set));
        sent.unwrap();
        drop(set);
        into.fill(SENTINEL);
        if received.is_none() {
            assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &data);
        }
    }
    let receive = posted(b.recv_owned(0, vec![0u8; data.len()])).await;
    a.send(0, &data).await.unwrap();
    drop(receive);
    assert_same(&b.recv_vec::<u8>(0).await.unwrap().0, &data);
}

async fn receive_that_is_too_short_and_not_polled_lets_its_send_complete(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (data, mut into) = (pattern(0, fabric.long()), [SENTINEL; 100]);
    let mut set = b.requests();
    set.recv(&b, 0, &mut into);
    set.recv_owned(&b, 0, vec![0u8; 100]);
    for _ in 0..2 {
        a.send(0, &data).await.unwrap();
    }
    for _ in 0..2 {
        assert_err!(set.next().await.unwrap().result, Error::Truncated { capacity: 100, .. });
    }
    set.recv_owned(&b, 0, vec![0u8; 100]);
    a.send(0, &data).await.unwrap();
    drop(set);
    assert_untouched(&into);
    assert_err!(b.recv_vec::<u8>(0).await, Error::Truncated { capacity: 100, .. });
}
