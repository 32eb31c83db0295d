//! Typed handles on memory that peers and devices reach in place.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::ptr::NonNull;
use std::{fmt, slice};

use telpher_datatype::{Plain, View, ViewMut};
use telpher_memory::{Frozen, Piece, Span};

/// Values in registered memory, which this handle alone can change. It is used as a slice, and splits into pieces as
/// `BytesMut` does.
///
/// It comes from [`Peer::arena`](crate::Peer::arena), [`Peer::register_mut`](crate::Peer::register_mut) or
/// [`Communicator::buffer`](crate::Communicator::buffer). An operation that is given one by value, such as
/// [`send_owned`](crate::Peer::send_owned) or [`get_pages`](crate::Target::get_pages), uses it in place: over RDMA and
/// TCP Telpher copies nothing, and over shared memory it copies once.
///
/// Making one takes system calls, so keep it and use it again. The memory is freed with its last piece.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// let (_, mut memory) = world.arena::<u32>(1000).await?;
/// let mut header = memory.split_to(10);
/// header.fill(7);
/// let pages: Vec<_> = memory.into_chunks(330).collect();
/// assert_eq!((header.len(), pages.len()), (10, 3));
/// # Ok(()) }
/// ```
pub struct Buffer<T> {
    piece: Piece,
    len: usize,
    element: PhantomData<T>,
}

/// Values in registered memory that nobody changes any more. Clones and slices share them, as those of `Bytes` do.
///
/// It comes from [`Peer::register`](crate::Peer::register) or [`Buffer::freeze`], and is used in place as a [`Buffer`] is.
pub struct SharedBuffer<T> {
    frozen: Frozen,
    len: usize,
    element: PhantomData<T>,
}

/// A range of registered memory that can be [exposed](crate::Peer::expose) for reading, while its [`Buffer`]s go on
/// being written.
///
/// It comes from [`Peer::arena`](crate::Peer::arena) or [`Peer::register_mut`](crate::Peer::register_mut), and gives
/// this side no access to the values. A peer that reads values while they are being written gets a mixture of old and
/// new bytes, so keep a version beside them, or do not write them until the peer has said that it has finished.
pub struct Arena<T> {
    span: Span,
    len: usize,
    element: PhantomData<T>,
}

/// Whether `span` is exactly `len` values, and aligned for them.
fn holds<T>(span: &Span, len: usize) -> bool {
    size_of::<T>().checked_mul(len) == Some(span.len())
        && (span.is_empty() || span.as_ptr().cast::<T>().is_aligned())
}

/// Where the values of a span start that [`holds`] them.
#[inline]
fn first<T>(span: &Span) -> *mut T {
    if span.is_empty() { NonNull::dangling().as_ptr() } else { span.as_ptr().cast() }
}

/// The number of values in `range` of `len`, and their bytes.
#[track_caller]
fn select<T>(range: impl RangeBounds<usize>, len: usize) -> (usize, Range<usize>) {
    let bounds: (Bound<_>, Bound<_>) = (range.start_bound().cloned(), range.end_bound().cloned());
    // A slice of nothing checks the bounds as any other does.
    let units = vec![(); len];
    let start = len - units[(bounds.0, Bound::Unbounded)].len();
    let count = units[bounds].len();
    (count, start * size_of::<T>()..(start + count) * size_of::<T>())
}

impl<T: Plain> Buffer<T> {
    /// # Panics
    /// Unless `piece` holds `len` values.
    pub(crate) fn new(piece: Piece, len: usize) -> Self {
        const { assert!(align_of::<T>() <= 4096, "a buffer is aligned to a page at most") };
        assert!(holds::<T>(piece.span(), len));
        Self { piece, len, element: PhantomData }
    }

    pub(super) fn into_piece(self) -> Piece {
        self.piece
    }

    /// This buffer, with the arena of just its values.
    pub(crate) fn with_arena(self) -> (Arena<T>, Self) {
        (Arena::new(self.piece.span().clone(), self.len), self)
    }

