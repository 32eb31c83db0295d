//! What the kernel knows of a connection, where `rustix` has no call for it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// Linux has had it since 6.15.
const TCP_RTO_MAX_MS: c_int = 44;

/// Whether the peer's kernel has acknowledged every byte that was written.
pub(crate) fn is_acknowledged(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: c_int = 0;
    // SAFETY: on a socket, this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes == 0
}

/// How long nothing has come from a peer that has been asked for an answer again and again.
///
/// The kernel of a peer that does not read still answers each probe of its window.
pub(crate) fn silence(socket: BorrowedFd<'_>) -> Duration {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct holds only integers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let value = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len);
        info
    };
    let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    let is_asked = info.tcpi_retransmits.max(info.tcpi_probes) >= 2;
    Duration::from_millis(if is_asked { millis.into() } else { 0 })
}

/// Has the kernel repeat itself at least this often, if it can. Otherwise it backs off to 2 minutes.
pub(crate) fn limit_backoff(socket: BorrowedFd<'_>, interval: Duration) {
    let millis = interval.as_millis().clamp(1_000, 120_000) as c_int;
    let (value, len) = ((&raw const millis).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, len) };
}
