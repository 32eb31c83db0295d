//! Broadcast: down a tree if short, along a pipelined chain if very long, and otherwise by scatter and allgather.

use std::ops::Range;

use telpher_datatype::ViewMut;

use super::{Blocks, Collective, Comm, RankOrder, Subgroup, Tree, elements};
use crate::Result;
use crate::driver::Outline;
use crate::protocol::{CollectiveArgs, CollectiveKind};

/// Up to this length, sending the whole message takes no longer than the extra steps of scattering it would.
const SHORT: usize = 64 << 10;

/// How much each rank of a chain forwards at a time: enough to hide the round trips of a rendezvous.
pub(super) const CHAIN_SEGMENT: usize = 256 << 10;

#[inline(never)]
pub(super) fn broadcast(
    comm: &Comm,
    root: usize,
    mut values: ViewMut<'_>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let args = CollectiveArgs { root, len: values.len(), ..CollectiveKind::Broadcast.into() };
        let collective = Collective::start(comm, args)?.with_elements(elements(&values.as_view()));
        let result = collective.broadcast(root, &mut values).await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    async fn broadcast(&self, root: usize, values: &mut ViewMut<'_>) -> Result<()> {
        self.comm.member(root)?;
        let all = 0..values.len();
        let Some(hosts) = self.hosts(RankOrder::Any).filter(|_| all.len() > SHORT) else {
            let (group, root) = self.by_host(RankOrder::Any, root);
            return self.broadcast_in(group, root, values, all).await;
        };
        self.forward(root, hosts.leader_of(root), &mut *values, all.clone()).await?;
        if let Some(leaders) = hosts.leaders() {
            self.broadcast_in(leaders, hosts.host_of(root), values, all.clone()).await?;
        }
        self.broadcast_in(hosts.local(), 0, values, all).await
    }

    /// Broadcasts a range of `values` from the index `root`.
    pub async fn broadcast_in(
        &self,
        group: Subgroup<'_>,
        root: usize,
        values: &mut ViewMut<'_>,
        run: Range<usize>,
    ) -> Result<()> {
        let is_whole = run.len() <= SHORT || group.size <= 2;
        if !is_whole && run.len() / CHAIN_SEGMENT >= group.size {
            return self.broadcast_by_chain(group, root, values, run).await;
        }
        let blocks = &Blocks::shares(run.clone(), 1, group.size);
        let part = |indices| if is_whole { run.clone() } else { blocks.run(indices) };
        let tree = Tree::new(group, root);
        if let Some(parent) = tree.parent {
            self.receive(parent, &mut *values, part(tree.indices.clone())).await?;
        }
        for subtree in tree.subtrees() {
            self.send(group.rank(subtree.start), &*values, part(subtree)).await?;
        }
        if is_whole { Ok(()) } else { self.allgather_in(group, values, blocks).await }
    }

    /// Each rank receives a segment from the rank before it, while it sends the previous segment to the rank after it.
    async fn broadcast_by_chain(
        &self,
        group: Subgroup<'_>,
        root: usize,
        values: &mut ViewMut<'_>,
        run: Range<usize>,
    ) -> Result<()> {
        let before = (group.me != root).then(|| group.rank(group.before(1)));
        let after = (group.after(1) != root).then(|| group.rank(group.after(1)));
        let count = run.len().div_ceil(CHAIN_SEGMENT);
        let pieces = Blocks::shares(run, 1, count);
        let piece = |index: usize| (index < count).then(|| pieces.get(index).into());
        for step in 0..=count {
            let to = after.zip(step.checked_sub(1).and_then(piece));
            self.exchange(&mut *values, to, before.zip(piece(step))).await?;
        }
        Ok(())
    }
}
