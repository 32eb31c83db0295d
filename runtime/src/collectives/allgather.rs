//! Allgather, on a circulant schedule. In about log₂ p steps each rank receives every other rank's block once, which is
//! the fewest steps and the fewest bytes for any p.

use telpher_datatype::ViewMut;

use super::{
    Blocks, Buffers, Collective, Comm, Partition, RankOrder, Subgroup, copy, digest, elements,
};
use crate::Result;
use crate::driver::Outline;
use crate::protocol::{CollectiveArgs, CollectiveKind};

#[inline(never)]
pub(crate) fn allgather(
    comm: &Comm,
    mut buffers: Buffers<'_>,
    partition: Partition<'_>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let (kind, len) = match partition {
            Partition::Equal(_) => (CollectiveKind::Allgather, buffers.into.len()),
            Partition::Counts(counts, unit) => {
                let lens = counts.iter().map(|count| count.wrapping_mul(unit));
                (CollectiveKind::AllgatherVarying, digest(lens))
            }
        };
        let args = CollectiveArgs { len, ..kind.into() };
        let collective =
            Collective::start(comm, args)?.with_elements(elements(&buffers.into.as_view()));
        let result = async {
            let blocks = &collective.partition("into", buffers.into.len(), partition)?;
            if let Some(data) = &buffers.data {
                let own = blocks.get(comm.rank());
                collective.check_own(&buffers, data.len(), own.len())?;
                copy(data, 0..data.len(), &mut buffers.into, own.start).await;
            }
            collective.allgather(&mut buffers.into, blocks).await
        };
        let result = result.await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    /// Gives every rank all blocks of `values`. Each rank starts with its own block there.
    pub async fn allgather(&self, values: &mut ViewMut<'_>, blocks: &Blocks) -> Result<()> {
        let Some(hosts) = self.hosts(RankOrder::ByRank) else {
            return self.allgather_in(self.everyone(), values, blocks).await;
        };
        let (local, all) = (hosts.local(), 0..values.len());
        let starts = (0..=local.size).map(|index| blocks.start(local.rank(0) + index));
        self.allgather_in(local, values, &Blocks::Listed(starts.collect())).await?;
        if let Some(leaders) = hosts.leaders() {
            self.allgather_in(leaders, values, &hosts.merge(blocks)).await?;
        }
        self.broadcast_in(local, 0, values, all).await
    }

    /// As [`allgather`](Self::allgather), with a block for each index of `group`.
    pub async fn allgather_in(
        &self,
        group: Subgroup<'_>,
        values: &mut ViewMut<'_>,
        blocks: &Blocks,
    ) -> Result<()> {
        for distances in group.halvings().rev() {
            let (to, from) = (group.before(distances.start), group.after(distances.start));
            let to = (group.rank(to), blocks.around(group, 0..distances.len()));
            let from = (group.rank(from), blocks.around(group, distances));
            self.exchange(&mut *values, Some(to), Some(from)).await?;
        }
        Ok(())
    }
}
