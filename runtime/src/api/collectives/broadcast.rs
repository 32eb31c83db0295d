//! Broadcast: down a tree if short, along a pipelined chain if very long, and else by scatter and allgather.

use std::ops::Range;

use telpher_datatype::ViewMut;

use super::Collective;
use super::blocks::Blocks;
use super::buffers::elements;
use super::team::{Order, Team};
use super::tree::Tree;
use crate::driver::Outline;
use crate::protocol::{CollectiveArgs, CollectiveKind};
use crate::{Communicator, Result};

/// Up to this, a message takes about as long as the extra steps of scattering it would.
const SHORT: usize = 64 << 10;

/// What a link of a chain passes on at a time: long enough to hide the round trips of its rendezvous.
pub(super) const LINK: usize = 256 << 10;

impl Communicator {
    /// Copies `values` from the rank `root` to every other.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut chosen, mut copy) = ([0.1, 1e-6], [0.0; 2]);
    /// tokio::try_join!(ranks[0].broadcast(0, &mut chosen), ranks[1].broadcast(0, &mut copy))?;
    /// assert_eq!(copy, chosen);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn broadcast<'a>(
        &'a self,
        root: usize,
        values: impl Into<ViewMut<'a>>,
    ) -> impl Future<Output = Result<()>> + Send {
        broadcast(self, root, values.into()).into_future()
    }
}

#[inline(never)]
fn broadcast(
    world: &Communicator,
    root: usize,
    mut values: ViewMut<'_>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let terms = CollectiveArgs { root, len: values.len(), ..CollectiveKind::Broadcast.into() };
        let collective = Collective::start(world, terms)?.of(elements(&values.as_view()));
        let result = collective.broadcast(root, &mut values).await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    async fn broadcast(&self, root: usize, values: &mut ViewMut<'_>) -> Result<()> {
        self.world.member(root)?;
        let all = 0..values.len();
        let Some(hosts) = self.hosts(Order::Any).filter(|_| all.len() > SHORT) else {
            let (team, root) = self.by_host(Order::Any, root);
            return self.broadcast_in(team, root, values, all).await;
        };
        self.hand_over(root, hosts.leader_of(root), &mut *values, all.clone()).await?;
        if let Some(leaders) = hosts.leaders() {
            self.broadcast_in(leaders, hosts.host_of(root), values, all.clone()).await?;
        }
        self.broadcast_in(hosts.local(), 0, values, all).await
    }

    /// Broadcasts a run of `values` from the place `root`.
    pub(super) async fn broadcast_in(
        &self,
        team: Team<'_>,
        root: usize,
        values: &mut ViewMut<'_>,
        run: Range<usize>,
    ) -> Result<()> {
        let is_whole = run.len() <= SHORT || team.size <= 2;
        if !is_whole && run.len() / LINK >= team.size {
            return self.pass_along(team, root, values, run).await;
        }
        let blocks = Blocks::shares(run.clone(), 1, team.size);
        let part = |places| if is_whole { run.clone() } else { blocks.run(places) };
        let tree = Tree::new(team, root);
        if let Some(parent) = tree.parent {
            self.receive(parent, &mut *values, part(tree.places.clone())).await?;
        }
        for subtree in tree.subtrees() {
            self.send(team.rank(subtree.start), &*values, part(subtree)).await?;
        }
        if is_whole { Ok(()) } else { self.allgather_in(team, values, blocks).await }
    }

    /// Each rank takes one piece from the rank before it, while it gives the last to the rank after it.
    async fn pass_along(
        &self,
        team: Team<'_>,
        root: usize,
        values: &mut ViewMut<'_>,
        run: Range<usize>,
    ) -> Result<()> {
        let before = (team.me != root).then(|| team.rank(team.before(1)));
        let after = (team.after(1) != root).then(|| team.rank(team.after(1)));
        let count = run.len().div_ceil(LINK);
        let pieces = Blocks::shares(run, 1, count);
        let piece = |index: usize| (index < count).then(|| pieces.get(index).into());
        for step in 0..=count {
            let to = after.zip(step.checked_sub(1).and_then(piece));
            self.exchange(&mut *values, to, before.zip(piece(step))).await?;
        }
        Ok(())
    }
}
