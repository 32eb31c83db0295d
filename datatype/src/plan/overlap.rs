//! Whether a plan covers some byte twice.
//!
//! Nearly every layout is proved disjoint from its structure as it is compiled. One whose parts interleave in some
//! other way is checked byte by byte, once, when it is first used as a destination. So the answer is always exact.

use std::ops::Range;

use super::{Body, Form, Part, Spacing};
use crate::{Error, zeroed_vec};

/// Whether the ranges are disjoint.
pub(super) fn are_disjoint(mut ranges: Vec<Range<isize>>) -> bool {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.is_sorted_by(|a, b| a.end <= b.start)
}

/// Whether a loop around `body`, and the loops at the top of `body`, can be ordered so that each stride is at least the
/// width of everything inside it. That proves them disjoint. The reordering covers a transposed array.
pub(super) fn loops_nest(count: usize, stride: isize, mut body: &Body) -> bool {
    if body.summary().disjoint && stride.unsigned_abs() >= body.summary().width() {
        return true;
    }
    let mut loops = vec![(stride.unsigned_abs(), count)];
    while let Some(Form::Repeat { places: Spacing::Strided { count, stride }, body: inner }) =
        body.form()
    {
        loops.push((stride.unsigned_abs(), *count));
        body = inner;
    }
    loops.sort_unstable();
    let widen = |width, (stride, count)| (stride >= width).then(|| width + stride * (count - 1));
    body.summary().disjoint && loops.into_iter().try_fold(body.summary().width(), widen).is_some()
}

#[cold]
pub(super) fn overlaps(root: &Part) -> Result<bool, Error> {
    let summary = root.body.summary();
    let width = summary.width();
    if summary.disjoint || root.body.size > width {
        return Ok(!summary.disjoint);
    }
    let mut covered = Covered::new(summary.low..summary.low + width.cast_signed())?;
    root.body.walk(0, 0, root.body.size, &mut |at, len| covered.test(at, len, true));
    Ok(covered.first_hit.is_some())
}

/// The offset of a byte that is in two of `written`, or in one of those and one of `read`. All their bytes are in `span`.
pub(crate) fn conflict<'a>(
    written: impl Iterator<Item = &'a Part>,
    read: impl Iterator<Item = &'a Part>,
    span: Range<isize>,
) -> Result<Option<isize>, Error> {
    let mut covered = Covered::new(span)?;
    for (part, marks) in written.map(|it| (it, true)).chain(read.map(|it| (it, false))) {
        part.walk(0, part.body.size, &mut |at, len| covered.test(at, len, marks));
    }
    Ok(covered.first_hit)
}

/// A bit for each byte of a span.
struct Covered {
    start: isize,
    words: Vec<u64>,
    /// The first byte that a test has found marked.
    first_hit: Option<isize>,
}

impl Covered {
    fn new(span: Range<isize>) -> Result<Self, Error> {
        let count = span.len().div_ceil(64);
        let words = zeroed_vec(count).ok_or(Error::OutOfMemory { bytes: 8 * count })?;
        Ok(Self { start: span.start, words, first_hit: None })
    }

    /// Looks for a marked byte among these. If it `marks`, all of them are marked afterwards.
    fn test(&mut self, at: isize, len: usize, marks: bool) {
        let (start, end) = (at.abs_diff(self.start), at.abs_diff(self.start) + len);
        for (word, i) in self.words[start / 64..end.div_ceil(64)].iter_mut().zip(start / 64..) {
            let (from, to) = (start.max(64 * i), end.min(64 * i + 64));
            let bits = u64::MAX >> (64 - (to - from)) << (from % 64);
            if let hits @ 1.. = *word & bits {
                let index = 64 * i + hits.trailing_zeros() as usize;
                self.first_hit.get_or_insert(self.start.wrapping_add_unsigned(index));
            }
            *word |= if marks { bits } else { 0 };
        }
    }
}
