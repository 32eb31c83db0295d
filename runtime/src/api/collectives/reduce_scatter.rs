//! The algorithms of reduce-scatter. In both, each rank sends every block but its own once.

use telpher_datatype::Reduction;

use super::Collective;
use super::blocks::Blocks;
use super::combine::sealed::Side;
use super::combine::{Combiner, Fused};
use super::memory::Apart;
use super::reduce::Partial;
use super::team::{Order, Team};
use crate::Result;

impl Collective<'_> {
    /// Leaves this rank's block of the result in its place in `values`.
    pub(super) async fn reduce_scatter(
        &self,
        how: &Combiner<'_>,
        mut partial: Partial<'_>,
    ) -> Result<()> {
        let (everyone, len) = (self.everyone(), partial.values.len());
        let blocks = Blocks::equal(everyone.size, len / everyone.size);
        if how.kernel.is_none() && how.is_short(len, everyone) {
            return self.allreduce(how, partial).await;
        }
        let Some(hosts) = self.hosts(Order::ByRank) else {
            return self.reduce_scatter_in(everyone, how, &mut partial, blocks).await;
        };
        let local = hosts.local();
        self.reduce_in(local, 0, how, &mut partial).await?;
        if let Some(leaders) = hosts.leaders() {
            let starts = hosts.starts(blocks);
            self.reduce_scatter_in(leaders, how, &mut partial, Blocks::Listed(&starts)).await?;
        }
        let run = blocks.run(local.rank(0)..local.rank(0) + local.size);
        self.broadcast_in(local, 0, &mut partial.values.into(), run).await
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), with a block for each place. It uses the input up.
    pub(super) async fn reduce_scatter_in(
        &self,
        team: Team<'_>,
        how: &Combiner<'_>,
        partial: &mut Partial<'_>,
        blocks: Blocks<'_>,
    ) -> Result<()> {
        match how.kernel {
            Some(kernel) => self.halve(team, kernel, partial, blocks).await?,
            None => self.collect_in_order(team, how, partial, blocks).await?,
        }
        partial.input = None;
        Ok(())
    }

    /// In each of about log₂ p rounds, a rank passes on the farther half of the blocks that it still has.
    async fn halve(
        &self,
        team: Team<'_>,
        kernel: Reduction,
        partial: &mut Partial<'_>,
        blocks: Blocks<'_>,
    ) -> Result<()> {
        // The first round neither sends this block nor combines anything into it.
        if team.size % 2 == 1 {
            partial.fill(blocks.get(team.after(team.size / 2))).await;
        }
        for distances in team.halvings() {
            let (to, from) = (team.after(distances.start), team.before(distances.start));
            let from = (team.rank(from), blocks.around(team, 0..distances.len()));
            let to = (team.rank(to), blocks.around(team, distances));
            let fused = Fused::new(kernel, partial.input.take(), partial.values);
            self.exchange(fused, Some(to), Some(from)).await?;
        }
        Ok(())
    }

    /// A rank hears from each other in turn, downwards round the ring. So what comes goes in front of one of two
    /// results, that of the ranks up to its own and that of those above.
    async fn collect_in_order(
        &self,
        team: Team<'_>,
        how: &Combiner<'_>,
        partial: &mut Partial<'_>,
        blocks: Blocks<'_>,
    ) -> Result<()> {
        let own = blocks.get(team.me);
        partial.fill(own.clone()).await;
        let (mut theirs, mut above) = (self.scratch(own.len())?, self.scratch(own.len())?);
        for distance in 1..team.size {
            let (to, from) = (team.after(distance), team.before(distance));
            let legs = [(to, blocks.get(to)), (from, 0..own.len())];
            let [sent, received] = legs.map(|(place, run)| Some((team.rank(place), run.into())));
            self.exchange(Apart(partial.input(), &mut theirs[..]), sent, received).await?;
            if from < team.me {
                how.combine(&mut partial.values[own.clone()], &theirs, Side::Lower).await;
            } else if from + 1 < team.size {
                how.combine(&mut above, &theirs, Side::Lower).await;
            } else {
                std::mem::swap(&mut above, &mut theirs);
            }
        }
        if team.me + 1 < team.size {
            how.combine(&mut partial.values[own], &above, Side::Higher).await;
        }
        Ok(())
    }
}
