//! The problem that `heat` and `recovery` solve: a sine wave that diffuses on a periodic grid.
//!
//! Axes are numbered z, y, x throughout, so the last varies fastest.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};

/// The number of periods of the wave along each axis.
const PERIODS: [f64; 3] = [3.0, 2.0, 1.0];

/// The value at `point` before the first step, on a grid with `n` points along each axis.
pub fn initial(n: usize, point: [usize; 3]) -> f64 {
    let phase = |axis: usize| TAU * PERIODS[axis] * (point[axis] % n) as f64 / n as f64;
    phase(2).sin() * phase(1).sin() * phase(0).sin()
}

/// Compares the `whole` grid with the exact solution after `steps`, and prints its root mean square.
pub fn check(n: usize, steps: u64, whole: &[f64]) -> Result<()> {
    // The wave is an eigenvector of the stencil, so each step multiplies it by the eigenvalue.
    let around: f64 = PERIODS.iter().map(|k| 2.0 * (TAU * k / n as f64).cos()).sum();
    let decay = (1.0 + (around - 6.0) / 8.0).powf(steps as f64);
    let exact = points([n; 3]).map(|point| decay * initial(n, point));
    let errors = whole.iter().zip(exact).map(|(u, exact)| (u - exact).abs());
    let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
    println!("at most {error:.1e} from the exact decay");
    ensure!(error < 1e-12, "the result is wrong");
    let mean_square = whole.iter().map(|u| u * u).sum::<f64>() / whole.len() as f64;
    println!("rms {:?}", mean_square.sqrt());
    Ok(())
}

/// Every point of a box, in the order of memory.
pub fn points([depth, rows, row]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..depth).flat_map(move |z| (0..rows).flat_map(move |y| (0..row).map(move |x| [z, y, x])))
}
