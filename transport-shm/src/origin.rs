//! Tells the process that made something from a child that has inherited it by `fork`.
//!
//! Such a child shares its parent's mappings, sockets and epoll sets. If it tidies them up, or moves
//! a ring, it does so for the parent too.

#![allow(unsafe_code)]

use std::process;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

/// How many calls of the C library's `fork` lie between the program's start and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which a value was made.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pid: u32,
    generation: u32,
}

impl Origin {
    /// This process.
    pub fn here() -> Self {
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

    /// Whether this is still that process. It takes a system call.
    pub fn is_here(self) -> bool {
        !self.is_left_behind() && self.pid == process::id()
    }

    /// Whether this process is known to be another. It takes one load, and misses only a child that
    /// was made behind the C library's back.
    #[inline]
    pub fn is_left_behind(self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }
}
