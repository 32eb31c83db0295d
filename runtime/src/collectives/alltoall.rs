//! Alltoall. Among a few ranks every block goes directly. Among more, short blocks go by Bruck's algorithm as
//! [packed blocks](super::packed_blocks), and long ones pairwise.
//!
//! A packed block's key is the distance that it has to travel. In step `k` it moves `2^k` ranks on, if that bit of its
//! key is set. So a rank with few long blocks needs links to few other ranks.

use telpher_datatype::{View, ViewMut};

use super::{BlockFormat, Blocks, Buffers, Collective, Comm, Duplex, Partition, copy, elements};
use crate::Result;
use crate::driver::{Outline, pause_after_copying};
use crate::protocol::CollectiveKind;

/// A packed block is copied twice in each of log₂ p steps, whereas a block that goes directly costs one message.
const FORMAT: BlockFormat = BlockFormat { short: 256 };

/// Up to this many ranks, sending to each at once takes less than Bruck's steps, each of which waits for the last.
const FEW_RANKS: usize = 8;

#[inline(never)]
pub(crate) fn alltoall(
    comm: &Comm,
    kind: CollectiveKind,
    mut buffers: Buffers<'_>,
    [data_partition, into_partition]: [Partition<'_>; 2],
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let data = buffers.input();
        let (len, elements) =
            (data.len(), elements(&if data.is_empty() { buffers.into.as_view() } else { data }));
        let collective = Collective::start(comm, kind)?.with_elements(elements);
        let result = async {
            let sent = &collective.partition("data", len, data_partition)?;
            let received = &collective.partition("into", buffers.into.len(), into_partition)?;
            let me = comm.rank();
            collective.check_own(&buffers, sent.get(me).len(), received.get(me).len())?;
            let mut original = collective.scratch(if buffers.data.is_some() { 0 } else { len })?;
            if buffers.data.is_none() {
                copy(&buffers.into, 0..len, &mut original[..], 0).await;
            }
            let data = buffers.data.take().unwrap_or_else(|| original[..].into());
            collective.alltoall((&data, sent), (&mut buffers.into, received)).await
        };
        let result = result.await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    pub async fn alltoall(
        &self,
        (data, sent): (&View<'_>, &Blocks),
        (into, received): (&mut ViewMut<'_>, &Blocks),
    ) -> Result<()> {
        let group = self.everyone();
        if group.size > FEW_RANKS {
            return Box::pin(self.alltoall_among_many((data, sent), (into, received))).await;
        }
        // The short blocks travel while this rank copies its own.
        let mut is_sent = [false; FEW_RANKS];
        for to in (1..group.size).map(|distance| group.after(distance)) {
            is_sent[to] = self.try_send(to, data, sent.get(to));
        }
        copy(data, sent.get(group.me), &mut *into, received.start(group.me)).await;
        for distance in 1..group.size {
            let (to, from) = (group.after(distance), group.before(distance));
            let to = (!is_sent[to]).then(|| (to, sent.get(to).into()));
            let from = Some((from, received.get(from).into()));
            self.exchange(Duplex(data, &mut *into), to, from).await?;
        }
        Ok(())
    }

    async fn alltoall_among_many(
        &self,
        (data, sent): (&View<'_>, &Blocks),
        (into, received): (&mut ViewMut<'_>, &Blocks),
    ) -> Result<()> {
        let group = self.everyone();
        let (mut held, mut staying, mut leaving) = (Vec::new(), Vec::new(), Vec::new());
        for distance in 1..group.size {
            let block = sent.get(group.after(distance));
            FORMAT.write(&mut held, distance, (data, self.tag.elements), block.clone());
            pause_after_copying(block.len().min(FORMAT.short)).await;
        }
        for step in group.doublings() {
            let moves = |key| key < group.size && key & step != 0;
            for entry in FORMAT.read(&held) {
                let next = if moves(entry.key) { &mut leaving } else { &mut staying };
                next.extend_from_slice(entry.bytes);
            }
            pause_after_copying(held.len()).await;
            let (to, from) =
                ((group.after(step), &leaving[..]), (group.before(step), &mut staying));
            let count = (1..group.size).filter(|&key| moves(key)).count();
            self.exchange_packed(FORMAT, Some(to), from, count, moves).await?;
            std::mem::swap(&mut held, &mut staying);
            staying.clear();
            leaving.clear();
        }
        for entry in FORMAT.read(&held) {
            let rank = group.before(entry.key);
            self.deliver(rank, entry, into, received.get(rank)).await?;
        }

        copy(data, sent.get(group.me), &mut *into, received.start(group.me)).await;
        for distance in 1..group.size {
            let half = |rank, blocks: &Blocks| {
                FORMAT.is_long(&blocks.get(rank)).then(|| (rank, blocks.get(rank).into()))
            };
            let (to, from) =
                (half(group.after(distance), sent), half(group.before(distance), received));
            if to.is_some() || from.is_some() {
                self.exchange(Duplex(data, &mut *into), to, from).await?;
            }
        }
        Ok(())
    }
}
