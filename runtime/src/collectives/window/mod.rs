//! The state of a window, and its collectives: the fence, and the phase in which each part is lent as a slice.

mod create;
mod frozen;

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use futures::future::try_join_all;
use telpher_datatype::Plain;

pub(crate) use self::frozen::FrozenState;
use super::{Collective, Comm};
use crate::driver::Outline;
use crate::ops::rma::{PartView, WindowPart};
use crate::protocol::{CollectiveKind, Core};
use crate::{Error, Result};

/// The state behind a [`Window`](crate::Window). Dropping it releases every rank's part.
pub(crate) struct WindowState {
    pub comm: Comm,
    /// By rank. An entry is `None` only while the window is being made.
    pub parts: Vec<Option<WindowPart>>,
    /// The same on every rank, and different for each of the communicator's windows.
    serial: u64,
    /// Another rank may have a slice of its own part.
    pub is_lent: bool,
}

/// Why the ranks synchronise. They must agree on this and on the window's serial number.
#[derive(Clone, Copy)]
enum Purpose {
    Fence,
    Lend,
    Return,
    Freeze,
}

impl WindowState {
    /// This rank's part, from byte `base` on.
    #[inline]
    pub fn local<T: Plain>(&self, base: usize) -> PartView<'_, T> {
        let part = self.parts[self.comm.rank()].as_ref().expect("the window has been made");
        PartView::new(&self.comm.shared, part, base)
    }

    pub async fn fence(&self) -> Result<()> {
        let collective = Collective::start(&self.comm, CollectiveKind::Fence)?;
        let result = self.synchronise(&collective, Purpose::Fence, true).await;
        collective.finish(result.map(drop))
    }

    /// Runs `work` on this rank's part between two fences. `base` must be a multiple of the alignment of `T`.
    pub async fn lend<T: Plain, R>(
        this: &mut Arc<Self>,
        base: usize,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        const { assert!(align_of::<T>() <= 4096, "a part is aligned to a page at most") };
        assert!(base.is_multiple_of(align_of::<T>()), "a view is aligned");
        let comm = this.comm.clone();
        let collective = Collective::start(&comm, CollectiveKind::Lend)?;
        let is_only_handle = Self::set_lent(this, true);
        let outcome = match this.synchronise(&collective, Purpose::Lend, is_only_handle).await {
            Ok(Some(rank)) => Ok(Err(Error::WindowInUse { rank })),
            Ok(None) => {
                #[allow(unsafe_code)]
                // SAFETY: every rank has borrowed its only handle exclusively, so it has no operation left that can be
                // polled, and it starts none until it has synchronised with this rank again, below. The operations that
                // the ranks had started have been flushed, and `base` is aligned.
                let output =
                    work(unsafe { this.local::<T>(base).local_memory().as_mut_slice(base) });
                this.synchronise(&collective, Purpose::Return, true).await.map(|_| Ok(output))
            }
            Err(error) => Err(error),
        };
        let outcome = collective.finish(outcome)?;
        Self::set_lent(this, false);
        outcome
    }

    /// Returns whether `this` is the rank's only handle. If not, it does nothing.
    fn set_lent(this: &mut Arc<Self>, is_lent: bool) -> bool {
        Arc::get_mut(this).map(|state| state.is_lent = is_lent).is_some()
    }

    /// Completes the accesses that this rank has started, and then waits for the other ranks. Returns the lowest rank
    /// that was not ready, if any.
    #[inline(never)]
    fn synchronise(
        &self,
        collective: &Collective<'_>,
        purpose: Purpose,
        is_ready: bool,
    ) -> Outline<impl Sized, impl Future<Output = Result<Option<usize>>>> {
        Outline::new(move || async move {
            let targets = self.comm.shared.endpoint.with(Core::unflushed_targets);
            // What a rank outside the communicator has lost is reported on closing, and is no failure of this collective.
            let flush = async |peer| match self.comm.shared.flush(peer).await {
                Err(_) if self.comm.state.group.rank_of(peer).is_none() => Ok(()),
                result => result,
            };
            try_join_all(targets.into_iter().map(flush)).await?;
            // Orders the stores that dropped puts and batches have made to mapped parts.
            fence(Ordering::SeqCst);
            collective.all_ready(self.serial << 2 | purpose as u64, is_ready).await
        })
    }
}

impl Drop for WindowState {
    fn drop(&mut self) {
        self.comm.shared.endpoint.with_unless_forked(|core| {
            self.parts.iter().flatten().for_each(|part| core.release_part(part.peer, part.id));
        });
    }
}
