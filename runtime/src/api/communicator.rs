//! A rank's handle on its job.

use std::fmt;
use std::sync::Arc;

use telpher_datatype::Plain;

use super::Peer;
use super::any_source::receives_from_any_peer;
use super::connection::Tie;
use super::membership::Membership;
use crate::bootstrap::World;
use crate::memory::Rights;
use crate::ops::shared::Shared;
use crate::protocol::{Context, Member};
use crate::{Buffer, Error, Result};

/// The ranks of a job, or some of them, as one of them sees them.
///
/// The *world* comes from [`init`](crate::init), [`launch`](crate::launch()) or
/// [`in_process`](crate::in_process). Clones are cheap and stand for the same rank. The rank closes
/// with [`close`](Self::close), or when the last of its communicators, peers and windows is dropped.
///
/// | To | Use |
/// | --- | --- |
/// | send and receive | [`peer`](Self::peer), [`recv`](Self::recv), [`requests`](Self::requests) |
/// | make other communicators | [`dup`](Self::dup), [`split`](Self::split), [`split_by_host`](Self::split_by_host), [`grid`](Self::grid) |
/// | wait for all ranks | [`barrier`](Self::barrier) |
/// | move data among all | [`broadcast`](Self::broadcast), [`gather`](Self::gather), [`scatter`](Self::scatter), [`allgather`](Self::allgather), [`alltoall`](Self::alltoall) |
/// | combine data | [`allreduce`](Self::allreduce), [`reduce`](Self::reduce), [`reduce_scatter`](Self::reduce_scatter), [`scan`](Self::scan), [`exclusive_scan`](Self::exclusive_scan) |
/// | swap ghost cells in every step | [`halo_plan`](Self::halo_plan) |
/// | expose memory | [`window`](Self::window), [`counters`](Self::counters) |
///
/// All but the first row are *collectives*: every rank of the communicator calls them, and they pair up in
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
/// When a rank dies, the receives and probes from any rank that are waiting fail with [`Error::PeerLost`], as do
/// any that would wait until one has returned that error. Later ones wait for the other ranks, until
/// [`Error::NoPeers`].
#[derive(Clone)]
pub struct Communicator {
    pub(crate) shared: Arc<Shared>,
    /// The one in which this rank receives.
    pub(super) context: Context,
    pub(super) membership: Arc<Membership>,
}

impl Communicator {
    pub(crate) fn world(World { shared, group, hosts }: World) -> Self {
        let rank = shared.me.index();
        Self::new(shared, group, rank, &hosts)
    }

    /// This rank's number, below [`size`](Self::size).
    #[inline]
    pub fn rank(&self) -> usize {
        self.membership.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.membership.group.size()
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
        let Member { peer: id, context: theirs } = self.member(rank)?;
        Ok(Peer {
            shared: self.shared.clone(),
            context: self.context,
            theirs,
            id,
            rank: rank as u32,
            tie: Tie::Member { of: self.membership.clone() },
        })
    }

    receives_from_any_peer!();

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
    /// [`Error::System`] if the memory cannot be had.
    pub fn buffer<T: Plain>(&self, len: usize) -> Result<Buffer<T>> {
        Ok(Buffer::new(self.shared.pool.allocate(len, size_of::<T>(), Rights::Read)?, len))
    }

    /// Delivers every send that has completed, and then ends this rank's links.
    ///
    /// Operations that have not completed fail with [`Error::Closed`], as do later ones, on every
    /// handle of this rank. That is so whichever communicator it is called on: to free just one, drop it.
    /// It does not wait for other ranks to close, so pass a [`barrier`](Self::barrier) first if they may
    /// still use this rank's windows.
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
    /// A short one that has left this rank counts as delivered. Likewise if a [batch](crate::Batch)
    /// that was never finished has not been confirmed.
    ///
    /// # Cancel safety
    /// After the first poll, closing goes on without the future.
    pub async fn close(&self) -> Result<()> {
        self.shared.endpoint.close().await
    }

    #[inline]
    pub(super) fn member(&self, rank: usize) -> Result<Member> {
        let size = self.size();
        if rank < size {
            Ok(self.membership.group.member(rank))
        } else {
            Err(Error::NoSuchRank { rank, size })
        }
    }

    pub(super) fn world_rank_of(&self, rank: usize) -> usize {
        self.membership.group.member(rank).peer.index()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shared.endpoint.note_drop();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut communicator = f.debug_struct("Communicator");
        communicator.field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
