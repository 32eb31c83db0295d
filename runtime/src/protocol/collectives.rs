//! Collectives that cannot finish: noticing that ranks disagree, and telling those that wait.
//!
//! A collective's receives ask for its exact [`Stamp`]. So the message of a rank that disagrees matches
//! none of them, and is noticed as it joins the unexpected queue, whether or not this rank was going to
//! hear from that one.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::envelope::{Context, Envelope, Lane};
use super::frame::Control;
use super::{Core, Group, Stamp};
use crate::transport::PeerId;
use crate::{Error, Result};

/// What a rank did to break a communicator's collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// It dropped the collective's future or the communicator, or failed in a way of its own.
    Left,
    Closed,
    Lost,
    /// It found that another rank had asked for something else.
    Disagreed,
}

impl Fault {
    pub(super) const ALL: [Self; 4] = [Self::Left, Self::Closed, Self::Lost, Self::Disagreed];

    fn error(self, rank: PeerId) -> Error {
        let rank = rank.index();
        match self {
            Self::Left => Error::CollectiveAbandoned { rank },
            Self::Closed => Error::PeerClosed { rank },
            Self::Lost => Error::PeerLost { rank, cause: "another rank lost touch with it".into() },
            Self::Disagreed => {
                let cause = "disagrees with another on the operation, root, length or type".into();
                Error::Collective { rank, cause }
            }
        }
    }
}

/// The dropped communicators whose members are still told of that when they first connect. Each keeps
/// its group, so a program that makes them in a loop needs a bound.
const REMEMBERED: usize = 256;

/// A break by this rank that some members have not heard of.
pub(super) struct OwnBreak {
    group: Arc<Group>,
    context: Context,
    stamp: Stamp,
    rank: PeerId,
    fault: Fault,
}

impl OwnBreak {
    fn word_for(&self, peer: PeerId) -> Option<Control> {
        let Self { stamp, rank, fault, .. } = *self;
        let context = self.group.member(self.group.rank_of(peer)?).context;
        Some(Control::Break { context, stamp, rank, fault })
    }
}

/// How a communicator's collectives stand at this rank.
#[derive(Default)]
pub(super) struct Course {
    /// The last that this rank has entered.
    current: Stamp,
    /// By serial number, a message of each later one that another rank has entered, and its sender.
    ahead: HashMap<u32, (Stamp, PeerId)>,
    /// The first that cannot finish, and why. Nor can any after it.
    broken: Option<(Stamp, Error)>,
}

impl Course {
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }
}

impl Core {
    /// Notes that this rank is in the collective with `stamp`.
    #[inline]
    pub fn enter_collective(&mut self, context: Context, stamp: Stamp) {
        let Some(scope) = self.scopes.get_mut(&context) else { return };
        scope.course.current = stamp;
        if !scope.course.ahead.is_empty()
            && let Some((theirs, peer)) = scope.course.ahead.remove(&stamp.serial())
            && theirs != stamp
        {
            self.on_disagreement(context, stamp, theirs, peer);
        }
    }

    /// Why the collective with `stamp` cannot finish, if that is so.
    #[inline]
    pub fn check_collective(&self, context: Context, stamp: Stamp) -> Result<()> {
        if self.broken_scopes == 0 { Ok(()) } else { self.find_break(context, stamp) }
    }

    #[cold]
    fn find_break(&self, context: Context, stamp: Stamp) -> Result<()> {
        match self.scopes.get(&context).and_then(|scope| scope.course.broken.as_ref()) {
            Some((first, error)) if !stamp.precedes(*first) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Checks a collective's message that no receive was waiting for.
    pub(super) fn vet(&mut self, Envelope { context, source, tag }: Envelope) {
        let Some(scope) = self.scopes.get_mut(&context.scope()) else { return };
        let (ours, theirs) = (scope.course.current, Stamp(tag));
        if ours.precedes(theirs) {
            match scope.course.ahead.entry(theirs.serial()) {
                Entry::Vacant(entry) => _ = entry.insert((theirs, source)),
                Entry::Occupied(entry) if entry.get().0 != theirs => {
                    self.on_break(context, theirs, source, Fault::Disagreed);
                }
                Entry::Occupied(_) => {}
            }
        } else if ours != theirs {
            self.on_disagreement(context.scope(), ours, theirs, source);
        }
    }

    #[cold]
    fn on_disagreement(&mut self, context: Context, ours: Stamp, theirs: Stamp, peer: PeerId) {
        let error = Error::Collective { rank: peer.index(), cause: ours.complaint(theirs) };
        self.note_break(context, ours, error);
    }

    /// Tells the other members that this rank will take no part in the collective with `stamp`, nor in
    /// any later one, so that none waits for it for ever. A member that has no link is told when it
    /// makes one, as it must to wait for this rank.
    pub fn break_collectives(&mut self, context: Context, stamp: Stamp, cause: &Error) {
        let (rank, fault) = match *cause {
            Error::PeerLost { rank, .. } => (PeerId(rank as u32), Fault::Lost),
            Error::PeerClosed { rank } => (PeerId(rank as u32), Fault::Closed),
            Error::CollectiveAbandoned { rank } => (PeerId(rank as u32), Fault::Left),
            Error::Collective { rank, .. } => (PeerId(rank as u32), Fault::Disagreed),
            _ => (self.me, Fault::Left),
        };
        let Some(scope) = self.scopes.get(&context).filter(|_| self.closing.is_none()) else {
            return;
        };
        let own = OwnBreak { group: scope.group.clone(), context, stamp, rank, fault };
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
        // An earlier break of the same communicator says all that this one would.
        if untold > 0 && self.own_breaks.iter().all(|earlier| earlier.context != context) {
            self.own_breaks.push_back(own);
            let is_dropped = |own: &OwnBreak| !self.scopes.contains_key(&own.context);
            if self.own_breaks.iter().filter(|own| is_dropped(own)).count() > REMEMBERED {
                self.own_breaks.iter().position(is_dropped).map(|old| self.own_breaks.remove(old));
            }
        }
    }

    /// Tells a peer whose link has just come up of the breaks that it has missed.
    pub(super) fn tell_of_breaks(&mut self, peer: PeerId) {
        if self.closing.is_none() {
            let words = self.own_breaks.iter().filter_map(|own| own.word_for(peer));
            self.links[peer.index()].control.extend(words);
        }
    }

    pub(super) fn on_break(&mut self, context: Context, first: Stamp, rank: PeerId, fault: Fault) {
        self.note_break(context.scope(), first, fault.error(rank));
    }

    fn note_break(&mut self, context: Context, first: Stamp, error: Error) {
        let Some(course) = self.scopes.get_mut(&context).map(|scope| &mut scope.course) else {
            return;
        };
        if course.broken.as_ref().is_some_and(|(known, _)| !first.precedes(*known)) {
            return;
        }
        self.broken_scopes += usize::from(course.broken.replace((first, error)).is_none());
        if course.current.precedes(first) {
            return;
        }
        // Whoever is in a collective checks it again.
        for key in self.sends.select(|send| send.parcel.label.context.lane() == Lane::Internal) {
            self.sends[key].owner.inspect(|&owner| self.waiters.notify(owner));
        }
        for key in self.receives.select(|receive| receive.pattern.context == context.internal()) {
            self.waiters.notify(self.receives[key].owner);
        }
    }
}
