//! The futures that wait on operations, and how they are told of news.

use std::collections::VecDeque;
use std::task::Waker;

use slab::Slab;

/// Names one future, which may wait on any number of operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WaiterId(u32);

/// The future that an operation belongs to, and its number among that future's operations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    pub waiter: WaiterId,
    pub member: u32,
}

impl From<WaiterId> for Waiter {
    fn from(waiter: WaiterId) -> Self {
        Self { waiter, member: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Waiters {
    slots: Slab<Slot>,
    /// The queues of request sets that have gone, for the next ones.
    spare_news: Vec<VecDeque<u32>>,
    /// The future whose poll is running.
    current: Option<WaiterId>,
    /// Whether the current future has news that it has not looked at.
    stirred: bool,
    /// It has had news that needs no step.
    fed: bool,
    parked: usize,
    /// To be woken once the endpoint's lock is released.
    pub due: VecDeque<Waker>,
}

struct Slot {
    waker: Option<Waker>,
    /// For a request set, the members that have news. Some may be named twice, or be gone.
    news: Option<VecDeque<u32>>,
}

impl Waiters {
    #[inline]
    pub fn add(&mut self) -> WaiterId {
        WaiterId(self.slots.insert(Slot { waker: None, news: None }) as u32)
    }

    /// Adds a waiter that wants to know which of its operations have news.
    pub fn add_set(&mut self) -> WaiterId {
        let news = Some(self.spare_news.pop().unwrap_or_default());
        WaiterId(self.slots.insert(Slot { waker: None, news }) as u32)
    }

    /// Removes a waiter that is not parked.
    #[inline]
    pub fn remove(&mut self, id: WaiterId) {
        let slot = self.slots.remove(id.0 as usize);
        debug_assert!(slot.waker.is_none());
        if let Some(mut news) = slot.news {
            news.clear();
            self.spare_news.push(news);
        }
    }

    /// Starts a future's turn. Returns the waker that it had parked with, if no news has come since.
    #[inline]
    pub fn enter(&mut self, id: WaiterId) -> Option<Waker> {
        (self.current, self.stirred) = (Some(id), false);
        let waker = self.slots[id.0 as usize].waker.take();
        self.parked -= usize::from(waker.is_some());
        waker
    }

    #[inline]
    pub fn leave(&mut self) {
        (self.current, self.stirred, self.fed) = (None, false, false);
    }

    pub fn park(&mut self, id: WaiterId, waker: Waker) {
        self.slots[id.0 as usize].waker = Some(waker);
        self.parked += 1;
    }

    #[inline]
    pub fn any_parked(&self) -> bool {
        self.parked > 0
    }

    /// Whether the current future has had news since it last asked.
    #[inline]
    pub fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred) | std::mem::take(&mut self.fed)
    }

    /// Notes that the current future has been handed a result directly.
    #[inline]
    pub(super) fn stir(&mut self, needs_step: bool) {
        (self.stirred, self.fed) = (self.stirred | needs_step, true);
    }

    /// Lets more events be taken before the current future steps, unless it `was_stirred` before the last.
    pub(super) fn defer_step(&mut self, was_stirred: bool) {
        (self.stirred, self.fed) = (was_stirred, self.fed | self.stirred);
    }

    /// The next member of a request set that has news.
    #[inline]
    pub fn next_news(&mut self, id: WaiterId) -> Option<u32> {
        self.slots[id.0 as usize].news.as_mut()?.pop_front()
    }

    /// The future whose poll is running.
    pub fn current(&self) -> Option<WaiterId> {
        self.current
    }

    #[inline]
    pub fn is_stirred(&self) -> bool {
        self.stirred
    }

    #[inline]
    pub(super) fn is_current(&self, owner: Waiter) -> bool {
        self.current == Some(owner.waiter)
    }

    #[inline]
    pub(super) fn notify(&mut self, owner: Waiter) {
        self.stirred |= self.is_current(owner);
        let slot = &mut self.slots[owner.waiter.0 as usize];
        if let Some(news) = &mut slot.news {
            if news.len() == news.capacity() {
                make_room(news);
            }
            news.push_back(owner.member);
        }
        if let Some(waker) = slot.waker.take() {
            self.parked -= 1;
            self.due.push_back(waker);
        }
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }
}

/// Drops repeats, of which a peer can cause any number while the set is not polled.
#[cold]
fn make_room(news: &mut VecDeque<u32>) {
    let mut seen = foldhash::HashSet::default();
    news.retain(|&member| seen.insert(member));
    news.reserve(news.len());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_news_takes_bounded_memory_and_keeps_its_order() {
        let mut waiters = Waiters::default();
        let waiter = waiters.add_set();
        (0..100_000).for_each(|turn| waiters.notify(Waiter { waiter, member: 9 - turn % 10 }));
        let news: Vec<_> = std::iter::from_fn(|| waiters.next_news(waiter)).collect();
        assert!(news.len() <= 64, "{}", news.len());
        assert!(news[..10].iter().copied().eq((0..10).rev()));
    }
}
