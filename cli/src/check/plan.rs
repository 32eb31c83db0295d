//! The lengths that a check tries.

use super::operation::Operation;
use super::payload::mix;

/// The longest message: many frames, but few enough that a window and two pool buffers of this
/// length fit a small locked-memory limit. It shrinks as the number of pairs grows.
pub fn longest(ranks: usize) -> usize {
    ((4 << 20) / ranks.max(4)).max(96 << 10) + 3
}

/// A pass is one run through all operations. Pass 0 tries boundary lengths, and later passes random ones.
/// All ranks get the same lengths.
pub fn lengths(pass: u64, operation: Operation, ranks: usize) -> Vec<usize> {
    let around = |edge: usize| [edge - 1, edge, edge + 1];
    // These have a block for each rank.
    let has_blocks = matches!(operation, Operation::Gathers | Operation::Alltoall);
    let longest = if has_blocks { (longest(ranks) / ranks).max(16 << 10) } else { longest(ranks) };
    match (pass, operation) {
        (_, Operation::Atomics | Operation::Counters | Operation::Barrier) => vec![8],
        // This gives lengths on both sides of the eager limit and the frame size, whatever they are.
        (0, Operation::Send) => {
            (0..=16).flat_map(|power| around(1 << power)).chain([longest]).collect()
        }
        (0, _) => {
            let edges = [8 << 10, 64 << 10].into_iter().filter(|&edge| edge < longest);
            [0, 1, 24, 1000].into_iter().chain(edges.flat_map(around)).chain([longest]).collect()
        }
        _ => (0..8)
            .map(|nth| mix(pass << 16 | (operation as u64) << 8 | nth) as usize)
            .map(|random| (random >> 8) % (longest >> (random % 14)))
            .collect(),
    }
}
