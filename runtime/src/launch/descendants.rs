//! Finds the processes below this one. A keeper calls it, so nothing here allocates or locks.

#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::fs::{CWD, Mode, OFlags, RawDir, openat, readlinkat_raw};
use rustix::process::{Pid, getpid};

/// A keeper that is killing looks again until nothing is left, so it also gets those past the end.
type Pids = ArrayVec<Pid, 4096>;

/// This process's descendants, parents before their children. It is empty if `/proc` cannot tell.
pub(super) fn descendants() -> Pids {
    let mut found = Pids::new();
    if proc_shares_our_numbering() {
        let mut parent = Some(getpid());
        let mut visited = 0;
        while let Some(pid) = parent {
            // A process that has just ended has no children.
            let _ = add_children(pid, &mut found);
            parent = found.get(visited).copied();
            visited += 1;
        }
    }
    found
}

/// A `/proc` from another PID namespace would have us signal strangers.
fn proc_shares_our_numbering() -> bool {
    let mut link = [0; 16];
    readlinkat_raw(CWD, c"/proc/self", &mut link[..]).ok().and_then(|len| parse(&link[..len]))
        == Some(getpid())
}

/// The kernel lists children by the thread that started them.
fn add_children(parent: Pid, found: &mut Pids) -> io::Result<()> {
    let threads = open(CWD, format_args!("/proc/{}/task", parent.as_raw_pid()))?;
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(&threads, &mut buffer);
    while let Some(entry) = entries.next() {
        let Some(thread) = parse(entry?.file_name().to_bytes()) else { continue };
        if let Ok(list) = open(&threads, format_args!("{}/children", thread.as_raw_pid())) {
            add_listed(&list, found)?;
        }
    }
    Ok(())
}

/// Reads numbers that are each followed by a space.
fn add_listed(list: &OwnedFd, found: &mut Pids) -> io::Result<()> {
    let mut chunk = [0; 4096];
    let mut digits = ArrayVec::<u8, 16>::new();
    while let len @ 1.. = rustix::io::read(list, &mut chunk)? {
        for &byte in &chunk[..len] {
            if byte != b' ' {
                let _ = digits.try_push(byte);
            } else if let Some(pid) = parse(&digits.take()) {
                let _ = found.try_push(pid);
            }
        }
    }
    Ok(())
}

fn open(directory: impl AsFd, path: std::fmt::Arguments<'_>) -> io::Result<OwnedFd> {
    let mut name = [0; 32];
    (&mut name[..]).write_fmt(path)?;
    let name = CStr::from_bytes_until_nul(&name).map_err(|_| io::ErrorKind::InvalidFilename)?;
    Ok(openat(directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
}

fn parse(digits: &[u8]) -> Option<Pid> {
    Pid::from_raw(str::from_utf8(digits).ok()?.parse::<u32>().ok()?.try_into().ok()?)
}
