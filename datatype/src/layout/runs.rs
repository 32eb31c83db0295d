//! A layout as runs of consecutive bytes, for those who move them by other means than a view.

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
    /// How many there are, at most: two that happen to touch may both be counted. It takes no walk.
    #[inline]
    pub fn max_count(self) -> usize {
        if self.0.body.size == 0 { 0 } else { self.0.body.facts().runs }
    }

    /// A size of which every offset and length is a multiple: the largest, but for runs that touch. It takes no walk.
    #[doc(hidden)]
    #[inline]
    pub fn grain(self) -> usize {
        let facts = self.0.body.facts();
        gcd(gcd(facts.grain, facts.pitch), self.0.at.unsigned_abs())
    }

    /// Calls `visit` with the offset and length in bytes of each.
    pub fn for_each(self, visit: impl FnMut(isize, usize)) {
        self.0.for_each_run(visit);
    }

    /// Likewise, for those of the bytes whose packed offsets are in `packed`. It does not walk from the start.
    #[doc(hidden)]
    pub fn for_each_in(self, packed: Range<usize>, visit: impl FnMut(isize, usize)) {
        let len = packed.end.min(self.0.body.size).saturating_sub(packed.start);
        self.0.for_each_run_in(packed.start, len, visit);
    }
}
