//! The subreaper process between the launcher and one rank.
//!
//! A launcher that gets `SIGKILL` cannot clean up. The parent-death signal does not reach a program under a wrapper
//! script, and a process group is easy to leave and cannot share the terminal. So each rank is the child of a *reaper*:
//! a child subreaper (`PR_SET_CHILD_SUBREAPER`), which adopts the rank's orphaned descendants. The reaper has its own
//! session and blocks all signals. Its only input is a control socket:
//!
//! - A byte from the launcher is a signal to send to all descendants.
//! - End of file, which is also how a dead launcher appears, means kill all descendants.
//! - The reaper writes back the rank's wait status, and exits once it has no descendants.
//!
//! A reaper's process name, which `ps` and the user docs show, is `rank-keeper`. It is forked from a process with
//! threads and never calls `exec`, so it must not allocate, lock or panic.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::descendants::descendants;
use super::descriptors::close_all_but;

/// The attributes of a rank's process that differ from the launcher's.
#[derive(Clone, Copy)]
pub(super) struct RankAttributes {
    pub cpus: Option<CpuSet>,
    pub open_files: Rlimit,
}

/// The launcher's end of a reaper. Dropping it kills the rank and its descendants.
pub(super) struct Reaper {
    control: tokio::net::UnixStream,
    process: Child,
    is_reaped: AtomicBool,
}

/// A job's reapers, by rank. Dropping them kills the ranks, and leaves no zombie.
#[derive(Default)]
pub(super) struct Reapers(pub Vec<Reaper>);

impl Drop for Reapers {
    fn drop(&mut self) {
        let left = self.0.drain(..).filter(|reaper| !reaper.is_reaped.load(Ordering::Relaxed));
        let left: Vec<_> = left.map(|reaper| reaper.process).collect();
        if !left.is_empty() {
            // A killed rank may take seconds to exit, and tokio's runtime may have shut down by then.
            let reap = move || left.into_iter().for_each(|mut reaper| _ = reaper.wait());
            let _ = thread::Builder::new().name("telpher-waitpid".into()).spawn(reap);
        }
    }
}

impl Reaper {
    /// Runs `command` below a new reaper.
    pub fn start(mut command: Command, attributes: RankAttributes) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let control = tokio::net::UnixStream::from_std(ours)?;
        // SAFETY: `fork_rank` makes only async-signal-safe calls. It runs in the forked child, whose
        // one thread may do as it likes with that process's descriptors and signals.
        unsafe { command.pre_exec(move || fork_rank(theirs.as_raw_fd(), attributes)) };
        Ok(Self { control, process: command.spawn()?, is_reaped: false.into() })
    }

    /// Sends `signal` to the rank and its descendants.
    pub fn signal(&self, signal: Signal) {
        // The send fails only if the reaper has exited, and then no process is left to signal.
        let _ = send(&self.control, &[signal.as_raw() as u8], SendFlags::NOSIGNAL);
    }

    /// Kills the rank and its descendants.
    pub fn kill(&self) {
        let _ = rustix::net::shutdown(&self.control, rustix::net::Shutdown::Write);
    }

    /// Waits for the rank's own process to end.
    pub async fn status(&self) -> ExitStatus {
        // A reaper that exits without reporting a status was killed, and the parent-death signal killed its rank.
        ExitStatus::from_raw(self.next_word().await.unwrap_or(libc::SIGKILL))
    }

    /// Waits until the rank's last descendant has exited. Call it after [`status`](Self::status).
    pub async fn wait_for_descendants(&self) {
        while self.next_word().await.is_some() {}
        // The control socket closes as the reaper exits, so this blocks for only microseconds.
        let reaper = Pid::from_child(&self.process);
        let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(reaper), WaitOptions::empty()));
        self.is_reaped.store(true, Ordering::Relaxed);
    }

    async fn next_word(&self) -> Option<i32> {
        let mut word = [0; 4];
        let read = || Ok(rustix::io::read(&self.control, &mut word)?);
        let len = self.control.async_io(tokio::io::Interest::READABLE, read).await.ok()?;
        (len == word.len()).then(|| i32::from_ne_bytes(word))
    }
}

