//! `init` and `launch` in real processes.

use std::future::pending;

use anyhow::Result;
use rustix::process::Signal;
use telpher::Communicator;

use crate::process::{Running, Start, eventually, is_alive};
use crate::program::{Program, WithVariables, announce, case, raise, rank};

/// Passes each rank's number round a ring, and prints what this rank received.
pub async fn greet(world: Communicator) -> Result<()> {
    let (me, ranks) = (world.rank(), world.size());
    world.peer((me + 1) % ranks)?.send_buffered(0, &[me]).await?;
    let (heard, _) = world.recv_vec::<usize>(0).await?;
    println!("rank {me} of {ranks} heard {heard:?}");
    Ok(world.close().await?)
}

/// The lines that the ranks printed in [`greet`], sorted. Every rank must succeed.
#[track_caller]
pub fn greeted(ranks: impl IntoIterator<Item = Running>) -> Vec<String> {
    let mut lines = vec![];
    for rank in ranks {
        lines.extend(rank.finish().exits(0).lines("rank ").into_iter().map(String::from));
    }
    lines.sort_unstable();
    lines
}

/// A program that joins its job with `init`, and runs [`greet`].
pub fn greeter() -> Program {
    Program::new(async || greet(telpher::init().await?).await)
}

/// What [`greeted`] returns for three ranks.
pub const THREE: [&str; 3] =
    ["rank 0 of 3 heard [2]", "rank 1 of 3 heard [0]", "rank 2 of 3 heard [1]"];

#[test]
fn init_joins_the_launchers_job_or_is_alone() {
    let program = Program::new(async || greet(tokio::spawn(telpher::init()).await??).await);
    assert_eq!(program.alone().finish().exits(0).lines("rank "), ["rank 0 of 1 heard [0]"]);
    for wrapper in [&[][..], &["sh", "-c", "timeout 1000 \"$0\" \"$@\" || exit"]] {
        assert_eq!(program.job(3, wrapper).finish().exits(0).lines("rank "), THREE);
    }
}

#[test]
fn launch_starts_its_own_ranks_unless_a_launcher_has() {
    let program =
        Program::new(async || greet(tokio::spawn(telpher::launch(case().parse()?)).await??).await);
    assert_eq!(program.alone().case(3).finish().exits(0).lines("rank "), THREE);
    assert_eq!(program.job(3, &[]).case(5).finish().exits(0).lines("rank "), THREE);
    program.alone().case(0).finish().exits(1).says("the number of ranks cannot be `0`");
}

#[test]
fn ranks_do_not_outlive_the_program_that_launched_them() {
    let program = Program::new(async || {
        let _world = telpher::launch(2).await?;
        announce();
        pending().await
    });
    for (signal, status) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let job = program.alone().start();
        let pids = job.pids(2);
        job.signal(signal);
        assert_eq!(job.finish().status, status);
        eventually("all have gone", || !pids.iter().copied().any(is_alive));
    }
}

#[test]
fn second_init_gives_a_separate_world() {
    let program = Program::new(async || {
        let (first, second) = (telpher::init().await?, telpher::init().await?);
        first.peer((first.rank() + 1) % 3)?.send(0, &[99_usize]).await?;
        greet(second).await?;
        assert_eq!(first.recv_vec::<usize>(0).await?.0, [99]);
        Ok(first.close().await?)
    });
    assert_eq!(program.job(3, &[]).finish().exits(0).lines("rank "), THREE);
}

#[test]
fn second_program_of_one_rank_is_refused() {
    let program = greeter();
    let twice = ["sh", "-c", "\"$0\" \"$@\" && \"$0\" \"$@\""];
    program.job(2, &twice).finish().exits(1).says("another process has already joined as rank");
}

#[test]
fn rank_with_nobody_to_meet_is_an_error() {
    let program = Program::new(async || greet(telpher::launch(2).await?).await);
    let place = [("TELPHER_RANK", "1"), ("TELPHER_SIZE", "4")];
    program.alone().envs(place).finish().exits(1).says("there is no launcher");
}

#[test]
fn rank_that_never_comes_is_named() {
    let program = Program::new(async || match rank() {
        2 => pending().await,
        _ => greet(telpher::init().await?).await,
    });
    let done = program.job(3, &[]).env("TELPHER_START_TIMEOUT", "1s").finish().exits(1);
    done.says("2 did not join within 1s");
}

#[test]
fn rank_that_exits_without_joining_is_named_to_every_other() {
    let program = Program::new(async || match rank() {
        2 => Ok(()),
        _ => greet(telpher::init().await?).await,
    });
    let cause = "rank 2 exited with status 0 before all had joined";
    program.job(4, &[]).finish().exits(1).says(cause);
    assert_eq!(program.keep_going(4).finish().err.matches(cause).count(), 3);
}

#[test]
fn failure_among_ranks_in_a_barrier_is_the_jobs_status() {
    let program = Program::new(async || {
        let world = telpher::launch(4).await?;
        if world.rank() == 2 {
            eprintln!("last words");
            match &*case() {
                "exit" => std::process::exit(3),
                _ => raise(Signal::KILL),
            }
        }
        Ok(world.barrier().await?)
    });
    for (case, status, report) in [("exit", 3, "exited with status 3"), ("kill", 137, "was killed")]
    {
        for mut job in [program.job(4, &[]), program.alone()] {
            let done = job.case(case).finish().exits(status).says("last words");
            done.says(&format!("telpher: rank 2 {report}"));
        }
    }
}
