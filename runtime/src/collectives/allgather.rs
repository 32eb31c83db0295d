//! Allgather, on a circulant schedule. In about log₂ p steps each rank receives every other rank's block once, which is
//! the fewest steps and the fewest bytes for any p.

use std::ops::Range;

use telpher_datatype::ViewMut;

use super::{
    Blocks, Buffers, Collective, Comm, Partition, Parts, Ranges, RankOrder, Subgroup, digest,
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
            _ => (CollectiveKind::AllgatherVarying, digest(partition.lengths())),
        };
        let (args, elements) =
            (CollectiveArgs { len, ..kind.into() }, partition.elements(&buffers.into.as_view()));
        let collective = Collective::start(comm, args)?.with_elements(elements);
        let result = async {
            let me = comm.rank();
            let parts = &collective.split_output(&mut buffers.into, partition, comm.size())?;
            if let Some(data) = &buffers.data {
                collective.check_elements(&buffers, [Partition::WHOLE, partition])?;
                collective.check_own(data.len(), parts.run(me).len())?;
                parts.copy_in(data, 0..data.len(), &mut buffers.into, me).await;
            }
            match parts {
                Parts::Consecutive(blocks) => collective.allgather(&mut buffers.into, blocks).await,
                _ => Box::pin(collective.allgather_staged(&mut buffers.into, parts)).await,
            }
        };
        let result = result.await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    /// Each message holds several blocks, so blocks that are not consecutive are gathered elsewhere first.
    async fn allgather_staged(&self, into: &mut ViewMut<'_>, parts: &Parts<'_>) -> Result<()> {
        let (me, size) = (self.comm.rank(), self.comm.size());
        let blocks = &parts.packed(size);
        let mut staging = self.scratch(blocks.start(size))?;
        parts.copy_out(&into.as_view(), me, &mut staging[..], blocks.start(me)).await;
        self.allgather(&mut ViewMut::from(&mut staging[..]), blocks).await?;
        for rank in (0..size).filter(|&rank| rank != me) {
            parts.copy_in(&staging[..], blocks.get(rank), into, rank).await;
        }
        Ok(())
    }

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
            let [to, from] = edges(group, blocks, distances);
            self.exchange(&mut *values, Some(to), Some(from)).await?;
        }
        Ok(())
    }
}

/// The rank that one step sends to and the rank that it receives from, each with its blocks.
#[inline(always)]
pub(super) fn edges(
    group: Subgroup<'_>,
    blocks: &Blocks,
    distances: Range<usize>,
) -> [(usize, Ranges); 2] {
    let (to, from) = (group.before(distances.start), group.after(distances.start));
    [
        (group.rank(to), blocks.around(group, 0..distances.len())),
        (group.rank(from), blocks.around(group, distances)),
    ]
}
