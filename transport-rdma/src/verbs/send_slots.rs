//! The send slots that all of an endpoint's queue pairs draw on.
//!
//! A pair whose peer has died holds its slots until its retries run out, which takes seconds, and any number of peers
//! can die at once. So one slot is reserved for each pair that holds none. A pair that is refused a slot therefore
//! holds at least one, and that slot's completion tells the pair when to try again.

#![forbid(unsafe_code)]

use super::Slot;

pub(crate) struct SendSlots {
    /// A stack, since the slot that came back last is the likeliest to be in cache.
    free: Vec<Slot>,
    /// How many free slots are reserved for pairs that hold none.
    reserved: usize,
    /// The most that one pair may hold.
    share: usize,
}

impl SendSlots {
    pub fn new(free: Vec<Slot>, pairs: usize, share: usize) -> Self {
        Self { free, reserved: pairs, share }
    }

    /// Whether a pair that holds `held` slots may take another.
    #[inline]
    pub fn has_one_for(&self, held: usize) -> bool {
        held == 0 || (held < self.share && self.free.len() > self.reserved)
    }

    /// The slot that [`take`](Self::take) would give.
    #[inline]
    pub fn next(&mut self) -> Option<&mut Slot> {
        self.free.last_mut()
    }

    /// Gives a slot to a pair that holds `held` others.
    #[inline]
    pub fn take(&mut self, held: usize) -> Option<Slot> {
        let slot = self.free.pop()?;
        self.reserved -= usize::from(held == 0);
        Some(slot)
    }

    /// Takes a slot back from a pair that still holds `held` others.
    #[inline]
    pub fn give_back(&mut self, slot: Slot, held: usize) {
        self.reserved += usize::from(held == 0);
        self.free.push(slot);
    }
}
