//! Collectives that cannot finish: noticing that ranks disagree, and telling those that wait.
//!
//! Every message of a collective carries its [`CollectiveTag`], and is checked as it arrives, whether or not this rank was
//! going to hear from its sender. One that disagrees is dropped.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::envelope::{Context, Lane};
use super::untold::OwnBreak;
use super::{CollectiveTag, Core, Scope};
use crate::peer::PeerId;
use crate::{Error, Result};

/// How many overlapping collectives are remembered after their end, to check messages that come late.
const REMEMBERED: usize = 1024;

/// So many collectives after another, it is no longer compared with new ones, whose numbers wrap.
const HORIZON: i64 = 1 << 32;

/// What has broken a communicator's collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A rank dropped the collective's future or the communicator, or failed in a way of its own.
    Left(PeerId),
    Closed(PeerId),
    Lost(PeerId),
    /// Two ranks asked for different things. Their stamps are equal if only a message showed it.
    Disagreed([(PeerId, CollectiveTag); 2]),
}

/// What a disagreement between `parties` means to the rank `me`, which is in the collective `ours`.
fn disagreement(parties: [(PeerId, CollectiveTag); 2], me: PeerId, ours: CollectiveTag) -> Error {
    let [(like, its), (unlike, theirs)] = match parties {
        [first, second] if second.0 == me || first.0 != me && second.1 == ours => [second, first],
        parties => parties,
    };
    let cause = if like == me || its == ours && theirs != ours {
        its.complaint(theirs)
    } else {
        let how = its.difference(theirs).map(|difference| format!(": it gives {difference}"));
        format!("disagrees with rank {} about `{}`{}", like.0, its.name(), how.unwrap_or_default())
    };
    Error::Collective { rank: unlike.index(), cause }
}

/// How a communicator's collectives stand at this rank.
#[derive(Default)]
pub(super) struct Course {
    /// The last that this rank has started with no other under way. All before it have ended.
    base: Option<CollectiveTag>,
    /// The latest that this rank has entered.
    newest: Option<CollectiveTag>,
    /// By serial number, the first stamp that has been seen of each after `base`, and whose it is.
    later: HashMap<u64, (CollectiveTag, PeerId)>,
    /// The serial numbers of those among them that have ended here, in that order.
    ended: VecDeque<u64>,
    /// The first that cannot finish, and why. Nor can any after it.
    broken: Option<(CollectiveTag, Fault)>,
    /// The first member to have died. None can finish since.
    lost: Option<PeerId>,
    /// The ranks of members that have dropped the communicator, at a time unknown, without ever having had a
    /// link to this rank. Only a collective that has a message to or from one is known to be unable to finish.
    deserters: Vec<usize>,
}

impl Course {
    pub fn is_broken(&self) -> bool {
        self.broken.is_some() || self.lost.is_some() || !self.deserters.is_empty()
    }

    /// What keeps the collective with `stamp` from finishing. A death comes first, since it makes others leave.
    fn fault(&self, stamp: CollectiveTag) -> Option<Fault> {
        let broken = self.broken.filter(|&(first, _)| !stamp.precedes(first));
        match broken.map(|(_, fault)| fault) {
            fault @ Some(Fault::Lost(_) | Fault::Disagreed(_)) => fault,
            fault => self.lost.map(Fault::Lost).or(fault),
        }
    }

    /// Notes the stamp that `rank` has for a collective. Returns another rank's if that disagrees.
    fn compare(&mut self, stamp: CollectiveTag, rank: PeerId) -> Option<(PeerId, CollectiveTag)> {
        match self.later.entry(stamp.serial()) {
            Entry::Vacant(entry) => _ = entry.insert((stamp, rank)),
            Entry::Occupied(entry) => {
                let (first, whose) = *entry.get();
                return (!first.agrees(stamp)).then_some((whose, first));
            }
        }
        None
    }

    /// Forgets all but the last `kept` of the overlapping collectives that have ended.
    fn forget_ended(&mut self, kept: usize) {
        for serial in self.ended.drain(..self.ended.len().saturating_sub(kept)) {
            self.later.remove(&serial);
        }
    }
}

impl Core {
    /// Notes that this rank is in the collective with `stamp`. `is_alone` says that all earlier ones had ended when
    /// it started. If not, [`leave_collective`](Self::leave_collective) follows.
    #[inline]
    pub fn enter_collective(&mut self, context: Context, stamp: CollectiveTag, is_alone: bool) {
        let Some(Scope { course, .. }) = self.scopes.get_mut(&context) else { return };
        if course.newest.is_none_or(|newest| newest.precedes(stamp)) {
            course.newest = Some(stamp);
        }
        if is_alone {
            course.base = Some(stamp);
        }
        if !is_alone || !course.later.is_empty() {
            self.compare_with_others(context, stamp, is_alone);
        }
    }

