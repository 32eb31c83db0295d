//! The link to a peer: how it is reached, what has passed over it, and how it ends.

use std::net::SocketAddr;
use std::sync::Arc;

use super::peer::Peer;
use crate::ops::{Channel, ConnectionGuard, Shared};
use crate::peer::PeerId;
use crate::protocol::ContextId;
use crate::{Error, PeerStats, Result, Route, TransportKind};

impl Peer {
    /// A listener's handle on a client has a `connection`. A client's handle on its listener has none.
    pub(super) fn connected(
        shared: Arc<Shared>,
        (peer, rank): (PeerId, u32),
        connection: Option<Arc<ConnectionGuard>>,
    ) -> Self {
        let (context, peer_context) = (ContextId::WORLD, ContextId::WORLD);
        Self {
            channel: Channel { shared, peer, rank, context, peer_context, connection },
            comm: None,
        }
    }

    /// The transport that reaches the peer, or `None` if the pair has not connected.
    ///
    /// A pair connects when either rank first sends to the other, or names it in a receive or a probe.
    /// This call does not count as such use, and [`route`](Self::route) does.
    pub fn transport(&self) -> Option<TransportKind> {
        self.channel.shared.endpoint.with(|core| core.transport_kind(self.channel.peer))
    }

    /// Connects to the peer if need be, and says which transport was chosen and why.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(8)?;
    /// let peer = ranks[0].peer(4)?;
    /// assert_eq!(peer.transport(), None);
    ///
    /// let route = peer.route().await?;
    /// println!("rank 4 is reached by {route}");
    /// assert_eq!(peer.transport(), Some(route.transport()));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the pair has never connected and cannot: [`Error::PeerLost`] with the reason for each
    /// transport, [`Error::PeerClosed`] or [`Error::Closed`].
    ///
    /// # Cancel safety
    /// Connecting goes on without the future.
    pub async fn route(&self) -> Result<Route> {
        self.channel.shared.link(self.channel.peer).await
    }

    /// What has passed between this side and the peer, and what is waiting now.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let a = ranks[0].peer(1)?;
    /// a.send(0, "hello").await?;
    /// assert_eq!((a.stats().messages_sent, a.stats().bytes_sent), (1, 5));
    /// # Ok(()) }
    /// ```
    pub fn stats(&self) -> PeerStats {
        self.channel.shared.endpoint.with(|core| core.stats(self.channel.peer))
    }

    /// As [`Communicator::hang_report`](crate::Communicator::hang_report). The report covers all of this side's peers.
    pub fn hang_report(&self) -> String {
        self.channel.shared.hang_report()
    }

    /// The address of the other side of a connection. A rank of a job has none.
    pub fn address(&self) -> Option<SocketAddr> {
        self.channel.shared.endpoint.with(|core| core.address_of(self.channel.peer))
    }

    /// The name of the [key](crate::Listener::add_key) that a listener's client has proved. Other peers, and the clients
    /// of a listener without a key, have none.
    pub fn key_name(&self) -> Option<Arc<str>> {
        self.channel.shared.endpoint.with(|core| core.key_name(self.channel.peer))
    }

    /// Delivers every send that has completed, and then ends the connection.
    ///
    /// Operations that have not completed fail with [`Error::Closed`], as do later ones, on every handle of
    /// the connection. Incoming messages that have not been received are dropped. This waits for as long as a live
    /// peer takes. Dropping the last handle does the same, but gives up with a warning once the peer has taken
    /// nothing for the [link time-out](crate::Config::link_timeout).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let listener = telpher::listen("127.0.0.1:0").await?;
    /// let server = telpher::connect(listener.address()).await?;
    /// server.send(0, "last words").await?;
    /// server.close().await?;
    ///
    /// let client = listener.accept().await?;
    /// assert_eq!(client.recv_vec::<u8>(0).await?.0, b"last words");
    /// assert!(matches!(client.closed().await, telpher::Error::PeerClosed { .. }));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Undelivered`] if the peer closed or was lost before it had received a buffered send.
    /// [`Error::NotAConnection`] for a rank of a job, which closes with its [communicator](crate::Communicator::close).
    ///
    /// # Cancel safety
    /// After the first poll, closing goes on without the future.
    pub async fn close(&self) -> Result<()> {
        match self.channel.connection {
            _ if self.comm.is_some() => Err(Error::NotAConnection),
            Some(_) => self.channel.shared.hang_up(self.channel.peer).await,
            // A client's endpoint has no peer but its listener.
            None => self.channel.shared.endpoint.close().await,
        }
    }

    /// Waits until nothing more can be sent to the peer, and says why: [`Error::PeerClosed`], [`Error::PeerLost`],
    /// [`Error::Closed`] or [`Error::RuntimeShutDown`]. Its last messages may still be waiting to be received.
    ///
    /// # Cancel safety
    /// It changes nothing.
    pub async fn closed(&self) -> Error {
        self.channel.shared.closed(self.channel.peer).await
    }
}
