//! The barrier, by dissemination: in step `k` each rank signals the one `2^k` places after it.

use super::Collective;
use super::memory::AccessDescriptor;
use super::team::{Order, Team};
use super::tree::Tree;
#[cfg(doc)]
use crate::Error;
use crate::driver::Outline;
use crate::protocol::CollectiveKind;
use crate::{Communicator, Result};

impl Communicator {
    /// Waits until every rank has entered the barrier.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// tokio::try_join!(ranks[0].barrier(), ranks[1].barrier())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// These hold for every collective. After any of them, the communicator's later collectives fail on every rank.
    /// - [`Error::PeerLost`] if a member has died, and [`Error::PeerClosed`] if one has closed without taking part.
    /// - [`Error::Collective`] if ranks disagree on the operation, root, length or type.
    /// - [`Error::Arguments`] or [`Error::NoSuchRank`] if this rank's own arguments do not fit.
    /// - [`Error::CollectiveAbandoned`] if another rank has given up.
    ///
    /// # Cancel safety
    /// Not cancel safe. Once a collective is dropped midway, the communicator's later ones fail on every
    /// rank with [`Error::CollectiveAbandoned`]. Its messages and windows go on working, as do other
    /// communicators.
    #[inline]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send {
        barrier(self).into_future()
    }
}

#[inline(never)]
fn barrier(world: &Communicator) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let collective = Collective::start(world, CollectiveKind::Barrier)?;
        let team = collective.everyone();
        if collective.hosts(Order::Any).is_some() || collective.is_crowded(team) {
            let result = collective.barrier().await;
            return collective.finish(result);
        }
        // As `disseminate`, without the two futures on the way there.
        for (to, from) in team.dissemination() {
            let result = match collective.start_swap((to, &[]), (from, &mut [])) {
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
    pub(in crate::api) async fn barrier(&self) -> Result<()> {
        let team = self.everyone();
        match self.hosts(Order::Any) {
            Some(hosts) => Box::pin(self.barrier_by_host(hosts.local(), hosts.leaders())).await,
            None if self.is_crowded(team) => self.funnel(team, None, &mut []).await,
            None => self.disseminate(team).await,
        }
    }

    /// A barrier that, unless it is passed, breaks the collective before anything else of the caller's is dropped.
    pub(in crate::api) async fn barrier_or_give_up(&self) -> Result<()> {
        struct Unpassed<'a>(&'a Collective<'a>);

        impl Drop for Unpassed<'_> {
            fn drop(&mut self) {
                self.0.give_up();
            }
        }

        let unpassed = Unpassed(self);
        self.barrier().await.map_err(|error| self.fail(error))?;
        std::mem::forget(unpassed);
        Ok(())
    }

    #[inline]
    async fn disseminate(&self, team: Team<'_>) -> Result<()> {
        for (to, from) in team.dissemination() {
            self.swap((to, &[]), (from, &mut [])).await?;
        }
        Ok(())
    }

    async fn barrier_by_host(&self, local: Team<'_>, leaders: Option<Team<'_>>) -> Result<()> {
        let tree = Tree::new(local, 0);
        for subtree in tree.subtrees().rev() {
            self.receive(local.rank(subtree.start), &mut [][..], AccessDescriptor::default())
                .await?;
        }
        if let Some(parent) = tree.parent {
            self.swap((parent, &[]), (parent, &mut [])).await?;
        } else if let Some(leaders) = leaders {
            self.disseminate(leaders).await?;
        }
        for subtree in tree.subtrees() {
            self.send(local.rank(subtree.start), &[][..], AccessDescriptor::default()).await?;
        }
        Ok(())
    }

    /// A barrier that only ranks with the same `subject` pass. Returns the lowest world rank that was not
    /// ready, if any.
    pub(in crate::api) async fn agree(
        &self,
        subject: u64,
        is_ready: bool,
    ) -> Result<Option<usize>> {
        let mut lowest = if is_ready { u64::MAX } else { self.world.shared.me.0.into() };
        for (to, from) in self.everyone().dissemination() {
            let (ours, mut theirs) = ([subject, lowest].map(u64::to_le_bytes), [[0; 8]; 2]);
            self.swap((to, ours.as_flattened()), (from, theirs.as_flattened_mut())).await?;
            if theirs[0] != ours[0] {
                let cause = format!("is in the `{}` of another window", self.stamp.name());
                return Err(self.disagreement(from, cause));
            }
            lowest = lowest.min(u64::from_le_bytes(theirs[1]));
        }
        Ok((lowest != u64::MAX).then_some(lowest as usize))
    }
}
