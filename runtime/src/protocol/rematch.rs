//! Keeping messages in order when a match is undone, because the receive or the send was dropped.
//!
//! Receives that hold later messages from the same sender must then move up. Moving them one by one would take
//! quadratic time when many are dropped together. So they are *displaced* instead: their messages go back to the
//! unexpected queue, and their futures are woken. Displaced receives are matched again, in the order of their
//! posting, when one is polled, before anything else is matched, and at the next tick.
//!
//! A claim keeps its message, and a collective's receives are never moved.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use telpher_datatype::zeroed_vec;

use super::arrival::Body;
use super::data::Source;
use super::envelope::{Context, Envelope, Lane};
use super::receive::{ReceiveKind, Stage};
use super::table::OpId;
use super::{Core, LISTENER};
use crate::peer::PeerId;
use crate::{Error, Status};

/// A message that a receive has consumed, and whose future has yet to report it.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub status: Status,
    /// Its place among all arrivals.
    pub order: u64,
}

/// The receives that hold a message. It is built when a match is undone, and kept up for about as long as
/// building it again would take, so that other programs pay nothing for it.
pub(super) struct Holders {
    /// Some have since let go of their message.
    by_place: BTreeMap<Place, OpId>,
    insertions_left: usize,
}

/// A message's context and source, the tag that its receive asks for, and its order.
type Place = (u32, PeerId, Option<u64>, u64);

impl Core {
    /// Notes that the receive `key` now holds the message in `slot`.
    #[inline]
    pub(super) fn note_match(&mut self, key: OpId, slot: usize) {
        if self.holders.is_some() {
            self.index_holder(key, slot);
        }
    }

    #[cold]
    fn index_holder(&mut self, key: OpId, slot: usize) {
        let place = self.place_of(key, slot);
        self.holders.take_if(|holders| holders.insertions_left == 0);
        if let Some(holders) = &mut self.holders {
            holders.insertions_left -= 1;
            holders.by_place.insert(place, key);
        }
    }

    fn place_of(&self, key: OpId, slot: usize) -> Place {
        let (message, tag) = (&self.messages[slot], self.receives[key].pattern.tag);
        (message.envelope.context.0, message.envelope.source, tag, message.order)
    }

    /// The slot of the message that a receive holds, if it could change to another.
    fn held_by(&self, key: OpId) -> Option<usize> {
        let receive =
            self.receives.get(key).filter(|receive| receive.role == ReceiveKind::Receive)?;
        if let Stage::Matched(slot) = receive.stage { Some(slot) } else { None }
    }

    /// Whether undoing a match of a message with `envelope` can concern other receives. The link counts
    /// `unqueued` messages that neither a receive nor the queue has.
    fn may_displace(&self, Envelope { context, source, .. }: Envelope, unqueued: usize) -> bool {
        let link = &self.links[source.index()];
        let queued: usize = link.lanes.iter().map(|lane| lane.ledger.held().messages).sum();
        (link.messages > queued + unqueued || self.posted.has_displaced())
            && context.lane() != Lane::Internal
            && self.scopes.contains_key(&context.scope())
    }

    /// Passes on a message that is in no queue, and whose receive has gone.
    pub(super) fn give_back(&mut self, slot: usize) {
        let mut returned = Vec::new();
        if self.may_displace(self.messages[slot].envelope, 1) {
            returned.push(slot);
            self.displace_later_holders(&mut returned);
        }
        if returned.len() > 1 || !returned.is_empty() && self.posted.has_displaced() {
            self.requeue(returned);
        } else {
            self.rematch(slot);
        }
    }

    /// Finds another message for a receive whose own, which had this envelope and order, was withdrawn.
    pub(super) fn replace_withdrawn(&mut self, key: OpId, envelope: Envelope, order: u64) {
        let (pattern, mut returned) = (self.receives[key].pattern, Vec::new());
        self.receives[key].stage = Stage::Waiting;
        if self.may_displace(envelope, 0) {
            let exact = pattern.tag.map_or(Some(0)..=Some(u64::MAX), |tag| Some(tag)..=Some(tag));
            for tags in [exact, None..=None] {
                self.displace_holders(envelope, tags, order, pattern.tag, &mut returned);
            }
            self.displace_later_holders(&mut returned);
        }
        if self.posted.has_displaced() {
            self.displace(key);
            self.requeue(returned);
        } else {
            self.seek(key);
        }
    }

    /// Displaces each receive that accepts one of the `returned` messages and holds a later one, which is then
    /// returned too.
    fn displace_later_holders(&mut self, returned: &mut Vec<usize>) {
        let mut next = 0;
        while let Some(&slot) = returned.get(next) {
            let (envelope, order) = (self.messages[slot].envelope, self.messages[slot].order);
            for tag in [Some(envelope.tag), None] {
                self.displace_holders(envelope, tag..=tag, order, None, returned);
            }
            next += 1;
        }
    }

