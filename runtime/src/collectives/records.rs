//! Short blocks that share a message on their way through other ranks.
//!
//! A *record* holds a key, a block's length and element type and, if the block is short, its bytes. A long block
//! follows directly from its source to its destination. Both of those know its length, so no other rank needs to know
//! which way it goes, and one algorithm serves blocks of varying length. The record also shows whether source and
//! destination agree.

use std::ops::Range;

use bytes::{Buf, BufMut};
use telpher_datatype::{Signature, View, ViewMut};

use super::{Collective, Duplex, Span};
use crate::Result;
use crate::driver::pause_after_copying;

const HEADER: usize = 16;

/// How the records of one collective are written.
#[derive(Clone, Copy)]
pub(super) struct RecordFormat {
    /// The longest block that goes in its record.
    pub short: usize,
}

pub(super) struct Record<'a> {
    pub key: usize,
    pub len: usize,
    /// The element type at the source. A rank that forwards the record may have no data of its own.
    elements: Signature,
    /// `None` if the block is long.
    pub block: Option<&'a [u8]>,
    /// The whole record, as it is written.
    pub bytes: &'a [u8],
}

impl RecordFormat {
    pub fn is_long(self, block: &Range<usize>) -> bool {
        block.len() > self.short
    }

    pub fn write(
        self,
        records: &mut Vec<u8>,
        key: usize,
        (from, elements): (&View<'_>, Signature),
        block: Range<usize>,
    ) {
        records.put_u32_le(key as u32);
        records.put_u32_le(if block.is_empty() { Signature::BYTES } else { elements }.to_bits());
        records.put_u64_le(block.len() as u64);
        if !self.is_long(&block) {
            let start = records.len();
            records.resize(start + block.len(), 0);
            from.pack(block.start, &mut records[start..]);
        }
    }

    /// Stops at a truncated record.
    pub fn read(self, mut records: &[u8]) -> impl Iterator<Item = Record<'_>> {
        std::iter::from_fn(move || {
            let whole = records;
            let key = records.try_get_u32_le().ok()? as usize;
            let elements = Signature::from_bits(records.try_get_u32_le().ok()?);
            let len = usize::try_from(records.try_get_u64_le().ok()?).ok()?;
            let block = if len > self.short { None } else { Some(records.split_off(..len)?) };
            let bytes = &whole[..whole.len() - records.len()];
            Some(Record { key, len, elements, block, bytes })
        })
    }
}

impl Collective<'_> {
    /// Sends `to`, receives `count` records, checks that each key `is_expected`, and appends them to `records`.
    pub async fn exchange_records(
        &self,
        format: RecordFormat,
        to: Option<(usize, &[u8])>,
        (from, records): (usize, &mut Vec<u8>),
        count: usize,
        is_expected: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (ours, known) = (to.map_or(&[][..], |(_, ours)| ours), records.len());
        let to = to.map(|(to, ours)| (to, (0..ours.len()).into()));
        let room = Span::at_most(count * (HEADER + format.short));
        self.exchange(Duplex(ours, &mut *records), to, Some((from, room))).await?;

        let good = format.read(&records[known..]).filter(|record| is_expected(record.key));
        let seen =
            good.fold((0, known), |(count, end), record| (count + 1, end + record.bytes.len()));
        if seen != (count, records.len()) {
            return Err(self.disagreement(from, "sent a malformed message"));
        }
        Ok(())
    }

    /// Checks a record from `rank`, and copies its block to `range` of `into`, unless the block is long and has yet to
    /// come.
    pub async fn deliver(
        &self,
        rank: usize,
        record: Record<'_>,
        into: &mut ViewMut<'_>,
        range: Range<usize>,
    ) -> Result<()> {
        if record.len != range.len() {
            return Err(self.wrong_length(rank, record.len, range.len()));
        } else if !record.elements.agrees(self.tag.elements) {
            return Err(self.wrong_elements(rank, record.elements));
        }
        record.block.inspect(|block| into.unpack(range.start, block));
        pause_after_copying(record.bytes.len()).await;
        Ok(())
    }
}
