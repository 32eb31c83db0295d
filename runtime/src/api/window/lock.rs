//! Advisory locks on a part.

use std::fmt;

use telpher_datatype::Plain;

use super::Target;
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::driver::{Driven, Endpoint, Operation, outline_operations};
use crate::peer::PeerId;
use crate::protocol::{Core, OpId, Recipient, WaiterId, WindowId};

/// A lock on one part of a window, from [`Target::lock`] or [`Target::lock_shared`]. Dropping it
/// unlocks.
#[must_use = "dropping the guard unlocks at once"]
pub struct WindowGuard<'a> {
    endpoint: &'a Endpoint,
    request: Request,
}

impl<'a, T: Plain> Target<'a, T> {
    /// Waits until no other task, of any rank, holds a lock on this part, and keeps them out.
    ///
    /// Locks are advisory: they hold up other locks, and no access. They are granted in the order in
    /// which the requests reach the owner, and are not re-entrant. Those of a rank that closes or dies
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
        self.request(true)
    }

    /// As [`lock`](Self::lock), but any number of tasks can hold shared locks at once. A request waits
    /// behind an earlier one for an exclusive lock, so neither kind starves the other.
    ///
    /// # Errors
    /// As [`lock`](Self::lock), whose cancel safety it shares.
    pub fn lock_shared(self) -> impl Future<Output = Result<WindowGuard<'a>>> + Send {
        self.request(false)
    }

    async fn request(self, is_exclusive: bool) -> Result<WindowGuard<'a>> {
        let (endpoint, peer, window) = (&*self.shared.endpoint, self.part.peer, self.part.id);
        let mut asking =
            Driven::new(endpoint, Request { peer, window, is_exclusive, key: OpId::UNSET });
        (&mut asking).await?;
        Ok(WindowGuard { endpoint, request: asking.operation })
    }
}

#[derive(Clone, Copy)]
struct Request {
    peer: PeerId,
    window: WindowId,
    is_exclusive: bool,
    key: OpId,
}

impl Recipient for Request {}

outline_operations!(Request);

impl Operation for Request {
    type Output = Result<()>;

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        self.key = core.post_lock(self.peer, self.window, self.is_exclusive, waiter.into());
    }

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        core.step_wait(self.key)
    }

    fn cancel(&mut self, core: &mut Core) {
        core.cancel_lock(self.peer, self.window, self.key);
    }
}

impl Drop for WindowGuard<'_> {
    fn drop(&mut self) {
        let Request { peer, window, key, .. } = self.request;
        self.endpoint.tidy(|core| core.unlock(peer, window, key));
    }
}

impl fmt::Debug for WindowGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Request { peer: PeerId(rank), is_exclusive, .. } = self.request;
        f.debug_struct("WindowGuard")
            .field("rank", &rank)
            .field("exclusive", &is_exclusive)
            .finish()
    }
}
