//! The algorithms of reduce and allreduce.
//!
//! Short vectors go whole, in log₂ p steps. Long ones are [reduced and scattered](super::reduce_scatter) and
//! then collected, so that each rank sends less than twice their length. No result depends on timing.

use std::ops::Range;

use telpher_datatype::ViewMut;

use super::Collective;
use super::blocks::Blocks;
use super::combine::Combiner;
use super::combine::sealed::Side;
use super::memory::copy;
use super::team::{Order, Team};
use super::tree::Tree;
use crate::Result;

/// Up to this, twice the steps would cost more than moving the whole vector in each.
pub(super) const SHORT: usize = 16 << 10;

/// The least block that pays for a step of its own, which a reduction in rank order takes for each.
const LEAST_ORDERED_BLOCK: usize = 4 << 10;

/// A rank's share in a reduction.
pub(super) struct Partial<'a> {
    /// Its input, for as long as `values` does not hold that.
    pub input: Option<&'a [u8]>,
    /// Where results are made.
    pub values: &'a mut [u8],
}

impl Partial<'_> {
    /// The input, wherever it is.
    pub fn input(&self) -> &[u8] {
        self.input.unwrap_or(self.values)
    }

    /// Brings a run of the input into `values`.
    pub async fn fill(&mut self, run: Range<usize>) {
        if let Some(input) = self.input {
            copy(input, run.clone(), &mut *self.values, run.start).await;
        }
    }

    /// Brings all of the input into `values`.
    pub async fn settle(&mut self) {
        self.fill(0..self.values.len()).await;
        self.input = None;
    }
}

impl Combiner<'_> {
    pub(super) fn is_short(&self, len: usize, team: Team<'_>) -> bool {
        len <= SHORT || self.order() == Order::ByRank && len / team.size < LEAST_ORDERED_BLOCK
    }

    fn blocks(&self, len: usize, team: Team<'_>) -> Blocks<'static> {
        Blocks::shares(0..len, self.unit, team.size)
    }
}

impl Collective<'_> {
    pub(super) async fn allreduce(
        &self,
        how: &Combiner<'_>,
        mut partial: Partial<'_>,
    ) -> Result<()> {
        let Some(hosts) = self.hosts(how.order()) else {
            return self.allreduce_in(self.everyone(), how, &mut partial).await;
        };
        self.reduce_in(hosts.local(), 0, how, &mut partial).await?;
        if let Some(leaders) = hosts.leaders() {
            self.allreduce_in(leaders, how, &mut partial).await?;
        }
        let all = 0..partial.values.len();
        self.broadcast_in(hosts.local(), 0, &mut partial.values.into(), all).await
    }

    pub(super) async fn reduce(
        &self,
        root: usize,
        how: &Combiner<'_>,
        mut partial: Partial<'_>,
    ) -> Result<()> {
        let all = 0..partial.values.len();
        let Some(hosts) = self.hosts(how.order()).filter(|_| all.len() > SHORT) else {
            let (team, root) = self.by_host(how.order(), root);
            return self.reduce_in(team, root, how, &mut partial).await;
        };
        self.reduce_in(hosts.local(), 0, how, &mut partial).await?;
        if let Some(leaders) = hosts.leaders() {
            self.reduce_in(leaders, hosts.host_of(root), how, &mut partial).await?;
        }
        self.hand_over(hosts.leader_of(root), root, partial.values, all).await
    }

    pub(super) async fn allreduce_in(
        &self,
        team: Team<'_>,
        how: &Combiner<'_>,
        partial: &mut Partial<'_>,
    ) -> Result<()> {
        let len = partial.values.len();
        if how.is_short(len, team) {
            partial.settle().await;
            return self.allreduce_by_doubling(team, how, partial.values).await;
        }
        let blocks = how.blocks(len, team);
        self.reduce_scatter_in(team, how, partial, blocks).await?;
        self.allgather_in(team, &mut ViewMut::from(&mut *partial.values), blocks).await
    }

    /// In step `k`, each rank swaps its result so far with the one whose place differs in bit `k`. If the size
    /// is no power of two, the first few pairs act as one. Ranks that share cores use a funnel instead.
    #[inline]
    pub(super) async fn allreduce_by_doubling(
        &self,
        team: Team<'_>,
        how: &Combiner<'_>,
        values: &mut [u8],
    ) -> Result<()> {
        if self.is_crowded(team) {
            return self.funnel(team, Some(how), values).await;
        }
        let (steps, all) = (team.size.ilog2(), 0..values.len());
        let pairs = team.size - (1 << steps);
        let partner = (team.me < 2 * pairs).then(|| team.rank(team.me ^ 1));
        if let Some(partner) = partner.filter(|_| team.me % 2 == 1) {
            self.send(partner, &*values, all.clone()).await?;
            return self.receive(partner, values, all).await;
        }
        let mut theirs = self.scratch(values.len())?;
        if let Some(partner) = partner {
            self.receive(partner, &mut theirs[..], all.clone()).await?;
            how.combine(values, &theirs, Side::Higher).await;
        }
        let me = team.me - pairs.min(team.me / 2);
        for other in (0..steps).map(|step| me ^ 1 << step) {
            let rank = team.rank(other + pairs.min(other));
            if let Some(rest) = self.start_swap((rank, values), (rank, &mut theirs)) {
                rest.await?;
            }
            let side = if other < me { Side::Lower } else { Side::Higher };
            match values.len() {
                ..=SHORT => how.combine_now(values, &theirs, side),
                _ => how.combine(values, &theirs, side).await,
            }
        }
        match partner {
            Some(partner) => self.send(partner, &*values, all).await,
            None => Ok(()),
        }
    }

    /// Leaves the result in the `values` of the place `root`.
    pub(super) async fn reduce_in(
        &self,
        team: Team<'_>,
        root: usize,
        how: &Combiner<'_>,
        partial: &mut Partial<'_>,
    ) -> Result<()> {
        let (tree, all) = (Tree::new(team, root), 0..partial.values.len());
        let mut sent = all.clone();
        if !how.is_short(all.len(), team) {
            let blocks = how.blocks(all.len(), team);
            self.reduce_scatter_in(team, how, partial, blocks).await?;
            for subtree in tree.subtrees().rev() {
                let child = team.rank(subtree.start);
                self.receive(child, &mut *partial.values, blocks.run(subtree)).await?;
            }
            sent = blocks.run(tree.places.clone());
        } else if tree.parent.is_none() || tree.places.len() > 1 {
            partial.settle().await;
            let mut theirs = self.scratch(all.len())?;
            for child in tree.subtrees().rev().map(|subtree| subtree.start) {
                self.receive(team.rank(child), &mut theirs[..], all.clone()).await?;
                let side = if child < team.me { Side::Lower } else { Side::Higher };
                how.combine(partial.values, &theirs, side).await;
            }
        }
        match tree.parent {
            Some(parent) => self.send(parent, partial.input(), sent).await,
            None => Ok(()),
        }
    }
}
