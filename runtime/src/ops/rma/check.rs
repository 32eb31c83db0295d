//! The checks that an access passes before anything is sent. Each returns the descriptor of the access.

use telpher_datatype::{Datatype, Op, Plain, Reducible, Reduction, Signature, View, ViewMut, fits};

use super::{PartView, WindowPart};
use crate::memory::{Location, Opcode};
use crate::protocol::AccessDescriptor;
use crate::{Error, Result};

/// The sealed part of [`Place`](crate::Place): an offset in values, and perhaps a layout.
pub trait Locate: Send + Sync {
    fn split(&self) -> (usize, Option<&Datatype>);
}

impl Locate for usize {
    #[inline(always)]
    fn split(&self) -> (usize, Option<&Datatype>) {
        (*self, None)
    }
}

impl Locate for (usize, &Datatype) {
    #[inline(always)]
    fn split(&self) -> (usize, Option<&Datatype>) {
        (self.0, Some(self.1))
    }
}

impl<T: Plain> PartView<'_, T> {
    pub fn check_put<'p>(
        self,
        place: &'p impl Locate,
        data: &View<'_>,
    ) -> Result<AccessDescriptor<'p>> {
        self.check(place, Opcode::Put, data.signature(), data.len(), 1)
    }

    pub fn check_get<'p>(
        self,
        place: &'p impl Locate,
        into: &ViewMut<'_>,
    ) -> Result<AccessDescriptor<'p>> {
        self.check(place, Opcode::Get, into.signature(), into.len(), 1)
    }

    /// Checks an access of `len` bytes whose element type is `found`. It may be split only at multiples of
    /// `element_size` bytes.
    pub fn check<'p>(
        self,
        place: &'p impl Locate,
        opcode: Opcode,
        found: Signature,
        len: usize,
        element_size: usize,
    ) -> Result<AccessDescriptor<'p>> {
        if opcode.writes() && !self.part.is_writable {
            return Err(Error::Region { rank: self.part.rank, cause: "it is read-only" });
        }
        let location = match place.split() {
            (at, Some(layout)) if len > 0 || layout.size() > 0 => {
                self.check_layout(at, layout, opcode, (found, len), element_size)?
            }
            _ if !accepts::<T>(opcode, found, len) => return Err(Self::wrong_type(found, len)),
            (at, _) => {
                let outside = || self.out_of_bounds(at, count::<T>(len));
                Location { at: self.start_of(at, len).ok_or_else(outside)?, layout: None }
            }
        };
        let WindowPart { peer, id: window, .. } = *self.part;
        Ok(AccessDescriptor { peer, window, opcode, location, len, element_size })
    }

    /// As [`check`](Self::check), for the commonest access: a valid one to consecutive values.
    ///
    /// The compiler keeps this descriptor in registers, and folds its constants. It does neither for a descriptor that
    /// shares a `Result` with an error, which takes three times as long.
    #[inline(always)]
    pub fn check_plain(
        self,
        place: &impl Locate,
        opcode: Opcode,
        found: Signature,
        len: usize,
        element_size: usize,
    ) -> Option<AccessDescriptor<'static>> {
        let (at, None) = place.split() else { return None };
        let at = self.start_of(at, len).filter(|_| accepts::<T>(opcode, found, len))?;
        let WindowPart { peer, id: window, .. } = *self.part;
        let location = Location { at, layout: None };
        Some(AccessDescriptor { peer, window, opcode, location, len, element_size })
    }

    /// The byte at which the offset `at` lies, if `len` bytes from there are within the part.
    #[inline(always)]
    fn start_of(self, at: usize, len: usize) -> Option<usize> {
        let is_inside = at.checked_add(count::<T>(len))? <= self.len();
        is_inside.then(|| self.base.min(self.part.len) + at * size_of::<T>())
    }

    fn check_layout<'p>(
        self,
        at: usize,
        layout: &'p Datatype,
        opcode: Opcode,
        (found, len): (Signature, usize),
        element_size: usize,
    ) -> Result<Location<'p>> {
        use telpher_datatype::Error::{Lengths, Mismatch, OutOfBounds};

        if len != layout.size() {
            return Err(Lengths { into: layout.size(), from: len }.into());
        } else if !found.agrees(layout.signature()) {
            return Err(Mismatch { layout: layout.signature(), used_with: found }.into());
        }
        let is_refused = |found: &Signature| opcode.is_atomic() && !combines::<T>(*found);
        if let Some(found) = [found, layout.signature()].into_iter().find(is_refused) {
            return Err(Self::wrong_type(found, len));
        }
        let reach = layout.true_extent().div_ceil(size_of::<T>().max(1));
        match layout.check_view::<T>(self.len(), at, opcode.writes()) {
            Err(OutOfBounds { .. }) => return Err(self.out_of_bounds(at, reach)),
            checked => checked?,
        }
        let runs = layout.runs();
        if !runs.grain().is_multiple_of(element_size) {
            return Err(Error::Misaligned { alignment: element_size });
        }
        // The origin may be past the end, though no byte of the layout is.
        let origin = self.base + at * size_of::<T>();
        let first = origin.wrapping_add_signed(layout.true_lower_bound());
        Ok(match runs.max_count() {
            1 => Location { at: first, layout: None },
            _ => Location { at: origin, layout: Some(layout) },
        })
    }

    fn wrong_type(found: Signature, len: usize) -> Error {
        Error::WindowType { found, len, expected: Signature::of::<T>() }
    }

    pub fn out_of_bounds(self, at: usize, count: usize) -> Error {
        Error::OutOfBounds { rank: self.part.rank, at, count, len: self.len() }
    }
}

impl<T: Reducible> PartView<'_, T> {
    #[inline(always)]
    pub fn check_plain_accumulate(
        self,
        at: &impl Locate,
        op: Op,
        data: &View<'_>,
    ) -> Option<AccessDescriptor<'static>> {
        let opcode = Opcode::Accumulate(Reduction::of::<T>(op).ok()?);
        self.check_plain(at, opcode, data.signature(), data.len(), T::OPERAND.size())
    }

    pub fn check_accumulate<'p>(
        self,
        at: &'p impl Locate,
        op: Op,
        data: &View<'_>,
    ) -> Result<AccessDescriptor<'p>> {
        let opcode = Opcode::Accumulate(Reduction::of::<T>(op)?);
        self.check(at, opcode, data.signature(), data.len(), T::OPERAND.size())
    }
}

#[inline(always)]
fn count<T>(len: usize) -> usize {
    len.checked_div(size_of::<T>()).unwrap_or(0)
}

/// Whether a window of `T` accepts `len` bytes of `found` for consecutive values.
#[inline(always)]
fn accepts<T: Plain>(opcode: Opcode, found: Signature, len: usize) -> bool {
    fits::<T>(found, len) && (!opcode.is_atomic() || len == 0 || combines::<T>(found))
}

/// Whether `found` can be accumulated into a window of `T`. A window of bytes accepts any data in a put, but would
/// combine it byte by byte.
#[inline(always)]
fn combines<T: Plain>(found: Signature) -> bool {
    found == Signature::of::<T>() || found == Signature::BYTES
}
