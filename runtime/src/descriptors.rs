//! This process's limit on open files, and the descriptors that it has inherited.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::net::{SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit (usually 1,024) by `descriptors` if they would take more than half of it, as far as the hard
/// limit allows.
pub(crate) fn make_room_for(descriptors: u64) {
    let limit = getrlimit(Resource::Nofile);
    if let Some(current) = limit.current.filter(|&current| descriptors > current / 2) {
        let current = Some((current + descriptors).min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}

/// The descriptors that a rank may need for links to all `ranks`: two for each link, a third while it connects, and 64
/// for the transports themselves.
pub(crate) fn for_job(ranks: u32) -> u64 {
    3 * u64::from(ranks) + 64
}

/// A non-blocking copy of a stream socket, if this process has inherited it.
///
/// A wrapper may pass on a variable such as `PMI_FD` and close the descriptor, whose number this process then reuses.
/// Rust opens all of its own descriptors close-on-exec, which an inherited descriptor cannot be.
pub(crate) fn inherited_socket(descriptor: RawFd) -> io::Result<OwnedFd> {
    let control = |command| {
        // SAFETY: both commands take a number, and leave the descriptor as it is, whoever owns it.
        match unsafe { libc::fcntl(descriptor, command, 0) } {
            -1 => Err(io::Error::last_os_error()),
            answer => Ok(answer),
        }
    };
    if control(libc::F_GETFD)? & libc::FD_CLOEXEC != 0 {
        return Err(io::Error::other("this process has opened that itself"));
    }
    let copy = control(libc::F_DUPFD_CLOEXEC)?;
    // SAFETY: the descriptor has just been made, and nothing else has it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    if sockopt::socket_type(&copy)? != SocketType::STREAM {
        return Err(io::Error::other("it is not a stream"));
    }
    rustix::io::ioctl_fionbio(&copy, true)?;
    Ok(copy)
}
