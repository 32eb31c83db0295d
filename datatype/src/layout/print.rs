//! `Debug` for layouts: one line, in the words of the constructors, with offsets in bytes.

use std::fmt::{self, Formatter};

use super::{Block, Datatype, Shape};

/// How much of a list is shown.
const ENTRIES: usize = 8;
/// How many shapes are shown in all. Shared inner layouts can make the full text exponentially long.
const SHAPES: usize = 64;

impl fmt::Debug for Datatype {
    /// With `{:#?}`, a second line gives the size and bounds.
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut budget = SHAPES;
        f.write_str(&describe(1, self, &mut budget))?;
        if f.alternate() {
            let (size, low, extent) = (self.size(), self.lower_bound(), self.extent());
            write!(f, "\nsize {size}, lower bound {low}, extent {extent}")?;
            let (low, extent) = (self.true_lower_bound(), self.true_extent());
            write!(f, ", true lower bound {low}, true extent {extent}")?;
        }
        Ok(())
    }
}

/// The text for `count` instances of `layout`. Each shape that it shows takes one from `budget`.
fn describe(count: usize, layout: &Datatype, budget: &mut usize) -> String {
    if count != 1 {
        return format!("[{}; {count}]", describe(1, layout, budget));
    } else if *budget == 0 {
        return "..".into();
    }
    *budget -= 1;
    match &layout.0.shape {
        Shape::Primitive(primitive) => primitive.to_string(),
        Shape::Vector { count: 1, block, of, .. } => describe(*block, of, budget),
        Shape::Vector { count, block, stride, of } => {
            format!("vector({count}, stride {stride} B) of {}", describe(*block, of, budget))
        }
        Shape::Indexed { blocks, of } => {
            let blocks = list(blocks, |Block { at, count }| format!("{count} at {at} B"));
            format!("indexed({blocks}) of {}", describe(1, of, budget))
        }
        Shape::Struct(fields) => {
            let fields = list(fields, |(Block { at, count }, of)| {
                format!("at {at} B: {}", describe(*count, of, budget))
            });
            format!("struct {{{fields}}}")
        }
        Shape::Resized { lower_bound, extent, of } => {
            let of = describe(1, of, budget);
            format!("resized(from {lower_bound} B, extent {extent} B) of {of}")
        }
    }
}

fn list<T>(entries: &[T], describe: impl FnMut(&T) -> String) -> String {
    let shown = Vec::from_iter(entries.iter().take(ENTRIES).map(describe)).join(", ");
    match entries.len().saturating_sub(ENTRIES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
