//! The ranks of a communicator.

use super::wire::ContextId;
use crate::peer::PeerId;

/// A rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub peer: PeerId,
    /// The context in which this member receives. Each member chooses its own.
    pub context: ContextId,
}

/// The members of a communicator, by rank.
pub(crate) struct Group {
    size: usize,
    /// Empty for the world, whose ranks are the peers.
    members: Box<[Member]>,
    /// The ranks, in the order of their peers.
    by_peer: Box<[u32]>,
}

impl Group {
    pub(super) fn world(size: usize) -> Self {
        Self { size, members: Box::default(), by_peer: Box::default() }
    }

    pub fn new(members: Box<[Member]>) -> Self {
        let mut by_peer: Box<[u32]> = (0..members.len() as u32).collect();
        by_peer.sort_unstable_by_key(|&rank| members[rank as usize].peer);
        Self { size: members.len(), members, by_peer }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The member with a rank below [`size`](Self::size).
    #[inline]
    pub fn member(&self, rank: usize) -> Member {
        debug_assert!(rank < self.size);
        let of_world = Member { peer: PeerId(rank as u32), context: ContextId::WORLD };
        self.members.get(rank).copied().unwrap_or(of_world)
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        (0..self.size).map(|rank| self.member(rank))
    }

    #[inline]
    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        if peer.index() < self.size && self.member(peer.index()).peer == peer {
            return Some(peer.index());
        }
        let place = self.by_peer.binary_search_by_key(&peer, |&r| self.members[r as usize].peer);
        place.ok().map(|place| self.by_peer[place] as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn group_finds_the_rank_of_each_member_and_of_nobody_else() {
        let peers = [7, 1, 0, 3, 900];
        let member = |peer| Member { peer: PeerId(peer), context: ContextId::WORLD };
        let group = Group::new(peers.map(member).into());
        for peer in 0..1000 {
            assert_eq!(group.rank_of(PeerId(peer)), peers.iter().position(|&p| p == peer));
        }
        let world = Group::world(3);
        assert_eq!([2, 3].map(|peer| world.rank_of(PeerId(peer))), [Some(2), None]);
    }
}
