//! Copies that bypass this core's cache, for long bodies that another core is about to read.

#![allow(unsafe_code)]

use crate::vendor::{VENDOR, Vendor};

/// A shorter copy does not repay the trip through memory.
const SHORTEST: usize = 4 << 10;

/// Whether [`copy_streaming`] is the faster way to fill a ring on this processor.
///
/// On AMD's Zen 4, where a line that one core has written and another has read is slow to change hands
/// again, it takes 1 MiB across in 0.7 of the time that `memcpy` does, and 64 KiB in a quarter between
/// core complexes. It loses only between two threads of one core.
pub fn prefers_streaming() -> bool {
    *VENDOR == Vendor::Amd
}

/// As [`slice::copy_from_slice`], but a long copy goes straight to memory.
///
/// # Panics
/// If the lengths differ.
pub fn copy_streaming(to: &mut [u8], from: &[u8]) {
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
    fn streaming_copies_exactly_its_range_at_any_alignment() {
        let from: Vec<u8> = (0..3 * SHORTEST).map(|i| (i % 251) as u8 + 1).collect();
        for (start, len) in
            (0..64).flat_map(|start| [0, SHORTEST, SHORTEST + 77].map(|len| (start, len)))
        {
            let mut to = vec![0; from.len()];
            copy_streaming(&mut to[start..][..len], &from[3..][..len]);
            assert_eq!(to[start..][..len], from[3..][..len]);
            assert!(to[..start].iter().chain(&to[start + len..]).all(|&byte| byte == 0));
        }
    }
}
