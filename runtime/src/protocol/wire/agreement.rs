//! The messages of an [agreement](crate::protocol::agreement). Each is a postcard value, in as many frames as it needs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{CommunicatorId, ContextId};

/// Names an agreement, in the same way on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct AgreementId {
    pub communicator: CommunicatorId,
    /// A digest of the ranks that take part, or `None` if all do.
    pub subset: Option<u64>,
    /// How many agreements those ranks have started before it.
    pub sequence: u64,
}

/// The call that has started an agreement. All ranks must make the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum AgreementCall {
    Agree,
    Shrink,
    /// With a digest of the list, in its order.
    Subset(u64),
}

impl AgreementCall {
    pub fn name(self) -> &'static str {
        match self {
            Self::Agree => "agree",
            Self::Shrink => "shrink",
            Self::Subset(_) => "subset",
        }
    }
}

/// What a rank tells the others of its place in a new communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Joiner {
    pub context: ContextId,
    pub host: u32,
}

/// The contributions of some ranks, which are named by their indices. Merging one in twice changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ballot {
    /// The bitwise and of their flags.
    pub flags: u64,
    /// The least and the greatest of their calls, each with a rank that has made it.
    pub calls: [(AgreementCall, u32); 2],
    /// Empty unless they make a communicator.
    pub joiners: BTreeMap<u32, Joiner>,
    /// The ranks that any of them has found gone.
    pub missing: BTreeSet<u32>,
}

impl Ballot {
    pub fn merge(&mut self, other: &Self) {
        self.flags &= other.flags;
        self.calls = [self.calls[0].min(other.calls[0]), self.calls[1].max(other.calls[1])];
        self.joiners.extend(&other.joiners);
        self.missing.extend(&other.missing);
    }

    /// Whether every index in it is below `size`.
    pub fn fits(&self, size: usize) -> bool {
        let callers = self.calls.iter().map(|(_, index)| index);
        callers.chain(self.joiners.keys()).chain(&self.missing).all(|&it| (it as usize) < size)
    }
}

/// A result that is not final yet, and the index of the root that proposes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub root: u32,
    pub ballot: Ballot,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum AgreementStep {
    /// The sender has started, and waits for the receiver as its parent or its child.
    Enter,
    /// To a parent: the contributions of the sender's whole subtree.
    Contribute(Ballot),
    /// To a child.
    Propose(Proposal),
    /// To a parent: the sender's whole subtree holds the proposal of this root.
    Accept { root: u32 },
    /// The result is final.
    Decide(Ballot),
    /// The sender takes no part, or no further part.
    Absent,
    /// The sender has been told that the receiver has gone, and ignores it.
    Excluded,
}

impl AgreementStep {
    /// Whether its sender waits for the receiver.
    pub fn needs_answer(&self) -> bool {
        !matches!(self, Self::Decide(_) | Self::Absent | Self::Excluded)
    }

    pub fn ballot(&self) -> Option<&Ballot> {
        match self {
            Self::Contribute(ballot) | Self::Decide(ballot) => Some(ballot),
            Self::Propose(proposal) => Some(&proposal.ballot),
            _ => None,
        }
    }
}
