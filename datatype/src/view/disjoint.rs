use std::sync::OnceLock;

use super::{Selection, View, ViewMut};
use crate::plan::overlap::conflict;
use crate::{Datatype, Element, Error};

/// Layouts that are to be read and written at the same time, in one array.
///
/// A [`ViewMut`] borrows its whole array, so two cannot be made one after the other. This makes them together, having
/// checked that no byte which is written belongs to another layout. Those that are read may overlap each other.
///
/// ```
/// use telpher_datatype::{Datatype, Disjoint, Order};
///
/// // Fill the outer columns of a 2 by 4 grid from the inner ones, as on a ring.
/// let column = |at| Datatype::of::<u8>().subarray(&[2, 4], &[2, 1], &[0, at], Order::C);
/// let halo = Disjoint::new([column(2)?, column(1)?], [column(0)?, column(3)?]);
///
/// let mut grid = *b".ab..cd.";
/// let (edges, ghosts) = halo.views(&mut grid)?;
/// for (edge, mut ghost) in edges.into_iter().zip(ghosts) {
///     ghost.unpack(0, &edge.to_vec());
/// }
/// assert_eq!(&grid, b"babadcdc");
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Disjoint {
    read: Vec<Datatype>,
    written: Vec<Datatype>,
    conflict: OnceLock<Option<isize>>,
}

impl Disjoint {
    /// Each layout has its origin at the array's first element.
    pub fn new(
        read: impl IntoIterator<Item = Datatype>,
        written: impl IntoIterator<Item = Datatype>,
    ) -> Self {
        let (read, written) = (Vec::from_iter(read), Vec::from_iter(written));
        Self { read, written, conflict: OnceLock::new() }
    }

    /// A view of `array` for each layout, in the order in which they were given.
    ///
    /// The first call checks for shared bytes, which takes a bit of memory for each byte that the layouts span. So
    /// keep the `Disjoint` for all the steps of a solver.
    ///
    /// # Errors
    /// As for [`Datatype::view`], and [`Error::NotDisjoint`] if a byte that is written is covered twice.
    pub fn views<'a, T: Element>(
        &self,
        array: &'a mut [T],
    ) -> Result<(Vec<View<'a>>, Vec<ViewMut<'a>>), Error> {
        let (base, len) = (array.as_mut_ptr(), array.len());
        let select = |layout| Selection::checked(layout, base, len, 0);
        // SAFETY: each selection is within the fields of `array`, which is borrowed exclusively for `'a`. No view is
        // used or returned unless the check below finds that what each `ViewMut` selects is its alone.
        let (read, written) = unsafe {
            let read = self.read.iter().map(|it| Ok(View::new(select(it)?.0)));
            let written = self.written.iter().map(|it| {
                select(it).map(|(selection, validity)| ViewMut::new::<T>(selection, validity))
            });
            (read.collect::<Result<_, _>>()?, written.collect::<Result<_, _>>()?)
        };
        self.check().map(|()| (read, written))
    }

    /// Checks for shared bytes. The layouts must be known to fit an array.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Error> {
        let conflict = match self.conflict.get() {
            Some(known) => known,
            None => self.find_conflict().map(|found| self.conflict.get_or_init(|| found))?,
        };
        conflict.map_or(Ok(()), |offset| Err(Error::NotDisjoint { offset }))
    }

    /// The layouts are known to fit an array, which bounds the memory.
    #[cold]
    fn find_conflict(&self) -> Result<Option<isize>, Error> {
        let all = || self.read.iter().chain(&self.written).filter(|layout| layout.size() > 0);
        let start = all().map(Datatype::true_lower_bound).min().unwrap_or(0);
        let end = all().map(|it| it.true_lower_bound() + it.true_extent().cast_signed()).max();
        let [written, read] =
            [&self.written, &self.read].map(|it| it.iter().map(|it| &it.plan().root));
        conflict(written, read, start..end.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(at: &[isize]) -> Datatype {
        Datatype::of::<u8>().indexed_block(1, at).unwrap()
    }

    #[test]
    fn layouts_are_refused_exactly_if_a_written_byte_is_covered_twice() {
        // Each of three layouts takes any subset of these, which lie on both sides of a word of the bitmap.
        let places = [3, 66, 67, 200];
        let subset =
            |mask: u32| (0..4).filter(move |bit| mask >> bit & 1 != 0).map(|bit| places[bit]);
        for masks in 0..1 << 12 {
            let [a, b, c] = [0, 4, 8].map(|shift| masks >> shift & 15);
            let [read, first, second] = [a, b, c].map(|mask| bytes(&Vec::from_iter(subset(mask))));
            let disjoint = Disjoint::new([read.clone(), read], [first, second]);
            let offset = subset(b & c).chain(subset(a & (b | c))).next();
            let expected = offset.map(|offset| Error::NotDisjoint { offset });
            assert_eq!(disjoint.views(&mut [0u8; 201]).err(), expected, "{a} {b} {c}");
        }
    }

    #[test]
    fn layout_that_overlaps_itself_or_leaves_the_array_is_refused() {
        let result = Disjoint::new([], [bytes(&[1, 0, 1])]).views(&mut [0u8; 2]).map(drop);
        assert_eq!(result, Err(Error::NotDisjoint { offset: 1 }));
        let result =
            Disjoint::new([bytes(&[1 << 40])], [bytes(&[0])]).views(&mut [0u8; 2]).map(drop);
        assert!(matches!(result, Err(Error::OutOfBounds { .. })));
    }
}
