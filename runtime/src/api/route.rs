//! How a peer is reached, and what has passed over the link.

use super::Peer;
#[cfg(doc)]
use crate::{Communicator, Error};
use crate::{PeerStats, Result, Route, TransportKind};

impl Peer {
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

    /// As [`Communicator::hang_report`]. The report covers all of this side's peers.
    pub fn hang_report(&self) -> String {
        self.channel.shared.hang_report()
    }
}
