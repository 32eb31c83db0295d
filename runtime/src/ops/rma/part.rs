//! What the origin knows of the memory that an access goes to.

use std::marker::PhantomData;

use telpher_datatype::Plain;

use super::{MappedPart, UpdateOrder};
use crate::ops::Shared;
use crate::peer::PeerId;
use crate::protocol::{PartPath, WindowId};

/// The data of an access that sends none.
pub(crate) const NO_DATA: &[u8] = &[];

/// The destination of an access that fetches nothing.
#[inline(always)]
pub(crate) fn nowhere() -> &'static mut [u8] {
    &mut []
}

/// One rank's part of a window, or a peer's region.
pub(crate) struct WindowPart {
    /// The owner's rank in the window's communicator.
    pub rank: usize,
    pub peer: PeerId,
    pub id: WindowId,
    /// In bytes.
    pub len: usize,
    pub path: PartPath,
    /// The owner's RDMA device does the atomics.
    pub has_device_atomics: bool,
    /// Only a region can be read-only.
    pub is_writable: bool,
    pub updates: UpdateOrder,
}

impl WindowPart {
    pub fn new(rank: usize, peer: PeerId, id: WindowId, len: usize, path: PartPath) -> Self {
        let updates = UpdateOrder::default();
        Self { rank, peer, id, len, path, has_device_atomics: false, is_writable: true, updates }
    }
}

/// A part as values of `T`. It is the state behind a [`Target`](crate::Target).
pub(crate) struct PartView<'a, T> {
    pub shared: &'a Shared,
    pub part: &'a WindowPart,
    /// The byte of the part at which offset 0 lies. It is aligned for `T`.
    pub base: usize,
    element: PhantomData<T>,
}

impl<'a, T: Plain> PartView<'a, T> {
    #[inline]
    pub fn new(shared: &'a Shared, part: &'a WindowPart, base: usize) -> Self {
        Self { shared, part, base, element: PhantomData }
    }

    /// A copy for a future to hold. If the view is moved in whole, the compiler may copy the future's unused state
    /// along with it, which doubles the time of a short access.
    #[inline(always)]
    pub fn by_fields(self) -> Self {
        Self::new(self.shared, self.part, self.base)
    }

    /// The same part, for code that does not depend on the type of its values and is compiled only once.
    #[inline(always)]
    pub fn untyped(self) -> PartView<'a, u8> {
        PartView::new(self.shared, self.part, self.base)
    }

    /// In values.
    #[inline]
    pub fn len(self) -> usize {
        self.part.len.saturating_sub(self.base).checked_div(size_of::<T>()).unwrap_or(0)
    }

    #[inline(always)]
    pub fn mapped(self) -> Option<MappedPart<'a>> {
        let PartPath::Mapped(memory, open_flag) = &self.part.path else { return None };
        Some(MappedPart { shared: self.shared, memory, open_flag })
    }
}

impl<T> Clone for PartView<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for PartView<'_, T> {}
