//! One ordered queue for each pattern, threaded through the slots of a pool.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::envelope::Pattern;

const NONE: u32 = u32::MAX;

/// A slot is in at most one of the queues. Each queue is sorted by its members' order numbers.
#[derive(Default)]
pub(super) struct Queues {
    ends: HashMap<Pattern, Ends>,
    nodes: Vec<Node>,
}

struct Ends {
    first: u32,
    last: u32,
    /// The member that last came back to its place, since the next often goes right after it.
    returned: u32,
}

#[derive(Clone, Copy, Default)]
struct Node {
    order: u64,
    before: u32,
    after: u32,
}

impl Queues {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The order number and slot of the queue's first member.
    #[inline]
    pub fn first(&self, pattern: Pattern) -> Option<(u64, usize)> {
        let slot = self.ends.get(&pattern)?.first as usize;
        Some((self.nodes[slot].order, slot))
    }

    pub fn insert(&mut self, pattern: Pattern, slot: usize, order: u64) {
        if slot >= self.nodes.len() {
            self.nodes.resize(slot + 1, Node::default());
        }
        let ends =
            self.ends.entry(pattern).or_insert(Ends { first: NONE, last: NONE, returned: NONE });
        let (mut before, mut after) = (ends.last, NONE);
        if before != NONE && self.nodes[before as usize].order > order {
            // It is coming back to its place, which is near the front, since it had been matched.
            let returned = std::mem::replace(&mut ends.returned, slot as u32);
            let is_nearer =
                self.nodes.get(returned as usize).is_some_and(|node| node.order < order);
            (before, after) = (NONE, if is_nearer { returned } else { ends.first });
            while self.nodes[after as usize].order < order {
                (before, after) = (after, self.nodes[after as usize].after);
            }
        }
        self.nodes[slot] = Node { order, before, after };
        match before {
            NONE => ends.first = slot as u32,
            _ => self.nodes[before as usize].after = slot as u32,
        }
        match after {
            NONE => ends.last = slot as u32,
            _ => self.nodes[after as usize].before = slot as u32,
        }
    }

    pub fn remove(&mut self, pattern: Pattern, slot: usize) {
        let Entry::Occupied(mut ends) = self.ends.entry(pattern) else {
            unreachable!("the slot is in this queue");
        };
        let Node { before, after, .. } = self.nodes[slot];
        if (before, after) == (NONE, NONE) {
            ends.remove();
            return;
        }
        if ends.get().returned == slot as u32 {
            ends.get_mut().returned = before;
        }
        match before {
            NONE => ends.get_mut().first = after,
            _ => self.nodes[before as usize].after = after,
        }
        match after {
            NONE => ends.get_mut().last = before,
            _ => self.nodes[after as usize].before = before,
        }
    }

    /// Every member's order number and slot, in no particular order.
    pub fn members(&self) -> impl Iterator<Item = (u64, usize)> {
        let next = |&slot: &u32| Some(self.nodes[slot as usize].after).filter(|&s| s != NONE);
        let slots = self.ends.values();
        let slots = slots.flat_map(move |ends| std::iter::successors(Some(ends.first), next));
        slots.map(|slot| (self.nodes[slot as usize].order, slot as usize))
    }
}
