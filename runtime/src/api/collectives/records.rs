//! Short blocks that share a message on their way through other ranks.
//!
//! A *record* is a label, a block's length and element type and, if it is short, its bytes. A long block follows directly,
//! from its source to its destination. Those two both know its length, so no other rank need know which way
//! it takes, and one algorithm serves blocks that vary. The record also shows whether the two agree.

use std::ops::Range;

use bytes::{Buf, BufMut};
use telpher_datatype::{Signature, ViewMut};

use super::Collective;
use super::memory::{AccessDescriptor, Apart, Load};
use crate::Result;
use crate::driver::pause_after_copying;

const HEADER: usize = 16;

/// How the records of one collective are written.
#[derive(Clone, Copy)]
pub(super) struct Format {
    /// The longest block that goes in its record.
    pub short: usize,
}

pub(super) struct Record<'a> {
    pub label: usize,
    pub len: usize,
    /// As its source has them. A rank that passes it on may have none of its own.
    elements: Signature,
    /// `None` if the block is long.
    pub block: Option<&'a [u8]>,
    /// The whole record, as it is written.
    pub bytes: &'a [u8],
}

impl Format {
    pub fn is_long(self, block: &Range<usize>) -> bool {
        block.len() > self.short
    }

    pub fn write(
        self,
        records: &mut Vec<u8>,
        label: usize,
        (from, elements): (impl Load, Signature),
        block: Range<usize>,
    ) {
        records.put_u32_le(label as u32);
        records.put_u32_le(if block.is_empty() { Signature::BYTES } else { elements }.to_bits());
        records.put_u64_le(block.len() as u64);
        if !self.is_long(&block) {
            let start = records.len();
            records.resize(start + block.len(), 0);
            from.load(block.start, &mut records[start..]);
        }
    }

    /// It stops at one that is cut off.
    pub fn read(self, mut records: &[u8]) -> impl Iterator<Item = Record<'_>> {
        std::iter::from_fn(move || {
            let whole = records;
            let label = records.try_get_u32_le().ok()? as usize;
            let elements = Signature::from_bits(records.try_get_u32_le().ok()?);
            let len = usize::try_from(records.try_get_u64_le().ok()?).ok()?;
            let block = if len > self.short { None } else { Some(records.split_off(..len)?) };
            Some(Record {
                label,
                len,
                elements,
                block,
                bytes: &whole[..whole.len() - records.len()],
            })
        })
    }
}

impl Collective<'_> {
    /// Makes an exchange whose message brings `count` records, each with a label that `is_expected`, and
    /// appends those to `records`.
    pub(super) async fn exchange_records(
        &self,
        format: Format,
        to: Option<(usize, &[u8])>,
        (from, records): (usize, &mut Vec<u8>),
        count: usize,
        is_expected: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (ours, known) = (to.map_or(&[][..], |(_, ours)| ours), records.len());
        let to = to.map(|(to, ours)| (to, (0..ours.len()).into()));
        let room = AccessDescriptor::at_most(count * (HEADER + format.short));
        self.exchange(Apart(ours, &mut *records), to, Some((from, room))).await?;

        let good = format.read(&records[known..]).filter(|record| is_expected(record.label));
        let seen =
            good.fold((0, known), |(count, end), record| (count + 1, end + record.bytes.len()));
        if seen != (count, records.len()) {
            return Err(self.disagreement(from, "sent a malformed message"));
        }
        Ok(())
    }

    /// Puts the block of a record from `rank` in its place, unless it is long and has yet to come.
    pub(super) async fn deliver(
        &self,
        rank: usize,
        record: Record<'_>,
        into: &mut ViewMut<'_>,
        place: Range<usize>,
    ) -> Result<()> {
        if record.len != place.len() {
            return Err(self.wrong_length(rank, record.len, place.len()));
        } else if !record.elements.agrees(self.stamp.elements) {
            return Err(self.wrong_elements(rank, record.elements));
        }
        record.block.inspect(|block| into.unpack(place.start, block));
        pause_after_copying(record.bytes.len()).await;
        Ok(())
    }
}
