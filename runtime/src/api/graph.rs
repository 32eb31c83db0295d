//! Collectives among neighbours.

use std::sync::Arc;

use futures::TryFutureExt;
use telpher_datatype::Element;

use super::{Blocks, Communicator, Values, ValuesMut, impl_debug};
use crate::Result;
use crate::collectives::{GraphState, Partition};
use crate::protocol::CollectiveKind::{NeighbourAllgather, NeighbourAlltoall};
#[cfg(doc)]
use crate::{Error, Grid};

/// Each rank's neighbours, from [`Communicator::graph`] or [`Grid::graph`], and the collectives among them.
///
/// Those are collectives of the communicator: all its ranks call them, in order with its others. But a rank exchanges
/// messages with its neighbours alone, and waits for no other. Block `i` of `data` goes to destination `i`, and block
/// `i` of `into` comes from source `i`.
///
/// For the same parts of one array in every step, a [`HaloPlan`](crate::HaloPlan) also overlaps with computing.
#[derive(Clone)]
#[doc(alias = "neighbor", alias = "topology")]
pub struct Graph(pub(super) Arc<GraphState>);

impl Communicator {
    /// A [`Graph`] in which this rank receives from `sources`, and sends to `destinations`. It is a collective.
    ///
    /// A rank may list itself, and may list another several times. Its first block for that rank then fills the first
    /// block from it, and so on.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let (next, last) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
    /// let ring = world.graph([last, next], [last, next]).await?;
    /// let mut loads = [0.0; 2];
    /// ring.allgather(&[0.75], &mut loads).await?;
    /// assert_eq!(loads, [0.75; 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier). [`Error::Collective`] on every rank if an edge is listed at only one of its ends,
    /// and then later collectives still work.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn graph(
        &self,
        sources: impl IntoIterator<Item = usize>,
        destinations: impl IntoIterator<Item = usize>,
    ) -> impl Future<Output = Result<Graph>> + Send {
        let (sources, destinations) = (Vec::from_iter(sources), Vec::from_iter(destinations));
        GraphState::create(&self.comm, sources, destinations).map_ok(|state| Graph(state.into()))
    }
}

impl Graph {
    /// The rank that each block of `into` comes from. Beyond the edge of a grid there is none, and the block is not
    /// written.
    pub fn sources(&self) -> &[Option<usize>] {
        &self.0.sources
    }

    /// The rank that each block of `data` goes to, if any.
    pub fn destinations(&self) -> &[Option<usize>] {
        &self.0.destinations
    }

    /// Sends all of `data` to each destination, and fills `into` with an equal block from each source.
    /// [`Communicator::graph`] has an example.
    ///
    /// # Errors
    /// As [`Communicator::barrier`].
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub fn allgather<'a, T: Element>(
        &'a self,
        data: impl Values<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (data, into) = ((data.into(), None), (into.into(), Partition::equal::<T>()));
        self.0.exchange(NeighbourAllgather, data, into).into_future()
    }

    /// Splits `data` into an equal block for each destination, and `into` into one for each source.
    /// [`Grid::graph`] has an example.
    ///
    /// # Errors
    /// As [`Communicator::barrier`].
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub fn alltoall<'a, T: Element>(
        &'a self,
        data: impl Values<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let equal = Partition::equal::<T>();
        let (data, into) = ((data.into(), Some(equal)), (into.into(), equal));
        self.0.exchange(NeighbourAlltoall, data, into).into_future()
    }

    /// As [`alltoall`](Self::alltoall), with [`Blocks`] that differ. To send every destination the same, give each the
    /// same range.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let graph = world.grid([0], [true]).await?.graph(telpher::Stencil::Star)?;
    /// let (leaving, mut counts) = ([vec![0.5], vec![1.5, 2.5]], [0; 2]);
    /// let sent = leaving.each_ref().map(Vec::len);
    /// graph.alltoall(&sent, &mut counts).await?;
    ///
    /// let mut arriving = vec![0.0; counts.iter().sum()];
    /// graph.alltoall_varying(&leaving.concat(), &sent, &mut arriving, &counts).await?;
    /// assert_eq!(arriving, [1.5, 2.5, 0.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Communicator::barrier`].
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub fn alltoall_varying<'a, T: Element>(
        &'a self,
        data: impl Values<'a, T>,
        data_blocks: impl Blocks<'a>,
        into: impl ValuesMut<'a, T>,
        into_blocks: impl Blocks<'a>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = (data.into(), Some(data_blocks.partition::<T>()));
        let into = (into.into(), into_blocks.partition::<T>());
        self.0.exchange(NeighbourAlltoall, data, into).into_future()
    }
}

impl_debug!([] Graph, |graph| Graph { sources: graph.sources(), destinations: graph.destinations() });
