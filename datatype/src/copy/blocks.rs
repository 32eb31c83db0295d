//! Copies many blocks of one length, in a loop that is specialised for that length.

use super::{Pointers, keep_loop};
use crate::isa::Kernel;
use crate::plan::Places;
use crate::{Isa, Plain};

/// From this length on, a call of `memcpy` beats an inline loop.
const MEMCPY_FROM: usize = 2048;

/// A cache line.
const LINE: usize = 64;

/// A block of `len` bytes at each of `places` in each of `rows`.
pub(super) struct Blocks<'a, const PACK: bool> {
    pub pointers: Pointers<PACK>,
    pub rows: Places<'a>,
    pub places: Places<'a>,
    pub len: usize,
}

/// A loop over the blocks, unrolled `$n` times.
macro_rules! each {
    ($blocks:ident, $n:literal, $len:expr, |$pointers:ident| $copy:expr) => {
        $blocks.each::<$n>(
            $len,
            #[inline(always)]
            |$pointers| $copy,
        )
    };
    // A block of exactly this length.
    ($blocks:ident, $n:literal, $len:literal) => {
        each!($blocks, $n, $len, |pointers| pointers.copy(0, $len))
    };
    // A block of at most both lengths together: the two pieces may overlap.
    ($blocks:ident, $n:literal, $first:literal + $last:literal) => {{
        let len = $blocks.len;
        each!($blocks, $n, len, |pointers| {
            pointers.copy(0, $first);
            pointers.copy(len - $last, $last);
        })
    }};
}

impl<const PACK: bool> Blocks<'_, PACK> {
    /// # Safety
    /// The blocks are among the bytes that [`copy`](super::copy) was given.
    #[inline(never)]
    pub unsafe fn copy(&self, isa: Isa) {
        // SAFETY: the caller's promise. These lengths are one move with any instruction set.
        unsafe {
            match self.len {
                1 | 2 | 4 | 8 if self.is_reversal() => isa.run(Reversal(self)),
                1 => self.words::<u8>(),
                2 => self.words::<u16>(),
                4 => self.words::<u32>(),
                8 => self.words::<u64>(),
                16 => self.words::<[u8; 16]>(),
                _ => isa.run(self),
            }
        }
    }

    fn is_reversal(&self) -> bool {
        matches!(self.places, Places::Strided { stride, .. } if stride == -self.len.cast_signed())
    }

    /// Copies blocks of one `T`.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). A block is one `T`.
    #[inline(always)]
    unsafe fn words<T: Plain>(&self) {
        // SAFETY: the caller's promise, which covers any of the rows.
        unsafe {
            match (self.rows, self.places) {
                (
                    Places::Strided { count: 2.., stride: across },
                    Places::Strided { stride, .. },
                ) if across == size_of::<T>().cast_signed() && stride.unsigned_abs() >= LINE => {
                    self.transpose::<T>(stride)
                }
                _ => self.words_by_row::<T>(),
            }
        }
    }

    /// Copies rows that are the columns of an array, several at a time. One row alone would take a cache line for each
    /// block, and in a wide array the line would be gone before the next row came to it.
    ///
    /// # Safety
    /// As for [`words`](Self::words). Rows are one `T` apart, and places `stride` bytes.
    #[inline(never)]
    unsafe fn transpose<T: Plain>(&self, stride: isize) {
        let mut row = 0;
        while row < self.rows.count() {
            // SAFETY: the rows that each call copies exist.
            row += unsafe {
                match self.rows.count() - row {
                    8.. => self.columns::<T, 8>(row, stride),
                    4.. => self.columns::<T, 4>(row, stride),
                    2.. => self.columns::<T, 2>(row, stride),
                    _ => self.columns::<T, 1>(row, stride),
                }
            };
        }
    }

    /// Copies `N` rows from `first` on, and returns `N`.
    ///
    /// # Safety
    /// As for [`transpose`](Self::transpose), and those rows exist.
    #[inline(always)]
    unsafe fn columns<T: Plain, const N: usize>(&self, first: usize, stride: isize) -> usize {
        let (size, count) = (size_of::<T>(), self.places.count());
        let mut next = self.pointers.offset((first * size).cast_signed(), first * count * size);
        for _ in 0..count {
            let packed = |row: usize| next.packed.wrapping_add(row * count * size).cast::<T>();
            let memory = next.memory.cast::<[T; N]>();
            // SAFETY: the blocks of these rows at one place are adjacent in memory, and a row apart in the packed data.
            unsafe {
                if PACK {
                    let words = memory.read_unaligned();
                    (0..N).for_each(|row| packed(row).write_unaligned(words[row]));
                } else {
                    memory.write_unaligned(std::array::from_fn(|row| packed(row).read_unaligned()));
                }
            }
            next = next.offset(stride, size);
            keep_loop();
        }
        N
    }

    /// It loads four blocks before it stores any, which lets the compiler merge their accesses to the packed data.
    ///
    /// # Safety
    /// As for [`words`](Self::words).
    #[inline(always)]
    unsafe fn words_by_row<T: Plain>(&self) {
        // SAFETY: each access is one block.
        let load = |pointers: Pointers<PACK>| unsafe {
            pointers.direction().0.cast::<T>().read_unaligned()
        };
        // SAFETY: likewise.
        let store = |pointers: Pointers<PACK>, word| unsafe {
            pointers.direction().1.cast::<T>().write_unaligned(word)
        };
        let four = |group: [_; 4]| {
            let words = group.map(load);
            (0..4).for_each(|i| store(group[i], words[i]));
        };
        self.pointers.in_groups(self.rows, self.places, size_of::<T>(), four, |pointers| {
            store(pointers, load(pointers))
        });
    }

    #[inline(always)]
    fn each<const N: usize>(&self, len: usize, copy: impl Fn(Pointers<PACK>)) {
        self.pointers.in_groups(
            self.rows,
            self.places,
            len,
            #[inline(always)]
            |group: [_; N]| {
                for pointers in group {
                    copy(pointers)
                }
            },
            #[expect(clippy::redundant_closure, reason = "it is there to be inlined")]
            #[inline(always)]
            |pointers| copy(pointers),
        );
    }
}

