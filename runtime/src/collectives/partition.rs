//! The blocks that a collective's arguments pick out of a buffer, one for each rank or neighbour.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use telpher_datatype::{Datatype, Disjoint, Element, Signature, View, ViewMut, packed_size};

use super::{Blocks, Collective, copy, elements};
use crate::Result;

/// How a collective's arguments split a buffer. Each `usize` is the packed size of a value.
#[derive(Clone, Copy, Debug)]
pub enum Partition<'a> {
    Equal(usize),
    Counts(&'a [usize], usize),
    Ranges(&'a [Range<usize>], usize),
    Layouts(&'a [Datatype], &'a Selector),
}

/// Applies a layout to a buffer whose type has been erased. Each function gives `None` unless the buffer is a slice.
#[derive(Debug)]
pub struct Selector {
    read: for<'a> fn(&View<'a>, &Datatype) -> Option<Selected<View<'a>>>,
    write: for<'a> fn(&'a mut ViewMut<'_>, &Datatype) -> Option<Selected<ViewMut<'a>>>,
}

type Selected<V> = Result<V, telpher_datatype::Error>;

impl<'a> Partition<'a> {
    /// For a buffer that is one block.
    pub(super) const WHOLE: Self = Self::Equal(1);

    pub(crate) fn equal<T: Element>() -> Self {
        Self::Equal(packed_size::<T>())
    }

    pub(crate) fn counts<T: Element>(counts: &'a [usize]) -> Self {
        Self::Counts(counts, packed_size::<T>())
    }

    pub(crate) fn ranges<T: Element>(ranges: &'a [Range<usize>]) -> Self {
        Self::Ranges(ranges, packed_size::<T>())
    }

    pub(crate) fn layouts<T: Element>(layouts: &'a [Datatype]) -> Self {
        let selector = &Selector {
            read: |view, layout| view.select::<T>(layout),
            write: |view, layout| view.select::<T>(layout),
        };
        Self::Layouts(layouts, selector)
    }

    /// The length of each block in bytes, if the arguments list them. They have yet to be checked.
    pub(super) fn lengths(self) -> impl Iterator<Item = usize> {
        (0..).map_while(move |index| match self {
            Self::Equal(_) => None,
            Self::Counts(counts, unit) => counts.get(index).map(|count| count.wrapping_mul(unit)),
            Self::Ranges(ranges, unit) => ranges.get(index).map(|it| it.len().wrapping_mul(unit)),
            Self::Layouts(layouts, _) => layouts.get(index).map(Datatype::size),
        })
    }

    /// The element type of the blocks of `buffer`. Layouts of different types agree with any type.
    #[inline]
    pub(super) fn elements(self, buffer: &View<'_>) -> Signature {
        let Self::Layouts(layouts, _) = self else { return elements(buffer) };
        let mut all = layouts.iter().filter(|layout| layout.size() > 0).map(Datatype::signature);
        all.next().filter(|&first| all.all(|other| other == first)).unwrap_or(Signature::BYTES)
    }
}

/// A [`Partition`] that has been checked against its buffer.
pub(super) enum Parts<'a> {
    Consecutive(Blocks),
    Ranges(&'a [Range<usize>], usize),
    Layouts(&'a [Datatype], &'a Selector),
}

const CHECKED: &str = "the layout has been checked against this buffer";

impl Parts<'_> {
    /// Where a block is in the view that [`view`](Self::view) gives for it.
    #[inline]
    pub fn run(&self, block: usize) -> Range<usize> {
        match *self {
            Self::Consecutive(ref blocks) => blocks.get(block),
            Self::Ranges(ranges, unit) => ranges[block].start * unit..ranges[block].end * unit,
            Self::Layouts(layouts, _) => 0..layouts[block].size(),
        }
    }

    #[inline]
    pub fn view<'a>(&self, buffer: &View<'a>, block: usize) -> View<'a> {
        let Self::Layouts(layouts, selector) = self else { return buffer.clone() };
        (selector.read)(buffer, &layouts[block]).and_then(Result::ok).expect(CHECKED)
    }

    #[inline]
    pub fn view_mut<'a>(&self, buffer: &'a mut ViewMut<'_>, block: usize) -> ViewMut<'a> {
        let Self::Layouts(layouts, selector) = self else { return buffer.reborrow() };
        (selector.write)(buffer, &layouts[block]).and_then(Result::ok).expect(CHECKED)
    }

    /// Blocks of the same lengths as the first `count`, one after another.
    pub fn packed(&self, count: usize) -> Blocks {
        Blocks::listed((0..count).map(|block| self.run(block).len()))
    }

    /// Copies a block of `buffer` to offset `at` of `into`.
    pub async fn copy_out(
        &self,
        buffer: &View<'_>,
        block: usize,
        into: impl super::Store,
        at: usize,
    ) {
        copy(self.view(buffer, block), self.run(block), into, at).await;
    }

    /// Fills a block of `buffer` from `run` of `from`.
    pub async fn copy_in(
        &self,
        from: impl super::Load,
        run: Range<usize>,
        buffer: &mut ViewMut<'_>,
        block: usize,
    ) {
        copy(from, run, self.view_mut(buffer, block), self.run(block).start).await;
    }
}

