//! The algorithms of reduce and allreduce.
//!
//! Short vectors go whole, in log₂ p steps. Long ones are [reduced and scattered](super::reduce_scatter) and
//! then collected, so that each rank sends less than twice their length. No result depends on timing.

use std::ops::Range;

use telpher_datatype::ViewMut;

use super::{Blocks, Collective, Combiner, RankOrder, Side, Subgroup, Tree, copy};
use crate::Result;

/// Up to this length, doubling the number of steps would cost more than moving the whole vector in each step.
pub(super) const SHORT: usize = 16 << 10;

/// The smallest block that is worth a step of its own. A reduction in rank order takes one step for each block.
const MIN_ORDERED_BLOCK: usize = 4 << 10;

/// A rank's input to a reduction, and its result so far.
pub(super) struct PartialResult<'a> {
    pub combiner: &'a Combiner<'a>,
    /// The input, until it has been copied into `values`.
    pub input: Option<&'a [u8]>,
    pub values: &'a mut [u8],
}

impl PartialResult<'_> {
    pub fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.values)
    }

    /// Copies a range of the input into `values`.
    pub async fn fill(&mut self, run: Range<usize>) {
        if let Some(input) = self.input {
            copy(input, run.clone(), &mut *self.values, run.start).await;
        }
    }

    /// Copies all of the input into `values`.
    pub async fn fill_all(&mut self) {
        self.fill(0..self.values.len()).await;
        self.input = None;
    }
}

impl Combiner<'_> {
    pub fn is_short(&self, len: usize, group: Subgroup<'_>) -> bool {
        len <= SHORT || self.order() == RankOrder::ByRank && len / group.size < MIN_ORDERED_BLOCK
    }
}

impl Collective<'_> {
    pub async fn allreduce(&self, mut partial: PartialResult<'_>) -> Result<()> {
        let Some(hosts) = self.hosts(partial.combiner.order()) else {
            return self.allreduce_in(self.everyone(), &mut partial).await;
        };
        self.reduce_in(hosts.local(), 0, &mut partial).await?;
        if let Some(leaders) = hosts.leaders() {
            self.allreduce_in(leaders, &mut partial).await?;
        }
        let all = 0..partial.values.len();
        self.broadcast_in(hosts.local(), 0, &mut partial.values.into(), all).await
    }

    pub async fn reduce(&self, root: usize, mut partial: PartialResult<'_>) -> Result<()> {
        let all = 0..partial.values.len();
        let Some(hosts) = self.hosts(partial.combiner.order()).filter(|_| all.len() > SHORT) else {
            let (group, root) = self.by_host(partial.combiner.order(), root);
            return self.reduce_in(group, root, &mut partial).await;
        };
        self.reduce_in(hosts.local(), 0, &mut partial).await?;
        if let Some(leaders) = hosts.leaders() {
            self.reduce_in(leaders, hosts.host_of(root), &mut partial).await?;
        }
        self.forward(hosts.leader_of(root), root, partial.values, all).await
    }

    pub async fn allreduce_in(
        &self,
        group: Subgroup<'_>,
        partial: &mut PartialResult<'_>,
    ) -> Result<()> {
        let (combiner, len) = (partial.combiner, partial.values.len());
        if combiner.is_short(len, group) {
            partial.fill_all().await;
            return self.allreduce_by_doubling(group, combiner, partial.values).await;
        }
        let blocks = &Blocks::shares(0..len, combiner.unit, group.size);
        self.reduce_scatter_in(group, partial, blocks).await?;
        self.allgather_in(group, &mut ViewMut::from(&mut *partial.values), blocks).await
    }

    /// In step `k`, each rank exchanges its result with the rank whose index differs in bit `k`. If the size is not
    /// a power of two, the first few pairs each act as one rank. Ranks that share cores use a wide tree instead.
    #[inline]
    pub async fn allreduce_by_doubling(
        &self,
        group: Subgroup<'_>,
        combiner: &Combiner<'_>,
        values: &mut [u8],
    ) -> Result<()> {
        if self.is_oversubscribed(group) {
            return self.allreduce_by_wide_tree(group, Some(combiner), values).await;
        }
        let (steps, all) = (group.size.ilog2(), 0..values.len());
        let pairs = group.size - (1 << steps);
        let partner = (group.me < 2 * pairs).then(|| group.rank(group.me ^ 1));
        if let Some(partner) = partner.filter(|_| group.me % 2 == 1) {
            self.send(partner, &*values, all.clone()).await?;
            return self.receive(partner, values, all).await;
        }
        let mut theirs = self.scratch(values.len())?;
        if let Some(partner) = partner {
            self.receive(partner, &mut theirs[..], all.clone()).await?;
            combiner.combine(values, &theirs, Side::Higher).await;
        }
        let me = group.me - pairs.min(group.me / 2);
        for other in (0..steps).map(|step| me ^ 1 << step) {
            let rank = group.rank(other + pairs.min(other));
            if let Some(rest) = self.start_sendrecv((rank, values), (rank, &mut theirs)) {
                rest.await?;
            }
            let side = if other < me { Side::Lower } else { Side::Higher };
            match values.len() {
                ..=SHORT => combiner.combine_now(values, &theirs, side),
                _ => combiner.combine(values, &theirs, side).await,
            }
        }
        match partner {
            Some(partner) => self.send(partner, &*values, all).await,
            None => Ok(()),
        }
    }

    /// Leaves the result in the `values` of the rank at index `root`.
    pub async fn reduce_in(
        &self,
        group: Subgroup<'_>,
        root: usize,
        partial: &mut PartialResult<'_>,
    ) -> Result<()> {
        let (tree, all) = (Tree::new(group, root), 0..partial.values.len());
        let (combiner, mut sent) = (partial.combiner, all.clone());
        if !combiner.is_short(all.len(), group) {
            let blocks = &Blocks::shares(all.clone(), combiner.unit, group.size);
            self.reduce_scatter_in(group, partial, blocks).await?;
            for subtree in tree.subtrees().rev() {
                let child = group.rank(subtree.start);
                self.receive(child, &mut *partial.values, blocks.run(subtree)).await?;
            }
            sent = blocks.run(tree.indices.clone());
        } else if tree.parent.is_none() || tree.indices.len() > 1 {
            partial.fill_all().await;
            let mut theirs = self.scratch(all.len())?;
            for child in tree.subtrees().rev().map(|subtree| subtree.start) {
                self.receive(group.rank(child), &mut theirs[..], all.clone()).await?;
                let side = if child < group.me { Side::Lower } else { Side::Higher };
                combiner.combine(partial.values, &theirs, side).await;
            }
        }
        match tree.parent {
            Some(parent) => self.send(parent, partial.input(), sent).await,
            None => Ok(()),
        }
    }
}
