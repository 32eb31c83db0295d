use std::fmt;
use std::marker::PhantomData;

use super::Selection;
use crate::element::{Schema, Validity};
use crate::{Datatype, Element, Error, Isa, Signature, View};

/// Borrowed memory to unpack into: a whole slice, or what a [`Datatype`] selects in one.
///
/// Segments may end inside an element, and may come in any order. It is also a [`Sink`](futures::Sink) of them.
///
/// ```
/// use telpher_datatype::Datatype;
///
/// let mut text = *b".......";
/// let mut ends = Datatype::of::<u8>().vector(2, 2, 5)?.view_mut(&mut text)?;
/// ends.unpack(3, b"d");
/// ends.unpack(0, b"abc");
/// assert_eq!(&text, b"ab...cd");
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
pub struct ViewMut<'a> {
    pub(super) selection: Selection,
    /// The schema of the buffer's elements. It is a function so that a view of plain data never has to look it up.
    schema: fn() -> &'static Schema,
    /// If there are `bool`s, the selection is not marked dense, and [`unpack`](Self::unpack) repairs them.
    pub(super) validity: Validity,
    /// The size of an element if the view is a slice of plain ones, and otherwise 0.
    unit: u32,
    buffer: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for an exclusive reference to elements, which are `Send`.
unsafe impl Send for ViewMut<'_> {}
// SAFETY: no method that takes `&self` writes to the buffer, whose elements are `Sync`.
unsafe impl Sync for ViewMut<'_> {}

impl Datatype {
    /// What the layout selects in `buffer`, for writing, with its origin at the first element.
    ///
    /// # Errors
    /// As for [`view`](Self::view), and [`Error::Overlap`] if the layout covers a byte twice. For a layout whose parts
    /// interleave irregularly, the first call takes a bit of memory for each byte of the true extent to find that out,
    /// and so can fail with [`Error::OutOfMemory`].
    #[inline]
    pub fn view_mut<'a, T: Element>(&self, buffer: &'a mut [T]) -> Result<ViewMut<'a>, Error> {
        self.view_mut_at(buffer, 0)
    }

    /// What the layout selects in `buffer`, for writing, with its origin at `buffer[origin]`.
    ///
    /// ```
    /// let mut text = *b"....";
    /// let backwards = telpher_datatype::Datatype::of::<u8>().vector(3, 1, -1)?;
    /// backwards.view_mut_at(&mut text, 3)?.unpack(0, b"abc");
    /// assert_eq!(&text, b".cba");
    /// # Ok::<(), telpher_datatype::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`view_mut`](Self::view_mut).
    #[inline]
    pub fn view_mut_at<'a, T: Element>(
        &self,
        buffer: &'a mut [T],
        origin: usize,
    ) -> Result<ViewMut<'a>, Error> {
        let (selection, validity) =
            Selection::checked(self, buffer.as_mut_ptr(), buffer.len(), origin)?;
        self.plan().check_disjoint()?;
        // SAFETY: the selection is within the fields of `buffer`.
        Ok(unsafe { ViewMut::new::<T>(selection, validity) })
    }
}

impl<'a> ViewMut<'a> {
    /// # Safety
    /// The selected bytes are fields of `T`s, this view has exclusive access to them for its lifetime, and `validity`
    /// describes them.
    #[inline]
    pub(super) unsafe fn new<T: Element>(mut selection: Selection, validity: Validity) -> Self {
        if let (Validity::Bools, true, Some(layout)) =
            (validity, selection.dense && selection.len > 0, &selection.layout)
        {
            selection.base = selection.base.wrapping_offset(layout.plan().root.at.wrapping_neg());
            selection.dense = false;
        }
        let unit = u32::try_from(size_of::<T>()).ok().filter(|_| selection.layout.is_none());
        let (schema, unit) = (Schema::of::<T>, unit.unwrap_or(0));
        Self { selection, schema, validity, unit, buffer: PhantomData }
    }

