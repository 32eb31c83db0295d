//! Gather and scatter. Short blocks go through a tree as [records](super::records), and long ones directly.

use telpher_datatype::Element;

use super::Collective;
use super::blocks::{Blocks, Cut};
use super::buffers::{Buffers, elements};
use super::memory::copy;
use super::records::Format;
use super::team::Order;
use super::tree::Tree;
#[cfg(doc)]
use crate::InPlace;
use crate::driver::{Outline, pause_after_copying};
use crate::protocol::{CollectiveArgs, CollectiveKind};
use crate::{Communicator, Result};
use crate::{Input, ValuesMut};

/// A tree copies a block about log₂ p times, and spares the root one message. This is where those meet.
const RECORDS: Format = Format { short: 2 << 10 };

impl Communicator {
    /// Fills `into` on the rank `root` with the `data` of every rank, in rank order. Elsewhere `into` is not
    /// used, and may be empty.
    ///
    /// [`InPlace`], the root's block is in its place already, and on other ranks `into` is their block.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut timings = vec![0.0; if world.rank() == 0 { world.size() } else { 0 }];
    /// world.gather(0, &[1.25], &mut timings).await?;
    /// # assert_eq!(timings, [1.25]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn gather<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        rooted(self, CollectiveKind::Gather, root, Buffers::new(data, into), Cut::equal::<T>())
            .into_future()
    }

    /// As [`gather`](Self::gather), where rank `r` has `counts[r]` values. They add up to `into`. Only the
    /// root's `counts` are used.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut all, mut unused) = ([0; 3], []);
    /// tokio::try_join!(
    ///     ranks[0].gather_varying(0, &[1], &mut all, &[1, 2]),
    ///     ranks[1].gather_varying(0, &[2, 3], &mut unused, &[]),
    /// )?;
    /// assert_eq!(all, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "gatherv")]
    pub fn gather_varying<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
        counts: &'a [usize],
    ) -> impl Future<Output = Result<()>> + Send {
        rooted(
            self,
            CollectiveKind::GatherVarying,
            root,
            Buffers::new(data, into),
            Cut::counts::<T>(counts),
        )
        .into_future()
    }

    /// Cuts the `data` of the rank `root` into equal blocks, and fills each rank's `into` with its own.
    /// Elsewhere `data` is not used, and may be empty.
    ///
    /// [`InPlace`], the root's `into` has all the blocks, and stays as it is.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let seeds: Vec<u64> = (1..=world.size() as u64).collect();
    /// let mut seed = [0];
    /// world.scatter(0, &seeds, &mut seed).await?;
    /// assert_eq!(seed, [world.rank() as u64 + 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn scatter<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        rooted(self, CollectiveKind::Scatter, root, Buffers::new(data, into), Cut::equal::<T>())
            .into_future()
    }

    /// As [`scatter`](Self::scatter), where rank `r` gets `counts[r]` values. They add up to `data`. Only the
    /// root's `counts` are used.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let ranks = telpher::in_process(2)?;
    /// let (mut one, mut two) = ([0], [0; 2]);
    /// tokio::try_join!(
    ///     ranks[0].scatter_varying(0, &[1, 2, 3], &[1, 2], &mut one),
    ///     ranks[1].scatter_varying(0, &[], &[], &mut two),
    /// )?;
    /// assert_eq!((one, two), ([1], [2, 3]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "scatterv")]
    pub fn scatter_varying<'a, T: Element>(
        &'a self,
        root: usize,
        data: impl Input<'a, T>,
        counts: &'a [usize],
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        rooted(
            self,
            CollectiveKind::ScatterVarying,
            root,
            Buffers::new(data, into),
            Cut::counts::<T>(counts),
        )
        .into_future()
    }
}

