//! Links between processes that are made on first use, whatever the other rank is doing.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::ensure;
use rustix::process::{Signal, kill_process};
use telpher::{Any, Error, TransportKind};

use crate::process::{Start, listens_beyond_loopback, pid};
use crate::program::{KILLED, Program, WithVariables, announce, case};

/// A file by which ranks signal each other while their runtimes are blocked.
fn flag(name: &str) -> PathBuf {
    Path::new(&case()).join(name)
}

fn create_flag_directory() -> PathBuf {
    let test = thread::current().name().unwrap().replace(':', "");
    let flags = env::temp_dir().join(format!("telpher-{test}-{}", std::process::id()));
    fs::create_dir(&flags).unwrap();
    flags
}

fn compute_until(name: &str) {
    while !flag(name).exists() {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs the program as `ranks` ranks over each transport. Every rank must print "done".
fn run_on_each_transport(program: &Program, ranks: usize) {
    for transport in ["auto", "tcp"] {
        let flags = create_flag_directory();
        let mut job = program.job(ranks, &[]);
        let done = job.env("TELPHER_TRANSPORT", transport).case(flags.display()).finish();
        fs::remove_dir_all(flags).unwrap();
        assert_eq!(done.exits(0).lines("done").len(), ranks, "{transport}");
    }
}

/// The two ranks of a pair have different roles in connecting, so one pair has the lower rank send and one the higher.
#[test]
fn short_first_send_does_not_wait_for_a_rank_that_computes() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let (rank, peer) = (world.rank(), world.peer((world.rank() + 2) % 4)?);
        if [0, 3].contains(&rank) {
            compute_until(&format!("{} computes", peer.rank()));
            ensure!(peer.transport().is_none());
            peer.send(0, &[7_u8; 4000]).await?;
            fs::write(flag(&format!("{rank} has sent")), "")?;
        } else {
            fs::write(flag(&format!("{rank} computes")), "")?;
            compute_until(&format!("{} has sent", peer.rank()));
            ensure!(world.recv_vec::<u8>(Any).await?.0 == [7; 4000]);
        }
        world.barrier().await?;
        println!("done");
        Ok(world.close().await?)
    });
    run_on_each_transport(&program, 4);
}

#[test]
fn first_send_that_has_been_posted_leaves_while_its_rank_computes() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let (rank, peer) = (world.rank(), world.peer((world.rank() + 2) % 4)?);
        if [0, 3].contains(&rank) {
            let mut requests = world.requests();
            requests.send(&peer, 0, "posted");
            compute_until(&format!("{} has received", peer.rank()));
            requests.await?;
        } else {
            ensure!(world.recv_vec::<u8>(Any).await?.0 == b"posted");
            fs::write(flag(&format!("{rank} has received")), "")?;
        }
        world.barrier().await?;
        println!("done");
        Ok(world.close().await?)
    });
    run_on_each_transport(&program, 4);
}

/// The computing ranks forward no gossip, so the connecting rank must detect the death itself.
#[test]
fn first_use_of_a_killed_rank_fails_while_its_neighbours_compute() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        if world.rank() == 2 {
            announce();
        } else if world.rank() == 0 {
            compute_until("killed");
            let error = world.peer(2)?.send(0, "").await.unwrap_err();
            ensure!(matches!(error, Error::PeerLost { rank: 2, .. }), "{error}");
            println!("error: {error}");
            fs::write(flag("failed"), "")?;
        }
        compute_until("failed");
        Ok(())
    });
    let flags = create_flag_directory();
    let job = program.keep_going(4).case(flags.display()).start();
    let victim = pid(&job.after("pid "));
    kill_process(victim, Signal::KILL).unwrap();
    crate::process::eventually("the victim ends", || !crate::process::is_alive(victim));
    fs::write(flags.join("killed"), "").unwrap();
    let done = job.finish().exits(KILLED);
    fs::remove_dir_all(flags).unwrap();
    let [error] = done.lines("error: ")[..] else { panic!("{done:#?}") };
    assert!(["over shm, ", "over tcp, "].iter().all(|cause| error.contains(cause)), "{error}");
}

/// Gossip that a rank has closed may be lost when its neighbours exit too. That must not be reported as a death.
#[test]
fn rank_that_waits_for_any_other_ends_with_no_peers_when_they_all_exit_at_once() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        if world.rank() == 0 {
            let error = world.recv_vec::<u8>(Any).await.unwrap_err();
            ensure!(matches!(error, Error::NoPeers), "{error}");
        }
        println!("done");
        Ok(world.close().await?)
    });
    for _ in 0..5 {
        run_on_each_transport(&program, 16);
    }
}

#[test]
fn job_on_one_machine_listens_on_loopback_alone() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let route = world.peer((world.rank() + 2) % 4)?.route().await?;
        let is_tcp = env::var("TELPHER_TRANSPORT")? == "tcp";
        ensure!(route.transport() == if is_tcp { TransportKind::Tcp } else { TransportKind::Shm });
        ensure!(!listens_beyond_loopback());
        world.barrier().await?;
        println!("done");
        Ok(world.close().await?)
    });
    run_on_each_transport(&program, 4);
}
