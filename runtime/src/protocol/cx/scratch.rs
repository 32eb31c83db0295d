//! Pooled memory for bytes that have to wait.

use crate::protocol::wire::INLINE_PAYLOAD;

/// The most that the pool keeps for reuse: a few rings' worth of waiting messages.
const KEPT_BYTES: usize = 4 << 20;

/// Spare vectors, by the power of two of their capacity.
#[derive(Default)]
pub(crate) struct Scratch {
    classes: Vec<Vec<Vec<u8>>>,
    kept: usize,
    /// How many reassemblies have a wide lookahead, and so may each take a long vector.
    pub(super) wide_reassemblies: usize,
}

impl Scratch {
    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> usize {
        self.wide_reassemblies
    }

    /// An empty vector with room for `len` bytes.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let capacity = len.next_power_of_two();
        let spare = self.classes.get_mut(capacity.ilog2() as usize).and_then(Vec::pop);
        let spare = spare.inspect(|spare| self.kept -= spare.capacity());
        spare.unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    pub fn give(&mut self, mut spare: Vec<u8>) {
        if spare.capacity() == 0 || self.kept + spare.capacity() > KEPT_BYTES {
            return;
        }
        let class = spare.capacity().ilog2() as usize;
        if class >= self.classes.len() {
            self.classes.resize_with(class + 1, Vec::new);
        }
        spare.clear();
        self.kept += spare.capacity();
        self.classes[class].push(spare);
    }
}

/// A copy of an eager message.
pub(crate) enum Payload {
    Inline(u8, [u8; INLINE_PAYLOAD]),
    Pooled(Vec<u8>),
}

impl Payload {
    pub fn copy(bytes: &[u8], scratch: &mut Scratch) -> Self {
        if bytes.len() <= INLINE_PAYLOAD {
            return Self::fill(bytes.len(), scratch, |out| out.copy_from_slice(bytes));
        }
        let mut copy = scratch.take(bytes.len());
        copy.extend_from_slice(bytes);
        Self::Pooled(copy)
    }

    pub fn fill(len: usize, scratch: &mut Scratch, fill: impl FnOnce(&mut [u8])) -> Self {
        if len <= INLINE_PAYLOAD {
            let mut bytes = [0; INLINE_PAYLOAD];
            fill(&mut bytes[..len]);
            return Self::Inline(len as u8, bytes);
        }
        let mut bytes = scratch.take(len);
        bytes.resize(len, 0);
        fill(&mut bytes);
        Self::Pooled(bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Pooled(bytes) => bytes,
        }
    }

    pub fn recycle(self, scratch: &mut Scratch) {
        if let Self::Pooled(bytes) = self {
            scratch.give(bytes);
        }
    }
}
