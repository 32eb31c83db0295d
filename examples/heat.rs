//! Heat diffusion on a periodic grid that is split among the ranks.
//!
//! Each rank keeps a block of the grid inside one layer of ghost cells. In every step a halo plan swaps
//! faces with its six neighbours, while it updates the cells that need no ghosts. At the end rank 0
//! collects the blocks through a window and compares them with the exact solution.
//!
//! Axes are numbered z, y, x throughout, so the last varies fastest.

mod wave;

use std::array::from_fn;
use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use indicatif::ProgressBar;
use telpher::datatype::{Datatype, Order};
use telpher::{Communicator, Config, Stencil, TransportChoice};

use self::wave::points;

/// Diffuses a sine wave on a periodic N x N x N grid, and checks it against the exact decay.
#[derive(Parser)]
struct Args {
    /// The number of ranks to start, unless a launcher has started them
    #[arg(short = 'n', default_value_t = 2)]
    ranks: usize,
    /// Grid points along each axis
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=2048))]
    size: u16,
    /// Time steps
    #[arg(long, value_name = "S", default_value_t = 100)]
    steps: u64,
    /// auto, shm, rdma or tcp
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let world = Config::new().transport(args.transport).launch(args.ranks).await?;
    let grid = Grid::new(args.size.into(), world.size());
    let is_root = world.rank() == 0;
    if is_root {
        let ([z, y, x], n) = (grid.splits, grid.n);
        let transport = world.peer(world.size() - 1)?.route().await?.transport();
        println!("heat: {n}x{n}x{n} points, split {x}x{y}x{z} (x, y, z) over {transport}");
    }

    let start = Instant::now();
    let progress = if is_root { ProgressBar::new(args.steps) } else { ProgressBar::hidden() };
    let block = grid.block(world.rank());
    let busy = world.split(block.is_some().into(), 0).await?;
    let cells = match &block {
        Some(block) => diffuse(&busy, &grid, block, args.steps, &progress).await?,
        None => Vec::new(),
    };
    progress.finish_and_clear();
    let elapsed = start.elapsed();

    // The blocks lie one after another in rank 0's window, without their ghosts.
    let window = world.window::<f64>(if is_root { grid.n.pow(3) } else { 0 }).await?;
    if let Some(block) = &block {
        let interior = subarray(block.padded(), block.shape, [1; 3])?;
        window.on(0)?.put(grid.cells_before(world.rank()), interior.view(&cells)?).await?;
    }
    world.barrier().await?;

    if is_root {
        let mut whole = vec![0.0; window.len()];
        for (rank, block) in (0..).map_while(|rank| Some((rank, grid.block(rank)?))) {
            let place = subarray([grid.n; 3], block.shape, block.origin)?;
            window.read(grid.cells_before(rank), place.view_mut(&mut whole)?)?;
        }
        println!("{} steps in {elapsed:.1?}", args.steps);
        wave::check(grid.n, args.steps, &whole)?;
    }
    Ok(world.close().await?)
}

/// Runs the steps on one block, and returns its cells, ghosts included.
async fn diffuse(
    ranks: &Communicator,
    grid: &Grid,
    block: &Block,
    steps: u64,
    progress: &ProgressBar,
) -> Result<Vec<f64>> {
    let ranks = ranks.grid(grid.splits, [true; 3]).await?;
    let mut plan = ranks.ghost_plan::<f64>(block.shape, 1, Stencil::Star).await?;
    let at = |point: [usize; 3]| from_fn(|axis| block.origin[axis] + grid.n + point[axis] - 1);
    let mut cells: Vec<_> =
        points(block.padded()).map(|point| wave::initial(grid.n, at(point))).collect();
    let mut next = cells.clone();
    for _ in 0..steps {
        let halo = plan.start(&cells)?;
        let phase = ranks.phase("inner cells");
        relax(block, block.inner(), &cells, &mut next);
        drop(phase);
        halo.finish(&mut cells).await?;
        block.boundary().for_each(|region| relax(block, region, &cells, &mut next));
        std::mem::swap(&mut cells, &mut next);
        progress.inc(1);
    }
    Ok(cells)
}

fn relax(block: &Block, [planes, rows, columns]: Region, u: &[f64], next: &mut [f64]) {
    let [_, height, row] = block.padded();
    let plane = height * row;
    for first in planes.flat_map(|z| rows.clone().map(move |y| z * plane + y * row)) {
        for i in first + columns.start..first + columns.end {
            let around =
                u[i - 1] + u[i + 1] + u[i - row] + u[i + row] + u[i - plane] + u[i + plane];
            next[i] = u[i] + (around - 6.0 * u[i]) / 8.0;
        }
    }
}

/// A box of a block's cells, counted with the ghosts.
type Region = [Range<usize>; 3];

/// The whole grid, and how it is split.
struct Grid {
    n: usize,
    /// The number of blocks along each axis.
    splits: [usize; 3],
}

struct Block {
    /// The block's first point in the whole grid.
    origin: [usize; 3],
    shape: [usize; 3],
}

impl Block {
    fn padded(&self) -> [usize; 3] {
        self.shape.map(|len| len + 2)
    }

    /// The cells that touch no ghost.
    fn inner(&self) -> Region {
        self.shape.map(|len| 2..len)
    }

    /// The six layers of cells that touch ghosts. They overlap at the edges.
    fn boundary(&self) -> impl Iterator<Item = Region> {
        let layer =
            |axis, at| from_fn(|a| if a == axis { at..at + 1 } else { 1..self.shape[a] + 1 });
        (0..3).flat_map(move |axis| [layer(axis, 1), layer(axis, self.shape[axis])])
    }
}

impl Grid {
    /// Splits the grid as evenly as it can, x first. On a tiny grid some ranks may get no block.
    fn new(n: usize, ranks: usize) -> Self {
        let candidates = points([n.min(ranks), n.min(ranks), 1]).map(|[z, y, _]| {
            let (z, y) = (z + 1, y + 1);
            [z, y, n.min(ranks / (z * y))]
        });
        let ordered = candidates.filter(|&[z, y, x]| z <= y && y <= x);
        let best = ordered.max_by_key(|&[z, y, x]| (z * y * x, std::cmp::Reverse(z + y + x)));
        Self { n, splits: best.unwrap_or([1; 3]) }
    }

    fn block(&self, rank: usize) -> Option<Block> {
        let position = points(self.splits).nth(rank)?;
        let edge = |axis: usize, index: usize| index * self.n / self.splits[axis];
        let origin = from_fn(|axis| edge(axis, position[axis]));
        let shape = from_fn(|axis| edge(axis, position[axis] + 1) - origin[axis]);
        Some(Block { origin, shape })
    }

    fn cells_before(&self, rank: usize) -> usize {
        let blocks = (0..rank).filter_map(|rank| self.block(rank));
        blocks.map(|block| block.shape.iter().product::<usize>()).sum()
    }
}

fn subarray(whole: [usize; 3], shape: [usize; 3], origin: [usize; 3]) -> Result<Datatype> {
    Ok(Datatype::of::<f64>().subarray(&whole, &shape, &origin, Order::C)?)
}
