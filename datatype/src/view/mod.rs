//! A layout joined to a buffer. Every check that makes the kernels safe is made here, when the view is created.
#![allow(unsafe_code)]

mod destination;
mod disjoint;
#[cfg(feature = "ndarray")]
mod ndarray;
mod reducer;
mod shared;
mod source;

use std::any::TypeId;
use std::borrow::Cow;
use std::fmt;

pub use destination::ViewMut;
pub use disjoint::Disjoint;
pub use reducer::Reducer;
pub use shared::SharedBytes;
pub use source::View;

use crate::element::{Schema, Validity};
use crate::plan::{Part, Visit};
use crate::{Datatype, Element, Error, Isa, Signature};

/// What [`View`] and [`ViewMut`] have in common: bytes of one buffer, which are initialised and outlive the view.
#[derive(Clone)]
struct Selection {
    /// The first byte if `dense`. Otherwise the layout's origin, which is at the start of an element.
    base: *mut u8,
    /// The packed length. It is less than the layout's size if that is [`Schema::slice`].
    len: usize,
    signature: Signature,
    /// Whether the packed bytes are the `len` at `base`.
    dense: bool,
    /// The instruction set that the user has chosen, if any.
    isa: Option<Isa>,
    /// Absent only for a whole slice of plain data. A schema's layout is borrowed: releasing a clone is an atomic
    /// operation, which after a send waits until the frame's stores have drained.
    layout: Option<Cow<'static, Datatype>>,
}

impl Selection {
    /// All the fields of `len` elements.
    #[inline]
    fn slice<T: Element>(base: *mut T, len: usize) -> Self {
        let (base, signature) = (base.cast(), Signature::of::<T>());
        if T::PLAIN {
            let len = len * size_of::<T>();
            return Self { base, len, signature, dense: true, isa: None, layout: None };
        }
        let Schema { one, slice, .. } = Schema::of::<T>();
        Self { signature, ..Self::new(base, len * one.size(), Cow::Borrowed(slice)) }
    }

    /// What `layout` selects in `len` elements, from the one at `origin`.
    #[inline]
    fn checked<T: Element>(
        layout: &Datatype,
        base: *mut T,
        len: usize,
        origin: usize,
    ) -> Result<(Self, Validity), Error> {
        let (len, origin) = (len * size_of::<T>(), origin as i128 * size_of::<T>() as i128);
        let start = origin + layout.true_lower_bound() as i128;
        let end = start + layout.true_extent() as i128;
        if layout.size() == 0 {
            return Ok((Self::new(base.cast(), 0, Cow::Owned(layout.clone())), Validity::AnyBytes));
        } else if start < 0 || end > len as i128 {
            return Err(Error::OutOfBounds { start, end, len });
        }

        let (plan, elements) = (layout.plan(), Signature::of::<T>());
        let (agree, mixed) = (plan.signature.agrees(elements), elements.is_mixed());
        if !agree && !mixed && !plan.signature.is_mixed() {
            return Err(Error::Mismatch { layout: plan.signature, used_with: elements });
        }
        // Equal mixed signatures are not enough, since the same primitives may lie at other offsets.
        let validity = if T::PLAIN && agree && !(mixed && plan.signature.is_mixed()) {
            Validity::AnyBytes
        } else {
            plan.validity(TypeId::of::<T>(), &|| Schema::of::<T>().check_layout(layout))?
        };
        // The origin itself may be outside the buffer, though no byte of the layout is.
        let origin = base.cast::<u8>().wrapping_add(origin as usize);
        Ok((Self::new(origin, layout.size(), Cow::Owned(layout.clone())), validity))
    }

    #[inline]
    fn new(origin: *mut u8, len: usize, layout: Cow<'static, Datatype>) -> Self {
        let plan = layout.plan();
        let dense = plan.root.body.node.is_none() || len == 0;
        let base = if dense && len > 0 { origin.wrapping_offset(plan.root.at) } else { origin };
        Self { base, len, signature: plan.signature, dense, isa: None, layout: Some(layout) }
    }

    /// What `layout` selects in the `T`s that make up this selection. Returns `None` unless it is consecutive `T`s.
    fn select<T: Element>(&self, layout: &Datatype) -> Option<Result<(Self, Validity), Error>> {
        let Schema { one, slice, .. } = Schema::of::<T>();
        let count = self.len.checked_div(one.size()).unwrap_or(0);
        let first = if T::PLAIN || self.len == 0 {
            // A dense selection has no `bool` that could be written, so its bytes serve as any plain type.
            let is_whole = self.dense && count * one.size() == self.len;
            (is_whole && (self.len == 0 || self.signature.agrees(Signature::of::<T>())))
                .then_some(self.base)?
        } else {
            // Only `slice` gives a selection this layout. A dense one starts at the first field, after any padding.
            let plan = self.layout.as_ref().map(|it| it.plan());
            let plan = plan.filter(|&plan| std::ptr::eq(plan, slice.plan()))?;
            self.base.wrapping_offset(if self.dense { -plan.root.at } else { 0 })
        };
        Some(Self::checked(layout, first.cast::<T>(), count, 0))
    }

    /// The plan, unless the bytes are dense.
    #[inline]
    fn plan(&self) -> Option<&Part> {
        self.layout.as_ref().filter(|_| !self.dense).map(|layout| &layout.plan().root)
    }

    /// Visits `len` packed bytes from `offset` on, at offsets from `base`. The range must be within the selection.
    fn walk(&self, offset: usize, len: usize, visitor: &mut impl Visit) {
        self.plan().unwrap_or(&Part::run(0, self.len)).walk(offset, len, visitor);
    }

    #[inline]
    fn check_segment(&self, offset: usize, len: usize) -> Result<(), Error> {
        if offset > self.len || len > self.len - offset {
            Err(Error::PastEnd { offset, len, total: self.len })
        } else {
            Ok(())
        }
    }

    /// Copies `len` packed bytes from `offset` on, out of the buffer if `PACK`, and else into it.
    ///
    /// # Safety
    /// The buffer may be read (if `PACK`) or written (if not). `packed` is valid for the opposite access, for `len`
    /// bytes that do not overlap the buffer.
    #[inline]
    #[track_caller]
    unsafe fn copy<const PACK: bool>(&self, offset: usize, packed: *mut u8, len: usize) {
        if let Err(error) = self.check_segment(offset, len) {
            past_end(error);
        }
        // SAFETY: the segment is within the selection, and that is within the buffer.
        unsafe {
            match self.plan() {
                Some(plan) => {
                    let isa = self.isa.unwrap_or_else(Isa::detect);
                    crate::copy::copy::<PACK>(plan, self.base, offset, packed, len, isa)
                }
                None if PACK => packed.copy_from_nonoverlapping(self.base.add(offset), len),
                None => packed.copy_to_nonoverlapping(self.base.add(offset), len),
            }
        }
    }

    fn print(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct(name);
        fields.field("len", &self.len).field("signature", &self.signature);
        if let Some(layout) = &self.layout {
            fields.field("layout", layout);
        }
        fields.finish_non_exhaustive()
    }
}

#[cold]
#[track_caller]
fn past_end(error: Error) -> ! {
    panic!("{error}")
}
