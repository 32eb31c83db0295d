//! This process's locked-memory limit, and how much of it is taken or promised.
//!
//! The kernel knows only what is pinned now. A link that is made later needs room too, for its slots and, on a card,
//! for its queues. So all of these hold a [`Claim`], and memory that can be done without is refused before it would
//! take their room.

#![forbid(unsafe_code)]

use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::{Error, Result};

static CLAIMED: AtomicUsize = AtomicUsize::new(0);

/// Bytes that count against the limit until this is dropped.
#[derive(Debug, Default)]
pub(crate) struct Claim(usize);

impl Claim {
    /// For memory that a link cannot do without. Only the kernel may refuse it.
    pub fn new(bytes: usize) -> Self {
        CLAIMED.fetch_add(bytes, Relaxed);
        Self(bytes)
    }

    /// For memory that must leave room for all other claims.
    pub fn if_there_is_room(needed: usize) -> Result<Self> {
        let limit = limit();
        let add = |claimed: usize| {
            claimed.checked_add(needed).filter(|&total| total <= limit || is_exempt())
        };
        match CLAIMED.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(needed)),
            Err(pinned) => Err(Error::LockedMemory { needed, limit, pinned }),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Relaxed);
    }
}

/// The bytes that this process may pin, or `usize::MAX` if there is no limit.
pub(crate) fn limit() -> usize {
    let limit = getrlimit(Resource::Memlock).current;
    limit.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

fn is_exempt() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}

/// The bytes that the kernel counts against the limit, those of other libraries too.
pub(crate) fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    field.and_then(|kib| kib.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0) << 10
}
