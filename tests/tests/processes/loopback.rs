//! Brings the loopback interface up or down, without needing `ip`.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::{io, mem};

/// For a process in a network namespace of its own.
pub fn set_loopback(is_up: bool) {
    // SAFETY: it is made of integers and a raw pointer.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = if is_up { libc::IFF_UP as libc::c_short } else { 0 };
    let socket = UnixDatagram::unbound().unwrap();
    // SAFETY: the kernel reads one `ifreq`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
}
