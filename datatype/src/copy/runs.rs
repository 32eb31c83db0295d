//! Copies runs of unequal lengths.

use super::Ends;
use crate::isa::Kernel;
use crate::plan::{Run, spans};

/// `runs`, the first of which begins at offset `start` in its list's packed bytes.
pub(super) struct Runs<'a, const PACK: bool> {
    pub ends: Ends<PACK>,
    pub runs: &'a [Run],
    pub start: usize,
}

impl<const PACK: bool> Kernel for Runs<'_, PACK> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        let mut next = self.ends;
        for (at, len) in spans(self.runs, self.start) {
            let ends = next.offset(at, 0);
            next = next.offset(0, len);
            #[cfg(target_arch = "x86_64")]
            if WIDTH == 64 && len <= 64 {
                // SAFETY: as below, and the CPU has AVX-512. This spares the branches on the length that `memcpy` makes,
                // which in an irregular list cannot be predicted.
                unsafe { ends.copy_masked::<64>(len) }
                continue;
            }
            // SAFETY: the runs are among the bytes that `copy` was given.
            unsafe { ends.copy(0, len) }
        }
    }
}
