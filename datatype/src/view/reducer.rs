//! Reduces packed bytes straight into a layout.

use std::collections::BTreeMap;
use std::fmt;

use crate::element::Validity;
use crate::plan::{Body, Node, Places, Visit};
use crate::reduce::kernel::{self, Rows};
use crate::{Error, Isa, Plain, Reduction, Signature, ViewMut};

/// Unpacks by reducing: each element that arrives is combined with the element at its destination, with no intermediate
/// copy.
///
/// Segments may end inside an element and come in any order, but each byte must come once. The pieces of an element are
/// buffered until all have arrived, so half an element is never applied. It is also a [`Sink`](futures::Sink) of
/// segments.
///
/// ```
/// use telpher_datatype::{Datatype, Op, Reduction, bytes_of};
///
/// let mut matrix = [1.0, 0.0, 0.0, 1.0];
/// let diagonal = Datatype::of::<f64>().vector(2, 1, 3)?.view_mut(&mut matrix)?;
/// let mut sum = diagonal.reducer(Reduction::of::<f64>(Op::Sum)?)?;
///
/// let message = bytes_of(&[0.5, 2.0]);
/// sum.reduce(11, &message[11..])?;
/// sum.reduce(0, &message[..11])?;
/// sum.finish()?;
/// assert_eq!(matrix, [1.5, 0.0, 0.0, 3.0]);
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
pub struct Reducer<'a> {
    /// Made of whole elements of `size` bytes, any value of which is valid.
    into: ViewMut<'a>,
    size: usize,
    operation: Operation<'a>,
    isa: Isa,
    /// The bytes received so far of each element that is split between segments, by the element's packed offset.
    pieces: BTreeMap<usize, Box<[Option<u8>]>>,
}

enum Operation<'a> {
    BuiltIn(Reduction),
    Closure(Closure<'a>),
}

/// Has the safety conditions of [`kernel::combine`].
type Closure<'a> = Box<dyn FnMut(Isa, &Rows<'_>) + Send + 'a>;

impl<'a> ViewMut<'a> {
    /// Turns the view into a [`Reducer`], which combines incoming data with the view's contents.
    ///
    /// # Errors
    /// - [`Error::Mismatch`] if the view's elements are neither the reduction's nor bytes.
    /// - [`Error::PartialElement`] if its runs are not whole elements.
    /// - [`Error::ReducesBools`] if it has `bool`s.
    pub fn reducer(self, reduction: Reduction) -> Result<Reducer<'a>, Error> {
        let size = reduction.operand().size();
        Reducer::new(self, reduction.signature(), size, Operation::BuiltIn(reduction))
    }

    /// Like [`reducer`](Self::reducer), but sets each element `a` to `op(a, b)` when `b` arrives.
    ///
    /// ```
    /// let mut levels = [200_u8, 10];
    /// let mut sum = telpher_datatype::ViewMut::from(&mut levels).reducer_with(u8::saturating_add)?;
    /// sum.reduce(0, &[100, 10])?;
    /// sum.finish()?;
    /// assert_eq!(levels, [255, 20]);
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`reducer`](Self::reducer).
    pub fn reducer_with<T: Plain>(
        self,
        mut op: impl FnMut(T, T) -> T + Send + 'a,
    ) -> Result<Reducer<'a>, Error> {
        // SAFETY: only `Applier` calls this, with whole `T`s, and `T` is plain.
        let combine = move |isa, rows: &Rows<'_>| unsafe { kernel::combine(isa, rows, &mut op) };
        let operation = Operation::Closure(Box::new(combine));
        Reducer::new(self, Signature::of::<T>(), size_of::<T>(), operation)
    }

    /// Checks that the view is made of whole elements of `size` bytes with that signature, any value of which is valid.
    fn check_elements(&self, signature: Signature, size: usize) -> Result<(), Error> {
        let grain = self.selection.plan().map_or(self.len(), |plan| plan.body.summary().grain);
        if self.is_empty() {
            Ok(())
        } else if !signature.agrees(self.signature()) {
            Err(Error::Mismatch { layout: self.signature(), used_with: signature })
        } else if self.validity == Validity::Bools {
            Err(Error::ReducesBools)
        } else if !grain.is_multiple_of(size) || !self.len().is_multiple_of(size) {
            Err(Error::PartialElement { size })
        } else {
            Ok(())
        }
    }
}

