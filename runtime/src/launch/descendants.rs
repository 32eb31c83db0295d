//! Lists this process's descendants. It runs in a reaper, so nothing here allocates or locks.

#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::fs::{CWD, Mode, OFlags, RawDir, openat, readlinkat_raw};
use rustix::process::{Pid, getpid};

/// Processes beyond the capacity are left out. A reaper that is killing sweeps until none is left, so it still reaches
/// them.
type Pids = ArrayVec<Pid, 4096>;

/// This process's descendants, parents before their children. It is empty if `/proc` cannot tell.
pub(super) fn descendants() -> Pids {
    let mut found = Pids::new();
    let mut parent = proc_is_in_our_pid_namespace().then(getpid);
    let mut visited = 0;
    while let Some(pid) = parent {
        // A process that has just ended has no children.
        let _ = add_children(pid, &mut found);
        parent = found.get(visited).copied();
        visited += 1;
    }
    found
}

/// Whether `/proc` belongs to our PID namespace. If not, its PIDs would make us signal unrelated processes.
fn proc_is_in_our_pid_namespace() -> bool {
    let mut link = [0; 16];
    readlinkat_raw(CWD, c"/proc/self", &mut link[..]).ok().and_then(|len| parse(&link[..len]))
        == Some(getpid())
}

/// Appends the children of every thread of `parent`, since the kernel lists children by thread.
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

/// Appends the PIDs in a `children` file, in which a space follows each.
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
