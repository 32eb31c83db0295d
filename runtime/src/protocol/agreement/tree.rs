//! The tree of an agreement: a binomial tree over the indices, from which those that have gone are cut out.
//!
//! Its edges join ranks that are a power of two apart, as those of a barrier do, so most have a link already. A rank's
//! parent is its nearest ancestor that has not gone. The *root* is the lowest index that has not gone, and is the parent
//! of the ranks that have no ancestor left.

use std::collections::BTreeSet;
use std::iter::successors;

/// One rank's place in the tree, as far as it knows who has gone.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub parent: Option<u32>,
    pub children: Vec<u32>,
}

impl Place {
    pub fn new(me: u32, size: u32, gone: &BTreeSet<u32>) -> Self {
        let mut lower = ancestors(me).chain(0..me);
        let parent = lower.find(|index| !gone.contains(index));
        let mut below: Vec<_> = children(me, size).collect();
        // Index 0 is the ancestor of all. A root that is another index finds the orphans below it.
        below.extend((parent.is_none() && me != 0).then_some(0));
        let mut live = Vec::new();
        while let Some(index) = below.pop() {
            if gone.contains(&index) {
                below.extend(children(index, size));
            } else if index != me {
                live.push(index);
            }
        }
        Self { parent, children: live }
    }

    pub fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.parent.into_iter().chain(self.children.iter().copied())
    }
}

/// The ancestors of `index` in the whole tree, the nearest first.
pub(super) fn ancestors(index: u32) -> impl Iterator<Item = u32> {
    successors(Some(index), |&index| index.checked_sub(1).map(|below| index & below)).skip(1)
}

fn children(index: u32, size: u32) -> impl Iterator<Item = u32> {
    (0..index.trailing_zeros()).map(move |bit| index + (1 << bit)).take_while(move |&it| it < size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_survivor_but_the_lowest_is_the_child_of_its_parent_and_of_no_other() {
        for (size, mask) in (1..=9).flat_map(|size| (0..1 << size).map(move |mask| (size, mask))) {
            let (gone, live): (BTreeSet<u32>, _) = (0..size).partition(|it| mask >> it & 1 == 1);
            let place = |index| Place::new(index, size, &gone);
            for &index in &live {
                let parents = live.iter().flat_map(|&other| {
                    place(other).children.into_iter().filter(|&it| it == index).map(move |_| other)
                });
                assert_eq!(Vec::from_iter(parents), place(index).parent.as_slice());
                assert_eq!(place(index).parent.is_none(), live.first() == Some(&index));
            }
        }
    }
}
