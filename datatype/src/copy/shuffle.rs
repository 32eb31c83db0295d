//! Copies small fields that lie close together a vector at a time, with AVX-512's masks and byte permutation.
//!
//! A record is cut into chunks of 64 bytes. Packing a chunk is a masked load, a permutation that closes the gaps and a
//! masked store; unpacking is the reverse. Where the stride is small, one chunk covers several records.

use std::arch::x86_64::*;

use super::records::{MOVES, moves_in};
use super::{Copier, Pointers};
use crate::plan::{Body, Node, Places};

/// The most chunks in a record. With more, their masks would not stay in registers, and plain moves are faster.
const MAX_CHUNKS: usize = 4;
/// The fewest records for which loading the tables pays off.
const MIN_RECORDS: usize = 16;

/// How to copy `group` consecutive records of one loop.
#[derive(Debug)]
pub(super) struct Shuffle {
    group: usize,
    /// Indexed by `PACK`.
    chunks: [Box<[Chunk]>; 2],
    /// Whether the packed side of every chunk fits half a vector. An access pays for each cache line that its vector
    /// spans, even if the mask excludes it.
    narrow: bool,
}

/// One chunk, in one direction.
#[derive(Clone, Copy, Debug)]
struct Chunk {
    at: isize,
    /// Where its bytes begin in the group's packed bytes.
    start: usize,
    loaded: u64,
    stored: u64,
    /// For each byte to store, its index in the loaded vector.
    sources: [u8; 64],
}

impl Shuffle {
    /// `None` if plain moves are no slower.
    fn new(places: Places<'_>, body: &Body) -> Option<Self> {
        if body.size > 64 * MAX_CHUNKS {
            return None;
        }
        let (group, stride) = match (places, 64_usize.checked_sub(body.summary().width())) {
            (Places::Strided { stride, .. }, Some(spare)) => {
                ((1 + spare / stride.unsigned_abs().max(1)).min(64 / body.size).max(1), stride)
            }
            _ => (1, 0),
        };

        let (mut offsets, mut moves) = (Vec::new(), 0);
        let records = Places::Strided { count: group, stride };
        body.walk_each(0, records, &mut |at: isize, len: usize| {
            offsets.extend(at..at + len.cast_signed());
            moves += moves_in(len).count();
        });
        let (mut unpack, mut pack, mut start) = (Vec::new(), Vec::new(), 0);
        while start < offsets.len() {
            let chunks = Chunk::new(&offsets[start..], start);
            start += chunks[0].loaded.count_ones() as usize;
            unpack.push(chunks[0]);
            pack.push(chunks[1]);
        }

        // A chunk costs as much as about two moves, or one move if the moves would take several passes. A single block
        // needs no permutation.
        let pays = moves > pack.len() * if moves > MOVES { 1 } else { 2 }
            && (group > 1 || body.node.is_some());
        let narrow = pack.iter().all(|chunk| chunk.stored >> 32 == 0);
        let fits = pack.len() <= MAX_CHUNKS;
        (pays && fits).then(|| Self { group, chunks: [unpack.into(), pack.into()], narrow })
    }
}

impl Chunk {
    /// Takes as many of `offsets` as one vector can span. The result is indexed by `PACK`.
    fn new(offsets: &[isize], start: usize) -> [Self; 2] {
        let (mut low, mut high, mut len) = (offsets[0], offsets[0], 0);
        for &offset in offsets.iter().take(64) {
            if high.max(offset).abs_diff(low.min(offset)) >= 64 {
                break;
            }
            (low, high, len) = (low.min(offset), high.max(offset), len + 1);
        }
        [false, true].map(|pack| {
            let mut chunk = Self { at: low, start, loaded: 0, stored: 0, sources: [0; 64] };
            for (packed, offset) in offsets[..len].iter().enumerate() {
                let memory = offset.abs_diff(low);
                let (from, to) = if pack { (memory, packed) } else { (packed, memory) };
                chunk.loaded |= 1 << from;
                chunk.stored |= 1 << to;
                chunk.sources[to] = from as u8;
            }
            chunk
        })
    }
}

impl<const PACK: bool> Copier<PACK> {
    /// Copies as many of the records given to [`repeat`](crate::plan::Visit::repeat) as permutation speeds up, starting
    /// from the first. Returns the remaining records, if any.
    #[inline]
    pub(super) fn shuffle<'a>(
        &mut self,
        at: isize,
        places: Places<'a>,
        body: &Body,
        node: &Node,
    ) -> Option<(isize, Places<'a>)> {
        let shuffle = match places.count() {
            MIN_RECORDS.. if self.isa.permutes_bytes() => node
                .tables
                .shuffle
                .get_or_init(|| Shuffle::new(places, body).map(Box::new))
                .as_deref(),
            _ => None,
        };
        let Some(&Shuffle { group, ref chunks, narrow }) = shuffle else {
            return Some((at, places));
        };
        let groups = match places {
            Places::Strided { count, stride } => {
                Places::Strided { count: count / group, stride: stride * group.cast_signed() }
            }
            Places::Listed(_) => places,
        };
        let done = groups.count() * group;
        let (pointers, step) = (self.advance(at, done * body.size), group * body.size);
        // SAFETY: the CPU has the features, and the chunks were cut from this loop's records, which are being visited.
        unsafe {
            match chunks[usize::from(PACK)][..] {
                [a] => permute(pointers, groups, step, narrow, [a]),
                [a, b] => permute(pointers, groups, step, narrow, [a, b]),
                [a, b, c] => permute(pointers, groups, step, narrow, [a, b, c]),
                [a, b, c, d] => permute(pointers, groups, step, narrow, [a, b, c, d]),
                _ => unreachable!("a record has 1 to {MAX_CHUNKS} chunks"),
            }
        }
        (done < places.count())
            .then(|| places.slice(done, places.count() - done))
            .map(|(offset, rest)| (at + offset, rest))
    }
}

/// # Safety
/// At each of `groups`, the bytes that the chunks select are among those that [`copy`](super::copy) was given.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi")]
unsafe fn permute<const PACK: bool, const N: usize>(
    pointers: Pointers<PACK>,
    groups: Places<'_>,
    step: usize,
    narrow: bool,
    chunks: [Chunk; N],
) {
    // SAFETY: each table is a whole vector.
    let chunks =
        chunks.map(|chunk| (chunk, unsafe { _mm512_loadu_epi8(chunk.sources.as_ptr().cast()) }));
    let copy = |group: Pointers<PACK>, narrow: bool| {
        for &(Chunk { at, start, loaded, stored, .. }, sources) in &chunks {
            let (from, to) = group.offset(at, start).direction();
            // SAFETY: a byte that its mask does not select is not accessed.
            unsafe {
                let bytes = match narrow && !PACK {
                    true => {
                        _mm512_zextsi256_si512(_mm256_maskz_loadu_epi8(loaded as u32, from.cast()))
                    }
                    false => _mm512_maskz_loadu_epi8(loaded, from.cast()),
                };
                let bytes = _mm512_permutexvar_epi8(sources, bytes);
                match narrow && PACK {
                    true => _mm256_mask_storeu_epi8(
                        to.cast(),
                        stored as u32,
                        _mm512_castsi512_si256(bytes),
                    ),
                    false => _mm512_mask_storeu_epi8(to.cast(), stored, bytes),
                }
            }
        }
    };
    if narrow {
        pointers.each(groups, step, |group| copy(group, true));
    } else {
        pointers.each(groups, step, |group| copy(group, false));
    }
}
