//! What Telpher's own tests need beyond the API.

#![forbid(unsafe_code)]

use futures::future::{BoxFuture, join_all};
#[cfg(feature = "rdma")]
pub use telpher_rdma::{Counts, Hooks, Rules};

use crate::bootstrap::site::Surroundings;
use crate::bootstrap::{local, mesh};
use crate::peer::PeerId;
pub use crate::protocol::Audit;
use crate::transport::delayed::Delayed;
use crate::{Communicator, Config, Result, TransportKind};

/// Connects one rank for each of `configs`, within this process but over the real transports.
///
/// A rank that names no RDMA hooks gets a strict card's default rules, which stop the liveness probe.
///
/// # Errors
/// The first rank's error, if any fails.
pub async fn connect(configs: &[Config]) -> Result<Vec<Communicator>> {
    start(configs.iter().cloned().map(Rank::new)).await.into_iter().collect()
}

/// As [`connect`], with every rank's result.
pub async fn start(ranks: impl IntoIterator<Item = Rank>) -> Vec<Result<Communicator>> {
    start_all(Vec::from_iter(ranks)).await
}

fn start_all(ranks: Vec<Rank>) -> BoxFuture<'static, Vec<Result<Communicator>>> {
    let ranks = local::meetings(ranks.len() as u32).into_iter().zip(ranks);
    let ranks = ranks.map(async |(mut meeting, Rank { config, surroundings })| {
        #[cfg(feature = "rdma")]
        let config = match config.rdma_hooks {
            Some(_) => config,
            None => config.rdma_hooks(Hooks::new(Rules::default())),
        };
        mesh::connect_in(surroundings, &mut meeting, config.resolve()?).await
    });
    Box::pin(join_all(ranks))
}

/// In-process ranks, each of which hears late from the next one on the ring.
///
/// # Errors
/// As [`in_process`](crate::in_process).
pub fn in_process_with_delays(config: &Config, ranks: usize) -> Result<Vec<Communicator>> {
    config.in_process_over(ranks, |me, queues| {
        Box::new(Delayed::new(queues, PeerId((me.0 + 1) % ranks as u32)))
    })
}

/// A rank to be started, and what it is to believe of its machine.
#[derive(Debug)]
pub struct Rank {
    config: Config,
    surroundings: Surroundings,
}

impl Rank {
    /// One that sees this machine as it is.
    pub fn new(config: Config) -> Self {
        Self { config, surroundings: Surroundings::of_this_process() }
    }

    /// Has it take itself to be on the machine with this number.
    pub fn on_machine(mut self, machine: usize) -> Self {
        self.surroundings.site.machine = machine.to_le_bytes().into();
        self
    }

    /// Has it find this RDMA device listed, or none.
    pub fn with_device(mut self, device: Option<&str>) -> Self {
        self.surroundings.rdma_device = device.map(str::to_owned);
        self
    }

    /// Has calls to it fail on these transports. Its own calls work.
    pub fn deaf_on(mut self, transports: &[TransportKind]) -> Self {
        self.surroundings.deaf_on = transports.into();
        self
    }
}

/// Has a listener or a client take the frames that `bytes` spell.
#[cfg(fuzzing)]
pub fn fuzz_frames(bytes: &[u8]) {
    crate::protocol::tests::hostile::frames(bytes);
}

/// Gives `bytes` to every decoder of a handshake.
#[cfg(fuzzing)]
pub fn fuzz_handshake(bytes: &[u8]) {
    crate::bootstrap::hostile::handshake(bytes);
}
