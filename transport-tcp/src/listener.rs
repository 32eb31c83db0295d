//! The listening sockets, and the accepted connections that have yet to prove the key.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use telpher_auth::{Acceptor, AcceptorLimits, Expiry, HandshakeId};

use crate::Options;
use crate::handshake::{Failure, PendingLink, TICK};
use crate::poller::{BATCH, Poller, Source, any_of};
use crate::socket::{self, Broken};

/// A peer that was too busy to finish its handshake in time dials again.
pub(crate) const LIMITS: AcceptorLimits = AcceptorLimits {
    capacity: 128,
    timeout: Duration::from_secs(10),
    grace: Duration::from_secs(1),
};

pub(crate) struct Listener {
    sockets: Vec<OwnedFd>,
    /// Readable while any of the sockets is. `None` if there is just one socket.
    any_socket: Option<OwnedFd>,
    pub addresses: Vec<SocketAddr>,
    acceptor: Acceptor<Incoming>,
    /// Whether a connection may be waiting to be accepted.
    pub has_backlog: bool,
    /// Whether `accept` has failed. No event will report the waiting connection again, so the timer must.
    has_failed: bool,
}

/// An accepted connection, and where it has come from.
type Incoming = (PendingLink, SocketAddr);

impl Listener {
    /// Listens at each address that allows it. It is an error if all refuse.
    pub fn open(options: &Options, poller: &Poller) -> io::Result<Self> {
        let (mut sockets, mut addresses, mut causes) = (vec![], vec![], vec![]);
        for &ip in &options.addresses {
            match socket::listen(ip) {
                Ok((listener, address)) => {
                    poller.add(&listener, Source::Listener)?;
                    sockets.push(listener);
                    addresses.push(address);
                }
                Err(cause) => causes.push(format!("at {ip}: {}", Broken::from(cause))),
            }
        }
        if sockets.is_empty() && !causes.is_empty() {
            return Err(io::Error::other(format!("cannot listen {}", causes.join("; "))));
        }
        let any_socket = (sockets.len() != 1).then(|| any_of(&sockets)).transpose()?;
        Ok(Self {
            sockets,
            any_socket,
            addresses,
            acceptor: Acceptor::new(LIMITS),
            has_backlog: false,
            has_failed: false,
        })
    }

    /// Accepts a bounded number of connections. After an error, the timer brings another try.
    pub fn accept(&mut self, options: &Options, poller: &mut Poller) -> Result<(), Broken> {
        self.has_backlog = false;
        poller.wake_within(TICK);
        for listener in &self.sockets {
            for count in 0.. {
                if count == BATCH || self.acceptor.is_full() {
                    self.has_backlog = true;
                    break;
                }
                let (socket, from) = match socket::accept(listener, options) {
                    Ok(accepted) => accepted,
                    Err(Errno::AGAIN) => break,
                    Err(Errno::CONNABORTED) => continue,
                    Err(cause) => {
                        self.has_failed = true;
                        return Err(cause.into());
                    }
                };
                poller.add(&socket, Source::Incoming(self.acceptor.next_id()))?;
                self.acceptor
                    .insert((PendingLink::new(socket, options, None), from), Instant::now());
            }
        }
        self.set_timer(poller);
        Ok(())
    }

    /// Whether no handshake is under way, and no connection is known to be waiting.
    pub fn is_idle(&self) -> bool {
        self.acceptor.is_empty() && !self.has_backlog && !self.has_failed
    }

    /// Whether [`accept`](Self::accept) has something to do.
    pub fn can_accept(&self) -> bool {
        self.has_backlog && !self.acceptor.is_full()
    }

    /// Advances a handshake. If that ends it, returns the connection with the peer's number or the failure.
    pub fn advance(&mut self, id: HandshakeId) -> Option<(Incoming, Result<u32, Failure>)> {
        let (pending, _) = self.acceptor.get_mut(id)?;
        let outcome = pending.prove().transpose()?;
        Some((self.acceptor.remove(id)?, outcome))
    }

    /// Closes the connections whose time is up, and returns where they came from.
    pub fn on_timer(&mut self, poller: &mut Poller) -> Vec<(SocketAddr, Failure)> {
        self.has_backlog |= std::mem::take(&mut self.has_failed);
        let (now, mut expired) = (Instant::now(), Vec::new());
        while let Some(((_, from), expiry)) = self.acceptor.expire(now) {
            let limit = if expiry == Expiry::Evicted { LIMITS.grace } else { LIMITS.timeout };
            expired.push((from, Failure::Slow(limit)));
        }
        self.set_timer(poller);
        expired
    }

    fn set_timer(&self, poller: &mut Poller) {
        if let Some(deadline) = self.acceptor.deadline() {
            // A delay of zero would disarm the timer.
            let delay = deadline.saturating_duration_since(Instant::now());
            poller.wake_within(delay.clamp(Duration::from_nanos(1), TICK));
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.any_socket.as_ref().unwrap_or_else(|| &self.sockets[0]).as_fd()
    }
}
