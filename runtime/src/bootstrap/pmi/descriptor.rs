//! The socket that `PMI_FD` names.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::net::{SocketType, sockopt};

use crate::bootstrap::socket::{self, Socket};
use crate::{Error, Result};

/// A copy of the descriptor, if this process has inherited it.
///
/// A wrapper may pass the variable on and close the descriptor, whose number this process then reuses. Rust opens all
/// of its own descriptors close-on-exec, which an inherited descriptor cannot be.
pub(super) fn inherited(descriptor: RawFd) -> Result<Socket> {
    copy(descriptor).and_then(socket::adopt).map_err(|cause| Error::Startup {
        cause: format!(
            "PMI_FD is {descriptor}, which is not the launcher's socket: {cause} (has a wrapper \
             closed it, as `sudo` and Python's `subprocess` do?)"
        ),
    })
}

fn copy(descriptor: RawFd) -> io::Result<OwnedFd> {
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
