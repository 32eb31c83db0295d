use std::hint::black_box;
use std::marker::PhantomData;
use std::ptr;

use super::{Selection, View, ViewMut};
use crate::{Datatype, Error, Plain, Reduction};

/// Bytes that others may change at any time, such as a mapping shared with another process or a device.
///
/// No reference to the bytes is ever made, and the kernels that touch them are called through opaque pointers, so the
/// compiler assumes nothing about them. Their values never decide an address or a length. So a race gives old bytes,
/// new bytes or a mixture. Nothing here is atomic: concurrent reductions need a lock.
///
/// A layout's `origin` is in bytes. Each method fails, without touching the bytes, where making and using a view would
/// fail. The exception is overlap: a layout may come from an untrusted peer, so a wide layout whose parts interleave is
/// not searched for it. A byte that such a layout covers twice gets an unspecified value.
#[derive(Clone, Copy, Debug)]
pub struct SharedBytes<'a> {
    bytes: *mut [u8],
    memory: PhantomData<&'a ()>,
}

// Each fails as a view does, which the type's own documentation says.
#[expect(clippy::missing_errors_doc)]
impl SharedBytes<'_> {
    /// # Safety
    /// For the lifetime, `bytes` can be read and written, are initialised, and are not covered by a reference while a
    /// method runs.
    #[inline]
    pub unsafe fn new(bytes: *mut [u8]) -> Self {
        Self { bytes, memory: PhantomData }
    }

    /// Fills `out` with what `layout` selects, from the packed offset `offset` on.
    pub fn pack(
        self,
        layout: &Datatype,
        origin: usize,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let (selection, _) =
            Selection::checked(layout, self.bytes.cast::<u8>(), self.bytes.len(), origin)?;
        selection.check_segment(offset, out.len())?;
        // SAFETY: the selection is within the bytes. The view only packs, which makes no reference to them, so they may
        // change.
        let view = unsafe { View::new(selection) };
        opaque(&mut || view.pack(offset, out));
        Ok(())
    }

    /// As [`pack`](Self::pack), from bytes that may be read-only, or that their owner may be changing through a slice.
    ///
    /// # Safety
    /// `bytes` can be read, are initialised, and do not overlap `out`.
    pub unsafe fn pack_from(
        bytes: *const [u8],
        layout: &Datatype,
        origin: usize,
        offset: usize,
        out: &mut [u8],
    ) -> Result<(), Error> {
        // Packing only reads.
        let bytes = SharedBytes { bytes: bytes.cast_mut(), memory: PhantomData };
        bytes.pack(layout, origin, offset, out)
    }

    /// Stores `bytes` in what `layout` selects, from the packed offset `offset` on.
    pub fn unpack(
        self,
        layout: &Datatype,
        origin: usize,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let mut view = self.view_mut(layout, origin)?;
        opaque(&mut || view.try_unpack(offset, bytes))
    }

    /// Reduces the whole elements in `bytes` into what `layout` selects, from the packed offset `offset` on.
    pub fn reduce_into(
        self,
        layout: &Datatype,
        origin: usize,
        offset: usize,
        reduction: Reduction,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let size = reduction.operand().size();
        if !offset.is_multiple_of(size) || !bytes.len().is_multiple_of(size) {
            return Err(Error::PartialElement { size });
        }
        let mut reducer = self.view_mut(layout, origin)?.reducer(reduction)?;
        opaque(&mut || reducer.reduce(offset, bytes))
    }

    /// Reduces the whole elements in `bytes` into the consecutive ones from `at` on.
    #[inline(always)]
    pub fn reduce(self, at: usize, reduction: Reduction, bytes: &[u8]) -> Result<(), Error> {
        let (len, total) = (bytes.len(), self.bytes.len());
        if at > total || len > total - at {
            return Err(Error::PastEnd { offset: at, len, total });
        }
        // SAFETY: the range is within the bytes, which no reference covers, so `bytes` lies elsewhere.
        unsafe { reduction.apply_opaque(self.bytes.cast::<u8>().add(at), bytes) }
    }

    fn view_mut(&self, layout: &Datatype, origin: usize) -> Result<ViewMut<'_>, Error> {
        let (selection, validity) =
            Selection::checked(layout, self.bytes.cast::<u8>(), self.bytes.len(), origin)?;
        layout.plan().check_disjoint_if_cheap()?;
        // SAFETY: the selection is within the bytes. The view only unpacks or reduces, which for `u8` makes no
        // reference to them. So it needs no exclusive access, and may cover a byte twice.
        Ok(unsafe { ViewMut::new::<u8>(selection, validity) })
    }
}

impl<'a> From<&'a mut [u8]> for SharedBytes<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the reference is given up for the lifetime.
        unsafe { Self::new(bytes) }
    }
}

/// Calls `kernel` through an opaque pointer, so that the compiler cannot merge its loads and stores with the caller's.
fn opaque<R>(kernel: &mut dyn FnMut() -> R) -> R {
    black_box(kernel)()
}

impl Datatype {
    /// Makes the checks of [`view_at`](Self::view_at), or with `is_written` of [`view_mut_at`](Self::view_mut_at), for
    /// a buffer of `len` values that is somewhere else.
    ///
    /// # Errors
    /// As for those methods, and [`Error::Overflow`] if no buffer can be that long.
    #[doc(hidden)]
    pub fn check_view<T: Plain>(
        &self,
        len: usize,
        origin: usize,
        is_written: bool,
    ) -> Result<(), Error> {
        std::alloc::Layout::array::<T>(len).map_err(|_| Error::Overflow)?;
        Selection::checked(self, ptr::dangling_mut::<T>(), len, origin)?;
        if is_written { self.plan().check_disjoint() } else { Ok(()) }
    }
}
