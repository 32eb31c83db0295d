//! Buffers that move into an operation.

#![forbid(unsafe_code)]

use std::any::TypeId;
use std::ops::Deref;

use bytes::Bytes;
use telpher_datatype::{Plain, Signature, fits};

use super::heap::Heap;
use super::{Buffer, Pages};

/// What can move into [`send_owned`](crate::Peer::send_owned) or be [exposed](crate::Peer::expose): a
/// `Vec` or a [`Buffer`] of plain data, or [`Bytes`].
pub trait OwnedBuffer: Send + Sync + 'static + sealed::Erase {}

/// An [`OwnedBuffer`] that can also be written, as by [`recv_owned`](crate::Peer::recv_owned): a `Vec` or
/// a [`Buffer`].
pub trait OwnedBufferMut: OwnedBuffer {}

impl<T: Plain> OwnedBuffer for Vec<T> {}
impl<T: Plain> OwnedBuffer for Buffer<T> {}
impl OwnedBuffer for Bytes {}

impl<T: Plain> OwnedBufferMut for Vec<T> {}
impl<T: Plain> OwnedBufferMut for Buffer<T> {}

mod sealed {
    pub trait Erase {
        fn erase(self) -> super::Owned;

        /// # Panics
        /// If it was erased from another type.
        fn restore(owned: super::Owned) -> Self;
    }
}

/// An [`OwnedBuffer`] of any type.
#[expect(missing_debug_implementations, reason = "it is public only to a sealed trait")]
pub struct Owned {
    storage: Storage,
    shape: Shape,
}

enum Storage {
    Heap(Heap),
    Pool(Pages),
    Shared(Bytes),
}

/// What is remembered of a buffer's type.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// The type that it was erased from.
    buffer: fn() -> TypeId,
    pub count: usize,
    bytes: usize,
    pub signature: Signature,
    /// Whether a message of that signature and length is made of whole elements.
    pub fits: fn(Signature, usize) -> bool,
}

impl Shape {
    fn of<T: Plain, B: Deref<Target = [T]> + 'static>(values: &B) -> Self {
        let (count, bytes) = (values.len(), size_of_val::<[T]>(values));
        Self {
            buffer: TypeId::of::<B>,
            count,
            bytes,
            signature: Signature::of::<T>(),
            fits: fits::<T>,
        }
    }
}

impl Owned {
    pub(crate) fn new(buffer: impl OwnedBuffer) -> Self {
        buffer.erase()
    }

    pub(crate) fn restore<B: OwnedBuffer>(self) -> B {
        B::restore(self)
    }

    /// Whether it was erased from a `B`.
    pub(crate) fn is<B: OwnedBuffer>(&self) -> bool {
        (self.shape.buffer)() == TypeId::of::<B>()
    }

    pub(crate) fn shape(&self) -> Shape {
        self.shape
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(heap) => heap.bytes(),
            Storage::Pool(pages) => &pages.block.bytes()[..self.shape.bytes],
            Storage::Shared(bytes) => bytes,
        }
    }

    /// # Panics
    /// Unless it was erased from an [`OwnedBufferMut`].
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(heap) => heap.bytes_mut(),
            Storage::Pool(pages) => &mut pages.block.bytes_mut()[..self.shape.bytes],
            Storage::Shared(_) => unreachable!("shared bytes are never written"),
        }
    }

    pub(crate) fn pages(&self) -> Option<&Pages> {
        match &self.storage {
            Storage::Heap(_) | Storage::Shared(_) => None,
            Storage::Pool(pages) => Some(pages),
        }
    }

    /// # Panics
    /// If it has no [`pages`](Self::pages).
    pub(crate) fn into_pages(self) -> (Pages, Shape) {
        let Storage::Pool(pages) = self.storage else { unreachable!("it is a pool buffer") };
        (pages, self.shape)
    }

    pub(crate) fn from_pages(pages: Pages, shape: Shape) -> Self {
        Self { storage: Storage::Pool(pages), shape }
    }
}

impl<T: Plain> sealed::Erase for Vec<T> {
    fn erase(self) -> Owned {
        Owned { shape: Shape::of(&self), storage: Storage::Heap(Heap::new(self)) }
    }

    fn restore(owned: Owned) -> Self {
        let Storage::Heap(heap) = owned.storage else { unreachable!("it is a vector") };
        heap.into_vec()
    }
}

impl<T: Plain> sealed::Erase for Buffer<T> {
    fn erase(self) -> Owned {
        Owned { shape: Shape::of(&self), storage: Storage::Pool(self.into_pages()) }
    }

    fn restore(owned: Owned) -> Self {
        let (pages, shape) = owned.into_pages();
        Self::new(pages, shape.count)
    }
}

impl sealed::Erase for Bytes {
    fn erase(self) -> Owned {
        Owned { shape: Shape::of(&self), storage: Storage::Shared(self) }
    }

    fn restore(owned: Owned) -> Self {
        let Storage::Shared(bytes) = owned.storage else { unreachable!("it is `Bytes`") };
        bytes
    }
}