#[inline(never)]
fn rooted(
    world: &Communicator,
    kind: CollectiveKind,
    root: usize,
    mut buffers: Buffers<'_>,
    cut: Cut<'_>,
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let (gathers, is_root) = (
            matches!(kind, CollectiveKind::Gather | CollectiveKind::GatherVarying),
            world.rank() == root,
        );
        // The buffer that other ranks' bytes come from or go to.
        let (name, used) = match gathers == is_root {
            true => ("into", buffers.into.as_view()),
            false => ("data", buffers.input()),
        };
        let (len, elements) = (used.len(), elements(&used));
        let collective =
            Collective::start(world, CollectiveArgs { root, ..kind.into() })?.of(elements);
        let result = async {
            world.member(root)?;
            let starts = &mut Vec::new();
            let blocks = is_root.then(|| collective.cut((name, len), cut, starts)).transpose()?;
            if gathers {
                collective.gather(root, &mut buffers, blocks).await
            } else {
                collective.scatter(root, &mut buffers, blocks).await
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
        blocks: Option<Blocks<'_>>,
    ) -> Result<()> {
        if let (Some(blocks), Some(data)) = (blocks, &buffers.data) {
            self.check_own(buffers, data.len(), blocks.get(root).len())?;
            copy(data, 0..data.len(), &mut buffers.into, blocks.start(root)).await;
        }
        let (team, root_place) = self.by_host(Order::Any, root);
        let (tree, mut records) = (Tree::new(team, root_place), Vec::new());
        for subtree in tree.subtrees().rev() {
            let from = (team.rank(subtree.start), &mut records);
            let is_below = |place| subtree.contains(&place);
            self.exchange_records(RECORDS, None, from, subtree.len(), is_below).await?;
        }

        let (None, Some(blocks)) = (tree.parent, blocks) else {
            let (data, parent) = (buffers.input(), tree.parent.unwrap_or(root));
            let block = 0..data.len();
            RECORDS.write(&mut records, team.me, (&data, self.stamp.elements), block.clone());
            self.send(parent, &records[..], 0..records.len()).await?;
            if RECORDS.is_long(&block) {
                self.send(root, &data, block).await?;
            }
            return Ok(());
        };
        for record in RECORDS.read(&records) {
            let rank = team.rank(record.label);
            self.deliver(rank, record, &mut buffers.into, blocks.get(rank)).await?;
            if RECORDS.is_long(&blocks.get(rank)) {
                self.receive(rank, &mut buffers.into, blocks.get(rank)).await?;
            }
        }
        Ok(())
    }

    /// Only the root has `blocks`.
    async fn scatter(
        &self,
        root: usize,
        buffers: &mut Buffers<'_>,
        blocks: Option<Blocks<'_>>,
    ) -> Result<()> {
        let (team, root_place) = self.by_host(Order::Any, root);
        let (tree, mut records) = (Tree::new(team, root_place), Vec::new());
        if let Some(parent) = tree.parent {
            let (count, is_below) = (tree.places.len(), |place| tree.places.contains(&place));
            self.exchange_records(RECORDS, None, (parent, &mut records), count, is_below).await?;
        } else if let Some(blocks) = blocks {
            if buffers.data.is_some() {
                self.check_own(buffers, blocks.get(root).len(), buffers.into.len())?;
            }
            let data = buffers.input();
            for place in (0..team.size).filter(|&place| place != team.me) {
                let block = blocks.get(team.rank(place));
                RECORDS.write(&mut records, place, (&data, self.stamp.elements), block.clone());
                pause_after_copying(block.len().min(RECORDS.short)).await;
            }
        }
        // Records are in the order of their places, so those of a subtree lie together.
        for subtree in tree.subtrees() {
            let end = |place| -> usize {
                RECORDS.read(&records).take_while(|r| r.label < place).map(|r| r.bytes.len()).sum()
            };
            let run = end(subtree.start)..end(subtree.end);
            self.send(team.rank(subtree.start), &records[..], run).await?;
        }

        let Some(blocks) = blocks else {
            let all = 0..buffers.into.len();
            let own = RECORDS.read(&records).find(|record| record.label == team.me);
            let own = own.ok_or_else(|| self.disagreement(root, "sent no block for this rank"))?;
            self.deliver(root, own, &mut buffers.into, all.clone()).await?;
            if RECORDS.is_long(&all) {
                self.receive(root, &mut buffers.into, all).await?;
            }
            return Ok(());
        };
        for rank in (1..team.size).map(|distance| team.rank(team.after(distance))) {
            if RECORDS.is_long(&blocks.get(rank)) {
                self.send(rank, buffers.input(), blocks.get(rank)).await?;
            }
        }
        if let Some(data) = &buffers.data {
            copy(data, blocks.get(root), &mut buffers.into, 0).await;
        }
        Ok(())
    }
}
