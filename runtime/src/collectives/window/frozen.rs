//! Freezing a window: once every rank has given up its only handle, nothing can write to any part.

use std::sync::Arc;

use telpher_datatype::{Plain, ViewMut};

use super::{Purpose, WindowState};
use crate::collectives::Collective;
use crate::driver::Boxed;
use crate::memory::{Buffer, Exposed};
use crate::ops::rma::{NO_DATA, PartView, WindowPart};
use crate::protocol::{CollectiveKind, PartPath};
use crate::{Error, Result};

/// The state behind a [`FrozenWindow`](crate::FrozenWindow).
pub(crate) struct FrozenState {
    parts: Vec<FrozenPart>,
    /// The byte of every part at which offset 0 lies.
    base: usize,
    /// Its hold keeps the owners from freeing their parts.
    _window: Arc<WindowState>,
}

enum FrozenPart {
    Mapped(Exposed),
    Copied(Buffer<u8>),
}

impl FrozenState {
    pub fn create(mut window: Arc<WindowState>, base: usize) -> Boxed<'static, Result<Self>> {
        Box::pin(async move {
            let comm = window.comm.clone();
            let collective = Collective::start(&comm, CollectiveKind::Freeze)?;
            let is_only_handle = Arc::get_mut(&mut window).is_some();
            let own = window.local::<u8>(0).part.id;
            comm.shared.endpoint.with(|core| core.freeze_part(own));
            let parts = async {
                let busy = window.synchronise(&collective, Purpose::Freeze, is_only_handle).await?;
                if let Some(rank) = busy {
                    return Ok(Err(Error::WindowInUse { rank }));
                }
                let mut parts = Vec::new();
                for part in window.parts.iter().flatten() {
                    parts.push(FrozenPart::of(&window, part).await?);
                }
                // No rank closes while another is still copying its part.
                collective.barrier().await.map(|()| Ok(parts))
            };
            let parts = parts.await;
            Ok(Self { parts: collective.finish(parts)??, base, _window: window })
        })
    }

    pub fn size(&self) -> usize {
        self.parts.len()
    }

    /// # Panics
    /// If `base` is not aligned for `T`.
    #[inline]
    pub fn part<T: Plain>(&self, rank: usize) -> Option<&[T]> {
        let bytes = match self.parts.get(rank)? {
            FrozenPart::Copied(copy) => &copy[..],
            #[allow(unsafe_code)]
            // SAFETY: every rank has given up its only handle and flushed its accesses, so nothing writes the part.
            // Its owner clears it only once this rank has released it, and never if their link ends first.
            FrozenPart::Mapped(memory) => unsafe { memory.as_bytes() },
        };
        Some(telpher_datatype::derived::values_of(bytes.get(self.base..).unwrap_or_default()))
    }
}

impl FrozenPart {
    async fn of(window: &WindowState, part: &WindowPart) -> Result<Self> {
        if let PartPath::Mapped(memory, _) = &part.path {
            return Ok(Self::Mapped(memory.clone()));
        }
        // The pool's pages are aligned for any type that a window can have.
        let (shared, len) = (&window.comm.shared, part.len.next_multiple_of(4096));
        let mut copy = shared.buffer::<u8>(len)?;
        drop(copy.split_off(part.len));
        let (view, mut into) = (PartView::<u8>::new(shared, part, 0), ViewMut::from(&mut copy[..]));
        view.transfer(&view.check_get(&0, &into)?, &NO_DATA, &mut into).await?;
        Ok(Self::Copied(copy))
    }
}
