//! Futures that are dropped, forgotten or unwound at every step.

use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::FutureExt;
use telpher::{Any, Communicator, Error, TransportKind};
use telpher_harness::fabric::{
    Fabric, drop_after, ends, eventually, poll_counts, poll_once, post, posted,
    receive_between_ticks, spawn, transfer,
};
use telpher_harness::payload::{SENTINEL, assert_same, assert_untouched, pattern, stalled};
use telpher_harness::{assert_err, conformance};
use tokio::time::timeout;
use tokio::{join, try_join};

use crate::collectives::duplicates;
use crate::messages::{Receiving, Sending, product};

conformance!(
    put_or_get_dropped_at_any_step_leaves_the_link_usable,
    window_dropped_at_any_step_of_its_creation_frees_every_part,
    window_that_a_rank_never_joins_frees_every_part,
    dup_dropped_at_any_step_leaves_nobody_waiting,
    forgotten_futures_never_write_their_buffers_again,
    forgotten_send_whose_memory_is_freed_harms_nothing_else,
    forgotten_send_shows_the_peer_of_a_connection_no_other_memory;
    pairs:
    send_dropped_at_any_step_arrives_whole_or_not_at_all,
    receive_dropped_at_any_step_loses_no_message,
    receive_that_is_dropped_every_millisecond_ends,
    send_that_is_dropped_while_another_thread_reads_it_arrives_whole_or_not_at_all,
    receives_that_time_out_see_every_message_once_and_in_order,
    dropped_receive_passes_its_message_to_the_next_posted,
    receive_goes_on_waiting_in_its_place_when_its_send_is_dropped,
    panic_in_mid_transfer_loses_no_message,
);

fn sizes(fabric: &Fabric) -> [usize; 3] {
    [8, fabric.eager_limit() + 1, if fabric.is_emulated() { fabric.long() } else { 16 << 20 }]
}

async fn send_dropped_at_any_step_arrives_whole_or_not_at_all(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let (a, b) = fabric.ends(&ranks).await;
    let ways = [
        (Sending::Borrowed, Receiving::Borrowed),
        (Sending::Synchronous, Receiving::Vector),
        (Sending::Buffered, Receiving::Fitted),
        (Sending::Vector, Receiving::Borrowed),
        (Sending::Pool, Receiving::Borrowed),
        (Sending::Pool, Receiving::Pool),
    ];
    for (len, (sending, receiving)) in product(&sizes(fabric), &ways) {
        let expected = pattern(len, len);
        let mut into = vec![0; len];
        for polls in poll_counts() {
            let send = async {
                let mut data = expected.clone();
                let result = drop_after(polls, sending.send(&ranks[0], &a, 0, &data)).await;
                data.fill(SENTINEL);
                a.send(0, "end").await.unwrap();
                result.map(Result::unwrap).is_some()
            };
            let receive = async {
                let first = receiving.recv(&ranks[1], &b, 0, &mut into).await.unwrap();
                if first.len() == 3 {
                    assert_eq!(&into[..3], b"end");
                    return false;
                }
                assert_same(&into, &expected);
                assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"end");
                true
            };
            let (has_completed, has_arrived) = join!(send, receive);
            assert!(has_arrived || !has_completed, "{sending:?} of {len} bytes");
            assert!(!has_arrived || polls > 0);
            if has_completed {
                break;
            }
        }
    }
}

async fn receive_dropped_at_any_step_loses_no_message(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    let (a, b) = fabric.ends(&ranks).await;
    let ways = [
        (Sending::Borrowed, Receiving::Borrowed),
        (Sending::Borrowed, Receiving::Vector),
        (Sending::Synchronous, Receiving::Claimed),
        (Sending::Vector, Receiving::Fitted),
        (Sending::Pool, Receiving::Borrowed),
        (Sending::Pool, Receiving::Pool),
    ];
    for (len, (sending, receiving)) in product(&sizes(fabric), &ways) {
        let data = pattern(len, len);
        let (mut first, mut second) = (vec![0; len], vec![0; len]);
        for polls in poll_counts() {
            let send = async {
                sending.send(&ranks[0], &a, 0, &data).await.unwrap();
                a.send(0, "end").await.unwrap();
            };
            let receive = async {
                let result = drop_after(polls, receiving.recv(&ranks[1], &b, 0, &mut first)).await;
                if result.is_some() {
                    assert_same(&first, &data);
                }
                first.fill(SENTINEL);
                if result.is_none() {
                    second.fill(0);
                    b.recv(0, &mut second).await.unwrap();
                    assert_same(&second, &data);
                }
                assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"end");
                assert_untouched(&first);
                result.map(Result::unwrap).is_some()
            };
            if join!(send, receive).1 {
                break;
            }
        }
    }
}

