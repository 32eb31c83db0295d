//! Making sockets, none of which blocks or is inherited across `exec`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::{MAX_BODY, Options, kernel};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

fn new(ip: IpAddr) -> Result<OwnedFd> {
    let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    net::socket_with(family, SocketType::STREAM, FLAGS, None)
}

/// Listens at a port of the kernel's choice.
pub(crate) fn listen(ip: IpAddr) -> Result<(OwnedFd, SocketAddr)> {
    let socket = new(ip)?;
    net::bind(&socket, &SocketAddr::new(ip, 0))?;
    // The kernel lowers it to `net.core.somaxconn`.
    net::listen(&socket, i32::MAX)?;
    let address = net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}

pub(crate) fn accept(listener: &OwnedFd, options: &Options) -> Result<(OwnedFd, SocketAddr)> {
    let (socket, from) = net::acceptfrom_with(listener, FLAGS)?;
    tune(&socket, options)?;
    Ok((socket, SocketAddr::try_from(from.ok_or(Errno::CONNABORTED)?)?))
}

/// Starts to connect. [`write()`] takes no bytes until the connection is made, and returns the error if it fails.
pub(crate) fn dial(address: SocketAddr, options: &Options) -> Result<OwnedFd> {
    let socket = new(address.ip())?;
    tune(&socket, options)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(cause) => Err(cause),
    }
}

/// Sets the options of a link's socket. Keepalive ends a silent link that has nothing to send, and the endpoint's timer
/// ends a silent link that has unacknowledged bytes.
///
/// `TCP_USER_TIMEOUT` could replace the timer, but it also ends a link whose peer is merely not reading.
pub(crate) fn tune(socket: &OwnedFd, options: &Options) -> Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    let seconds = options.link_timeout.as_secs();
    let (idle, interval) = ((seconds / 2).max(1), (seconds / 10).max(1));
    let probes = seconds.saturating_sub(idle).div_ceil(interval).max(1);
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(idle))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(socket, probes as u32)?;
    sockopt::set_socket_keepalive(socket, true)?;
    kernel::limit_backoff(socket.as_fd(), options.link_timeout / 4);
    if let Some(frames) = options.depth {
        // The kernel doubles it.
        let bytes = frames.saturating_mul(MAX_BODY / 2).min(1 << 30);
        sockopt::set_socket_send_buffer_size(socket, bytes)?;
    }
    Ok(())
}

/// Writes as much as there is room for, which may be nothing.
#[inline]
pub(crate) fn write(socket: &OwnedFd, bytes: &[u8]) -> std::result::Result<usize, Broken> {
    match net::send(socket, bytes, SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        result => Ok(result?),
    }
}

/// Reads what there is, which may be nothing.
#[inline]
pub(crate) fn read(socket: &OwnedFd, into: &mut [u8]) -> std::result::Result<usize, Broken> {
    match net::recv(socket, into, RecvFlags::empty()) {
        Ok((0, _)) => Err(Broken::HungUp),
        Ok((len, _)) => Ok(len),
        Err(Errno::AGAIN) => Ok(0),
        Err(cause) => Err(cause.into()),
    }
}

/// Why a connection is of no more use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Broken {
    #[error("it has closed the connection or ended")]
    HungUp,
    #[error("its machine does not answer")]
    Silent,
    #[error(
        "its machine answers, but what is sent to it does not arrive (is the MTU of some switch or \
         tunnel on the way below that of the hosts?)"
    )]
    Unacknowledged,
    #[error("this process has run out of descriptors (raise the limit with `ulimit -n`)")]
    Descriptors,
    #[error("{}", io::Error::from(*.0))]
    System(Errno),
}

impl From<Errno> for Broken {
    fn from(cause: Errno) -> Self {
        match cause {
            Errno::CONNRESET | Errno::PIPE => Self::HungUp,
            Errno::TIMEDOUT => Self::Silent,
            Errno::MFILE => Self::Descriptors,
            _ => Self::System(cause),
        }
    }
}
