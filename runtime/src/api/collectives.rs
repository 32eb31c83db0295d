//! The collectives that synchronise ranks and move data.

use telpher_datatype::{Element, ViewMut};

use super::Blocks;
use super::values::{Input, ValuesMut, buffers};
use crate::collectives::{Partition, allgather, alltoall, barrier, brief, gather_or_scatter};
use crate::protocol::CollectiveKind::{
    AlltoallVarying, Gather, GatherVarying, Scatter, ScatterVarying,
};
use crate::{Communicator, Result};
#[cfg(doc)]
use crate::{Error, InPlace};

impl Communicator {
    /// Waits until every rank has entered the barrier.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// tokio::try_join!(ranks[0].barrier(), ranks[1].barrier())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// These hold for every collective. After any of them, the communicator's later collectives fail on every rank.
    /// - [`Error::PeerLost`] if a member has died, and [`Error::PeerClosed`] if one has closed without taking part.
    /// - [`Error::Collective`] if ranks disagree on the operation, root, length or type.
    /// - [`Error::Arguments`] or [`Error::NoSuchRank`] if this rank's own arguments do not fit.
    /// - [`Error::CollectiveAbandoned`] if another rank has given up.
    ///
    /// # Cancel safety
    /// Not cancel safe. Once a collective is dropped midway, the communicator's later ones fail on every rank with
    /// [`Error::CollectiveAbandoned`]. Its messages and windows go on working, as do other communicators.
    #[inline]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        barrier(&self.comm).into_future()
    }

    /// Copies `values` from the rank `root` to every other.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut chosen, mut copy) = ([0.1, 1e-6], [0.0; 2]);
    /// tokio::try_join!(ranks[0].broadcast(0, &mut chosen), ranks[1].broadcast(0, &mut copy))?;
    /// assert_eq!(copy, chosen);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[inline]
    pub fn broadcast<'a>(
        &'a self,
        root: usize,
        values: impl Into<ViewMut<'a>>,
    ) -> impl Future<Output = Result<()>> + Send {
        brief::broadcast(&self.comm, root, values.into())
    }

    /// Fills `into` on the rank `root` with the `data` of every rank, in rank order. On other ranks `into` is not
    /// used, and may be empty.
    ///
    /// With [`InPlace`], the root's block is already in its `into`, and on other ranks `into` is their block.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut timings = vec![0.0; if world.rank() == 0 { world.size() } else { 0 }];
    /// world.gather(0, &[1.25], &mut timings).await?;
    /// # assert_eq!(timings, [1.25]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn gather<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (buffers, partition) = (buffers(data, into), Partition::equal::<T>());
        gather_or_scatter(&self.comm, Gather, root, buffers, partition).into_future()
    }

    /// As [`gather`](Self::gather), where `into` has [`Blocks`] that differ. Only the root's `blocks` are used.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut all, mut unused) = ([0; 3], []);
    /// tokio::try_join!(
    ///     ranks[0].gather_varying(0, &[1], &mut all, &[1, 2]),
    ///     ranks[1].gather_varying(0, &[2, 3], &mut unused, &[]),
    /// )?;
    /// assert_eq!(all, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "gatherv")]
    pub fn gather_varying<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
        blocks: impl Blocks<'a>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (buffers, partition) = (buffers(data, into), blocks.partition::<T>());
        gather_or_scatter(&self.comm, GatherVarying, root, buffers, partition).into_future()
    }

    /// Splits the `data` of the rank `root` into equal blocks, and fills each rank's `into` with its own.
    /// On other ranks `data` is not used, and may be empty.
    ///
    /// With [`InPlace`], the root's `into` has all the blocks, and stays as it is.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let seeds: Vec<u64> = (1..=world.size() as u64).collect();
    /// let mut seed = [0];
    /// world.scatter(0, &seeds, &mut seed).await?;
    /// assert_eq!(seed, [world.rank() as u64 + 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn scatter<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (buffers, partition) = (buffers(data, into), Partition::equal::<T>());
        gather_or_scatter(&self.comm, Scatter, root, buffers, partition).into_future()
    }

    /// As [`scatter`](Self::scatter), where `data` has [`Blocks`] that differ. Only the root's `blocks` are used.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut one, mut two) = ([0], [0; 2]);
    /// tokio::try_join!(
    ///     ranks[0].scatter_varying(0, &[1, 2, 3], &[1, 2], &mut one),
    ///     ranks[1].scatter_varying(0, &[], &[], &mut two),
    /// )?;
    /// assert_eq!((one, two), ([1], [2, 3]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "scatterv")]
    pub fn scatter_varying<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        blocks: impl Blocks<'a>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (buffers, partition) = (buffers(data, into), blocks.partition::<T>());
        gather_or_scatter(&self.comm, ScatterVarying, root, buffers, partition).into_future()
    }

    /// Fills `into` with the `data` of every rank, in rank order.
    ///
    /// With [`InPlace`], this rank's block is already at its position in `into`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut pids = vec![0; world.size()];
    /// world.allgather(&[std::process::id()], &mut pids).await?;
    /// assert_eq!(pids[world.rank()], std::process::id());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[inline]
    pub fn allgather<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        brief::allgather::<T>(&self.comm, buffers(data, into))
    }

    /// As [`allgather`](Self::allgather), where `into` has [`Blocks`] that differ.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let found = vec![2.5; world.rank() + 1];
    /// let mut counts = vec![0; world.size()];
    /// world.allgather(&[found.len()], &mut counts).await?;
    ///
    /// let mut all = vec![0.0; counts.iter().sum()];
    /// world.allgather_varying(&found, &mut all, &counts).await?;
    /// # assert_eq!(all, [2.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "allgatherv")]
    pub fn allgather_varying<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
        blocks: impl Blocks<'a>,
    ) -> impl Future<Output = Result<()>> + Send {
        let partition = blocks.partition::<T>();
        allgather(&self.comm, buffers(data, into), partition).into_future()
    }

    /// Splits `data` and `into` into equal blocks, one for each rank. Block `r` of `data` goes to rank `r`, and
    /// block `r` of `into` comes from it.
    ///
    /// With [`InPlace`], the input is a copy of `into`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut left, mut right) = ([0; 2], [0; 2]);
    /// tokio::try_join!(ranks[0].alltoall(&[1, 2], &mut left), ranks[1].alltoall(&[3, 4], &mut right))?;
    /// assert_eq!((left, right), ([1, 3], [2, 4]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[inline]
    pub fn alltoall<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        brief::alltoall::<T>(&self.comm, buffers(data, into))
    }

    /// As [`alltoall`](Self::alltoall), with [`Blocks`] that differ: counts, ranges, or a layout for each rank.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let leaving: Vec<Vec<f32>> = (0..world.size()).map(|rank| vec![0.5; rank + 1]).collect();
    /// let sent: Vec<_> = leaving.iter().map(Vec::len).collect();
    /// let mut received = vec![0; world.size()];
    /// world.alltoall(&sent, &mut received).await?;
    ///
    /// let mut arriving = vec![0.0; received.iter().sum()];
    /// world.alltoall_varying(&leaving.concat(), &sent, &mut arriving, &received).await?;
    /// # assert_eq!(arriving, [0.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "alltoallv", alias = "alltoallw")]
    pub fn alltoall_varying<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        data_blocks: impl Blocks<'a>,
        into: impl ValuesMut<'a, T>,
        into_blocks: impl Blocks<'a>,
    ) -> impl Future<Output = Result<()>> + Send {
        let partitions = [data_blocks.partition::<T>(), into_blocks.partition::<T>()];
        alltoall(&self.comm, AlltoallVarying, buffers(data, into), partitions).into_future()
    }
}
