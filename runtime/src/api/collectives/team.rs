//! The ranks that one phase of a collective runs on: all of them, those of a host, or one for each host.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Blocks, Collective};

/// Some ranks of a communicator, this one among them. Each has a *place*, counted from 0.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub size: usize,
    /// This rank's place.
    pub me: usize,
    /// By place. Empty if places are ranks.
    ranks: &'a [u32],
    /// The places at which a host's ranks begin, if a tree is to heed them.
    pub seams: &'a [u32],
}

impl<'a> Team<'a> {
    fn of(ranks: &'a [u32], me: usize) -> Self {
        Self { size: ranks.len(), me, ranks, seams: &[] }
    }

    #[inline]
    pub fn rank(self, place: usize) -> usize {
        self.ranks.get(place).map_or(place, |&rank| rank as usize)
    }

    /// The place `distance` after this rank's, round a ring of at least that size.
    #[inline]
    pub fn after(self, distance: usize) -> usize {
        let place = self.me + distance;
        if place < self.size { place } else { place - self.size }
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

    /// The ranks to send to and to hear from, in each step of a dissemination.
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
pub(in crate::api) struct Hosts {
    /// The ranks, host by host, in the order of the leaders.
    ranks: Box<[u32]>,
    /// Where each rank is among those.
    places: Box<[u32]>,
    /// Where each host begins among those, and where the last ends.
    seams: Box<[u32]>,
    leaders: Box<[u32]>,
    me: usize,
    /// Each host has consecutive ranks, so places are ranks.
    is_in_order: bool,
}

impl Hosts {
    /// From a number for each rank. There is nothing to gain if all are the same, or all differ.
    pub fn new(numbers: &[u32], me: usize) -> Option<Self> {
        if numbers.iter().all(|number| *number == numbers[me]) {
            return None;
        }
        let mut hosts = BTreeMap::<_, Vec<u32>>::new();
        (0..).zip(numbers).for_each(|(rank, number)| hosts.entry(number).or_default().push(rank));
        let mut hosts: Vec<_> = hosts.into_values().collect();
        hosts.sort_unstable();
        let ranks: Box<[u32]> = hosts.concat().into();
        let mut places = ranks.clone();
        (0..).zip(&ranks).for_each(|(place, &rank)| places[rank as usize] = place);
        let leaders: Box<[u32]> = hosts.iter().map(|host| host[0]).collect();
        let seams = leaders.iter().map(|&rank| places[rank as usize]).chain([ranks.len() as u32]);
        let (seams, is_in_order) = (seams.collect(), ranks.is_sorted());
        (hosts.len() < numbers.len()).then_some(Self {
            ranks,
            places,
            seams,
            leaders,
            me,
            is_in_order,
        })
    }

    /// The number of the host of `rank`, which is its leader's place among the leaders.
    pub(super) fn host_of(&self, rank: usize) -> usize {
        self.seams.partition_point(|&seam| seam <= self.places[rank]) - 1
    }

    pub(super) fn leader_of(&self, rank: usize) -> usize {
        self.leaders[self.host_of(rank)] as usize
    }

    /// Where the blocks of each host's ranks begin, and where the last end. The hosts are in order.
    pub(super) fn starts(&self, blocks: Blocks<'_>) -> Vec<usize> {
        self.seams.iter().map(|&seam| blocks.start(seam as usize)).collect()
    }

    /// This host's ranks.
    pub(super) fn local(&self) -> Team<'_> {
        let host = self.host_of(self.me);
        let (start, end) = (self.seams[host] as usize, self.seams[host + 1] as usize);
        Team::of(&self.ranks[start..end], self.places[self.me] as usize - start)
    }

    /// The leaders, if this rank is one.
    pub(super) fn leaders(&self) -> Option<Team<'_>> {
        (self.leader_of(self.me) == self.me).then(|| Team::of(&self.leaders, self.host_of(self.me)))
    }
}

/// Whether an algorithm may put ranks in another order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Any,
    ByRank,
}

impl<'a> Collective<'a> {
    /// All ranks, in order.
    #[inline]
    pub(super) fn everyone(&self) -> Team<'a> {
        Team { size: self.world.size(), me: self.world.rank(), ranks: &[], seams: &[] }
    }

    /// The hosts, if it pays to work within each first, and `order` allows that.
    #[inline]
    pub(super) fn hosts(&self, order: Order) -> Option<&'a Hosts> {
        let hosts = self.world.membership.hosts.as_ref();
        hosts.filter(|hosts| order == Order::Any || hosts.is_in_order)
    }

    /// All ranks, host by host if `order` allows, and the place of `root` among them.
    pub(super) fn by_host(&self, order: Order, root: usize) -> (Team<'a>, usize) {
        let Some(hosts) = self.hosts(order) else { return (self.everyone(), root) };
        let team = Team::of(&hosts.ranks, hosts.places[hosts.me] as usize);
        (Team { seams: &hosts.seams, ..team }, hosts.places[root] as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_dealt_round_the_hosts_are_grouped_under_their_lowest() {
        let hosts = Hosts::new(&[9, 4, 7, 9, 4], 4).unwrap();
        assert_eq!((&hosts.ranks[..], &hosts.seams[..]), (&[0, 3, 1, 4, 2][..], &[0, 2, 4, 5][..]));
        assert_eq!([0, 1, 2, 3, 4].map(|rank| hosts.leader_of(rank)), [0, 1, 2, 0, 1]);
        assert_eq!((hosts.local().ranks, hosts.local().me), (&[1, 4][..], 1));
        assert!(hosts.leaders().is_none() && !hosts.is_in_order);
        assert!(Hosts::new(&[3, 3, 3], 0).is_none() && Hosts::new(&[1, 2, 3], 0).is_none());
    }
}
