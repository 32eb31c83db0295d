//! The barrier, by dissemination: in step `k` each rank signals the rank that is `2^k` after it.

use scopeguard::ScopeGuard;

use super::{Collective, Comm, Hosts, Ranges, RankOrder, Subgroup, Tree};
use crate::Result;
use crate::driver::Outline;
use crate::protocol::CollectiveKind;

#[inline(never)]
pub(crate) fn barrier(comm: &Comm) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let collective = Collective::start(comm, CollectiveKind::Barrier)?;
        let group = collective.everyone();
        if collective.hosts(RankOrder::Any).is_some() || collective.is_oversubscribed(group) {
            let result = collective.barrier().await;
            return collective.finish(result);
        }
        // `disseminate`, inlined by hand to save two levels of futures.
        for (to, from) in group.dissemination() {
            let result = match collective.start_sendrecv((to, &[]), (from, &mut [])) {
                Some(rest) => rest.await,
                None => continue,
            };
            if result.is_err() {
                return collective.finish(result);
            }
        }
        collective.finish(Ok(()))
    })
}

impl Collective<'_> {
    #[inline]
    pub async fn barrier(&self) -> Result<()> {
        let group = self.everyone();
        match self.hosts(RankOrder::Any) {
            Some(hosts) => Box::pin(self.barrier_by_host(hosts)).await,
            None if self.is_oversubscribed(group) => {
                self.allreduce_by_wide_tree(group, None, &mut []).await
            }
            None => self.disseminate(group).await,
        }
    }

    /// A barrier that aborts the collective if it fails or is dropped, before any other local of the caller is dropped.
    pub async fn barrier_or_abort(&self) -> Result<()> {
        let abort = scopeguard::guard((), |()| self.abort());
        self.barrier().await.map_err(|error| self.fail(error))?;
        ScopeGuard::into_inner(abort);
        Ok(())
    }

    #[inline]
    async fn disseminate(&self, group: Subgroup<'_>) -> Result<()> {
        for (to, from) in group.dissemination() {
            self.sendrecv((to, &[]), (from, &mut [])).await?;
        }
        Ok(())
    }

    async fn barrier_by_host(&self, hosts: &Hosts) -> Result<()> {
        let local = hosts.local();
        let tree = Tree::new(local, 0);
        for subtree in tree.subtrees().rev() {
            self.receive(local.rank(subtree.start), &mut [][..], Ranges::default()).await?;
        }
        if let Some(parent) = tree.parent {
            self.sendrecv((parent, &[]), (parent, &mut [])).await?;
        } else if let Some(leaders) = hosts.leaders() {
            self.disseminate(leaders).await?;
        }
        for subtree in tree.subtrees() {
            self.send(local.rank(subtree.start), &[][..], Ranges::default()).await?;
        }
        Ok(())
    }

    /// A barrier that fails unless all ranks name the same `subject`. Returns the lowest world rank that was not ready,
    /// if any.
    pub async fn all_ready(&self, subject: u64, is_ready: bool) -> Result<Option<usize>> {
        let mut lowest = if is_ready { u64::MAX } else { self.comm.shared.me.0.into() };
        for (to, from) in self.everyone().dissemination() {
            let (ours, mut theirs) = ([subject, lowest].map(u64::to_le_bytes), [[0; 8]; 2]);
            self.sendrecv((to, ours.as_flattened()), (from, theirs.as_flattened_mut())).await?;
            if theirs[0] != ours[0] {
                let cause = format!("is in the `{}` of another window", self.tag.name());
                return Err(self.disagreement(from, cause));
            }
            lowest = lowest.min(u64::from_le_bytes(theirs[1]));
        }
        Ok((lowest != u64::MAX).then_some(lowest as usize))
    }
}
