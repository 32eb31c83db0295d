//! The multigrid kernel (MG) of the NAS Parallel Benchmarks, on any number of ranks.
//!
//! It solves `A u = v` on a periodic grid by four V-cycles. The ranks form a Cartesian grid, and
//! each keeps one block of every level, the right-hand side included.
//!
//! - [`multigrid`] is the method, and its communication.
//! - [`source`] makes the right-hand side.
//! - [`field`] is one rank's block of values, and the stencils on it.

mod field;
mod multigrid;
mod source;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use telpher::{Config, TransportChoice};

use crate::field::{Block, Field};
use crate::multigrid::Multigrid;

const CYCLES: usize = 4;
/// How far the result may be from the published one, as a fraction of it.
const TOLERANCE: f64 = 1e-8;

/// Runs the NAS multigrid benchmark, and checks it against the published result.
#[derive(Parser)]
struct Args {
    /// The number of ranks to start, unless a launcher has started them
    #[arg(short = 'n', default_value_t = 2)]
    ranks: usize,
    /// The size of the problem
    #[arg(long, value_enum, ignore_case = true, default_value_t = Class::S)]
    class: Class,
    /// auto, shm, rdma or tcp
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
#[value(rename_all = "UPPER")]
enum Class {
    S,
    W,
    A,
}

impl Class {
    /// The points along each axis, and the published norm of the last residual.
    fn problem(self) -> (usize, f64) {
        match self {
            Self::S => (32, 0.5307707005734e-4),
            Self::W => (128, 0.6467329375339e-5),
            Self::A => (256, 0.2433365309069e-5),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { ranks, class, transport } = Args::parse();
    let (n, published) = class.problem();
    let world = Config::new().transport(transport).launch(ranks).await?;
    let is_root = world.rank() == 0;

    let grid = world.grid([0; 3], [true; 3]).await?;
    let [z, y, x] = grid.shape();
    ensure!(
        Block::fits(n, &grid),
        "{n} points along an axis cannot be split {z} ways: use another number of ranks"
    );
    if is_root {
        println!("nas_mg: class {class:?}, {n}x{n}x{n} points, split {z}x{y}x{x}");
    }

    let block = Block::new(n, &grid);
    let v = source::right_hand_side(&grid, block).await?;
    let mut u = Field::zeros(block);
    let mut multigrid = Multigrid::new(n, &grid).await?;

    let start = Instant::now();
    for _ in 0..CYCLES {
        multigrid.improve(&mut u, &v).await?;
    }
    let norm = multigrid.residual_norm(&mut u, &v).await?;
    let elapsed = start.elapsed();
    world.close().await?;

    if is_root {
        let error = (norm / published - 1.0).abs();
        println!("{CYCLES} cycles in {elapsed:.1?}, {error:.1e} from the published norm");
        println!("norm {norm:.12e}");
        ensure!(error <= TOLERANCE, "the norm should be {published:e}");
    }
    Ok(())
}
