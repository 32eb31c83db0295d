//! Hidden methods of the public types, with which tests inspect a rank or put it in a rare state.

use super::Audit;
use crate::protocol::CollectiveKind;
use crate::{Communicator, Config, Error, Listener, Peer, Result};

#[doc(hidden)]
impl Config {
    /// Starts every counter that can wrap just short of wrapping.
    pub fn near_wrap(mut self, near_wrap: bool) -> Self {
        self.near_wrap = near_wrap;
        self
    }

    /// Puts hooks in front of the RDMA device, which enforce a strict device's rules and count its work requests.
    #[cfg(feature = "rdma")]
    pub fn rdma_hooks(mut self, hooks: super::Hooks) -> Self {
        self.rdma_hooks = Some(hooks);
        self
    }
}

#[doc(hidden)]
impl Communicator {
    /// Counts everything that this rank holds.
    pub fn audit(&self) -> Audit {
        self.shared.endpoint.with(|core| core.audit())
    }

    /// Keeps the progress thread from starting. The rank must not have made a window yet.
    pub fn forgo_service_thread(&self) {
        self.shared.endpoint.disable_progress_thread();
    }

    /// Ends this rank as a crash does, whatever its futures are doing.
    pub fn crash(&self) {
        self.shared.endpoint.with(|core| core.abort(&Error::Closed));
    }

    /// Makes collectives assume that every rank shares its core. Call it on all ranks before their first collective.
    pub fn feign_crowding(&self) {
        _ = self.shared.is_crowded.set(());
    }

    /// A [`dup`](Self::dup) in which this rank claims to be on `host`.
    pub async fn dup_as_if_on(&self, host: u32) -> Result<Self> {
        self.derive(CollectiveKind::Dup.into(), 0, 0, host).await
    }
}

#[doc(hidden)]
impl Listener {
    /// Counts everything that the listener holds.
    pub fn audit(&self) -> Audit {
        self.shared.endpoint.with(|core| core.audit())
    }
}

#[doc(hidden)]
impl Peer {
    /// Counts everything that this side holds.
    pub fn audit(&self) -> Audit {
        self.shared.endpoint.with(|core| core.audit())
    }

    /// Ends this side, with all its links, as a crash does.
    pub fn crash(&self) {
        self.shared.endpoint.with(|core| core.abort(&Error::Closed));
    }

    /// Sends any frame at all. Returns `false` if the link has no room.
    pub fn send_frame(&self, header: [u64; 3], body: &[u8]) -> bool {
        self.shared.endpoint.with(|core| core.send_frame(self.id, header, body))
    }

    /// Whether this rank can read the peer's heap, and so fetch an owned `Vec` or a buffered message while the peer
    /// is busy.
    ///
    /// That takes a shared-memory link, and a permission that a container may withhold. It is `false` until the pair
    /// has [connected](Self::route).
    pub fn is_memory_readable(&self) -> bool {
        self.shared.endpoint.with(|core| core.can_read_heap(self.id))
    }
}
