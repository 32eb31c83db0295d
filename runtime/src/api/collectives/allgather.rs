//! Allgather, on a circulant schedule: in about log₂ p steps each rank receives every other's block once,
//! which is the least of both for any p.

use telpher_datatype::{Element, ViewMut};

use super::Collective;
use super::blocks::{Blocks, Cut, digest};
use super::buffers::{Buffers, elements};
use super::memory::copy;
use super::team::{Order, Team};
#[cfg(doc)]
use crate::InPlace;
use crate::driver::Outline;
use crate::protocol::{CollectiveArgs, CollectiveKind};
use crate::{Communicator, Result};
use crate::{Input, ValuesMut};

impl Communicator {
    /// Fills `into` with the `data` of every rank, in rank order.
    ///
    /// [`InPlace`], this rank's block is in its place in `into` already.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut pids = vec![0; world.size()];
    /// world.allgather(&[std::process::id()], &mut pids).await?;
    /// assert_eq!(pids[world.rank()], std::process::id());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn allgather<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        allgather(self, Buffers::new(data, into), Cut::equal::<T>()).into_future()
    }

    /// As [`allgather`](Self::allgather), where rank `r` has `counts[r]` values. They add up to `into`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let found = vec![2.5; world.rank() + 1];
    /// let mut counts = vec![0; world.size()];
    /// world.allgather(&[found.len()], &mut counts).await?;
    ///
    /// let mut all = vec![0.0; counts.iter().sum()];
    /// world.allgather_varying(&found, &mut all, &counts).await?;
    /// # assert_eq!(all, [2.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "allgatherv")]
    pub fn allgather_varying<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
        counts: &'a [usize],
    ) -> impl Future<Output = Result<()>> + Send {
        allgather(self, Buffers::new(data, into), Cut::counts::<T>(counts)).into_future()
    }
}

#[inline(never)]
fn allgather(
    world: &Communicator,
    mut buffers: Buffers<'_>,
    cut: Cut<'_>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let terms = match cut {
            Cut::Equal(_) => {
                CollectiveArgs { len: buffers.into.len(), ..CollectiveKind::Allgather.into() }
            }
            Cut::Counts(counts, unit) => {
                let len = digest(counts.iter().map(|count| count.wrapping_mul(unit)));
                CollectiveArgs { len, ..CollectiveKind::AllgatherVarying.into() }
            }
        };
        let collective = Collective::start(world, terms)?.of(elements(&buffers.into.as_view()));
        let result = async {
            let starts = &mut Vec::new();
            let blocks = collective.cut(("into", buffers.into.len()), cut, starts)?;
            if let Some(data) = &buffers.data {
                let own = blocks.get(world.rank());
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
    /// Gives every rank all blocks of `values`, in which each has its own.
    pub(in crate::api) async fn allgather(
        &self,
        values: &mut ViewMut<'_>,
        blocks: Blocks<'_>,
    ) -> Result<()> {
        let Some(hosts) = self.hosts(Order::ByRank) else {
            return self.allgather_in(self.everyone(), values, blocks).await;
        };
        let (local, all) = (hosts.local(), 0..values.len());
        let starts: Vec<_> =
            (0..=local.size).map(|place| blocks.start(local.rank(0) + place)).collect();
        self.allgather_in(local, values, Blocks::Listed(&starts)).await?;
        if let Some(leaders) = hosts.leaders() {
            let starts = hosts.starts(blocks);
            self.allgather_in(leaders, values, Blocks::Listed(&starts)).await?;
        }
        self.broadcast_in(local, 0, values, all).await
    }

    /// As [`allgather`](Self::allgather), with a block for each place.
    pub(super) async fn allgather_in(
        &self,
        team: Team<'_>,
        values: &mut ViewMut<'_>,
        blocks: Blocks<'_>,
    ) -> Result<()> {
        for distances in team.halvings().rev() {
            let (to, from) = (team.before(distances.start), team.after(distances.start));
            let to = (team.rank(to), blocks.around(team, 0..distances.len()));
            let from = (team.rank(from), blocks.around(team, distances));
            self.exchange(&mut *values, Some(to), Some(from)).await?;
        }
        Ok(())
    }
}
