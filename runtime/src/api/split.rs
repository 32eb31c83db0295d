//! Making communicators out of another.

use super::Communicator;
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
