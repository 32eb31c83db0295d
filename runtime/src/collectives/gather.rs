//! Gather and scatter. Short blocks go through a tree as [packed blocks](super::packed_blocks), long ones directly.

use super::{BlockFormat, Buffers, Collective, Comm, Partition, Parts, RankOrder, Tree};
use crate::Result;
use crate::driver::{Outline, pause_after_copying};
use crate::protocol::{CollectiveArgs, CollectiveKind};

/// A tree copies a block about log₂ p times, and saves the root one message. At this length the two costs are equal.
const FORMAT: BlockFormat = BlockFormat { short: 2 << 10 };

#[inline(never)]
pub(crate) fn gather_or_scatter(
    comm: &Comm,
    kind: CollectiveKind,
    root: usize,
    mut buffers: Buffers<'_>,
    partition: Partition<'_>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let gathers = matches!(kind, CollectiveKind::Gather | CollectiveKind::GatherVarying);
        let is_root = comm.rank() == root;
        // The buffer that other ranks' bytes come from or go to.
        let used = if gathers == is_root { buffers.into.as_view() } else { buffers.input() };
        let elements = if is_root { partition } else { Partition::WHOLE }.elements(&used);
        let collective = Collective::start(comm, CollectiveArgs { root, ..kind.into() })?
            .with_elements(elements);
        let result = async {
            comm.member(root)?;
            let (size, whole) = (comm.size(), Partition::WHOLE);
            if is_root && buffers.data.is_some() {
                let partitions = if gathers { [whole, partition] } else { [partition, whole] };
                collective.check_elements(&buffers, partitions)?;
            }
            if gathers {
                let parts =
                    is_root.then(|| collective.split_output(&mut buffers.into, partition, size));
                collective.gather(root, &mut buffers, parts.transpose()?.as_ref()).await
            } else {
                let split = || collective.split_input(("data", &buffers.input()), partition, size);
                let parts = is_root.then(split).transpose()?;
                collective.scatter(root, &mut buffers, parts.as_ref()).await
            }
        };
        let result = result.await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    /// Only the root has `blocks`.
    async fn gather(
        &self,
        root: usize,
        buffers: &mut Buffers<'_>,
        blocks: Option<&Parts<'_>>,
    ) -> Result<()> {
        if let (Some(blocks), Some(data)) = (blocks, &buffers.data) {
            self.check_own(data.len(), blocks.run(root).len())?;
            blocks.copy_in(data, 0..data.len(), &mut buffers.into, root).await;
        }
        let (group, root_index) = self.by_host(RankOrder::Any, root);
        let (tree, mut packed) = (Tree::new(group, root_index), Vec::new());
        for subtree in tree.subtrees().rev() {
            let from = (group.rank(subtree.start), &mut packed);
            let is_below = |index| subtree.contains(&index);
            self.exchange_packed(FORMAT, None, from, subtree.len(), is_below).await?;
        }

        let (None, Some(blocks)) = (tree.parent, blocks) else {
            let (data, parent) = (buffers.input(), tree.parent.unwrap_or(root));
            let block = 0..data.len();
            FORMAT.write(&mut packed, group.me, (&data, self.tag.elements), block.clone());
            self.send(parent, &packed[..], 0..packed.len()).await?;
            if FORMAT.is_long(&block) {
                self.send(root, &data, block).await?;
            }
            return Ok(());
        };
        for entry in FORMAT.read(&packed) {
            let rank = group.rank(entry.key);
            let (mut into, run) = (blocks.view_mut(&mut buffers.into, rank), blocks.run(rank));
            self.deliver(rank, entry, &mut into, run.clone()).await?;
            if FORMAT.is_long(&run) {
                self.receive(rank, into, run).await?;
            }
        }
        Ok(())
    }

    /// Only the root has `blocks`.
    async fn scatter(
        &self,
        root: usize,
        buffers: &mut Buffers<'_>,
        blocks: Option<&Parts<'_>>,
    ) -> Result<()> {
        let (group, root_index) = self.by_host(RankOrder::Any, root);
        let (tree, mut packed) = (Tree::new(group, root_index), Vec::new());
        if let Some(parent) = tree.parent {
            let (count, is_below) = (tree.indices.len(), |index| tree.indices.contains(&index));
            self.exchange_packed(FORMAT, None, (parent, &mut packed), count, is_below).await?;
        } else if let Some(blocks) = blocks {
            if buffers.data.is_some() {
                self.check_own(blocks.run(root).len(), buffers.into.len())?;
            }
            let data = buffers.input();
            for index in (0..group.size).filter(|&index| index != group.me) {
                let rank = group.rank(index);
                let (view, block) = (blocks.view(&data, rank), blocks.run(rank));
                FORMAT.write(&mut packed, index, (&view, self.tag.elements), block.clone());
                pause_after_copying(block.len().min(FORMAT.short)).await;
            }
        }
        // Packed blocks are in index order, so those of a subtree are contiguous.
        for subtree in tree.subtrees() {
            let end = |index| -> usize {
                FORMAT.read(&packed).take_while(|r| r.key < index).map(|r| r.bytes.len()).sum()
            };
            let run = end(subtree.start)..end(subtree.end);
            self.send(group.rank(subtree.start), &packed[..], run).await?;
        }

        let Some(blocks) = blocks else {
            let all = 0..buffers.into.len();
            let own = FORMAT.read(&packed).find(|entry| entry.key == group.me);
            let own = own.ok_or_else(|| self.disagreement(root, "sent no block for this rank"))?;
            self.deliver(root, own, &mut buffers.into, all.clone()).await?;
            if FORMAT.is_long(&all) {
                self.receive(root, &mut buffers.into, all).await?;
            }
            return Ok(());
        };
        for rank in (1..group.size).map(|distance| group.rank(group.after(distance))) {
            if FORMAT.is_long(&blocks.run(rank)) {
                self.send(rank, blocks.view(&buffers.input(), rank), blocks.run(rank)).await?;
            }
        }
        if let Some(data) = &buffers.data {
            blocks.copy_out(data, root, &mut buffers.into, 0).await;
        }
        Ok(())
    }
}
