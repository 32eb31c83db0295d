//! The posted and unexpected queues. Matching takes constant time, wildcards included.
//!
//! Exactly four patterns accept an envelope, one for each wildcard mask. A receive waits in the queue of its
//! pattern, and a message that arrives takes the oldest of up to four queue heads. A message waits
//! in the queues of all four of its patterns, and a receive takes the head of its own.

use std::collections::VecDeque;

use super::queues::Queues;
use crate::protocol::wire::{Envelope, Pattern, WILDCARD_MASKS};

/// Comparing an envelope with this many patterns takes as long as hashing it.
const MAX_SCANNED: usize = 8;

/// Receives that wait for a message.
#[derive(Default)]
pub(super) struct Posted {
    /// The newest receives, oldest first. They move to the hashed queues only when a message does not match the
    /// first of them, so messages that come in the order of their receives pay for no hashing.
    recent: VecDeque<PostedEntry>,
    /// How many more of those may be compared one by one, before hashing them would have been cheaper.
    scan_allowance: usize,
    queues: [Queues; WILDCARD_MASKS],
    queued: usize,
    /// The highest order number that any receive has had.
    newest: u64,
}

#[derive(Clone, Copy, Default)]
struct PostedEntry {
    pattern: Pattern,
    slot: usize,
    order: u64,
}

impl Posted {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued == 0 && self.recent.is_empty()
    }

    #[inline(always)]
    pub fn insert(&mut self, pattern: Pattern, slot: usize, order: u64) {
        // Written in place, for the reason given at `Table::insert_with`.
        *self.recent.push_back_mut(PostedEntry::default()) =
            PostedEntry { pattern: pattern.by_fields(), slot, order };
        self.scan_allowance = self.scan_allowance.wrapping_add(MAX_SCANNED);
        if order < self.newest {
            self.hash_recent();
        } else {
            self.newest = order;
        }
    }

    pub fn remove(&mut self, pattern: Pattern, slot: usize) {
        if self.recent.pop_back_if(|last| last.slot == slot).is_none() {
            self.hash_recent();
            self.unqueue(pattern.wildcard_mask(), slot);
        }
    }

    /// Whether some receive accepts `envelope`.
    #[inline(always)]
    pub fn accepts(&mut self, envelope: Envelope) -> bool {
        !self.is_empty() && self.search(envelope)
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> bool {
        // Many tasks that each post a receive in turn search only now and then.
        let len = self.recent.len();
        match self.scan_allowance.min(MAX_SCANNED * len).checked_sub(len) {
            Some(left) => self.scan_allowance = left,
            None if len > MAX_SCANNED => self.hash_recent(),
            None => {}
        }
        self.recent.iter().any(|entry| entry.pattern.accepts(envelope))
            || self.queued > 0 && self.oldest_queued(envelope).is_some()
    }

    /// Removes the oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn take(&mut self, envelope: Envelope) -> Option<usize> {
        if self.queued == 0 {
            let first = self.recent.front()?;
            if first.pattern.accepts(envelope) {
                let slot = first.slot;
                self.recent.pop_front();
                return Some(slot);
            }
        }
        self.take_by_hash(envelope)
    }

    #[inline(never)]
    fn hash_recent(&mut self) {
        self.queued += self.recent.len();
        for PostedEntry { pattern, slot, order } in self.recent.drain(..) {
            self.queues[pattern.wildcard_mask()].insert(pattern, slot, order);
        }
    }

    fn unqueue(&mut self, mask: usize, slot: usize) {
        self.queues[mask].remove(slot);
        self.queued -= 1;
    }

    #[inline(never)]
    fn take_by_hash(&mut self, envelope: Envelope) -> Option<usize> {
        self.take_queued(envelope).or_else(|| {
            let first = self.recent.pop_front_if(|first| first.pattern.accepts(envelope));
            first.map(|first| first.slot).or_else(|| {
                self.hash_recent();
                self.take_queued(envelope)
            })
        })
    }

    fn take_queued(&mut self, envelope: Envelope) -> Option<usize> {
        let (slot, mask) = self.oldest_queued(envelope)?;
        self.unqueue(mask, slot);
        Some(slot)
    }

    /// The slot and wildcard mask of the oldest receive in the hashed queues that accepts `envelope`.
    #[inline]
    fn oldest_queued(&self, envelope: Envelope) -> Option<(usize, usize)> {
        let mut oldest = None;
        for (mask, queues) in self.queues.iter().enumerate() {
            if !queues.is_empty()
                && let Some((order, slot)) = queues.first(envelope.pattern(mask))
                && oldest.is_none_or(|(best, _, _)| order < best)
            {
                oldest = Some((order, slot, mask));
            }
        }
        oldest.map(|(_, slot, mask)| (slot, mask))
    }
}

