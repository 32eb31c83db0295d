//! What a rank knows of one communicator's collectives: which are under way, and which cannot finish.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::Error;
use crate::peer::PeerId;
use crate::protocol::wire::{AbortCause, CollectiveTag, Revocation};

/// How many overlapping collectives are remembered after their end, to check messages that come late.
const MAX_ENDED: usize = 1024;

/// Sequence numbers wrap. A collective this far behind the newest is no longer compared with new ones.
const HORIZON: i64 = 1 << 32;

/// A rank, and its tag for a collective.
pub(super) type Party = (PeerId, CollectiveTag);

#[derive(Default)]
pub(super) struct CollectiveLog {
    /// The last collective that this rank started with no other under way. All before it have ended.
    base: Option<CollectiveTag>,
    /// The latest that this rank has entered.
    newest: Option<CollectiveTag>,
    /// By sequence number, the first tag that has been seen for each collective after `base`.
    later: HashMap<u64, Party>,
    /// The sequence numbers of those in `later` that have ended here, in that order.
    ended: VecDeque<u64>,
    /// The first collective that cannot finish, and why. Nor can any after it.
    aborted: Option<(CollectiveTag, AbortCause)>,
    /// The first member to have died. No collective can finish since.
    pub lost: Option<PeerId>,
    pub revocation: Option<Revocation>,
    /// The ranks of members that dropped the communicator, at an unknown time, before they had a link to this rank.
    /// Only a collective that exchanges a message with one of them is known to be unable to finish.
    pub departed: Vec<usize>,
}

impl CollectiveLog {
    /// Notes that this rank has entered a collective. Returns a rank that is known to disagree about it.
    #[inline]
    pub fn enter(&mut self, me: PeerId, tag: CollectiveTag, is_alone: bool) -> Option<Party> {
        if self.newest.is_none_or(|newest| newest.precedes(tag)) {
            self.newest = Some(tag);
        }
        if is_alone {
            self.base = Some(tag);
        }
        if is_alone && self.later.is_empty() { None } else { self.compare_own(me, tag, is_alone) }
    }

    #[inline(never)]
    fn compare_own(&mut self, me: PeerId, tag: CollectiveTag, is_alone: bool) -> Option<Party> {
        if is_alone {
            self.forget_ended(0);
            self.later.remove(&tag.sequence()).filter(|(_, first)| !first.agrees(tag))
        } else {
            self.base.take_if(|base| tag.since(*base) > HORIZON);
            self.compare((me, tag))
        }
    }

    /// Notes the end of a collective that started while another was under way.
    pub fn leave(&mut self, tag: CollectiveTag) {
        self.ended.push_back(tag.sequence());
        self.forget_ended(MAX_ENDED);
    }

    /// Notes the tag of a message. Returns a rank that disagrees with its sender.
    #[inline]
    pub fn on_message(&mut self, me: PeerId, theirs: Party) -> Option<Party> {
        match self.base {
            Some(ours) if !ours.precedes(theirs.1) => {
                (!ours.agrees(theirs.1)).then_some((me, ours))
            }
            _ => self.compare(theirs),
        }
    }

    fn compare(&mut self, party: Party) -> Option<Party> {
        let first = *self.later.entry(party.1.sequence()).or_insert(party);
        (!first.1.agrees(party.1)).then_some(first)
    }

    /// Forgets all but the last `kept` of the overlapping collectives that have ended.
    fn forget_ended(&mut self, kept: usize) {
        for sequence in self.ended.drain(..self.ended.len().saturating_sub(kept)) {
            self.later.remove(&sequence);
        }
    }

    /// The tag of the first collective that this rank has not entered.
    pub fn next_tag(&self) -> CollectiveTag {
        CollectiveTag::numbered(self.newest.map_or(0, CollectiveTag::sequence) + 1)
    }

    /// Whether any collective may be unable to finish.
    pub fn is_aborted(&self) -> bool {
        self.aborted.is_some()
            || self.revocation.is_some()
            || self.lost.is_some()
            || !self.departed.is_empty()
    }

    /// Why the collective with `tag` cannot finish. A death is preferred, since it makes other ranks leave.
    pub fn abort_cause(&self, tag: CollectiveTag) -> Option<AbortCause> {
        match self.aborted.filter(|&(first, _)| !tag.precedes(first)).map(|(_, cause)| cause) {
            cause @ Some(AbortCause::Lost(_) | AbortCause::Disagreed(_)) => cause,
            cause => self.lost.map(AbortCause::Lost).or(cause),
        }
    }

    pub fn disagreement(&self) -> Option<AbortCause> {
        Some(self.aborted?.1).filter(|cause| matches!(cause, AbortCause::Disagreed(_)))
    }

    /// Returns whether this rank has entered any of the collectives that this aborts.
    pub fn abort(&mut self, first: CollectiveTag, cause: AbortCause) -> bool {
        self.aborted = Some((first, cause));
        self.newest.is_some_and(|newest| !newest.precedes(first))
    }
}

/// The error that a disagreement gives the rank `me`, which is in the collective `ours`. It blames the party that
/// differs from this rank.
pub(super) fn disagreement(parties: [Party; 2], me: PeerId, ours: CollectiveTag) -> Error {
    let [(like, its), (unlike, theirs)] = match parties {
        [first, second] if second.0 == me || first.0 != me && second.1 == ours => [second, first],
        parties => parties,
    };
    let cause = if like == me || its == ours && theirs != ours {
        its.describe_mismatch(theirs)
    } else {
        let how = its.difference(theirs).map(|difference| format!(": it gives {difference}"));
        format!("disagrees with rank {} about `{}`{}", like.0, its.name(), how.unwrap_or_default())
    };
    Error::Collective { rank: unlike.index(), cause }
}
