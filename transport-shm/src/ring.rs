//! A queue of frames from one process to another.
//!
//! Each frame takes the next *slot*: one cache line with a sequence word, the header and a short body. The consumer
//! spins on the sequence word, so a short frame costs it a single cache miss. A longer body takes the next lines of the
//! *bulk area*, or starts over at the area's beginning if it would not fit before the end. Both sides apply that rule,
//! so no offset is sent and none can be wrong.
//!
//! The consumer never writes to a slot. It releases what it has read by publishing its position once per quarter of the
//! ring, and the producer reads that position only when the ring seems full.

#![forbid(unsafe_code)]

use std::array;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::geometry::{Geometry, LINE};
use crate::segment::{AtomicU32, AtomicU64, RingMemory, long_copies_gain_by_prefetch};

/// The fixed part of a frame, which this crate does not look into.
pub type Header = [u64; 3];

/// The longest body that travels in the slot itself.
pub(crate) const INLINE: usize = 32;

/// How many slots ahead a producer prefetches for writing. That is further than a consumer prefetches for reading, or
/// one that has caught up would take the line back.
const WRITE_PREFETCH_AHEAD: u32 = 6;

/// Prefetching up to this much for the next bodies saves a tenth of their latency. More takes long to prefetch, and on
/// some processors [gains nothing](long_copies_gain_by_prefetch).
const MAX_PREFETCHED: usize = 4096;

/// On processors where longer bodies do gain, the producer prefetches this much after sending one, in steps, while it
/// waits for a reply. That saves an eighth of the latency of 64 KiB.
const IDLE_PREFETCH_BYTES: u32 = 16 << 10;
const IDLE_PREFETCH_STEP: u32 = 16 * LINE;

#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Slot {
    /// The frame's [`mark`] in the upper half and the body's length in the lower. Written last.
    sequence: AtomicU64,
    header: [AtomicU64; 3],
    body: [AtomicU64; INLINE / 8],
}

/// What one end of a link tells the other, besides frames.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Status {
    /// How far the consumer has moved from the ring's first [`Position`].
    released: AtomicU64,
    /// Keeps `released`, which changes often, away from `wants`, which is read after every send.
    _apart: [u64; 15],
    /// The reasons for which this end wants a notification.
    pub wants: AtomicU32,
    /// Whether this end can read the heap of the other.
    pub heap_access: AtomicU32,
    /// Set if this end cannot map the other's block file.
    pub lacks_blocks: AtomicU32,
    /// Set once the memory that this end has exposed may be gone.
    pub closed: AtomicU32,
    /// How often this end has taken back memory that the other may be reading.
    pub withdrawals: AtomicU32,
}

/// The other side has written something that the protocol does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Corrupt;

/// Tells a frame from the one a lap earlier, and from a slot that has never been written.
#[inline]
fn mark(number: u32) -> u32 {
    number << 1 | 1
}

/// Counts of frames and bulk bytes, which wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Position {
    frames: u32,
    bytes: u32,
}

impl Position {
    fn first(number: u32) -> Self {
        Self { frames: number, bytes: number.wrapping_mul(LINE) }
    }

    /// The bulk offset of the next body, if it has `len` bytes, and the position after its frame.
    #[inline]
    fn advance(self, len: usize, geometry: Geometry) -> (u32, Self) {
        if len <= INLINE {
            return (0, self.plus(Self { frames: 1, bytes: 0 }));
        }
        let span = (len as u32).next_multiple_of(LINE);
        let offset = self.bytes & (geometry.bulk() - 1);
        let rest = geometry.bulk() - offset;
        let (offset, bytes) = if span <= rest { (offset, span) } else { (0, rest + span) };
        (offset, self.plus(Self { frames: 1, bytes }))
    }

    #[inline]
    fn plus(self, distance: Self) -> Self {
        Self {
            frames: self.frames.wrapping_add(distance.frames),
            bytes: self.bytes.wrapping_add(distance.bytes),
        }
    }