/// Messages that wait for a receive.
#[derive(Default)]
pub(super) struct Unexpected {
    queues: [Queues; WILDCARD_MASKS],
    /// The wildcard masks that receives have used. The queues of the other masks are not maintained.
    wildcards: [bool; WILDCARD_MASKS],
}

impl Unexpected {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues[0].is_empty()
    }

    pub fn insert(&mut self, envelope: Envelope, slot: usize, order: u64) {
        for (mask, queues) in self.kept() {
            queues.insert(envelope.pattern(mask), slot, order);
        }
    }

    pub fn remove(&mut self, slot: usize) {
        self.kept().for_each(|(_, queues)| queues.remove(slot));
    }

    /// The oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn first(
        &mut self,
        pattern: Pattern,
        envelope_at: impl Fn(usize) -> Envelope,
    ) -> Option<usize> {
        if self.is_empty() { None } else { self.search(pattern, envelope_at) }
    }

    #[inline(never)]
    fn search(
        &mut self,
        pattern: Pattern,
        envelope_at: impl Fn(usize) -> Envelope,
    ) -> Option<usize> {
        let mask = pattern.wildcard_mask();
        if mask != 0 && !std::mem::replace(&mut self.wildcards[mask], true) {
            let mut members: Vec<_> = self.queues[0].members().collect();
            members.sort_unstable();
            for (order, slot) in members {
                self.queues[mask].insert(envelope_at(slot).pattern(mask), slot, order);
            }
        }
        self.queues[mask].first(pattern).map(|(_, slot)| slot)
    }

    /// The messages with `envelope`, the oldest first.
    pub fn slots(&self, envelope: Envelope) -> impl Iterator<Item = usize> {
        let first = self.queues[0].first(envelope.pattern(0));
        first.into_iter().flat_map(|(_, first)| self.queues[0].ring(first))
    }

    fn kept(&mut self) -> impl Iterator<Item = (usize, &mut Queues)> {
        let wildcards = self.wildcards;
        self.queues.iter_mut().enumerate().filter(move |&(mask, _)| mask == 0 || wildcards[mask])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::peer::PeerId;
    use crate::protocol::tests::seeded;
    use crate::protocol::wire::ContextId;

    fn envelope() -> impl Strategy<Value = Envelope> {
        (0..2u32, 0..3u32, prop_oneof![0..2u64, Just(u64::MAX)]).prop_map(|(context, peer, tag)| {
            Envelope { context: ContextId(context), source: PeerId(peer), tag }
        })
    }

    /// Each step names a slot, which doubles as its order number, so members come and go anywhere
    /// in their queues. It then matches one envelope or pattern.
    fn steps() -> impl Strategy<Value = Vec<(usize, Envelope, usize, Envelope, usize)>> {
        vec((0..40usize, envelope(), 0..WILDCARD_MASKS, envelope(), 0..3 * WILDCARD_MASKS), 0..300)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_message_takes_the_oldest_receive_that_accepts_it(steps in steps()) {
            let (mut posted, mut model) = (Posted::default(), BTreeMap::new());
            for (slot, like, mask, arriving, chance) in steps {
                if let Some(pattern) = model.remove(&slot) {
                    posted.remove(pattern, slot);
                } else {
                    posted.insert(like.pattern(mask), slot, slot as u64);
                    model.insert(slot, like.pattern(mask));
                }
                if chance < WILDCARD_MASKS {
                    let oldest = model.iter().find(|(_, p)| p.accepts(arriving)).map(|(&s, _)| s);
                    prop_assert_eq!(posted.accepts(arriving), oldest.is_some());
                    prop_assert_eq!(posted.take(arriving), oldest);
                    oldest.map(|slot| model.remove(&slot));
                }
            }
        }

        #[test]
        fn a_receive_finds_the_oldest_message_that_it_accepts(steps in steps()) {
            let (mut unexpected, mut model) = (Unexpected::default(), BTreeMap::new());
            for (slot, arriving, _, like, mask) in steps {
                if model.remove(&slot).is_some() {
                    unexpected.remove(slot);
                } else {
                    unexpected.insert(arriving, slot, slot as u64);
                    model.insert(slot, arriving);
                }
                if mask < WILDCARD_MASKS {
                    let pattern = like.pattern(mask);
                    let oldest = model.iter().find(|(_, e)| pattern.accepts(**e)).map(|(&s, _)| s);
                    prop_assert_eq!(unexpected.first(pattern, |slot| model[&slot]), oldest);
                }
            }
        }
    }
}
