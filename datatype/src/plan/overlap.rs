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
    let words = width.div_ceil(64);
    let mut covered = zeroed_vec::<u64>(words).ok_or(Error::OutOfMemory { bytes: 8 * words })?;
    let mut twice = 0;
    root.body.walk(0, 0, root.body.size, &mut |at: isize, len: usize| {
        let (start, end) = (at.abs_diff(summary.low), at.abs_diff(summary.low) + len);
        for (word, i) in covered[start / 64..end.div_ceil(64)].iter_mut().zip(start / 64..) {
            let (from, to) = (start.max(64 * i), end.min(64 * i + 64));
            let bits = u64::MAX >> (64 - (to - from)) << (from % 64);
            twice |= *word & bits;
            *word |= bits;
        }
    });
    Ok(twice != 0)
}
