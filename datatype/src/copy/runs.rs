//! Copies runs of unequal lengths.

use super::Pointers;
use crate::isa::Kernel;
use crate::plan::{Run, spans};

/// `runs`, the first of which begins at offset `start` in its list's packed bytes.
pub(super) struct RunList<'a, const PACK: bool> {
    pub pointers: Pointers<PACK>,
    pub runs: &'a [Run],
    pub start: usize,
}

impl<const PACK: bool> Kernel for RunList<'_, PACK> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        let mut next = self.pointers;
        for (at, len) in spans(self.runs, self.start) {
            let pointers = next.offset(at, 0);
            next = next.offset(0, len);
            #[cfg(target_arch = "x86_64")]
            if WIDTH == 64 && len <= 64 {
                // SAFETY: as below, and the CPU has AVX-512. A masked move avoids `memcpy`'s branches on the
                // length, which cannot be predicted in an irregular list.
                unsafe { pointers.copy_masked::<64>(len) }
                continue;
            }
            // SAFETY: the runs are among the bytes that `copy` was given.
            unsafe { pointers.copy(0, len) }
        }
    }
}
