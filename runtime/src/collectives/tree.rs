//! A tree over a subgroup, for any root.
//!
//! The root starts with all indices. A rank that holds several splits them in two, keeps the half that it is in, and
//! gives the other half to that half's first index. Splits fall between hosts for as long as they can. So each host is
//! entered once, the depth is logarithmic, and every subtree has consecutive indices, which keeps a reduction in rank
//! order.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Subgroup;

pub(super) struct Tree {
    /// The parent's rank, and not its index.
    pub parent: Option<usize>,
    /// The indices of this rank and all below it.
    pub indices: Range<usize>,
    /// The indices under each child. There is one split for each halving of the hosts, and of a host's ranks.
    subtrees: ArrayVec<Range<u32>, 64>,
}

impl Tree {
    pub fn new(group: Subgroup<'_>, root: usize) -> Self {
        let mut tree = Self { parent: None, indices: 0..group.size, subtrees: ArrayVec::new() };
        for (holder, given) in Self::splits(group, root) {
            if given.start == group.me {
                (tree.parent, tree.indices) = (Some(group.rank(holder)), given);
            } else if holder == group.me {
                tree.subtrees.push(given.start as u32..given.end as u32);
            }
        }
        tree
    }

    /// The splits on the way from the root to this rank: the index that gives a half away, and that half.
    #[inline(always)]
    pub fn splits(group: Subgroup<'_>, root: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (mut held, mut holder) = (0..group.size, root);
        std::iter::from_fn(move || {
            let split = (held.len() > 1).then(|| split_point(group.host_starts, &held))?;
            let (low, high, giver) = (held.start..split, split..held.end, holder);
            let (kept, given) = if holder < split { (low, high) } else { (high, low) };
            (holder, held) = if given.contains(&group.me) {
                (given.start, given.clone())
            } else {
                (holder, kept)
            };
            Some((giver, given))
        })
    }

    /// The indices of each child's subtree, the farthest first. The child is at the start of its range.
    pub fn subtrees(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
        self.subtrees.iter().map(|range| range.start as usize..range.end as usize)
    }
}

#[inline(always)]
fn split_point(host_starts: &[u32], indices: &Range<usize>) -> usize {
    let host_starts =
        &host_starts[host_starts.partition_point(|&start| start as usize <= indices.start)..];
    let host_starts =
        &host_starts[..host_starts.partition_point(|&start| (start as usize) < indices.end)];
    let middle = indices.start + indices.len().div_ceil(2);
    host_starts.get(host_starts.len() / 2).map_or(middle, |&start| start as usize)
}
