//! The ranks that one phase of a collective runs on: all ranks, those of one host, or one from each host.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Blocks, Collective};

/// Some ranks of a communicator, this rank among them. Each has an *index*, counted from 0.
#[derive(Clone, Copy)]
pub(super) struct Subgroup<'a> {
    pub size: usize,
    /// This rank's index.
    pub me: usize,
    /// The rank at each index. Empty if indices are ranks.
    ranks: &'a [u32],
    /// The indices at which each host's ranks begin, if a tree is to follow host boundaries.
    pub host_starts: &'a [u32],
}

impl<'a> Subgroup<'a> {
    fn of(ranks: &'a [u32], me: usize) -> Self {
        Self { size: ranks.len(), me, ranks, host_starts: &[] }
    }

    #[inline]
    pub fn rank(self, index: usize) -> usize {
        self.ranks.get(index).map_or(index, |&rank| rank as usize)
    }

    /// The index `distance` after this rank's, round the ring. `distance` is at most the size.
    #[inline]
    pub fn after(self, distance: usize) -> usize {
        let index = self.me + distance;
        if index < self.size { index } else { index - self.size }
    }

    #[inline]
    pub fn before(self, distance: usize) -> usize {
        self.after(self.size - distance)
    }

    /// The powers of two below the size.
    #[inline]
    pub fn doublings(self) -> impl Iterator<Item = usize> {
        (0..self.size.next_power_of_two().ilog2()).map(|step| 1 << step)
    }

    /// The rank to send to and the rank to receive from, in each step of a dissemination.
    #[inline]
    pub fn dissemination(self) -> impl Iterator<Item = (usize, usize)> {
        self.doublings()
            .map(move |step| (self.rank(self.after(step)), self.rank(self.before(step))))
    }

    /// The rounds of a circulant schedule, as in Träff's "Optimal, non-pipelined reduce-scatter and
    /// allreduce algorithms" (2024). Each has a range of distances, whose start is half its end, rounded
    /// up. The first ends at the size, and the last starts at 1.
    pub fn halvings(self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let end = move |round: u32| self.size.div_ceil(1 << round);
        (0..self.size.next_power_of_two().ilog2()).map(move |round| end(round + 1)..end(round))
    }
}

/// Which ranks of a communicator share a host. A host's *leader* is its lowest rank.
pub(super) struct Hosts {
    /// The ranks, host by host, in the order of the leaders.
    ranks: Box<[u32]>,
    /// The index of each rank in `ranks`.
    indices: Box<[u32]>,
    /// The index in `ranks` at which each host begins, and at which the last host ends.
    host_starts: Box<[u32]>,
    leaders: Box<[u32]>,
    me: usize,
    /// Each host has consecutive ranks, so indices are ranks.
    is_in_order: bool,
}

impl Hosts {
    /// `numbers` has the number of each rank's host. Returns `None` if all are the same or all differ, since there is
    /// then nothing to gain.
    pub fn new(numbers: &[u32], me: usize) -> Option<Self> {
        if numbers.iter().all(|number| *number == numbers[me]) {
            return None;
        }
        let mut hosts = BTreeMap::<_, Vec<u32>>::new();
        (0..).zip(numbers).for_each(|(rank, number)| hosts.entry(number).or_default().push(rank));
        let mut hosts: Vec<_> = hosts.into_values().collect();
        hosts.sort_unstable();
        let ranks: Box<[u32]> = hosts.concat().into();
        let mut indices = ranks.clone();
        (0..).zip(&ranks).for_each(|(index, &rank)| indices[rank as usize] = index);
        let leaders: Box<[u32]> = hosts.iter().map(|host| host[0]).collect();
        let host_starts =
            leaders.iter().map(|&rank| indices[rank as usize]).chain([ranks.len() as u32]);
        let (host_starts, is_in_order) = (host_starts.collect(), ranks.is_sorted());
        let has_shared_host = hosts.len() < numbers.len();
        has_shared_host.then_some(Self { ranks, indices, host_starts, leaders, me, is_in_order })
    }

    /// The index of the host of `rank`, which is also its leader's index among the leaders.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_starts.partition_point(|&start| start <= self.indices[rank]) - 1
    }

    pub fn leader_of(&self, rank: usize) -> usize {
        self.leaders[self.host_of(rank)] as usize
    }

    /// Merges the `blocks` of each host's ranks into one block. The hosts must be in rank order.
    pub fn merge(&self, blocks: &Blocks) -> Blocks {
        Blocks::Listed(self.host_starts.iter().map(|&start| blocks.start(start as usize)).collect())
    }

    /// This host's ranks.
    pub fn local(&self) -> Subgroup<'_> {
        let host = self.host_of(self.me);
        let (start, end) = (self.host_starts[host] as usize, self.host_starts[host + 1] as usize);
        Subgroup::of(&self.ranks[start..end], self.indices[self.me] as usize - start)
    }

    /// The leaders, if this rank is one.
    pub fn leaders(&self) -> Option<Subgroup<'_>> {
        (self.leader_of(self.me) == self.me)
            .then(|| Subgroup::of(&self.leaders, self.host_of(self.me)))
    }
}

/// Whether an algorithm may put ranks in another order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RankOrder {
    Any,
    ByRank,
}

impl<'a> Collective<'a> {
    /// All ranks, in order.
    #[inline]
    pub fn everyone(&self) -> Subgroup<'a> {
        Subgroup { size: self.comm.size(), me: self.comm.rank(), ranks: &[], host_starts: &[] }
    }

    /// The hosts, if it pays to work within each host first and `order` allows that.
    #[inline]
    pub fn hosts(&self, order: RankOrder) -> Option<&'a Hosts> {
        let hosts = self.comm.state.hosts.as_ref();
        hosts.filter(|hosts| order == RankOrder::Any || hosts.is_in_order)
    }

    /// All ranks, host by host if `order` allows, and the index of `root` among them.
    pub fn by_host(&self, order: RankOrder, root: usize) -> (Subgroup<'a>, usize) {
        let Some(hosts) = self.hosts(order) else { return (self.everyone(), root) };
        let group = Subgroup::of(&hosts.ranks, hosts.indices[hosts.me] as usize);
        (Subgroup { host_starts: &hosts.host_starts, ..group }, hosts.indices[root] as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_placed_round_robin_are_grouped_under_the_lowest_of_each_host() {
        let hosts = Hosts::new(&[9, 4, 7, 9, 4], 4).unwrap();
        assert_eq!(
            (&hosts.ranks[..], &hosts.host_starts[..]),
            (&[0, 3, 1, 4, 2][..], &[0, 2, 4, 5][..])
        );
        assert_eq!([0, 1, 2, 3, 4].map(|rank| hosts.leader_of(rank)), [0, 1, 2, 0, 1]);
        assert_eq!((hosts.local().ranks, hosts.local().me), (&[1, 4][..], 1));
        assert!(hosts.leaders().is_none() && !hosts.is_in_order);
        assert!(Hosts::new(&[3, 3, 3], 0).is_none() && Hosts::new(&[1, 2, 3], 0).is_none());
    }
}
