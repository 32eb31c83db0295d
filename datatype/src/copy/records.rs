//! Copies records of several fields, on any CPU.
//!
//! A hand-written loop has each field's length built in, and no loop that looks lengths up comes close to its speed. So
//! the fields are cut into moves of 1, 2, 4, 8 or 16 bytes, and a loop is compiled for every combination of up to four
//! moves. A record that needs more is copied in several passes, one tile of records at a time.

use super::Pointers;
use super::blocks::copy_long;
use crate::Isa;
use crate::isa::Kernel;
use crate::plan::{Places, Run, spans};

/// The most moves in a pass.
pub(super) const MOVES: usize = 4;
/// The longest field that is cut into moves.
const MAX_MOVED_FIELD: usize = 96;
/// The records in a tile, which should stay in the L1 cache from the first pass to the last.
const TILE: usize = 48;

/// How to copy one kind of record.
#[derive(Debug)]
pub(super) struct Passes(Box<[Pass]>);

#[derive(Debug)]
enum Pass {
    /// Up to [`MOVES`] moves, of which `first` is the longest. Unused moves have length 0. `loops` is indexed by
    /// `PACK`.
    Moves {
        first: Move,
        others: OtherOffsets,
        loops: [Loop; 2],
    },
    Long(Move),
}

/// The offsets of the other three moves from the first, in memory and in the packed record. Relative offsets save the
/// loop two registers.
type OtherOffsets = [(isize, usize); MOVES - 1];

/// An instance of [`moves`].
type Loop = unsafe fn(*mut u8, *mut u8, &Places<'_>, usize, &OtherOffsets);

#[derive(Clone, Copy, Debug, Default)]
struct Move {
    at: isize,
    /// Its offset in the packed record.
    start: usize,
    len: usize,
}

/// The offset and length of each move in a field of `len` bytes. The last may overlap the one before.
pub(super) fn moves_in(len: usize) -> impl Iterator<Item = (usize, usize)> {
    let widest = 1 << len.min(16).ilog2();
    let last = Some(len % widest).filter(|rest| *rest > 0).map(usize::next_power_of_two);
    (0..len / widest).map(move |i| (i * widest, widest)).chain(last.map(|size| (len - size, size)))
}

impl Passes {
    pub fn new(fields: &[Run]) -> Self {
        let (mut moves, mut passes) = (Vec::new(), Vec::new());
        for ((at, len), field) in spans(fields, 0).zip(fields) {
            let piece = |offset: usize, size| Move {
                at: at + offset.cast_signed(),
                start: field.end - len + offset,
                len: size,
            };
            if len > MAX_MOVED_FIELD {
                passes.push(Pass::Long(piece(0, len)));
                continue;
            }
            moves.extend(moves_in(len).map(|(offset, size)| piece(offset, size)));
        }
        passes.extend(moves.chunks(MOVES).map(|moves| {
            let mut pass = std::array::from_fn(|i| moves.get(i).copied().unwrap_or_default());
            pass.sort_by_key(|piece: &Move| std::cmp::Reverse(piece.len));
            let [first, others @ ..]: [Move; MOVES] = pass;
            let others =
                others.map(|other| (other.at - first.at, other.start.wrapping_sub(first.start)));
            Pass::Moves { first, others, loops: choose(pass.map(|piece| piece.len)) }
        }));
        Self(passes.into())
    }

    /// Copies a record of `size` packed bytes at each of `places`.
    ///
    /// # Safety
    /// The records are among the bytes that [`copy`](super::copy) was given.
    pub unsafe fn copy<const PACK: bool>(
        &self,
        pointers: Pointers<PACK>,
        places: Places<'_>,
        size: usize,
        isa: Isa,
    ) {
        let most = if self.0.len() == 1 { places.count() } else { TILE };
        for first in (0..places.count()).step_by(most) {
            let (offset, places) = places.slice(first, most.min(places.count() - first));
            for pass in &self.0 {
                let (Pass::Moves { first: lead, .. } | Pass::Long(lead)) = pass;
                let pointers = pointers.offset(offset + lead.at, first * size + lead.start);
                // SAFETY: every move lies within a field, and each loop was chosen for its moves.
                unsafe {
                    match pass {
                        Pass::Moves { others, loops, .. } => {
                            let copy = loops[usize::from(PACK)];
                            copy(pointers.memory, pointers.packed, &places, size, others)
                        }
                        Pass::Long(_) => {
                            isa.run(LongField { pointers, places, size, len: lead.len })
                        }
                    }
                }
            }
        }
    }
}

/// Defines a function that turns the length of one more move into a const parameter. The moves are sorted by decreasing
/// length, so loops for other orders are never compiled.
macro_rules! chooser {
    ($name:ident<$($known:ident),*> after $previous:tt, move $i:literal, then $next:ident) => {
        fn $name<$(const $known: usize),*>(lens: [usize; MOVES]) -> [Loop; 2] {
            match lens[$i] {
                16 if const { $previous >= 16 } => $next::<$($known,)* 16>(lens),
                8 if const { $previous >= 8 } => $next::<$($known,)* 8>(lens),
                4 if const { $previous >= 4 } => $next::<$($known,)* 4>(lens),
                2 if const { $previous >= 2 } => $next::<$($known,)* 2>(lens),
                1 if const { $previous >= 1 } => $next::<$($known,)* 1>(lens),
                _ => $next::<$($known,)* 0>(lens),
            }
        }
    };
}

chooser!(choose<> after 16, move 0, then second);
chooser!(second<A> after A, move 1, then third);
chooser!(third<A, B> after B, move 2, then fourth);
chooser!(fourth<A, B, C> after C, move 3, then chosen);

fn chosen<const A: usize, const B: usize, const C: usize, const D: usize>(
    _: [usize; MOVES],
) -> [Loop; 2] {
    [moves::<false, A, B, C, D>, moves::<true, A, B, C, D>]
}

/// # Safety
/// At each of `places`, moves of these lengths lie within bytes that [`copy`](super::copy) was given: the first at
/// `memory` and `packed`, and the rest at `others` from there.
unsafe fn moves<
    const PACK: bool,
    const A: usize,
    const B: usize,
    const C: usize,
    const D: usize,
>(
    memory: *mut u8,
    packed: *mut u8,
    places: &Places<'_>,
    size: usize,
    &[b, c, d]: &OtherOffsets,
) {
    // SAFETY: the caller's promise.
    let copy = |record: Pointers<PACK>| unsafe {
        record.copy(0, A);
        record.offset(b.0, b.1).copy(0, B);
        record.offset(c.0, c.1).copy(0, C);
        record.offset(d.0, d.1).copy(0, D);
    };
    Pointers { memory, packed }.each(*places, size, copy);
}

/// A field of `len` bytes in records of `size` packed bytes.
struct LongField<'a, const PACK: bool> {
    pointers: Pointers<PACK>,
    places: Places<'a>,
    size: usize,
    len: usize,
}

impl<const PACK: bool> Kernel for LongField<'_, PACK> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        // SAFETY: the field is among the bytes that `copy` was given, and is longer than `MAX_MOVED_FIELD`.
        self.pointers.each(
            self.places,
            self.size,
            #[inline(always)]
            |field| unsafe { copy_long(field, self.len) },
        );
    }
}
