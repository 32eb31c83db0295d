//! Copies small fields that lie close together a vector at a time, with AVX-512's masks and byte permutation.
//!
//! A record is cut into windows of 64 bytes. Packing a window is a masked load, a permutation that closes the gaps and a
//! masked store; unpacking is the reverse. Where the stride is small, a window takes in several records.

use std::arch::x86_64::*;

use super::records::{MOVES, moves_in};
use super::{Copier, Ends};
use crate::plan::{Body, Node, Places};

/// The most windows in a record. With more, their masks would not stay in registers, and plain moves are faster.
const WINDOWS: usize = 4;
/// The fewest records that repay loading the tables.
const RECORDS: usize = 16;

/// How to copy `group` consecutive records of one loop.
#[derive(Debug)]
pub(super) struct Shuffle {
    group: usize,
    /// Indexed by `PACK`.
    windows: [Box<[Window]>; 2],
    /// Whether half a vector holds the packed side of every window. An access pays for each cache line that its vector
    /// spans, masked or not.
    narrow: bool,
}

/// One window, in one direction.
#[derive(Clone, Copy, Debug)]
struct Window {
    at: isize,
    /// Where its bytes begin in the group's packed bytes.
    start: usize,
    loaded: u64,
    stored: u64,
    /// For each byte to store, where it is among those loaded.
    sources: [u8; 64],
}

impl Shuffle {
    /// `None` if plain moves are no slower.
    fn new(places: Places<'_>, body: &Body) -> Option<Self> {
        if body.size > 64 * WINDOWS {
            return None;
        }
        let (group, stride) = match (places, 64_usize.checked_sub(body.facts().width())) {
            (Places::Strided { stride, .. }, Some(spare)) => {
                ((1 + spare / stride.unsigned_abs().max(1)).min(64 / body.size).max(1), stride)
            }
            _ => (1, 0),
        };

        let (mut offsets, mut moves) = (Vec::new(), 0);
        body.walk_each(
            0,
            Places::Strided { count: group, stride },
            &mut |at: isize, len: usize| {
                offsets.extend(at..at + len.cast_signed());
                moves += moves_in(len).count();
            },
        );
        let (mut unpack, mut pack, mut start) = (Vec::new(), Vec::new(), 0);
        while start < offsets.len() {
            let windows = Window::new(&offsets[start..], start);
            start += windows[0].loaded.count_ones() as usize;
            unpack.push(windows[0]);
            pack.push(windows[1]);
        }

        // A window costs about two moves, or one if the moves would take several passes. A lone block needs no permuting.
        let pays = moves > pack.len() * if moves > MOVES { 1 } else { 2 }
            && (group > 1 || body.node.is_some());
        let narrow = pack.iter().all(|window| window.stored >> 32 == 0);
        (pays && pack.len() <= WINDOWS).then(|| Self {
            group,
            windows: [unpack.into(), pack.into()],
            narrow,
        })
    }
}

impl Window {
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
            let mut window = Self { at: low, start, loaded: 0, stored: 0, sources: [0; 64] };
            for (packed, offset) in offsets[..len].iter().enumerate() {
                let (from, to) = if pack {
                    (offset.abs_diff(low), packed)
                } else {
                    (packed, offset.abs_diff(low))
                };
                window.loaded |= 1 << from;
                window.stored |= 1 << to;
                window.sources[to] = from as u8;
            }
            window
        })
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
            RECORDS.. if self.isa.permutes_bytes() => node
                .tables
                .shuffle
                .get_or_init(|| Shuffle::new(places, body).map(Box::new))
                .as_deref(),
            _ => None,
        };
        let Some(&Shuffle { group, ref windows, narrow }) = shuffle else {
            return Some((at, places));
        };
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
            match windows[usize::from(PACK)][..] {
                [a] => permute(ends, groups, step, narrow, [a]),
                [a, b] => permute(ends, groups, step, narrow, [a, b]),
                [a, b, c] => permute(ends, groups, step, narrow, [a, b, c]),
                [a, b, c, d] => permute(ends, groups, step, narrow, [a, b, c, d]),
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
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi")]
unsafe fn permute<const PACK: bool, const N: usize>(
    ends: Ends<PACK>,
    groups: Places<'_>,
    step: usize,
    narrow: bool,
    windows: [Window; N],
) {
    // SAFETY: each table is a whole vector.
    let windows = windows
        .map(|window| (window, unsafe { _mm512_loadu_epi8(window.sources.as_ptr().cast()) }));
    let copy = |group: Ends<PACK>, narrow: bool| {
        for &(Window { at, start, loaded, stored, .. }, sources) in &windows {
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
        ends.each(groups, step, |group| copy(group, true));
    } else {
        ends.each(groups, step, |group| copy(group, false));
    }
}
