//! Ranks laid out as a Cartesian grid.

use std::ops::Deref;

use telpher_datatype::Element;

use super::{Communicator, Graph, HaloPlan, Peer, impl_debug};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::collectives::grid::{Cartesian, position};

/// A communicator whose ranks form a grid of `D` axes, from [`Communicator::grid`].
///
/// Ranks count through the positions with the last axis fastest, as the indices of a C array do. It
/// dereferences to its [`Communicator`].
#[derive(Clone)]
pub struct Grid<const D: usize> {
    communicator: Communicator,
    cartesian: Cartesian<D>,
}

impl_debug!([const D: usize] Grid<D>, |grid| Grid {
    communicator: grid.communicator, shape: grid.cartesian.shape, periodic: grid.cartesian.periodic
});

/// The neighbours that a stencil reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stencil {
    /// Those across faces: 4 in two dimensions, and 6 in three.
    Star,
    /// Those across edges and corners too: 8 in two dimensions, and 26 in three.
    Box,
}

impl Communicator {
    /// A [`dup`](Self::dup) whose ranks form a grid with `shape[axis]` of them along each axis.
    ///
    /// Where the shape has zeros, the ranks are spread as evenly as possible, with the most on the first axes.
    /// A `periodic` axis wraps round.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let grid = world.grid([0, 0], [true, false]).await?;
    /// let [row, column] = grid.position();
    /// let own_row = grid.split(row, column).await?;
    /// if let Some(right) = grid.neighbour([0, 1]) {
    ///     right.send(0, "from the left").await?;
    /// }
    /// # assert!(grid.neighbour([0, 1]).is_none() && grid.neighbour([1, 0]).is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), with [`Error::Arguments`] unless the shape holds exactly these ranks.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "cartesian")]
    pub async fn grid<const D: usize>(
        &self,
        shape: [usize; D],
        periodic: [bool; D],
    ) -> Result<Grid<D>> {
        let (comm, cartesian) = Cartesian::create(&self.comm, shape, periodic).await?;
        Ok(Grid { communicator: Self { comm }, cartesian })
    }
}

impl<const D: usize> Grid<D> {
    /// The number of ranks along each axis.
    pub fn shape(&self) -> [usize; D] {
        self.cartesian.shape
    }

    /// Where this rank is.
    pub fn position(&self) -> [usize; D] {
        self.cartesian.position
    }

    /// Where `rank` is, if there is such a rank.
    pub fn position_of(&self, rank: usize) -> Option<[usize; D]> {
        (rank < self.size()).then(|| position(self.cartesian.shape, rank))
    }

    /// The rank at `position`, if that is within the grid.
    pub fn rank_at(&self, position: [usize; D]) -> Option<usize> {
        self.cartesian.rank_at(position)
    }

    /// The rank that is `offset` away, unless that is beyond an edge which does not wrap. It may be this rank.
    #[doc(alias = "shift", alias = "neighbor")]
    pub fn neighbour(&self, offset: [isize; D]) -> Option<Peer> {
        self.peer(self.cartesian.rank_beside(offset)?).ok()
    }

    /// The grid of the ranks that differ from this one only along `axes`, which become its axes in that order. It is a
    /// collective, and gives each rank its own row, column or plane.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let grid = world.grid([0, 0, 0], [false, true, true]).await?;
    /// let plane = grid.sub_grid([1, 2]).await?;
    /// assert_eq!(plane.position(), grid.position()[1..]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Communicator::barrier`], with [`Error::Arguments`] unless the axes are distinct and exist.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub async fn sub_grid<const N: usize>(&self, axes: [usize; N]) -> Result<Grid<N>> {
        let (comm, cartesian) = self.cartesian.sub_grid(&self.comm, axes).await?;
        Ok(Grid { communicator: Communicator { comm }, cartesian })
    }

    /// The [`Graph`] of the neighbours that `stencil` reaches. It needs no other rank.
    ///
    /// A star has the lower and then the upper neighbour of each axis in turn. A box has its offsets in C order, from
    /// `[-1, -1]` to `[1, 1]`, without the centre. Sources and destinations have the same order, so the block that a rank
    /// sends up arrives as the one from below.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let graph = world.grid([0, 0], [true, false]).await?.graph(telpher::Stencil::Star)?;
    /// let mut arrived = *b"....";
    /// graph.alltoall("udlr", &mut arrived).await?;
    /// assert_eq!(&arrived, b"du..");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Arguments`] for a box on more than ten axes.
    pub fn graph(&self, stencil: Stencil) -> Result<Graph> {
        Ok(Graph(self.cartesian.graph(&self.comm, stencil == Stencil::Box)?.into()))
    }

    /// The [`HaloPlan`] for a block of `T`s with `width` layers of ghost cells all round.
    ///
    /// The array is in C order, and has `interior[axis] + 2 * width` values along each axis. Ghost cells
    /// beyond an edge that does not wrap are left alone. Blocks may differ, as long as neighbours fit.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let ring = world.grid([0], [true]).await?;
    /// let mut plan = ring.ghost_plan::<u32>([3], 1, telpher::Stencil::Star).await?;
    ///
    /// let mut cells = [0u32, 1, 2, 3, 0];
    /// plan.exchange(&mut cells).await?;
    /// assert_eq!(cells, [3, 1, 2, 3, 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Communicator::halo_plan`], with [`Error::Arguments`] if the interior is thinner than `width`, or a
    /// rank has more than 65,536 neighbours.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub async fn ghost_plan<T: Element>(
        &self,
        interior: [usize; D],
        width: usize,
        stencil: Stencil,
    ) -> Result<HaloPlan> {
        let is_box = stencil == Stencil::Box;
        self.cartesian.ghost_plan::<T>(&self.comm, interior, width, is_box).await.map(HaloPlan)
    }
}

impl<const D: usize> Deref for Grid<D> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.communicator
    }
}