    #[inline]
    fn since(self, earlier: Self) -> Self {
        Self {
            frames: self.frames.wrapping_sub(earlier.frames),
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }

    #[inline]
    fn fits(self, geometry: Geometry) -> bool {
        self.frames <= geometry.slots() && self.bytes <= geometry.bulk()
    }
}

/// The sending end.
#[derive(Debug)]
pub(crate) struct Producer {
    memory: RingMemory,
    first: Position,
    next: Position,
    /// The consumer's position as last read.
    released: Position,
    /// The consumer's position when a body last did not fit. A shorter body may have advanced `released` since.
    full_at: Position,
    /// The bulk position at the last [`prefetch_next_burst`](Self::prefetch_next_burst).
    burst_start: u32,
    /// The bytes to prefetch while idle, and the bytes prefetched since the last long body.
    to_prefetch: u32,
    prefetched: u32,
}

impl Producer {
    /// Both ends must be given the same number for the `first` frame.
    pub fn new(memory: RingMemory, first: u32) -> Self {
        let first = Position::first(first);
        let most = IDLE_PREFETCH_BYTES.min(memory.geometry().bulk() / 4) / IDLE_PREFETCH_STEP
            * IDLE_PREFETCH_STEP;
        let to_prefetch = if long_copies_gain_by_prefetch() { most } else { 0 };
        Self {
            memory,
            first,
            next: first,
            released: first,
            full_at: first,
            burst_start: first.bytes,
            to_prefetch,
            prefetched: to_prefetch,
        }
    }

    #[inline]
    pub fn geometry(&self) -> Geometry {
        self.memory.geometry()
    }

    /// The other end's status.
    #[inline]
    pub fn status(&self) -> &Status {
        self.memory.status()
    }

    /// Whether a body of `len` bytes fits now. If not, [`has_moved`](Self::has_moved) tells when to ask again.
    #[inline(always)]
    pub fn has_room(&mut self, len: usize) -> bool {
        let geometry = self.memory.geometry();
        assert!(len <= geometry.max_body(), "a body is longer than the link allows");
        let (_, end) = self.next.advance(len, geometry);
        if end.since(self.released).fits(geometry) {
            return true;
        }
        self.released = self.published().unwrap_or(self.released);
        let fits = end.since(self.released).fits(geometry);
        if !fits {
            self.full_at = self.released;
        }
        fits
    }

    /// Sends a frame for which there [is room](Self::has_room).
    #[inline]
    pub fn send(&mut self, header: Header, len: usize, fill: impl FnOnce(&mut [u8])) {
        let (offset, end) = self.next.advance(len, self.memory.geometry());
        debug_assert!(end.since(self.released).fits(self.memory.geometry()));
        // The slot is written in one burst, or the spinning consumer would take the line back.
        let mut inline = [0; INLINE];
        match inline.get_mut(..len) {
            Some(body) => fill(body),
            None => {
                self.memory.write_bulk(offset, len, fill);
                if len > MAX_PREFETCHED {
                    self.prefetched = 0;
                }
            }
        }
        self.publish(&header, len, inline.get(..len).unwrap_or_default());
        self.next.bytes = end.bytes;
    }

    /// Sends a frame whose body is no longer than [`INLINE`], if the ring is known to have room.
    #[inline(always)]
    pub fn try_send_inline(&mut self, header: &Header, body: &[u8]) -> bool {
        let has_room = self.next.since(self.released).frames < self.memory.geometry().slots();
        if has_room {
            self.publish(header, body.len(), body);
        }
        has_room
    }

    /// Fills the next slot, for a body of `len` bytes. `inline` is that body if it travels in the slot.
    #[inline(always)]
    fn publish(&mut self, header: &Header, len: usize, inline: &[u8]) {
        let (number, (words, tail)) = (self.next.frames, inline.as_chunks());
        let geometry = self.memory.geometry();
        let slot = self.memory.slot(geometry.place(number));
        for (word, &value) in slot.header.iter().zip(header) {
            word.store(value, Relaxed);
        }
        for (word, &bytes) in slot.body.iter().zip(words) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
        if !tail.is_empty() {
            let value = tail.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
            slot.body[words.len()].store(value, Relaxed);
        }
        slot.sequence.store(u64::from(mark(number)) << 32 | len as u64, Release);
        self.next.frames = number.wrapping_add(1);
        self.memory
            .prefetch_slot_for_write(geometry.place(number.wrapping_add(1 + WRITE_PREFETCH_AHEAD)));
    }

    /// Prefetches the next bodies for writing, on the guess that they are about as long as those since the last call.
    #[inline(always)]
    pub fn prefetch_next_burst(&mut self) {
        let len = self.next.bytes.wrapping_sub(self.burst_start);
        self.burst_start = self.next.bytes;
        if (1..=2 * MAX_PREFETCHED as u32).contains(&len) {
            let bulk = self.memory.geometry().bulk();
            let offset = self.next.bytes & (bulk - 1);
            let len = (len + len / 4).min(bulk - offset) as usize;
            self.memory.prefetch_bulk_for_write(offset, len.min(MAX_PREFETCHED));
        }
    }

    /// Prefetches more of the bulk area for writing, while there is nothing else to do.
    #[inline]
    pub fn idle(&mut self) {
        if self.prefetched < self.to_prefetch {
            let bulk = self.memory.geometry().bulk();
            let offset = self.next.bytes.wrapping_add(self.prefetched) & (bulk - 1);
            self.memory
                .prefetch_bulk_for_write(offset, IDLE_PREFETCH_STEP.min(bulk - offset) as usize);
            self.prefetched += IDLE_PREFETCH_STEP;
        }
    }

