//! An RMA packet: the body of a request that reads or changes a window. It has any number of pieces, which are
//! applied in order.
//!
//! The pieces' data comes first, back to back, and then an index. That is a list of descriptors, each
//! followed by the addresses of the pieces that share it:
//!
//! ```text
//! descriptor   opcode: u24   layout: u8   len: u32   count: u32
//! address        at: u64     offset: u64, only with a layout
//! ```
//!
//! `layout` is 0, or one more than a slot of the target's cache. All that the pieces fetch makes one
//! response.

use bytes::{Buf, BufMut};

use super::{Checked, Command, LayoutCache, LayoutSlot, Violation, WindowId};
use crate::memory::{Accessible, Location, Opcode};
use crate::peer::PeerId;
use crate::protocol::data::Source;

/// Bounds the requests that one origin has unanswered at one target, and so what the target holds. It counts their
/// bodies and responses, and is as much as 40 µs carry at 400 Gbit/s.
pub(crate) const MAX_UNANSWERED: usize = 2 << 20;

/// What each request counts for on top of those bytes, for its record.
pub(crate) const REQUEST_COST: usize = 128;

const DESCRIPTOR_LEN: usize = 12;

/// What a piece adds to the index, at most, if it has no layout.
const MAX_ENTRY_LEN: usize = DESCRIPTOR_LEN + 8;

/// The most that one request may fetch.
const MAX_FETCHED: usize = 32 << 10;

/// Scattered pieces miss the cache, so the target prefetches this many pieces ahead.
const PIECES_AHEAD: usize = 12;

const MALFORMED: Violation = Violation("a malformed access");
pub(crate) const OUTSIDE: Violation = Violation("an access that does not fit its window");

/// A one-sided operation, apart from its data. It has been checked against the bounds of the part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AccessDescriptor<'a> {
    pub peer: PeerId,
    pub window: WindowId,
    pub opcode: Opcode,
    pub location: Location<'a>,
    /// The bytes of the window that it touches.
    pub len: usize,
    /// It may be cut into pieces only at multiples of this.
    pub element_size: usize,
}

impl AccessDescriptor<'_> {
    /// How many of `wanted` bytes of the window one piece can cover, given the room for its data and its response.
    #[inline]
    fn fitting(&self, wanted: usize, data_room: usize, fetch_room: usize) -> usize {
        let (sends, fetches) = (self.opcode.sends(), self.opcode.fetches());
        if wanted.saturating_mul(sends) <= data_room && wanted * fetches <= fetch_room {
            return wanted;
        }
        let most = |room: usize, each| room.checked_div(each).unwrap_or(usize::MAX);
        let len = most(data_room, sends).min(most(fetch_room, fetches));
        len / self.element_size * self.element_size
    }
}

/// What a request's header says of its packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PacketSummary {
    /// The lengths of the pieces' data, and of the response.
    pub data: usize,
    pub fetched: usize,
    /// Whether any piece needs the accumulate lock.
    pub is_atomic: bool,
}

impl PacketSummary {
    #[inline(always)]
    fn add(&mut self, opcode: Opcode, len: usize) {
        self.data += len * opcode.sends();
        self.fetched += len * opcode.fetches();
        self.is_atomic |= opcode.is_atomic();
    }
}

/// A packet that holds one piece of one access. It is packed straight into its frame.
pub(crate) struct SinglePiece<'a> {
    access: &'a AccessDescriptor<'a>,
    slot: Option<LayoutSlot>,
    offset: usize,
    pub len: usize,
}

impl<'a> SinglePiece<'a> {
    /// As much from `offset` up to `end` as fits a body of `capacity` bytes. It may be nothing.
    pub fn new(
        access: &'a AccessDescriptor<'a>,
        slot: Option<LayoutSlot>,
        offset: usize,
        end: usize,
        capacity: usize,
    ) -> Self {
        let mut single = Self { access, slot, offset, len: 0 };
        single.len = access.fitting(end - offset, capacity - single.body_len(), MAX_FETCHED);
        single
    }