/// Forks. The child returns, to become the rank; the parent becomes the reaper.
///
/// # Safety
/// Call it only between `fork` and `exec`, with `control` open.
unsafe fn fork_rank(control: RawFd, attributes: RankAttributes) -> io::Result<()> {
    let reaper = process::getpid();
    process::set_child_subreaper(Some(reaper))?;
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `sigprocmask` `before`. Both are
    // async-signal-safe, as is all that the child does.
    let forked = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        bare_fork()
    };
    if let Some(rank) = Pid::from_raw(checked(forked)?) {
        let _ = process::setsid();
        // Killing the launcher by name must not match the reapers, which then have to clean up.
        let _ = rustix::thread::set_name(c"rank-keeper");
        // SAFETY: this branch never returns, so the owners of the other descriptors never run
        // again. `control` stays open until the exit, and the result of `signalfd` is a new one.
        unsafe {
            close_all_but(control);
            let signals = checked(libc::signalfd(-1, all.as_ptr(), 0));
            let signals = signals.map(|signals| OwnedFd::from_raw_fd(signals));
            if let Ok(signals) = &signals {
                run_reaper(rank, BorrowedFd::borrow_raw(control), signals);
            }
            libc::_exit(0);
        }
    }

    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != Some(reaper) {
        return Err(rustix::io::Errno::SRCH.into());
    }
    if let Some(cpus) = &attributes.cpus {
        sched_setaffinity(None, cpus)?;
    }
    process::setrlimit(Resource::Nofile, attributes.open_files)?;
    // SAFETY: `before` was initialised above.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) })?;
    Ok(())
}

/// The reaper's main loop. `signals` is a signalfd, which becomes readable when a child exits.
fn run_reaper(rank: Pid, control: BorrowedFd<'_>, signals: &OwnedFd) {
    // The interval between kill sweeps. One sweep is not enough, since a process may fork before it is killed.
    const SWEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

    let mut rank = Some(rank);
    let mut killing = false;
    loop {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) if Some(child) == rank => {
                    rank = None;
                    let _ = send(control, &status.as_raw().to_ne_bytes(), SendFlags::NOSIGNAL);
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return,
            }
        }
        if killing && !signal_all(rank, Signal::KILL) {
            return;
        }

        let mut inputs =
            [PollFd::new(signals, PollFlags::IN), PollFd::new(&control, PollFlags::IN)];
        let _ =
            if killing { poll(&mut inputs[..1], Some(&SWEEP)) } else { poll(&mut inputs, None) };
        if !inputs[0].revents().is_empty() {
            let _ = rustix::io::read(signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        }
        if !inputs[1].revents().is_empty() {
            let mut command = [0];
            let command = (rustix::io::read(control, &mut command) == Ok(1)).then_some(command[0]);
            match command.and_then(|command| Signal::from_named_raw(command.into())) {
                Some(signal) => _ = signal_all(rank, signal),
                None => killing = true,
            }
        }
    }
}

/// Signals the rank and all other descendants. Returns whether any process got the signal.
fn signal_all(rank: Option<Pid>, signal: Signal) -> bool {
    let others = descendants().into_iter().filter(|&pid| Some(pid) != rank);
    let signalled = rank.into_iter().chain(others);
    signalled.filter(|&pid| process::kill_process(pid, signal).is_ok()).count() > 0
}

/// `fork` without the handlers of `pthread_atfork`, which lock and allocate.
///
/// # Safety
/// The child makes only async-signal-safe calls until it calls `exec`.
unsafe fn bare_fork() -> libc::pid_t {
    let (flags, none) = (libc::c_long::from(libc::SIGCHLD), 0 as libc::c_long);
    let (first, second) = if cfg!(target_arch = "s390x") { (none, flags) } else { (flags, none) };
    // SAFETY: with no flag but the signal and no stack, the child has a copy of everything.
    unsafe { libc::syscall(libc::SYS_clone, first, second, none, none, none) as libc::pid_t }
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
