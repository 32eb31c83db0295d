//! Ranks laid out as a Cartesian grid.

use std::array::from_fn;
use std::ops::Deref;

use telpher_datatype::{Datatype, Element, Order};

use super::collectives::{Collective, digest};
use super::{Communicator, HaloPlan, Peer};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::protocol::{CollectiveArgs, CollectiveKind};

/// Enough for a box stencil on ten axes.
const MOST_NEIGHBOURS: usize = 1 << 16;

/// A communicator whose ranks form a grid of `D` axes, from [`Communicator::grid`].
///
/// Ranks count through the positions with the last axis fastest, as the indices of a C array do. It
/// dereferences to its [`Communicator`].
#[derive(Clone, Debug)]
pub struct Grid<const D: usize> {
    communicator: Communicator,
    shape: [usize; D],
    periodic: [bool; D],
}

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
    /// Where the shape has zeros, the ranks are spread as evenly as can be, with the most on the first axes.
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
        let (size, full) = (self.size(), complete(shape, self.size()));
        let len = digest(full.unwrap_or(shape).into_iter().chain(periodic.map(usize::from)));
        let collective =
            Collective::start(self, CollectiveArgs { len, ..CollectiveKind::Grid.into() })?;
        let result = async {
            collective.require(full.is_some(), || format!("{size} ranks do not form {shape:?}"))?;
            Ok(Grid {
                communicator: collective.dup().await?,
                shape: full.unwrap_or(shape),
                periodic,
            })
        };
        let result = result.await;
        collective.finish(result)
    }
}

impl<const D: usize> Grid<D> {
    /// The number of ranks along each axis.
    pub fn shape(&self) -> [usize; D] {
        self.shape
    }

    /// Where this rank is.
    pub fn position(&self) -> [usize; D] {
        position(self.shape, self.rank())
    }

    /// Where `rank` is, if there is such a rank.
    pub fn position_of(&self, rank: usize) -> Option<[usize; D]> {
        (rank < self.size()).then(|| position(self.shape, rank))
    }

    /// The rank at `position`, if that is within the grid.
    pub fn rank_at(&self, position: [usize; D]) -> Option<usize> {
        let mut axes = position.into_iter().zip(self.shape);
        axes.try_fold(0, |rank, (index, len)| (index < len).then(|| rank * len + index))
    }

    /// The rank that is `offset` away, unless that is beyond an edge which does not wrap. It may be this one.
    #[doc(alias = "shift", alias = "neighbor")]
    pub fn neighbour(&self, offset: [isize; D]) -> Option<Peer> {
        self.peer(self.rank_beside(offset)?).ok()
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
        let collective = Collective::start(self, CollectiveKind::HaloPlan)?;
        let result = async {
            collective.require(interior.iter().all(|&len| len >= width), || {
                format!("an interior of {interior:?} is thinner than {width} ghost cells")
            })?;
            let whole = interior.map(|len| len.saturating_add(width.saturating_mul(2)));
            // The cells beside the boundary at `side`: inside it, or the ghosts outside.
            let layer = |side: [isize; D], is_ghost: bool| {
                let shape: [_; D] =
                    from_fn(|axis| if side[axis] == 0 { interior[axis] } else { width });
                let origin: [_; D] = from_fn(|axis| match (side[axis], is_ghost) {
                    (-1, true) => 0,
                    (1, true) => whole[axis] - width,
                    (1, false) => interior[axis],
                    _ => width,
                });
                Datatype::of::<T>().subarray(&whole, &shape, &origin, Order::C)
            };
            let (mut sends, mut receives) = (Vec::new(), Vec::new());
            let offsets = self.offsets(stencil);
            collective.require(offsets.is_some(), || {
                format!("a box stencil on {D} axes gives a rank over {MOST_NEIGHBOURS} neighbours")
            })?;
            for towards in offsets.into_iter().flatten() {
                let from = towards.map(|step| -step);
                if let Some(rank) = self.rank_beside(towards) {
                    sends.push((rank, layer(towards, false)?));
                }
                if let Some(rank) = self.rank_beside(from) {
                    receives.push((rank, layer(from, true)?));
                }
            }
            collective.plan_halo(sends, receives).await
        };
        let result = result.await;
        collective.finish(result)?
    }

    /// The directions of `stencil` along the axes that have neighbours, unless there are too many. Every rank has
    /// the same list.
    fn offsets(&self, stencil: Stencil) -> Option<Vec<[isize; D]>> {
        let mut offsets = vec![[0; D]];
        for axis in (0..D).filter(|&axis| self.periodic[axis] || self.shape[axis] > 1) {
            let bases = if stencil == Stencil::Box { offsets.len() } else { 1 };
            if offsets.len() + 2 * bases > 1 + MOST_NEIGHBOURS {
                return None;
            }
            for (base, step) in (0..bases).flat_map(|base| [(base, -1), (base, 1)]) {
                let base = offsets[base];
                offsets.push_mut(base)[axis] = step;
            }
        }
        Some(offsets.split_off(1))
    }

    fn rank_beside(&self, offset: [isize; D]) -> Option<usize> {
        let here = self.position();
        self.rank_at(from_fn(|axis| match self.periodic[axis] {
            true => {
                let len = self.shape[axis];
                (here[axis] + offset[axis].rem_euclid(len.cast_signed()).cast_unsigned()) % len
            }
            false => here[axis].checked_add_signed(offset[axis]).unwrap_or(usize::MAX),
        }))
    }
}

impl<const D: usize> Deref for Grid<D> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.communicator
    }
}

fn position<const D: usize>(shape: [usize; D], index: usize) -> [usize; D] {
    from_fn(|axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis])
}

/// Replaces the zeros of `shape` so that it holds `size` ranks.
fn complete<const D: usize>(shape: [usize; D], size: usize) -> Option<[usize; D]> {
    let share = |rest: usize, &len: &usize| rest.is_multiple_of(len).then(|| rest / len);
    let rest = shape.iter().filter(|&&len| len > 0).try_fold(size, share)?;
    let mut factors = factorise(rest, shape.iter().filter(|&&len| len == 0).count(), rest)?;
    Some(shape.map(|len| if len == 0 { factors.pop().unwrap_or(1) } else { len }))
}

/// `count` rising factors of `product`, of which the last is as small as can be, and at most `limit`.
fn factorise(product: usize, count: usize, limit: usize) -> Option<Vec<usize>> {
    let Some(others) = count.checked_sub(1) else { return (product == 1).then(Vec::new) };
    (1..=limit).filter(|&last| product.is_multiple_of(last)).find_map(|last| {
        let mut factors = factorise(product / last, others, last)?;
        factors.push(last);
        Some(factors)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_axes_get_the_most_even_share_of_the_ranks() {
        assert_eq!(complete([0, 0], 72), Some([9, 8]));
        assert_eq!(complete([0, 0, 0], 10_000), Some([25, 20, 20]));
        assert_eq!(complete([0, 0, 0], 7), Some([7, 1, 1]));
        assert_eq!(complete([0, 3, 0], 24), Some([4, 3, 2]));
        assert_eq!(complete([2, 3], 6), Some([2, 3]));
        assert_eq!(complete([], 1), Some([]));
        for shape in [[2, 2], [0, 4], [usize::MAX, usize::MAX]] {
            assert_eq!(complete(shape, 6), None);
        }
    }
}
