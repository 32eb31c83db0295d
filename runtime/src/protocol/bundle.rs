//! The body of an order that reads or changes a window: any number of pieces, done in order.
//!
//! The pieces' data comes first, back to back, and then an index. That is a list of descriptors, each
//! followed by the places of the pieces that share it:
//!
//! ```text
//! descriptor   verb: u24   layout: u8   len: u32   count: u32
//! place        at: u64     offset: u64, only with a layout
//! ```
//!
//! `layout` is 0, or one more than a slot of the target's cache. All that the pieces fetch makes one
//! answer.

use bytes::{Buf, BufMut};

use super::access::AccessDescriptor;
use super::data::Source;
use super::frame::{Command, Violation};
use super::layouts::{HeldLayouts, Slot};
use crate::memory::{Accessible, Location, Opcode};

const DESCRIPTOR: usize = 12;

/// What a piece adds to the index, at most, if it has no layout.
const ENTRY: usize = DESCRIPTOR + 8;

/// The most that one order may fetch.
const MOST_FETCHED: usize = 32 << 10;

/// Scattered pieces miss the cache, and this many of those misses are kept under way at once.
const PIECES_AHEAD: usize = 12;

const MALFORMED: Violation = Violation("a malformed access");
pub(super) const OUTSIDE: Violation = Violation("an access that does not fit its window");

/// What an order's header says of its pieces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Summary {
    /// The lengths of their data, and of their answer.
    pub data: usize,
    pub fetched: usize,
    /// Whether any needs the latch.
    pub is_atomic: bool,
}

impl Summary {
    #[inline(always)]
    fn add(&mut self, verb: Opcode, len: usize) {
        self.data += len * verb.sends();
        self.fetched += len * verb.fetches();
        self.is_atomic |= verb.is_atomic();
    }
}

/// An order that is one piece of an access. It is packed straight into its frame.
pub(super) struct Single<'a> {
    span: &'a AccessDescriptor<'a>,
    slot: Option<Slot>,
    offset: usize,
    pub len: usize,
}

impl<'a> Single<'a> {
    /// As much from `offset` up to `end` as fits a body of `capacity` bytes. It may be nothing.
    pub fn new(
        span: &'a AccessDescriptor<'a>,
        slot: Option<Slot>,
        offset: usize,
        end: usize,
        capacity: usize,
    ) -> Self {
        let mut single = Self { span, slot, offset, len: 0 };
        single.len = fitting(span, end - offset, capacity - single.body_len(), MOST_FETCHED);
        single
    }

    pub fn command(&self) -> Command {
        let mut summary = Summary::default();
        summary.add(self.span.verb, self.len);
        Command::Apply(summary)
    }

    pub fn body_len(&self) -> usize {
        self.len * self.span.verb.sends() + ENTRY + if self.slot.is_some() { 8 } else { 0 }
    }

    pub fn write(&self, body: &mut [u8], source: &impl Source) {
        let AccessDescriptor { verb, site, .. } = *self.span;
        let (data, mut index) = body.split_at_mut(self.len * verb.sends());
        if verb.writes() {
            source.pack(self.offset, data);
        }
        let layout = self.slot.map_or(0, |Slot(slot)| u32::from(slot) + 1);
        describe(&mut index, verb.to_bits() | layout << 24, self.len);
        if self.slot.is_some() {
            index.put_u64_le(site.at as u64);
            index.put_u64_le(self.offset as u64);
        } else {
            index.put_u64_le((site.at + self.offset) as u64);
        }
    }
}

/// How many of `wanted` bytes of the window one piece can cover, given the room for its data and
/// for what it fetches.
#[inline]
fn fitting(
    span: &AccessDescriptor<'_>,
    wanted: usize,
    data_room: usize,
    fetch_room: usize,
) -> usize {
    let (sends, fetches) = (span.verb.sends(), span.verb.fetches());
    if wanted.saturating_mul(sends) <= data_room && wanted * fetches <= fetch_room {
        return wanted;
    }
    let most = |room: usize, each| room.checked_div(each).unwrap_or(usize::MAX);
    most(data_room, sends).min(most(fetch_room, fetches)) / span.grain * span.grain
}

fn describe(index: &mut impl BufMut, kind: u32, len: usize) {
    index.put_u32_le(kind);
    index.put_u32_le(len as u32);
    index.put_u32_le(1);
}

/// An order that is being collected. Adjacent pieces merge, and those of equal length that follow one
/// another share a descriptor.
#[derive(Default)]
pub(super) struct Bundle {
    /// The summary says how much is in use. It never shrinks, so that it is zeroed only once.
    data: Vec<u8>,
    index: Vec<u8>,
    /// The newest piece, which is not in the index while it may grow.
    newest: Option<Piece>,
    /// Where the last descriptor is in the index, with the last piece that it describes.
    described: Option<(usize, Piece)>,
    summary: Summary,
}

#[derive(Clone, Copy)]
struct Piece {
    verb: u32,
    at: usize,
    len: usize,
}

impl Bundle {
    /// The length of the body, at most.
    #[inline]
    pub fn len(&self) -> usize {
        self.summary.data + self.index.len() + if self.newest.is_some() { ENTRY } else { 0 }
    }

    /// Whether a further piece of `span` might not fit a body of `capacity` bytes.
    #[inline]
    pub fn is_full(&self, span: &AccessDescriptor<'_>, capacity: usize) -> bool {
        self.room(span, span.grain, capacity) == 0
    }

    #[inline]
    fn room(&self, span: &AccessDescriptor<'_>, wanted: usize, capacity: usize) -> usize {
        let data_room = capacity.checked_sub(self.len() + ENTRY);
        data_room.map_or(0, |room| fitting(span, wanted, room, MOST_FETCHED - self.summary.fetched))
    }