impl<'a> Reducer<'a> {
    fn new(
        into: ViewMut<'a>,
        signature: Signature,
        size: usize,
        operation: Operation<'a>,
    ) -> Result<Self, Error> {
        into.check_elements(signature, size)?;
        let isa = into.selection.isa.unwrap_or_else(|| match operation {
            Operation::BuiltIn(reduction) => reduction.isa,
            Operation::Closure(_) => Isa::detect(),
        });
        Ok(Self { into, size, operation, isa, pieces: BTreeMap::new() })
    }

    /// Reduces `bytes`, which are the packed bytes from `offset` on, at any alignment.
    ///
    /// # Errors
    /// [`Error::PastEnd`], and then nothing is applied.
    pub fn reduce(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.into.selection.check_segment(offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let (head, rest) =
            bytes.split_at((offset.next_multiple_of(self.size) - offset).min(bytes.len()));
        let (whole, tail) = rest.split_at(rest.len() - rest.len() % self.size);
        self.keep(offset, head);
        self.apply(offset + head.len(), whole);
        self.keep(offset + head.len() + whole.len(), tail);
        Ok(())
    }

    /// Checks that no piece of an element is still waiting for the rest. Closing the sink does the same.
    ///
    /// # Errors
    /// [`Error::PartialElement`].
    pub fn finish(self) -> Result<(), Error> {
        self.check_whole()
    }

    pub(crate) fn check_whole(&self) -> Result<(), Error> {
        if self.pieces.is_empty() { Ok(()) } else { Err(Error::PartialElement { size: self.size }) }
    }

    /// Buffers a piece of one element, and applies the element if that completes it.
    fn keep(&mut self, offset: usize, piece: &[u8]) {
        if piece.is_empty() {
            return;
        }
        let start = offset - offset % self.size;
        let held = self.pieces.entry(start).or_insert_with(|| vec![None; self.size].into());
        held[offset - start..].iter_mut().zip(piece).for_each(|(slot, byte)| *slot = Some(*byte));
        if let Some(element) = held.iter().copied().collect::<Option<Vec<u8>>>() {
            self.pieces.remove(&start);
            self.apply(start, &element);
        }
    }

    /// Reduces `bytes`, which are whole elements that start at an element boundary `offset` and lie within the view.
    fn apply(&mut self, offset: usize, bytes: &[u8]) {
        let mut applier = Applier {
            origin: self.into.selection.base,
            from: bytes.as_ptr(),
            operation: &mut self.operation,
            isa: self.isa,
        };
        self.into.selection.walk(offset, bytes.len(), &mut applier);
    }
}

impl fmt::Debug for Reducer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reducer")
            .field("into", &self.into)
            .field("isa", &self.isa)
            .finish_non_exhaustive()
    }
}

/// Exists only during [`Reducer::apply`].
struct Applier<'a, 'b> {
    origin: *mut u8,
    from: *const u8,
    operation: &'a mut Operation<'b>,
    isa: Isa,
}

impl Applier<'_, '_> {
    fn rows(&mut self, at: isize, places: Places<'_>, len: usize) {
        let rows = Rows { into: self.origin.wrapping_offset(at), from: self.from, places, len };
        self.from = self.from.wrapping_add(places.count() * len);
        match self.operation {
            // SAFETY: the rows are the view's, which are ours alone. Every run of the view is whole elements and the
            // walk began and ends between two, so each row is too. The source has as many bytes as are visited.
            Operation::BuiltIn(reduction) => unsafe { (reduction.kernel)(self.isa, &rows) },
            Operation::Closure(combine) => combine(self.isa, &rows),
        }
    }
}

impl Visit for Applier<'_, '_> {
    fn run(&mut self, at: isize, len: usize) {
        self.rows(at, Places::ONE, len);
    }

    fn repeat(&mut self, at: isize, places: Places<'_>, body: &Body, _: &Node) {
        if body.node.is_none() {
            self.rows(at, places, body.size)
        } else {
            body.walk_each(at, places, self)
        }
    }
}
