//! What the kernel knows of a connection, where `rustix` has no call for it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// Linux has had it since 6.15.
const TCP_RTO_MAX_MS: c_int = 44;

/// How many of the bytes that were written the peer's kernel has not acknowledged.
pub(crate) fn unacknowledged(socket: BorrowedFd<'_>) -> usize {
    let mut bytes: c_int = 0;
    // SAFETY: on a socket, this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes as usize
}

/// The start of Linux's `tcp_info`, which has had all these fields since 5.4.
#[repr(C)]
pub(crate) struct Info {
    _state: [u8; 2],
    retransmits: u8,
    probes: u8,
    _options: [u32; 12],
    last_data_received: u32,
    last_ack_received: u32,
    _rates: [u32; 15],
    pub bytes_acknowledged: u64,
    _counts: [u32; 25],
    peers_window: u32,
}

const _: () = assert!(std::mem::offset_of!(Info, bytes_acknowledged) == 120);
const _: () = assert!(std::mem::offset_of!(Info, peers_window) == 228);

impl Info {
    pub fn of(socket: BorrowedFd<'_>) -> Self {
        let mut len = size_of::<Self>() as libc::socklen_t;
        // SAFETY: the struct holds only integers, and the kernel writes at most `len` bytes of it.
        unsafe {
            let mut info: Self = std::mem::zeroed();
            let (fd, value) = (socket.as_raw_fd(), (&raw mut info).cast());
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len);
            info
        }
    }

    /// How long the peer has been silent, if at least two retransmissions or probes are unanswered, and otherwise zero.
    ///
    /// The kernel of a peer that does not read still answers each probe of its window.
    pub fn silence(&self) -> Duration {
        let millis = self.last_ack_received.min(self.last_data_received);
        let is_asked = self.retransmits.max(self.probes) >= 2;
        Duration::from_millis(if is_asked { millis.into() } else { 0 })
    }

    /// Whether bytes are being retransmitted although the peer's window is open. A peer with a closed window may drop
    /// bytes.
    pub fn is_retransmitting(&self) -> bool {
        self.retransmits > 0 && self.peers_window > 0
    }
}

/// Caps the interval between retransmissions, on kernels that can. Others back off to 2 minutes.
pub(crate) fn limit_backoff(socket: BorrowedFd<'_>, interval: Duration) {
    let millis = interval.as_millis().clamp(1_000, 120_000) as c_int;
    let (value, len) = ((&raw const millis).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, len) };
}