    /// Displaces the receives that ask for one of `tags`, and hold a message that is later than `order`, has
    /// the context and source of `like`, and has `held_tag` if that is given.
    fn displace_holders(
        &mut self,
        like: Envelope,
        tags: RangeInclusive<Option<u64>>,
        order: u64,
        held_tag: Option<u64>,
        returned: &mut Vec<usize>,
    ) {
        let mut holders = self.holders.take().unwrap_or_else(|| self.find_holders());
        let place = |tag, order| (like.context.0, like.source, tag, order);
        let range = place(*tags.start(), order + 1)..=place(*tags.end(), u64::MAX);
        let mut found = Vec::new();
        let spent = holders.by_place.extract_if(range, |&place, &mut key| {
            let slot = self.held_by(key).filter(|&slot| self.place_of(key, slot) == place);
            let Some(slot) = slot else { return true };
            let tag = self.messages[slot].envelope.tag;
            let is_wanted = place.3 > order && held_tag.is_none_or(|held| held == tag);
            found.extend(is_wanted.then_some((key, slot)));
            is_wanted
        });
        spent.for_each(drop);
        self.holders = Some(holders);
        for (key, slot) in found {
            self.unstall_receive(key, like.source);
            self.restart_transfer(slot);
            self.displace(key);
            returned.push(slot);
        }
    }

    fn find_holders(&self) -> Holders {
        let keys = self.receives.select(|receive| matches!(receive.stage, Stage::Matched(_)));
        let entry = |key| Some((self.place_of(key, self.held_by(key)?), key));
        let by_place = keys.into_iter().filter_map(entry).collect();
        Holders { by_place, insertions_left: 2 * self.receives.capacity() }
    }

    /// The receive is in no queue, and holds no message any more.
    fn displace(&mut self, key: OpId) {
        let receive = &mut self.receives[key];
        receive.stage = Stage::Displaced;
        self.posted.displace(receive.order, key.slot());
        self.waiters.notify(receive.owner);
        self.burn(0);
        self.waiters.due.extend(self.alarms.ticks.take());
    }

    /// Queues messages, and displaces whatever waits for one: an earlier receive may have a better right to it.
    fn requeue(&mut self, mut slots: Vec<usize>) {
        // The latest first, so that each goes right before the last.
        slots.sort_unstable_by_key(|&slot| std::cmp::Reverse(self.messages[slot].order));
        for slot in slots {
            self.queue_message(slot);
            let envelope = self.messages[slot].envelope;
            while let Some(waiting) =
                self.posted.take(envelope).or_else(|| self.probes.take(envelope))
            {
                self.displace(self.receives.key_at(waiting));
            }
        }
    }

    /// Matches all displaced receives again.
    #[inline]
    pub(super) fn rematch_displaced(&mut self) {
        if self.posted.has_displaced() {
            self.rematch_displaced_up_to(u64::MAX);
        }
    }

    #[cold]
    pub(super) fn rematch_displaced_up_to(&mut self, order: u64) {
        while let Some(slot) = self.posted.next_displaced(order) {
            let key = self.receives.key_at(slot);
            self.receives[key].stage = Stage::Waiting;
            self.seek(key);
        }
    }

    /// What a receive would consume if it completed now.
    #[inline]
    pub fn receipt(&self, key: OpId) -> Option<Receipt> {
        let Stage::Matched(slot) = self.receives[key].stage else { return None };
        Some(Receipt { status: self.messages[slot].status, order: self.messages[slot].order })
    }

    /// Returns a message that was consumed and never reported to its place in the queue. `outcome` is the memory
    /// that it was received into, or the error that it caused, which its next receive then gets.
    #[cold]
    pub fn put_back(
        &mut self,
        context: Context,
        Receipt { status, order }: Receipt,
        outcome: Result<&dyn Source, Error>,
    ) {
        let source = match self.scopes.get(&context) {
            _ if self.closing.is_some() => return,
            // A client that has been forgotten has no handle, so only receives from any peer can want this.
            _ if self.is_listener() => self.find_connection(status.source()).unwrap_or(LISTENER),
            Some(scope) => scope.group.member(status.source()).peer,
            None => return,
        };
        if self.links[source.index()].is_hung_up {
            return;
        }
        let copy = outcome.and_then(|received| {
            let mut copy = zeroed_vec(status.len()).ok_or_else(|| {
                Error::system(format!("keep {status}"), std::io::ErrorKind::OutOfMemory)
            })?;
            received.pack(0, &mut copy);
            Ok(copy)
        });
        let envelope = Envelope { context, source, tag: status.tag() };
        let slot = self.keep(envelope, status, Body::Returned(copy.map_err(Box::new)));
        self.messages[slot].order = order;
        self.give_back(slot);
        self.vacate(source);
    }
}
