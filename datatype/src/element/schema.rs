//! Which bytes of a Rust type a layout may touch.
#![forbid(unsafe_code)]

use std::any::{TypeId, type_name};
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::{OnceLock, PoisonError, RwLock};

use crate::plan::{Body, Node, Places, Visit, gcd};
use crate::{Datatype, Element, Error, Primitive};

/// What is known of one [`Element`] type. There is one for each type in use, and it is never freed.
pub(crate) struct Schema {
    name: &'static str,
    size: usize,
    /// One element.
    pub one: Datatype,
    /// As many elements as a slice can hold. The layout of a shorter slice is a prefix of it.
    pub slice: Datatype,
    bytes: OnceLock<Bytes>,
}

/// Sorted ranges of offsets in one element.
struct Bytes {
    /// Padding and skipped fields.
    forbidden: Vec<Range<usize>>,
    bools: Vec<Range<usize>>,
}

/// What a layout that keeps to the fields of a type touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Clearance {
    /// Only bytes that may take any value.
    Numbers,
    /// Some `bool`s too.
    Bools,
}

impl Clearance {
    /// That of `T`'s own layout.
    #[inline]
    pub fn of<T: Element>() -> Self {
        if T::PLAIN || Schema::of::<T>().bytes().bools.is_empty() {
            Self::Numbers
        } else {
            Self::Bools
        }
    }
}

impl Schema {
    pub fn of<T: Element>() -> &'static Self {
        // A `static` in a generic function is shared by all its instances, hence the map.
        static SCHEMAS: RwLock<BTreeMap<TypeId, &'static Schema>> = RwLock::new(BTreeMap::new());
        if let Some(schema) =
            SCHEMAS.read().unwrap_or_else(PoisonError::into_inner).get(&TypeId::of::<T>())
        {
            return schema;
        }
        // Outside the lock, since describing a struct looks up its fields.
        let schema = Self::new(type_name::<T>(), size_of::<T>(), T::describe());
        let mut schemas = SCHEMAS.write().unwrap_or_else(PoisonError::into_inner);
        schemas.entry(TypeId::of::<T>()).or_insert_with(|| Box::leak(Box::new(schema)))
    }

    fn new(name: &'static str, size: usize, one: Result<Datatype, Error>) -> Self {
        let most = isize::MAX.cast_unsigned() / size.max(1);
        match one.and_then(|one| Ok((one.contiguous(most)?, one))) {
            Ok((slice, one)) => Self { name, size, one, slice, bytes: OnceLock::new() },
            Err(error) => panic!("cannot describe `{name}`: {error}"),
        }
    }

    fn bytes(&self) -> &Bytes {
        self.bytes.get_or_init(|| {
            let mut fields = Vec::new();
            self.one
                .for_each_run(|at, len| fields.push(at.cast_unsigned()..at.cast_unsigned() + len));
            let fields = merged(fields);
            let starts = [0].into_iter().chain(fields.iter().map(|field| field.end));
            let ends = fields.iter().map(|field| field.start).chain([self.size]);
            let forbidden = starts
                .zip(ends)
                .map(|(start, end)| start..end)
                .filter(|gap| !gap.is_empty())
                .collect();

            let mut bools = Vec::new();
            self.one.find(Primitive::Bool, 0, &mut |at| {
                bools.push(at.cast_unsigned()..at.cast_unsigned() + 1)
            });
            Bytes { forbidden, bools: merged(bools) }
        })
    }

    /// Checks `layout`, with its origin at the start of any element of a slice that it does not reach out of.
    pub fn admit(&self, layout: &Datatype) -> Result<Clearance, Error> {
        if let Some(offset) = self.first_touched(&self.bytes().forbidden, layout) {
            return Err(Error::NotAField { element: self.name, offset });
        }
        Ok(self
            .first_touched(&self.bytes().bools, layout)
            .map_or(Clearance::Numbers, |_| Clearance::Bools))
    }

    fn first_touched(&self, ranges: &[Range<usize>], layout: &Datatype) -> Option<usize> {
        let mut search = Search { period: self.size, ranges, seen: HashSet::new(), found: None };
        if !ranges.is_empty() {
            layout.plan().root.walk(0, layout.size(), &mut search);
        }
        search.found
    }

    /// Makes a valid `bool` of each byte that holds one. `run` starts `at` bytes from the start of some element.
    pub fn repair_bools(&self, at: isize, run: &mut [u8]) {
        let clamp =
            |bytes: &mut [u8]| bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        let bools = &self.bytes().bools;
        if bools.first() == Some(&(0..self.size)) {
            return clamp(run);
        }
        let start = phase(at, self.size);
        let end = start + run.len();
        for element in (0..end).step_by(self.size) {
            for range in bools {
                let [from, to] = [range.start, range.end]
                    .map(|offset| (element + offset).clamp(start, end) - start);
                clamp(&mut run[from..to]);
            }
        }
    }
}

fn phase(at: isize, period: usize) -> usize {
    at.rem_euclid(period.cast_signed()).cast_unsigned()
}

fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let adjacent = last.end == next.start;
        if adjacent {
            last.end = next.end;
        }
        adjacent
    });
    ranges
}

/// Looks for a byte of a plan that falls in `ranges`, which recur every `period` bytes. Only an offset's remainder
/// matters, so the work follows the plan's size and the period, not the number of elements.
struct Search<'a> {
    period: usize,
    ranges: &'a [Range<usize>],
    seen: HashSet<(*const Node, usize)>,
    found: Option<usize>,
}

impl Visit for Search<'_> {
    fn run(&mut self, at: isize, len: usize) {
        let start = phase(at, self.period);
        let next = match self.ranges.get(self.ranges.partition_point(|range| range.end <= start)) {
            Some(range) => range.start.max(start),
            None => self.ranges[0].start + self.period,
        };
        if next - start < len {
            self.found.get_or_insert(next % self.period);
        }
    }

    fn node(&mut self, at: isize, node: &Node, size: usize) {
        if self.found.is_none() && self.seen.insert((node, phase(at, self.period))) {
            node.walk(at, 0, size, self);
        }
    }

    fn repeat(&mut self, at: isize, places: Places<'_>, body: &Body, _: &Node) {
        let distinct = match places {
            Places::Strided { count, stride } => {
                count.min(self.period / gcd(self.period, stride.unsigned_abs()))
            }
            Places::Listed(offsets) => offsets.len(),
        };
        places.slice(0, distinct).1.for_each(|offset| body.walk(at + offset, 0, body.size, self));
    }
}
