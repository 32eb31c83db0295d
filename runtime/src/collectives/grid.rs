//! The geometry of a Cartesian grid of ranks, and of the ghost cells of its blocks.

use std::array::from_fn;

use telpher_datatype::{Datatype, Element, Order};

use super::halo::HaloState;
use super::{Collective, Comm, GraphState, digest};
use crate::driver::Boxed;
use crate::protocol::{CollectiveArgs, CollectiveKind};
use crate::{Error, Result};

/// Enough for a box stencil on ten axes.
const MAX_NEIGHBOURS: usize = 1 << 16;

/// The shape of a grid, and this rank's position in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cartesian<const D: usize> {
    pub shape: [usize; D],
    pub periodic: [bool; D],
    pub position: [usize; D],
}

impl<const D: usize> Cartesian<D> {
    /// Duplicates `comm`, and lays its ranks out in `shape`, whose zeros are filled in.
    pub async fn create(
        comm: &Comm,
        shape: [usize; D],
        periodic: [bool; D],
    ) -> Result<(Comm, Self)> {
        let (size, full) = (comm.size(), complete(shape, comm.size()));
        let len = digest(full.unwrap_or(shape).into_iter().chain(periodic.map(usize::from)));
        let args = CollectiveArgs { len, ..CollectiveKind::Grid.into() };
        let collective = Collective::start(comm, args)?;
        let result = async {
            collective.require(full.is_some(), || format!("{size} ranks do not form {shape:?}"))?;
            let shape = full.unwrap_or(shape);
            let grid = Self { shape, periodic, position: position(shape, comm.rank()) };
            Ok((collective.dup().await?, grid))
        };
        let result = result.await;
        collective.finish(result)
    }

    /// The grid of the ranks that differ from this one only along `axes`.
    pub async fn sub_grid<const N: usize>(
        &self,
        comm: &Comm,
        axes: [usize; N],
    ) -> Result<(Comm, Cartesian<N>)> {
        let args = CollectiveArgs { len: digest(axes), ..CollectiveKind::SubGrid.into() };
        let collective = Collective::start(comm, args)?;
        let result = async {
            let is_new = |nth: usize| axes[nth] < D && !axes[..nth].contains(&axes[nth]);
            collective.require((0..N).all(is_new), || {
                format!("{axes:?} are not distinct axes of a grid that has {D}")
            })?;
            let sub = Cartesian {
                shape: axes.map(|axis| self.shape[axis]),
                periodic: axes.map(|axis| self.periodic[axis]),
                position: axes.map(|axis| self.position[axis]),
            };
            let corner = from_fn(|axis| if axes.contains(&axis) { 0 } else { self.position[axis] });
            let [color, key] =
                [self.rank_at(corner), sub.rank_at(sub.position)].map(Option::unwrap_or_default);
            let split: Boxed<'_, _> = Box::pin(collective.split(color, key, comm.state.host));
            Ok((split.await?, sub))
        };
        let result = result.await;
        collective.finish(result)
    }

    /// The neighbours across faces, axis by axis, or those of the whole box in C order.
    pub fn graph(&self, comm: &Comm, is_box: bool) -> Result<GraphState> {
        let too_many =
            || Error::Arguments { collective: "graph", cause: Self::too_many_neighbours() };
        let offsets = stencil(0..D, is_box).ok_or_else(too_many)?;
        let ranks = Vec::from_iter(offsets.iter().map(|&offset| self.rank_beside(offset)));
        // What a neighbour sends in one direction arrives from the opposite one.
        let opposite = |nth| if is_box { offsets.len() - 1 - nth } else { nth ^ 1 };
        Ok(GraphState::new(comm, ranks.clone(), (0..offsets.len()).map(opposite), ranks))
    }

    fn too_many_neighbours() -> String {
        format!("a box stencil on {D} axes gives a rank over {MAX_NEIGHBOURS} neighbours")
    }

    pub fn rank_at(&self, position: [usize; D]) -> Option<usize> {
        let mut axes = position.into_iter().zip(self.shape);
        axes.try_fold(0, |rank, (index, len)| (index < len).then(|| rank * len + index))
    }

    /// Plans the exchange of `width` layers of ghost cells, across edges and corners too if `is_box`.
    pub async fn ghost_plan<T: Element>(
        &self,
        comm: &Comm,
        interior: [usize; D],
        width: usize,
        is_box: bool,
    ) -> Result<HaloState> {
        let collective = Collective::start(comm, CollectiveKind::HaloPlan)?;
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
            let has_neighbours = |&axis: &usize| self.periodic[axis] || self.shape[axis] > 1;
            let offsets = stencil::<D>((0..D).filter(has_neighbours), is_box);
            collective.require(offsets.is_some(), Self::too_many_neighbours)?;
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

    pub fn rank_beside(&self, offset: [isize; D]) -> Option<usize> {
        let here = self.position;
        self.rank_at(from_fn(|axis| match self.periodic[axis] {
            true => {
                let len = self.shape[axis];
                (here[axis] + offset[axis].rem_euclid(len.cast_signed()).cast_unsigned()) % len
            }
            false => here[axis].checked_add_signed(offset[axis]).unwrap_or(usize::MAX),
        }))
    }
}

/// The offsets of a stencil along `axes`: axis by axis, or those of the whole box in C order. It gives `None` if there
/// are too many.
fn stencil<const D: usize>(
    axes: impl Iterator<Item = usize>,
    is_box: bool,
) -> Option<Vec<[isize; D]>> {
    let moved = |mut offset: [isize; D], axis: usize, step| {
        offset[axis] = step;
        offset
    };
    if !is_box {
        return Some(axes.flat_map(|axis| [-1, 1].map(|step| moved([0; D], axis, step))).collect());
    }
    let mut cells = vec![[0; D]];
    for axis in axes {
        if 3 * cells.len() > MAX_NEIGHBOURS {
            return None;
        }
        cells =
            cells.iter().flat_map(|&cell| [-1, 0, 1].map(|step| moved(cell, axis, step))).collect();
    }
    cells.remove(cells.len() / 2);
    Some(cells)
}

pub(crate) fn position<const D: usize>(shape: [usize; D], index: usize) -> [usize; D] {
    from_fn(|axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis])
}

/// Replaces the zeros of `shape` so that it holds `size` ranks.
fn complete<const D: usize>(shape: [usize; D], size: usize) -> Option<[usize; D]> {
    let share = |rest: usize, &len: &usize| rest.is_multiple_of(len).then(|| rest / len);
    let rest = shape.iter().filter(|&&len| len > 0).try_fold(size, share)?;
    let mut factors = factorise(rest, shape.iter().filter(|&&len| len == 0).count(), rest)?;
    Some(shape.map(|len| if len == 0 { factors.pop().unwrap_or(1) } else { len }))
}

/// `count` factors of `product` in ascending order. The largest is as small as possible, and at most `limit`.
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
