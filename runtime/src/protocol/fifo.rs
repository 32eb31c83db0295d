//! A queue from whose middle an item can be withdrawn in constant time, amortised.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::table::{OpId, OpRef};

/// An item of a [`Fifo`].
pub(super) trait Withdrawable {
    /// The operation that may withdraw it. An operation has at most one item in each queue.
    fn op(&self) -> Option<OpRef>;
}

impl Withdrawable for OpRef {
    fn op(&self) -> Option<OpRef> {
        Some(*self)
    }
}

/// Only sends are queued by their id alone.
impl Withdrawable for OpId {
    fn op(&self) -> Option<OpRef> {
        Some(OpRef::Send(*self))
    }
}

/// A withdrawn item stays in `items` until it reaches the front, or until half of them are withdrawn. So the
/// first item is never a withdrawn one.
pub(super) struct Fifo<T> {
    items: VecDeque<T>,
    withdrawn: Option<Box<Withdrawn>>,
}

#[derive(Clone, Default)]
struct Withdrawn {
    /// How many items of each operation have been withdrawn. They are that operation's oldest.
    counts: HashMap<OpRef, usize>,
    total: usize,
}

impl Withdrawn {
    /// Forgets `item` if it is withdrawn, and returns whether it was. `item` must be its operation's oldest.
    fn take(&mut self, item: &impl Withdrawable) -> bool {
        let Some(Entry::Occupied(mut count)) = item.op().map(|op| self.counts.entry(op)) else {
            return false;
        };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
        self.total -= 1;
        true
    }
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), withdrawn: None }
    }
}

impl<T: Withdrawable> Fifo<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn len(&self) -> usize {
        self.items.len() - self.withdrawn.as_ref().map_or(0, |withdrawn| withdrawn.total)
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.items.front()
    }

    #[inline]
    pub fn push_back(&mut self, item: T) {
        self.items.push_back(item);
    }

    /// Puts back the item that has just been popped.
    pub fn push_front(&mut self, item: T) {
        self.items.push_front(item);
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<T> {
        let item = self.items.pop_front();
        if let Some(withdrawn) = &mut self.withdrawn {
            while self.items.pop_front_if(|item| withdrawn.take(item)).is_some() {}
            self.withdrawn.take_if(|withdrawn| withdrawn.total == 0);
        }
        item
    }

    /// Removes the item of `op`, which must have one here.
    pub fn withdraw(&mut self, op: OpRef) {
        if self.items.front().and_then(T::op) == Some(op) {
            self.pop_front();
        } else if self.items.pop_back_if(|item| item.op() == Some(op)).is_none() {
            let withdrawn = self.withdrawn.get_or_insert_default();
            *withdrawn.counts.entry(op).or_default() += 1;
            withdrawn.total += 1;
            if 2 * withdrawn.total > self.items.len() {
                self.items.retain(|item| !withdrawn.take(item));
                self.withdrawn = None;
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let mut withdrawn = self.withdrawn.as_deref().cloned().unwrap_or_default();
        self.items.iter().filter(move |item| !withdrawn.take(*item))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_behaves_as_a_list(steps in vec(0..14u64, 0..200)) {
            let (mut fifo, mut list) = (Fifo::default(), VecDeque::new());
            for step in steps {
                let op = OpRef::Send(OpId::from_bits(step));
                if step >= 12 {
                    prop_assert_eq!(fifo.pop_front(), list.pop_front());
                } else if list.contains(&op) {
                    fifo.withdraw(op);
                    list.retain(|other| *other != op);
                } else {
                    fifo.push_back(op);
                    list.push_back(op);
                }
                prop_assert!(fifo.iter().eq(&list));
                prop_assert_eq!((fifo.len(), fifo.front()), (list.len(), list.front()));
            }
        }
    }
}