    /// Whether the consumer has released anything since the ring was found full.
    #[inline]
    pub fn has_moved(&self) -> Result<bool, Corrupt> {
        Ok(self.published()? != self.full_at)
    }

    #[inline]
    fn published(&self) -> Result<Position, Corrupt> {
        let word = self.status().released.load(Acquire);
        let position =
            self.first.plus(Position { frames: (word >> 32) as u32, bytes: word as u32 });
        let (freed, sent) = (position.since(self.released), self.next.since(self.released));
        (freed.frames <= sent.frames && freed.bytes <= sent.bytes)
            .then_some(position)
            .ok_or(Corrupt)
    }
}

/// The receiving end.
#[derive(Debug)]
pub(crate) struct Consumer {
    memory: RingMemory,
    first: Position,
    next: Position,
    /// The [place](Geometry::place) of the next frame.
    place: u32,
    released: Position,
}

impl Consumer {
    pub fn new(memory: RingMemory, first: u32) -> Self {
        let first = Position::first(first);
        Self {
            place: memory.geometry().place(first.frames),
            memory,
            first,
            next: first,
            released: first,
        }
    }

    /// This end's status.
    #[inline]
    pub fn status(&self) -> &Status {
        self.memory.status()
    }

    /// Whether [`peek`](Self::peek) would find a frame, or corruption.
    #[inline]
    pub fn has_changed(&self) -> bool {
        !self.is_stale(self.memory.slot(self.place).sequence.load(Relaxed))
    }

    /// As [`has_changed`](Self::has_changed), but spins up to `spins` times, in the shortest of loops.
    #[inline]
    pub fn changes_within(&self, spins: usize) -> bool {
        let sequence = &self.memory.slot(self.place).sequence;
        let first = sequence.load(Relaxed);
        !self.is_stale(first) || (0..spins).any(|_| sequence.load(Relaxed) != first)
    }

    /// Whether the next slot's `sequence` is still what it was a lap ago.
    #[inline]
    fn is_stale(&self, sequence: u64) -> bool {
        let earlier = self.next.frames.wrapping_sub(self.memory.geometry().slots());
        (sequence >> 32) as u32 == mark(earlier) || sequence == 0
    }

    /// The length of the next frame's body, once that frame is there.
    #[inline]
    pub fn peek(&self) -> Result<Option<usize>, Corrupt> {
        let (number, geometry) = (self.next.frames, self.memory.geometry());
        let sequence = self.memory.slot(self.place).sequence.load(Acquire);
        let (found, len) = ((sequence >> 32) as u32, sequence as u32 as usize);
        if found == mark(number) && (len <= INLINE || len <= geometry.max_body()) {
            Ok(Some(len))
        } else if self.is_stale(sequence) {
            Ok(None)
        } else {
            Err(Corrupt)
        }
    }

    /// Prefetches the slot that is `ahead` of the next.
    #[inline]
    pub fn prefetch(&self, ahead: u32) {
        self.memory.prefetch_slot_for_read(
            self.memory.geometry().place(self.next.frames.wrapping_add(ahead)),
        );
    }

    /// Shows `read` the frame whose length [`peek`](Self::peek) has returned.
    #[inline(always)]
    pub fn read<R>(&self, len: usize, read: impl FnOnce(Header, &[u8]) -> R) -> R {
        let slot = self.memory.slot(self.place);
        let header = array::from_fn(|i| slot.header[i].load(Relaxed));
        if len <= INLINE {
            let words = slot.body.each_ref().map(|word| word.load(Relaxed).to_le_bytes());
            read(header, &words.as_flattened()[..len])
        } else {
            let (offset, _) = self.next.advance(len, self.memory.geometry());
            self.memory.read_bulk(offset, len, |body| read(header, body))
        }
    }

    /// Moves past that frame.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        let geometry = self.memory.geometry();
        (_, self.next) = self.next.advance(len, geometry);
        self.place = geometry.place(self.next.frames);
    }

    /// Publishes the consumer's position if enough has been received to be worth a cache miss. Returns whether it did.
    #[inline]
    pub fn release(&mut self) -> bool {
        let (held, geometry) = (self.next.since(self.released), self.memory.geometry());
        let due = held.frames >= geometry.slots() / 4 || held.bytes >= geometry.bulk() / 4;
        if due {
            let Position { frames, bytes } = self.next.since(self.first);
            self.status().released.store(u64::from(frames) << 32 | u64::from(bytes), Release);
            self.released = self.next;
        }
        due
    }
}
