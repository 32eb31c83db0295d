//! Finding the long transfers that stand still because their futures are not being polled.
//!
//! A transfer of borrowed memory is listed here from the event that lets it go on until its future's next step. If that
//! step is not coming, the runtime *adopts* the transfer, and runs it as it runs those that own their memory. The
//! future takes it back by stepping, so adopting one needlessly costs only a copy.

use dlv_list::{Index, VecList};

use super::{WaiterId, Waiters};
use crate::protocol::table::OpRef;

#[derive(Default)]
pub(crate) struct Unpolled(VecList<Entry>);

/// An operation's place in the list, if it has one.
#[derive(Default)]
pub(crate) struct UnpolledAt(Option<Index<Entry>>);

struct Entry {
    op: OpRef,
    waiter: WaiterId,
    /// It was already listed at the start of this period.
    is_old: bool,
}

impl Unpolled {
    pub fn add(&mut self, op: OpRef, waiter: WaiterId, place: &mut UnpolledAt) {
        place.0.get_or_insert_with(|| self.0.push_back(Entry { op, waiter, is_old: false }));
    }

    /// An operation does this when it steps, is adopted or ends.
    #[inline]
    pub fn remove(&mut self, place: &mut UnpolledAt) {
        place.0.take().map(|place| self.0.remove(place));
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The members of request sets that nobody awaits.
    pub fn unawaited(&self, waiters: &mut Waiters) -> Vec<OpRef> {
        if !waiters.take_has_unawaited() {
            return Vec::new();
        }
        self.0.iter().filter(|it| waiters.is_unawaited(it.waiter)).map(|it| it.op).collect()
    }

    /// Starts a period. Returns the operations that have been listed for all of the last.
    pub fn overdue(&mut self) -> Vec<OpRef> {
        let was_old = |it: &mut Entry| std::mem::replace(&mut it.is_old, true).then_some(it.op);
        self.0.iter_mut().filter_map(was_old).collect()
    }
}
