//! Where in a part an access goes, and the checks that it passes before anything is sent.

use telpher_datatype::{Datatype, Plain, Signature, View, ViewMut, fits};

use super::Target;
use crate::memory::{Site, Verb};
use crate::protocol::Span;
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
/// matrix.on(0)?.put((1, &column), &[1u32, 2, 3]).await?;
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
    #[inline(always)]
    pub(super) fn put_span<'p>(self, place: &'p impl Place, data: &View<'_>) -> Result<Span<'p>> {
        self.span(place, Verb::Put, data.signature(), data.len(), 1)
    }

    #[inline(always)]
    pub(super) fn get_span<'p>(
        self,
        place: &'p impl Place,
        into: &ViewMut<'_>,
    ) -> Result<Span<'p>> {
        self.span(place, Verb::Get, into.signature(), into.len(), 1)
    }

    /// Checks an access of `len` bytes of `found`, which works on elements of `grain` bytes.
    #[inline(always)]
    pub(super) fn span<'p>(
        self,
        place: &'p impl Place,
        verb: Verb,
        found: Signature,
        len: usize,
        grain: usize,
    ) -> Result<Span<'p>> {
        let (at, layout) = place.split();
        // A window of bytes takes any data in a put, but would add it up byte by byte.
        let expected = Signature::of::<T>();
        if verb.is_atomic() && len > 0 && found != expected && found != Signature::BYTES {
            return Err(Error::WindowType { found, len, expected });
        }
        let site = match layout {
            None => self.dense(at, found, len)?,
            Some(layout) => self.laid_out(at, layout, verb, (found, len), grain)?,
        };
        Ok(Span { peer: self.part.peer, window: self.part.id, verb, site, len, grain })
    }

    #[inline(always)]
    pub(super) fn dense(self, at: usize, found: Signature, len: usize) -> Result<Site<'static>> {
        if !fits::<T>(found, len) {
            return Err(Error::WindowType { found, len, expected: Signature::of::<T>() });
        }
        let count = len.checked_div(size_of::<T>()).unwrap_or(0);
        if at.checked_add(count).is_none_or(|end| end > self.len()) {
            return Err(self.out_of_bounds(at, count));
        }
        Ok(Site { at: self.base.min(self.part.len) + at * size_of::<T>(), layout: None })
    }

    fn laid_out<'p>(
        self,
        at: usize,
        layout: &'p Datatype,
        verb: Verb,
        (found, len): (Signature, usize),
        grain: usize,
    ) -> Result<Site<'p>> {
        use telpher_datatype::Error::{Lengths, Mismatch, OutOfBounds};

        if len != layout.size() {
            return Err(Lengths { into: layout.size(), from: len }.into());
        } else if len == 0 {
            return self.dense(at, found, 0);
        } else if !found.agrees(layout.signature()) {
            return Err(Mismatch { layout: layout.signature(), used_with: found }.into());
        } else if verb.is_atomic()
            && ![Signature::of::<T>(), Signature::BYTES].contains(&layout.signature())
        {
            let (found, expected) = (layout.signature(), Signature::of::<T>());
            return Err(Error::WindowType { found, len, expected });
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
        Ok(match runs.count() {
            1 => Site { at: origin.wrapping_add_signed(layout.true_lower_bound()), layout: None },
            _ => Site { at: origin, layout: Some(layout) },
        })
    }

    #[inline]
    pub(super) fn out_of_bounds(self, at: usize, count: usize) -> Error {
        Error::OutOfBounds { rank: self.part.peer.index(), at, count, len: self.len() }
    }
}