    #[inline(never)]
    fn compare_with_others(&mut self, context: Context, stamp: CollectiveTag, is_alone: bool) {
        let Some(Scope { course, .. }) = self.scopes.get_mut(&context) else { return };
        let other = if is_alone {
            course.forget_ended(0);
            let first = course.later.remove(&stamp.serial());
            first.filter(|(first, _)| !first.agrees(stamp)).map(|(first, whose)| (whose, first))
        } else {
            course.base.take_if(|base| stamp.since(*base) > HORIZON);
            course.compare(stamp, self.me)
        };
        if let Some(other) = other {
            self.on_break(context, stamp, Fault::Disagreed([(self.me, stamp), other]));
        }
    }

    /// Notes the end of a collective that started while another was under way.
    pub fn leave_collective(&mut self, context: Context, stamp: CollectiveTag) {
        if let Some(Scope { course, .. }) = self.scopes.get_mut(&context) {
            course.ended.push_back(stamp.serial());
            course.forget_ended(REMEMBERED);
        }
    }

    /// Why the collective with `stamp` cannot finish, if that is so. `is_partner` says which ranks its present step
    /// sends to or receives from.
    #[inline]
    pub fn check_collective(
        &self,
        context: Context,
        stamp: CollectiveTag,
        is_partner: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if self.broken_scopes == 0 { Ok(()) } else { self.find_break(context, stamp, is_partner) }
    }

    #[cold]
    fn find_break(
        &self,
        context: Context,
        stamp: CollectiveTag,
        is_partner: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let Some(Scope { course, group, .. }) = self.scopes.get(&context) else { return Ok(()) };
        let deserter = course.deserters.iter().find(|&&rank| is_partner(rank));
        let fault =
            course.fault(stamp).or(deserter.map(|&rank| Fault::Left(group.member(rank).peer)));
        match fault {
            Some(_) if let Some(reason) = &self.closing => Err(reason.clone()),
            Some(Fault::Lost(peer)) => Err(match self.refusal(peer) {
                Err(own @ Error::PeerLost { .. }) => own,
                _ => self.lost_error(peer, "another rank lost touch with it".into()),
            }),
            Some(Fault::Closed(peer)) => Err(self.closed_error(peer)),
            Some(Fault::Left(peer)) => Err(Error::CollectiveAbandoned { rank: peer.index() }),
            Some(Fault::Disagreed(parties)) => Err(disagreement(parties, self.me, stamp)),
            None => Ok(()),
        }
    }

    /// Checks the stamp of a collective's message that has arrived. Returns `false` if it disagrees.
    #[inline]
    pub(super) fn vet(&mut self, context: Context, source: PeerId, theirs: CollectiveTag) -> bool {
        let Some(Scope { course, .. }) = self.scopes.get_mut(&context.scope()) else { return true };
        let other = match course.base {
            Some(ours) if !ours.precedes(theirs) => {
                (!ours.agrees(theirs)).then_some((self.me, ours))
            }
            _ => course.compare(theirs, source),
        };
        if let Some(other) = other {
            self.on_break(context, other.1, Fault::Disagreed([other, (source, theirs)]));
        }
        other.is_none()
    }

    /// Notes that the blocks which this rank and `peer` have for each other do not fit together.
    pub fn note_misfit(
        &mut self,
        context: Context,
        ours: CollectiveTag,
        (peer, theirs): (PeerId, CollectiveTag),
    ) {
        self.on_break(context, ours, Fault::Disagreed([(self.me, ours), (peer, theirs)]));
    }

    /// Tells the other members that this rank will take no part in the collective with `stamp`, nor in
    /// any later one, so that none waits for it for ever.
    pub fn break_collectives(&mut self, context: Context, stamp: CollectiveTag, cause: &Error) {
        let Some(scope) = self.scopes.get(&context).filter(|_| self.closing.is_none()) else {
            return;
        };
        let peer = |rank| PeerId(rank as u32);
        let fault = scope.course.fault(stamp).unwrap_or(match *cause {
            Error::PeerLost { rank, .. } => Fault::Lost(peer(rank)),
            Error::PeerClosed { rank, .. } => Fault::Closed(peer(rank)),
            Error::CollectiveAbandoned { rank } => Fault::Left(peer(rank)),
            Error::Collective { rank, .. } => match scope.course.broken {
                // It was over a later one, which was under way at the same time.
                Some((_, fault @ Fault::Disagreed(_))) => fault,
                _ => Fault::Disagreed([(self.me, stamp), (peer(rank), stamp)]),
            },
            _ => Fault::Left(self.me),
        });
        if let Error::CollectiveAbandoned { rank } | Error::PeerClosed { rank, .. } = *cause {
            self.note_departure(peer(rank));
        }
        self.on_break(context, stamp, fault);
        self.spread_break(context, stamp, fault);
    }

