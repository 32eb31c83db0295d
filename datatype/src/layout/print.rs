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
        Printer { f, budget: SHAPES }.layout(self)?;
        if f.alternate() {
            let (size, low, extent) = (self.size(), self.lower_bound(), self.extent());
            write!(f, "\nsize {size}, lower bound {low}, extent {extent}")?;
            let (low, extent) = (self.true_lower_bound(), self.true_extent());
            write!(f, ", true lower bound {low}, true extent {extent}")?;
        }
        Ok(())
    }
}

struct Printer<'a, 'b> {
    f: &'a mut Formatter<'b>,
    budget: usize,
}

impl Printer<'_, '_> {
    fn layout(&mut self, layout: &Datatype) -> fmt::Result {
        let Some(budget) = self.budget.checked_sub(1) else { return self.f.write_str("..") };
        self.budget = budget;
        match &layout.0.shape {
            Shape::Primitive(primitive) => write!(self.f, "{primitive}"),
            Shape::Vector { count: 1, block, of, .. } => self.block(*block, of),
            Shape::Vector { count, block, stride, of } => {
                write!(self.f, "vector({count}, stride {stride} B) of ")?;
                self.block(*block, of)
            }
            Shape::Indexed { blocks, of } => {
                self.f.write_str("indexed(")?;
                self.list(blocks, |this, Block { at, count }| write!(this.f, "{count} at {at} B"))?;
                self.f.write_str(") of ")?;
                self.layout(of)
            }
            Shape::Struct(fields) => {
                self.f.write_str("struct {")?;
                self.list(fields, |this, (Block { at, count }, of)| {
                    write!(this.f, "at {at} B: ")?;
                    this.block(*count, of)
                })?;
                self.f.write_str("}")
            }
            Shape::Resized { lower_bound, extent, of } => {
                write!(self.f, "resized(from {lower_bound} B, extent {extent} B) of ")?;
                self.layout(of)
            }
        }
    }

    fn block(&mut self, count: usize, of: &Datatype) -> fmt::Result {
        if count == 1 {
            return self.layout(of);
        }
        self.f.write_str("[")?;
        self.layout(of)?;
        write!(self.f, "; {count}]")
    }

    fn list<T>(
        &mut self,
        entries: &[T],
        print: impl Fn(&mut Self, &T) -> fmt::Result,
    ) -> fmt::Result {
        for (i, entry) in entries.iter().take(ENTRIES).enumerate() {
            self.f.write_str(if i == 0 { "" } else { ", " })?;
            print(self, entry)?;
        }
        match entries.len().saturating_sub(ENTRIES) {
            0 => Ok(()),
            more => write!(self.f, " and {more} more"),
        }
    }
}
