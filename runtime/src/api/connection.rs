//! The methods of a peer that is the other side of a connection.

use std::net::SocketAddr;
use std::sync::Arc;

use super::peer::{Peer, PeerKind};
use crate::ops::{Channel, Shared};
use crate::peer::PeerId;
use crate::protocol::ContextId;
use crate::{Error, Result};

impl Peer {
    pub(super) fn connected(shared: Arc<Shared>, peer: PeerId, rank: u32, kind: PeerKind) -> Self {
        let (context, peer_context) = (ContextId::WORLD, ContextId::WORLD);
        Self { channel: Channel { shared, peer, rank, context, peer_context }, kind }
    }

    /// The address of the other side of a connection. A rank of a job has none.
    pub fn address(&self) -> Option<SocketAddr> {
        self.channel.shared.endpoint.with(|core| core.address_of(self.channel.peer))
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
        match self.kind {
            PeerKind::Rank(_) => Err(Error::NotAConnection),
            PeerKind::Listener => self.channel.shared.endpoint.close().await,
            PeerKind::Client { .. } => self.channel.shared.hang_up(self.channel.peer).await,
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
