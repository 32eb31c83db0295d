//! What starting a rank gives: the parts of its world communicator.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use telpher_memory::Allocator;

use crate::Result;
use crate::config::Settings;
use crate::driver::WaitPolicy;
use crate::memory::Pool;
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::protocol::{Core, Group};
use crate::trace::TraceFile;
use crate::transport::Transport;
use crate::transport::directory::Directory;
use crate::transport::in_process::InProcess;

/// A running rank, and its view of the job. Dropping it closes the rank.
pub(crate) struct World {
    pub shared: Arc<Shared>,
    pub group: Arc<Group>,
    /// A number for each rank, which is the same for the ranks of one host.
    pub hosts: Arc<[u32]>,
}

impl World {
    /// Starts a rank, which begins to link to the next rank.
    pub(super) fn start(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        hosts: Arc<[u32]>,
        allocator: Allocator,
        settings: &Settings,
        policy: WaitPolicy,
    ) -> Result<Self> {
        let registrars = transports.iter().filter_map(|transport| transport.registrar()).collect();
        let core = Core::new(transports, directory, settings);
        let group = core.world();
        let shared = Shared::start(core, Pool::new(allocator, registrars), settings, policy)?;
        shared.endpoint.start_progress_thread()?;
        Ok(Self { shared, group, hosts })
    }

    /// Starts the rank's trace, if it is to have one. `job` is the same on all ranks, and is no secret.
    pub(super) fn trace(&self, settings: &Settings, job: [u8; 16]) -> Result<()> {
        /// The worlds of one process add to one file, under the name of the first. Each rank counts its own.
        static WORLDS: Mutex<(Option<String>, BTreeMap<u32, u32>)> =
            Mutex::new((None, BTreeMap::new()));
        let Some(path) = &settings.trace else { return Ok(()) };
        let (first, counts) = &mut *WORLDS.lock().unwrap_or_else(PoisonError::into_inner);
        let (job, rank) = (first.get_or_insert_with(|| super::hex(job)), self.shared.me.0);
        let count = counts.entry(rank).or_default();
        let file = TraceFile::open(path, job, rank, std::mem::replace(count, *count + 1))?;
        self.shared.endpoint.start_tracing(file, self.group.size() as u32)
    }
}

/// A list that holds an endpoint's first transport, which leads to the endpoint itself.
pub(super) fn to_itself(me: PeerId, settings: &Settings) -> Vec<Box<dyn Transport>> {
    InProcess::mesh(me.0..me.0 + 1, settings).map(|own| Box::new(own) as _).collect()
}
