//! What the other ranks see when one is killed, is paused, or closes and exits.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;
use futures::stream;
use rustix::process::{Signal, kill_process};
use telpher::datatype::{Op, StreamPacker};
use telpher::{Communicator, Peer, Window};
use tokio::time::{sleep, timeout};

use crate::process::{Start, eventually, is_stopped, pid};
use crate::program::{KILLED, Program, WithVariables, announce, case, raise, rank};

const LONG: usize = 16 << 20;

/// The settings for each transport, or for the one that `tests/rdma` names. The link time-out is shorter than the
/// pauses in these tests, which must not trigger it.
fn transports() -> Vec<[(&'static str, String); 2]> {
    let both = || vec!["auto".to_owned(), "tcp".to_owned()];
    let names = std::env::var("TELPHER_TEST_TRANSPORT").map_or_else(|_| both(), |name| vec![name]);
    let settings = |name| [("TELPHER_TRANSPORT", name), ("TELPHER_LINK_TIMEOUT", "2".to_owned())];
    names.into_iter().map(settings).collect()
}

/// Runs the case's operation, which waits for `victim`. That rank is paused, and about to be killed.
async fn wait_for(world: &Communicator, window: &Window<u8>, victim: &Peer) -> telpher::Result<()> {
    match &*case() {
        "receive" => victim.recv(1, &mut [0_u8]).await.map(drop),
        "probe" => victim.probe(1).await.map(drop),
        "long send" => victim.send(1, &vec![0_u8; LONG]).await,
        "long receive" => victim.recv(0, &mut vec![0_u8; LONG]).await.map(drop),
        "full queue" => loop {
            victim.send(1, &[0_u8; 1000]).await?;
        },
        "barrier" => world.barrier().await,
        "fence" => window.fence().await,
        "lock" => window.on(1)?.lock().await.map(drop),
        other => panic!("no case `{other}`"),
    }
}

#[test]
fn killed_rank_fails_whatever_needs_it_and_nothing_else() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let window = world.window::<u8>(1).await?;
        if world.rank() == 1 {
            let _lock = window.on(1)?.lock().await?;
            // The start of a long message to each of the others, which is never finished.
            let others = [world.peer(0)?, world.peer(2)?];
            let stalled = || StreamPacker::new(LONG, stream::pending::<std::io::Result<Vec<u8>>>());
            let mut unfinished = join_all(others.iter().map(|peer| peer.send_packed(0, stalled())));
            assert!(timeout(Duration::from_millis(1), &mut unfinished).await.is_err());
            announce();
            raise(Signal::STOP);
            // The signal may be delivered to another thread, so this thread may run on for a moment.
            loop {
                std::thread::park();
            }
        }
        let victim = world.peer(1)?;
        victim.probe(0).await?;
        let mut operation = pin!(wait_for(&world, &window, &victim));
        if let Ok(result) = timeout(Duration::from_millis(100), &mut operation).await {
            bail!("it has not waited: {result:?}");
        }
        println!("waiting");
        println!("error: {}", operation.await.unwrap_err());
        // A barrier can learn of the loss from another rank. A short send waits for nothing, so it fails only once this
        // rank has detected the loss itself.
        println!("error: {}", victim.recv(2, &mut [0_u8]).await.unwrap_err());
        println!("error: {}", victim.send(2, &[0_u8]).await.unwrap_err());

        let mut heard = [0];
        world.peer(2 - world.rank())?.sendrecv(3, &[7], 3, &mut heard).await?;
        println!("heard {heard:?}");
        Ok(())
    });
    let cases =
        ["receive", "probe", "long send", "long receive", "full queue", "barrier", "fence", "lock"];
    let transports = transports();
    for (transport, case) in transports.iter().flat_map(|each| cases.map(|case| (each, case))) {
        let job = program.keep_going(3).envs(transport.clone()).case(case).start();
        let case = format!("{case} with {transport:?}");
        let mut lines: Vec<_> = (0..3).map(|_| job.any_of(&["pid ", "waiting"])).collect();
        lines.sort();
        kill_process(pid(&lines[0]["pid ".len()..]), Signal::KILL).unwrap();

        let done = job.finish().exits(KILLED);
        let errors = done.lines("error: ");
        let all_name_it = errors.iter().all(|error| error.contains("rank 1"));
        assert!(errors.len() == 6 && all_name_it, "{case}: {done:#?}");
        assert_eq!(done.lines("heard "), ["heard [7]"; 2], "{case}: {done:#?}");
    }
}

#[test]
fn rank_that_is_killed_at_any_moment_of_starting_is_named() {
    let program = Program::new(async || {
        if rank() == 1 {
            // Each poll takes `init` one step further.
            let (mut polls, mut init) = (case().parse::<u32>()?, pin!(telpher::init()));
            let _joined = std::future::poll_fn(|cx| {
                polls = polls.checked_sub(1).unwrap_or_else(|| die("killed while starting"));
                init.as_mut().poll(cx)
            })
            .await;
            die("killed after starting");
        }
        let error = match telpher::init().await {
            Ok(world) => world.peer(1)?.recv(0, &mut [0_u8]).await.unwrap_err(),
            Err(error) => error,
        };
        println!("error: {error}");
        Ok(())
    });
    for transport in transports() {
        for polls in 0.. {
            let done =
                program.keep_going(4).envs(transport.clone()).case(polls).finish().exits(KILLED);
            let errors = done.lines("error: ");
            assert!(errors.len() == 3 && errors.iter().all(|e| e.contains("rank 1")), "{done:#?}");
            if done.out.contains("killed after starting") {
                break;
            }
        }
    }
}

