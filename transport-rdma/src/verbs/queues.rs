//! The sizes of a queue pair's queues, and what a card pins for them.
//!
//! No attribute gives the size of an entry, so these are mlx5's (`mlx5_calc_send_wqe` in rdma-core). Soft-RoCE pins none
//! of it, and is counted as a card all the same.

#![forbid(unsafe_code)]

const PAGE: usize = 4096;
const COMPLETION_BYTES: usize = 64;
const RECEIVE_BYTES: usize = 16;

/// Every send entry has room for the segments that bind a memory window, before its data.
const SEND_OVERHEAD: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Queues {
    pub sends: usize,
    pub receives: usize,
    /// The most bytes to send inline, if the device allows as many.
    pub inline: usize,
}

impl Queues {
    /// For a pair that neither sends nor receives messages.
    pub const fn one_sided(sends: usize) -> Self {
        Self { sends, receives: 0, inline: 0 }
    }

    pub fn bytes(self) -> usize {
        let send = (SEND_OVERHEAD + (4 + self.inline).next_multiple_of(16)).next_multiple_of(64);
        let receives = self.receives.next_power_of_two() * RECEIVE_BYTES;
        ((self.sends * send).next_power_of_two() + receives).next_multiple_of(PAGE)
    }

    /// Every request can fail, so each needs room in the completion queue, signalled or not.
    pub fn completions(self) -> usize {
        self.sends + self.receives
    }

    /// The pair's part of a completion queue.
    pub fn completion_bytes(self) -> usize {
        self.completions() * COMPLETION_BYTES
    }
}

/// A completion queue keeps one entry spare.
pub(super) fn completion_queue_bytes(entries: usize) -> usize {
    ((entries + 1).next_power_of_two() * COMPLETION_BYTES).max(PAGE)
}
