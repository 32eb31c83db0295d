//! The collectives of a window: the fence, and the phase in which a part is lent as a slice.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use telpher_datatype::Plain;

use super::{Parts, Window};
use crate::api::Communicator;
use crate::api::collectives::Collective;
use crate::driver::{Driven, Outline};
use crate::ops::rma::flush::Flush;
use crate::protocol::{CollectiveKind, Core, OpId};
use crate::{Error, Result};

/// What a rank means by a meeting. With the window's serial number, it must be the same on all.
#[derive(Clone, Copy)]
enum Purpose {
    Fence,
    Lend,
    Return,
}

impl<T: Plain> Window<T> {
    /// Waits until every rank has entered the fence, and until the operations that they had dropped or
    /// forgotten, and all that their unfinished batches had taken in, will have no further effect. An
    /// operation that is still being awaited is not covered.
    ///
    /// It is a collective of the window's communicator. An operation that has completed needs no
    /// fence to be visible; the fence is how the other ranks know that it has.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u64>(1).await?;
    /// window.on((world.rank() + 1) % world.size())?.put(0, &[7]).await?;
    /// window.fence().await?;
    ///
    /// let mut from_the_left = [0u64];
    /// window.read(0, &mut from_the_left)?;
    /// assert_eq!(from_the_left, [7]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Communicator::barrier`], and [`Error::Collective`] if a rank is in another collective or
    /// another window's fence. The communicator's later collectives then fail too.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub async fn fence(&self) -> Result<()> {
        let collective = Collective::start(&self.parts.world, CollectiveKind::Fence)?;
        let result = self.parts.settle(&collective, Purpose::Fence, true).await;
        collective.finish(result.map(drop))
    }

    /// Lends this rank's part to `work` as a slice, while every other rank does the same with its own.
    ///
    /// It is a [fence](Self::fence), the work, and another. No access can start in between, because
    /// each rank must call it on its only handle: with no clone, view or batch of the window alive.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut window = world.window::<f64>(1000).await?;
    /// window.lend(|values| values.fill(0.5)).await?;
    /// assert_eq!(window.lend(|values| values.iter().sum::<f64>()).await?, 500.0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WindowInUse`] on every rank if one has another handle, and then the window works as
    /// before. Otherwise as [`fence`](Self::fence).
    ///
    /// # Cancel safety
    /// Not cancel safe. If it is dropped midway or fails, a rank may still have its slice, so
    /// [`on`](Self::on) fails with [`Error::WindowLent`] from then on.
    pub async fn lend<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        const { assert!(align_of::<T>() <= 4096, "a part is aligned to a page at most") };
        let world = self.parts.world.clone();
        let collective = Collective::start(&world, CollectiveKind::Lend)?;
        let is_alone = self.set_lent(true);
        let outcome = match self.parts.settle(&collective, Purpose::Lend, is_alone).await {
            Ok(Some(rank)) => Ok(Err(Error::WindowInUse { rank })),
            Ok(None) => {
                #[allow(unsafe_code)]
                // SAFETY: every rank has borrowed its only handle exclusively, so it has no operation
                // left that can be polled, and it starts none until it has met this one again, below.
                // What they had started has been done, and `base` is aligned.
                let output = work(unsafe { self.local().1.as_mut_slice(self.base) });
                self.parts.settle(&collective, Purpose::Return, true).await.map(|_| Ok(output))
            }
            Err(error) => Err(error),
        };
        let outcome = collective.finish(outcome)?;
        self.set_lent(false);
        outcome
    }

    /// Returns whether this is the rank's only handle. If not, it does nothing.
    fn set_lent(&mut self, is_lent: bool) -> bool {
        Arc::get_mut(&mut self.parts).map(|parts| parts.is_lent = is_lent).is_some()
    }
}

impl Parts {
    /// Completes what this rank has started, and meets the others. Returns the lowest rank that was
    /// not ready, if any.
    #[inline(never)]
    fn settle(
        &self,
        collective: &Collective<'_>,
        purpose: Purpose,
        is_ready: bool,
    ) -> Outline<impl Sized, impl Future<Output = Result<Option<usize>>>> {
        Outline::new(move || async move {
            flush(&self.world).await?;
            collective.agree(self.serial << 2 | purpose as u64, is_ready).await
        })
    }
}

async fn flush(world: &Communicator) -> Result<()> {
    let endpoint = &world.shared.endpoint;
    let flushes = endpoint.with(Core::loose_ends).into_iter();
    let flushes = flushes.map(|peer| Driven::new(endpoint, Flush { peer, key: OpId::UNSET }));
    futures::future::try_join_all(flushes).await?;
    // Of the stores that dropped puts and batches have made to mapped parts.
    fence(Ordering::SeqCst);
    Ok(())
}
