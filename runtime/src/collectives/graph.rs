//! Collectives in which each rank exchanges blocks with its neighbours alone.
//!
//! Short blocks are all sent at once. The rest go in steps, as in a pairwise alltoall: in order of their distance
//! round the ring of ranks, and then of their order between that pair. Both ends of a message put it in the same place
//! in that order, so no ranks wait for each other in a cycle.

use std::collections::BTreeMap;

use telpher_datatype::{Signature, View, ViewMut};

use super::{Buffers, Collective, Comm, Duplex, Partition, Parts};
use crate::Result;
use crate::driver::{Boxed, Outline};
use crate::protocol::CollectiveKind;

/// The state behind a [`Graph`](crate::Graph).
#[derive(Clone)]
pub(crate) struct GraphState {
    pub comm: Comm,
    /// The rank that each block comes from or goes to. A grid has none beyond its edges.
    pub sources: Vec<Option<usize>>,
    pub destinations: Vec<Option<usize>>,
    steps: Vec<Step>,
}

/// The rank and the block of a send, and of a receive.
#[derive(Clone, Copy, Default)]
struct Step {
    to: Option<(usize, usize)>,
    from: Option<(usize, usize)>,
}

impl GraphState {
    /// Between two ranks, blocks pair up in the order of `destinations` and of `order`, which lists the blocks of
    /// `sources`.
    pub fn new(
        comm: &Comm,
        sources: Vec<Option<usize>>,
        order: impl Iterator<Item = usize>,
        destinations: Vec<Option<usize>>,
    ) -> Self {
        let (me, size) = (comm.rank(), comm.size());
        let mut by_distance = BTreeMap::<usize, [Vec<_>; 2]>::new();
        for (block, &to) in destinations.iter().enumerate() {
            let mut add =
                |to| by_distance.entry((size + to - me) % size).or_default()[0].push((to, block));
            to.map(&mut add);
        }
        for (from, block) in order.filter_map(|block| Some((sources[block]?, block))) {
            by_distance.entry((size + me - from) % size).or_default()[1].push((from, block));
        }
        let pair_up = |[sends, receives]: [Vec<_>; 2]| {
            (0..sends.len().max(receives.len())).map(move |nth| Step {
                to: sends.get(nth).copied(),
                from: receives.get(nth).copied(),
            })
        };
        let steps = by_distance.into_values().flat_map(pair_up).collect();
        Self { comm: comm.clone(), sources, destinations, steps }
    }

    /// Checks with the other ranks that each edge is listed at both of its ends.
    pub fn create(
        comm: &Comm,
        sources: Vec<usize>,
        destinations: Vec<usize>,
    ) -> Boxed<'_, Result<Self>> {
        Box::pin(async move {
            let collective = Collective::start(comm, CollectiveKind::Graph)?;
            let edges =
                |ranks: &[usize]| Vec::from_iter(ranks.iter().map(|&it| (it, 0, Signature::BYTES)));
            let mismatch = collective.find_mismatch(edges(&destinations), edges(&sources)).await;
            if let Some(error) = collective.finish(mismatch)? {
                return Err(error);
            }
            let order = 0..sources.len();
            let [sources, destinations] =
                [sources, destinations].map(|ranks| ranks.into_iter().map(Some).collect());
            Ok(Self::new(comm, sources, order, destinations))
        })
    }

    /// Without a partition of `data`, every destination gets all of it.
    #[inline(never)]
    pub fn exchange(
        &self,
        kind: CollectiveKind,
        (data, sent): (View<'_>, Option<Partition<'_>>),
        (into, received): (ViewMut<'_>, Partition<'_>),
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            let mut buffers = Buffers { data: Some(data.clone()), into };
            let partitions = [sent.unwrap_or(Partition::WHOLE), received];
            let elements = buffers.elements(partitions);
            let collective = Collective::start(&self.comm, kind)?.with_elements(elements);
            let result = async {
                collective.check_elements(&buffers, partitions)?;
                let (whole, count) = (0..data.len(), self.destinations.len());
                let sent = sent.map(|it| collective.split_input(("data", &data), it, count));
                let sent = sent.transpose()?;
                let block = |index| match &sent {
                    Some(sent) => (sent.view(&data, index), sent.run(index)),
                    None => (data.clone(), whole.clone()),
                };
                let into = &mut buffers.into;
                let received = collective.split_output(into, received, self.sources.len())?;
                self.run(&collective, block, (into, &received)).await
            };
            let result = result.await;
            collective.finish(result)
        })
    }

    async fn run<'a>(
        &self,
        collective: &Collective<'_>,
        block: impl Fn(usize) -> (View<'a>, std::ops::Range<usize>),
        (into, received): (&mut ViewMut<'_>, &Parts<'_>),
    ) -> Result<()> {
        let me = self.comm.rank();
        let is_sent = |step: &&Step| {
            step.to.filter(|&(to, _)| to != me).is_none_or(|(to, index)| {
                let (view, run) = block(index);
                collective.try_send(to, view, run)
            })
        };
        let sent_at_once = self.steps.iter().take_while(is_sent).count();
        for (nth, &Step { to, from }) in self.steps.iter().enumerate() {
            let to = to.map(|(to, index)| (to, block(index)));
            if let (Some((to, (view, run))), Some((_, index))) = (&to, from)
                && *to == me
            {
                collective.check_own(run.len(), received.run(index).len())?;
                received.copy_in(view, run.clone(), into, index).await;
                continue;
            }
            let to = to.filter(|_| nth >= sent_at_once);
            let (data, to) = to.map(|(to, (view, run))| (view, (to, run.into()))).unzip();
            let room = from.map(|(_, index)| received.view_mut(into, index));
            let from = from.map(|(from, index)| (from, received.run(index).into()));
            if to.is_some() || from.is_some() {
                let memory =
                    Duplex(data.unwrap_or("".into()), room.unwrap_or((&mut [0u8; 0]).into()));
                collective.exchange(memory, to, from).await?;
            }
        }
        Ok(())
    }
}
