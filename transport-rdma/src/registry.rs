//! A list of things that a process's endpoints share, each for as long as one of them uses it.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::Result;

pub(crate) struct Registry<T>(Mutex<Vec<Weak<T>>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Has `choose` pick one of the entries, or make a new one.
    pub fn share(&self, choose: impl FnOnce(&[Arc<T>]) -> Result<Arc<T>>) -> Result<Arc<T>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|entry| entry.strong_count() != 0);
        let live: Vec<_> = entries.iter().filter_map(Weak::upgrade).collect();
        let chosen = choose(&live)?;
        if !live.iter().any(|entry| Arc::ptr_eq(entry, &chosen)) {
            entries.push(Arc::downgrade(&chosen));
        }
        Ok(chosen)
    }
}
