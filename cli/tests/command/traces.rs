//! `--trace`, `--profile` and `telpher profile`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::Value;
use telpher::datatype::Op;
use tempfile::{TempDir, tempdir};

use crate::process::{Start, TELPHER, eventually, telpher};
use crate::program::{KILLED, Program, WithVariables, announce, case};

/// A folder that is removed when it is dropped, and the name of a file in it.
fn place() -> (TempDir, String) {
    let folder = tempdir().unwrap();
    let file = folder.path().join("a trace.json").display().to_string();
    (folder, file)
}

fn run(program: &Program, options: &[&str]) -> Command {
    program.under(&[&[TELPHER, "run"], options, &["--"]].concat())
}

fn events(file: impl AsRef<Path>) -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

#[test]
fn timeline_has_each_ranks_operations_waits_phases_and_both_ends_of_every_arrow() {
    const NAME: &str = "a \"phase\"\\\n\u{1b}[2J é";
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let (rank, size) = (world.rank(), world.size());
        for len in [1, 1 << 20] {
            let (data, mut into) = (vec![1_u8; len], vec![0_u8; len]);
            tokio::try_join!(
                world.peer((rank + 1) % size)?.send(7, &data),
                world.peer((rank + size - 1) % size)?.recv(7, &mut into),
            )?;
        }
        if rank == 1 {
            let _phase = world.phase(NAME);
            std::thread::sleep(Duration::from_millis(300));
        }
        world.allreduce_one(Op::Sum, 1).await?;
        world.broadcast(2, &mut [0]).await?;
        Ok(world.close().await?)
    });
    let (_folder, file) = place();
    // The second job replaces the trace of the first.
    for transport in ["shm", "tcp"] {
        run(&program, &["-n", "3", "--transport", transport, "--trace", &file]).finish().exits(0);
        let events = events(&file);
        let named = |rank: u64, name: &'static str| {
            Vec::from_iter(events.iter().filter(|it| it["pid"] == rank && it["name"] == name))
        };
        for rank in 0..3 {
            assert_eq!(named(rank, "process_name")[0]["args"]["name"], format!("rank {rank}"));
            let sends = named(rank, "send");
            assert_eq!((sends.len(), named(rank, "recv").len()), (2, 2));
            assert!(sends.iter().all(|it| it["args"]["peer"] == (rank + 1) % 3));
            assert_eq!(named(rank, "broadcast")[0]["args"]["root"], 2);
            assert_eq!(named(rank, "allreduce").len(), 1);
        }
        assert_eq!(named(1, NAME).len(), 1);
        let waits = [0, 2].into_iter().flat_map(|rank| named(rank, "wait for rank 1"));
        assert!(waits.filter_map(|it| it["dur"].as_f64()).any(|micros| micros > 100_000.0));
        let [starts, ends] = ["s", "f"].map(|end| {
            let ends = events.iter().filter(|it| it["ph"] == end);
            BTreeMap::from_iter(ends.map(|it| (it["id"].as_str(), it["ts"].as_f64())))
        });
        assert!(starts.len() >= 10 && starts.keys().eq(ends.keys()), "{starts:?} and {ends:?}");
        assert!(starts.iter().all(|(id, start)| *start < ends[id]), "{starts:?} and {ends:?}");
    }
    let profile = telpher(&["profile", &file]).finish().exits(0).out;
    assert!(profile.contains("phase") && !profile.contains('\u{1b}'), "{profile}");
}

#[test]
fn job_that_hangs_and_is_killed_leaves_a_timeline_that_shows_where() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        world.barrier().await?;
        if world.rank() == 0 {
            announce();
            world.peer(1)?.recv(9, &mut [0]).await?;
        }
        Ok(world.barrier().await?)
    });
    let (_folder, file) = place();
    let job = run(&program, &["-n", "2", "--profile"]).env("TELPHER_TRACE", &file).start();
    let victim = job.pids(1)[0];
    eventually("both ranks have written what they wait in", || {
        std::fs::read_to_string(&file).unwrap().matches(r#""ph":"B""#).count() >= 2
    });
    kill_process(victim, Signal::KILL).unwrap();
    job.finish()
        .exits(KILLED)
        .says("profile of 2 ranks")
        .says("rank 0 was last seen in an operation");
    let events = events(&file);
    let open = events.iter().rfind(|it| it["pid"] == 0 && it["ph"] == "B").unwrap();
    assert!(open["name"] == "recv" && open["args"]["tag"] == 9, "{open}");
}

#[test]
fn profile_names_the_rank_that_is_a_fifth_slower() {
    let program = Program::new(async || {
        let world = telpher::init().await?;
        let (rank, size, case) = (world.rank(), world.size(), case());
        let (slow, pattern) = case.split_once(' ').unwrap();
        let work = Duration::from_millis(if slow == rank.to_string() { 120 } else { 100 });
        for _ in 0..20 {
            std::thread::sleep(work);
            if pattern == "allreduce" {
                world.allreduce_one(Op::Max, 1.0).await?;
                continue;
            }
            for step in [1, size - 1] {
                let (data, mut into) = ([0.0; 4096], [0.0; 4096]);
                tokio::try_join!(
                    world.peer((rank + step) % size)?.send(0, &data),
                    world.peer((rank + size - step) % size)?.recv(0, &mut into),
                )?;
            }
        }
        Ok(world.close().await?)
    });
    for (ranks, slow, pattern) in [("2", 0, "allreduce"), ("5", 3, "allreduce"), ("4", 2, "ring")] {
        let mut job = run(&program, &["-n", ranks, "--profile"]);
        let done = job.case(format!("{slow} {pattern}")).finish().exits(0);
        let blamed = Vec::from_iter(done.err.lines().filter(|line| line.contains("holds")));
        let start = format!("rank {slow} holds the others up");
        assert!(matches!(blamed[..], [line] if line.starts_with(&start)), "{}", done.err);
    }
}

#[test]
fn file_that_is_no_trace_is_neither_replaced_nor_read() {
    let (_folder, file) = place();
    std::fs::write(&file, "results\n").unwrap();
    let check = |file| telpher(&["run", "-n", "2", "--trace", file, TELPHER, "check"]).finish();
    check(&file).exits(1).says("something other than a trace");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "results\n");
    telpher(&["profile", &file]).finish().exits(1).says("it is not a trace");
    check("/nowhere/trace.json").exits(1).says("write the trace to `/nowhere/trace.json`");
}

#[test]
fn earlier_jobs_trace_is_not_shown_as_this_ones_and_reads_the_same_when_cut_or_converted() {
    let program = Program::new(async || Ok(telpher::init().await?.barrier().await?));
    let (_folder, file) = place();
    run(&program, &["-n", "2", "--trace", &file]).finish().exits(0);
    let done = telpher(&["run", "-n", "2", "--trace", &file, "--profile", "true"]).finish();
    done.exits(0).says("there is no profile");

    let profile = || telpher(&["profile", &file]).finish().exits(0).out;
    let (text, clean) = (std::fs::read_to_string(&file).unwrap(), profile());
    let cut = text.replace("]\n", r#",{"pid":0,"name":"profile","s":"t","args":{"wor"#);
    let pretty = serde_json::to_string_pretty(&events(&file)).unwrap();
    for text in [cut, pretty, format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        std::fs::write(&file, text).unwrap();
        assert_eq!(profile(), clean);
    }
}
