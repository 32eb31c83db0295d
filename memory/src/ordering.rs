//! The order of one process's accesses to mapped memory, as others see it.
//!
//! The accesses themselves are plain loads and stores. A rank that puts data and then a flag needs a fence between the
//! two, and so does a rank that gets the flag and then the data.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, SeqCst};

use crate::fence;

/// Keeps later accesses from passing the loads that have just been made. It is free on x86.
#[inline(always)]
pub fn finish_loads() {
    fence(Acquire);
}

/// Makes the stores that have just been made visible before any later access.
#[inline(always)]
pub fn finish_stores() {
    fence(SeqCst);
}
