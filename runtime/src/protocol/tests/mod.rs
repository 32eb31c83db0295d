//! The core on a simulated network, where a seed decides every delay, drop and death.

mod actor;
mod links;
mod network;
mod race;
mod simulation;
mod updates;
mod violations;

/// `TELPHER_TEST_SEEDS=FIRST..END` runs other seeds than the usual ones.
fn for_each_seed(run: fn(u64)) {
    let seeds = std::env::var("TELPHER_TEST_SEEDS").unwrap_or_else(|_| "0..1000".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let result = std::panic::catch_unwind(|| run(seed));
        assert!(result.is_ok(), "replay it with TELPHER_TEST_SEEDS={seed}..{}", seed + 1);
    }
}
