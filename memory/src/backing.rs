//! What keeps the bytes of a [`Span`](crate::Span) allocated and in place.

#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::Block;
use crate::huge_file::HugeFile;

/// Bytes that stay where they are until this is dropped. It makes no reference to them.
#[derive(Debug)]
pub(crate) struct Backing {
    pub bytes: *mut [u8],
    pub is_writable: bool,
    pub keeper: Keeper,
}

#[derive(Debug)]
pub(crate) enum Keeper {
    Block(Block),
    File(HugeFile),
    Value(Parked),
}

/// A boxed value that has lent its bytes. Moving a `Box` would end that loan, so this is a raw pointer.
#[derive(Debug)]
pub(crate) struct Parked(NonNull<dyn Any + Send>, TypeId);

// SAFETY: every keeper is `Send`, and the bytes belong to no thread.
unsafe impl Send for Backing {}
// SAFETY: a shared reference gives only the bytes' address, and never reaches a parked value.
unsafe impl Sync for Backing {}

impl Backing {
    pub fn of_block(mut block: Block) -> Self {
        // Lending a slice keeps peers from ever mapping the block for writing.
        let bytes = ptr::from_mut(block.bytes_mut());
        Self { bytes, is_writable: true, keeper: Keeper::Block(block) }
    }

    pub fn of_file(file: HugeFile) -> Self {
        Self { bytes: file.bytes(), is_writable: true, keeper: Keeper::File(file) }
    }

    /// Parks `value`, and keeps the address that `lend` gives.
    pub fn of_value<V: Send + 'static>(
        value: V,
        is_writable: bool,
        lend: impl FnOnce(&mut V) -> *mut [u8],
    ) -> Self {
        let mut value = NonNull::from(Box::leak(Box::new(value)));
        let parked = Parked(value, TypeId::of::<V>());
        // SAFETY: the value is new, and nothing else touches it until it is dropped or taken out.
        let bytes = lend(unsafe { value.as_mut() });
        Self { bytes, is_writable, keeper: Keeper::Value(parked) }
    }

    pub fn has_value<V: Any>(&self) -> bool {
        matches!(self.keeper, Keeper::Value(Parked(_, kind)) if kind == TypeId::of::<V>())
    }

    /// The value that was parked, if it is a `V`.
    pub fn into_value<V: Any>(self) -> Option<V> {
        let Keeper::Value(parked) = self.keeper else { return None };
        // SAFETY: the pointer came from a `Box`, and `ManuallyDrop` keeps it from being freed twice.
        let value = unsafe { Box::from_raw(ManuallyDrop::new(parked).0.as_ptr()) };
        value.downcast().ok().map(|value| *value)
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a `Box`, and its backing is going, so nothing refers to the bytes.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Keeps a range of memory allocated, for a device that has it registered. It gives no right to the bytes.
#[derive(Debug)]
pub struct Anchor {
    pub(crate) backing: Arc<Backing>,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Anchor {
    /// Where the range is.
    pub fn bytes(&self) -> *mut [u8] {
        let start = self.backing.bytes.cast::<u8>().wrapping_add(self.start);
        ptr::slice_from_raw_parts_mut(start, self.len)
    }

    /// Whether the memory is ever written.
    pub fn is_writable(&self) -> bool {
        self.backing.is_writable
    }
}
