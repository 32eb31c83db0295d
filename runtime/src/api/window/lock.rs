//! Advisory locks on a part.

use futures::TryFutureExt;
use telpher_datatype::Plain;

use super::{Target, impl_debug};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::ops::rma::HeldLock;

/// A lock on one part of a window, from [`Target::lock`] or [`Target::lock_shared`]. Dropping it unlocks.
#[must_use = "dropping the guard unlocks at once"]
pub struct WindowGuard<'a>(HeldLock<'a>);

impl<'a, T: Plain> Target<'a, T> {
    /// Waits until no other task, of any rank, holds a lock on this part, and keeps them out.
    ///
    /// Locks are advisory: they hold up other locks, but not accesses. They are granted in the order in
    /// which the requests reach the owner, and are not re-entrant. The locks of a rank that closes or dies
    /// are released, whatever state it has left the data in.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u32>(2).await?;
    /// let (target, mut pair) = (window.on(0)?, [0u32; 2]);
    ///
    /// let guard = target.lock().await?;
    /// target.get(0, &mut pair).await?;
    /// target.put(0, &[pair[1], pair[0]]).await?;
    /// drop(guard);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::PeerLost`] or [`Error::PeerClosed`] if the target has gone.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place in the queue, or the lock.
    pub fn lock(self) -> impl Future<Output = Result<WindowGuard<'a>>> + Send {
        self.0.shared.lock(self.0.part, true).map_ok(WindowGuard)
    }

    /// As [`lock`](Self::lock), but any number of tasks can hold shared locks at once. A request waits
    /// behind an earlier one for an exclusive lock, so neither kind starves the other.
    ///
    /// # Errors
    /// As [`lock`](Self::lock), whose cancel safety it shares.
    pub fn lock_shared(self) -> impl Future<Output = Result<WindowGuard<'a>>> + Send {
        self.0.shared.lock(self.0.part, false).map_ok(WindowGuard)
    }
}

impl_debug!([] WindowGuard<'_>, |Self(lock)| WindowGuard { rank: lock.peer.0, exclusive: lock.is_exclusive });
