//! Copies small fields that lie close together a vector at a time, with AVX-512's masks and byte permutation.
//!
//! A record is cut into windows of 64 bytes. Packing a window is a masked load, a permutation that closes the gaps and a
//! masked store; unpacking is the reverse. Where the stride is small, a window takes in several records.

use std::arch::x86_64::{
    __m512i, _mm512_loadu_epi8, _mm512_mask_storeu_epi8, _mm512_maskz_loadu_epi8,
    _mm512_permutexvar_epi8,
};

use super::{Copier, Ends};
use crate::plan::{Body, Node, Places};

/// The most windows in a record. Each takes two of the seven mask registers.
const WINDOWS: usize = 4;
/// The fewest records that repay loading the tables.
const RECORDS: usize = 16;

/// How to copy `group` consecutive records of one loop.
#[derive(Debug)]
pub(crate) struct Shuffle {
    group: usize,
    windows: Box<[Window]>,
}

/// Both arrays are indexed by `PACK`.
#[derive(Debug)]
struct Window {
    at: isize,
    /// Where its bytes begin in the group's packed bytes.
    start: usize,
    /// The bytes to load, which are also those to store in the other direction.
    loaded: [u64; 2],
    /// For each byte to store, where it is among those loaded.
    sources: [[u8; 64]; 2],
}

impl Shuffle {
    /// `None` if plain moves are no slower.
    fn new(places: Places<'_>, body: &Body) -> Option<Self> {
        let facts = body.facts();
        if body.size > 64 * WINDOWS {
            return None;
        }
        let width = facts.high.abs_diff(facts.low);
        let (group, stride) = match places {
            Places::Strided { stride, .. } if width <= 64 => (
                (1 + (64 - width) / stride.unsigned_abs().max(1)).min(64 / body.size).max(1),
                stride,
            ),
            _ => (1, 0),
        };

        let (mut offsets, mut moves) = (Vec::new(), 0);
        body.walk_each(
            0,
            Places::Strided { count: group, stride },
            &mut |at: isize, len: usize| {
                offsets.extend(at..at + len.cast_signed());
                moves += if len.is_power_of_two() { 1 } else { 2 };
            },
        );
        let (mut windows, mut start) = (Vec::new(), 0);
        while start < offsets.len() {
            let window = Window::new(&offsets[start..], start);
            start += window.loaded[0].count_ones() as usize;
            windows.push(window);
        }
        (windows.len() <= WINDOWS && moves >= 3 * windows.len())
            .then(|| Self { group, windows: windows.into() })
    }
}

impl Window {
    /// Takes as many of `offsets` as one vector can span.
    fn new(offsets: &[isize], start: usize) -> Self {
        let (mut low, mut high, mut len) = (offsets[0], offsets[0], 0);
        for &offset in offsets.iter().take(64) {
            if high.max(offset).abs_diff(low.min(offset)) >= 64 {
                break;
            }
            (low, high, len) = (low.min(offset), high.max(offset), len + 1);
        }
        let mut window = Self { at: low, start, loaded: [0; 2], sources: [[0; 64]; 2] };
        for (packed, offset) in offsets[..len].iter().enumerate() {
            let memory = offset.abs_diff(low);
            window.loaded = [window.loaded[0] | 1 << packed, window.loaded[1] | 1 << memory];
            window.sources[0][memory] = packed as u8;
            window.sources[1][packed] = memory as u8;
        }
        window
    }
}

impl<const PACK: bool> Copier<PACK> {
    /// Copies the first of the records that [`repeat`](crate::plan::Visit::repeat) was given, as many as are better done
    /// this way, and returns the rest.
    #[inline]
    pub(super) fn shuffle<'a>(
        &mut self,
        at: isize,
        places: Places<'a>,
        body: &Body,
        node: &Node,
    ) -> Option<(isize, Places<'a>)> {
        let shuffle = match places.count() {
            RECORDS.. if self.isa.permutes_bytes() => {
                node.shuffle.get_or_init(|| Shuffle::new(places, body)).as_ref()
            }
            _ => None,
        };
        let Some(Shuffle { group, windows }) = shuffle else { return Some((at, places)) };
        let groups = match places {
            Places::Strided { count, stride } => {
                Places::Strided { count: count / group, stride: stride * group.cast_signed() }
            }
            Places::Listed(_) => places,
        };
        let done = groups.count() * group;
        let (ends, step) = (self.advance(at, done * body.size), group * body.size);
        // SAFETY: the CPU has the features, and the windows were cut from this loop's records, which are being visited.
        unsafe {
            match &windows[..] {
                [a] => permute(ends, groups, step, [a]),
                [a, b] => permute(ends, groups, step, [a, b]),
                [a, b, c] => permute(ends, groups, step, [a, b, c]),
                [a, b, c, d] => permute(ends, groups, step, [a, b, c, d]),
                _ => unreachable!("a record has 1 to {WINDOWS} windows"),
            }
        }
        (done < places.count())
            .then(|| places.slice(done, places.count() - done))
            .map(|(offset, rest)| (at + offset, rest))
    }
}

/// # Safety
/// At each of `groups`, the bytes that the windows select are among those that [`copy`](super::copy) was given.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
unsafe fn permute<const PACK: bool, const N: usize>(
    mut ends: Ends<PACK>,
    groups: Places<'_>,
    step: usize,
    windows: [&Window; N],
) {
    let tables: [(isize, usize, u64, __m512i, u64); N] = windows.map(|window| {
        // SAFETY: the array has 64 bytes.
        let sources =
            unsafe { _mm512_loadu_epi8(window.sources[usize::from(PACK)].as_ptr().cast()) };
        (
            window.at,
            window.start,
            window.loaded[usize::from(PACK)],
            sources,
            window.loaded[usize::from(!PACK)],
        )
    });
    groups.for_each(|offset| {
        for &(at, start, loaded, sources, stored) in &tables {
            let (from, to) = ends.offset(offset + at, start).direction();
            // SAFETY: a byte that its mask does not select is not accessed.
            unsafe {
                let bytes =
                    _mm512_permutexvar_epi8(sources, _mm512_maskz_loadu_epi8(loaded, from.cast()));
                _mm512_mask_storeu_epi8(to.cast(), stored, bytes);
            }
        }
        ends = ends.offset(0, step);
    });
}
