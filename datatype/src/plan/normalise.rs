//! Builds plans, rewriting as it goes so that equivalent descriptions reach the same kernel.
//!
//! Runs that touch are joined, so a dense layout ends as a single run. A loop that continues an inner loop becomes one
//! with it. A list that repeats itself becomes a loop, however many levels it has, and a list of like parts keeps only
//! their offsets. A short pattern is rebuilt from its runs, so that nothing of its description is left.

use std::sync::Arc;

use super::{Body, Facts, Form, Node, Part, Run, Spacing, gcd, overlap, spans};
use crate::copy::Tables;

/// The most runs in a short pattern. It is above the field count of nearly all structs, and bounds the memory that one
/// shape of a description can turn into.
const SHORT: usize = 32;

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
        } else if count > 1 && self.body.node.is_some() && self.body.facts().runs * count <= SHORT {
            Self::sequence((0..count).map(|i| self.moved(i.cast_signed() * stride)))
        } else {
            self.looped(count, stride)
        }
    }

    /// `parts`, one after another.
    pub fn sequence(parts: impl Iterator<Item = Self>) -> Self {
        let mut joined = Vec::with_capacity(parts.size_hint().0);
        parts.for_each(|part| append(&mut joined, part));
        if joined.iter().map(|part| part.body.facts().runs).sum::<usize>() <= SHORT {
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
        Self::node(
            self.at,
            size,
            Form::Repeat { places: Spacing::Strided { count, stride }, body: body.clone() },
        )
    }

    fn list(parts: &[Self]) -> Self {
        let [first, _, ..] = parts else {
            return parts.first().cloned().unwrap_or(Self::run(0, 0));
        };
        // If the list has a period at all, then it has one that is its length over a prime.
        for count in prime_factors(parts.len()) {
            let period = parts.len() / count;
            let stride = parts[period].at - first.at;
            if parts
                .iter()
                .zip(&parts[period..])
                .all(|(a, b)| b.at - a.at == stride && same(&a.body, &b.body))
            {
                return Self::list(&parts[..period]).looped(count, stride);
            }
        }

        let offset = |part: &Self| {
            i32::try_from(part.at - first.at).ok().filter(|_| same(&part.body, &first.body))
        };
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.body.size;
            Some((part, *end))
        });
        let form = if let Some(offsets) = parts.iter().map(offset).collect() {
            Form::Repeat { places: Spacing::Listed(offsets), body: first.body.clone() }
        } else if parts.iter().all(|part| part.body.node.is_none()) {
            Form::Runs(ends.map(|(part, end)| Run { at: part.at - first.at, end }).collect())
        } else {
            Form::Sequence(
                ends.map(|(part, end)| {
                    (Self { at: part.at - first.at, body: part.body.clone() }, end)
                })
                .collect(),
            )
        };
        Self::node(first.at, parts.iter().map(|part| part.body.size).sum(), form)
    }

    fn node(at: isize, size: usize, form: Form) -> Self {
        let mut node = Node { facts: form.facts(), form, fields: None, tables: Tables::default() };
        if node.facts.runs <= SHORT {
            let (mut fields, mut end) = (Vec::with_capacity(node.facts.runs), 0);
            node.walk(0, 0, size, &mut |at, len| {
                end += len;
                fields.push(Run { at, end });
            });
            node.fields = Some(fields.into());
        }
        Self { at, body: Body { size, node: Some(Arc::new(node)) } }
    }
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

/// Whether two bodies are known to be equal. It never descends, since shared nodes could make that take exponential time.
fn same(a: &Body, b: &Body) -> bool {
    match (&a.node, &b.node) {
        (None, None) => a.size == b.size,
        (Some(a), Some(b)) => Arc::ptr_eq(a, b) || (a.fields.is_some() && a.fields == b.fields),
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
    fn facts(&self) -> Facts {
        match self {
            Self::Repeat { places: Spacing::Strided { count, stride }, body } => {
                let (one, reach) = (body.facts(), (count - 1).cast_signed() * stride);
                let (low, high) = (one.low + reach.min(0), one.high + reach.max(0));
                Facts {
                    low,
                    high,
                    runs: one.runs * count,
                    disjoint: overlap::loops_nest(*count, *stride, body),
                    ..one
                }
            }
            Self::Repeat { places: Spacing::Listed(offsets), body } => {
                together(offsets.iter().map(|&at| (at as isize, body.facts())))
            }
            Self::Runs(runs) => {
                together(spans(runs, 0).map(|(at, len)| (at, Part::run(0, len).body.facts())))
            }
            Self::Sequence(parts) => {
                together(parts.iter().map(|(part, _)| (part.at, part.body.facts())))
            }
        }
    }
}

fn together(parts: impl Iterator<Item = (isize, Facts)>) -> Facts {
    let mut all = Facts { low: 0, high: 0, runs: 0, grain: 0, disjoint: true };
    let mut ranges = Vec::with_capacity(parts.size_hint().0);
    for (at, part) in parts {
        ranges.push(at + part.low..at + part.high);
        all = Facts {
            low: all.low.min(at + part.low),
            high: all.high.max(at + part.high),
            runs: all.runs + part.runs,
            grain: gcd(part.grain, all.grain),
            disjoint: all.disjoint && part.disjoint,
        };
    }
    Facts { disjoint: all.disjoint && overlap::apart(ranges), ..all }
}
