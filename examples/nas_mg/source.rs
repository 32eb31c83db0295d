//! The right-hand side.
//!
//! The grid's points, in memory order, take the numbers of one random sequence. The ten with the
//! largest get +1, and the ten with the smallest -1. Each rank draws only the numbers of its block.

use std::iter::successors;

use telpher::{Communicator, Result};

use crate::field::{Block, Field};

const SEED: i64 = 314_159_265;
const MULTIPLIER: i64 = 5_i64.pow(13);
const CHARGES: usize = 10;

pub async fn right_hand_side(ranks: &Communicator, block: Block) -> Result<Field> {
    // No number comes twice, so these two pick exactly ten points each.
    let high = tenth_largest(ranks, numbers(block)).await?;
    let low = -tenth_largest(ranks, numbers(block).map(|number| -number)).await?;

    let mut v = Field::zeros(block);
    for (point, number) in block.points().zip(numbers(block)) {
        if number >= high {
            v[point] = 1.0;
        } else if number <= low {
            v[point] = -1.0;
        }
    }
    Ok(v)
}

/// The tenth largest of the `numbers` of all ranks. Each rank contributes its own ten largest.
async fn tenth_largest(ranks: &Communicator, numbers: impl Iterator<Item = i64>) -> Result<i64> {
    let mut largest = [i64::MIN; CHARGES];
    for number in numbers {
        if number > largest[0] {
            largest[0] = number;
            largest.sort_unstable();
        }
    }
    let mut candidates = vec![0; CHARGES * ranks.size()];
    ranks.allgather(&largest, &mut candidates).await?;
    candidates.sort_unstable();
    Ok(candidates[candidates.len() - CHARGES])
}

/// The number of each point of `block`, jumping ahead to the start of every row.
fn numbers(block: Block) -> impl Iterator<Item = i64> {
    block.rows().flat_map(move |[z, y, x]| {
        let first = nth((z * block.n + y) * block.n + x + 1);
        successors(Some(first), |&number| Some(times(number, MULTIPLIER))).take(block.shape()[2])
    })
}

/// `SEED` times `MULTIPLIER` to the power of `k`, by repeated squaring.
fn nth(mut k: usize) -> i64 {
    let (mut number, mut factor) = (SEED, MULTIPLIER);
    while k > 0 {
        if k % 2 == 1 {
            number = times(number, factor);
        }
        (k, factor) = (k / 2, times(factor, factor));
    }
    number
}

/// The product modulo 2⁴⁶.
fn times(a: i64, b: i64) -> i64 {
    a.wrapping_mul(b) & ((1 << 46) - 1)
}
