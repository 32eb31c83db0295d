//! What a peer that is the other side of a connection can do besides.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Peer;
use super::membership::Membership;
use crate::driver::Outline;
use crate::ops::shared::{ConnectionGuard, Shared};
use crate::peer::PeerId;
use crate::protocol::{Context, LISTENER};
use crate::{Error, Result};

/// What a peer keeps alive, besides the endpoint.
#[derive(Clone)]
pub(super) enum Tie {
    Member {
        of: Arc<Membership>,
    },
    /// The listener, to its client. The endpoint has no other peer, and so closes with the last handle.
    Listener,
    Client {
        _guard: Arc<ConnectionGuard>,
    },
}

impl Peer {
    /// A client's handle on its listener.
    pub(super) fn of_listener(shared: Arc<Shared>) -> Self {
        Self::connected(shared, LISTENER, 0, Tie::Listener)
    }

    pub(super) fn connected(shared: Arc<Shared>, id: PeerId, rank: u32, tie: Tie) -> Self {
        Self { shared, context: Context::WORLD, theirs: Context::WORLD, id, rank, tie }
    }

    /// Where the other side of a connection called from, or was called at. A rank of a job has none.
    pub fn address(&self) -> Option<SocketAddr> {
        self.shared.endpoint.with(|core| core.address_of(self.id))
    }

    /// Delivers every send that has completed, and then ends the connection.
    ///
    /// Operations that have not completed fail with [`Error::Closed`], as do later ones, on every handle of
    /// the connection. Its messages that have not been received are dropped. This waits for as long as a live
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
    /// [`Error::NotAConnection`] for a rank of a job, which closes with its
    /// [communicator](crate::Communicator::close).
    ///
    /// # Cancel safety
    /// After the first poll, closing goes on without the future.
    pub async fn close(&self) -> Result<()> {
        match self.tie {
            Tie::Member { .. } => Err(Error::NotAConnection),
            Tie::Listener => self.shared.endpoint.close().await,
            Tie::Client { .. } => self.hang_up().await,
        }
    }

    #[inline(never)]
    fn hang_up(&self) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || {
            self.shared.endpoint.until(self.id, |core| {
                core.hang_up(self.id);
                core.step_hang_up(self.id)
            })
        })
    }

    /// Waits until nothing more can be sent to the peer, and says why: [`Error::PeerClosed`],
    /// [`Error::PeerLost`], [`Error::Closed`] or [`Error::RuntimeShutDown`].
    /// Its last messages may still be waiting to be received.
    ///
    /// # Cancel safety
    /// It changes nothing.
    pub async fn closed(&self) -> Error {
        self.refusal().await
    }

    #[inline(never)]
    fn refusal(&self) -> Outline<impl Sized, impl Future<Output = Error>> {
        Outline::new(move || {
            self.shared.endpoint.until(self.id, |core| {
                core.engage(self.id);
                core.refusal(self.id).err()
            })
        })
    }
}
