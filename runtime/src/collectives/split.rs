//! Making a communicator out of another. Each rank reserves a context of its own for it, and an allgather tells the
//! others.

use std::sync::Arc;

use scopeguard::defer;
use telpher_datatype::ViewMut;

use super::{Blocks, Collective, Comm};
use crate::Result;
use crate::driver::Boxed;
use crate::protocol::{CollectiveKind, ContextId, Core, Group, Member};

impl Comm {
    /// A communicator of the ranks with the same `color`, ordered by `key`. This rank claims to be on `host`.
    pub fn split(
        &self,
        kind: CollectiveKind,
        color: usize,
        key: usize,
        host: u32,
    ) -> Boxed<'_, Result<Self>> {
        Box::pin(async move {
            let collective = Collective::start(self, kind)?;
            let result = collective.split(color, key, host).await;
            collective.finish(result)
        })
    }
}

impl Collective<'_> {
    /// A communicator of the same ranks.
    pub(super) fn dup(&self) -> Boxed<'_, Result<Comm>> {
        Box::pin(self.split(0, 0, self.comm.state.host))
    }

    pub(super) async fn split(&self, color: usize, key: usize, host: u32) -> Result<Comm> {
        let Comm { shared, state, .. } = self.comm;
        let (me, size) = (self.comm.rank(), self.comm.size());
        let context = shared.endpoint.with(Core::reserve_context);
        defer!(shared.endpoint.with_unless_forked(|core| core.end_reservation(context)));
        let mut entries = vec![[0; 4]; size];
        entries[me] = [color as u64, key as u64, context.0.into(), host.into()];
        let blocks = &Blocks::Equal(size_of_val(&entries[me]));
        self.allgather(&mut ViewMut::from(&mut entries), blocks).await?;

        let mut ranks: Vec<_> =
            (0..size).filter(|&rank| entries[rank][0] == color as u64).collect();
        ranks.sort_by_key(|&rank| entries[rank][1]);
        let member = |&rank: &usize| Member {
            context: ContextId(entries[rank][2] as u32),
            ..state.group.member(rank)
        };
        let group = Group::new(ranks.iter().map(member).collect()).made_by(self.tag.name());
        let is_plan = self.tag.kind() == Some(CollectiveKind::HaloPlan);
        let group = Arc::new(if is_plan { group.part_of(state.group.id) } else { group });
        let hosts: Vec<_> = ranks.iter().map(|&rank| entries[rank][3] as u32).collect();
        let rank = group.rank_of(shared.me).filter(|&rank| group.member(rank).context == context);
        let rank = rank.ok_or_else(|| self.disagreement(me, "was left out by another"))?;

        shared.endpoint.with(|core| core.open_communicator(context, group.clone()));
        let comm = Comm::new(shared.clone(), group, rank, &hosts);
        // No rank may send until every rank can receive. A rank that cannot receive yet would miss the notice that this
        // rank has dropped the new communicator, so the abort that fails that rank's barrier must go first.
        self.barrier_or_abort().await?;
        Ok(comm)
    }
}
