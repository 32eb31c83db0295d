//! A layout as runs of consecutive bytes, for code that moves the bytes without a view.

use std::ops::Range;

use super::Datatype;
use crate::plan::{Part, gcd};

/// The runs of consecutive bytes that make up a layout, in packing order, from [`Datatype::runs`].
///
/// ```
/// # use telpher_datatype::Datatype;
/// let layout = Datatype::of::<f32>().indexed(&[1, 2, 1], &[4, 5, 0])?;
/// let mut runs = Vec::new();
/// layout.runs().for_each(|at, len| runs.push((at, len)));
/// assert_eq!(runs, [(16, 12), (0, 4)]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Runs<'a>(&'a Part);

impl Datatype {
    /// The layout's runs.
    #[inline]
    pub fn runs(&self) -> Runs<'_> {
        Runs(&self.plan().root)
    }
}

impl Runs<'_> {
    /// An upper bound on the number of runs, in constant time. Two runs that happen to touch may both be counted.
    #[inline]
    pub fn max_count(self) -> usize {
        if self.0.body.size == 0 { 0 } else { self.0.body.summary().runs }
    }

    /// A common divisor of every run's offset and length, in constant time. It is the greatest, unless runs touch.
    #[doc(hidden)]
    #[inline]
    pub fn grain(self) -> usize {
        let summary = self.0.body.summary();
        gcd(gcd(summary.grain, summary.pitch), self.0.at.unsigned_abs())
    }

    /// Calls `visit` with the offset and length in bytes of each run.
    pub fn for_each(self, visit: impl FnMut(isize, usize)) {
        self.0.for_each_run(visit);
    }

    /// As [`for_each`](Self::for_each), for the bytes whose packed offsets are in `packed`. It seeks to the first.
    #[doc(hidden)]
    pub fn for_each_in(self, packed: Range<usize>, visit: impl FnMut(isize, usize)) {
        let len = packed.end.min(self.0.body.size).saturating_sub(packed.start);
        self.0.for_each_run_in(packed.start, len, visit);
    }
}
