//! What Telpher's own tests need beyond the API.

#![forbid(unsafe_code)]

mod delayed;
mod hooks;
mod meeting;

use futures::future::{BoxFuture, join_all};
use telpher_memory::Allocator;
pub use telpher_rdma::{Counts, Hooks, Rules};

use self::delayed::Delayed;
use self::meeting::LocalMeeting;
use crate::bootstrap::site::LocalMachine;
use crate::bootstrap::{Meeting, in_process, mesh};
use crate::network::Reach;
use crate::peer::PeerId;
pub use crate::protocol::Audit;
use crate::transport::open::{Peers, open};
use crate::{Communicator, Config, Result, TransportKind};

/// Connects one rank for each of `configs`, within this process but over the real transports.
///
/// A rank that names no RDMA hooks gets the default rules of a strict device, which stop the liveness probe.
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
    let ranks = LocalMeeting::of(ranks.len() as u32).zip(ranks);
    Box::pin(join_all(ranks.map(|(meeting, rank)| rank.start(meeting))))
}

/// In-process ranks, each of which gets the frames of the next rank on the ring late.
///
/// # Errors
/// As [`in_process`](crate::in_process).
pub fn in_process_with_delays(config: &Config, ranks: usize) -> Result<Vec<Communicator>> {
    let settings = config.resolve()?;
    let delay = |(me, queues)| Box::new(Delayed::new(queues, PeerId((me + 1) % ranks as u32))) as _;
    let transports = (0u32..).zip(in_process::open(ranks, &settings)?).map(delay).collect();
    Ok(in_process::start(transports, &settings)?.into_iter().map(Communicator::world).collect())
}

/// A rank to be started, and what it is to believe about its machine.
#[derive(Debug)]
pub struct Rank {
    config: Config,
    machine: Option<usize>,
    rdma_device: Option<String>,
    unreachable_on: Vec<TransportKind>,
}

impl Rank {
    /// A rank that sees this machine as it is.
    pub fn new(config: Config) -> Self {
        let rdma_device = LocalMachine::of_this_process().rdma_device;
        Self { config, machine: None, rdma_device, unreachable_on: Vec::new() }
    }

    /// Makes the rank believe that it runs on the machine with this number.
    pub fn on_machine(self, machine: usize) -> Self {
        Self { machine: Some(machine), ..self }
    }

    /// Makes the rank find this RDMA device listed, or none.
    pub fn with_device(self, device: Option<&str>) -> Self {
        Self { rdma_device: device.map(str::to_owned), ..self }
    }

    /// Makes connections to the rank fail on these transports. The rank can still connect to others.
    pub fn unreachable_on(self, transports: &[TransportKind]) -> Self {
        Self { unreachable_on: transports.into(), ..self }
    }

    async fn start(self, mut meeting: LocalMeeting) -> Result<Communicator> {
        let Self { config, machine, rdma_device, unreachable_on } = self;
        let config = match config.rdma_hooks {
            Some(_) => config,
            None => config.rdma_hooks(Hooks::new(Rules::default())),
        };
        let settings = config.resolve()?;
        let mut local = LocalMachine { rdma_device, ..LocalMachine::of_this_process() };
        if let Some(machine) = machine {
            local.site.machine = machine.to_le_bytes().into();
        }
        let (identity, spare_settings) = (meeting.identity(), settings.clone());
        local.address_of = Box::new(move |transport| {
            if !unreachable_on.contains(&transport.kind()) {
                return transport.address();
            }
            // A second instance of the transport is closed at once, so nobody listens at its address.
            let peers = Peers::Ranks(Reach::Loopback);
            let spare = open(transport.kind(), identity, peers, &spare_settings, &Allocator::new());
            spare.expect("the transport has been opened once").address()
        });
        mesh::connect(local, &mut meeting, settings).await.map(Communicator::world)
    }
}

/// Feeds the frames that `bytes` encode to a listener or a client.
#[cfg(fuzzing)]
pub fn fuzz_frames(bytes: &[u8]) {
    crate::protocol::tests::hostile::frames(bytes);
}

/// Gives `bytes` to every decoder of a handshake.
#[cfg(fuzzing)]
pub fn fuzz_handshake(bytes: &[u8]) {
    crate::bootstrap::fuzz::handshake(bytes);
}
