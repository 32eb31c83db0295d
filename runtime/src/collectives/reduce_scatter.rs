//! The two algorithms of reduce-scatter. In both, each rank sends every block but its own once.

use super::{Blocks, Collective, Duplex, FusedReduction, PartialResult, RankOrder, Side, Subgroup};
use crate::Result;

impl Collective<'_> {
    /// Leaves this rank's block of the result at that block's position in `values`.
    pub async fn reduce_scatter(
        &self,
        mut partial: PartialResult<'_>,
        blocks: &Blocks,
    ) -> Result<()> {
        let (everyone, len) = (self.everyone(), partial.values.len());
        if partial.combiner.kernel.is_none() && partial.combiner.is_short(len, everyone) {
            return self.allreduce(partial).await;
        }
        let Some(hosts) = self.hosts(RankOrder::ByRank) else {
            return self.reduce_scatter_in(everyone, &mut partial, blocks).await;
        };
        let local = hosts.local();
        self.reduce_in(local, 0, &mut partial).await?;
        if let Some(leaders) = hosts.leaders() {
            self.reduce_scatter_in(leaders, &mut partial, &hosts.merge(blocks)).await?;
        }
        let run = blocks.run(local.rank(0)..local.rank(0) + local.size);
        self.broadcast_in(local, 0, &mut partial.values.into(), run).await
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), with a block for each index of `group`. It consumes the input.
    ///
    /// In each of about log₂ p rounds, a rank passes on the farther half of the blocks that it still has. That changes
    /// the order of the ranks, so it needs an operation that commutes.
    pub async fn reduce_scatter_in(
        &self,
        group: Subgroup<'_>,
        partial: &mut PartialResult<'_>,
        blocks: &Blocks,
    ) -> Result<()> {
        let Some(kernel) = partial.combiner.kernel else {
            return self.reduce_scatter_in_rank_order(group, partial, blocks).await;
        };
        // The first round neither sends this block nor combines anything into it.
        if group.size % 2 == 1 {
            partial.fill(blocks.get(group.after(group.size / 2))).await;
        }
        for distances in group.halvings() {
            let (to, from) = (group.after(distances.start), group.before(distances.start));
            let from = (group.rank(from), blocks.around(group, 0..distances.len()));
            let to = (group.rank(to), blocks.around(group, distances));
            let fused = FusedReduction::new(kernel, partial.input.take(), partial.values);
            self.exchange(fused, Some(to), Some(from)).await?;
        }
        partial.input = None;
        Ok(())
    }

    /// A rank receives from each other rank, going downwards round the ring. So each block is combined in front of one
    /// of two results: that of the ranks up to this one, or that of the ranks above it.
    async fn reduce_scatter_in_rank_order(
        &self,
        group: Subgroup<'_>,
        partial: &mut PartialResult<'_>,
        blocks: &Blocks,
    ) -> Result<()> {
        let (combiner, own) = (partial.combiner, blocks.get(group.me));
        partial.fill(own.clone()).await;
        let (mut theirs, mut above) = (self.scratch(own.len())?, self.scratch(own.len())?);
        for distance in 1..group.size {
            let (to, from) = (group.after(distance), group.before(distance));
            let halves = [(to, blocks.get(to)), (from, 0..own.len())];
            let [sent, received] = halves.map(|(index, run)| Some((group.rank(index), run.into())));
            self.exchange(Duplex(partial.input(), &mut theirs[..]), sent, received).await?;
            if from < group.me {
                combiner.combine(&mut partial.values[own.clone()], &theirs, Side::Lower).await;
            } else if from + 1 < group.size {
                combiner.combine(&mut above, &theirs, Side::Lower).await;
            } else {
                std::mem::swap(&mut above, &mut theirs);
            }
        }
        if group.me + 1 < group.size {
            combiner.combine(&mut partial.values[own], &above, Side::Higher).await;
        }
        partial.input = None;
        Ok(())
    }
}
