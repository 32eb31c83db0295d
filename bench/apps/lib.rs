//! What the programs share: starting, timing, and the numbers from which both twins make their input.
//!
//! A program runs the cases whose names start with its argument. It uses the runtime of `#[tokio::main]`, or the
//! current-thread runtime if `RUNTIME` is `current-thread`.

#![allow(clippy::missing_errors_doc)]

use std::time::Instant;

use telpher::datatype::Op;
use telpher::{Communicator, Result};
use tokio::runtime::Builder;

/// The hash of SplitMix64.
pub fn mix(mut z: u64) -> u64 {
    z = z.wrapping_add(0x9e3779b97f4a7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58476d1ce4e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d049bb133111eb);
    z ^ (z >> 31)
}

/// A number in `0.0..1.0` that depends on `seed` alone.
pub fn unit(seed: u64) -> f64 {
    (mix(seed) >> 11) as f64 / (1u64 << 53) as f64
}

/// Whether the program's argument selects the case.
pub fn is_wanted(case: &str) -> bool {
    case.starts_with(&std::env::args().nth(1).unwrap_or_default())
}

/// Runs `program` on two ranks, or in the job that a launcher has started.
pub fn run(program: impl AsyncFnOnce(&Communicator) -> Result<()>) -> Result<()> {
    let mut runtime = match std::env::var("RUNTIME").as_deref() {
        Ok("current-thread") => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    runtime.enable_all().build().expect("a runtime").block_on(async {
        let world = telpher::launch(2).await?;
        program(&world).await?;
        world.close().await
    })
}

/// Prints the time of one step: the median of seven trials, after one to warm up, of `calls` calls that each make
/// `steps` steps.
pub async fn time(
    world: &Communicator,
    case: &str,
    calls: usize,
    steps: usize,
    mut call: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    let mut trials = [0.0; 8];
    for trial in &mut trials {
        world.barrier().await?;
        let start = Instant::now();
        for _ in 0..calls {
            call().await?;
        }
        *trial = start.elapsed().as_nanos() as f64 / (calls * steps) as f64;
    }
    trials[1..].sort_by(f64::total_cmp);
    if world.rank() == 0 {
        println!("{case},{:.0},ns", trials[4]);
    }
    Ok(())
}

/// Prints the sum of the ranks' checksums, which must be the twin's.
pub async fn print_checksum(world: &Communicator, case: &str, mine: u64) -> Result<()> {
    let mut all = [0];
    world.allreduce(Op::Sum, &[mine], &mut all).await?;
    if world.rank() == 0 {
        println!("checksum {case} {:016x}", all[0]);
    }
    Ok(())
}
