//! Barriers and short allreduces among ranks that share cores.
//!
//! There the cost lies in how often a rank must be scheduled, and not in the number of steps. Recursive doubling needs
//! every rank in every step. A pass up and down a wide tree needs most ranks only once.

use arrayvec::ArrayVec;

use super::{Collective, Combiner, Side, Subgroup};
use crate::Result;
use crate::driver::Boxed;

/// The fan-in of the tree. A parent receives this many messages in about the time of one context switch.
const FAN_IN: usize = 16;

/// The most results of its children that a parent holds at once.
const DEPTH: usize = FAN_IN.ilog2() as usize + 1;

impl Collective<'_> {
    /// Whether `group` is better served by a wide tree. All its ranks agree on that.
    #[inline]
    pub fn is_oversubscribed(&self, group: Subgroup<'_>) -> bool {
        group.size > 2 && self.comm.shared.is_oversubscribed.get().is_some()
    }

    /// Combines `values`, and gives every rank the result. Without a combiner it is a barrier.
    ///
    /// The result has the same bits as that of recursive doubling, since the same pairs are combined in the same order.
    pub fn allreduce_by_wide_tree<'a>(
        &'a self,
        group: Subgroup<'a>,
        combiner: Option<&'a Combiner<'_>>,
        values: &'a mut [u8],
    ) -> Boxed<'a, Result<()>> {
        Box::pin(async move {
            let (tree, len) = (WideTree::new(group), values.len());
            // `stack` has the partial results that are not yet in `values`. `weights` has the weight of `values` and of
            // each of those results, and two neighbours of equal weight are combined.
            let mut stack = self.scratch(len * DEPTH)?;
            let mut weights =
                ArrayVec::<usize, { DEPTH + 1 }>::from_iter([tree.weight(group.me, 1)]);
            let mut gap = 1;
            while tree.is_parent(gap) {
                for child in tree.children(gap) {
                    let top = (weights.len() - 1) * len;
                    self.receive(group.rank(child), &mut stack[top..top + len], 0..len).await?;
                    weights.push(tree.weight(child, gap));
                    while let [ref below @ .., lower, higher] = weights[..]
                        && lower == higher
                    {
                        let (rest, top) = stack.split_at_mut(below.len() * len);
                        let start = rest.len().saturating_sub(len);
                        let into = if below.is_empty() { &mut *values } else { &mut rest[start..] };
                        if let Some(combiner) = combiner {
                            combiner.combine(into, &top[..len], Side::Higher).await;
                        }
                        weights.truncate(below.len());
                        weights.push(lower + higher);
                    }
                }
                gap *= FAN_IN;
            }
            if group.me != 0 {
                let parent = group.rank(tree.parent(gap));
                self.sendrecv((parent, values), (parent, &mut stack[..len])).await?;
                values.copy_from_slice(&stack[..len]);
            }
            while gap > 1 {
                gap /= FAN_IN;
                for child in tree.children(gap) {
                    self.send(group.rank(child), &*values, 0..len).await?;
                }
            }
            Ok(())
        })
    }
}

/// One member's view of the tree. As in recursive doubling, the members are mapped to a power of two of *leaves*, and
/// each of the first `pairs` leaves holds two members. At the level `gap`, a parent joins leaves that are `gap` apart.
#[derive(Clone, Copy)]
struct WideTree {
    me: usize,
    leaf: usize,
    leaves: usize,
    pairs: usize,
}

impl WideTree {
    fn new(Subgroup { me, size, .. }: Subgroup<'_>) -> Self {
        let leaves = 1 << size.ilog2();
        let pairs = size - leaves;
        Self { me, leaf: me - pairs.min(me.div_ceil(2)), leaves, pairs }
    }

    fn first_in(self, leaf: usize) -> usize {
        leaf + self.pairs.min(leaf)
    }

    fn is_parent(self, gap: usize) -> bool {
        let is_first = self.me == self.first_in(self.leaf);
        gap < self.leaves && is_first && self.leaf.is_multiple_of(gap * FAN_IN)
    }

    fn parent(self, gap: usize) -> usize {
        self.first_in(self.leaf - self.leaf % (gap * FAN_IN))
    }

    fn children(self, gap: usize) -> impl Iterator<Item = usize> {
        let end = self.leaves.min(self.leaf + gap * FAN_IN);
        let all = if gap == 1 { self.me + 1..self.first_in(end) } else { self.leaf + gap..end };
        all.step_by(gap).map(move |child| if gap == 1 { child } else { self.first_in(child) })
    }

    /// How many half leaves the result of `member` stands for at the level `gap`.
    fn weight(self, member: usize, gap: usize) -> usize {
        if gap == 1 && member < 2 * self.pairs { 1 } else { 2 * gap }
    }
}
