//! The memory that a collective sends from and receives into.

use std::cell::Cell;
use std::ops::{Deref, DerefMut, Range};

use telpher_datatype::{View, ViewMut, zeroed_vec};

use super::Collective;
use crate::driver::pause_after_copying;
use crate::ops::Spares;
use crate::{Error, Result};

/// How much is combined between checks of the task's budget: little enough to stay in the cache.
pub(super) const PIECE: usize = 32 << 10;

/// The same for a copy. It holds enough columns of a wide array for a transposed layout to fill whole cache lines.
const COPY_PIECE: usize = 128 << 10;

/// Packed bytes that can be read at any offset.
pub(super) trait Load {
    fn load(&self, at: usize, out: &mut [u8]);

    /// All of the bytes, if they are contiguous.
    fn as_bytes(&self) -> Option<&[u8]>;
}

/// Packed bytes that can be written. The bytes of one message come in order.
pub(super) trait Store {
    fn store(&mut self, at: usize, bytes: &[u8]);

    /// All of the bytes, if they are contiguous and storing is just a copy.
    #[inline]
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        None
    }
}

/// Where the bytes of a message are in some memory: one range, or two if its blocks wrap round.
#[derive(Clone, Default)]
pub(super) struct Ranges {
    first: Range<usize>,
    second: Range<usize>,
    /// The message may be shorter.
    pub is_limit: bool,
}

impl Ranges {
    #[inline]
    pub fn wrapped(first: Range<usize>, second: Range<usize>) -> Self {
        Self { first, second, is_limit: false }
    }

    pub fn at_most(len: usize) -> Self {
        Self { is_limit: true, ..Self::from(0..len) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.first.len() + self.second.len()
    }

    #[inline]
    pub fn as_one_run(&self) -> Option<Range<usize>> {
        self.second.is_empty().then(|| self.first.clone())
    }

    /// Visits `len` bytes of the message from `offset` on, one contiguous run at a time. `visit` gets the run's offset
    /// in memory, and its range within those `len` bytes.
    #[inline]
    pub fn visit(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, Range<usize>)) {
        let head = self.first.len().saturating_sub(offset).min(len);
        if head > 0 {
            visit(self.first.start + offset, 0..head);
        }
        if head < len {
            visit(self.second.start + offset + head - self.first.len(), head..len);
        }
    }
}

impl From<Range<usize>> for Ranges {
    #[inline]
    fn from(run: Range<usize>) -> Self {
        Self::wrapped(run, 0..0)
    }
}

/// Loads from the first, and stores to the second.
pub(super) struct Duplex<L, S>(pub L, pub S);

impl<L: Load, S> Load for Duplex<L, S> {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        self.0.load(at, out);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        self.0.as_bytes()
    }
}

impl<L, S: Store> Store for Duplex<L, S> {
    #[inline]
    fn store(&mut self, at: usize, bytes: &[u8]) {
        self.1.store(at, bytes);
    }
}

impl Load for [u8] {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        out.copy_from_slice(&self[at..][..out.len()]);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        Some(self)
    }
}

impl Store for [u8] {
    #[inline]
    fn store(&mut self, at: usize, bytes: &[u8]) {
        self[at..][..bytes.len()].copy_from_slice(bytes);
    }

    #[inline]
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(self)
    }
}

/// Appends.
impl Store for Vec<u8> {
    fn store(&mut self, _at: usize, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

impl Load for View<'_> {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        self.pack(at, out);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        View::as_bytes(self)
    }
}

impl Load for ViewMut<'_> {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        self.as_view().pack(at, out);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        self.as_view().as_bytes()
    }
}

impl Store for ViewMut<'_> {
    #[inline]
    fn store(&mut self, at: usize, bytes: &[u8]) {
        self.unpack(at, bytes);
    }

    #[inline]
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        ViewMut::as_bytes_mut(self)
    }
}

impl<L: Load + ?Sized> Load for &L {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        L::load(self, at, out);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        L::as_bytes(self)
    }
}

impl<L: Load + ?Sized> Load for &mut L {
    #[inline]
    fn load(&self, at: usize, out: &mut [u8]) {
        L::load(self, at, out);
    }

    #[inline]
    fn as_bytes(&self) -> Option<&[u8]> {
        L::as_bytes(self)
    }
}

impl<S: Store + ?Sized> Store for &mut S {
    #[inline]
    fn store(&mut self, at: usize, bytes: &[u8]) {
        S::store(self, at, bytes);
    }

    #[inline]
    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        S::as_bytes_mut(self)
    }
}

/// Copies a range of `from` to offset `at` of `into`, and lets other tasks run meanwhile.
pub(super) async fn copy(from: impl Load, run: Range<usize>, mut into: impl Store, at: usize) {
    thread_local!(static STAGING: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    for offset in (0..run.len()).step_by(COPY_PIECE) {
        let (start, len) = (run.start + offset, COPY_PIECE.min(run.len() - offset));
        if let Some(bytes) = from.as_bytes() {
            into.store(at + offset, &bytes[start..][..len]);
        } else if let Some(bytes) = into.as_bytes_mut() {
            from.load(start, &mut bytes[at + offset..][..len]);
        } else {
            let mut staging = STAGING.try_with(Cell::take).unwrap_or_default();
            staging.resize(staging.len().max(len), 0);
            from.load(start, &mut staging[..len]);
            into.store(at + offset, &staging[..len]);
            _ = STAGING.try_with(|kept| kept.set(staging));
        }
        pause_after_copying(len).await;
    }
}

/// Working memory with arbitrary contents. Dropping it returns the memory to the rank's free list.
pub(super) struct ScratchBuffer<'a> {
    len: usize,
    /// Inline storage, so that a few values do not need the free list's lock.
    short: [u8; ScratchBuffer::SHORT],
    long: Vec<u8>,
    spares: &'a Spares<Vec<u8>>,
}

impl ScratchBuffer<'_> {
    const SHORT: usize = 64;

    /// The longest buffer that is kept for reuse. Reductions work in chunks, so they seldom need more.
    const KEPT: usize = 4 << 20;
}

impl Collective<'_> {
    #[inline]
    pub fn scratch(&self, len: usize) -> Result<ScratchBuffer<'_>> {
        let spares = &self.comm.shared.spare_scratch;
        let mut long = if len > ScratchBuffer::SHORT { spares.take() } else { Vec::new() };
        if len > ScratchBuffer::SHORT.max(long.len()) {
            let action = || format!("allocate {len} bytes for `{}`", self.tag.name());
            long = zeroed_vec(len).ok_or_else(|| Error::out_of_memory(action()))?;
        }
        Ok(ScratchBuffer { len, short: [0; _], long, spares })
    }
}

impl Deref for ScratchBuffer<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.short.get(..self.len).unwrap_or_else(|| &self.long[..self.len])
    }
}

impl DerefMut for ScratchBuffer<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.short.get_mut(..self.len).unwrap_or_else(|| &mut self.long[..self.len])
    }
}

impl Drop for ScratchBuffer<'_> {
    #[inline]
    fn drop(&mut self) {
        if (1..=Self::KEPT).contains(&self.long.len()) {
            self.spares.give(std::mem::take(&mut self.long));
        }
    }
}
