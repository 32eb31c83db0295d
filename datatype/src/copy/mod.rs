//! Moves bytes between a layout and its packed form.
//!
//! No kernel reads or writes a byte outside the layout, not even to write back the value that it read: a gap may be
//! padding, or belong to another thread's `&mut`.
#![allow(unsafe_code)]

mod blocks;
mod records;
mod runs;
#[cfg(target_arch = "x86_64")]
mod shuffle;

use std::hint::black_box;
use std::sync::OnceLock;

use blocks::Blocks;
use records::Passes;
use runs::RunList;

use crate::Isa;
use crate::plan::{Body, Node, Part, Places, Run, Visit};

/// An inner loop with at least this many blocks is copied as a row of blocks, and a shorter one as the fields of a
/// record.
const MIN_ROW: usize = 5;

/// The kernels' cached tables for one node of a plan, each built on first use.
#[derive(Debug, Default)]
pub(crate) struct Tables {
    /// For copying the node as the record of an outer loop.
    passes: OnceLock<Option<Passes>>,
    /// For copying the node's own loop with byte permutations.
    #[cfg(target_arch = "x86_64")]
    shuffle: OnceLock<Option<Box<shuffle::Shuffle>>>,
}

/// Copies `len` packed bytes from offset `skip`: out of the layout if `PACK`, and else into it.
///
/// # Safety
/// `plan` has at least `skip + len` packed bytes. With its origin at `origin`, those bytes can be read (if `PACK`) or
/// written (if not). `packed` is valid for the opposite access, for `len` bytes that do not overlap them.
#[inline]
pub(crate) unsafe fn copy<const PACK: bool>(
    plan: &Part,
    origin: *mut u8,
    skip: usize,
    packed: *mut u8,
    len: usize,
    isa: Isa,
) {
    if PACK {
        pack(plan, skip, len, &mut Copier { origin, packed, isa });
    } else {
        unpack(plan, skip, len, &mut Copier { origin, packed, isa });
    }
}

// These two functions are not generic, so the kernels are compiled once here and not in each crate that uses a view.
#[inline(never)]
fn pack(plan: &Part, skip: usize, len: usize, copier: &mut Copier<true>) {
    plan.walk(skip, len, copier);
}

#[inline(never)]
fn unpack(plan: &Part, skip: usize, len: usize, copier: &mut Copier<false>) {
    plan.walk(skip, len, copier);
}

/// A pointer into the layout's memory, and the pointer to the corresponding byte of the packed data.
#[derive(Clone, Copy)]
struct Pointers<const PACK: bool> {
    memory: *mut u8,
    packed: *mut u8,
}

impl<const PACK: bool> Pointers<PACK> {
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

    /// Copies `len` bytes, starting `at` bytes past both pointers.
    ///
    /// # Safety
    /// The bytes are among those that [`copy`] was given.
    #[inline(always)]
    unsafe fn copy(self, at: usize, len: usize) {
        let (from, to) = self.direction();
        // SAFETY: the caller's promise.
        unsafe { from.add(at).copy_to_nonoverlapping(to.add(at), len) }
    }

