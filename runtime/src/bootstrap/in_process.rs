//! A job whose ranks are tasks of one process.

use std::sync::Arc;

use telpher_memory::Allocator;

use super::World;
use crate::config::Settings;
use crate::driver::WaitPolicy;
use crate::peer::PeerId;
use crate::transport::Transport;
use crate::transport::directory::Directory;
use crate::transport::in_process::InProcess;
use crate::{Error, Result};

/// Each rank takes a few bytes for every other rank, and a link takes some hundreds. If all pairs talk, this many ranks
/// take several gibibytes.
const MAX_RANKS: u32 = 4096;

/// Each rank's queues to all the others, in rank order.
pub(crate) fn open(ranks: usize, settings: &Settings) -> Result<impl Iterator<Item = InProcess>> {
    let count = u32::try_from(ranks).ok().filter(|count| (1..=MAX_RANKS).contains(count));
    let count = count.ok_or_else(|| Error::Startup {
        cause: format!("one process can hold 1 to {MAX_RANKS} ranks, not {ranks}"),
    })?;
    Ok(InProcess::mesh(0..count, settings))
}

/// Starts a rank on each of `transports`.
pub(crate) fn start(
    transports: Vec<Box<dyn Transport>>,
    settings: &Settings,
) -> Result<Vec<World>> {
    let ranks = transports.len() as u32;
    let hosts: Arc<[u32]> = vec![0; transports.len()].into();
    let start = |(me, transport)| {
        let directory = Directory::local(PeerId(me), ranks);
        let policy = WaitPolicy::SLEEPING;
        World::start(vec![transport], directory, hosts.clone(), Allocator::new(), settings, policy)
    };
    let job: Vec<_> = (0..).zip(transports).map(start).collect::<Result<_>>()?;
    // As between processes, each rank starts with a link to the next.
    while job.iter().fold(false, |any, world| any | world.shared.endpoint.run()) {}
    let name = telpher_auth::nonce();
    job.iter().try_for_each(|world| world.trace(settings, name))?;
    Ok(job)
}