    /// Adds as much of `span` from `offset` up to `end` as fits, and returns how much that is. A
    /// layout is spelled out run by run.
    #[inline(always)]
    pub fn add(
        &mut self,
        span: &AccessDescriptor<'_>,
        (offset, end): (usize, usize),
        source: &impl Source,
        capacity: usize,
    ) -> usize {
        let mut taken = self.room(span, end - offset, capacity);
        if taken == 0 {
            return 0;
        }
        match span.site.layout {
            None => self.push(span.verb, span.site.at + offset, taken),
            Some(layout) => {
                let (most, mut has_room) = (std::mem::take(&mut taken), true);
                layout.runs().for_each_in(offset..offset + most, |at, len| {
                    let fits = if has_room { self.room(span, len, capacity) } else { 0 };
                    has_room = fits == len;
                    if fits > 0 {
                        self.push(span.verb, span.site.at.wrapping_add_signed(at), fits);
                        taken += fits;
                    }
                });
            }
        }
        if span.verb.writes() {
            if self.data.len() < self.summary.data {
                self.data.resize(self.summary.data.next_power_of_two().min(capacity), 0);
            }
            source.pack(offset, &mut self.data[self.summary.data - taken..self.summary.data]);
        }
        taken
    }

    #[inline(always)]
    fn push(&mut self, verb: Opcode, at: usize, len: usize) {
        self.summary.add(verb, len);
        let verb = verb.to_bits();
        match &mut self.newest {
            Some(newest) if newest.verb == verb && newest.at + newest.len == at => {
                newest.len += len
            }
            _ => {
                self.index_newest();
                self.newest = Some(Piece { verb, at, len });
            }
        }
    }

    #[inline]
    fn index_newest(&mut self) {
        let Some(piece) = self.newest.take() else { return };
        match self.described {
            Some((start, last)) if (last.verb, last.len) == (piece.verb, piece.len) => {
                let mut count = &mut self.index[start + 8..][..4];
                count.put_u32_le((&*count).get_u32_le() + 1);
            }
            _ => {
                self.described = Some((self.index.len(), piece));
                describe(&mut self.index, piece.verb, piece.len);
            }
        }
        self.index.extend_from_slice(&(piece.at as u64).to_le_bytes());
    }

    /// The finished order. The bundle can still be added to.
    pub fn seal(&mut self) -> Body<'_> {
        self.index_newest();
        Body { data: &self.data[..self.summary.data], index: &self.index, summary: self.summary }
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        let Self { data, mut index, .. } = std::mem::take(self);
        index.clear();
        *self = Self { data, index, ..Self::default() };
    }
}

#[derive(Clone, Copy)]
pub(super) struct Body<'a> {
    data: &'a [u8],
    index: &'a [u8],
    pub summary: Summary,
}

impl<'a> Body<'a> {
    pub fn parse(body: &'a [u8], summary: Summary) -> Result<Self, Violation> {
        let parts = body.split_at_checked(summary.data).filter(|_| summary.fetched <= MOST_FETCHED);
        parts.map(|(data, index)| Self { data, index, summary }).ok_or(MALFORMED)
    }

    pub fn len(self) -> usize {
        self.data.len() + self.index.len()
    }

    pub fn write(self, body: &mut [u8]) {
        let (data, index) = body.split_at_mut(self.data.len());
        data.copy_from_slice(self.data);
        index.copy_from_slice(self.index);
    }

    /// Does the pieces, and appends what they fetch to `answer`. It trusts nothing. If the body is
    /// atomic, the caller holds the latch.
    pub fn apply(
        mut self,
        mut memory: impl Accessible,
        layouts: &HeldLayouts,
        answer: &mut Vec<u8>,
    ) -> Result<(), Violation> {
        let limit = answer.len() + self.summary.fetched;
        while !self.index.is_empty() {
            let mut descriptor = self.index.split_off(..DESCRIPTOR).ok_or(MALFORMED)?;
            let [kind, len, count] = [(); 3].map(|()| descriptor.get_u32_le());
            let verb = Opcode::from_bits(kind & 0xff_ffff).ok_or(MALFORMED)?;
            let layout = match ((kind >> 24) as u8).checked_sub(1) {
                Some(slot) => Some(layouts.get(Slot(slot)).ok_or(MALFORMED)?),
                None => None,
            };
            if verb.is_atomic() && !self.summary.is_atomic {
                return Err(MALFORMED);
            }
            let (sends, fetches) = (len as usize * verb.sends(), len as usize * verb.fetches());
            for left in (0..count as usize).rev() {
                if left >= PIECES_AHEAD
                    && sends > 0
                    && let Some(mut ahead) = self.index.get(8 * PIECES_AHEAD..)
                    && let Ok(at) = ahead.try_get_u64_le()
                {
                    memory.prepare_to_write(at as usize);
                }
                let at = self.number()?;
                let offset = if layout.is_some() { self.number()? } else { 0 };
                let data = self.data.split_off(..sends).ok_or(MALFORMED)?;
                let (start, end) = (answer.len(), answer.len() + fetches);
                if end > limit {
                    return Err(MALFORMED);
                }
                answer.resize(end, 0);
                let done = memory.perform(
                    verb,
                    Location { at, layout },
                    offset,
                    data,
                    &mut answer[start..],
                );
                done.map_err(|_| OUTSIDE)?;
            }
        }
        if self.data.is_empty() && answer.len() == limit { Ok(()) } else { Err(MALFORMED) }
    }

    #[inline]
    fn number(&mut self) -> Result<usize, Violation> {
        let word = self.index.try_get_u64_le().map_err(|_| MALFORMED)?;
        usize::try_from(word).map_err(|_| OUTSIDE)
    }
}
