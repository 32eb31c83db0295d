//! Times the engine beside a loop written by hand for each layout, with every length and stride known to the compiler.
//!
//! `cargo bench -p telpher-datatype [-- FILTER]`. Each column is our time over the hand-written loop's, in the same
//! run.

mod layouts;
mod reductions;

use std::time::{Duration, Instant};

/// Trials alternate between the contenders, so that noise on the machine affects all of them alike.
const TRIALS: usize = 15;
const TRIAL: Duration = Duration::from_micros(300);

/// The median time in nanoseconds of `step(i)`, for each of `contenders` values of `i`.
fn median_times(contenders: usize, mut step: impl FnMut(usize)) -> Vec<f64> {
    let mut time = |i, steps: u32| {
        step(i);
        let start = Instant::now();
        (0..steps).for_each(|_| step(i));
        start.elapsed().as_secs_f64() * 1e9 / f64::from(steps)
    };
    let steps = (TRIAL.as_nanos() as f64 / time(0, 3)).ceil() as u32;
    let trials: Vec<Vec<_>> =
        (0..TRIALS).map(|_| (0..contenders).map(|i| time(i, steps)).collect()).collect();
    let median = |i| {
        let mut times: Vec<_> = trials.iter().map(|trial: &Vec<f64>| trial[i]).collect();
        *times.select_nth_unstable_by(TRIALS / 2, f64::total_cmp).1
    };
    (0..contenders).map(median).collect()
}

struct Table {
    filter: String,
}

impl Table {
    fn heading(&self, title: &str, columns: &[String]) {
        let columns = String::from_iter(columns.iter().map(|name| format!("{name:>12}")));
        println!("\n{title:40}{:>12}{columns}", "by hand, ns");
    }

    fn wants(&self, name: &str) -> bool {
        name.contains(&self.filter)
    }

    /// Times `step` with each of `variants`, and prints its ratio to `step(None)`, which is the hand-written loop.
    fn row<V: Copy>(&self, name: &str, variants: &[V], mut step: impl FnMut(Option<V>)) {
        let variant = |i: usize| i.checked_sub(1).map(|i| variants[i]);
        let times = median_times(1 + variants.len(), |i| step(variant(i)));
        let ratios =
            String::from_iter(times[1..].iter().map(|time| format!("{:12.2}", time / times[0])));
        println!("{name:40}{:12.0}{ratios}", times[0]);
    }
}

/// Returns `len` page-aligned bytes. The alignment of a large allocation otherwise differs between programs.
fn aligned(storage: &mut Vec<u8>, len: usize) -> &mut [u8] {
    *storage = vec![1; len + 4096];
    let start = storage.as_ptr().align_offset(4096);
    &mut storage[start..][..len]
}

fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let table = Table { filter: filter.unwrap_or_default() };
    layouts::run(&table);
    reductions::run(&table);
}