/// Copies the blocks whose lengths [`Blocks::copy`] does not handle itself.
impl<const PACK: bool> Kernel for &Blocks<'_, PACK> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        let len = self.len;
        // SAFETY: every piece lies within a block, and masks are used only with AVX-512.
        unsafe {
            match len {
                32 => each!(self, 2, 32),
                #[cfg(target_arch = "x86_64")]
                ..16 if WIDTH == 64 => {
                    each!(self, 4, len, |pointers| pointers.copy_masked::<16>(len))
                }
                #[cfg(target_arch = "x86_64")]
                ..32 if WIDTH == 64 => {
                    each!(self, 2, len, |pointers| pointers.copy_masked::<32>(len))
                }
                ..4 => each!(self, 4, 2 + 1),
                ..8 => each!(self, 4, 4 + 4),
                ..=12 => each!(self, 4, 8 + 4),
                ..16 => each!(self, 2, 8 + 8),
                ..=24 => each!(self, 2, 16 + 8),
                ..32 => each!(self, 2, 16 + 16),
                ..=40 => each!(self, 2, 32 + 8),
                ..=48 => each!(self, 2, 32 + 16),
                ..=64 => each!(self, 1, 32 + 32),
                ..=80 => each!(self, 1, 64 + 16),
                ..=96 => each!(self, 1, 64 + 32),
                ..=128 => each!(self, 1, 64 + 64),
                ..MEMCPY_FROM => each!(self, 1, len, |pointers| copy_long(pointers, len)),
                _ => each!(self, 1, len, |pointers| pointers.copy(0, len)),
            }
        }
    }
}

/// Blocks of 1, 2, 4 or 8 bytes that are adjacent, but in reverse. Compilers vectorise this if they know the stride.
struct Reversal<'a, const PACK: bool>(&'a Blocks<'a, PACK>);

impl<const PACK: bool> Kernel for Reversal<'_, PACK> {
    #[inline(always)]
    unsafe fn run<const WIDTH: usize>(self) {
        let Blocks { pointers, rows, places, len, .. } = *self.0;
        for row in 0..rows.count() {
            let pointers = pointers.offset(rows.get(row), row * places.count() * len);
            macro_rules! reverse {
                ($len:literal) => {
                    // SAFETY: each of these is a block.
                    (0..places.count()).for_each(|i| unsafe {
                        pointers.offset(-(i * $len).cast_signed(), i * $len).copy(0, $len)
                    })
                };
            }
            match len {
                1 => reverse!(1),
                2 => reverse!(2),
                4 => reverse!(4),
                _ => reverse!(8),
            }
        }
    }
}

/// Copies 64 bytes or more. Every store except the first and the last is aligned to a cache line.
///
/// # Safety
/// As for [`Pointers::copy`].
#[inline(always)]
pub(super) unsafe fn copy_long<const PACK: bool>(pointers: Pointers<PACK>, len: usize) {
    let mut at = 64 - pointers.direction().1.addr() % 64;
    // SAFETY: every piece lies within the `len` bytes.
    unsafe {
        pointers.copy(0, 64);
        while at + 64 < len {
            pointers.copy(at, 64);
            at += 64;
            keep_loop();
        }
        pointers.copy(len - 64, 64);
    }
}
