//! Hidden methods of the public types, with which tests inspect a rank or put it in a rare state.

use telpher_datatype::Plain;

use super::Audit;
use crate::protocol::CollectiveKind;
use crate::{Batch, Communicator, Config, Error, Listener, Peer, Result};

#[doc(hidden)]
impl Config {
    /// Starts every counter that can wrap just short of wrapping.
    pub fn near_wrap(mut self, near_wrap: bool) -> Self {
        self.near_wrap = near_wrap;
        self
    }

    /// Puts hooks in front of the RDMA device, which enforce a strict device's rules and count its work requests.
    pub fn rdma_hooks(mut self, hooks: super::Hooks) -> Self {
        self.rdma_hooks = Some(hooks);
        self
    }
}

#[doc(hidden)]
impl Communicator {
    /// Counts everything that this rank holds.
    pub fn audit(&self) -> Audit {
        self.comm.shared.endpoint.with(|core| Audit::of(core))
    }

    /// Keeps the progress thread from starting. The rank must not have made a window yet.
    pub fn disable_progress_thread(&self) {
        self.comm.shared.endpoint.disable_progress_thread();
    }

    /// Ends this rank as a crash does, whatever its futures are doing.
    pub fn crash(&self) {
        self.comm.shared.endpoint.with(|core| core.abort(&Error::Closed));
    }

    /// Makes collectives assume that every rank shares its core. Call it on all ranks before their first collective.
    pub fn force_oversubscribed(&self) {
        _ = self.comm.shared.is_oversubscribed.set(());
    }

    /// A [`dup`](Self::dup) in which this rank claims to be on `host`.
    pub async fn dup_as_if_on(&self, host: u32) -> Result<Self> {
        Ok(Self { comm: self.comm.split(CollectiveKind::Dup, 0, 0, host).await? })
    }
}

#[doc(hidden)]
impl Listener {
    /// Counts everything that the listener holds.
    pub fn audit(&self) -> Audit {
        self.shared.endpoint.with(|core| Audit::of(core))
    }

    /// Starts the progress thread now, as the first busy connection otherwise does, and waits until its task is idle.
    /// Until then the task may hold descriptors of its own.
    pub async fn start_progress_thread(&self) {
        self.shared.endpoint.start_progress_thread().expect("the progress thread starts");
        while !self.shared.endpoint.is_progress_task_idle() {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    }
}

#[doc(hidden)]
impl Peer {
    /// Counts everything that this side holds.
    pub fn audit(&self) -> Audit {
        self.channel.shared.endpoint.with(|core| Audit::of(core))
    }

    /// Ends this side, with all its links, as a crash does.
    pub fn crash(&self) {
        self.channel.shared.endpoint.with(|core| core.abort(&Error::Closed));
    }

    /// Sends any frame at all. Returns `false` if the link has no room.
    pub fn send_frame(&self, header: [u64; 3], body: &[u8]) -> bool {
        self.channel
            .shared
            .endpoint
            .with(|core| Audit::send_frame(core, self.channel.peer, header, body))
    }

    /// Whether this rank can read the peer's heap, and so fetch an owned `Vec` or a buffered message while the peer
    /// is busy.
    ///
    /// That takes a shared-memory link, and a permission that a container may withhold. It is `false` until the pair
    /// has [connected](Self::route).
    pub fn is_memory_readable(&self) -> bool {
        self.channel.shared.endpoint.with(|core| Audit::can_read_heap(core, self.channel.peer))
    }
}

#[doc(hidden)]
impl<T: Plain> Batch<T> {
    /// Makes the batch queue its operations on mapped parts too, as it does once it has found an accumulate lock taken.
    pub fn as_if_contended(mut self) -> Self {
        for view in (0..).map_while(|rank| self.window.view_of(rank)) {
            self.operations.queues.open(view);
        }
        self
    }
}
