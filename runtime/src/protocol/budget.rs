//! The bound on the work of one critical section, which keeps a busy peer from holding up the executor.

/// The bytes that one critical section may copy: some tens of microseconds, beside which a yield costs little.
const BYTES: isize = 512 << 10;

/// What a frame costs on top of its bytes, so that one critical section handles at most 2,048.
const FRAME_COST: isize = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Budget {
    left: isize,
    is_yield_requested: bool,
}

impl Budget {
    pub const FULL: Self = Self { left: BYTES, is_yield_requested: false };

    #[inline]
    pub fn has_remaining(&self) -> bool {
        self.left > 0
    }

    /// Roughly the bytes that have been copied.
    #[inline]
    pub fn spent(&self) -> usize {
        (BYTES - self.left).cast_unsigned()
    }

    #[inline]
    pub fn spend_bytes(&mut self, len: usize) {
        self.left -= len.cast_signed();
    }

    #[inline]
    pub fn spend_frame(&mut self, len: usize) {
        self.left -= FRAME_COST + len.cast_signed();
    }

    /// Stops polling for the rest of the critical section. Call it when another task should run first, or after
    /// an event that takes long and costs the peer no credit.
    #[inline]
    pub fn request_yield(&mut self) {
        self.is_yield_requested = true;
    }

    #[inline]
    pub fn must_yield(&self) -> bool {
        self.is_yield_requested || !self.has_remaining()
    }
}
