use std::fmt;
use std::marker::PhantomData;

use super::Selection;
use crate::{Datatype, Element, Error, Isa, Segments, Signature};

/// Borrowed data to pack: a whole slice, or what a [`Datatype`] selects from one.
///
/// It keeps its layout alive, and has no position: any part of it can be packed at any time, from any thread.
///
/// ```
/// use telpher_datatype::{Datatype, View};
///
/// let text = b"t.e.l.p.h.e.r";
/// let letters = Datatype::of::<u8>().vector(7, 1, 2)?.view(text)?;
/// let mut middle = [0; 3];
/// letters.pack(2, &mut middle);
/// assert_eq!(&middle, b"lph");
///
/// assert_eq!(letters.as_bytes(), None);
/// assert_eq!(View::from(text).as_bytes(), Some(&text[..]));
/// # Ok::<(), telpher_datatype::Error>(())
/// ```
#[derive(Clone)]
pub struct View<'a> {
    selection: Selection,
    buffer: PhantomData<&'a [u8]>,
}

// SAFETY: it stands for a shared reference to elements, which are `Sync`.
unsafe impl Send for View<'_> {}
// SAFETY: likewise.
unsafe impl Sync for View<'_> {}

impl Datatype {
    /// What the layout selects from `buffer`, with its origin at the first element.
    ///
    /// # Errors
    /// - [`Error::OutOfBounds`] if the layout reaches outside the buffer.
    /// - [`Error::NotAField`] if it touches padding or a skipped field.
    /// - [`Error::Mismatch`] if one of its primitives covers a different primitive in the buffer. A layout's `u8`s may
    ///   cover anything, and a buffer that is all `u8` takes any layout, so [`bytes_of`](crate::bytes_of) avoids this
    ///   check.
    #[inline]
    pub fn view<'a, T: Element>(&self, buffer: &'a [T]) -> Result<View<'a>, Error> {
        self.view_at(buffer, 0)
    }

    /// What the layout selects from `buffer`, with its origin at `buffer[origin]`, so that it can reach backwards.
    ///
    /// # Errors
    /// As for [`view`](Self::view).
    #[inline]
    pub fn view_at<'a, T: Element>(
        &self,
        buffer: &'a [T],
        origin: usize,
    ) -> Result<View<'a>, Error> {
        let (selection, _) =
            Selection::checked(self, buffer.as_ptr().cast_mut(), buffer.len(), origin)?;
        // SAFETY: the selection is within the fields of `buffer`.
        Ok(unsafe { View::new(selection) })
    }
}

impl<'a> View<'a> {
    /// # Safety
    /// The selected bytes can be read, and do not change, for `'a`.
    #[inline]
    pub(super) unsafe fn new(selection: Selection) -> Self {
        Self { selection, buffer: PhantomData }
    }

    /// The packed length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.selection.len
    }

    /// Whether there is nothing to pack.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the elements are.
    #[inline]
    pub fn signature(&self) -> Signature {
        self.selection.signature
    }

    /// The packed bytes, if that is how they lie in memory.
    #[inline]
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        // SAFETY: these are the selected bytes.
        self.selection
            .dense
            .then(|| unsafe { std::slice::from_raw_parts(self.selection.base, self.len()) })
    }

    /// What `layout` selects in the view, or `None` unless that is a slice of `T`s.
    #[doc(hidden)]
    pub fn select<T: Element>(&self, layout: &Datatype) -> Option<Result<Self, Error>> {
        // SAFETY: the new selection is within the fields of those `T`s, which are this view's bytes.
        Some(self.selection.select::<T>(layout)?.map(|(part, _)| unsafe { Self::new(part) }))
    }

    /// The address of the layout's origin, and the layout. Dense bytes have none, and start at that address.
    #[doc(hidden)]
    #[inline]
    pub fn locate(&self) -> (usize, Option<&Datatype>) {
        let Selection { base, dense, layout, .. } = &self.selection;
        (base.expose_provenance(), layout.as_deref().filter(|_| !dense))
    }

    /// Fills `out` with the packed bytes from `offset` on. Either end may be inside an element.
    ///
    /// # Panics
    /// If that goes past [`len`](Self::len).
    #[inline]
    #[track_caller]
    pub fn pack(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: the buffer can be read, and `out` is borrowed exclusively, so it holds none of the selected bytes.
        unsafe { self.selection.copy::<true>(offset, out.as_mut_ptr(), out.len()) }
    }

    /// All the packed bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.pack(0, &mut bytes);
        bytes
    }

    /// The packed bytes as a stream of segments of `size` bytes (1 if that is 0), and a shorter last one. It fails
    /// only if there is no memory for a segment.
    pub fn segments(self, size: usize) -> Segments<Self> {
        Segments::new(self, size)
    }

    /// The same view, packed with `isa` instead of the widest instruction set.
    #[must_use]
    pub fn with_isa(mut self, isa: Isa) -> Self {
        self.selection.isa = Some(isa);
        self
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.selection.print("View", f)
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    #[inline]
    fn from(values: &'a [T]) -> Self {
        // SAFETY: the selection is the fields of `values`.
        unsafe { Self::new(Selection::slice(values.as_ptr().cast_mut(), values.len())) }
    }
}

macro_rules! as_slice {
    ($([$($generics:tt)*] $type:ty => $slice:ty),* $(,)?) => {$(
        impl<'a, $($generics)*> From<$type> for View<'a> {
            #[inline]
            fn from(values: $type) -> Self {
                Self::from(AsRef::<$slice>::as_ref(&*values))
            }
        }
    )*};
}

as_slice! {
    [T: Element] &'a mut [T] => [T],
    [T: Element] &'a Vec<T> => [T],
    [T: Element] &'a mut Vec<T> => [T],
    [T: Element] &'a Box<[T]> => [T],
    [T: Element, const N: usize] &'a [T; N] => [T],
    [T: Element, const N: usize] &'a mut [T; N] => [T],
    [] &'a str => [u8],
    [] &'a mut str => [u8],
    [] &'a String => [u8],
    [] &'a bytes::Bytes => [u8],
    [] &'a bytes::BytesMut => [u8],
}

impl<'a> From<&View<'a>> for View<'a> {
    #[inline]
    fn from(view: &Self) -> Self {
        view.clone()
    }
}
