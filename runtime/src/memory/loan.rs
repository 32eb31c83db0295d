//! The memory of a region.

#![allow(unsafe_code)]

use std::ptr;

use telpher_datatype::{Error, Plain, SharedBytes, Signature};
use telpher_memory::Span;

use super::accessible::start;
use super::{Accessible, Arena, Location, Owned, OwnedBuffer, Shape};

/// What can be [exposed](crate::Peer::expose) for reading: any [`OwnedBuffer`], or an [`Arena`].
pub trait Exposable: Send + Sync + 'static + sealed::Lend {}

impl<B: OwnedBuffer> Exposable for B {}
impl<T: Plain> Exposable for Arena<T> {}

mod sealed {
    pub trait Lend {
        fn lend(self) -> super::Loan;

        /// # Panics
        /// If the loan was made from another type.
        fn take_back(loan: super::Loan) -> Self;
    }
}

/// Memory that a peer may read, and perhaps write, with what it takes to give it back to its owner.
#[expect(missing_debug_implementations, reason = "it is public only to a sealed trait")]
pub struct Loan {
    span: Span,
    signature: Signature,
    lender: Lender,
}

enum Lender {
    Reading(Owned),
    Writing(Shape),
    /// An arena of so many values.
    Arena(usize),
}

impl Loan {
    pub(crate) fn for_reading(memory: impl Exposable) -> Self {
        memory.lend()
    }

    /// `buffer` has been erased from an [`OwnedBufferMut`](super::OwnedBufferMut).
    pub(crate) fn for_writing(buffer: Owned) -> Self {
        let (span, shape) = buffer.lend();
        Self { span, signature: shape.signature, lender: Lender::Writing(shape) }
    }

    fn of_buffer(mut buffer: Owned) -> Self {
        let (span, signature) = (buffer.make_span().clone(), buffer.shape().signature);
        Self { span, signature, lender: Lender::Reading(buffer) }
    }

    /// It is lent if the peer may write it.
    pub(crate) fn span(&self) -> &Span {
        &self.span
    }

    pub(crate) fn signature(&self) -> Signature {
        self.signature
    }

    /// Ends it. Every clone of its span must have been dropped, or the owner may get a copy.
    pub(crate) fn end<B: Exposable>(self) -> B {
        B::take_back(self)
    }

    fn into_buffer(self) -> Owned {
        match self.lender {
            Lender::Reading(buffer) => buffer,
            Lender::Writing(shape) => Owned::reclaim(self.span, shape),
            Lender::Arena(_) => unreachable!("it is a buffer"),
        }
    }
}

impl<B: OwnedBuffer> sealed::Lend for B {
    fn lend(self) -> Loan {
        Loan::of_buffer(Owned::new(self))
    }

    fn take_back(loan: Loan) -> Self {
        loan.into_buffer().restore()
    }
}

impl<T: Plain> sealed::Lend for Arena<T> {
    fn lend(self) -> Loan {
        let (span, signature) = (self.span().clone(), Signature::of::<T>());
        Loan { span, signature, lender: Lender::Arena(self.len()) }
    }

    fn take_back(loan: Loan) -> Self {
        let Lender::Arena(len) = loan.lender else { unreachable!("it is an arena") };
        Self::new(loan.span, len)
    }
}

/// The owner or a device may be changing the bytes, so no reference to them is made. A span that is not lent counts as
/// empty for writing, so that every write is out of bounds.
impl Accessible for &Span {
    fn read(&self, location: Location<'_>, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let Location { at, layout } = location;
        let Some(layout) = layout else {
            return start(at, offset, into.len(), self.len()).map(|at| Span::read(self, at, into));
        };
        let bytes = ptr::slice_from_raw_parts(self.as_ptr().cast_const(), self.len());
        // SAFETY: the span keeps its bytes allocated, and `into` is not among them: it is a frame or scratch memory.
        unsafe { SharedBytes::pack_from(bytes, layout, at, offset, into) }
    }

    fn write(&mut self, location: Location<'_>, offset: usize, from: &[u8]) -> Result<(), Error> {
        match location.layout {
            Some(layout) => self.writable_bytes().unpack(layout, location.at, offset, from),
            None if !self.is_lent() => start(location.at, offset, from.len(), 0).map(drop),
            None => start(location.at, offset, from.len(), self.len())
                .map(|at| Span::write(self, at, from)),
        }
    }

    fn writable_bytes(&mut self) -> SharedBytes<'_> {
        let len = if self.is_lent() { self.len() } else { 0 };
        // SAFETY: the span keeps its bytes allocated, and no slice of them exists while it is lent.
        unsafe { SharedBytes::new(ptr::slice_from_raw_parts_mut(self.as_ptr(), len)) }
    }
}
