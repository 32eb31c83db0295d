//! Builds plans, rewriting as it goes so that equivalent descriptions reach the same kernel.
//!
//! Runs that touch are joined, so a dense layout ends as a single run. A loop that continues an inner loop is merged
//! with it. A periodic list becomes a loop, however many levels it has, and a list of equal parts keeps only their
//! offsets. Joined runs are split again where the join would hide either pattern. A short pattern is rebuilt from its
//! runs, so that its plan does not depend on how it was described.

use std::sync::Arc;

use super::{Body, Form, MAX_SHORT_RUNS, Node, Part, Run, Spacing, Summary, gcd, overlap, spans};
use crate::copy::Tables;

/// How many equal blocks a run may be split into, on average. Up to this number, their offsets take no more memory than
/// the runs.
const BLOCKS_PER_RUN: usize = size_of::<Run>() / size_of::<i32>();

impl Part {
    pub fn run(at: isize, size: usize) -> Self {
        Self { at, body: Body { size, node: None } }
    }

    pub fn moved(&self, by: isize) -> Self {
        Self { at: self.at + by, body: self.body.clone() }
    }

    /// `count` copies, `stride` bytes apart.
    pub fn repeated(&self, count: usize, stride: isize) -> Self {
        if count == 0 || self.body.size == 0 {
            Self::run(0, 0)
        } else if count > 1
            && self.body.node.is_some()
            && self.body.summary().runs * count <= MAX_SHORT_RUNS
        {
            // Build at offset 0 and move afterwards. The copies are within an `isize` of each other, but adding
            // `self.at` to each could overflow.
            let copy = |i: usize| Self { at: i.cast_signed() * stride, body: self.body.clone() };
            Self::sequence((0..count).map(copy)).moved(self.at)
        } else {
            self.looped(count, stride)
        }
    }

    /// `parts`, one after another.
    pub fn sequence(parts: impl Iterator<Item = Self>) -> Self {
        let mut joined = Vec::with_capacity(parts.size_hint().0);
        parts.for_each(|part| append(&mut joined, part));
        let runs: usize = joined.iter().map(|part| part.body.summary().runs).sum();
        if joined.len() > 1 && runs <= MAX_SHORT_RUNS {
            for part in std::mem::take(&mut joined) {
                part.for_each_run(|at, len| append(&mut joined, Self::run(at, len)));
            }
        }
        Self::list(&joined)
    }

    fn looped(&self, count: usize, stride: isize) -> Self {
        let size = self.body.size * count;
        let (count, stride, body) = match self.body.form() {
            _ if count == 1 => return self.clone(),
            None if stride == self.body.size.cast_signed() => return Self::run(self.at, size),
            Some(Form::Repeat {
                places: Spacing::Strided { count: steps, stride: step },
                body,
            }) if step.checked_mul(steps.cast_signed()) == Some(stride) => {
                (count * steps, *step, body)
            }
            _ => (count, stride, &self.body),
        };
        let places = Spacing::Strided { count, stride };
        Self::node(self.at, size, Form::Repeat { places, body: body.clone() })
    }

    fn list(parts: &[Self]) -> Self {
        let [first, _, ..] = parts else {
            return parts.first().cloned().unwrap_or(Self::run(0, 0));
        };
        if let Some(looped) = Self::periodic(parts).or_else(|| Self::periodic_but_joined(parts)) {
            return looped;
        }

        let offset = |part: &Self| {
            i32::try_from(part.at - first.at).ok().filter(|_| same(&part.body, &first.body))
        };
        // Each part relative to the first, with the packed offset at which it ends.
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.body.size;
            Some((Self { at: part.at - first.at, body: part.body.clone() }, *end))
        });
        let form = if let Some(offsets) = parts.iter().map(offset).collect() {
            Form::Repeat { places: Spacing::Listed(offsets), body: first.body.clone() }
        } else if parts.iter().all(|part| part.body.node.is_none()) {
            let runs = ends.map(|(Self { at, .. }, end)| Run { at, end });
            equal_blocks(parts).unwrap_or_else(|| Form::Runs(runs.collect()))
        } else {
            Form::Sequence(ends.collect())
        };
        Self::node(first.at, parts.iter().map(|part| part.body.size).sum(), form)
    }

    /// The list as a loop, if it is periodic. A periodic list always has a period that is its length divided by a
    /// prime.
    fn periodic(parts: &[Self]) -> Option<Self> {
        prime_factors(parts.len()).find_map(|count| {
            let period = parts.len() / count;
            let stride = parts[period].at - parts[0].at;
            recurs(parts, period, stride)
                .then(|| Self::list(&parts[..period]).looped(count, stride))
        })
    }

    /// The list as a loop, if it consists of records whose last run has been joined to the first run of the next
    /// record.
    fn periodic_but_joined(parts: &[Self]) -> Option<Self> {
        let [first, middle @ .., last] = parts else { return None };
        if first.body.node.is_some() || last.body.node.is_some() {
            return None;
        }
        prime_factors(parts.len() - 1).find_map(|count| {
            let period = (parts.len() - 1) / count;
            let joint = &parts[period];
            if joint.body.node.is_some() || joint.body.size != last.body.size + first.body.size {
                return None;
            }
            let stride = joint.at + last.body.size.cast_signed() - first.at;
            let repeats = last.at - parts[parts.len() - 1 - period].at == stride
                && recurs(middle, period, stride);
            repeats.then(|| {
                let record = [&parts[..period], &[Self::run(joint.at, last.body.size)]].concat();
                Self::list(&record).looped(count, stride)
            })
        })
    }

    fn node(at: isize, size: usize, form: Form) -> Self {
        let node = Node { summary: form.summary(), form, tables: Tables::default() };
        Self { at, body: Body { size, node: Some(Arc::new(node)) } }
    }
}

