//! Making communicators out of another.

use futures::TryFutureExt;

use super::Communicator;
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::protocol::CollectiveKind::{Dup, Split, SplitByHost};

impl Communicator {
    /// Another communicator of the same ranks, whose messages and collectives never match this one's.
    ///
    /// Give one to each library, and to each task whose collectives have no fixed order with another's. It is a
    /// collective. Dropping the last handle on the result frees it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let own = world.dup().await?;
    /// own.peer(own.rank())?.send(0, "private").await?;
    /// assert!(world.try_probe(0)?.is_none());
    /// tokio::try_join!(world.barrier(), own.barrier())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn dup(&self) -> Result<Self> {
        Ok(Self { comm: self.comm.split(Dup, 0, 0, self.comm.state.host).await? })
    }

    /// Gives each rank a communicator of the ranks that name the same `color`. They are numbered in
    /// the order of `key`, and then of their ranks in this communicator. Otherwise it is as [`dup`](Self::dup).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let row = world.split(world.rank() / 4, world.rank()).await?;
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn split(&self, color: usize, key: usize) -> Result<Self> {
        Ok(Self { comm: self.comm.split(Split, color, key, self.comm.state.host).await? })
    }

    /// A communicator of these `ranks`, numbered in this order. Only they call it, each with the same list.
    ///
    /// The other ranks may be busy or dead, and this communicator may be revoked. Calls with the same ranks pair up in
    /// the order of their first polls, and calls with other ranks do not concern them.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(4)?;
    /// let (last, first) = tokio::try_join!(ranks[1].subset([3, 1]), ranks[3].subset([3, 1]))?;
    /// assert_eq!((first.rank(), last.rank(), last.size()), (0, 1, 2));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] or [`Error::Arguments`] unless the list has distinct ranks, this one among them.
    /// On every listed rank: [`Error::Collective`] if one list is invalid or in another order, and [`Error::PeerLost`] or
    /// [`Error::PeerClosed`] if one of them has gone. Lists of different ranks are different calls, and wait. An invalid
    /// list that has this rank counts as a call with those of its ranks that exist.
    ///
    /// # Cancel safety
    /// As [`shrink`](Self::shrink).
    #[doc(alias = "create_group")]
    pub fn subset(
        &self,
        ranks: impl IntoIterator<Item = usize>,
    ) -> impl Future<Output = Result<Self>> + Send {
        self.comm.subset(ranks.into_iter().collect()).map_ok(|comm| Self { comm })
    }

    /// A [`split`](Self::split) into the ranks of each host, in their present order. Containers that have
    /// networks of their own count as hosts.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let host = world.split_by_host().await?;
    /// if host.rank() == 0 {
    ///     println!("this host has {} ranks", host.size());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn split_by_host(&self) -> Result<Self> {
        let host = self.comm.state.host;
        Ok(Self { comm: self.comm.split(SplitByHost, host as usize, 0, host).await? })
    }
}
