//! Layouts as they are executed: a normal form in bytes, from which types, extents and empty blocks are gone.
//!
//! Every [`Body`] has its first packed byte at offset 0, so that equal patterns in different places compare equal, and
//! every offset in a plan is the distance between two bytes of the layout. The layout's true extent fits in an `isize`,
//! so no sum of them overflows on the way to a byte.
#![forbid(unsafe_code)]

mod normalise;
pub(crate) mod overlap;
#[cfg(test)]
mod tests;
mod walk;

use std::any::TypeId;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

pub(crate) use walk::{Places, Visit};

use crate::copy::Tables;
use crate::element::Validity;
use crate::{Error, Signature};

/// The most runs in a short pattern, which kernels treat as a record. It exceeds the field count of nearly all structs,
/// and bounds the memory that one shape of a description compiles to.
const MAX_SHORT_RUNS: usize = 32;

/// A compiled layout, with the cached results of the checks that its views have needed.
pub(crate) struct Plan {
    pub root: Part,
    pub signature: Signature,
    overlaps: OnceLock<bool>,
    checked_types: RwLock<Vec<(TypeId, Validity)>>,
}

impl Plan {
    pub fn new(root: Part, signature: Signature) -> Self {
        Self { root, signature, overlaps: OnceLock::new(), checked_types: RwLock::default() }
    }

    /// Fails if some byte is covered twice. Call it only for a plan that fits in a buffer, which bounds the work.
    #[inline]
    pub fn check_disjoint(&self) -> Result<(), Error> {
        let overlaps = match self.overlaps.get() {
            Some(known) => known,
            None => {
                overlap::overlaps(&self.root).map(|found| self.overlaps.get_or_init(|| found))?
            }
        };
        if *overlaps { Err(Error::Overlap) } else { Ok(()) }
    }

    /// As [`check_disjoint`](Self::check_disjoint), but accepts the plan unchecked if the search could take over a
    /// millisecond.
    #[inline]
    pub fn check_disjoint_if_cheap(&self) -> Result<(), Error> {
        let (size, width) = (self.root.body.size, self.root.body.summary().width());
        if width <= 256 << 10 || size > width { self.check_disjoint() } else { Ok(()) }
    }

    /// The result of `check` for this plan over elements of type `element`. A success is cached.
    pub fn validity(
        &self,
        element: TypeId,
        check: &dyn Fn() -> Result<Validity, Error>,
    ) -> Result<Validity, Error> {
        let checked = self.checked_types.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, validity)) = checked.iter().find(|(id, _)| *id == element) {
            return Ok(validity);
        }
        drop(checked);
        let validity = check()?;
        let mut checked = self.checked_types.write().unwrap_or_else(PoisonError::into_inner);
        checked.push((element, validity));
        Ok(validity)
    }
}

/// A pattern of bytes, at an offset.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Part {
    pub at: isize,
    pub body: Body,
}

/// A pattern of `size` bytes. They are consecutive if there is no `node`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Body {
    pub size: usize,
    pub node: Option<Arc<Node>>,
}

/// A pattern that has gaps, or is out of order.
#[derive(Debug)]
pub(crate) struct Node {
    form: Form,
    summary: Summary,
    pub tables: Tables,
}

impl Node {
    /// Whether the node may have at most [`MAX_SHORT_RUNS`] runs once touching runs are joined. A walk visits each
    /// joined run in at most two pieces.
    pub fn is_short(&self) -> bool {
        self.summary.runs <= 2 * MAX_SHORT_RUNS
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.form == other.form
    }
}

#[derive(Debug, PartialEq)]
enum Form {
    /// One body, at two or more places.
    Repeat { places: Spacing, body: Body },
    /// Two or more runs, with no pattern to them.
    Runs(Box<[Run]>),
    /// Two or more parts, each with the packed offset at which it ends.
    Sequence(Box<[(Part, usize)]>),
}

/// The owned form of [`Places`].
#[derive(Debug, PartialEq)]
enum Spacing {
    Strided { count: usize, stride: isize },
    // The offsets have 32 bits, because a gather of small elements spends much of its bandwidth on reading them.
    Listed(Box<[i32]>),
}

/// One run of consecutive bytes in a list. In the packed data it begins where the previous run ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Run {
    pub at: isize,
    /// The packed offset at which it ends.
    pub end: usize,
}

/// Properties of a body, cached so that nothing has to walk a plan to learn them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    /// The offset of the lowest byte.
    pub low: isize,
    /// One past the offset of the highest byte.
    pub high: isize,
    /// How many runs a walk visits.
    pub runs: usize,
    /// The greatest common divisor of the runs' lengths.
    pub grain: usize,
    /// The greatest common divisor of the runs' offsets, the first of which is 0.
    pub pitch: usize,
    /// Whether it is certain that no byte is covered twice.
    disjoint: bool,
}

impl Summary {
    /// The distance from the lowest byte to one past the highest.
    pub fn width(self) -> usize {
        self.high.abs_diff(self.low)
    }
}

impl Body {
    pub fn summary(&self) -> Summary {
        match &self.node {
            Some(node) => node.summary,
            None => Summary {
                low: 0,
                high: self.size.cast_signed(),
                runs: 1,
                grain: self.size,
                pitch: 0,
                disjoint: true,
            },
        }
    }

    /// The pattern as a plain list, if it is short. Kernels treat such a pattern as a record with these fields.
    pub fn fields(&self) -> Option<Vec<Run>> {
        self.node.as_ref().filter(|node| node.is_short())?;
        let (mut fields, mut end) = (Vec::new(), 0);
        Part { at: 0, body: self.clone() }.for_each_run(|at, len| {
            end += len;
            fields.push(Run { at, end });
        });
        (fields.len() <= MAX_SHORT_RUNS).then_some(fields)
    }

    fn form(&self) -> Option<&Form> {
        self.node.as_ref().map(|node| &node.form)
    }
}

/// The offset and length of each of `runs`, the first of which begins at packed offset `start`.
#[inline(always)]
pub(crate) fn spans(runs: &[Run], mut start: usize) -> impl Iterator<Item = (isize, usize)> {
    runs.iter().map(move |run| (run.at, run.end - std::mem::replace(&mut start, run.end)))
}

pub(crate) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
