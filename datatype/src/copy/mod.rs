//! Moves bytes between a layout and its packed form.
//!
//! No kernel reads or writes a byte outside the layout, not even to put back what it found: a gap may be padding, or
//! belong to another thread's `&mut`.
#![allow(unsafe_code)]

mod blocks;
mod runs;
#[cfg(target_arch = "x86_64")]
mod shuffle;

use blocks::Blocks;
use runs::Runs;
#[cfg(target_arch = "x86_64")]
pub(crate) use shuffle::Shuffle;

use crate::Isa;
use crate::plan::{Body, Node, Part, Places, Run, Visit, spans};

/// How many records are copied one field at a time. They must stay in the L1 cache from the first field to the last.
const TILE: usize = 32;

/// Copies `len` packed bytes from offset `skip`: out of the layout if `PACK`, and else into it.
///
/// # Safety
/// `plan` has those bytes. With its origin at `origin`, they can be read (if `PACK`) or written, and `packed` is valid
/// for the opposite, for `len` bytes that are none of them.
#[inline]
pub(crate) unsafe fn copy<const PACK: bool>(
    plan: &Part,
    origin: *mut u8,
    skip: usize,
    packed: *mut u8,
    len: usize,
    isa: Isa,
) {
    plan.walk(skip, len, &mut Copier::<PACK> { origin, packed, isa });
}

/// A place in the layout, and the place in the packed data that goes with it.
#[derive(Clone, Copy)]
struct Ends<const PACK: bool> {
    memory: *mut u8,
    packed: *mut u8,
}

impl<const PACK: bool> Ends<PACK> {
    #[inline(always)]
    fn offset(self, memory: isize, packed: usize) -> Self {
        Self {
            memory: self.memory.wrapping_offset(memory),
            packed: self.packed.wrapping_add(packed),
        }
    }

    /// The source and the destination.
    #[inline(always)]
    fn direction(self) -> (*const u8, *mut u8) {
        if PACK { (self.memory, self.packed) } else { (self.packed, self.memory) }
    }

    /// Copies `len` bytes, starting `at` bytes on at both ends.
    ///
    /// # Safety
    /// They are among those that [`copy`] was given.
    #[inline(always)]
    unsafe fn copy(self, at: usize, len: usize) {
        let (from, to) = self.direction();
        // SAFETY: the caller's promise.
        unsafe { from.add(at).copy_to_nonoverlapping(to.add(at), len) }
    }
}

/// Exists only during [`copy`], so every byte that it visits is one that the caller of that has vouched for.
struct Copier<const PACK: bool> {
    origin: *mut u8,
    packed: *mut u8,
    isa: Isa,
}

impl<const PACK: bool> Copier<PACK> {
    /// Claims the next `len` packed bytes.
    #[inline(always)]
    fn advance(&mut self, at: isize, len: usize) -> Ends<PACK> {
        let ends = Ends { memory: self.origin.wrapping_offset(at), packed: self.packed };
        self.packed = self.packed.wrapping_add(len);
        ends
    }

    /// Copies records of `size` packed bytes. Taking a field of many records at once leaves the choice of a loop for its
    /// length, which a compiler would have made beforehand, out of the inner loop.
    fn records(&mut self, at: isize, places: Places<'_>, fields: &[Run], size: usize) {
        for first in (0..places.count()).step_by(TILE) {
            let (offset, places) = places.slice(first, TILE.min(places.count() - first));
            let mut ends = self.advance(at + offset, places.count() * size);
            for (field, len) in spans(fields, 0) {
                // SAFETY: these are bytes being visited.
                unsafe {
                    Blocks {
                        ends: ends.offset(field, 0),
                        rows: Places::ONE,
                        places,
                        len,
                        step: size,
                    }
                    .copy(self.isa)
                }
                ends = ends.offset(0, len);
            }
        }
    }

    fn blocks(&mut self, at: isize, rows: Places<'_>, places: Places<'_>, len: usize) {
        let ends = self.advance(at, rows.count() * places.count() * len);
        // SAFETY: these are bytes being visited.
        unsafe { Blocks { ends, rows, places, len, step: len }.copy(self.isa) }
    }
}

impl<const PACK: bool> Visit for Copier<PACK> {
    #[inline(always)]
    fn run(&mut self, at: isize, len: usize) {
        // SAFETY: these are bytes being visited.
        unsafe { self.advance(at, len).copy(0, len) }
    }

    fn runs(&mut self, at: isize, runs: &[Run], start: usize) {
        let Some(last) = runs.last() else { return };
        let ends = self.advance(at, last.end - start);
        // SAFETY: these are bytes being visited.
        unsafe { self.isa.run(Runs { ends, runs, start }) }
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn repeat(&mut self, at: isize, places: Places<'_>, body: &Body, node: &Node) {
        #[cfg(target_arch = "x86_64")]
        let Some((at, places)) = self.shuffle(at, places, body, node) else { return };
        let Some(inner) = &body.node else {
            return self.blocks(at, Places::ONE, places, body.size);
        };
        match (inner.blocks(), &inner.fields) {
            // Along the rows if they are long enough to be worth a loop, and else across them.
            (Some((row, len)), _) if row.count() >= places.count().min(8) => {
                self.blocks(at, places, row, len)
            }
            (_, Some(fields)) => self.records(at, places, fields, body.size),
            _ => body.walk_each(at, places, self),
        }
    }
}
