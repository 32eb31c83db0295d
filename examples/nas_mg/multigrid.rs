//! The V-cycle.
//!
//! Each level is split among the ranks, and a stencil needs only a halo exchange. When a level has
//! fewer points along an axis than there are ranks, every rank keeps the whole of it instead.

use telpher::datatype::Op;
use telpher::{Grid, HaloPlan, InPlace, Result, Stencil};

use crate::field::{Block, Field, Point, Weights};

/// The operator, negated, since it is only ever subtracted.
const MINUS_A: Weights = [8.0 / 3.0, 0.0, -1.0 / 6.0, -1.0 / 12.0];
const SMOOTHER: Weights = [-3.0 / 8.0, 1.0 / 32.0, -1.0 / 64.0, 0.0];
const RESTRICTION: Weights = [1.0 / 2.0, 1.0 / 4.0, 1.0 / 8.0, 1.0 / 16.0];
const PROLONGATION: Weights = [1.0, 1.0 / 2.0, 1.0 / 4.0, 1.0 / 8.0];

/// The levels, from the finest down to 2 x 2 x 2.
pub struct Multigrid {
    levels: Vec<Level>,
}

struct Level {
    /// The ranks that share it.
    ranks: Grid<3>,
    halo: Halo,
    residual: Field,
    correction: Field,
    /// Values on their way to or from the next coarser level.
    transfer: Field,
}

impl Multigrid {
    pub async fn new(n: usize, grid: &Grid<3>) -> Result<Self> {
        let alone = grid.split(grid.rank(), 0).await?.grid([1; 3], [true; 3]).await?;
        let mut levels = Vec::new();
        for n in (1..=n.ilog2()).rev().map(|level| 1 << level) {
            levels.push(Level::new(n, if Block::fits(n, grid) { grid } else { &alone }).await?);
        }
        Ok(Self { levels })
    }

    /// Adds to `u` the correction that one V-cycle finds.
    pub async fn improve(&mut self, u: &mut Field, v: &Field) -> Result<()> {
        self.levels[0].set_residual(u, v).await?;
        v_cycle(&mut self.levels).await?;
        for (u, correction) in u.cells.iter_mut().zip(&self.levels[0].correction.cells) {
            *u += correction;
        }
        Ok(())
    }

    /// The root mean square of `v - A u` over the whole grid.
    pub async fn residual_norm(&mut self, u: &mut Field, v: &Field) -> Result<f64> {
        let finest = &mut self.levels[0];
        finest.set_residual(u, v).await?;
        let mut sum = [v.block.points().map(|point| finest.residual[point].powi(2)).sum::<f64>()];
        finest.ranks.allreduce(Op::Sum, InPlace, &mut sum).await?;
        Ok((sum[0] / v.block.n.pow(3) as f64).sqrt())
    }
}

/// Turns the residual of the first of `levels` into its correction.
async fn v_cycle(levels: &mut [Level]) -> Result<()> {
    let [fine, coarser @ ..] = levels else { return Ok(()) };
    fine.correction.clear();
    if !coarser.is_empty() {
        fine.restrict_to(&mut coarser[0]).await?;
        Box::pin(v_cycle(coarser)).await?;
        fine.prolong_from(&coarser[0]).await?;
        fine.halo.apply(MINUS_A, &mut fine.correction, &mut fine.residual).await?;
    }
    fine.halo.apply(SMOOTHER, &mut fine.residual, &mut fine.correction).await
}

impl Level {
    async fn new(n: usize, ranks: &Grid<3>) -> Result<Self> {
        let block = Block::new(n, ranks);
        Ok(Self {
            ranks: ranks.clone(),
            halo: Halo(ranks.ghost_plan::<f64>(block.shape(), 1, Stencil::Box).await?),
            residual: Field::zeros(block),
            correction: Field::zeros(block),
            transfer: Field::zeros(block),
        })
    }

    async fn set_residual(&mut self, u: &mut Field, v: &Field) -> Result<()> {
        self.residual.cells.copy_from_slice(&v.cells);
        self.halo.apply(MINUS_A, u, &mut self.residual).await
    }

    async fn restrict_to(&mut self, coarse: &mut Self) -> Result<()> {
        self.transfer.clear();
        self.halo.apply(RESTRICTION, &mut self.residual, &mut self.transfer).await?;
        coarse.residual.clear();
        for point in self.transfer.block.coarsened().points() {
            coarse.residual[point] = self.transfer[beneath(point)];
        }
        if coarse.ranks.size() < self.ranks.size() {
            // Each rank has filled in its own points, and needs them all.
            self.ranks.allreduce(Op::Sum, InPlace, &mut coarse.residual.cells).await?;
        }
        Ok(())
    }

    async fn prolong_from(&mut self, coarse: &Self) -> Result<()> {
        self.transfer.clear();
        for point in self.transfer.block.coarsened().points() {
            self.transfer[beneath(point)] = coarse.correction[point];
        }
        self.halo.apply(PROLONGATION, &mut self.transfer, &mut self.correction).await
    }
}

/// The point of the finer grid on which a coarse one lies.
fn beneath(coarse: Point) -> Point {
    coarse.map(|index| 2 * index + 1)
}

/// The exchange with all 26 neighbours, which serves every field of one level.
struct Halo(HaloPlan);

impl Halo {
    /// Adds a stencil of `from` to `to`.
    async fn apply(&mut self, weights: Weights, from: &mut Field, to: &mut Field) -> Result<()> {
        self.0.exchange(&mut from.cells).await?;
        to.add_stencil(weights, from);
        Ok(())
    }
}