    /// Tells the members of every communicator which collectives this rank, which is about to close, has missed.
    pub(super) fn break_all_collectives(&mut self) {
        let communicators = self.scopes.iter().filter(|(context, _)| context.lane() == Lane::User);
        let next = |course: &Course| course.newest.map_or(0, CollectiveTag::serial) + 1;
        let mut missed: Vec<_> =
            communicators.map(|(&c, scope)| (c, next(&scope.course))).collect();
        missed.sort_unstable_by_key(|(context, _)| context.0);
        for (context, serial) in missed {
            self.tell_linked_members(
                context,
                CollectiveTag::numbered(serial),
                Fault::Closed(self.me),
            );
        }
    }

    /// A member that has no link is told when it makes one, as it must to wait for this rank.
    fn spread_break(&mut self, context: Context, stamp: CollectiveTag, fault: Fault) {
        if let Some(own) = self.tell_linked_members(context, stamp, fault) {
            self.tell_later(own);
        }
    }

    /// Returns the break if some member has no link.
    fn tell_linked_members(
        &mut self,
        context: Context,
        stamp: CollectiveTag,
        fault: Fault,
    ) -> Option<OwnBreak> {
        let own =
            OwnBreak { group: self.scopes.get(&context)?.group.clone(), context, stamp, fault };
        let mut untold = own.group.size() - 1;
        for peer in self.peers() {
            if peer != self.me
                && self.links[peer.index()].is_made()
                && let Some(word) = own.word_for(peer)
            {
                self.queue_control(peer, word);
                untold -= 1;
            }
        }
        (untold > 0).then_some(own)
    }

    /// Takes another member's word that the collective with `stamp` cannot finish.
    #[cold]
    pub(super) fn on_told_of_break(
        &mut self,
        context: Context,
        stamp: CollectiveTag,
        fault: Fault,
    ) {
        let is_news = self.on_break(context, stamp, fault);
        match fault {
            // The program may stop polling once it has its error, so the death is passed on now.
            Fault::Lost(peer) => self.hear_of_loss(peer),
            // A rank that closes tells only its links, and those members may never enter the collective.
            Fault::Closed(_) if is_news && self.closing.is_none() => {
                self.spread_break(context.scope(), CollectiveTag::numbered(stamp.serial()), fault);
            }
            _ => {}
        }
    }

    /// Returns whether it is news.
    #[cold]
    fn on_break(&mut self, context: Context, first: CollectiveTag, fault: Fault) -> bool {
        let context = context.scope();
        let Some(Scope { course, .. }) = self.scopes.get_mut(&context) else { return false };
        if course.fault(first).is_some() {
            return false;
        }
        self.broken_scopes += usize::from(!course.is_broken());
        course.broken = Some((first, fault));
        if course.newest.is_some_and(|newest| !newest.precedes(first)) {
            self.rouse_collectives();
        }
        true
    }

    /// Fails the collectives of every communicator that has `peer`, which has died. Any of them may be waiting
    /// for a rank that has learnt of the death, and so will never come.
    pub(super) fn break_collectives_of(&mut self, peer: PeerId) {
        for (context, Scope { course, group, .. }) in &mut self.scopes {
            if context.lane() == Lane::User && group.rank_of(peer).is_some() {
                self.broken_scopes += usize::from(!course.is_broken());
                course.lost.get_or_insert(peer);
            }
        }
        self.rouse_collectives();
    }

    pub(super) fn on_desertion(&mut self, context: Context, rank: usize) {
        if let Some(Scope { course, .. }) = self.scopes.get_mut(&context)
            && !course.deserters.contains(&rank)
        {
            self.broken_scopes += usize::from(!course.is_broken());
            course.deserters.push(rank);
            self.rouse_collectives();
        }
    }

    /// Has whoever is in a collective check it again.
    fn rouse_collectives(&mut self) {
        // One that has no record would otherwise intercept its next message, and finish without a check.
        self.end_turn();
        for key in self.sends.select(|send| send.parcel.label.context.lane() == Lane::Internal) {
            self.sends[key].owner.inspect(|&owner| self.waiters.notify(owner));
        }
        for key in self.receives.select(|receive| receive.pattern.context.lane() == Lane::Internal)
        {
            self.waiters.notify(self.receives[key].owner);
        }
    }
}
