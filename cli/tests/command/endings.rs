//! How a job ends: its status, and that nothing of it is left.

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::process::{
    Running, Start, eventually, is_alive, is_stopped, parent, script, shell, telpher,
};

/// Starts three ranks. Each is a wrapper script with a child, and with a daemon that has left its parent, session and
/// environment. Rank 1 and its descendants ignore `HUP`, `INT` and `TERM`.
fn start_job_with_daemons() -> (Running, Vec<Pid>) {
    let wrapper = "[ $TELPHER_RANK = 1 ] && trap '' HUP INT TERM
         (env -i setsid sh -c 'echo pid $$; exec sleep 1000' &)
         echo pid $$
         sh -c 'echo pid $$; exec sleep 1000'
         exit 0";
    let job = script(3, wrapper).env("TELPHER_GRACE", "2s").start();
    let pids = job.pids(9);
    assert!(pids.iter().copied().all(is_alive));
    (job, pids)
}

#[test]
fn signal_to_the_launcher_ends_every_descendant_before_it_exits() {
    let signals = [Signal::INT, Signal::TERM];
    let jobs = signals.map(|signal| (signal, start_job_with_daemons()));
    jobs.iter().for_each(|(signal, (job, _))| job.signal(*signal));
    for (signal, (job, pids)) in jobs {
        job.finish().exits(128 + signal.as_raw());
        assert!(!pids.into_iter().any(is_alive));
    }
}

#[test]
fn no_descendant_outlives_a_launcher_that_is_killed() {
    for kill in [kill_process, kill_process_group] {
        let (job, pids) = start_job_with_daemons();
        kill(job.pid(), Signal::KILL).unwrap();
        eventually("all have gone", || !pids.iter().copied().any(is_alive));
    }
}

#[test]
fn rank_that_keeps_starting_processes_leaves_none() {
    let job = script(1, "while :; do setsid sleep 1000 & echo pid $!; done").start();
    job.pids(50);
    job.signal(Signal::KILL);
    // Every descendant holds the output open, so end of file shows that all have exited.
    assert_eq!(job.finish().status, None);
}

#[test]
fn what_a_successful_job_leaves_behind_is_ended() {
    let job = script(2, "setsid sleep 1000 & echo pid $!").start();
    let pids = job.pids(2);
    job.finish().exits(0);
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn rank_dies_with_its_reaper() {
    let job = script(2, "echo pid $$; exec sleep 1000").start();
    let pids = job.pids(2);
    let reaper = parent(pids[0]);
    assert_ne!(reaper, job.pid());
    kill_process(reaper, Signal::KILL).unwrap();
    job.finish().exits(137);
    eventually("all have gone", || !pids.iter().copied().any(is_alive));
}

#[test]
fn status_is_that_of_the_first_failure() {
    for (failure, status, report) in [
        ("exit 3", 3, "exited with status 3"),
        ("exit 1", 1, "exited with status 1"),
        ("kill -KILL $$", 137, "was killed by signal 9 (SIGKILL)"),
    ] {
        let rank_2 = format!("echo last words >&2; {failure}");
        let job = format!("if [ $TELPHER_RANK = 2 ]; then {rank_2}; fi; exec sleep 1000");
        let done = script(4, &job).finish().exits(status);
        assert_eq!(done.err, format!("last words\ntelpher: rank 2 {report}\n"));
    }
}

#[test]
fn rank_that_succeeds_early_leaves_the_others_running() {
    let done = script(2, "[ $TELPHER_RANK = 0 ] || { sleep 1; echo late; }").finish().exits(0);
    assert_eq!((&*done.out, &*done.err), ("late\n", ""));
}

#[test]
fn ranks_can_tidy_up_when_told_to_stop_even_if_paused() {
    let job = script(2, "trap 'echo saved; exit' TERM; sleep 1000 & echo pid $$; wait").start();
    let paused = job.pids(2)[0];
    kill_process(paused, Signal::STOP).unwrap();
    eventually("it has stopped", || is_stopped(paused));
    job.signal(Signal::TERM);
    assert_eq!(job.finish().exits(143).out, "saved\nsaved\n");
}

#[test]
fn user_signals_are_passed_on_and_end_nothing() {
    let ranks = "trap '' USR1; sleep 1000 & trap 'echo told; exit 0' USR1; echo pid $$; wait";
    let job = script(2, ranks).start();
    job.pids(2);
    job.signal(Signal::USR1);
    assert_eq!(job.finish().exits(0).out, "told\ntold\n");
}

#[test]
fn hangup_ends_the_job_unless_it_is_under_nohup() {
    for (prefix, seconds, status) in [("env --default-signal=HUP", 1000, 129), ("nohup", 1, 0)] {
        let run = format!("run -n 2 sh -c 'echo pid $$; exec sleep {seconds}'");
        let job = shell(&format!("exec {prefix} \"$0\" {run}")).start();
        job.pids(2);
        job.signal(Signal::HUP);
        job.finish().exits(status);
    }
}

#[test]
fn statuses_are_seen_by_a_launcher_that_inherits_an_ignored_sigchld() {
    shell("exec env --ignore-signal=CHLD \"$0\" run -n 2 sh -c 'exit 7'").finish().exits(7);
}

#[test]
fn program_that_cannot_be_run_is_reported_once() {
    for (program, status) in [("no-such-program", 127), ("/dev/null", 126)] {
        let done = telpher(&["run", "-n", "4", program]).finish().exits(status);
        assert_eq!(done.says(&format!("cannot run `{program}`")).err.lines().count(), 1);
    }
}

#[test]
fn ranks_that_are_told_to_stop_have_time_to_save_their_state() {
    let saves = "trap 'sleep 5; echo saved; exit' TERM; sleep 1000 & echo pid $$; wait";
    let short_grace = ["run", "-n", "2", "--grace", "0.5", "--", "sh", "-c", saves];
    let jobs = [(script(2, saves).start(), "saved\nsaved\n"), (telpher(&short_grace).start(), "")];
    for (job, _) in &jobs {
        job.pids(2);
        job.signal(Signal::TERM);
    }
    for (job, out) in jobs {
        assert_eq!(job.finish().exits(143).out, out);
    }
    telpher(&["run", "-n", "1", "--grace", "soon", "true"]).finish().exits(1).says("such as");
}
