//! A rank's handle on its job.

use std::sync::Arc;

use telpher_datatype::Plain;

use super::impl_debug;
use super::peer::Peer;
#[cfg(doc)]
use crate::Error;
use crate::bootstrap::World;
use crate::collectives::Comm;
use crate::ops::{Channel, Shared};
use crate::protocol::{ContextId, Member};
use crate::{Buffer, Result};

/// The ranks of a job, or some of them, as one of them sees them.
///
/// The *world* comes from [`init`](crate::init), [`launch`](crate::launch()) or
/// [`in_process`](crate::in_process). Clones are cheap and stand for the same rank. The rank closes
/// with [`close`](Self::close), or when the last of its communicators, peers and windows is dropped.
///
/// | To | Use |
/// | --- | --- |
/// | send and receive | [`peer`](Self::peer), [`recv`](Self::recv), [`requests`](Self::requests) |
/// | make other communicators | [`dup`](Self::dup), [`split`](Self::split), [`split_by_host`](Self::split_by_host), [`subset`](Self::subset), [`grid`](Self::grid), [`graph`](Self::graph) |
/// | wait for all ranks | [`barrier`](Self::barrier) |
/// | move data among all | [`broadcast`](Self::broadcast), [`gather`](Self::gather), [`scatter`](Self::scatter), [`allgather`](Self::allgather), [`alltoall`](Self::alltoall) |
/// | combine data | [`allreduce`](Self::allreduce), [`allreduce_one`](Self::allreduce_one), [`reduce`](Self::reduce), [`reduce_scatter`](Self::reduce_scatter), [`scan`](Self::scan), [`exclusive_scan`](Self::exclusive_scan) |
/// | swap ghost cells in every step | [`halo_plan`](Self::halo_plan) |
/// | expose memory | [`window`](Self::window), [`counters`](Self::counters) |
/// | go on after a death | [`revoke`](Self::revoke), [`agree`](Self::agree), [`shrink`](Self::shrink) |
///
/// All but the first row, and `revoke`, are *collectives*: every rank of the communicator calls them, and they pair up in
/// the order in which their futures are first polled. Several may be under way at once.
///
/// # Receiving from any rank
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// let ranks = telpher::in_process(3)?;
/// ranks[2].peer(0)?.send(5, &[1u8]).await?;
///
/// let status = ranks[0].recv(5, &mut [0u8]).await?;
/// assert_eq!(status.source(), 2);
/// # Ok(()) }
/// ```
///
/// When a rank dies, the receives and probes from any rank that are waiting fail with [`Error::PeerLost`]. Until one of
/// them has returned that error, so does any new one that would have to wait. Later ones wait for the other ranks, and
/// fail with [`Error::NoPeers`] once none is left.
#[derive(Clone)]
pub struct Communicator {
    pub(crate) comm: Comm,
}

impl Communicator {
    pub(crate) fn world(World { shared, group, hosts }: World) -> Self {
        let rank = shared.me.index();
        Self { comm: Comm::new(shared, group, rank, &hosts) }
    }

    /// This rank's number, below [`size`](Self::size).
    #[inline]
    pub fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.comm.size()
    }

    /// A handle for messages to and from `rank`, which may be this rank.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let next = world.peer((world.rank() + 1) % world.size())?;
    /// next.send(0, "token").await?;
    /// assert_eq!(world.recv_vec::<u8>(0).await?.0, b"token");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] unless `rank` is below [`size`](Self::size).
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        let Member { peer, context: peer_context } = self.comm.member(rank)?;
        let Comm { ref shared, context, ref state } = self.comm;
        let (shared, rank) = (shared.clone(), rank as u32);
        let channel = Channel { shared, peer, rank, context, peer_context, connection: None };
        Ok(Peer { channel, comm: Some(state.clone()) })
    }

    /// A [`Buffer`] of `len` zeroed values.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut buffer = world.buffer::<f64>(1000)?;
    /// buffer.fill(0.5);
    /// let (sent, buffer) = world.peer(0)?.send_owned(0, buffer).await;
    /// # sent }
    /// ```
    ///
    /// # Errors
    /// [`Error::System`] if the memory cannot be allocated.
    pub fn buffer<T: Plain>(&self, len: usize) -> Result<Buffer<T>> {
        self.comm.shared.buffer(len)
    }

    /// Delivers every send that has completed, and then ends this rank's links.
    ///
    /// Operations that have not completed fail with [`Error::Closed`], as do later ones, on every handle of this rank.
    /// That is so whichever communicator it is called on. To free just one communicator, drop it. It does not wait for
    /// other ranks to close, so pass a [`barrier`](Self::barrier) first if they may still use this rank's windows.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// ranks[0].peer(1)?.send(0, "last words").await?;
    /// ranks[0].close().await?;
    /// assert_eq!(ranks[1].recv_vec::<u8>(0).await?.0, b"last words");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Undelivered`] if a peer closed or was lost before it had received a buffered send.
    /// A short message that has left this rank counts as delivered. It is also the error if a [batch](crate::Batch)
    /// that was never finished has not been confirmed.
    ///
    /// # Cancel safety
    /// After the first poll, closing goes on without the future.
    pub async fn close(&self) -> Result<()> {
        self.comm.shared.endpoint.close().await
    }

    #[inline]
    pub(super) fn local_side(&self) -> (&Arc<Shared>, ContextId, usize) {
        (&self.comm.shared, self.comm.context, self.rank())
    }
}

impl_debug!([] Communicator, |comm| Communicator { rank: comm.rank(), size: comm.size() });
