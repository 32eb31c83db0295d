//! Asking how a peer is reached and what has passed, and waiting for the link to it.

use std::time::{Duration, Instant};

use super::shared::Shared;
use super::window::Flush;
use super::{Communicator, Peer};
#[cfg(doc)]
use crate::Error;
use crate::driver::{Driven, Outline};
use crate::peer::PeerId;
use crate::protocol::OpId;
use crate::{PeerStats, Result, Route, TransportKind};

impl Peer {
    /// The transport that reaches it, or `None` if the pair has not connected.
    ///
    /// A pair connects when either rank first sends to the other, or names it in a receive or a probe.
    /// This call does not count as such use, and [`route`](Self::route) does.
    pub fn transport(&self) -> Option<TransportKind> {
        self.shared.endpoint.with(|core| core.transport_kind(self.id))
    }

    /// Connects to it if need be, and says which transport was chosen and why.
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
    /// If the pair has never connected and cannot: [`Error::PeerLost`] with what became of each
    /// transport, [`Error::PeerClosed`] or [`Error::Closed`].
    ///
    /// # Cancel safety
    /// Connecting goes on without the future.
    pub async fn route(&self) -> Result<Route> {
        self.shared.link(self.id).await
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
        self.shared.endpoint.with(|core| core.stats(self.id))
    }

    /// As [`Communicator::hang_report`]. It covers all of this side's peers.
    pub fn hang_report(&self) -> String {
        self.shared.hang_report()
    }
}

impl Shared {
    /// Waits until the link to `peer` has been made.
    #[inline(never)]
    pub(super) fn link(
        &self,
        peer: PeerId,
    ) -> Outline<impl Sized, impl Future<Output = Result<Route>>> {
        Outline::new(move || {
            self.endpoint.until(peer, move |core| {
                core.engage(peer);
                core.step_link(peer)
            })
        })
    }
}

impl Communicator {
    /// Links to `peer`, and measures the round trip to it. That is zero unless it crosses a network.
    pub(crate) async fn network_round_trip(&self, peer: PeerId) -> Result<Duration> {
        let transport = self.shared.link(peer).await?.transport();
        if matches!(transport, TransportKind::InProcess | TransportKind::Shm) {
            return Ok(Duration::ZERO);
        }
        let mut fastest = Duration::MAX;
        for _ in 0..4 {
            let start = Instant::now();
            Driven::new(&self.shared.endpoint, Flush { peer, key: OpId::UNSET }).await?;
            fastest = fastest.min(start.elapsed());
        }
        Ok(fastest)
    }

    /// Why the link to `peer` is over a slower transport, if this rank has tried RDMA for it.
    pub(crate) fn why_rdma_failed(&self, peer: PeerId) -> Option<String> {
        self.shared.endpoint.with(|core| core.why_rdma_failed(peer))
    }

    /// Has the next link of which that is true give a warning.
    pub(crate) fn warn_of_fallback(&self) {
        self.shared.endpoint.with(|core| core.warns_of_fallback = true);
    }

    /// Does what this rank's task would do in one turn. Returns whether there was anything.
    pub(crate) fn take_turn(&self) -> bool {
        self.shared.endpoint.run()
    }
}
