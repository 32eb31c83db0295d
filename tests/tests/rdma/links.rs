//! Links that are congested, abandoned while they are made, or lose their peer.

use std::time::Duration;
use std::{fs, thread};

use futures::future::join_all;
use futures::{FutureExt, TryFutureExt};
use rustix::process::{Pid, Signal, getpid, kill_process};
use telpher::{Error, Peer};
use telpher_harness::assert_err;
use telpher_harness::payload::{assert_same, pattern};
use telpher_harness::process::{descriptors, pinned};
use tokio::time::{sleep, timeout};

use crate::{job, join, over_rdma};

/// `tests/rdma` checks that the device's receiver-not-ready counters have not moved.
#[test]
fn eight_ranks_with_tiny_queues_exchange_all_to_all_while_one_pauses() {
    const EACH: u32 = 10_000 / 56 + 1;
    job(8, None, async |rank| {
        let world = join(over_rdma().queue_depth(4)).await;
        let others =
            || (0..8).filter(|&other| other != rank).map(|other| world.peer(other).unwrap());
        for both_ways in [true, false] {
            if rank == 7 {
                thread::sleep(Duration::from_secs(2));
            }
            let send = async |peer: Peer| {
                for number in 0..EACH {
                    peer.send(0, &[rank as u32, number]).await.unwrap();
                }
            };
            let receive = async |peer: Peer| {
                for number in 0..EACH {
                    let (message, _) = peer.recv_vec::<u32>(0).await.unwrap();
                    assert_eq!(message, [peer.rank() as u32, number]);
                }
            };
            tokio::join!(
                join_all(others().filter(|peer| both_ways || peer.rank() > rank).map(send)),
                join_all(others().filter(|peer| both_ways || peer.rank() < rank).map(receive)),
            );
            world.barrier().await.unwrap();
        }
        world.close().await.unwrap();
    });
}

#[test]
fn connecting_can_be_dropped_at_any_await() {
    job(1, None, async |_| {
        let configs = [over_rdma(), over_rdma()];
        let usage = || (descriptors(), pinned());
        // The verbs libraries keep a few descriptors from their first use on.
        telpher::TransportKind::Rdma.describe().unwrap();
        let before = usage();
        for awaits in 0.. {
            let mut connecting = Box::pin(telpher::testing::connect(&configs));
            let mut is_connected = false;
            for _ in 0..=awaits {
                is_connected = is_connected
                    || connecting.as_mut().now_or_never().map(Result::unwrap).is_some();
                sleep(Duration::from_millis(1)).await;
            }
            drop(connecting);
            // Ranks that had started close in the background.
            let settle = async {
                while usage() != before {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            let settled = timeout(Duration::from_secs(10), settle).await;
            assert!(settled.is_ok(), "after {awaits}: {:?}, and {before:?} before", usage());
            if is_connected {
                assert!(awaits > 3);
                break;
            }
        }
    });
}

#[test]
fn stopped_rank_is_reached_by_its_device_and_once_killed_fails_only_what_needs_it() {
    const LEN: usize = 300_000;
    job(3, Some(1), async |rank| {
        let world = join(over_rdma()).await;
        let window = world.window::<u8>(3 * LEN).await.unwrap();
        let data = pattern(0, LEN);
        if rank == 1 {
            let peers = [0, 2].map(|other| world.peer(other).unwrap());
            let sends = join_all(peers.iter().map(|peer| {
                let mut buffer = world.buffer::<u8>(LEN).unwrap();
                buffer.copy_from_slice(&data);
                peer.send_owned(1, buffer)
            }));
            let mut sends = Box::pin(sends);
            assert!(futures::poll!(&mut sends).is_pending());
            let mut unfinished = world.requests();
            for peer in &peers {
                unfinished.send(peer, 2, &data);
                peer.send_sync(0, &[getpid().as_raw_pid()]).await.unwrap();
            }
            kill_process(getpid(), Signal::STOP).unwrap();
            loop {
                thread::park();
            }
        }
        let (victim, other) = (world.peer(1).unwrap(), world.peer(2 - rank).unwrap());
        let pid = victim.recv_vec::<i32>(0).await.unwrap().0[0];
        while !fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ") {
            sleep(Duration::from_millis(1)).await;
        }

        let (target, mut read) = (window.on(1).unwrap(), vec![0; LEN]);
        target.put(rank * LEN, &data).await.unwrap();
        target.get(rank * LEN, &mut read).await.unwrap();
        assert_same(&read, &data);
        let (status, buffer) = victim.recv_owned(1, world.buffer::<u8>(LEN).unwrap()).await;
        assert_same(&buffer[..status.unwrap().len()], &data);

        async fn until_it_fails(mut operation: impl AsyncFnMut() -> telpher::Result<()>) -> Error {
            loop {
                if let Err(error) = operation().await {
                    return error;
                }
            }
        }
        let mut unfinished = vec![0; LEN];
        let errors = join_all([
            victim.recv_vec::<u8>(3).map_ok(drop).map(Result::unwrap_err).boxed_local(),
            victim.probe(3).map(Result::unwrap_err).boxed_local(),
            victim.recv(2, &mut unfinished).map(Result::unwrap_err).boxed_local(),
            victim.send(3, &data).map(Result::unwrap_err).boxed_local(),
            world.barrier().map(Result::unwrap_err).boxed_local(),
            until_it_fails(async || victim.send(3, &[0u8; 1000]).await).boxed_local(),
            until_it_fails(async || target.put(0, &data).await).boxed_local(),
            until_it_fails(async || target.get(0, &mut read).await).boxed_local(),
        ]);
        let kill = async {
            sleep(Duration::from_millis(300)).await;
            other.sendrecv(4, &[0u8], 4, &mut [0u8]).await.unwrap();
            if rank == 0 {
                kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            }
        };
        for error in tokio::join!(errors, kill).0 {
            assert!(error.to_string().contains("rank 1"), "{error}");
        }
        assert_err!(victim.send(3, &[0u8]).await, Error::PeerLost { .. });

        let mut heard = [0];
        other.sendrecv(5, &[rank], 5, &mut heard).await.unwrap();
        assert_eq!(heard, [2 - rank]);
        world.close().await.unwrap();
    });
}
