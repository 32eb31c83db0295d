//! How a listener that has no key knows that a client is its own user.
//!
//! TCP does not say who is at the other end, and a Unix socket does. So the listener has a secret, which it tells its
//! own user on an abstract socket, and challenges each client to prove that. The proof covers both ends of the
//! connection, so that nobody can pass the challenge on to a client of their own.

use std::io;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddress, UnixListener};
use std::sync::{Mutex, PoisonError};

use rustix::net::{SendFlags, send, sockopt};
use telpher_auth::{Key, nonce};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::talk::{self, Offer};
use crate::bootstrap::door::{Address, Party};
use crate::bootstrap::hex;

/// Why a client is refused, as either side says it.
pub(super) const REFUSAL: &str = "a listener without a key refuses another user, and anyone who does not call \
    its own address from its own machine (set TELPHER_KEY on both sides, or TELPHER_KEYLESS=yes to let anyone in)";

pub(super) struct Guard {
    /// It does not block.
    pub socket: UnixListener,
    name: [u8; 16],
    secret: [u8; 16],
    /// A descriptor to give up for a call, once those who wait for the secret have taken all the others.
    spare: Mutex<Option<UnixListener>>,
}

impl Guard {
    pub fn new() -> io::Result<Self> {
        let name = nonce();
        let socket = UnixListener::bind_addr(&UnixAddress::from_abstract_name(socket_name(name))?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { spare: Mutex::new(Some(socket.try_clone()?)), socket, name, secret: nonce() })
    }

    /// Takes one call on the Unix socket, and tells the secret if it comes from this user.
    pub fn answer(&self) -> io::Result<()> {
        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
        *spare = None;
        let result = self.tell_secret();
        *spare = self.socket.try_clone().ok();
        result
    }

    fn tell_secret(&self) -> io::Result<()> {
        let (caller, _) = self.socket.accept()?;
        if Party::User(sockopt::socket_peercred(&caller)?.uid.as_raw()).is_trusted(false) {
            _ = send(&caller, &self.secret, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
        Ok(())
    }

    /// Fails unless the client on `socket` proves the secret.
    pub async fn challenge(&self, socket: &mut TcpStream) -> io::Result<()> {
        let (challenge, mut proof) = (nonce(), [0; 16]);
        talk::say(socket, &Offer::Challenge { socket: self.name, challenge }.encode()).await?;
        socket.read_exact(&mut proof).await?;
        let ends = ends(socket.peer_addr()?, socket.local_addr()?);
        if Key::from(self.secret).verifies(&[&challenge, ends.as_bytes()], &proof) {
            return Ok(());
        }
        talk::say(socket, &Offer::Refused.encode()).await?;
        Err(io::Error::new(io::ErrorKind::PermissionDenied, REFUSAL))
    }
}

/// Answers a listener's challenge. A client that cannot get the secret answers wrongly, and is then refused.
pub(super) async fn respond(
    socket: &mut TcpStream,
    name: [u8; 16],
    challenge: [u8; 16],
) -> io::Result<()> {
    use io::ErrorKind::{ConnectionRefused, UnexpectedEof};

    let mut secret = [0; 16];
    let ask =
        async { Address::Local(socket_name(name)).dial().await?.0.read_exact(&mut secret).await };
    match ask.await {
        Err(error) if !matches!(error.kind(), ConnectionRefused | UnexpectedEof) => {
            return Err(error);
        }
        _ => {}
    }
    let ends = ends(socket.local_addr()?, socket.peer_addr()?);
    socket.write_all(&Key::from(secret).mac(&[&challenge, ends.as_bytes()])).await
}

fn socket_name(name: [u8; 16]) -> String {
    format!("telpher-listener-{}", hex(name))
}

fn ends(client: SocketAddr, listener: SocketAddr) -> String {
    let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    format!("{} {}", plain(client), plain(listener))
}
