//! The core on a simulated network, where a seed decides every delay, drop and death.
//!
//! The fuzz targets are built with the parts that they need.
#![cfg_attr(not(test), allow(dead_code))]

pub(super) mod actor;
#[cfg(test)]
mod connections;
#[cfg(test)]
pub(super) mod fixture;
pub(crate) mod hostile;
#[cfg(test)]
mod links;
pub(super) mod network;
#[cfg(test)]
mod race;
#[cfg(test)]
mod recovery;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod updates;
#[cfg(test)]
mod violations;

/// The settings of property tests: the same cases in every run.
#[cfg(test)]
pub(super) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub(crate) fn for_each_seed(run: fn(u64)) {
    for_seeds(1000, run);
}

/// Runs so many seeds, or those in `TELPHER_TEST_SEEDS=FIRST..END`.
fn for_seeds(count: u64, mut run: impl FnMut(u64)) {
    let seeds = std::env::var("TELPHER_TEST_SEEDS").unwrap_or_else(|_| format!("0..{count}"));
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed)));
        assert!(result.is_ok(), "replay it with TELPHER_TEST_SEEDS={seed}..{}", seed + 1);
    }
}
