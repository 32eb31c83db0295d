//! Visits any range of a plan's packed bytes, in order.
//!
//! There is no cursor. At each level a division or a binary search finds where the range begins. The walk descends into
//! a part that the range cuts, and passes all the whole parts in between to the visitor in one call, where a kernel
//! takes over.

use super::{Body, Form, Node, Part, Run, Spacing, spans};

/// The offsets of the copies of one body.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Places<'a> {
    /// 0, `stride`, and so on.
    Strided {
        count: usize,
        stride: isize,
    },
    Listed(&'a [i32]),
}

impl Places<'_> {
    pub const ONE: Self = Self::Strided { count: 1, stride: 0 };

    #[inline(always)]
    pub fn count(self) -> usize {
        match self {
            Self::Strided { count, .. } => count,
            Self::Listed(offsets) => offsets.len(),
        }
    }

    /// `count` places starting at index `first`, which must exist, and the offset to add to each of them.
    #[inline(always)]
    pub fn slice(self, first: usize, count: usize) -> (isize, Self) {
        match self {
            Self::Strided { stride, .. } => {
                (first.cast_signed() * stride, Self::Strided { count, stride })
            }
            Self::Listed(offsets) => (0, Self::Listed(&offsets[first..][..count])),
        }
    }

    #[inline(always)]
    pub fn get(self, i: usize) -> isize {
        match self {
            Self::Strided { stride, .. } => i.cast_signed() * stride,
            Self::Listed(offsets) => offsets[i] as isize,
        }
    }

    #[inline(always)]
    pub fn for_each(self, mut visit: impl FnMut(isize)) {
        for i in 0..self.count() {
            visit(self.get(i));
        }
    }
}

/// Receives a plan's bytes in packing order. Only `run` is required; the other methods can be overridden with kernels.
pub(crate) trait Visit: Sized {
    /// The next `len` packed bytes are at offset `at`. `len` is not 0.
    fn run(&mut self, at: isize, len: usize);

    /// Visits `runs`, whose offsets count from `at`. The first begins at offset `start` in its list's packed bytes.
    #[inline(always)]
    fn runs(&mut self, at: isize, runs: &[Run], start: usize) {
        spans(runs, start).for_each(|(offset, len)| self.run(at + offset, len));
    }

    /// Visits the whole of `node`, which has `size` bytes.
    #[inline(always)]
    fn node(&mut self, at: isize, node: &Node, size: usize) {
        node.walk(at, 0, size, self);
    }

    /// Visits the whole of `body` at each of `places`, which are one or more of the places of `node`.
    #[inline(always)]
    fn repeat(&mut self, at: isize, places: Places<'_>, body: &Body, _node: &Node) {
        body.walk_each(at, places, self);
    }
}

impl<F: FnMut(isize, usize)> Visit for F {
    #[inline(always)]
    fn run(&mut self, at: isize, len: usize) {
        self(at, len);
    }
}

impl Part {
    /// Visits `len` packed bytes from offset `skip`. The range must be within the part.
    #[inline]
    pub fn walk(&self, skip: usize, len: usize, visitor: &mut impl Visit) {
        if len > 0 {
            self.body.walk(self.at, skip, len, visitor);
        }
    }

    /// Visits all the runs, joining those that touch.
    pub fn for_each_run(&self, visit: impl FnMut(isize, usize)) {
        self.for_each_run_in(0, self.body.size, visit);
    }

    /// As [`for_each_run`](Self::for_each_run), for `len` packed bytes from offset `skip`.
    pub fn for_each_run_in(&self, skip: usize, len: usize, mut visit: impl FnMut(isize, usize)) {
        let (mut start, mut held) = (0, 0_usize);
        self.walk(skip, len, &mut |at, len| {
            if held == 0 {
                start = at;
            } else if at != start + held.cast_signed() {
                visit(start, held);
                (start, held) = (at, 0);
            }
            held += len;
        });
        if held > 0 {
            visit(start, held);
        }
    }
}

impl Body {
    #[inline(always)]
    pub fn walk(&self, at: isize, skip: usize, len: usize, visitor: &mut impl Visit) {
        match &self.node {
            None => visitor.run(at + skip.cast_signed(), len),
            Some(node) if len == self.size => visitor.node(at, node, len),
            Some(node) => node.walk(at, skip, len, visitor),
        }
    }

    /// Visits the whole body at each of `places`.
    #[inline(always)]
    pub fn walk_each(&self, at: isize, places: Places<'_>, visitor: &mut impl Visit) {
        places.for_each(|offset| self.walk(at + offset, 0, self.size, visitor));
    }
}

impl Node {
    /// If the node is one run repeated at many places, returns the places and the run's length.
    #[inline]
    pub fn blocks(&self) -> Option<(Places<'_>, usize)> {
        match &self.form {
            Form::Repeat { places, body: Body { size, node: None } } => {
                Some((places.borrow(), *size))
            }
            _ => None,
        }
    }

    pub fn walk(&self, at: isize, mut skip: usize, len: usize, visitor: &mut impl Visit) {
        let end = skip + len;
        match &self.form {
            Form::Repeat { places, body } => {
                let places = places.borrow();
                let (mut next, cut) =
                    if skip == 0 { (0, 0) } else { (skip / body.size, skip % body.size) };
                if cut > 0 {
                    let head = len.min(body.size - cut);
                    body.walk(at + places.get(next), cut, head, visitor);
                    (next, skip) = (next + 1, skip + head);
                }
                let (whole, tail) = match places.count() - next {
                    rest if rest * body.size == end - skip => (rest, 0),
                    _ => ((end - skip) / body.size, (end - skip) % body.size),
                };
                if whole > 0 {
                    let (offset, places) = places.slice(next, whole);
                    visitor.repeat(at + offset, places, body, self);
                }
                if tail > 0 {
                    body.walk(at + places.get(next + whole), 0, tail, visitor);
                }
            }
            Form::Runs(runs) => {
                let first = runs.partition_point(|run| run.end <= skip);
                let last = first + runs[first..].partition_point(|run| run.end < end);
                let start = |i: usize| i.checked_sub(1).map_or(0, |before| runs[before].end);
                let cut = (skip - start(first)).cast_signed();
                visitor.run(at + runs[first].at + cut, runs[first].end.min(end) - skip);
                if last > first {
                    visitor.runs(at, &runs[first + 1..last], runs[first].end);
                    visitor.run(at + runs[last].at, end - start(last));
                }
            }
            Form::Sequence(parts) => {
                let mut parts = parts[parts.partition_point(|(_, end)| *end <= skip)..].iter();
                while let Some((part, part_end)) = parts.next().filter(|_| skip < end) {
                    let cut = skip - (part_end - part.body.size);
                    part.body.walk(at + part.at, cut, end.min(*part_end) - skip, visitor);
                    skip = *part_end;
                }
            }
        }
    }
}

impl Spacing {
    #[inline(always)]
    fn borrow(&self) -> Places<'_> {
        match self {
            &Self::Strided { count, stride } => Places::Strided { count, stride },
            Self::Listed(offsets) => Places::Listed(offsets),
        }
    }
}
