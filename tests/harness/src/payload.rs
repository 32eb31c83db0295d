//! Data whose every byte can be checked.

use telpher::datatype::{Pack, StreamPacker};

pub const SENTINEL: u8 = 0xa5;

/// Bytes that depend on `seed` and on their position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// As `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{} bytes differ, first at {at:?}", found.len());
    }
}

#[track_caller]
pub fn assert_untouched(bytes: &[u8]) {
    assert_same(bytes, &vec![SENTINEL; bytes.len()]);
}

/// A buffer with sentinel bytes on both sides. It starts out full of sentinels too.
pub struct Guarded(Vec<u8>);

impl Guarded {
    const GUARD: usize = 64;

    pub fn new(len: usize) -> Self {
        Self(vec![SENTINEL; len + 2 * Self::GUARD])
    }

    pub fn inside(&mut self) -> &mut [u8] {
        let end = self.0.len() - Self::GUARD;
        &mut self.0[Self::GUARD..end]
    }

    /// Checks that it starts with `expected`, and that nothing else has changed.
    #[track_caller]
    pub fn assert_holds(&self, expected: &[u8]) {
        let (before, rest) = self.0.split_at(Self::GUARD);
        let (inside, after) = rest.split_at(expected.len());
        assert_untouched(before);
        assert_same(inside, expected);
        assert_untouched(after);
    }
}

/// A message of `len` bytes that never come, for a send that is to stay unfinished.
pub fn stalled(len: usize) -> impl Pack + Sync {
    StreamPacker::new(len, futures::stream::pending::<std::io::Result<Vec<u8>>>())
}
