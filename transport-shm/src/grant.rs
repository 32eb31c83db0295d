//! The ranges of an arena that peers may map, and so write to.
//!
//! A block that can be lent as a slice must never be among them. The kernel keeps the list, as
//! advisory locks on the arena's file: they take no room in it, and last as long as it does. The
//! owner's locks belong to the open file, which its peers share. Asking about the other kind of
//! lock, a process's, reports them all the same.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use crate::memfd::Memfd;

/// Lets peers map a range. If the kernel refuses, they reach it through frames.
pub(crate) fn give(file: &Memfd, offset: u64, len: usize) {
    lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, offset, len);
}

/// Forgets a range, so that the list does not grow for ever. Mappings of it stay.
pub(crate) fn withdraw(file: &Memfd, offset: u64, len: usize) {
    lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, offset, len);
}

/// Fails unless the whole range may be mapped.
pub(crate) fn check(file: &Memfd, offset: u64, len: usize) -> io::Result<()> {
    file.check_range(offset, len)?;
    let covers = |found: libc::flock| {
        i32::from(found.l_type) == libc::F_RDLCK
            && (found.l_start + found.l_len) as u64 >= offset + len as u64
    };
    if len == 0 || lock(file, libc::F_GETLK, libc::F_WRLCK, offset, 1).is_some_and(covers) {
        return Ok(());
    }
    let message = format!("{len} bytes at {offset} have not been exposed for mapping");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

fn lock(file: &Memfd, command: i32, kind: i32, offset: u64, len: usize) -> Option<libc::flock> {
    // SAFETY: It holds only numbers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence) = (kind as _, libc::SEEK_SET as _);
    (lock.l_start, lock.l_len) = (offset.try_into().ok()?, len.try_into().ok()?);
    // A length of zero would mean the rest of the file.
    // SAFETY: Each of the commands takes a `flock`.
    let is_done =
        len != 0 && unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &mut lock) } == 0;
    is_done.then_some(lock)
}