    pub fn command(&self) -> Command {
        let mut summary = PacketSummary::default();
        summary.add(self.access.opcode, self.len);
        Command::Apply(summary)
    }

    pub fn body_len(&self) -> usize {
        let offset_len = if self.slot.is_some() { 8 } else { 0 };
        self.len * self.access.opcode.sends() + MAX_ENTRY_LEN + offset_len
    }

    pub fn write(&self, body: &mut [u8], source: &impl Source) {
        let AccessDescriptor { opcode, location, .. } = *self.access;
        let (data, mut index) = body.split_at_mut(self.len * opcode.sends());
        if opcode.writes() {
            source.pack(self.offset, data);
        }
        let layout = self.slot.map_or(0, |LayoutSlot(slot)| u32::from(slot) + 1);
        describe(&mut index, opcode.to_bits() | layout << 24, self.len);
        if self.slot.is_some() {
            index.put_u64_le(location.at as u64);
            index.put_u64_le(self.offset as u64);
        } else {
            index.put_u64_le((location.at + self.offset) as u64);
        }
    }
}

fn describe(index: &mut impl BufMut, kind: u32, len: usize) {
    index.put_u32_le(kind);
    index.put_u32_le(len as u32);
    index.put_u32_le(1);
}

/// A packet that is being collected. Adjacent pieces merge, and those of equal length that follow one
/// another share a descriptor.
#[derive(Default)]
pub(crate) struct PacketBuilder {
    /// The summary says how much is in use. The vector never shrinks, so that it is zeroed only once.
    data: Vec<u8>,
    index: Vec<u8>,
    /// The newest piece, which is not in the index while it may grow.
    newest: Option<Piece>,
    /// Where the last descriptor is in the index, with the last piece that it describes.
    described: Option<(usize, Piece)>,
    summary: PacketSummary,
}

#[derive(Clone, Copy)]
struct Piece {
    opcode: u32,
    at: usize,
    len: usize,
}

impl PacketBuilder {
    /// The length of the body, at most.
    #[inline]
    pub fn len(&self) -> usize {
        self.summary.data + self.index.len() + if self.newest.is_some() { MAX_ENTRY_LEN } else { 0 }
    }

    /// Whether a further piece of `access` might not fit a body of `capacity` bytes.
    #[inline]
    pub fn is_full(&self, access: &AccessDescriptor<'_>, capacity: usize) -> bool {
        self.room(access, access.element_size, capacity) == 0
    }

    #[inline]
    fn room(&self, access: &AccessDescriptor<'_>, wanted: usize, capacity: usize) -> usize {
        let data_room = capacity.checked_sub(self.len() + MAX_ENTRY_LEN);
        data_room.map_or(0, |room| access.fitting(wanted, room, MAX_FETCHED - self.summary.fetched))
    }

    /// Adds as much of `access` from `offset` up to `end` as fits, and returns how much that is. A
    /// layout becomes one piece for each of its contiguous runs.
    #[inline(always)]
    pub fn add(
        &mut self,
        access: &AccessDescriptor<'_>,
        (offset, end): (usize, usize),
        source: &impl Source,
        capacity: usize,
    ) -> usize {
        let mut taken = self.room(access, end - offset, capacity);
        if taken == 0 {
            return 0;
        }
        match access.location.layout {
            None => self.push(access.opcode, access.location.at + offset, taken),
            Some(layout) => {
                let (most, mut has_room) = (std::mem::take(&mut taken), true);
                layout.runs().for_each_in(offset..offset + most, |at, len| {
                    let fits = if has_room { self.room(access, len, capacity) } else { 0 };
                    has_room = fits == len;
                    if fits > 0 {
                        self.push(access.opcode, access.location.at.wrapping_add_signed(at), fits);
                        taken += fits;
                    }
                });
            }
        }
        if access.opcode.writes() {
            if self.data.len() < self.summary.data {
                self.data.resize(self.summary.data.next_power_of_two().min(capacity), 0);
            }
            source.pack(offset, &mut self.data[self.summary.data - taken..self.summary.data]);
        }
        taken
    }

