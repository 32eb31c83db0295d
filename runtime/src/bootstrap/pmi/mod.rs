//! The meeting of ranks that `srun --mpi=pmi2` or MPICH's `mpiexec` has started.
//!
//! Rank 0 hosts it. PMI carries only the key and an address, so each rank asks the launcher the same
//! few things whatever the size of the job:
//!
//! 1. Rank 0 opens an abstract socket, and puts a random key, from which its name follows.
//! 2. After a barrier, every rank that can reach that socket takes its seat.

mod client;
mod descriptor;

use std::os::fd::RawFd;

use telpher_proof::{Key, nonce};

use self::client::Client;
use super::door::{Address, Door};
use super::guest::{Guest, Invitation};
use super::rank_0;
use crate::config::Settings;
use crate::config::place::Place;
use crate::{Error, Result};

const SECRET: &str = "tlph-key";

/// Takes this rank's seat, and is then done with the launcher.
pub(super) async fn meet(place: &Place, descriptor: RawFd, settings: &Settings) -> Result<Guest> {
    let socket = descriptor::inherited(descriptor)?;
    let mut pmi = Client::start(socket, place.rank, place.ranks, settings.start_timeout).await?;
    let guest = match place.rank {
        0 => invite(&mut pmi, place, settings).await?,
        _ => answer(&mut pmi, place, settings).await?,
    };
    // `mpiexec` ends the job when a rank exits without having said this. So it is left unsaid on
    // an error, and not left for later, when the program may exit in any way that it likes.
    pmi.finalize().await?;
    Ok(guest)
}

async fn invite(pmi: &mut Client, place: &Place, settings: &Settings) -> Result<Guest> {
    let secret = super::hex(nonce());
    let (key, socket) = key_and_socket(&secret, settings);
    let door = Door::local(&socket).map_err(|cause| Error::system("open the meeting", cause))?;
    let (host, guest) = rank_0::host(place.ranks, Some(key), settings.start_timeout)?;
    host.open(door);
    pmi.put(SECRET, &secret).await?;
    pmi.barrier().await?;
    Ok(guest)
}

async fn answer(pmi: &mut Client, place: &Place, settings: &Settings) -> Result<Guest> {
    pmi.barrier().await?;
    let (key, socket) = key_and_socket(&pmi.get(SECRET).await?, settings);
    let invitation = |address| Invitation {
        rank: place.rank,
        ranks: place.ranks,
        key: Some(key),
        address,
        host: "rank 0",
        patience: settings.start_timeout,
    };
    invitation(Address::Local(socket)).accept_if_open().await.map_err(|cause| Error::Startup {
        cause: format!("rank {} is not on rank 0's machine: {cause}", place.rank),
    })?
}

/// A key that the user has given counts too, for those who do not trust the launcher's channel.
fn key_and_socket(secret: &str, settings: &Settings) -> (Key, String) {
    let shared = Key::from_passphrase(secret.as_bytes());
    let socket = format!("telpher-job-{}", super::hex(shared.prove(&[b"telpher socket"])));
    (settings.key.map_or(shared, |given| given.derive(secret.as_bytes())), socket)
}
