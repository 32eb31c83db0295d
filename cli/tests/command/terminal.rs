//! A job in the foreground of a terminal.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::process::{Running, Start, TELPHER, eventually, is_alive, is_stopped, lines_of};

/// Starts `program` as the leader of a new terminal's session, and returns it with the keyboard.
pub fn in_terminal(program: &[&str]) -> (Running, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    let mut command = Command::new("setsid");
    command.args(["--ctty", "env", "--default-signal", "TERM=xterm"]).args(program);
    let mut running = command.stdin(terminal()).stdout(terminal()).stderr(terminal()).start();
    running.out = lines_of(keyboard.try_clone().ok());
    (running, keyboard)
}

fn two_ranks(script: &str) -> (Running, File) {
    in_terminal(&[TELPHER, "run", "-n", "2", "sh", "-c", script])
}

#[test]
fn ranks_write_to_the_terminal_and_rank_0_reads_from_it() {
    let script = "test -t 1 && test -t 2 && if test -t 0; then read it; echo rank $TELPHER_RANK read $it; fi";
    let (job, mut keyboard) = two_ranks(script);
    keyboard.write_all(b"this\n").unwrap();
    assert_eq!(job.after("rank "), "0 read this");
    job.finish().exits(0);
}

#[test]
fn ctrl_c_reaches_each_rank_once() {
    let script = "trap 'echo interrupted' INT; sleep 1000 & echo pid $$; while :; do wait; done";
    let (job, mut keyboard) = two_ranks(script);
    let pids = job.pids(2);
    keyboard.write_all(b"\x03").unwrap();
    let done = job.finish().exits(130);
    assert_eq!(done.out.matches("interrupted").count(), 2, "{}", done.out);
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn ctrl_z_pauses_the_ranks_and_fg_resumes_them() {
    let script = "\"$0\" run -n 2 sh -c 'echo pid $$; exec sleep 1000'; read go; fg";
    let (shell, mut keyboard) = in_terminal(&["sh", "-m", "-c", script, TELPHER]);
    let pids = shell.pids(2);
    keyboard.write_all(b"\x1a").unwrap();
    eventually("the ranks have stopped", || pids.iter().copied().all(is_stopped));
    keyboard.write_all(b"\n").unwrap();
    eventually("the ranks run", || pids.iter().all(|&pid| is_alive(pid) && !is_stopped(pid)));
    keyboard.write_all(b"\x03").unwrap();
    shell.finish().exits(130);
}
