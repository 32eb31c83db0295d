//! A tree over a team, for any root.
//!
//! The root holds all places. Whoever holds several cuts them in two, keeps the part that it is in, and
//! gives the other to that part's first place. Cuts fall between hosts for as long as they can. So each
//! host is entered once, the depth is logarithmic, and every subtree has consecutive places, which keeps
//! a reduction in order.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::team::Team;

pub(super) struct Tree {
    /// A rank.
    pub parent: Option<usize>,
    /// The places of this rank and all below it.
    pub places: Range<usize>,
    /// Those of each child. There is one cut for each halving of the hosts, and of a host's ranks.
    subtrees: ArrayVec<Range<u32>, 64>,
}

impl Tree {
    pub fn new(team: Team<'_>, root: usize) -> Self {
        let mut tree = Self { parent: None, places: 0..team.size, subtrees: ArrayVec::new() };
        let (mut held, mut holder) = (0..team.size, root);
        while held.len() > 1 {
            let cut = cut(team.seams, &held);
            let (low, high) = (held.start..cut, cut..held.end);
            let (kept, given) = if holder < cut { (low, high) } else { (high, low) };
            if given.contains(&team.me) {
                (tree.parent, tree.places) = (Some(team.rank(holder)), given.clone());
                (holder, held) = (given.start, given);
                continue;
            } else if holder == team.me {
                tree.subtrees.push(given.start as u32..given.end as u32);
            }
            held = kept;
        }
        tree
    }

    /// The places of each child's subtree, the farthest first. The child has the first of them.
    pub fn subtrees(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
        self.subtrees.iter().map(widen)
    }
}

fn widen(places: &Range<u32>) -> Range<usize> {
    places.start as usize..places.end as usize
}

fn cut(seams: &[u32], places: &Range<usize>) -> usize {
    let seams = &seams[seams.partition_point(|&seam| seam as usize <= places.start)..];
    let seams = &seams[..seams.partition_point(|&seam| (seam as usize) < places.end)];
    let middle = places.start + places.len().div_ceil(2);
    seams.get(seams.len() / 2).map_or(middle, |&seam| seam as usize)
}
