//! Collectives that cannot finish: noticing that ranks disagree, and telling those that wait.
//!
//! A collective's receives ask for its exact [`Stamp`]. So the message of a rank that disagrees matches
//! none of them, and is noticed as it joins the unexpected queue, whether or not this rank was going to
//! hear from that one.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::envelope::{Context, Envelope, Lane};
use super::untold::OwnBreak;
use super::{Core, Scope, Stamp};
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

/// How a communicator's collectives stand at this rank.
#[derive(Default)]
pub(super) struct Course {
    /// The last that this rank has entered.
    current: Stamp,
    /// By serial number, a message of each later one that another rank has entered, and its sender.
    ahead: HashMap<u32, (Stamp, PeerId)>,
    /// The first that cannot finish, and why. Nor can any after it.
    broken: Option<(Stamp, Fault)>,
    /// The ranks of members that have dropped the communicator, at a time unknown, without ever having had a
    /// link to this rank. Only a collective that has a message to or from one is known to be unable to finish.
    deserters: Vec<usize>,
}

impl Course {
    pub fn is_broken(&self) -> bool {
        self.broken.is_some() || !self.deserters.is_empty()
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

    /// Why the collective with `stamp` cannot finish, if that is so. `is_partner` says which ranks its present step
    /// sends to or receives from.
    #[inline]
    pub fn check_collective(
        &self,
        context: Context,
        stamp: Stamp,
        is_partner: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if self.broken_scopes == 0 { Ok(()) } else { self.find_break(context, stamp, is_partner) }
    }

    #[cold]
    fn find_break(
        &self,
        context: Context,
        stamp: Stamp,
        is_partner: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let Some(Scope { course, group, .. }) = self.scopes.get(&context) else { return Ok(()) };
        let deserter = course.deserters.iter().find(|&&rank| is_partner(rank));
        let fault =
            course.fault(stamp).or(deserter.map(|&rank| Fault::Left(group.member(rank).peer)));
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
        if untold > 0 {
            self.tell_later(own);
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
        self.broken_scopes += usize::from(!course.is_broken());
        course.broken = Some((first, fault));
        if !course.current.precedes(first) {
            self.rouse_collective(context);
        }
    }

    pub(super) fn on_desertion(&mut self, context: Context, rank: usize) {
        if let Some(Scope { course, .. }) = self.scopes.get_mut(&context)
            && !course.deserters.contains(&rank)
        {
            self.broken_scopes += usize::from(!course.is_broken());
            course.deserters.push(rank);
            self.rouse_collective(context);
        }
    }

    /// Has whoever is in a collective check it again.
    fn rouse_collective(&mut self, context: Context) {
        for key in self.sends.select(|send| send.parcel.label.context.lane() == Lane::Internal) {
            self.sends[key].owner.inspect(|&owner| self.waiters.notify(owner));
        }
        for key in self.receives.select(|receive| receive.pattern.context == context.internal()) {
            self.waiters.notify(self.receives[key].owner);
        }
    }
}
