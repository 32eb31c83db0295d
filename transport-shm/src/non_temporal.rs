//! Copies that bypass this core's cache, for long bodies that another core is about to read.

#![allow(unsafe_code)]

use std::time::Instant;

use crate::vendor::{VENDOR, Vendor};

/// A shorter copy does not repay the trip through memory.
pub(crate) const SHORTEST: usize = 4 << 10;

/// One copy in so many is a trial of both methods. The slower method can take ten times as long as the faster.
const PERIOD: u8 = 128;

/// How many more trials one method must win than the other, so that a single interrupt decides nothing.
const LEAD: i8 = 2;

/// Copies long bodies into one ring, by `memcpy` or by non-temporal stores, whichever is faster between its two cores.
///
/// On Zen 4, `memcpy` takes half as long as non-temporal stores if the cores share a cache, and seven times
/// as long if they do not. Threads and virtual CPUs move, so the answer is found by timing, again and again.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Copier {
    copies: u8,
    score: i8,
    is_non_temporal: bool,
}

impl Copier {
    /// As [`slice::copy_from_slice`], into a ring that `outgrows_cache` or does not.
    pub fn copy(&mut self, to: &mut [u8], from: &[u8], outgrows_cache: bool) {
        self.copies = (self.copies + 1) % PERIOD;
        // Trials are more frequent while they disagree with the method in use.
        let is_settled = self.score == if self.is_non_temporal { LEAD } else { -LEAD };
        let is_trial = self.copies.is_multiple_of(if is_settled { PERIOD } else { 8 });
        if is_trial && to.len() >= 2 * SHORTEST && *VENDOR == Vendor::Amd {
            let half = to.len() / 128 * 64;
            let ((first, second), start) = (to.split_at_mut(half), Instant::now());
            copy_non_temporal(first, &from[..half]);
            let middle = Instant::now();
            second.copy_from_slice(&from[half..]);
            // Non-temporal stores slow the reader down, and make the plain copies that follow look slow.
            let handicap = if outgrows_cache { 5 } else { 2 };
            self.judge(middle.elapsed() > handicap * (middle - start));
        } else if self.is_non_temporal {
            copy_non_temporal(to, from);
        } else {
            to.copy_from_slice(from);
        }
    }

    fn judge(&mut self, non_temporal_wins: bool) {
        self.score = (self.score + if non_temporal_wins { 1 } else { -1 }).clamp(-LEAD, LEAD);
        if self.score.abs() == LEAD {
            self.is_non_temporal = self.score > 0;
        }
    }
}

/// As [`slice::copy_from_slice`], but a long copy goes straight to memory.
///
/// # Panics
/// If the lengths differ.
fn copy_non_temporal(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    let is_worthwhile = to.len() >= SHORTEST && to.as_ptr().addr().is_multiple_of(64);
    let done =
        if is_worthwhile { stream_lines(to.as_chunks_mut().0, from.as_chunks().0) } else { 0 };
    to[done..].copy_from_slice(&from[done..]);
}

/// `to` is aligned. Returns the number of bytes copied.
#[cfg(target_arch = "x86_64")]
fn stream_lines(to: &mut [[u8; 64]], from: &[[u8; 64]]) -> usize {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    for (to, from) in to.iter_mut().zip(from) {
        // SAFETY: Each vector lies within its line, and those of `to` are aligned. Nothing touches them
        // again before the fence below.
        unsafe {
            let vectors = from.as_ptr().cast::<[__m128i; 4]>().read_unaligned();
            (0..4).for_each(|i| {
                _mm_stream_si128(to.as_mut_ptr().cast::<__m128i>().add(i), vectors[i])
            });
        }
    }
    // SAFETY: Every x86-64 processor has it. It orders those stores before the one that publishes them.
    unsafe { _mm_sfence() };
    size_of_val(to)
}

#[cfg(not(target_arch = "x86_64"))]
fn stream_lines(_to: &mut [[u8; 64]], _from: &[[u8; 64]]) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copier_changes_its_method_only_after_several_trials_and_copies_alike() {
        let mut copier = Copier::default();
        let ways = [0, 0, 1, 0, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0].map(|winner| {
            copier.judge(winner == 1);
            u8::from(copier.is_non_temporal)
        });
        assert_eq!(ways, [0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0]);

        let from: Vec<u8> = (0..3 * SHORTEST).map(|i| (i % 251) as u8 + 1).collect();
        for len in from.len() - 300..from.len() {
            let mut to = vec![0; len];
            copier.copy(&mut to, &from[..len], false);
            assert_eq!(to, from[..len]);
        }
    }

    #[test]
    fn non_temporal_copy_writes_exactly_its_range_at_any_alignment() {
        let from: Vec<u8> = (0..3 * SHORTEST).map(|i| (i % 251) as u8 + 1).collect();
        for (start, len) in
            (0..64).flat_map(|start| [0, SHORTEST, SHORTEST + 77].map(|len| (start, len)))
        {
            let mut to = vec![0; from.len()];
            copy_non_temporal(&mut to[start..][..len], &from[3..][..len]);
            assert_eq!(to[start..][..len], from[3..][..len]);
            assert!(to[..start].iter().chain(&to[start + len..]).all(|&byte| byte == 0));
        }
    }
}