/// Whether each part equals the part `period` before it, moved by `stride` bytes.
fn recurs(parts: &[Part], period: usize, stride: isize) -> bool {
    parts.iter().zip(&parts[period..]).all(|(a, b)| b.at - a.at == stride && same(&a.body, &b.body))
}

/// A long list of runs as blocks of one length, if it was such a list before touching blocks were joined.
fn equal_blocks(runs: &[Part]) -> Option<Form> {
    let size = runs.iter().fold(0, |size, run| gcd(run.body.size, size));
    let count = runs.iter().map(|run| run.body.size / size).sum();
    if runs.len() <= MAX_SHORT_RUNS || count > BLOCKS_PER_RUN * runs.len() {
        return None;
    }
    let mut offsets = Vec::with_capacity(count);
    for run in runs {
        for within in (0..run.body.size).step_by(size) {
            offsets.push(i32::try_from(run.at - runs[0].at + within.cast_signed()).ok()?);
        }
    }
    Some(Form::Repeat { places: Spacing::Listed(offsets.into()), body: Body { size, node: None } })
}

fn append(parts: &mut Vec<Part>, next: Part) {
    match parts.last_mut() {
        _ if next.body.size == 0 => {}
        Some(Part { at, body: Body { size, node: None } })
            if next.body.node.is_none() && *at + size.cast_signed() == next.at =>
        {
            *size += next.body.size;
        }
        _ => parts.push(next),
    }
}

/// Whether two bodies are known to be equal. It compares only short bodies by structure, since shared nodes could make
/// that take exponential time for others.
fn same(a: &Body, b: &Body) -> bool {
    match (&a.node, &b.node) {
        (None, None) => a.size == b.size,
        (Some(a), Some(b)) => Arc::ptr_eq(a, b) || (a.is_short() && b.is_short() && a == b),
        _ => false,
    }
}

fn prime_factors(mut n: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let factor =
            (2..=n.isqrt()).find(|&factor| n.is_multiple_of(factor)).or((n > 1).then_some(n))?;
        while n.is_multiple_of(factor) {
            n /= factor;
        }
        Some(factor)
    })
}

impl Form {
    fn summary(&self) -> Summary {
        match self {
            Self::Repeat { places: Spacing::Strided { count, stride }, body } => {
                let (one, reach) = (body.summary(), (count - 1).cast_signed() * stride);
                let (low, high) = (one.low + reach.min(0), one.high + reach.max(0));
                Summary {
                    low,
                    high,
                    runs: one.runs * count,
                    pitch: gcd(stride.unsigned_abs(), one.pitch),
                    disjoint: overlap::loops_nest(*count, *stride, body),
                    ..one
                }
            }
            Self::Repeat { places: Spacing::Listed(offsets), body } => {
                merge_summaries(offsets.iter().map(|&at| (at as isize, body.summary())))
            }
            Self::Runs(runs) => merge_summaries(
                spans(runs, 0).map(|(at, len)| (at, Part::run(0, len).body.summary())),
            ),
            Self::Sequence(parts) => {
                merge_summaries(parts.iter().map(|(part, _)| (part.at, part.body.summary())))
            }
        }
    }
}

fn merge_summaries(parts: impl Iterator<Item = (isize, Summary)>) -> Summary {
    let mut all = Summary { low: 0, high: 0, runs: 0, grain: 0, pitch: 0, disjoint: true };
    let mut ranges = Vec::with_capacity(parts.size_hint().0);
    for (at, part) in parts {
        ranges.push(at + part.low..at + part.high);
        all = Summary {
            low: all.low.min(at + part.low),
            high: all.high.max(at + part.high),
            runs: all.runs + part.runs,
            grain: gcd(part.grain, all.grain),
            pitch: gcd(gcd(at.unsigned_abs(), all.pitch), part.pitch),
            disjoint: all.disjoint && part.disjoint,
        };
    }
    Summary { disjoint: all.disjoint && overlap::are_disjoint(ranges), ..all }
}
