//! `telpher check`.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Finished, Start, TELPHER, pid, telpher};

/// The number of operations that a successful check reports.
#[track_caller]
fn operations(done: &Finished) -> u64 {
    done.lines("ok: ")[0].split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn check_passes_for_any_number_of_ranks() {
    for (args, title) in [
        (&["check"][..], "checking 2 ranks over shm"),
        (&["check", "-n", "1"], "checking 1 rank"),
        (&["check", "-n", "5", "--transport", "shm"], "checking 5 ranks over shm"),
        (&["run", "-n", "3", TELPHER, "check"], "checking 3 ranks over shm"),
    ] {
        let done = telpher(args).finish().exits(0);
        assert_eq!((done.lines("checking"), &*done.err), (vec![title], ""));
        assert!(operations(&done) > 0);
    }
}

#[test]
fn check_passes_with_tiny_limits() {
    let limits = [
        ("TELPHER_EAGER_LIMIT", "100"),
        ("TELPHER_BUFFERED_BYTES", "2k"),
        ("TELPHER_QUEUE_DEPTH", "4"),
        ("TELPHER_UNEXPECTED_BYTES", "0"),
    ];
    telpher(&["check", "-n", "3"]).envs(limits).finish().exits(0);
}

#[test]
fn check_goes_on_for_the_time_that_it_is_given() {
    let start = Instant::now();
    let once = operations(&telpher(&["check"]).finish().exits(0));
    let time = Duration::from_secs(2).max(5 * start.elapsed());

    let start = Instant::now();
    let done = telpher(&["check", "--seconds", &time.as_secs_f64().to_string()]).finish().exits(0);
    assert!(start.elapsed() >= time && operations(&done) > once);
}

#[test]
fn check_fails_when_an_operation_does() {
    let done = telpher(&["check"]).env("TELPHER_RECV_VEC_LIMIT", "1k").finish().exits(1);
    assert!(done.says("recv_vec of 8191 bytes").lines("ok: ").is_empty());
}

#[test]
fn check_fails_when_a_rank_is_killed() {
    let first_child = |parent: Pid| {
        let children = format!("/proc/{0}/task/{0}/children", parent.as_raw_pid());
        pid(fs::read_to_string(children).unwrap().split(' ').next().unwrap())
    };
    let job = telpher(&["check", "--seconds", "1000"]).start();
    job.after("checking");
    kill_process(first_child(first_child(job.pid())), Signal::KILL).unwrap();
    assert!(job.finish().exits(137).lines("ok: ").is_empty());
}

#[test]
fn check_refuses_a_job_of_another_size_than_it_was_asked_for() {
    let done = telpher(&["run", "-n", "2", TELPHER, "check", "-n", "3"]).finish();
    done.exits(1).says("-n asks for 3 ranks, but the launcher has started 2");
}
