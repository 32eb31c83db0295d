//! The state behind a [`Communicator`](crate::Communicator).

use std::sync::Arc;

use super::collective::CollectiveSequence;
use super::{DisjointLayouts, Hosts};
use crate::ops::Shared;
use crate::peer::PeerId;
use crate::protocol::{ContextId, Group, Member};
use crate::{Error, Result};

/// One handle on a communicator. It repeats what the fast paths need, which saves them a load.
#[derive(Clone)]
pub(crate) struct Comm {
    pub shared: Arc<Shared>,
    /// The context in which this rank receives.
    pub context: ContextId,
    pub state: Arc<CommState>,
}

/// What all handles on a communicator share. Dropping it leaves the communicator, unless that is the world, which
/// lasts as long as the rank.
pub(crate) struct CommState {
    shared: Arc<Shared>,
    pub group: Arc<Group>,
    pub rank: usize,
    /// A number that is the same for the ranks of one host.
    pub host: u32,
    pub(super) hosts: Option<Hosts>,
    pub(super) sequence: CollectiveSequence,
    pub(super) disjoint: DisjointLayouts,
}

impl Comm {
    /// The communicator in whose `group` this is `rank`. `hosts` has the number of each member's host.
    pub fn new(shared: Arc<Shared>, group: Arc<Group>, rank: usize, hosts: &[u32]) -> Self {
        let (context, host) = (group.member(rank).context, hosts[rank]);
        let (hosts, (sequence, disjoint)) = (Hosts::new(hosts, rank), Default::default());
        let state =
            CommState { shared: shared.clone(), group, rank, host, hosts, sequence, disjoint };
        Self { shared, context, state: Arc::new(state) }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.state.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.state.group.size()
    }

    /// The member at a `rank` that a user has named.
    #[inline]
    pub fn member(&self, rank: usize) -> Result<Member> {
        let size = self.size();
        if rank < size {
            Ok(self.state.group.member(rank))
        } else {
            Err(Error::NoSuchRank { rank, size })
        }
    }

    /// The peer at a `rank` that is known to exist.
    #[inline]
    pub(super) fn peer(&self, rank: usize) -> PeerId {
        self.state.group.member(rank).peer
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.shared.endpoint.note_drop();
    }
}

impl Drop for CommState {
    fn drop(&mut self) {
        let (context, next) = (self.group.member(self.rank).context, self.sequence.next());
        if context == ContextId::WORLD {
            return;
        }
        self.shared.endpoint.with_unless_forked(|core| core.leave_communicator(context, next));
    }
}