async fn put_or_get_dropped_at_any_step_leaves_the_link_usable(fabric: &Fabric) {
    let [zero, one] = fabric.ranks().await;
    for len in sizes(fabric) {
        let (here, there) = try_join!(zero.window::<u8>(0), one.window::<u8>(len)).unwrap();
        let (target, expected) = (here.on(1).unwrap(), vec![1u8; len]);
        for polls in poll_counts() {
            let mut data = expected.clone();
            let put = drop_after(polls, target.put(0, &data)).await;
            data.fill(SENTINEL);
            let mut seen = vec![0; len];
            target.get(0, &mut seen).await.unwrap();
            assert!(!seen.contains(&SENTINEL) && (put.is_none() || seen == expected));

            let got = drop_after(polls, target.get(0, &mut data)).await;
            assert!(got.is_none() || data == seen);
            data.fill(SENTINEL);
            target.get(len - 1, &mut [0u8]).await.unwrap();
            assert_untouched(&data);
            if let (Some(put), Some(got)) = (put, got) {
                put.and(got).unwrap();
                break;
            }
        }
        // Drop the window while a dropped get may still be in flight.
        drop_after(1, target.get(0, &mut vec![0u8; len])).await;
        drop((here, there));
    }
}

async fn no_part_is_left(ranks: &[Communicator; 3]) {
    let check =
        |records| if records == [0; 3] { Ok(()) } else { Err(format!("records: {records:?}")) };
    eventually(|| check(ranks.each_ref().map(|rank| rank.audit().records))).await;
}

async fn window_dropped_at_any_step_of_its_creation_frees_every_part(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    for (dropper, delays) in [(0, [0, 0]), (1, [0, 2]), (2, [2, 2]), (0, [3, 1])] {
        for polls in poll_counts() {
            let dups = duplicates(&ranks).await;
            let make = async |offset: usize, delay: usize| {
                drop_after(delay, std::future::pending::<()>()).await;
                dups[(dropper + offset) % 3].window::<u64>(3).await
            };
            // Poll at least once. An unpolled collective takes no place in the order, so the rank's next one would pair
            // with the others' `window`.
            let quit = drop_after(1 + polls, make(0, 0));
            let (quit, first, second) = join!(quit, make(1, delays[0]), make(2, delays[1]));
            let has_finished = quit.map(Result::unwrap).is_some();
            // A rank that got the window can reach every part, including the part of the rank that dropped its future.
            for (at, window) in [first, second].into_iter().flatten().enumerate() {
                fabric.settle().await;
                for target in (0..3).map(|rank| window.on(rank).unwrap()) {
                    target.fetch_add(at, 7).await.unwrap();
                    assert_eq!(target.fetch_add(at, 0).await.unwrap(), 7);
                }
            }
            no_part_is_left(&ranks).await;
            if has_finished {
                break;
            }
        }
    }
}

async fn window_that_a_rank_never_joins_frees_every_part(fabric: &Fabric) {
    let ranks = fabric.ranks().await;
    for case in ["stays away", "leaves", "broadcasts"] {
        let [zero, one, two] = duplicates(&ranks).await.try_into().unwrap();
        let two = (case != "leaves").then_some(two);
        if let Some(two) = two.as_ref().filter(|_| case == "broadcasts") {
            // A root only sends, so it never learns that the others disagree.
            two.broadcast(2, &mut [0u8]).await.unwrap();
        }
        let (made, other) = join!(drop_after(8, zero.window::<u8>(8)), one.window::<u8>(8));
        assert!(made.is_none_or(|made| made.is_err()) && other.is_err(), "{case}");
        no_part_is_left(&ranks).await;
    }
}