    #[inline(always)]
    fn push(&mut self, opcode: Opcode, at: usize, len: usize) {
        self.summary.add(opcode, len);
        let opcode = opcode.to_bits();
        match &mut self.newest {
            Some(newest) if newest.opcode == opcode && newest.at + newest.len == at => {
                newest.len += len
            }
            _ => {
                self.index_newest();
                self.newest = Some(Piece { opcode, at, len });
            }
        }
    }

    #[inline]
    fn index_newest(&mut self) {
        let Some(piece) = self.newest.take() else { return };
        match self.described {
            Some((start, last)) if (last.opcode, last.len) == (piece.opcode, piece.len) => {
                let mut count = &mut self.index[start + 8..][..4];
                count.put_u32_le((&*count).get_u32_le() + 1);
            }
            _ => {
                self.described = Some((self.index.len(), piece));
                describe(&mut self.index, piece.opcode, piece.len);
            }
        }
        self.index.extend_from_slice(&(piece.at as u64).to_le_bytes());
    }

    /// The packet so far. More can still be added to the builder.
    pub fn seal(&mut self) -> Packet<'_> {
        self.index_newest();
        Packet { data: &self.data[..self.summary.data], index: &self.index, summary: self.summary }
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        let Self { data, mut index, .. } = std::mem::take(self);
        index.clear();
        *self = Self { data, index, ..Self::default() };
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Packet<'a> {
    data: &'a [u8],
    index: &'a [u8],
    pub summary: PacketSummary,
}

impl<'a> Packet<'a> {
    pub fn parse(body: &'a [u8], summary: PacketSummary) -> Checked<Self> {
        let parts = body.split_at_checked(summary.data).filter(|_| summary.fetched <= MAX_FETCHED);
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

    /// Applies the pieces, and appends what they fetch to `response`. It trusts nothing in the packet. If that is
    /// atomic, the caller must hold the accumulate lock.
    pub fn apply(
        mut self,
        mut memory: impl Accessible,
        layouts: &LayoutCache,
        response: &mut Vec<u8>,
    ) -> Checked {
        let limit = response.len() + self.summary.fetched;
        while !self.index.is_empty() {
            let mut descriptor = self.index.split_off(..DESCRIPTOR_LEN).ok_or(MALFORMED)?;
            let [kind, len, count] = [(); 3].map(|()| descriptor.get_u32_le());
            let opcode = Opcode::from_bits(kind & 0xff_ffff).ok_or(MALFORMED)?;
            let layout = match ((kind >> 24) as u8).checked_sub(1) {
                Some(slot) => Some(layouts.get(LayoutSlot(slot)).ok_or(MALFORMED)?),
                None => None,
            };
            if opcode.is_atomic() && !self.summary.is_atomic {
                return Err(MALFORMED);
            }
            let (sends, fetches) = (len as usize * opcode.sends(), len as usize * opcode.fetches());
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
                let (start, end) = (response.len(), response.len() + fetches);
                if end > limit {
                    return Err(MALFORMED);
                }
                response.resize(end, 0);
                let (location, fetched) = (Location { at, layout }, &mut response[start..]);
                memory.perform(opcode, location, offset, data, fetched).map_err(|_| OUTSIDE)?;
            }
        }
        if self.data.is_empty() && response.len() == limit { Ok(()) } else { Err(MALFORMED) }
    }

    #[inline]
    fn number(&mut self) -> Checked<usize> {
        let word = self.index.try_get_u64_le().map_err(|_| MALFORMED)?;
        usize::try_from(word).map_err(|_| OUTSIDE)
    }
}
