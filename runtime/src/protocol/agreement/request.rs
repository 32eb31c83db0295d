//! What a call asks of an agreement, and what the agreed ballot means for that call.

use std::sync::Arc;

use crate::peer::PeerId;
use crate::protocol::group::{Group, Member};
use crate::protocol::link::Links;
use crate::protocol::wire::{AgreementCall, Ballot, Joiner};
use crate::{Error, Result};

/// A call of `agree`, `shrink` or `subset`.
pub(crate) struct AgreementRequest {
    pub call: AgreementCall,
    /// The communicator that it was made on.
    pub parent: Arc<Group>,
    /// For `subset`: the ranks that take part, in their new order, and a digest that ignores that order.
    pub subset: Option<(Group, u64)>,
    pub flags: u64,
    /// The number of this rank's host.
    pub host: u32,
}

/// The result of an agreement, which is the same on every rank that gets one.
pub(crate) struct Agreed {
    pub flags: u64,
    /// The indices of the ranks that have gone. Without a subset, they are ranks of the communicator.
    pub missing: Vec<usize>,
    /// The new communicator, which is open, and the number of each member's host.
    pub communicator: Option<(Arc<Group>, Vec<u32>)>,
}

/// A request, with the indices that the ranks have in its agreement.
pub(super) struct Participants {
    pub request: AgreementRequest,
    /// In the order of the indices. A subset is sorted, since its ranks may disagree about its order.
    pub group: Arc<Group>,
    /// This rank's place in the new communicator, if the call makes one.
    pub joiner: Option<Joiner>,
}

impl Participants {
    pub fn new(request: AgreementRequest, joiner: Option<Joiner>) -> Self {
        let group = request.subset.as_ref().map_or(request.parent.clone(), |(listed, _)| {
            let mut members: Box<[Member]> = listed.members().collect();
            members.sort_unstable_by_key(|member| member.peer);
            Arc::new(Group::new(members))
        });
        Self { request, group, joiner }
    }

    pub fn peer(&self, index: u32) -> PeerId {
        self.group.member(index as usize).peer
    }

    pub fn index(&self, peer: PeerId) -> Option<u32> {
        self.group.rank_of(peer).map(|index| index as u32)
    }

    /// The contribution of the rank at index `me`.
    pub fn own_ballot(&self, links: &Links, me: u32) -> Ballot {
        let has_gone = |&index: &u32| index != me && links.check_open(self.peer(index)).is_err();
        Ballot {
            flags: self.request.flags,
            calls: [(self.request.call, me); 2],
            joiners: self.joiner.map(|joiner| (me, joiner)).into_iter().collect(),
            missing: (0..self.group.size() as u32).filter(has_gone).collect(),
        }
    }

    /// What the call returns if `ballot` is decided. The communicator has yet to be opened.
    pub fn result(&self, links: &Links, ballot: &Ballot) -> Result<Agreed> {
        let me = links.me();
        if self.index(me).is_some_and(|index| ballot.missing.contains(&index)) {
            return Err(excluded(links));
        }
        self.check_calls(ballot)?;
        if let (Some(_), Some(&index)) = (&self.request.subset, ballot.missing.first()) {
            let peer = self.peer(index);
            let cause = || "it has gone, or has dropped the communicator".to_owned();
            return links.check_open(peer).and_then(|()| Err(links.lost_error(peer, cause())));
        }
        let communicator = self.joiner.map(|joiner| {
            let (group, hosts) = self.new_group(ballot);
            let own = group.rank_of(me).map(|rank| group.member(rank).context);
            (own == Some(joiner.context))
                .then(|| (Arc::new(group), hosts))
                .ok_or_else(|| excluded(links))
        });
        let missing = ballot.missing.iter().map(|&index| index as usize).collect();
        Ok(Agreed { flags: ballot.flags, missing, communicator: communicator.transpose()? })
    }

    fn check_calls(&self, ballot: &Ballot) -> Result<()> {
        let ours = self.request.call;
        let Some(&(theirs, index)) = ballot.calls.iter().find(|(call, _)| *call != ours) else {
            return Ok(());
        };
        let cause = match (ours.name(), theirs.name()) {
            (ours, theirs) if ours == theirs => {
                format!("gives `{ours}` a list of ranks that is in another order, or is invalid")
            }
            (ours, theirs) => format!("is in `{theirs}`, while this rank is in `{ours}`"),
        };
        Err(Error::Collective { rank: self.peer(index).index(), cause })
    }

    fn new_group(&self, ballot: &Ballot) -> (Group, Vec<u32>) {
        let order = self.request.subset.as_ref().map_or(&*self.group, |(listed, _)| listed);
        let join = |Member { peer, .. }| {
            let index = self.index(peer).filter(|index| !ballot.missing.contains(index))?;
            let &Joiner { context, host } = ballot.joiners.get(&index)?;
            Some((Member { peer, context }, host))
        };
        let (members, hosts): (Vec<_>, _) = order.members().filter_map(join).unzip();
        (Group::new(members.into()).made_by(self.request.call.name()), hosts)
    }
}

pub(super) fn excluded(links: &Links) -> Error {
    let cause = "that is this rank: others have lost touch with it, and go on without it";
    links.lost_error(links.me(), cause.into())
}
