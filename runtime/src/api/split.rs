//! Making communicators out of another.

use std::sync::Arc;

use telpher_datatype::ViewMut;

use super::Communicator;
use super::collectives::{Blocks, Collective};
use crate::Result;
use crate::driver::Boxed;
use crate::ops::shared::Shared;
use crate::protocol::{CollectiveArgs, CollectiveKind, Context, Core, Group, Member};

impl Communicator {
    /// Another communicator of the same ranks, whose messages and collectives never meet this one's.
    ///
    /// Give one to each library, and to each task whose collectives have no fixed order with another's. It is a
    /// collective. Dropping the last handle on the result frees it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let own = world.dup().await?;
    /// own.peer(own.rank())?.send(0, "private").await?;
    /// assert!(world.try_probe(0)?.is_none());
    /// tokio::try_join!(world.barrier(), own.barrier())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn dup(&self) -> Result<Self> {
        self.derive(CollectiveKind::Dup.into(), 0, 0, self.membership.host).await
    }

    /// Parts the ranks by `color`, and gives each a communicator of those with its own. They are numbered in
    /// the order of `key`, and then of their ranks here. Otherwise it is as [`dup`](Self::dup).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let row = world.split(world.rank() / 4, world.rank()).await?;
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn split(&self, color: usize, key: usize) -> Result<Self> {
        self.derive(CollectiveKind::Split.into(), color, key, self.membership.host).await
    }

    /// A [`split`](Self::split) into the ranks of each host, in their present order. Containers that have
    /// networks of their own count as hosts.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let host = world.split_by_host().await?;
    /// if host.rank() == 0 {
    ///     println!("this host has {} ranks", host.size());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn split_by_host(&self) -> Result<Self> {
        let host = self.membership.host;
        self.derive(CollectiveKind::SplitByHost.into(), host as usize, 0, host).await
    }

    pub(crate) fn derive(
        &self,
        terms: CollectiveArgs,
        color: usize,
        key: usize,
        host: u32,
    ) -> Boxed<'_, Result<Self>> {
        Box::pin(async move {
            let collective = Collective::start(self, terms)?;
            let result = collective.split(color, key, host).await;
            collective.finish(result)
        })
    }
}

/// The context of a communicator that is being made.
struct Choice<'a> {
    shared: &'a Shared,
    context: Context,
}

impl Drop for Choice<'_> {
    fn drop(&mut self) {
        self.shared.endpoint.tidy(|core| core.end_choice(self.context));
    }
}

impl Collective<'_> {
    /// A communicator of the same ranks.
    pub(super) fn dup(&self) -> Boxed<'_, Result<Communicator>> {
        Box::pin(self.split(0, 0, self.world.membership.host))
    }

    async fn split(&self, color: usize, key: usize, host: u32) -> Result<Communicator> {
        let Communicator { shared, membership, .. } = self.world;
        let (me, size) = (self.world.rank(), self.world.size());
        let choice = Choice { shared, context: shared.endpoint.with(Core::choose_context) };
        let context = choice.context;
        let mut wishes = vec![[0; 4]; size];
        wishes[me] = [color as u64, key as u64, context.0.into(), host.into()];
        let blocks = Blocks::equal(size, size_of_val(&wishes[me]));
        self.allgather(&mut ViewMut::from(&mut wishes), blocks).await?;

        let mut ranks: Vec<_> = (0..size).filter(|&rank| wishes[rank][0] == color as u64).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);
        let member = |&rank: &usize| Member {
            context: Context(wishes[rank][2] as u32),
            ..membership.group.member(rank)
        };
        let group = Arc::new(Group::new(ranks.iter().map(member).collect()));
        let hosts: Vec<_> = ranks.iter().map(|&rank| wishes[rank][3] as u32).collect();
        let rank = group.rank_of(shared.me).filter(|&rank| group.member(rank).context == context);
        let rank = rank.ok_or_else(|| self.disagreement(me, "was left out by another"))?;

        shared.endpoint.with(|core| core.open_scope(context, group.clone()));
        let communicator = Communicator::new(shared.clone(), group, rank, &hosts);
        // Nobody sends until everybody can receive. A rank that cannot yet would miss the news that this one has
        // dropped the communicator, so the news that fails its barrier goes first.
        self.barrier_or_give_up().await?;
        Ok(communicator)
    }
}
