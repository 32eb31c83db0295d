//! Detects that a value has been inherited through `fork`.
//!
//! A forked child shares its parent's mappings, sockets and epoll sets. If the child cleans them up, or advances a
//! ring, it does so for the parent too.

#![allow(unsafe_code)]

use std::process;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// How many calls of the C library's `fork` lie between the program's start and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Remembers the process in which it was made.
#[derive(Clone, Copy, Debug)]
pub struct ForkGuard {
    pid: u32,
    generation: u32,
}

impl ForkGuard {
    /// A guard that is owned by this process.
    #[expect(clippy::new_without_default, reason = "it makes system calls")]
    pub fn new() -> Self {
        extern "C" fn count() {
            GENERATION.fetch_add(1, Relaxed);
        }
        // Not a `Once`, for which a child could wait for ever. Counting twice does no harm.
        static IS_COUNTING: AtomicBool = AtomicBool::new(false);
        // SAFETY: The handler is async-signal-safe.
        let register = || unsafe { libc::pthread_atfork(None, None, Some(count)) } == 0;
        if !IS_COUNTING.load(Relaxed) && register() {
            IS_COUNTING.store(true, Relaxed);
        }
        Self { pid: process::id(), generation: GENERATION.load(Relaxed) }
    }

    /// Whether this is the process that made the guard. It takes a system call.
    pub fn is_owner(self) -> bool {
        !self.is_forked_child() && self.pid == process::id()
    }

    /// Whether this process is a child that has inherited the guard. It takes one load, and misses only a child that
    /// was not made by the C library's `fork`.
    #[inline]
    pub fn is_forked_child(self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }
}