    /// Copies `len` bytes as one vector of `WIDTH` bytes, of which the rest are masked off.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). Also the CPU has AVX-512, and `len` is at most `WIDTH`, which is 16, 32 or 64.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn copy_masked<const WIDTH: usize>(self, len: usize) {
        use std::arch::x86_64::*;
        let (from, to) = self.direction();
        let (from, to) = (from.cast(), to.cast());
        // SAFETY: a byte that the mask does not select is not accessed.
        unsafe {
            let mask = _bzhi_u64(u64::MAX, len as u32);
            match WIDTH {
                16 => {
                    _mm_mask_storeu_epi8(to, mask as u16, _mm_maskz_loadu_epi8(mask as u16, from))
                }
                32 => _mm256_mask_storeu_epi8(
                    to,
                    mask as u32,
                    _mm256_maskz_loadu_epi8(mask as u32, from),
                ),
                _ => _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from)),
            }
        }
    }

    /// Visits each of `places`, which are `step` bytes apart in the packed data.
    #[inline(always)]
    fn each(self, places: Places<'_>, step: usize, visit: impl Fn(Self)) {
        self.in_groups(
            Places::ONE,
            places,
            step,
            #[inline(always)]
            |[pointers]| visit(pointers),
            |_| {},
        );
    }

    /// Like [`each`](Self::each), for each of `rows`. It passes `N` places at a time to `group`, and the remainder of a
    /// row to `single`.
    #[inline(always)]
    fn in_groups<const N: usize>(
        self,
        rows: Places<'_>,
        places: Places<'_>,
        step: usize,
        group: impl Fn([Self; N]),
        single: impl Fn(Self),
    ) {
        let start = |row| self.offset(rows.get(row), row * places.count() * step);
        let mut pointers = [self; N];
        match places {
            Places::Strided { count, stride } => {
                // Hide the offsets from the compiler. It would otherwise compute each address from the previous one,
                // which makes a dependency chain.
                let offsets: [_; N] =
                    std::array::from_fn(|i| stride.wrapping_mul(i.cast_signed() + 1));
                let offsets = if N > 2 { offsets.map(black_box) } else { offsets };
                for mut next in (0..rows.count()).map(start) {
                    for _ in 0..count / N {
                        for i in 0..N {
                            pointers[i] =
                                if i == 0 { next } else { next.offset(offsets[i - 1], step * i) };
                        }
                        group(pointers);
                        next = next.offset(offsets[N - 1], step * N);
                        keep_loop();
                    }
                    for i in 0..N - 1 {
                        if i < count % N {
                            single(if i == 0 {
                                next
                            } else {
                                next.offset(offsets[i - 1], step * i)
                            });
                        }
                    }
                }
            }
            Places::Listed(offsets) => {
                let (groups, rest) = offsets.as_chunks::<N>();
                for mut next in (0..rows.count()).map(start) {
                    for offsets in groups {
                        for i in 0..N {
                            pointers[i] = next.offset(offsets[i] as isize, step * i);
                        }
                        group(pointers);
                        next = next.offset(0, step * N);
                        keep_loop();
                    }
                    for (i, &offset) in rest.iter().enumerate() {
                        single(next.offset(offset as isize, step * i));
                    }
                }
            }
        }
    }
}

/// Emits nothing, but keeps the loop around it as it is written. Compilers otherwise turn these loops into calls of
/// `memcpy` or into gathers and scatters, or unroll them until the offsets spill, all of which is slower.
#[inline(always)]
fn keep_loop() {
    black_box(());
}

/// The visitor that copies. It exists only during [`copy`], whose caller has vouched for every byte that it visits.
struct Copier<const PACK: bool> {
    origin: *mut u8,
    packed: *mut u8,
    isa: Isa,
}

impl<const PACK: bool> Copier<PACK> {
    /// Returns the pointers for layout offset `at`, and moves past the next `len` packed bytes.
    #[inline(always)]
    fn advance(&mut self, at: isize, len: usize) -> Pointers<PACK> {
        let pointers = Pointers { memory: self.origin.wrapping_offset(at), packed: self.packed };
        self.packed = self.packed.wrapping_add(len);
        pointers
    }

    fn blocks(&mut self, at: isize, rows: Places<'_>, places: Places<'_>, len: usize) {
        let pointers = self.advance(at, rows.count() * places.count() * len);
        // SAFETY: these are bytes being visited.
        unsafe { Blocks { pointers, rows, places, len }.copy(self.isa) }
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
        let pointers = self.advance(at, last.end - start);
        // SAFETY: these are bytes being visited.
        unsafe { self.isa.run(RunList { pointers, runs, start }) }
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn repeat(&mut self, at: isize, places: Places<'_>, body: &Body, node: &Node) {
        #[cfg(target_arch = "x86_64")]
        let Some((at, places)) = self.shuffle(at, places, body, node) else { return };
        let Some(inner) = &body.node else {
            return self.blocks(at, Places::ONE, places, body.size);
        };
        if let Some((row, len)) = inner.blocks().filter(|(row, _)| row.count() >= MIN_ROW) {
            return self.blocks(at, places, row, len);
        }
        match inner.tables.passes.get_or_init(|| body.fields().as_deref().map(Passes::new)) {
            Some(passes) => {
                let pointers = self.advance(at, places.count() * body.size);
                // SAFETY: these are bytes being visited.
                unsafe { passes.copy(pointers, places, body.size, self.isa) }
            }
            None => body.walk_each(at, places, self),
        }
    }
}
