//! Alltoall. Among a few ranks every block goes directly. Among more, short blocks go by Bruck's algorithm as
//! [packed blocks](super::packed_blocks), and long ones pairwise.
//!
//! A packed block's key is the distance that it has to travel. In step `k` it moves `2^k` ranks on, if that bit of its
//! key is set. So a rank with few long blocks needs links to few other ranks.

use telpher_datatype::{View, ViewMut};

use super::{BlockFormat, Buffers, Collective, Comm, Duplex, Partition, Parts};
use crate::Result;
use crate::driver::{Outline, pause_after_copying};
use crate::protocol::CollectiveKind;

/// A packed block is copied twice in each of log₂ p steps, whereas a block that goes directly costs one message.
const FORMAT: BlockFormat = BlockFormat { short: 256 };

/// Up to this many ranks, sending to each at once takes less than Bruck's steps, each of which waits for the last.
pub(super) const FEW_RANKS: usize = 8;

#[inline(never)]
pub(crate) fn alltoall(
    comm: &Comm,
    kind: CollectiveKind,
    mut buffers: Buffers<'_>,
    partitions @ [data_partition, into_partition]: [Partition<'_>; 2],
) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
    Outline::new(move || async move {
        let collective = Collective::start(comm, kind)?.with_elements(buffers.elements(partitions));
        let result = async {
            let (me, size) = (comm.rank(), comm.size());
            let sent = &collective.split_input(("data", &buffers.input()), data_partition, size)?;
            let received = &collective.split_output(&mut buffers.into, into_partition, size)?;
            collective.check_elements(&buffers, partitions)?;
            collective.check_own(sent.run(me).len(), received.run(me).len())?;
            match &buffers.data {
                Some(data) => {
                    collective.alltoall((data, sent), (&mut buffers.into, received)).await
                }
                None => {
                    Box::pin(collective.alltoall_in_place(&mut buffers.into, sent, received)).await
                }
            }
        };
        let result = result.await;
        collective.finish(result)
    })
}

impl Collective<'_> {
    async fn alltoall_in_place(
        &self,
        values: &mut ViewMut<'_>,
        sent: &Parts<'_>,
        received: &Parts<'_>,
    ) -> Result<()> {
        let (size, blocks) = (self.comm.size(), sent.packed(self.comm.size()));
        let mut original = self.scratch(blocks.start(size))?;
        for rank in 0..size {
            sent.copy_out(&values.as_view(), rank, &mut original[..], blocks.start(rank)).await;
        }
        self.alltoall((&original[..].into(), &Parts::Consecutive(blocks)), (values, received)).await
    }

    pub async fn alltoall(
        &self,
        (data, sent): (&View<'_>, &Parts<'_>),
        (into, received): (&mut ViewMut<'_>, &Parts<'_>),
    ) -> Result<()> {
        let group = self.everyone();
        if group.size > FEW_RANKS {
            return Box::pin(self.alltoall_among_many((data, sent), (into, received))).await;
        }
        // The short blocks travel while this rank copies its own.
        let mut is_sent = [false; FEW_RANKS];
        for to in (1..group.size).map(|distance| group.after(distance)) {
            is_sent[to] = self.try_send(to, sent.view(data, to), sent.run(to));
        }
        received.copy_in(sent.view(data, group.me), sent.run(group.me), into, group.me).await;
        for distance in 1..group.size {
            let (to, from) = (group.after(distance), group.before(distance));
            let memory = Duplex(sent.view(data, to), received.view_mut(into, from));
            let to = (!is_sent[to]).then(|| (to, sent.run(to).into()));
            self.exchange(memory, to, Some((from, received.run(from).into()))).await?;
        }
        Ok(())
    }

    async fn alltoall_among_many(
        &self,
        (data, sent): (&View<'_>, &Parts<'_>),
        (into, received): (&mut ViewMut<'_>, &Parts<'_>),
    ) -> Result<()> {
        let group = self.everyone();
        let (mut held, mut staying, mut leaving) = (Vec::new(), Vec::new(), Vec::new());
        for distance in 1..group.size {
            let to = group.after(distance);
            let (view, block) = (sent.view(data, to), sent.run(to));
            FORMAT.write(&mut held, distance, (&view, self.tag.elements), block.clone());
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
            self.deliver(rank, entry, &mut received.view_mut(into, rank), received.run(rank))
                .await?;
        }

        received.copy_in(sent.view(data, group.me), sent.run(group.me), into, group.me).await;
        for distance in 1..group.size {
            let half = |rank, parts: &Parts<'_>| {
                FORMAT.is_long(&parts.run(rank)).then(|| (rank, parts.run(rank).into()))
            };
            let (next, last) = (group.after(distance), group.before(distance));
            let (to, from) = (half(next, sent), half(last, received));
            if to.is_some() || from.is_some() {
                let memory = Duplex(sent.view(data, next), received.view_mut(into, last));
                self.exchange(memory, to, from).await?;
            }
        }
        Ok(())
    }
}
