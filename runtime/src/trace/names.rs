//! The names of users' phases.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

/// A program that puts a step's number in each name must not fill the memory.
const MAX_NAMES: usize = 1000;
const MAX_LEN: usize = 200;

/// A copy of `name` that lasts as long as the process, so that events need not own theirs.
pub(crate) fn phase_name(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let name = &name[..name.floor_char_boundary(MAX_LEN)];
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    match names.get(name) {
        Some(known) => known,
        None if names.len() == MAX_NAMES => "other phases",
        None => {
            let copy = &*String::leak(name.to_owned());
            names.insert(copy);
            copy
        }
    }
}
