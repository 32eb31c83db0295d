//! Copies many blocks of one length, in a loop that is specialised for that length.

use super::Ends;
use crate::Isa;
use crate::isa::Kernel;
use crate::plan::Places;

/// From this length on, `memcpy` beats an inline loop.
const CALL: usize = 2048;

/// A block of `len` bytes at each of `places` in each of `rows`. In the packed data they are `step` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a, const PACK: bool> {
    pub ends: Ends<PACK>,
    pub rows: Places<'a>,
    pub places: Places<'a>,
    pub len: usize,
    pub step: usize,
}

/// Expands to a `match` on the length. A length in the first list is copied as such. One in a range is copied as two
/// pieces of the given length, which overlap.
macro_rules! by_length {
    ($blocks:ident; $($exact:literal),*; $($range:pat => $half:literal),*; $otherwise:expr) => {
        match $blocks.len {
            $($exact => $blocks.each(#[inline(always)] |ends| ends.copy(0, $exact)),)*
            $($range => $blocks.each(#[inline(always)] |ends| {
                ends.copy(0, $half);
                ends.copy($blocks.len - $half, $half);
            }),)*
            _ => $otherwise,
        }
    };
}

impl<const PACK: bool> Blocks<'_, PACK> {
    /// # Safety
    /// The blocks are among the bytes that [`copy`](super::copy) was given.
    #[inline(never)]
    pub unsafe fn copy(&self, isa: Isa) {
        // SAFETY: every piece lies within a block. Those of up to 31 bytes have no use for wider vectors.
        unsafe {
            by_length!(self; 1, 2, 4, 8, 12, 16, 24; 3 => 2, 5..=7 => 4, 9..=15 => 8, 17..=31 => 16; isa.run(self))
        }
    }

    #[inline(always)]
    fn each(&self, copy: impl Fn(Ends<PACK>)) {
        let &Self { mut ends, rows, places, step, .. } = self;
        rows.for_each(
            #[inline(always)]
            |row| {
                let mut next = ends.offset(row, 0);
                match places {
                    Places::Strided { count, stride } => {
                        for _ in 0..count {
                            copy(next);
                            next = next.offset(stride, step);
                        }
                    }
                    Places::Listed(offsets) => {
                        for &offset in offsets {
                            copy(next.offset(offset as isize, 0));
                            next = next.offset(0, step);
                        }
                    }
                }
                ends.packed = next.packed;
            },
        );
    }
}

/// Blocks of 32 bytes and more.
impl<const PACK: bool> Kernel for &Blocks<'_, PACK> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        let len = self.len;
        // SAFETY: every piece lies within a block.
        unsafe {
            by_length!(self; 32, 40, 48, 64; 33..=63 => 32, 65..=128 => 64; match len {
                CALL.. => self.each(#[inline(always)] |ends| ends.copy(0, len)),
                _ => self.each(#[inline(always)] |ends| long(ends, len)),
            })
        }
    }
}

/// Copies 64 bytes or more, with all stores but the first and the last within one cache line.
///
/// # Safety
/// As for [`Ends::copy`].
#[inline(always)]
pub(super) unsafe fn long<const PACK: bool>(ends: Ends<PACK>, len: usize) {
    let mut at = 64 - ends.direction().1.addr() % 64;
    // SAFETY: every piece lies within the `len` bytes.
    unsafe {
        ends.copy(0, 64);
        while at + 64 < len {
            ends.copy(at, 64);
            at += 64;
            // Keeps the compiler from turning the loop back into a call of `memcpy`.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        }
        ends.copy(len - 64, 64);
    }
}
