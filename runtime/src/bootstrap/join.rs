//! How a process becomes a rank of the job that it was started in.

use std::sync::{Mutex, PoisonError};

use async_trait::async_trait;
use rustix::process::{PTracer, getppid, set_ptracer};
use telpher_auth::Key;

use super::client::{JoinOptions, MeetingClient, PausedClient};
use super::pmi::{PmiClient, PmixClient};
use super::site::LocalMachine;
use super::socket::{self, ServerAddress};
use super::wire::MeetingRequest;
use super::{Meeting, World, by_address, mesh, pmi};
use crate::config::Settings;
use crate::config::placement::{Discovery, Placement};
use crate::config::variables::{Environment, LAUNCHER, LAUNCHER_KEY, MEETING};
use crate::descriptors;
use crate::network::Network;
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// Joins the job that this process was started in, or starts a job of one rank if there is none.
pub(crate) async fn join(settings: Settings) -> Result<World> {
    let (environment, here) = (Environment::of_this_process(), LocalMachine::of_this_process());
    let Some(Placement { rank, ranks, discovery: Some(discovery), job }) =
        Placement::read(&environment)?
    else {
        return mesh::connect(here, &mut Alone { key: telpher_auth::nonce() }, settings).await;
    };
    let Settings { key, start_timeout: time_limit, .. } = settings;
    let mut client = match ClientState::InUse.swap() {
        ClientState::NotJoined => {
            descriptors::make_room_for(descriptors::for_job(ranks));
            let options = JoinOptions { rank, ranks, key, job, server: "rank 0", time_limit };
            let client = meet(options, &discovery, &environment, &settings.network).await?;
            if client.identity().ranks > 1 {
                let_ranks_read_memory(&discovery, &client);
            }
            client
        }
        ClientState::Kept(client) => client.resume(time_limit)?,
        ClientState::InUse => {
            let cause = "an earlier `init` in this process has failed, or is still running";
            return Err(Error::startup(cause));
        }
    };
    let world = match mesh::connect(here, &mut client, settings).await {
        Ok(world) => world,
        Err(error) => return Err(client.explain(error).await),
    };
    ClientState::Kept(client.pause()?).swap();
    if matches!(discovery, Discovery::Launcher(_)) {
        _ = world.shared.endpoint.on_departure.set(ClientState::report_departure);
        _ = world.shared.endpoint.on_shrink.set(ClientState::report_shrink);
    }
    Ok(world)
}

/// Yama lets a process read only its own descendants' memory. A rank extends that to the descendants of whatever started
/// it: Telpher's launcher, or its parent, such as `slurmstepd`.
fn let_ranks_read_memory(discovery: &Discovery, client: &MeetingClient) {
    let starter = match discovery {
        Discovery::Launcher(_) => socket::peer_process(&client.socket),
        Discovery::Pmi(_) | Discovery::Pmix | Discovery::Address { .. } => getppid(),
    };
    // It fails on a kernel without Yama, which does not need it.
    _ = starter.map(|pid| set_ptracer(PTracer::ProcessID(pid)));
}

async fn meet(
    options: JoinOptions,
    discovery: &Discovery,
    environment: &Environment,
    network: &Network,
) -> Result<MeetingClient> {
    // Ranks of one machine that are given both an address and a key may be in network namespaces of their own.
    let needs_tcp = environment.has(MEETING) && options.key.is_some();
    match discovery {
        Discovery::Launcher(socket) => meet_launcher(options, socket, environment).await,
        &Discovery::Pmi(descriptor) => {
            pmi::meet(PmiClient::start(descriptor, &options).await?, options, network).await
        }
        Discovery::Pmix => {
            let (pmix, rank, ranks) = PmixClient::start(options.time_limit).await?;
            if ranks != options.ranks {
                descriptors::make_room_for(descriptors::for_job(ranks));
            }
            pmi::meet(pmix, JoinOptions { rank, ranks, ..options }, network).await
        }
        Discovery::Address { address, is_one_machine: true, .. } if !needs_tcp => {
            by_address::meet_here(options, address).await
        }
        Discovery::Address { address, is_taken, .. } => {
            by_address::meet(options, address, *is_taken).await
        }
    }
}

async fn meet_launcher(
    options: JoinOptions,
    socket: &str,
    environment: &Environment,
) -> Result<MeetingClient> {
    let cause = format!("{LAUNCHER_KEY} does not hold the key that the launcher put there");
    let passphrase = environment.get(LAUNCHER_KEY).ok_or(Error::Startup { cause })?;
    let key = Some(Key::from_passphrase(passphrase.as_bytes()));
    let options = JoinOptions { key, job: String::new(), server: "the launcher", ..options };
    options.join_if_open(&ServerAddress::Local(socket.into())).await.map_err(|cause| {
        Error::startup(format!(
            "the launcher that {LAUNCHER} names cannot be reached: {cause} (has it ended, or is \
             this process in another network namespace?)"
        ))
    })?
}

/// The meeting of a job that has one rank.
struct Alone {
    key: [u8; 16],
}

#[async_trait]
impl Meeting for Alone {
    fn identity(&self) -> Identity {
        Identity { me: PeerId(0), ranks: 1, key: self.key }
    }

    async fn exchange(&mut self, contribution: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        Ok(vec![contribution])
    }
}

/// This process's connection to its job's meeting. The server gives out each slot once, so that a rank's child process
/// cannot pass for the rank. The connection is therefore kept for the next `init`.
enum ClientState {
    NotJoined,
    InUse,
    Kept(PausedClient),
}

static CLIENT: Mutex<ClientState> = Mutex::new(ClientState::NotJoined);

impl ClientState {
    /// Makes this the process's state, and returns the previous state.
    fn swap(self) -> Self {
        std::mem::replace(&mut CLIENT.lock().unwrap_or_else(PoisonError::into_inner), self)
    }

    fn report_departure(peer: PeerId) {
        if let Self::Kept(client) = &mut *CLIENT.lock().unwrap_or_else(PoisonError::into_inner) {
            client.report_departure(peer.0);
        }
    }

    fn report_shrink(without: Vec<u32>) {
        if let Self::Kept(client) = &*CLIENT.lock().unwrap_or_else(PoisonError::into_inner) {
            client.report(&MeetingRequest::Shrunk { without });
        }
    }
}
