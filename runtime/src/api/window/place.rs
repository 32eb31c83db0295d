//! Where in a part an access goes, and the checks that it passes before anything is sent.

use telpher_datatype::{Datatype, Plain, Signature, View, ViewMut, fits};

use super::Target;
use crate::memory::{Location, Opcode};
use crate::protocol::AccessDescriptor;
use crate::{Error, Result};

/// Where in a window an access goes.
///
/// - An offset, in values: the data goes to consecutive values from there.
/// - An offset and a layout, `(at, &layout)`: it goes to what the layout selects, with its origin at
///   that offset. Layouts include [strided](Datatype::strided) descriptors and
///   [lists of ranges](Datatype::from_runs). The data must be as long as the layout.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// use telpher::datatype::Datatype;
///
/// let matrix = world.window::<u32>(3 * 3).await?;
/// let column = Datatype::of::<u32>().vector(3, 1, 3)?;
/// matrix.on(0)?.put((1, &column), &[1, 2, 3]).await?;
///
/// let mut last_row = [0u32; 3];
/// matrix.on(0)?.get(6, &mut last_row).await?;
/// assert_eq!(last_row, [0, 3, 0]);
/// # Ok(()) }
/// ```
pub trait Place: Send + Sync + sealed::Split {}

impl Place for usize {}
impl Place for (usize, &Datatype) {}

mod sealed {
    use telpher_datatype::Datatype;

    pub trait Split {
        fn split(&self) -> (usize, Option<&Datatype>);
    }

    impl Split for usize {
        #[inline(always)]
        fn split(&self) -> (usize, Option<&Datatype>) {
            (*self, None)
        }
    }

    impl Split for (usize, &Datatype) {
        #[inline(always)]
        fn split(&self) -> (usize, Option<&Datatype>) {
            (self.0, Some(self.1))
        }
    }
}

impl<T: Plain> Target<'_, T> {
    pub(super) fn put_span<'p>(
        self,
        place: &'p impl Place,
        data: &View<'_>,
    ) -> Result<AccessDescriptor<'p>> {
        self.span(place, Opcode::Put, data.signature(), data.len(), 1)
    }

    pub(super) fn get_span<'p>(
        self,
        place: &'p impl Place,
        into: &ViewMut<'_>,
    ) -> Result<AccessDescriptor<'p>> {
        self.span(place, Opcode::Get, into.signature(), into.len(), 1)
    }

    /// Checks an access of `len` bytes of `found`, which works on elements of `grain` bytes.
    pub(super) fn span<'p>(
        self,
        place: &'p impl Place,
        verb: Opcode,
        found: Signature,
        len: usize,
        grain: usize,
    ) -> Result<AccessDescriptor<'p>> {
        if verb.writes() && !self.part.is_writable {
            return Err(Error::Region { rank: self.part.rank, cause: "it is read-only" });
        }
        let site = match place.split() {
            (at, Some(layout)) if len > 0 || layout.size() > 0 => {
                self.laid_out(at, layout, verb, (found, len), grain)?
            }
            _ if !takes::<T>(verb, found, len) => return Err(Self::wrong_type(found, len)),
            (at, _) => {
                let start = self.start_of(at, len);
                Location {
                    at: start.ok_or_else(|| self.out_of_bounds(at, count::<T>(len)))?,
                    layout: None,
                }
            }
        };
        Ok(AccessDescriptor { peer: self.part.peer, window: self.part.id, verb, site, len, grain })
    }

    /// As [`span`](Self::span), for the commonest access: a valid one to consecutive values.
    ///
    /// The compiler keeps this one's span in registers, and folds its constants. It does not for one
    /// that shares a `Result` with an error, which takes three times as long.
    #[inline(always)]
    pub(super) fn plain_span(
        self,
        place: &impl Place,
        verb: Opcode,
        found: Signature,
        len: usize,
        grain: usize,
    ) -> Option<AccessDescriptor<'static>> {
        let (at, None) = place.split() else { return None };
        let at = self.start_of(at, len).filter(|_| takes::<T>(verb, found, len))?;
        let site = Location { at, layout: None };
        Some(AccessDescriptor {
            peer: self.part.peer,
            window: self.part.id,
            verb,
            site,
            len,
            grain,
        })
    }

    /// The first byte of `len` at the offset `at`, if they are within the part.
    #[inline(always)]
    fn start_of(self, at: usize, len: usize) -> Option<usize> {
        let is_inside = at.checked_add(count::<T>(len))? <= self.len();
        is_inside.then(|| self.base.min(self.part.len) + at * size_of::<T>())
    }

    fn laid_out<'p>(
        self,
        at: usize,
        layout: &'p Datatype,
        verb: Opcode,
        (found, len): (Signature, usize),
        grain: usize,
    ) -> Result<Location<'p>> {
        use telpher_datatype::Error::{Lengths, Mismatch, OutOfBounds};

        if len != layout.size() {
            return Err(Lengths { into: layout.size(), from: len }.into());
        } else if !found.agrees(layout.signature()) {
            return Err(Mismatch { layout: layout.signature(), used_with: found }.into());
        }
        let is_refused = |found: &Signature| verb.is_atomic() && !combines::<T>(*found);
        if let Some(found) = [found, layout.signature()].into_iter().find(is_refused) {
            return Err(Self::wrong_type(found, len));
        }
        let reach = layout.true_extent().div_ceil(size_of::<T>().max(1));
        match layout.check_view::<T>(self.len(), at, verb.writes()) {
            Err(OutOfBounds { .. }) => return Err(self.out_of_bounds(at, reach)),
            checked => checked?,
        }
        let runs = layout.runs();
        if !runs.grain().is_multiple_of(grain) {
            return Err(Error::Misaligned { alignment: grain });
        }
        // The origin may be past the end, though no byte of the layout is.
        let origin = self.base + at * size_of::<T>();
        Ok(match runs.max_count() {
            1 => {
                Location { at: origin.wrapping_add_signed(layout.true_lower_bound()), layout: None }
            }
            _ => Location { at: origin, layout: Some(layout) },
        })
    }

    fn wrong_type(found: Signature, len: usize) -> Error {
        Error::WindowType { found, len, expected: Signature::of::<T>() }
    }

    pub(super) fn out_of_bounds(self, at: usize, count: usize) -> Error {
        Error::OutOfBounds { rank: self.part.rank, at, count, len: self.len() }
    }
}

#[inline(always)]
fn count<T>(len: usize) -> usize {
    len.checked_div(size_of::<T>()).unwrap_or(0)
}

/// Whether a window of `T` takes such data for consecutive values.
#[inline(always)]
fn takes<T: Plain>(verb: Opcode, found: Signature, len: usize) -> bool {
    fits::<T>(found, len) && (!verb.is_atomic() || len == 0 || combines::<T>(found))
}

/// A window of bytes takes any data in a put, but would add it up byte by byte.
#[inline(always)]
fn combines<T: Plain>(found: Signature) -> bool {
    found == Signature::of::<T>() || found == Signature::BYTES
}
