//! Reassembling a long message, or the result of a get, from segments that arrive in order.
//!
//! The same offset always holds the same byte, so a segment from before a restart is as good as a
//! new one, and no segment says which attempt it belongs to.

use std::mem;

use super::Scratch;
use crate::protocol::data::Destination;

/// How far ahead of its destination a transfer asks, which bounds its stash. It is 16 of the longest
/// shared-memory frames, so that the next CTS reaches the sender before it has used up the last.
pub(crate) const WIDE_LOOKAHEAD: usize = 512 << 10;

/// The same over a network that needs more in flight. Three quarters of it are as much as 30 µs carry at 400 Gbit/s.
const LONG_LOOKAHEAD: usize = 2 << 20;

/// The sum of all such lookaheads, and so of their stashes.
const MAX_WIDE_BYTES: usize = 32 << 20;

/// How far ahead the other transfers ask. It is not zero, or receives that nobody polls could use
/// up the pool and stall the rest.
const NARROW_LOOKAHEAD: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Reassembly {
    len: usize,
    lookahead: usize,
    /// What that becomes when the pool allows.
    widest: usize,
    /// Everything before this offset has been asked for.
    requested: usize,
    /// Everything before this offset is in the destination or the stash.
    arrived: usize,
    /// The last bytes to arrive, if they came while another future was being polled.
    stash: Vec<u8>,
    /// The source has moved past `arrived`, and must be told to go back.
    must_seek: bool,
}

impl Reassembly {
    pub fn new(len: usize, needs_long_lookahead: bool) -> Self {
        let widest = if needs_long_lookahead {
            len.clamp(WIDE_LOOKAHEAD, LONG_LOOKAHEAD)
        } else {
            WIDE_LOOKAHEAD
        };
        Self { len, lookahead: NARROW_LOOKAHEAD, widest, ..Self::default() }
    }

    pub fn arrived(&self) -> usize {
        self.arrived
    }

    /// How much of that has reached the destination.
    pub fn delivered(&self) -> usize {
        self.arrived - self.stash.len()
    }

    pub fn requested(&self) -> usize {
        self.requested
    }

    pub fn is_complete(&self) -> bool {
        self.arrived == self.len && self.stash.is_empty()
    }

    /// Takes whatever part of a segment comes next and was asked for.
    pub fn accept(
        &mut self,
        offset: usize,
        bytes: &[u8],
        into: Option<&mut dyn Destination>,
        scratch: &mut Scratch,
    ) {
        let Some(fresh) = self.arrived.checked_sub(offset).and_then(|old| bytes.get(old..)) else {
            return;
        };
        let wanted = &fresh[..fresh.len().min(self.requested - self.arrived)];
        self.must_seek |= wanted.len() < fresh.len();
        if wanted.is_empty() {
            return;
        }
        if let Some(into) = into {
            self.deliver(into, scratch);
            into.unpack(self.arrived, wanted);
        } else {
            if self.stash.is_empty() {
                self.stash = scratch.take(self.len.min(self.lookahead));
            }
            self.stash.extend_from_slice(wanted);
        }
        self.arrived += wanted.len();
    }

    /// Empties the stash into the destination. Returns the number of bytes.
    pub fn deliver(&mut self, into: &mut dyn Destination, scratch: &mut Scratch) -> usize {
        let stashed = self.stash.len();
        if stashed > 0 {
            into.unpack(self.arrived - stashed, &self.stash);
            scratch.give(mem::take(&mut self.stash));
        }
        stashed
    }

    /// Where the source must resume, if it has to be told.
    pub fn take_resume(&mut self) -> Option<usize> {
        mem::take(&mut self.must_seek).then(|| {
            self.requested = self.arrived;
            self.arrived
        })
    }

    /// How far to ask next, if enough has arrived to make asking worthwhile. The stash must be empty.
    pub fn next_end(&mut self, scratch: &mut Scratch) -> Option<usize> {
        if self.lookahead == NARROW_LOOKAHEAD
            && self.len > NARROW_LOOKAHEAD
            && scratch.wide_lookahead + self.widest <= MAX_WIDE_BYTES
        {
            scratch.wide_lookahead += self.widest;
            self.lookahead = self.widest;
        }
        let end = self.len.min(self.arrived + self.lookahead);
        let more = end.saturating_sub(self.requested);
        (more >= self.lookahead / 4 || more > 0 && end == self.len).then_some(end)
    }

    pub fn request(&mut self, end: usize) {
        self.requested = end;
    }

    /// Notes that what has been asked for and has not arrived never will.
    pub fn lose_requested(&mut self) {
        self.must_seek = true;
    }

    /// Records `len` bytes that reached the destination by a route other than segments.
    pub fn skip(&mut self, len: usize) {
        self.arrived += len;
        self.requested = self.requested.max(self.arrived);
        self.must_seek = true;
    }

    /// Forgets what has arrived, since its destination has gone. Every reassembly ends with this.
    pub fn restart(&mut self, scratch: &mut Scratch) {
        scratch.give(mem::take(&mut self.stash));
        if mem::replace(&mut self.lookahead, NARROW_LOOKAHEAD) != NARROW_LOOKAHEAD {
            scratch.wide_lookahead -= self.widest;
        }
        self.must_seek |= self.arrived > 0;
        (self.requested, self.arrived) = (0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_past_the_pool_ask_for_little_until_one_ends() {
        let scratch = &mut Scratch::default();
        let mut all: Vec<_> = (0..1000).map(|_| Reassembly::new(1 << 30, false)).collect();
        let asked: usize =
            all.iter_mut().filter_map(|reassembly| reassembly.next_end(scratch)).sum();
        assert_eq!(asked, (32 << 20) + (1000 - 64) * (64 << 10));
        all[0].restart(scratch);
        assert_eq!(all[999].next_end(scratch), Some(512 << 10));
        assert_eq!(all[998].next_end(scratch), Some(64 << 10));
    }

    #[test]
    fn long_lookahead_never_lets_less_than_a_mebibyte_be_in_flight() {
        let (scratch, mut reassembly) = (&mut Scratch::default(), Reassembly::new(64 << 20, true));
        while reassembly.requested() < 64 << 20 {
            reassembly.next_end(scratch).inspect(|&end| reassembly.request(end));
            assert!(reassembly.requested() - reassembly.arrived() >= 1 << 20);
            reassembly.skip(16 << 10);
        }
    }
}
