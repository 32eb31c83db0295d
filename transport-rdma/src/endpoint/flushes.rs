//! Proving that writes have reached the peer's memory, with as few reads as will do.
//!
//! A write's own completion says only that the peer's card has the bytes. A read is answered after all earlier writes
//! have landed, so any read proves them. A card allows only a few reads at once, and one too many holds up the writes
//! behind it. So while some flush reads are under way, further flushes wait, and share the next read.

use std::collections::VecDeque;

use super::link::Awaited;
use crate::Remote;

/// The most flush reads under way on a link, if that leaves half of its read depth to others.
const MOST_READS: u8 = 4;

/// The flushes on a link's own queue pair. They end in order with its reads.
#[derive(Default)]
pub(super) struct Flushes {
    /// Each with the sequence number of the read that proves it. The last `waiting` have none yet.
    flushes: VecDeque<(Awaited, u32)>,
    waiting: usize,
    /// The byte that the newest flush has named, which stays readable until that flush ends.
    probe: Remote,
    reads: u8,
}

impl Flushes {
    pub fn push(&mut self, awaited: Awaited, probe: Remote) {
        self.flushes.push_back((awaited, 0));
        (self.waiting, self.probe) = (self.waiting + 1, probe);
    }

    /// The byte to read, if flushes wait and there may be another read for them. It then counts as under way.
    pub fn start_read(&mut self, read_depth: u8) -> Option<Remote> {
        (self.waiting != 0 && self.reads < (read_depth / 2).clamp(1, MOST_READS)).then(|| {
            self.reads += 1;
            self.probe
        })
    }

    pub fn end_read(&mut self) {
        self.reads -= 1;
    }

    /// Notes that the request with this number is a read of any kind.
    #[inline]
    pub fn on_read(&mut self, sequence: u32) {
        let waiting = std::mem::take(&mut self.waiting);
        self.flushes.iter_mut().rev().take(waiting).for_each(|(_, proof)| *proof = sequence);
    }

    /// Takes a flush that the request with this number proves, which has completed.
    #[inline]
    pub fn take_proved(&mut self, sequence: u32) -> Option<Awaited> {
        let has_read = self.flushes.len() > self.waiting;
        self.flushes.pop_front_if(|(_, proof)| has_read && *proof == sequence).map(|it| it.0)
    }

    /// Takes a flush of a link that has ended.
    pub fn abandon(&mut self) -> Option<Awaited> {
        self.waiting = 0;
        self.flushes.pop_front().map(|it| it.0)
    }
}