    /// The packed length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.selection.len
    }

    /// Whether there is room for nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the elements are.
    #[inline]
    pub fn signature(&self) -> Signature {
        self.selection.signature
    }

    /// Whether the types allow this view to receive a message of `len` bytes with the signature `sent`.
    ///
    /// The message must not end inside a primitive, nor inside an element of the buffer that the view selects whole.
    /// Its signature must be that of the view or of the view's first `len` bytes, unless either side is all `u8`.
    /// The caller checks that it is not too long.
    ///
    /// ```
    /// use telpher_datatype::{Signature, ViewMut};
    ///
    /// let mut values = [0.0_f64; 4];
    /// let into = ViewMut::from(&mut values);
    /// assert!(into.accepts(Signature::of::<f64>(), 16) && into.accepts(Signature::BYTES, 8));
    /// assert!(!into.accepts(Signature::of::<i32>(), 16) && !into.accepts(Signature::BYTES, 5));
    /// ```
    #[inline(always)]
    pub fn accepts(&self, sent: Signature, len: usize) -> bool {
        let is_whole = len == self.len() || len.is_multiple_of(self.unit as usize);
        is_whole && sent.agrees(self.signature()) || len == 0 || self.begins_with(sent, len)
    }

    #[cold]
    fn begins_with(&self, sent: Signature, len: usize) -> bool {
        let Schema { one, slice, .. } = (self.schema)();
        let prefix = self.selection.layout.as_deref().unwrap_or(slice).prefix(len, one);
        prefix.is_some_and(|prefix| sent.agrees(self.signature()) || sent == prefix.signature())
    }

    /// The memory itself, if it is dense and may hold any bytes.
    #[inline]
    pub fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: these are the selected bytes, and there is no `bool` among them.
        self.selection.dense.then(|| unsafe {
            std::slice::from_raw_parts_mut(self.selection.base, self.selection.len)
        })
    }

    /// The same, for as long as the buffer is borrowed.
    #[doc(hidden)]
    #[inline]
    pub fn into_bytes_mut(mut self) -> Option<&'a mut [u8]> {
        // SAFETY: the view has borrowed these bytes exclusively for `'a`, and ends here.
        self.as_bytes_mut().map(|bytes| unsafe { &mut *std::ptr::from_mut(bytes) })
    }

    /// Stores `bytes`, which are the packed bytes from `offset` on.
    ///
    /// # Panics
    /// If they go past [`len`](Self::len). For offsets from a peer, use [`try_unpack`](Self::try_unpack).
    #[inline]
    #[track_caller]
    pub fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the selected bytes are ours alone, so `bytes` holds none of them. Nothing can look at an invalid
        // `bool` before it is repaired, below.
        unsafe { self.selection.copy::<false>(offset, bytes.as_ptr().cast_mut(), bytes.len()) }
        if self.validity == Validity::Bools {
            self.repair_bools(offset, bytes.len());
        }
    }

    /// Like [`unpack`](Self::unpack), but does not panic.
    ///
    /// # Errors
    /// [`Error::PastEnd`], and then nothing is stored.
    #[inline]
    pub fn try_unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.selection.check_segment(offset, bytes.len()).map(|()| self.unpack(offset, bytes))
    }

    fn repair_bools(&mut self, offset: usize, len: usize) {
        let (schema, origin) = ((self.schema)(), self.selection.base);
        self.selection.walk(offset, len, &mut |at: isize, len| {
            // SAFETY: the run is of selected bytes, which are ours alone.
            let run = unsafe { std::slice::from_raw_parts_mut(origin.wrapping_offset(at), len) };
            schema.map.repair_bools(at, run);
        });
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn as_view(&self) -> View<'_> {
        // SAFETY: the selected bytes are initialised, and only an exclusive borrow of this view changes them.
        unsafe { View::new(self.selection.clone()) }
    }

    /// A view of the same bytes that borrows from this one.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { selection: self.selection.clone(), ..*self }
    }

    /// What `layout` selects in the view, or `None` unless that is a slice of `T`s.
    #[doc(hidden)]
    pub fn select<T: Element>(&mut self, layout: &Datatype) -> Option<Result<ViewMut<'_>, Error>> {
        Some(self.selection.select::<T>(layout)?.and_then(|(part, validity)| {
            layout.plan().check_disjoint()?;
            // SAFETY: the new selection is within the fields of those `T`s, which are this view's bytes, and the new
            // view borrows this one.
            Ok(unsafe { ViewMut::new::<T>(part, validity) })
        }))
    }

    /// The slice that it was made from, if that was a whole slice of `T`s. Otherwise the view comes back.
    #[doc(hidden)]
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T], Self> {
        let (schema, Selection { base, len, dense, layout, .. }) =
            (Schema::of::<T>(), &self.selection);
        let is_whole =
            layout.as_ref().is_none_or(|it| std::ptr::eq(it.plan(), schema.slice.plan()));
        let count = len.checked_div(schema.one.size());
        let Some(count) = count.filter(|_| is_whole && std::ptr::eq(schema, (self.schema)()))
        else {
            return Err(self);
        };
        // A dense selection starts at the first field, which may follow padding.
        let skipped =
            layout.as_ref().filter(|_| *dense && count > 0).map_or(0, |it| it.plan().root.at);
        // SAFETY: only `Selection::slice` has no layout or that of the schema, so the view was made from `count`
        // consecutive `T`s there, which it borrows exclusively for `'a`.
        Ok(unsafe { std::slice::from_raw_parts_mut(base.wrapping_offset(-skipped).cast(), count) })
    }

    /// The same view, unpacked with `isa` instead of the widest instruction set. A reducer made of it uses `isa` too,
    /// whatever its [`Reduction`](crate::Reduction) would.
    #[must_use]
    pub fn with_isa(mut self, isa: Isa) -> Self {
        self.selection.isa = Some(isa);
        self
    }
}

impl fmt::Debug for ViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.selection.print("ViewMut", f)
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    #[inline]
    fn from(values: &'a mut [T]) -> Self {
        // SAFETY: the selection is all the fields of `values`.
        unsafe {
            Self::new::<T>(Selection::slice(values.as_mut_ptr(), values.len()), Validity::of::<T>())
        }
    }
}

macro_rules! as_slice {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a mut $type> for ViewMut<'a> {
            #[inline]
            fn from(values: &'a mut $type) -> Self {
                Self::from(&mut values[..])
            }
        }
    )*};
}

as_slice!([] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);

impl<'a> From<&'a mut ViewMut<'_>> for ViewMut<'a> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_>) -> Self {
        view.reborrow()
    }
}