async fn dup_dropped_at_any_step_leaves_nobody_waiting(fabric: &Fabric) {
    let ranks = fabric.ranks::<3>().await;
    for delay in 0..3 {
        for polls in poll_counts() {
            let [zero, one, two] = duplicates(&ranks).await.try_into().unwrap();
            let stay = |parent: Communicator| {
                spawn(async move {
                    drop_after(delay, std::future::pending::<()>()).await;
                    parent.dup().await?.barrier().await
                })
            };
            let quit = async { drop_after(1 + polls, zero.dup()).await.is_some() };
            let (has_finished, first, second) = join!(quit, stay(one), stay(two));
            for result in [first, second] {
                assert_err!(result, Error::CollectiveAbandoned { .. });
            }
            if has_finished {
                break;
            }
        }
    }
}

/// Polls `future` until `limit` has passed. Tokio's timers are a thousand times too coarse for this.
async fn within<F: Future>(limit: Duration, mut future: Pin<&mut F>) -> Option<F::Output> {
    let start = Instant::now();
    loop {
        match poll_once(future.as_mut()).await {
            Poll::Ready(output) => return Some(output),
            Poll::Pending if start.elapsed() >= limit => return None,
            Poll::Pending => {}
        }
    }
}

async fn receives_that_time_out_see_every_message_once_and_in_order(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let (count, words) = (fabric.times(100_000), fabric.eager_limit() / 8);
    let len = move |number: usize| [1, words, words + 1, 3][number % 4];
    let send = spawn(async move {
        for number in 0..count {
            a.send(0, &vec![number; len(number)]).await.unwrap();
        }
    });
    let (mut random, mut into) = (fastrand::Rng::with_seed(4), vec![0; words + 1]);
    for number in 0..count {
        // Restarting a transfer takes a round trip, so the limit grows until the transfer fits.
        for longest in (1..).map(|tries| 50 * tries * tries) {
            let limit = Duration::from_micros(random.u64(0..=longest));
            let result = within(limit, pin!(b.recv(Any, &mut into))).await;
            if let Some(status) = result {
                assert!(into[..status.unwrap().count::<usize>()] == vec![number; len(number)]);
                break;
            }
        }
    }
    send.await;
}

async fn receive_that_is_dropped_every_millisecond_ends(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let len = 16 * fabric.long();
    let (data, mut into) = (pattern(0, len), vec![0; len]);
    join!(a.send(0, &data), receive_between_ticks(&b, &mut into)).0.unwrap();
    assert_same(&into, &data);
}

async fn send_that_is_dropped_while_another_thread_reads_it_arrives_whole_or_not_at_all(
    fabric: &Fabric,
) {
    let (a, b) = fabric.pair().await;
    let (rounds, len) = (fabric.times(200), fabric.long() / 4);
    let receive = spawn(async move {
        let mut into = vec![0u8; len];
        while b.recv(0, &mut into).await.unwrap().len() == len {
            assert!(into[0] != 0 && into == vec![into[0]; len]);
        }
    });
    let (mut random, mut data) = (fastrand::Rng::with_seed(5), vec![0u8; len]);
    for round in 0..rounds {
        data.fill(1 + (round % 200) as u8);
        let mut set = a.requests();
        set.send(&a, 0, &data);
        std::thread::sleep(Duration::from_micros(random.u64(0..400)));
        drop(set);
        data.chunks_mut(4096).rev().for_each(|page| page.fill(0));
        tokio::task::yield_now().await;
    }
    a.send(0, "").await.unwrap();
    receive.await;
}

async fn dropped_receive_passes_its_message_to_the_next_posted(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    for len in sizes(fabric) {
        let data = pattern(0, len);
        let first = posted(b.recv_vec::<u8>(0)).await;
        let second = posted(b.recv_vec::<u8>(Any)).await;
        let receive = async {
            fabric.settle().await;
            drop(first);
            second.await
        };
        assert_same(&try_join!(a.send(0, &data), receive).unwrap().1.0, &data);
    }
}

async fn receive_goes_on_waiting_in_its_place_when_its_send_is_dropped(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let mut first = posted(b.recv_vec::<u8>(0)).await;
    let second = posted(b.recv_vec::<u8>(0)).await;
    let send = posted(a.send_packed(0, stalled(fabric.long()))).await;
    fabric.settle().await;
    post(first.as_mut()).await;
    drop(send);

    a.send(0, "1").await.unwrap();
    a.send(0, "2").await.unwrap();
    assert_eq!((first.await.unwrap().0, second.await.unwrap().0), (b"1".into(), b"2".into()));
}

