//! What a rank has sent arrives however it exits, and the launcher blames the rank that failed first.

use std::time::Duration;

use telpher::datatype::Op;
use telpher::{Error, TransportKind};

use crate::process::Start;
use crate::program::{Program, WithVariables, case};

/// The receiver computes for longer than the 5 seconds after which an exiting rank says whom it is waiting for.
#[test]
fn completed_sends_arrive_after_a_return_from_main_or_an_exit() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let peer = world.peer(1 - world.rank())?;
        // As many as the transport takes while its receiver computes.
        let count = if peer.transport() == Some(TransportKind::Tcp) { 300 } else { 10 };
        if world.rank() == 0 {
            for number in 0..count {
                peer.send(0, &[number; 1000]).await?;
            }
            peer.send_buffered(0, &vec![count; 1 << 20]).await?;
            return if case() == "exit" { std::process::exit(0) } else { Ok(()) };
        }
        for _ in 0..8 {
            std::thread::sleep(Duration::from_secs(1));
            _ = peer.send(1, "still here").await;
        }
        for number in 0..=count {
            assert_eq!(peer.recv_vec::<usize>(0).await?.0[0], number);
        }
        assert!(matches!(peer.probe(0).await, Err(Error::PeerClosed { .. })));
        Ok(())
    });
    let cases = ["tcp", "shm"].map(|transport| ["return", "exit"].map(|how| (transport, how)));
    let start = |(transport, how)| {
        program.job(2, &[]).env("TELPHER_TRANSPORT", transport).case(how).start()
    };
    for job in cases.as_flattened().iter().copied().map(start).collect::<Vec<_>>() {
        job.finish().exits(0).says("is waiting for rank 1");
    }
}

#[test]
fn exit_with_a_failure_does_not_wait_for_delivery_and_is_no_clean_close() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let peer = world.peer(1 - world.rank())?;
        if world.rank() == 0 {
            peer.send_buffered(0, &vec![0u8; 1 << 20]).await?;
            if case() == "exit" {
                std::process::exit(1);
            }
            anyhow::bail!("failed");
        }
        // Neither receive the message nor close until the sender has exited.
        let end = loop {
            match peer.closed().await {
                Error::PeerClosed { .. } => tokio::time::sleep(Duration::from_millis(10)).await,
                end => break end,
            }
        };
        println!("end: {end}");
        Ok(())
    });
    for job in ["exit", "return"].map(|how| program.keep_going(2).case(how).start()) {
        let out = job.finish().exits(1).out;
        assert!(out.contains("end: rank 0 is lost"), "{out}");
    }
}

#[test]
fn exit_after_the_last_collective_fails_no_slower_rank() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        if world.rank() != 0 {
            world.peer(0)?.closed().await;
        }
        world.broadcast(0, &mut [0u8]).await?;
        std::process::exit(0)
    });
    program.job(3, &[]).finish().exits(0);
}

/// The failed rank is slow to exit, like a process with much memory to free.
#[test]
fn launcher_blames_the_rank_that_failed_and_not_one_that_noticed() {
    struct Slow;

    impl Drop for Slow {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(300));
        }
    }

    let program = Program::new(async || {
        let _slow = (crate::program::rank() == 1).then(|| Slow);
        let world = telpher::init().await?;
        let copy = world.dup().await?;
        match (world.rank(), &*case()) {
            (1, "panic") => panic!("the cause"),
            (1, _) => anyhow::bail!("the cause"),
            (_, "panic") => copy.allreduce(Op::Sum, &[1], &mut [0]).await.unwrap(),
            (_, "error") => copy.allreduce(Op::Sum, &[1], &mut [0]).await?,
            (rank, _) => drop(world.peer(if rank == 0 { 2 } else { 1 })?.probe(0).await?),
        }
        Ok(())
    });
    for (how, status) in [("panic", 101), ("error", 1), ("chain", 1)] {
        let finished = program.job(3, &[]).case(how).finish().exits(status);
        finished.says(&format!("telpher: rank 1 exited with status {status}"));
    }
}
