//! Data that shows any byte that is wrong, misplaced, stale or from another rank.

use anyhow::{Result, bail, ensure};

/// The bytes on each side of a destination that must not change. An odd number, so that the
/// destination is not aligned.
pub const GUARD: usize = 61;
pub const UNTOUCHED: u8 = 0xa5;

/// The finaliser of the SplitMix64 generator.
pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// `len` bytes that depend on all of `keys`.
pub fn payload(keys: [u64; 3], len: usize) -> Vec<u8> {
    let start = keys.into_iter().fold(1, |mixed, key| mix(mixed ^ key));
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (nth, word) in (0..).zip(bytes.as_chunks_mut().0) {
        *word = mix(start.wrapping_add(nth)).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

pub fn guarded_len(len: usize) -> usize {
    GUARD + len + GUARD
}

/// A destination for `len` bytes, which start at [`GUARD`].
pub fn blank(len: usize) -> Vec<u8> {
    vec![UNTOUCHED; guarded_len(len)]
}

/// Checks that a [`blank`] now holds `expected`, and nothing beside it.
pub fn verify_guarded(buffer: &[u8], expected: &[u8]) -> Result<()> {
    let (before, rest) = buffer.split_at(GUARD);
    let (data, after) = rest.split_at(expected.len());
    verify(data, expected)?;
    verify_untouched(before.iter().chain(after))
}

pub fn verify_untouched<'a>(mut bytes: impl Iterator<Item = &'a u8>) -> Result<()> {
    let is_untouched = bytes.all(|&byte| byte == UNTOUCHED);
    ensure!(is_untouched, "wrong data: memory beside the destination was written to");
    Ok(())
}

pub fn verify(got: &[u8], expected: &[u8]) -> Result<()> {
    if got == expected {
        return Ok(());
    }
    match got.iter().zip(expected).position(|(got, expected)| got != expected) {
        Some(at) => bail!("wrong data: byte {at} is {:#04x}, not {:#04x}", got[at], expected[at]),
        None => bail!("wrong data: {} bytes came, not {}", got.len(), expected.len()),
    }
}
