//! What starting a rank gives: the parts of its world communicator.

use std::sync::Arc;

use telpher_memory::Allocator;

use crate::Result;
use crate::config::Settings;
use crate::driver::WaitPolicy;
use crate::memory::Pool;
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::protocol::{Core, Group};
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
}

/// A list that holds an endpoint's first transport, which leads to the endpoint itself.
pub(super) fn to_itself(me: PeerId, settings: &Settings) -> Vec<Box<dyn Transport>> {
    InProcess::mesh(me.0..me.0 + 1, settings).map(|own| Box::new(own) as _).collect()
}
