//! Alltoall. Short blocks go by Bruck's algorithm as [records](super::records), and long ones pair by pair.
//!
//! A record's label is the distance that it has to travel. In step `k` it moves `2^k` ranks on, if that bit
//! of its label is set. So a rank with few long blocks needs links to few others.

use telpher_datatype::{Element, View, ViewMut};

use super::Collective;
use super::blocks::{Blocks, Cut};
use super::buffers::{Buffers, elements};
use super::memory::{Apart, copy};
use super::records::Format;
#[cfg(doc)]
use crate::InPlace;
use crate::driver::{Outline, pause_after_copying};
use crate::protocol::CollectiveKind;
use crate::{Communicator, Result};
use crate::{Input, ValuesMut};

/// A record is copied twice in each of log₂ p steps, where a block on its own costs one message.
const RECORDS: Format = Format { short: 256 };

impl Communicator {
    /// Cuts `data` and `into` into equal blocks, one for each rank. Block `r` of `data` goes to rank `r`, and
    /// block `r` of `into` comes from it.
    ///
    /// [`InPlace`], it works on a copy of `into`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut left, mut right) = ([0; 2], [0; 2]);
    /// tokio::try_join!(ranks[0].alltoall(&[1, 2], &mut left), ranks[1].alltoall(&[3, 4], &mut right))?;
    /// assert_eq!((left, right), ([1, 3], [2, 4]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn alltoall<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        alltoall(self, CollectiveKind::Alltoall, Buffers::new(data, into), [Cut::equal::<T>(); 2])
            .into_future()
    }

    /// As [`alltoall`](Self::alltoall), where `data_counts[r]` values go to rank `r`, and `into_counts[r]` come
    /// from it. They add up to `data` and `into`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let leaving: Vec<Vec<f32>> = (0..world.size()).map(|rank| vec![0.5; rank + 1]).collect();
    /// let sent: Vec<_> = leaving.iter().map(Vec::len).collect();
    /// let mut received = vec![0; world.size()];
    /// world.alltoall(&sent, &mut received).await?;
    ///
    /// let mut arriving = vec![0.0; received.iter().sum()];
    /// world.alltoall_varying(&leaving.concat(), &sent, &mut arriving, &received).await?;
    /// # assert_eq!(arriving, [0.5]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "alltoallv")]
    pub fn alltoall_varying<'a, T: Element>(
        &'a self,
        data: impl Input<'a, T>,
        data_counts: &'a [usize],
        into: impl ValuesMut<'a, T>,
        into_counts: &'a [usize],
    ) -> impl Future<Output = Result<()>> + Send {
        let cuts = [data_counts, into_counts].map(Cut::counts::<T>);
        alltoall(self, CollectiveKind::AlltoallVarying, Buffers::new(data, into), cuts)
            .into_future()
    }
}

#[inline(never)]
fn alltoall(
    world: &Communicator,
    kind: CollectiveKind,
    mut buffers: Buffers<'_>,
    [data_cut, into_cut]: [Cut<'_>; 2],
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let data = buffers.input();
        let (len, elements) =
            (data.len(), elements(&if data.is_empty() { buffers.into.as_view() } else { data }));
        let collective = Collective::start(world, kind)?.of(elements);
        let result = async {
            let (data_starts, into_starts) = (&mut Vec::new(), &mut Vec::new());
            let sent = collective.cut(("data", len), data_cut, data_starts)?;
            let received = collective.cut(("into", buffers.into.len()), into_cut, into_starts)?;
            collective.check_own(
                &buffers,
                sent.get(world.rank()).len(),
                received.get(world.rank()).len(),
            )?;
            let mut original = collective.scratch(if buffers.data.is_some() { 0 } else { len })?;
            copy(&buffers.into, 0..original.len(), &mut original[..], 0).await;
            let data = buffers.data.take().unwrap_or_else(|| original[..].into());
            collective.alltoall((&data, sent), (&mut buffers.into, received)).await
        };
        let result = result.await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    pub(in crate::api) async fn alltoall(
        &self,
        (data, sent): (&View<'_>, Blocks<'_>),
        (into, received): (&mut ViewMut<'_>, Blocks<'_>),
    ) -> Result<()> {
        let team = self.everyone();
        let (mut held, mut staying, mut leaving) = (Vec::new(), Vec::new(), Vec::new());
        for distance in 1..team.size {
            let block = sent.get(team.after(distance));
            RECORDS.write(&mut held, distance, (data, self.stamp.elements), block.clone());
            pause_after_copying(block.len().min(RECORDS.short)).await;
        }
        for step in team.doublings() {
            let moves = |label| label < team.size && label & step != 0;
            for record in RECORDS.read(&held) {
                let next = if moves(record.label) { &mut leaving } else { &mut staying };
                next.extend_from_slice(record.bytes);
            }
            pause_after_copying(held.len()).await;
            let (to, from) = ((team.after(step), &leaving[..]), (team.before(step), &mut staying));
            let count = (1..team.size).filter(|&label| moves(label)).count();
            self.exchange_records(RECORDS, Some(to), from, count, moves).await?;
            std::mem::swap(&mut held, &mut staying);
            staying.clear();
            leaving.clear();
        }
        for record in RECORDS.read(&held) {
            let rank = team.before(record.label);
            self.deliver(rank, record, into, received.get(rank)).await?;
        }

        copy(data, sent.get(team.me), &mut *into, received.start(team.me)).await;
        for distance in 1..team.size {
            let leg = |rank, blocks: Blocks<'_>| {
                RECORDS.is_long(&blocks.get(rank)).then(|| (rank, blocks.get(rank).into()))
            };
            let (to, from) =
                (leg(team.after(distance), sent), leg(team.before(distance), received));
            if to.is_some() || from.is_some() {
                self.exchange(Apart(data, &mut *into), to, from).await?;
            }
        }
        Ok(())
    }
}
