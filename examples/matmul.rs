//! A blocked matrix product, C = A B, in which ranks take their work from a shared counter.
//!
//! Each matrix is a window, and its bands of rows are distributed over the ranks. A task multiplies one
//! tile of A by one of B, which it fetches with strided gets, and adds the result to a tile of C. Several
//! ranks may add to one tile at once, and the owners take no part: they are busy with tasks of their own.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use telpher::datatype::{Datatype, Op};
use telpher::{Communicator, Config, TransportChoice, Window};
use tokio::try_join;

/// The rows and columns of a tile, but for those at the far edges.
const TILE: usize = 48;

/// Multiplies two distributed matrices, and checks the result against a serial product.
#[derive(Parser)]
struct Args {
    /// The number of ranks to start, unless a launcher has started them
    #[arg(short = 'n', default_value_t = 2)]
    ranks: usize,
    /// The rows and columns of each matrix
    #[arg(long, value_name = "N", default_value_t = 250, value_parser = clap::value_parser!(u16).range(1..=8192))]
    size: u16,
    /// auto, shm, rdma or tcp
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
}

// Small whole numbers, whose sums are exact in whatever order they are taken.
fn a_entry(row: usize, column: usize) -> f64 {
    ((3 * row + 5 * column) % 17) as f64 - 8.0
}

fn b_entry(row: usize, column: usize) -> f64 {
    ((7 * row + column * column) % 13) as f64 - 6.0
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let world = Config::new().transport(args.transport).launch(args.ranks).await?;
    let (n, tiles) = (usize::from(args.size), usize::from(args.size).div_ceil(TILE));
    let a = Matrix::new(&world, n, a_entry).await?;
    let b = Matrix::new(&world, n, b_entry).await?;
    let c = Matrix::new(&world, n, |_, _| 0.0).await?;
    let next_task = world.counters(1).await?;

    let start = Instant::now();
    loop {
        let task = next_task.on(0)?.fetch_add(0, 1).await? as usize;
        if task >= tiles.pow(3) {
            break;
        }
        let (i, j, k) = (task / tiles / tiles, task / tiles % tiles, task % tiles);
        let (left, right) = try_join!(a.get(i, k), b.get(k, j))?;
        c.add(i, j, &multiply(&left, &right, a.side(k))).await?;
    }
    c.window.fence().await?;
    let elapsed = start.elapsed();

    if world.rank() == 0 {
        let (ranks, transport) =
            (world.size(), world.peer(world.size() - 1)?.route().await?.transport());
        println!("matmul: {n}x{n} in {} tasks on {ranks} rank(s) over {transport}", tiles.pow(3));
        let whole = |entry: fn(_, _) -> _| Vec::from_iter((0..n * n).map(|i| entry(i / n, i % n)));
        let serial = multiply(&whole(a_entry), &whole(b_entry), n);
        for (band, expected) in serial.chunks(TILE * n).enumerate() {
            let (rank, at) = c.corner(band, 0);
            let mut rows = vec![0.0; expected.len()];
            c.window.on(rank)?.get(at, &mut rows).await?;
            ensure!(rows == expected, "band {band} of the product is wrong");
        }
        println!("equal to the serial product, in {elapsed:.1?}");
    }
    // Closing frees a rank's part of the window, so wait until rank 0 has read it.
    world.barrier().await?;
    Ok(world.close().await?)
}

/// An n by n matrix. Rank `r` holds bands `r`, `r + ranks` and so on, each of [`TILE`] whole rows.
struct Matrix {
    window: Window<f64>,
    n: usize,
    ranks: usize,
}

impl Matrix {
    async fn new(world: &Communicator, n: usize, entry: fn(usize, usize) -> f64) -> Result<Self> {
        let ranks = world.size();
        let own_rows = || (0..n).filter(|row| row / TILE % ranks == world.rank());
        let mut window = world.window(own_rows().count() * n).await?;
        let entries = own_rows().flat_map(|row| (0..n).map(move |column| entry(row, column)));
        window
            .lend(|part| part.iter_mut().zip(entries).for_each(|(at, value)| *at = value))
            .await?;
        Ok(Self { window, n, ranks })
    }

    /// The rows of the `index`th band, or the columns of that column of tiles.
    fn side(&self, index: usize) -> usize {
        TILE.min(self.n - index * TILE)
    }

    /// The rank that holds a tile, and the offset there of its first entry.
    fn corner(&self, i: usize, j: usize) -> (usize, usize) {
        (i % self.ranks, i / self.ranks * TILE * self.n + j * TILE)
    }

    fn shape(&self, i: usize, j: usize) -> Result<Datatype> {
        Ok(Datatype::of::<f64>().vector(self.side(i), self.side(j), self.n.cast_signed())?)
    }

    async fn get(&self, i: usize, j: usize) -> Result<Vec<f64>> {
        let ((rank, at), mut tile) = (self.corner(i, j), vec![0.0; self.side(i) * self.side(j)]);
        self.window.on(rank)?.get((at, &self.shape(i, j)?), &mut tile).await?;
        Ok(tile)
    }

    async fn add(&self, i: usize, j: usize, tile: &[f64]) -> Result<()> {
        let (rank, at) = self.corner(i, j);
        Ok(self.window.on(rank)?.accumulate((at, &self.shape(i, j)?), Op::Sum, tile).await?)
    }
}

/// The product of two dense matrices, of which `left` has `inner` columns.
fn multiply(left: &[f64], right: &[f64], inner: usize) -> Vec<f64> {
    let columns = right.len() / inner;
    let mut product = vec![0.0; left.len() / inner * columns];
    for (sums, factors) in product.chunks_mut(columns).zip(left.chunks(inner)) {
        for (factor, row) in factors.iter().zip(right.chunks(columns)) {
            sums.iter_mut().zip(row).for_each(|(sum, entry)| *sum += factor * entry);
        }
    }
    product
}
