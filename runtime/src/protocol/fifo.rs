//! A queue from whose middle an item can be withdrawn in constant time, amortised.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Job;

/// An item of a [`Fifo`].
pub(super) trait Item {
    /// The operation that may withdraw it. An operation has at most one item in each queue.
    fn job(&self) -> Option<Job>;
}

impl Item for Job {
    fn job(&self) -> Option<Job> {
        Some(*self)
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
    /// How many items of each operation have been withdrawn. They are its oldest.
    counts: HashMap<Job, usize>,
    total: usize,
}

impl Withdrawn {
    /// Forgets `item` if it is withdrawn, and returns whether it was. It is the oldest of its operation.
    fn take(&mut self, item: &impl Item) -> bool {
        let Some(Entry::Occupied(mut count)) = item.job().map(|job| self.counts.entry(job)) else {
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

impl<T: Item> Fifo<T> {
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

    /// Removes the item of `job`, which must have one here.
    pub fn withdraw(&mut self, job: Job) {
        if self.items.front().and_then(T::job) == Some(job) {
            self.pop_front();
        } else if self.items.pop_back_if(|item| item.job() == Some(job)).is_none() {
            let withdrawn = self.withdrawn.get_or_insert_default();
            *withdrawn.counts.entry(job).or_default() += 1;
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
    use crate::protocol::{OpId, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_behaves_as_a_list(steps in vec(0..14u64, 0..200)) {
            let (mut fifo, mut list) = (Fifo::default(), VecDeque::new());
            for step in steps {
                let job = Job::Send(OpId::from_bits(step));
                if step >= 12 {
                    prop_assert_eq!(fifo.pop_front(), list.pop_front());
                } else if list.contains(&job) {
                    fifo.withdraw(job);
                    list.retain(|other| *other != job);
                } else {
                    fifo.push_back(job);
                    list.push_back(job);
                }
                prop_assert!(fifo.iter().eq(&list));
                prop_assert_eq!((fifo.len(), fifo.front()), (list.len(), list.front()));
            }
        }
    }
}
