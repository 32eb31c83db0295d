//! The core on a simulated network, where a seed decides every delay, drop and death.
//!
//! The fuzz targets are built with the parts that they need.
#![cfg_attr(not(test), allow(dead_code))]

mod actor;
#[cfg(test)]
mod connections;
#[cfg(test)]
mod fairness;
pub(crate) mod hostile;
#[cfg(test)]
mod links;
mod network;
#[cfg(test)]
mod pair;
#[cfg(test)]
mod parts;
#[cfg(test)]
mod race;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod untold;
#[cfg(test)]
mod updates;
#[cfg(test)]
mod violations;

/// `TELPHER_TEST_SEEDS=FIRST..END` runs other seeds than the usual ones.
pub(crate) fn for_each_seed(run: fn(u64)) {
    let seeds = std::env::var("TELPHER_TEST_SEEDS").unwrap_or_else(|_| "0..1000".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let result = std::panic::catch_unwind(|| run(seed));
        assert!(result.is_ok(), "replay it with TELPHER_TEST_SEEDS={seed}..{}", seed + 1);
    }
}
