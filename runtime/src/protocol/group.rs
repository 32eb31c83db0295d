//! The ranks of a communicator.

use std::fmt;

use super::wire::{CommunicatorId, ContextId};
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
    /// The communicator that it is revoked with. That is its own, unless it is [part of](Self::part_of) another.
    pub id: CommunicatorId,
    /// The call that has made it, for reports.
    made_by: &'static str,
    size: usize,
    /// Empty for the world, whose ranks are the peers.
    members: Box<[Member]>,
    /// The ranks, in the order of their peers.
    by_peer: Box<[u32]>,
}

impl Group {
    pub(super) fn world(size: usize) -> Self {
        Self { size, id: CommunicatorId::WORLD, ..Self::new(Box::default()) }
    }

    pub fn new(members: Box<[Member]>) -> Self {
        let mut by_peer: Box<[u32]> = (0..members.len() as u32).collect();
        by_peer.sort_unstable_by_key(|&rank| members[rank as usize].peer);
        let id = members.first().map_or(CommunicatorId::NONE, |it| (it.peer, it.context).into());
        Self { id, made_by: "", size: members.len(), members, by_peer }
    }

    pub fn made_by(self, call: &'static str) -> Self {
        Self { made_by: call, ..self }
    }

    /// Makes it a group that users have no handle on, as a halo plan's is.
    pub fn part_of(self, id: CommunicatorId) -> Self {
        Self { id, ..self }
    }

    pub fn has_own_id(&self) -> bool {
        let Member { peer, context } = self.member(0);
        self.id == (peer, context).into()
    }

    /// Whether it has this rank, with this context.
    pub fn has(&self, member: Member) -> bool {
        self.rank_of(member.peer).is_some_and(|rank| self.member(rank) == member)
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

/// Names the communicator in the same way on every rank.
impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_RUNS: usize = 6;
        write!(f, "{}", self.id)?;
        if self.id == CommunicatorId::WORLD || !self.has_own_id() {
            return Ok(());
        }
        let noun = if self.size == 1 { "rank" } else { "ranks" };
        write!(f, " (from `{}`, of world {noun} ", self.made_by)?;
        for (count, run) in self.members.chunk_by(|a, b| a.peer.0 + 1 == b.peer.0).enumerate() {
            f.write_str(if count > 0 { ", " } else { "" })?;
            match run {
                _ if count == MAX_RUNS => return write!(f, "...: {} in all)", self.size),
                [first, .., last] => write!(f, "{}-{}", first.peer.0, last.peer.0)?,
                _ => write!(f, "{}", run[0].peer.0)?,
            }
        }
        f.write_str(")")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_lists_runs_of_ranks_and_cuts_a_long_list_short() {
        let name = |peers: &[u32]| {
            let member = |&peer| Member { peer: PeerId(peer), context: ContextId(12) };
            Group::new(peers.iter().map(member).collect()).made_by("split").to_string()
        };
        assert_eq!(name(&[4, 5, 6, 0]), "communicator 4.3 (from `split`, of world ranks 4-6, 0)");
        let odd = Vec::from_iter((1..20).step_by(2));
        assert!(name(&odd).ends_with("ranks 1, 3, 5, 7, 9, 11, ...: 10 in all)"));
        assert_eq!(Group::world(3).to_string(), "the world");
    }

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
