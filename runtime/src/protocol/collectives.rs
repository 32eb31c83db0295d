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

/// What has broken a communicator's collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A rank dropped the collective's future or the communicator, or failed in a way of its own.
    Left(PeerId),
    Closed(PeerId),
    Lost(PeerId),
    /// Two ranks asked for different things. Their stamps are equal if only a message showed it.
    Disagreed([(PeerId, Stamp); 2]),
}

impl Fault {
    /// What it means to the rank `me`, which is in the collective `ours`.
    fn error(self, me: PeerId, ours: Stamp) -> Error {
        let parties = match self {
            Self::Left(rank) => return Error::CollectiveAbandoned { rank: rank.index() },
            Self::Closed(rank) => return Error::PeerClosed { rank: rank.index(), address: None },
            Self::Lost(rank) => {
                let cause = "another rank lost touch with it".into();
                return Error::PeerLost { rank: rank.index(), address: None, cause };
            }
            Self::Disagreed(parties) => parties,
        };
        let [(like, its), (unlike, theirs)] = match parties {
            [first, second] if second.0 == me || first.0 != me && second.1 == ours => {
                [second, first]
            }
            parties => parties,
        };
        let cause = if like == me || its == ours && theirs != ours {
            its.complaint(theirs)
        } else {
            format!("disagrees with rank {} about `{}`", like.0, its.name())
        };
        Error::Collective { rank: unlike.index(), cause }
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
    fault: Fault,
}

impl OwnBreak {
    fn word_for(&self, peer: PeerId) -> Option<Control> {
        let Self { stamp, fault, .. } = *self;
        let context = self.group.member(self.group.rank_of(peer)?).context;
        Some(Control::Break { context, stamp, fault })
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
    broken: Option<(Stamp, Fault)>,
}

impl Course {
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// What keeps the collective with `stamp` from finishing.
    fn fault(&self, stamp: Stamp) -> Option<Fault> {
        self.broken.filter(|&(first, _)| !stamp.precedes(first)).map(|(_, fault)| fault)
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
            self.on_break(context, stamp, Fault::Disagreed([(self.me, stamp), (peer, theirs)]));
        }
    }

    /// Why the collective with `stamp` cannot finish, if that is so.
    #[inline]
    pub fn check_collective(&self, context: Context, stamp: Stamp) -> Result<()> {
        if self.broken_scopes == 0 { Ok(()) } else { self.find_break(context, stamp) }
    }

    #[cold]
    fn find_break(&self, context: Context, stamp: Stamp) -> Result<()> {
        let fault = self.scopes.get(&context).and_then(|scope| scope.course.fault(stamp));
        fault.map_or(Ok(()), |fault| Err(fault.error(self.me, stamp)))
    }

    /// Checks a collective's message that no receive was waiting for.
    pub(super) fn vet(&mut self, Envelope { context, source, tag }: Envelope) {
        let Some(scope) = self.scopes.get_mut(&context.scope()) else { return };
        let (ours, theirs) = (scope.course.current, Stamp(tag));
        if ours.precedes(theirs) {
            match scope.course.ahead.entry(theirs.serial()) {
                Entry::Vacant(entry) => _ = entry.insert((theirs, source)),
                Entry::Occupied(entry) if entry.get().0 != theirs => {
                    let (first, sender) = *entry.get();
                    self.on_break(
                        context,
                        theirs,
                        Fault::Disagreed([(sender, first), (source, theirs)]),
                    );
                }
                Entry::Occupied(_) => {}
            }
        } else if ours != theirs {
            self.on_break(context, ours, Fault::Disagreed([(self.me, ours), (source, theirs)]));
        }
    }

    /// Tells the other members that this rank will take no part in the collective with `stamp`, nor in
    /// any later one, so that none waits for it for ever. A member that has no link is told when it
    /// makes one, as it must to wait for this rank.
    pub fn break_collectives(&mut self, context: Context, stamp: Stamp, cause: &Error) {
        let Some(scope) = self.scopes.get(&context).filter(|_| self.closing.is_none()) else {
            return;
        };
        let peer = |rank| PeerId(rank as u32);
        let fault = scope.course.fault(stamp).unwrap_or(match *cause {
            Error::PeerLost { rank, .. } => Fault::Lost(peer(rank)),
            Error::PeerClosed { rank, .. } => Fault::Closed(peer(rank)),
            Error::CollectiveAbandoned { rank } => Fault::Left(peer(rank)),
            Error::Collective { rank, .. } => {
                Fault::Disagreed([(self.me, stamp), (peer(rank), stamp)])
            }
            _ => Fault::Left(self.me),
        });
        let own = OwnBreak { group: scope.group.clone(), context, stamp, fault };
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

    #[cold]
    pub(super) fn on_break(&mut self, context: Context, first: Stamp, fault: Fault) {
        let context = context.scope();
        let Some(course) = self.scopes.get_mut(&context).map(|scope| &mut scope.course) else {
            return;
        };
        if course.fault(first).is_some() {
            return;
        }
        self.broken_scopes += usize::from(course.broken.replace((first, fault)).is_none());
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