fn die(last_words: &str) -> ! {
    println!("{last_words}");
    raise(Signal::KILL);
    unreachable!("SIGKILL cannot be caught");
}

fn message(number: usize) -> Vec<usize> {
    vec![number; [1, 100, 0, 5000][number % 4]]
}

async fn receive_in_order(from: &Peer, count: usize) -> Result<()> {
    for number in 0..count {
        assert!(from.recv_vec::<usize>(0).await?.0 == message(number), "message {number}");
    }
    Ok(())
}

#[test]
fn rank_that_is_paused_and_resumed_loses_nothing() {
    const COUNT: usize = 2000;
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let peer = world.peer(1 - world.rank())?;
        let send = async {
            for number in 0..COUNT {
                if (world.rank(), number) == (1, COUNT / 2) {
                    announce();
                    raise(Signal::STOP);
                }
                peer.send(0, &message(number)).await?;
            }
            Ok(())
        };
        tokio::try_join!(send, receive_in_order(&peer, COUNT))?;
        println!("complete");
        Ok(world.close().await?)
    });
    let start = |transport| program.job(2, &[]).envs(transport).start();
    let jobs: Vec<_> = transports().into_iter().map(start).collect();
    let paused: Vec<_> = jobs.iter().map(|job| job.pids(1)[0]).collect();
    eventually("they have stopped", || paused.iter().copied().all(is_stopped));
    std::thread::sleep(Duration::from_secs(3));
    for (job, paused) in jobs.into_iter().zip(paused) {
        kill_process(paused, Signal::CONT).unwrap();
        assert_eq!(job.finish().exits(0).lines("complete").len(), 2);
    }
}

/// Rank 1 accumulates in a loop, and rank 2 keeps stopping it until it is stopped while holding the accumulate lock.
/// Meanwhile the owner awaits nothing.
#[test]
fn rank_that_is_paused_or_killed_in_an_accumulate_blocks_no_other_forever() {
    const WORDS: usize = 8 << 10;
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let window = world.window::<u64>(WORDS + 2).await?;
        let (target, mut word) = (window.on(0)?, [0_u64]);
        let (count, is_over) = (WORDS, WORDS + 1);
        if world.rank() == 0 {
            while window.read(is_over, &mut word).map(|()| word == [0])? {
                std::thread::sleep(Duration::from_millis(5));
            }
            window.read(count, &mut word)?;
            println!("counted {}", word[0]);
        } else if world.rank() == 1 {
            world.peer(2)?.send(0, &[u64::from(std::process::id())]).await?;
            while target.accumulate(0, Op::Sum, &[1_u64; WORDS]).await.is_ok() {}
        } else {
            world.peer(1)?.recv(0, &mut word).await?;
            let victim = pid(&word[0].to_string());
            for additions in 1.. {
                sleep(Duration::from_millis(2)).await;
                kill_process(victim, Signal::STOP)?;
                eventually("it has stopped", || is_stopped(victim));
                let mut add = pin!(target.fetch_add(count, 1));
                if timeout(Duration::from_millis(500), &mut add).await.is_err() {
                    let signal = if case() == "kill" { Signal::KILL } else { Signal::CONT };
                    kill_process(victim, signal)?;
                    println!("counted {additions}");
                    assert_eq!(add.await? + 1, additions);
                    break;
                }
                kill_process(victim, Signal::CONT)?;
            }
            target.put(is_over, &[1_u64]).await?;
        }
        Ok(world.close().await?)
    });
    for (case, status) in [("kill", KILLED), ("resume", 0)] {
        let done = program.keep_going(3).case(case).finish().exits(status);
        assert!(matches!(done.lines("counted ")[..], [a, b] if a == b), "{case}: {done:#?}");
    }
}

#[test]
fn rank_that_closes_and_exits_at_once_loses_no_tail() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let peer = world.peer(1 - world.rank())?;
        if world.rank() == 0 {
            peer.probe(1).await?;
            for number in 0..1000 {
                match &*case() {
                    "short" => peer.send(0, &[number]).await?,
                    _ => peer.send_buffered(0, &message(number)).await?,
                }
            }
            world.close().await?;
            std::process::exit(0);
        }
        peer.send(1, "never read").await?;
        sleep(Duration::from_secs(1)).await;
        match &*case() {
            "short" => {
                for number in 0..1000 {
                    assert_eq!(peer.recv_vec::<usize>(0).await?.0, [number]);
                }
            }
            _ => receive_in_order(&peer, 1000).await?,
        }
        println!("then: {}", peer.probe(0).await.unwrap_err());
        Ok(())
    });
    let start = |transport: [_; 2]| {
        ["short", "buffered"]
            .map(|case| program.job(2, &[]).envs(transport.clone()).case(case).start())
    };
    for job in transports().into_iter().flat_map(start).collect::<Vec<_>>() {
        assert!(job.finish().exits(0).lines("then: ")[0].contains("rank 0"));
    }
}