async fn forgotten_send_whose_memory_is_freed_harms_nothing_else(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let (a, b) = ends(&ranks);
    // The allocator gives the second back to the system.
    for len in [fabric.eager_limit() + 1, 40 << 20] {
        let source = vec![0u8; len];
        std::mem::forget(posted(a.send(0, &source)).await);
        drop(source);
        a.send(0, "end").await.unwrap();
        let first = b.recv_vec::<u8>(0).await.unwrap().0;
        if first.len() == len {
            assert_eq!(b.recv_vec::<u8>(0).await.unwrap().0, b"end");
        } else {
            assert_eq!(first, b"end");
        }
    }
}

async fn forgotten_send_shows_the_peer_of_a_connection_no_other_memory(fabric: &Fabric) {
    if fabric.transport() == TransportKind::InProcess {
        return;
    }
    let (a, b) = fabric.unaudited_pair(fabric.config()).await;
    for (from, to) in [(&a, &b), (&b, &a)] {
        let (mut source, mut into) = (vec![1u8; fabric.long()], vec![0u8; fabric.long()]);
        let mut set = from.requests();
        set.send(from, 0, &source);
        std::mem::forget((set, posted(from.send(1, &source)).await));
        source.fill(SENTINEL);
        for tag in [0, 1] {
            assert!(timeout(Duration::from_millis(50), to.recv(tag, &mut into)).await.is_err());
            assert!(!into.contains(&SENTINEL));
        }
    }
}

async fn forgotten_futures_never_write_their_buffers_again(fabric: &Fabric) {
    let ranks = fabric.unaudited().await;
    let (a, b) = ends(&ranks);
    let (window, _other) =
        try_join!(ranks[1].window::<u8>(0), ranks[0].window::<u8>(fabric.long())).unwrap();
    for (tag, len) in (0..).step_by(3).zip([8, fabric.eager_limit() + 1, fabric.long()]) {
        let (data, mut into, mut got) = (pattern(0, len), vec![0; len], vec![0; len]);
        let receive = posted(b.recv(tag, &mut into)).await;
        let mut get = Box::pin(window.on(0).unwrap().get(0, &mut got));
        let _ = poll_once(get.as_mut()).await;
        std::mem::forget((receive, get));
        into.fill(SENTINEL);
        got.fill(SENTINEL);
        a.send_buffered(tag, &data).await.unwrap();

        let mut source = data.clone();
        let mut send = Box::pin(a.send(tag + 1, &source));
        let _ = poll_once(send.as_mut()).await;
        std::mem::forget(send);
        source.fill(SENTINEL);
        // Between ranks, the kernel reads whatever is there now.
        let received = b.recv_vec::<u8>(tag + 1).await.unwrap().0;
        assert!(received.iter().zip(&data).all(|(&got, &sent)| got == sent || got == SENTINEL));
        assert_eq!(received.len(), len);

        let (mut in_set, mut set) = (vec![0; len], ranks[1].requests());
        set.recv(&b, 100 + tag, &mut in_set);
        let owned = posted(b.recv_owned(200 + tag, vec![0u8; len])).await;
        std::mem::forget((set, owned));
        in_set.fill(SENTINEL);
        try_join!(a.send_buffered(100 + tag, &data), a.send_buffered(200 + tag, &data)).unwrap();

        // The forgotten futures block nothing else, even if one of them was driving progress.
        let received = transfer(a.send(tag + 2, &data), b.recv_vec::<u8>(tag + 2)).await;
        assert_same(&received.unwrap().0, &data);
        assert_untouched(&into);
        assert_untouched(&got);
        assert_untouched(&in_set);
    }
    // The buffered sends went to the forgotten receives.
    let _ = join!(ranks[0].close(), ranks[1].close());
}

async fn panic_in_mid_transfer_loses_no_message(fabric: &Fabric) {
    let (a, b) = fabric.pair().await;
    let data = pattern(0, fabric.long());
    let receive = async {
        let unwinds = AssertUnwindSafe(async {
            b.probe(0).await.unwrap();
            let mut into = vec![0u8; data.len()];
            let _receive = posted(b.recv(0, &mut into)).await;
            std::panic::resume_unwind(Box::new("on purpose"));
        });
        assert!(unwinds.catch_unwind().await.unwrap_err().is::<&str>());
        b.recv_vec::<u8>(0).await
    };
    assert_same(&try_join!(a.send(0, &data), receive).unwrap().1.0, &data);
}
