//! What all the handles of one rank, listener or client have in common.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use telpher_memory::Arena;

use crate::api::Ledger;
use crate::config::Settings;
use crate::driver::{Endpoint, Outline, WaitPolicy};
use crate::memory::Pool;
use crate::peer::PeerId;
use crate::protocol::Core;
use crate::{Result, Route};

/// Dropping it closes the rank.
pub(crate) struct Shared {
    pub endpoint: Arc<Endpoint>,
    pub me: PeerId,
    pub pool: Arc<Pool>,
    pub recv_vec_limit: usize,
    /// Set, on all ranks alike and before the first collective, if each of them has to share its core.
    pub is_crowded: OnceLock<()>,
    pub spare_ledgers: Spares<Ledger<'static>>,
    pub spare_stages: Spares<Vec<u8>>,
    pub spare_scratch: Spares<Vec<u8>>,
}

impl Shared {
    /// Starts the task that drives `core`.
    pub fn start(
        mut core: Core,
        pool: Pool,
        settings: &Settings,
        pace: WaitPolicy,
    ) -> Result<Arc<Self>> {
        core.scatter_window_ids(u128::from_le_bytes(telpher_auth::nonce()) as u32);
        Ok(Arc::new(Self {
            me: core.me(),
            endpoint: Endpoint::start(core, pace, settings.hang_report)?,
            pool: Arc::new(pool),
            recv_vec_limit: settings.recv_vec_limit,
            is_crowded: OnceLock::new(),
            spare_ledgers: Spares::default(),
            spare_stages: Spares::default(),
            spare_scratch: Spares::default(),
        }))
    }

    /// The same for a listener or a client. Its peers are not trusted with its pool, so no peer can map
    /// that and no device has it registered.
    pub fn start_service(core: Core, settings: &Settings) -> Result<Arc<Self>> {
        Self::start(
            core,
            Pool::new(Arena::private(), Vec::new()),
            settings,
            WaitPolicy::of_service(),
        )
    }

    /// Waits until the link to `peer` has been made.
    #[inline(never)]
    pub fn link(&self, peer: PeerId) -> Outline<impl Sized, impl Future<Output = Result<Route>>> {
        Outline::new(move || {
            self.endpoint.until(peer, move |core| {
                core.engage(peer);
                core.step_link(peer)
            })
        })
    }

    pub fn hang_report(&self) -> String {
        // What has come since anyone last looked belongs in it.
        self.endpoint.run();
        self.endpoint.with(|core| core.hang_report())
    }

    #[cold]
    pub fn refusal(&self, peer: PeerId) -> Result<()> {
        self.endpoint.with(|core| core.refusal(peer))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.endpoint.let_go();
    }
}

/// Keeps a listener from forgetting one of its connections. The core counts these.
pub(crate) struct ConnectionGuard {
    pub endpoint: Arc<Endpoint>,
    pub peer: PeerId,
    /// Whether a user's handle holds it. Otherwise the handshake does, which may outlive those handles.
    pub is_users: bool,
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let has_failed = self.endpoint.is_unwinding();
        self.endpoint.tidy(|core| {
            if self.is_users {
                core.note_drop(self.peer, has_failed);
            }
            core.let_go(self.peer);
        });
    }
}

/// Allocations that futures have finished with, for the next ones.
#[derive(Default)]
pub(crate) struct Spares<T>(Mutex<Vec<T>>);

impl<T: Default> Spares<T> {
    /// More than a program is likely to use at once.
    const KEPT: usize = 32;

    pub fn take(&self) -> T {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default()
    }

    pub fn give(&self, spare: T) {
        let mut spares = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if spares.len() < Self::KEPT {
            spares.push(spare);
        }
    }
}
