//! The sockets of a meeting: abstract Unix sockets, which leave nothing behind, and TCP.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use rustix::net::{AddressFamily, SocketFlags, SocketType, getpeername, getsockname, sockopt};
use rustix::process::Pid;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream, lookup_host};

use crate::clock::timeout;
use crate::config::placement::HostAndPort;

/// How long one attempt to connect may go unanswered. The kernel would try for two minutes, ever
/// more rarely, while a name's next address or a machine that has just come up is waiting.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection between a client and its server.
pub(super) type Socket = Box<dyn AsyncSocket>;

pub(super) trait AsyncSocket: AsyncRead + AsyncWrite + AsFd + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + AsFd + Send + Unpin> AsyncSocket for S {}

/// Gives a connected, non-blocking socket of either kind to the current tokio runtime.
pub(super) fn adopt(socket: OwnedFd) -> io::Result<Socket> {
    Ok(match sockopt::socket_domain(&socket)? {
        AddressFamily::UNIX => Box::new(UnixStream::from_std(socket.into())?),
        _ => Box::new(TcpStream::from_std(socket.into())?),
    })
}

/// The addresses of the two ends of a connection that crosses a network.
pub(super) fn ends(connection: &Socket) -> Vec<IpAddr> {
    let ends = [getsockname(connection).ok(), getpeername(connection).ok().flatten()];
    let ips = ends.into_iter().filter_map(|end| Some(SocketAddr::try_from(end?).ok()?.ip()));
    ips.map(|ip| ip.to_canonical()).filter(|ip| !ip.is_loopback()).collect()
}

/// The process at the other end of a Unix socket, unless it is outside this pid namespace.
pub(super) fn peer_process(connection: &Socket) -> Option<Pid> {
    let stream = UnixStream::from_std(connection.as_fd().try_clone_to_owned().ok()?.into()).ok()?;
    Pid::from_raw(stream.peer_cred().ok()?.pid()?)
}

/// The other end of a connection, as far as the kernel can tell.
#[derive(Clone, Copy)]
pub(super) enum RemoteEnd {
    User(u32),
    Address(SocketAddr),
}

impl RemoteEnd {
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

impl fmt::Display for RemoteEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(user) => write!(f, "a process of user {user}"),
            Self::Address(at) => canonical(*at).fmt(f),
        }
    }
}

/// Where a server listens. It belongs to no tokio runtime until [`incoming`](Self::incoming) is called.
pub(super) enum ListenSocket {
    Local(unix::net::UnixListener),
    Network(std::net::TcpListener),
}

impl ListenSocket {
    pub fn local(name: &str) -> io::Result<Self> {
        bind_local(name).map(Self::Local)
    }

    pub fn network(address: SocketAddr) -> io::Result<Self> {
        bind(address).map(Self::Network)
    }

    /// Listens at every address of this machine.
    pub fn everywhere(port: u16) -> io::Result<Self> {
        let at = |ip: IpAddr| Self::network((ip, port).into());
        at(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => at(Ipv4Addr::UNSPECIFIED.into()),
        })
    }

    pub fn incoming(self) -> BoxStream<'static, io::Result<(Socket, RemoteEnd)>> {
        let incoming = match self {
            Self::Local(listener) => UnixListener::from_std(listener).map(|listener| {
                let incoming = stream::poll_fn(move |cx| listener.poll_accept(cx).map(Some));
                incoming.map(|accepted| local(accepted?.0)).boxed()
            }),
            Self::Network(listener) => TcpListener::from_std(listener).map(|listener| {
                let incoming = stream::poll_fn(move |cx| listener.poll_accept(cx).map(Some));
                incoming.map_ok(|(stream, from)| network(stream, from)).boxed()
            }),
        };
        incoming.unwrap_or_else(|error| stream::iter([Err(error)]).boxed())
    }
}

/// A socket that listens at `address`, and does not block.
pub(super) fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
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

/// An abstract socket that listens, and does not block.
pub(super) fn bind_local(name: &str) -> io::Result<unix::net::UnixListener> {
    let address = unix::net::SocketAddr::from_abstract_name(name)?;
    let listener = unix::net::UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Undoes the mapping of an IPv4 address into IPv6.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Where a client finds its server.
#[derive(Clone)]
pub(super) enum ServerAddress {
    Local(String),
    Network(HostAndPort),
    /// The addresses of one machine, the likeliest first.
    AnyOf(Vec<SocketAddr>),
}

impl ServerAddress {
    /// Makes one attempt. A name is resolved anew each time, since it may be about to appear.
    pub async fn dial(&self) -> io::Result<(Socket, RemoteEnd)> {
        let addresses = match self {
            Self::Local(name) => return local(UnixStream::connect(format!("\0{name}")).await?),
            Self::Network(address) => &resolve(address).await?,
            Self::AnyOf(addresses) => addresses,
        };
        let mut failure = None;
        for &address in addresses {
            match timeout(DIAL_TIMEOUT, connect(address)).await {
                Ok(Ok(stream)) => return Ok(network(stream, address)),
                Ok(Err(error)) => failure = failure.or(Some(error)),
                // Report this in preference, since it may be the right address with a full backlog.
                Err(_) => failure = Some(io::ErrorKind::TimedOut.into()),
            }
        }
        Err(failure.unwrap_or(io::ErrorKind::NotFound.into()))
    }
}

/// Such as "at node1:7000".
impl fmt::Display for ServerAddress {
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
    // While nobody listens, the kernel may give this end the very port that it dials. The socket then connects to
    // itself, and must not keep the server from binding that port.
    socket.set_reuseaddr(true)?;
    let stream = socket.connect(address).await?;
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn local(stream: UnixStream) -> io::Result<(Socket, RemoteEnd)> {
    let user = stream.peer_cred()?.uid();
    Ok((Box::new(stream), RemoteEnd::User(user)))
}

fn network(stream: TcpStream, other: SocketAddr) -> (Socket, RemoteEnd) {
    (Box::new(stream), RemoteEnd::Address(other))
}