    /// Keeps the values before `at`, and returns the rest. It copies nothing and makes no system call.
    ///
    /// # Panics
    /// If `at` is greater than the length.
    #[must_use = "the rest is dropped"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let (len, bytes) = select::<T>(at.., self.len);
        self.len = at;
        Self::new(self.piece.split_off(bytes.start), len)
    }

    /// Returns the values before `at`, and keeps the rest.
    ///
    /// # Panics
    /// If `at` is greater than the length.
    #[must_use = "the first values are dropped"]
    pub fn split_to(&mut self, at: usize) -> Self {
        let rest = self.split_off(at);
        std::mem::replace(self, rest)
    }

    /// Splits it into pieces of `len` values. The last may be shorter.
    ///
    /// # Panics
    /// If `len` is zero.
    pub fn into_chunks(mut self, len: usize) -> impl ExactSizeIterator<Item = Self> {
        assert!(len > 0, "a chunk cannot be empty");
        (0..self.len.div_ceil(len)).map(move |_| self.split_to(len.min(self.len)))
    }

    /// Undoes [`split_off`](Self::split_off).
    ///
    /// # Errors
    /// Gives `rest` back, unless it starts where this buffer ends, in the same memory.
    pub fn unsplit(&mut self, rest: Self) -> Result<(), Self> {
        let Some(total) = self.len.checked_add(rest.len) else { return Err(rest) };
        self.piece.unsplit(rest.piece).map_err(|piece| Self::new(piece, rest.len))?;
        self.len = total;
        Ok(())
    }

    /// Gives up writing, so that the values can go to many peers at once.
    pub fn freeze(self) -> SharedBuffer<T> {
        SharedBuffer::new(self.piece.freeze(), self.len)
    }
}

impl<T: Plain> SharedBuffer<T> {
    /// # Panics
    /// Unless `frozen` holds `len` values.
    pub(crate) fn new(frozen: Frozen, len: usize) -> Self {
        assert!(holds::<T>(frozen.span(), len));
        Self { frozen, len, element: PhantomData }
    }

    pub(super) fn into_frozen(self) -> Frozen {
        self.frozen
    }

    /// Some of the values. It copies nothing.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let (len, bytes) = select::<T>(range, self.len);
        Self::new(self.frozen.slice(bytes), len)
    }
}

impl<T: Plain> Arena<T> {
    pub(super) fn new(span: Span, len: usize) -> Self {
        Self { span, len, element: PhantomData }
    }

    pub(super) fn span(&self) -> &Span {
        &self.span
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of the range, to expose no more than that.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let (len, bytes) = select::<T>(range, self.len);
        Self::new(self.span.slice(bytes), len)
    }

    /// The offset at which a peer finds `values` in this range, or `None` if they are not all in it.
    pub fn offset_of(&self, values: &[T]) -> Option<usize> {
        let bytes = values.as_ptr().addr().checked_sub(self.span.as_ptr().addr())?;
        let offset = bytes.checked_div(size_of::<T>())?;
        (bytes.is_multiple_of(size_of::<T>()) && offset + values.len() <= self.len)
            .then_some(offset)
    }
}

impl<T: Plain> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the piece holds `len` values and stays borrowed with `self`, and any bytes make a valid `Plain` value.
        unsafe { slice::from_raw_parts(first(self.piece.span()), self.len) }
    }
}

impl<T: Plain> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and a `Plain` value has no padding to leave in the bytes.
        unsafe { slice::from_raw_parts_mut(first(self.piece.span()), self.len) }
    }
}

impl<T: Plain> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the range holds `len` values that nobody writes, and any bytes make a valid `Plain` value.
        unsafe { slice::from_raw_parts(first(self.frozen.span()), self.len) }
    }
}

impl<T: Plain> Clone for SharedBuffer<T> {
    fn clone(&self) -> Self {
        self.slice(..)
    }
}

impl<T: Plain> Clone for Arena<T> {
    fn clone(&self) -> Self {
        self.slice(..)
    }
}

impl<T: Plain + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T: Plain + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T> fmt::Debug for Arena<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<'a, T: Plain> From<&'a Buffer<T>> for View<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer[..].into()
    }
}

impl<'a, T: Plain> From<&'a SharedBuffer<T>> for View<'a> {
    fn from(buffer: &'a SharedBuffer<T>) -> Self {
        buffer[..].into()
    }
}

impl<'a, T: Plain> From<&'a mut Buffer<T>> for ViewMut<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        (&mut buffer[..]).into()
    }
}
