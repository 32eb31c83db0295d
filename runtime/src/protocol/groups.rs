//! The ranks of a communicator, and the contexts that this endpoint has open.
//!
//! Each member chooses the context in which it receives, and tells the others. So there is nothing to
//! agree on, and tasks may make communicators at the same time.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Core;
use super::collectives::Course;
use super::envelope::{Context, Lane};
use super::untold::Run;
use crate::peer::PeerId;

/// A rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub peer: PeerId,
    /// The one in which it receives.
    pub context: Context,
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
        let of_world = Member { peer: PeerId(rank as u32), context: Context::WORLD };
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

/// What an endpoint knows of a context in which it receives: a communicator's, or a window's.
pub(super) struct Scope {
    pub group: Arc<Group>,
    /// Dead members that no wildcard receive has reported yet.
    pub unreported_losses: VecDeque<PeerId>,
    /// How many members, from the first on, are known to start no more messages.
    pub silent_members: usize,
    pub course: Course,
}

impl Scope {
    pub fn new(group: Arc<Group>) -> Self {
        Self {
            group,
            unreported_losses: VecDeque::new(),
            silent_members: 0,
            course: Course::default(),
        }
    }
}

/// The context of a communicator that is being made.
pub(super) struct Choice {
    pub context: Context,
    /// What other ranks have dropped since it was chosen, which may include that communicator.
    pub dropped: Vec<(PeerId, Run)>,
}

impl Core {
    pub fn world(&self) -> Arc<Group> {
        self.scopes[&Context::WORLD].group.clone()
    }

    /// A context for a new communicator. Numbers come round again only after 2^30 of them.
    /// It counts as in use until [`end_choice`](Self::end_choice), since other members may open theirs first.
    pub fn choose_context(&mut self) -> Context {
        loop {
            self.last_context = self.last_context.next();
            if !self.scopes.contains_key(&self.last_context) {
                self.choices.push(Choice { context: self.last_context, dropped: Vec::new() });
                return self.last_context;
            }
        }
    }

    /// Notes that the scope of a chosen context has been opened, or never will be.
    pub fn end_choice(&mut self, context: Context) {
        self.choices.retain(|choice| choice.context != context);
    }

    /// Starts to receive in `context`. No member may send in it before this.
    pub fn open_scope(&mut self, context: Context, group: Arc<Group>) {
        self.scopes.insert(context, Scope::new(group));
        if let Some(choice) = self.choices.iter_mut().find(|choice| choice.context == context) {
            for (peer, run) in std::mem::take(&mut choice.dropped) {
                self.note_desertion(context, peer, run);
            }
        }
    }

    /// Declines what has come in a context that nothing will receive in, and whatever comes later.
    pub fn close_scope(&mut self, context: Context) {
        if let Some(scope) = self.scopes.remove(&context) {
            self.broken_scopes -= usize::from(scope.course.is_broken());
            self.decline_messages(context);
        }
    }

    /// The rank of `peer` in the scope of `context`, if it is a member. That is not the context of the world's
    /// own messages.
    #[inline]
    pub(super) fn rank_in(&self, context: Context, peer: PeerId) -> Option<usize> {
        if !self.is_job() && context.lane() != Lane::Notifications {
            return None;
        } else if context.scope() == Context::WORLD {
            return Some(peer.index());
        }
        // What comes for a scope that has been closed is declined, whatever its rank.
        self.scopes.get(&context.scope()).map_or(Some(0), |scope| scope.group.rank_of(peer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn group_finds_the_rank_of_each_member_and_of_nobody_else() {
        let peers = [7, 1, 0, 3, 900];
        let member = |peer| Member { peer: PeerId(peer), context: Context::WORLD };
        let group = Group::new(peers.map(member).into());
        for peer in 0..1000 {
            assert_eq!(group.rank_of(PeerId(peer)), peers.iter().position(|&p| p == peer));
        }
        let world = Group::world(3);
        assert_eq!([2, 3].map(|peer| world.rank_of(PeerId(peer))), [Some(2), None]);
    }
}
