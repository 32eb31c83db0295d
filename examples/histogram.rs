//! Random increments to a table that is spread over the ranks, with and without a batch.
//!
//! Bin `b` lives on rank `b % ranks`. No rank receives anything: the increments are accumulates, which
//! take effect whatever their target is doing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use fastrand::Rng;
use telpher::datatype::Op;
use telpher::{Config, TransportChoice, Window};

const BINS_PER_RANK: usize = 1 << 16;

/// How long increments are made one by one, for comparison.
const UNBATCHED_TIME: Duration = Duration::from_millis(200);

/// Makes random increments to a distributed table, and checks that none is lost.
#[derive(Parser)]
struct Args {
    /// The number of ranks to start, unless a launcher has started them
    #[arg(short = 'n', default_value_t = 2)]
    ranks: usize,
    /// The increments that each rank makes
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    updates: u64,
    /// auto, shm, rdma or tcp
    #[arg(long, value_name = "T")]
    transport: Option<TransportChoice>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let world = Config::new().transport(args.transport).launch(args.ranks).await?;
    let (ranks, mut random) = (world.size(), Rng::with_seed(world.rank() as u64));
    let mut random_bin = || {
        let bin = random.usize(..ranks * BINS_PER_RANK);
        (bin % ranks, bin / ranks)
    };

    let table = world.window::<u64>(BINS_PER_RANK).await?;
    let (start, mut batch) = (Instant::now(), table.batch());
    for _ in 0..args.updates {
        let (rank, at) = random_bin();
        batch.accumulate(rank, at, Op::Sum, &[1u64]).await?;
    }
    batch.finish().await?;
    table.fence().await?;
    let batched_time = start.elapsed();

    let other_table = world.window::<u64>(BINS_PER_RANK).await?;
    let start = Instant::now();
    for _ in (0..args.updates).take_while(|n| n % 64 != 0 || start.elapsed() < UNBATCHED_TIME) {
        let (rank, at) = random_bin();
        other_table.on(rank)?.accumulate(at, Op::Sum, &[1u64]).await?;
    }
    other_table.fence().await?;
    let unbatched_time = start.elapsed();

    if world.rank() == 0 {
        let (total, unbatched) = (sum(&table, ranks).await?, sum(&other_table, ranks).await?);
        let transport = world.peer(ranks - 1)?.route().await?.transport();
        println!("histogram: {} bins on {ranks} rank(s) over {transport}", ranks * BINS_PER_RANK);
        println!("batched:   {:>11.0} updates/s", total as f64 / batched_time.as_secs_f64());
        println!("unbatched: {:>11.0} updates/s", unbatched as f64 / unbatched_time.as_secs_f64());
        ensure!(total == args.updates * ranks as u64, "the table sums to {total}");
        println!("total {total}");
    }
    // Closing frees a rank's part of the window, so wait until rank 0 has read it.
    world.barrier().await?;
    Ok(world.close().await?)
}

async fn sum(table: &Window<u64>, ranks: usize) -> Result<u64> {
    let (mut bins, mut total) = (vec![0u64; BINS_PER_RANK], 0);
    for rank in 0..ranks {
        table.on(rank)?.get(0, &mut bins).await?;
        total += bins.iter().sum::<u64>();
    }
    Ok(total)
}
