//! The process that stands between the launcher and one rank.
//!
//! A launcher that gets `SIGKILL` cannot tidy up. The parent-death signal does not reach a program
//! under a wrapper script, and a process group is easily left and cannot share the terminal. So
//! each rank is the child of a *keeper*: a subreaper, which everything that the rank starts stays
//! below. It is in a session of its own and blocks all signals, and its only input is a socket:
//!
//! - a byte from the launcher is a signal to send to all its descendants;
//! - the end of the stream, which the kernel sends for a dead launcher, means kill them;
//! - it writes the rank's wait status, and exits when it has no descendants left.
//!
//! A keeper is forked from a process with threads and never calls `exec`, so it must not allocate,
//! lock or panic.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Deref;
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

/// What a rank has that differs from the launcher's.
#[derive(Clone, Copy)]
pub(super) struct Surroundings {
    pub cpus: Option<CpuSet>,
    pub open_files: Rlimit,
}

/// The launcher's end of a keeper. Dropping it kills the rank and its descendants.
pub(super) struct Keeper {
    line: tokio::net::UnixStream,
    process: Child,
    is_reaped: AtomicBool,
}

/// A job's keepers, by rank. Dropping them kills the ranks, and leaves no zombie.
#[derive(Default)]
pub(super) struct Keepers(Vec<Keeper>);

impl Keepers {
    pub fn push(&mut self, keeper: Keeper) {
        self.0.push(keeper);
    }
}

impl Deref for Keepers {
    type Target = [Keeper];

    fn deref(&self) -> &[Keeper] {
        &self.0
    }
}

impl Drop for Keepers {
    fn drop(&mut self) {
        let left = self.0.drain(..).filter(|keeper| !keeper.is_reaped.load(Ordering::Relaxed));
        let left: Vec<_> = left.map(|keeper| keeper.process).collect();
        if !left.is_empty() {
            // A killed rank may take seconds to go, and the runtime may not be there by then.
            let reap = move || left.into_iter().for_each(|mut keeper| _ = keeper.wait());
            let _ = thread::Builder::new().name("telpher-reaper".into()).spawn(reap);
        }
    }
}

impl Keeper {
    /// Runs `command` below a new keeper.
    pub fn start(mut command: Command, surroundings: Surroundings) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let line = tokio::net::UnixStream::from_std(ours)?;
        // SAFETY: `split` makes only async-signal-safe calls. It runs in the forked child, whose
        // one thread may do as it likes with that process's descriptors and signals.
        unsafe { command.pre_exec(move || split(theirs.as_raw_fd(), surroundings)) };
        Ok(Self { line, process: command.spawn()?, is_reaped: false.into() })
    }

    /// Sends `signal` to the rank and its descendants.
    pub fn signal(&self, signal: Signal) {
        // A keeper that has gone has nobody to signal.
        let _ = send(&self.line, &[signal.as_raw() as u8], SendFlags::NOSIGNAL);
    }

    /// Kills the rank and its descendants.
    pub fn kill(&self) {
        let _ = rustix::net::shutdown(&self.line, rustix::net::Shutdown::Write);
    }

    /// Waits for the rank's own process to end.
    pub async fn status(&self) -> ExitStatus {
        // A keeper that says nothing was killed, and the kernel has killed the rank with it.
        ExitStatus::from_raw(self.next_word().await.unwrap_or(libc::SIGKILL))
    }

    /// Waits, after [`status`](Self::status), until nothing that the rank started is left.
    pub async fn emptied(&self) {
        while self.next_word().await.is_some() {}
        // The keeper's line closes as it exits, so this waits for microseconds.
        let keeper = Pid::from_child(&self.process);
        let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(keeper), WaitOptions::empty()));
        self.is_reaped.store(true, Ordering::Relaxed);
    }

    async fn next_word(&self) -> Option<i32> {
        let mut word = [0; 4];
        let read = || Ok(rustix::io::read(&self.line, &mut word)?);
        let len = self.line.async_io(tokio::io::Interest::READABLE, read).await.ok()?;
        (len == word.len()).then(|| i32::from_ne_bytes(word))
    }
}

/// Forks. The child returns, to become the rank; the parent becomes the keeper.
///
/// # Safety
/// Call it only between `fork` and `exec`, with `line` open.
unsafe fn split(line: RawFd, surroundings: Surroundings) -> io::Result<()> {
    let keeper = process::getpid();
    process::set_child_subreaper(Some(keeper))?;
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
        // Whoever kills the launcher by name then leaves the keepers to do their work.
        let _ = rustix::thread::set_name(c"rank-keeper");
        // SAFETY: this branch never returns, so the owners of the other descriptors never run
        // again. `line` stays open until the exit, and the result of `signalfd` is a new one.
        unsafe {
            close_all_but(line);
            let signals = checked(libc::signalfd(-1, all.as_ptr(), 0));
            let signals = signals.map(|signals| OwnedFd::from_raw_fd(signals));
            if let Ok(signals) = &signals {
                keep(rank, BorrowedFd::borrow_raw(line), signals);
            }
            libc::_exit(0);
        }
    }

    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != Some(keeper) {
        return Err(rustix::io::Errno::SRCH.into());
    }
    if let Some(cpus) = &surroundings.cpus {
        sched_setaffinity(None, cpus)?;
    }
    process::setrlimit(Resource::Nofile, surroundings.open_files)?;
    // SAFETY: `before` was initialised above.
    checked(unsafe { libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) })?;
    Ok(())
}

/// A keeper's life. `signals` becomes readable when a child ends.
fn keep(rank: Pid, line: BorrowedFd<'_>, signals: &OwnedFd) {
    // Between two sweeps a dying process may have started another.
    const SWEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

    let mut rank = Some(rank);
    let mut killing = false;
    loop {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) if Some(child) == rank => {
                    rank = None;
                    let _ = send(line, &status.as_raw().to_ne_bytes(), SendFlags::NOSIGNAL);
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return,
            }
        }
        if killing && !signal_all(rank, Signal::KILL) {
            return;
        }

        let mut inputs = [PollFd::new(signals, PollFlags::IN), PollFd::new(&line, PollFlags::IN)];
        let _ =
            if killing { poll(&mut inputs[..1], Some(&SWEEP)) } else { poll(&mut inputs, None) };
        if !inputs[0].revents().is_empty() {
            let _ = rustix::io::read(signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        }
        if !inputs[1].revents().is_empty() {
            let mut order = [0];
            let order = (rustix::io::read(line, &mut order) == Ok(1)).then_some(order[0]);
            match order.and_then(|order| Signal::from_named_raw(order.into())) {
                Some(signal) => _ = signal_all(rank, signal),
                None => killing = true,
            }
        }
    }
}

/// Returns whether there was anybody that it could signal.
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
