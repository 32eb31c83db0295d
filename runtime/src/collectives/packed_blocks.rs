//! Short blocks that share a message on their way through other ranks.
//!
//! A *packed block* holds a key, a block's length and element type and, if the block is short, its bytes. A long
//! block follows directly from its source to its destination. Both know its length, so no other rank needs to know
//! which way it goes, and one algorithm serves blocks of varying length. The header also shows whether source and
//! destination agree.

use std::ops::Range;

use bytes::{Buf, BufMut};
use telpher_datatype::{Signature, View, ViewMut};

use super::{Collective, Duplex, Ranges};
use crate::Result;
use crate::driver::pause_after_copying;

const HEADER: usize = 16;

/// How the packed blocks of one collective are written.
#[derive(Clone, Copy)]
pub(super) struct BlockFormat {
    /// The longest block whose bytes are packed with its header.
    pub short: usize,
}

pub(super) struct PackedBlock<'a> {
    pub key: usize,
    pub len: usize,
    /// The element type at the source. A rank that forwards the packed block may have no data of its own.
    elements: Signature,
    /// The whole packed block, as it is written. That is only the header if the block is long.
    pub bytes: &'a [u8],
}

impl BlockFormat {
    pub fn is_long(self, block: &Range<usize>) -> bool {
        block.len() > self.short
    }

    pub fn write(
        self,
        packed: &mut Vec<u8>,
        key: usize,
        (from, elements): (&View<'_>, Signature),
        block: Range<usize>,
    ) {
        packed.put_u32_le(key as u32);
        packed.put_u32_le(if block.is_empty() { Signature::BYTES } else { elements }.to_bits());
        packed.put_u64_le(block.len() as u64);
        if !self.is_long(&block) {
            let start = packed.len();
            packed.resize(start + block.len(), 0);
            from.pack(block.start, &mut packed[start..]);
        }
    }

    /// Stops at a truncated packed block.
    pub fn read(self, mut packed: &[u8]) -> impl Iterator<Item = PackedBlock<'_>> {
        std::iter::from_fn(move || {
            let whole = packed;
            let key = packed.try_get_u32_le().ok()? as usize;
            let elements = Signature::from_bits(packed.try_get_u32_le().ok()?);
            let len = usize::try_from(packed.try_get_u64_le().ok()?).ok()?;
            let bytes = whole.get(..HEADER + if len > self.short { 0 } else { len })?;
            packed = &whole[bytes.len()..];
            Some(PackedBlock { key, len, elements, bytes })
        })
    }
}

impl Collective<'_> {
    /// Sends `to`, receives `count` packed blocks, checks that each key `is_expected`, and appends them to `packed`.
    pub async fn exchange_packed(
        &self,
        format: BlockFormat,
        to: Option<(usize, &[u8])>,
        (from, packed): (usize, &mut Vec<u8>),
        count: usize,
        is_expected: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (ours, known) = (to.map_or(&[][..], |(_, ours)| ours), packed.len());
        let to = to.map(|(to, ours)| (to, (0..ours.len()).into()));
        let room = Ranges::at_most(count * (HEADER + format.short));
        self.exchange(Duplex(ours, &mut *packed), to, Some((from, room))).await?;

        let good = format.read(&packed[known..]).filter(|entry| is_expected(entry.key));
        let seen =
            good.fold((0, known), |(count, end), entry| (count + 1, end + entry.bytes.len()));
        if seen != (count, packed.len()) {
            return Err(self.disagreement(from, "sent a malformed message"));
        }
        Ok(())
    }

    /// Checks a packed block from `rank`, and copies its bytes to `range` of `into`, unless the block is long and
    /// has yet to come.
    pub async fn deliver(
        &self,
        rank: usize,
        entry: PackedBlock<'_>,
        into: &mut ViewMut<'_>,
        range: Range<usize>,
    ) -> Result<()> {
        if entry.len != range.len() {
            return Err(self.wrong_length(rank, entry.len, range.len()));
        } else if !entry.elements.agrees(self.tag.elements) {
            return Err(self.wrong_elements(rank, entry.elements));
        }
        into.unpack(range.start, &entry.bytes[HEADER..]);
        pause_after_copying(entry.bytes.len()).await;
        Ok(())
    }
}
