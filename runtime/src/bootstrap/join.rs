//! How a process becomes a rank of the job that it was started in.

#![forbid(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use async_trait::async_trait;
use telpher_auth::Key;

use super::client::{JoinOptions, MeetingClient, PausedClient};
use super::socket::ServerAddress;
use super::{Meeting, World, by_address, mesh, pmi};
use crate::config::Settings;
use crate::config::placement::{Discovery, Placement};
use crate::config::variables::{Environment, LAUNCHER, LAUNCHER_KEY, MEETING};
use crate::descriptors;
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// Joins the job that this process was started in, or starts a job of one rank if there is none.
pub(crate) async fn join(settings: Settings) -> Result<World> {
    let environment = Environment::of_this_process();
    let Some(placement @ Placement { discovery: Some(discovery), .. }) =
        &Placement::read(&environment)?
    else {
        return mesh::connect(&mut Alone { key: telpher_auth::nonce() }, settings).await;
    };
    let mut client = match ClientState::InUse.swap() {
        ClientState::NotJoined => {
            descriptors::make_room_for(descriptors::for_job(placement.ranks));
            join_meeting(placement, discovery, &environment, &settings).await?
        }
        ClientState::Kept(client) => client.resume(settings.start_timeout)?,
        ClientState::InUse => {
            let cause = "an earlier `init` in this process has failed, or is still running";
            return Err(Error::Startup { cause: cause.into() });
        }
    };
    let world = match mesh::connect(&mut client, settings).await {
        Ok(world) => world,
        Err(error) => return Err(client.explain(error).await),
    };
    ClientState::Kept(client.pause()?).swap();
    if matches!(discovery, Discovery::Launcher(_)) {
        _ = world.shared.endpoint.on_departure.set(ClientState::report_departure);
    }
    Ok(world)
}

async fn join_meeting(
    placement: &Placement,
    discovery: &Discovery,
    environment: &Environment,
    settings: &Settings,
) -> Result<MeetingClient> {
    match discovery {
        Discovery::Launcher(socket) => {
            meet_launcher(placement, socket, environment, settings).await
        }
        &Discovery::Pmi(descriptor) => pmi::meet(placement, descriptor, settings).await,
        // Ranks of one machine that are given both an address and a key may be in network namespaces of their own.
        Discovery::Address { address, is_one_machine: true, .. }
            if !(environment.has(MEETING) && settings.key.is_some()) =>
        {
            by_address::meet_here(placement, address, settings).await
        }
        Discovery::Address { address, is_taken, .. } => {
            by_address::meet(placement, (address, *is_taken), settings).await
        }
    }
}

async fn meet_launcher(
    &Placement { rank, ranks, .. }: &Placement,
    socket: &str,
    environment: &Environment,
    settings: &Settings,
) -> Result<MeetingClient> {
    let cause = format!("{LAUNCHER_KEY} does not hold the key that the launcher put there");
    let passphrase = environment.get(LAUNCHER_KEY).ok_or(Error::Startup { cause })?;
    let options = JoinOptions {
        rank,
        ranks,
        key: Some(Key::from_passphrase(passphrase.as_bytes())),
        job: String::new(),
        addresses: vec![ServerAddress::Local(socket.into())],
        server: "the launcher",
        time_limit: settings.start_timeout,
    };
    options.join_if_open().await.map_err(|cause| Error::Startup {
        cause: format!(
            "the launcher that {LAUNCHER} names cannot be reached: {cause} (has it ended, or is \
             this process in another network namespace?)"
        ),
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
}
