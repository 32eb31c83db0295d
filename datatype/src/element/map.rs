//! What each byte of a Rust type holds. A map follows the type's definition, so an array of any length is one entry.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::layout::Shape;
use crate::{Datatype, Primitive};

/// A set of things that a byte can hold: [`PADDING`], and the [bit](Primitive::bit) of each primitive.
pub(super) type Kinds = u32;

/// Padding, or a skipped field.
pub(super) const PADDING: Kinds = 1 << 31;

/// A pattern of bytes that recurs without end, so that it serves for a type and for any array of it.
#[derive(Clone)]
pub(crate) struct ByteMap {
    /// Every kind that occurs in the pattern.
    pub kinds: Kinds,
    pub period: usize,
    /// The parts of one period, in order, each with the offset at which it ends. Empty if all bytes are of one kind.
    parts: Arc<[(ByteMap, usize)]>,
}

impl ByteMap {
    /// `layout` is that of an [`Element`](crate::Element).
    pub fn of(layout: &Datatype) -> Self {
        Self::build(layout, &mut HashMap::new())
    }

    fn uniform(kinds: Kinds) -> Self {
        Self { kinds, period: 1, parts: Arc::default() }
    }

    fn build(layout: &Datatype, structs: &mut HashMap<*const Shape, Self>) -> Self {
        let fields = match layout.shape() {
            _ if layout.size() == 0 => return Self::uniform(PADDING),
            Shape::Primitive(primitive) => return Self::uniform(primitive.bit()),
            Shape::Vector { of, .. } => return Self::build(of, structs),
            Shape::Resized { of, .. } if let Shape::Struct(fields) = of.shape() => fields,
            _ => unreachable!("an element is a primitive, an array or a struct"),
        };
        if let Some(map) = structs.get(&std::ptr::from_ref(layout.shape())) {
            return map.clone();
        }

        let mut fields = Vec::from_iter(fields.iter().filter(|(_, of)| of.size() > 0));
        fields.sort_unstable_by_key(|(block, _)| block.at);
        let (mut parts, period) = (Vec::<(Self, usize)>::new(), layout.extent().cast_unsigned());
        let mut extend = |map: Self, end: usize| match parts.last_mut() {
            Some(last) if last.0.kinds == map.kinds && map.parts.is_empty() => last.1 = end,
            last if last.as_ref().map_or(0, |last| last.1) == end => {}
            _ => parts.push((map, end)),
        };
        for (block, of) in fields {
            extend(Self::uniform(PADDING), block.at.cast_unsigned());
            extend(Self::build(of, structs), (block.at + of.extent()).cast_unsigned());
        }
        extend(Self::uniform(PADDING), period);

        let map = match &parts[..] {
            [(only, _)] => only.clone(),
            _ => {
                let kinds = parts.iter().fold(0, |kinds, (part, _)| kinds | part.kinds);
                Self { kinds, period, parts: parts.into() }
            }
        };
        structs.insert(layout.shape(), map.clone());
        map
    }

    /// Where `at` falls in a period.
    pub fn phase(&self, at: isize) -> usize {
        at.rem_euclid(self.period.cast_signed()).cast_unsigned()
    }

    /// The offset from `at` of the first of `len` bytes that holds one of `kinds`.
    pub fn first(&self, kinds: Kinds, at: isize, len: usize) -> Option<usize> {
        self.search(kinds, self.phase(at), 0..len, &mut |found| Err(found.start)).err()
    }

    /// Normalises each `bool` in `run` to 0 or 1. `run` starts at offset `at` of the pattern.
    pub fn repair_bools(&self, at: isize, run: &mut [u8]) {
        let _ = self.search(Primitive::Bool.bit(), self.phase(at), 0..run.len(), &mut |bools| {
            run[bools].iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            Ok(())
        });
    }

    /// Calls `visit` for each stretch of `kinds` in `range`, until it returns an error. `range` starts at offset
    /// `phase` of a period.
    fn search(
        &self,
        kinds: Kinds,
        mut phase: usize,
        mut range: Range<usize>,
        visit: &mut impl FnMut(Range<usize>) -> Result<(), usize>,
    ) -> Result<(), usize> {
        if self.kinds & kinds == 0 {
            return Ok(());
        } else if self.parts.is_empty() {
            return visit(range);
        }
        let mut i = self.parts.partition_point(|(_, end)| *end <= phase);
        let mut skip = phase - i.checked_sub(1).map_or(0, |before| self.parts[before].1);
        while !range.is_empty() {
            let (part, end) = &self.parts[i];
            let next = range.start + (end - phase).min(range.len());
            let part_phase = if skip > 0 { skip % part.period } else { 0 };
            part.search(kinds, part_phase, range.start..next, visit)?;
            (i, phase) = if *end == self.period { (0, 0) } else { (i + 1, *end) };
            (skip, range.start) = (0, next);
        }
        Ok(())
    }
}
