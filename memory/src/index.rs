//! The allocations that can be found by a slice of theirs.
//!
//! An entry belongs to its allocation and goes with it, before the bytes are freed. So unlike a cache of registrations,
//! it cannot go stale.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::ForkGuard;
use crate::span::Memory;

/// An allocation's first byte, and its record's address: the same bytes can be adopted twice.
type Key = (usize, usize);

/// The end of an allocation, and its record.
type Listed = (usize, Weak<Memory>);

fn entries() -> MutexGuard<'static, BTreeMap<Key, Listed>> {
    static ENTRIES: Mutex<BTreeMap<Key, Listed>> = Mutex::new(BTreeMap::new());
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Entry(Key, ForkGuard);

impl Entry {
    pub fn new(Range { start, end }: Range<usize>, memory: &Arc<Memory>) -> Self {
        let key = (start, Arc::as_ptr(memory).addr());
        entries().insert(key, (end, Arc::downgrade(memory)));
        Self(key, ForkGuard::new())
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // In a child the lock may be held by a thread that no longer exists.
        if !self.1.is_forked_child() {
            entries().remove(&self.0);
        }
    }
}

/// The allocation that starts nearest before `addresses`, if it has them all. The caller borrows them, so the result is
/// as a rule not the last reference.
pub(crate) fn find(addresses: Range<usize>) -> Option<Arc<Memory>> {
    let entries = entries();
    let (_, (end, memory)) = entries.range(..=(addresses.start, usize::MAX)).next_back()?;
    (*end >= addresses.end).then(|| memory.upgrade())?
}
