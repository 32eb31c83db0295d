//! The sockets of a meeting: abstract Unix ones, which leave nothing behind, and TCP.

#![forbid(unsafe_code)]

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use rustix::net::{AddressFamily, SocketFlags, SocketType, getpeername, getsockname, sockopt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream, lookup_host};

use crate::clock::timeout;
use crate::config::place::HostAndPort;

/// How long one attempt to connect may go unanswered. The kernel would try for two minutes, ever
/// more rarely, while a name's next address or a machine that has just come up is waiting.
const DIALLING: Duration = Duration::from_secs(5);

/// A connection between a guest and its host.
pub(super) type Line = Box<dyn Stream>;

pub(super) trait Stream: AsyncRead + AsyncWrite + AsFd + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + AsFd + Send + Unpin> Stream for S {}

/// Gives a connected, non-blocking socket of either kind to the current tokio runtime.
pub(super) fn adopt(socket: OwnedFd) -> io::Result<Line> {
    Ok(match sockopt::socket_domain(&socket)? {
        AddressFamily::UNIX => Box::new(UnixStream::from_std(socket.into())?),
        _ => Box::new(TcpStream::from_std(socket.into())?),
    })
}

/// The addresses of the two ends of a line that crosses a network.
pub(super) fn ends(line: &Line) -> Vec<IpAddr> {
    let ends = [getsockname(line).ok(), getpeername(line).ok().flatten()];
    let ips = ends.into_iter().filter_map(|end| Some(SocketAddr::try_from(end?).ok()?.ip()));
    ips.map(|ip| ip.to_canonical()).filter(|ip| !ip.is_loopback()).collect()
}

/// The other end of a line, as far as the kernel can tell.
#[derive(Clone, Copy)]
pub(super) enum Party {
    User(u32),
    Address(SocketAddr),
}

impl Party {
    /// Whether to go on to the proof of the key.
    ///
    /// Anybody on the machine can reach an abstract socket. Without a key, being the same user is
    /// the only proof. With one, root is allowed for, since a rank may run under `setpriv` or `sudo`.
    pub fn is_trusted(self, has_key: bool) -> bool {
        let ours = rustix::process::geteuid().as_raw();
        match self {
            Self::User(theirs) => ours == theirs || (has_key && (ours == 0 || theirs == 0)),
            Self::Address(_) => has_key,
        }
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(user) => write!(f, "a process of user {user}"),
            Self::Address(at) => SocketAddr::new(at.ip().to_canonical(), at.port()).fmt(f),
        }
    }
}

/// Where a host listens. It belongs to no tokio runtime until it is asked for its callers.
pub(super) enum Door {
    Local(unix::net::UnixListener),
    Network(std::net::TcpListener),
}

impl Door {
    pub fn local(name: &str) -> io::Result<Self> {
        let address = unix::net::SocketAddr::from_abstract_name(name)?;
        let listener = unix::net::UnixListener::bind_addr(&address)?;
        listener.set_nonblocking(true)?;
        Ok(Self::Local(listener))
    }

    /// Also returns the port, which the kernel chooses if `address` has none.
    pub fn network(address: SocketAddr) -> io::Result<(Self, u16)> {
        let listener = Self::bind(address)?;
        let port = listener.local_addr()?.port();
        Ok((Self::Network(listener), port))
    }

    /// A socket that listens at `address`, and does not block.
    pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        // The connections of the last job at this address may linger for a minute.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        // Accepted connections inherit this.
        sockopt::set_tcp_nodelay(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        rustix::net::bind(&socket, &address)?;
        // The kernel cuts this down to its own limit.
        rustix::net::listen(&socket, i32::MAX)?;
        Ok(socket.into())
    }

    /// Listens at every address of this machine.
    pub fn everywhere(port: u16) -> io::Result<Self> {
        let at = |ip: IpAddr| Ok(Self::network((ip, port).into())?.0);
        at(Ipv6Addr::UNSPECIFIED.into()).or_else(|error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => at(Ipv4Addr::UNSPECIFIED.into()),
        })
    }

    pub fn callers(self) -> BoxStream<'static, io::Result<(Line, Party)>> {
        let callers = match self {
            Self::Local(listener) => UnixListener::from_std(listener).map(|listener| {
                let callers = stream::poll_fn(move |cx| listener.poll_accept(cx).map(Some));
                callers.map(|caller| local(caller?.0)).boxed()
            }),
            Self::Network(listener) => TcpListener::from_std(listener).map(|listener| {
                let callers = stream::poll_fn(move |cx| listener.poll_accept(cx).map(Some));
                callers.map(|caller| caller.map(|(stream, from)| network(stream, from))).boxed()
            }),
        };
        callers.unwrap_or_else(|error| stream::iter([Err(error)]).boxed())
    }
}

/// Where a guest calls.
#[derive(Clone)]
pub(super) enum Address {
    Local(String),
    Network(HostAndPort),
    /// The addresses of one machine, the likeliest first.
    AnyOf(Vec<SocketAddr>),
}

impl Address {
    /// Makes one attempt. A name is resolved anew each time, since it may be about to appear.
    pub async fn dial(&self) -> io::Result<(Line, Party)> {
        let addresses = match self {
            Self::Local(name) => return local(UnixStream::connect(format!("\0{name}")).await?),
            Self::Network(address) => &resolve(address).await?,
            Self::AnyOf(addresses) => addresses,
        };
        let mut failure = None;
        for &address in addresses {
            match timeout(DIALLING, connect(address)).await {
                Ok(Ok(stream)) => return Ok(network(stream, address)),
                Ok(Err(error)) => failure = failure.or(Some(error)),
                // This may be the right one, with its backlog full.
                Err(_) => failure = Some(io::ErrorKind::TimedOut.into()),
            }
        }
        Err(failure.unwrap_or(io::ErrorKind::NotFound.into()))
    }
}

/// Such as "at node1:7000".
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("on this machine"),
            Self::Network(address) => write!(f, "at {address}"),
            Self::AnyOf(addresses) => {
                let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
                write!(f, "at {}", addresses.join(" or "))
            }
        }
    }
}

pub(super) async fn resolve(address: &HostAndPort) -> io::Result<Vec<SocketAddr>> {
    match address.ip() {
        Some(ip) => Ok(vec![(ip, address.port).into()]),
        None => Ok(lookup_host((&*address.host, address.port)).await?.collect()),
    }
}

pub(super) async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // While nobody listens, the kernel may give this end the very port that it calls. The socket
    // then reaches itself, and must not keep the host from that port.
    socket.set_reuseaddr(true)?;
    let stream = socket.connect(address).await?;
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn local(stream: UnixStream) -> io::Result<(Line, Party)> {
    let user = stream.peer_cred()?.uid();
    Ok((Box::new(stream), Party::User(user)))
}

fn network(stream: TcpStream, other: SocketAddr) -> (Line, Party) {
    (Box::new(stream), Party::Address(other))
}