/// The last few lists of layouts that have been found not to overlap. Finding that out takes time in proportion to
/// their buffer, and a solver passes the same lists in every step.
#[derive(Default)]
pub(super) struct DisjointLayouts(Mutex<VecDeque<Vec<Datatype>>>);

impl DisjointLayouts {
    /// Enough for the transposes of a three-dimensional transform, there and back.
    const KEPT: usize = 8;

    /// The layouts must fit some buffer, which bounds the memory that this takes.
    fn check(&self, layouts: &[Datatype]) -> Result<()> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same = |known: &Vec<Datatype>| {
            known.len() == layouts.len() && known.iter().zip(layouts).all(|(a, b)| a.is_clone_of(b))
        };
        if !known.iter().any(is_same) {
            Disjoint::new([], layouts.iter().cloned()).check()?;
            known.truncate(Self::KEPT - 1);
            known.push_front(layouts.into());
        }
        Ok(())
    }
}

impl Collective<'_> {
    /// Splits `data`, which is the argument called `name`, into `count` blocks that are to be read.
    #[inline]
    pub fn split_input<'a>(
        &self,
        (name, data): (&str, &View<'_>),
        partition: Partition<'a>,
        count: usize,
    ) -> Result<Parts<'a>> {
        match partition {
            Partition::Equal(unit) => self.split_evenly(name, data.len(), unit, count),
            _ => self.split_as_listed((name, data), partition, count),
        }
    }

    /// The same for blocks that are to be written, and so must not overlap.
    #[inline]
    pub fn split_output<'a>(
        &self,
        into: &mut ViewMut<'_>,
        partition: Partition<'a>,
        count: usize,
    ) -> Result<Parts<'a>> {
        let parts = self.split_input(("into", &into.as_view()), partition, count)?;
        match parts {
            Parts::Consecutive(_) => {}
            Parts::Ranges(ranges, _) => self.check_disjoint_ranges(ranges)?,
            Parts::Layouts(layouts, selector) => {
                self.check_disjoint_layouts(into, layouts, selector)?
            }
        }
        Ok(parts)
    }

    #[inline]
    fn split_evenly<'a>(
        &self,
        name: &str,
        len: usize,
        unit: usize,
        count: usize,
    ) -> Result<Parts<'a>> {
        let each = len.checked_div(count).unwrap_or(0);
        self.require(each * count == len && each.is_multiple_of(unit.max(1)), || {
            format!(
                "the {len} bytes of `{name}` do not divide into {count} blocks of whole {unit}-byte values"
            )
        })?;
        Ok(Parts::Consecutive(Blocks::Equal(each)))
    }

    fn split_as_listed<'a>(
        &self,
        (name, data): (&str, &View<'_>),
        partition: Partition<'a>,
        count: usize,
    ) -> Result<Parts<'a>> {
        let (listed, len) = (partition.lengths().count(), data.len());
        self.require(listed == count, || {
            let what = match partition {
                Partition::Ranges(..) => "ranges",
                Partition::Layouts(..) => "layouts",
                _ => "counts",
            };
            format!("there are {listed} {what} for `{name}`, which needs {count}: one for each rank or neighbour")
        })?;
        let has = |unit: usize| match len.checked_div(unit) {
            Some(count) if len.is_multiple_of(unit) => format!("{count} values"),
            _ => format!("{len} bytes, at {unit} a value"),
        };
        match partition {
            Partition::Equal(unit) => self.split_evenly(name, len, unit, count),
            Partition::Counts(counts, unit) => {
                let total: u128 = counts.iter().map(|&count| count as u128).sum();
                self.require(total.checked_mul(unit as u128) == Some(len as u128), || {
                    format!("the counts add up to {total} values, and `{name}` has {}", has(unit))
                })?;
                Ok(Parts::Consecutive(Blocks::listed(partition.lengths())))
            }
            Partition::Ranges(ranges, unit) => {
                for range @ &Range { start, end } in ranges {
                    let fits = start <= end && end.checked_mul(unit).is_some_and(|end| end <= len);
                    self.require(fits, || {
                        format!("{range:?} is no range of `{name}`, which has {}", has(unit))
                    })?;
                }
                Ok(Parts::Ranges(ranges, unit))
            }
            Partition::Layouts(layouts, selector) => {
                for layout in layouts {
                    self.require_slice(name, (selector.read)(data, layout))?;
                }
                Ok(Parts::Layouts(layouts, selector))
            }
        }
    }

    fn require_slice<V>(&self, name: &str, selected: Option<Selected<V>>) -> Result<()> {
        self.require(selected.is_some(), || {
            format!("`{name}` has layouts for its blocks, and so must be a whole slice of its type")
        })?;
        Ok(selected.transpose().map(drop)?)
    }

    fn check_disjoint_ranges(&self, ranges: &[Range<usize>]) -> Result<()> {
        let mut sorted = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()));
        sorted.sort_unstable_by_key(|range| range.start);
        sorted.array_windows().try_for_each(|[low, high]| {
            self.require(low.end <= high.start, || {
                format!("the blocks {low:?} and {high:?} of `into` overlap")
            })
        })
    }

    fn check_disjoint_layouts(
        &self,
        into: &mut ViewMut<'_>,
        layouts: &[Datatype],
        selector: &Selector,
    ) -> Result<()> {
        for layout in layouts {
            self.require_slice("into", (selector.write)(into, layout))?;
        }
        self.comm.state.disjoint.check(layouts)
    }
}
