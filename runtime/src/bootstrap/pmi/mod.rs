//! The meeting of ranks that `srun --mpi=pmi2` or MPICH's `mpiexec` has started.
//!
//! Rank 0 runs the server. PMI carries only the key and an address, so each rank asks the launcher the same few things
//! whatever the size of the job:
//!
//! 1. Rank 0 opens an abstract socket, and puts a random key, from which the socket's name follows.
//! 2. After a barrier, every rank that can reach that socket joins.
//! 3. After another, rank 0 checks for empty slots. Only if there are some does it listen on the network, and put its
//!    addresses.
//! 4. After a third, the other ranks join there.

mod client;
mod descriptor;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use telpher_auth::{Key, nonce};

use self::client::PmiClient;
use super::client::{JoinOptions, MeetingClient};
use super::rank_0;
use super::server::MeetingServer;
use super::socket::{ListenSocket, ServerAddress};
use crate::config::Settings;
use crate::config::placement::Placement;
use crate::network::{self, Reach};
use crate::{Error, Result};

const SECRET: &str = "tlph-key";
const ADDRESSES: &str = "tlph-at";

/// Joins the meeting, and is then done with the launcher.
pub(super) async fn meet(
    place: &Placement,
    descriptor: RawFd,
    settings: &Settings,
) -> Result<MeetingClient> {
    let socket = descriptor::inherited(descriptor)?;
    let mut pmi = PmiClient::start(socket, place.rank, place.ranks, settings.start_timeout).await?;
    let client = match place.rank {
        0 => serve(&mut pmi, place, settings).await?,
        _ => join(&mut pmi, place, settings).await?,
    };
    // `mpiexec` ends the job when a rank exits without having finalized. So an error skips this, and success does it
    // now, since the program may later exit in any way that it likes.
    pmi.finalize().await?;
    Ok(client)
}

async fn serve(
    pmi: &mut PmiClient,
    place: &Placement,
    settings: &Settings,
) -> Result<MeetingClient> {
    let secret = super::hex(nonce());
    let (key, socket) = key_and_socket(&secret, settings);
    let listener =
        ListenSocket::local(&socket).map_err(|cause| Error::system("open the meeting", cause))?;
    let (server, client) = rank_0::serve(place, Some(key), settings.start_timeout)?;
    server.open(listener);
    pmi.put(SECRET, &secret).await?;
    pmi.barrier().await?;

    pmi.barrier().await?;
    if !server.table.is_full() {
        pmi.put(ADDRESSES, &listen(&server, settings)?.join(",")).await?;
    }
    pmi.barrier().await?;
    Ok(client)
}

/// Listens at each address that other machines might reach, and returns those addresses.
fn listen(server: &MeetingServer, settings: &Settings) -> Result<Vec<String>> {
    let networks = settings.network.listening(Reach::Network).map_err(|cause| Error::Startup {
        cause: format!("rank 0 cannot be met by the ranks on other machines: {cause}"),
    })?;
    let open = |ip: IpAddr| {
        let (listener, port) = ListenSocket::network((ip, 0).into())?;
        server.open(listener);
        Ok(SocketAddr::new(ip, port).to_string())
    };
    // An address that is still tentative cannot be bound, and the others may do.
    let (opened, failed): (Vec<io::Result<_>>, _) =
        networks.iter().map(|network| open(network.addr())).partition(Result::is_ok);
    let addresses = if opened.is_empty() { failed } else { opened };
    let addresses: io::Result<_> = addresses.into_iter().collect();
    addresses.map_err(|cause| Error::system("listen for the ranks on other machines", cause))
}

async fn join(
    pmi: &mut PmiClient,
    place: &Placement,
    settings: &Settings,
) -> Result<MeetingClient> {
    pmi.barrier().await?;
    let (key, socket) = key_and_socket(&pmi.get(SECRET).await?, settings);
    let options = |address| JoinOptions {
        rank: place.rank,
        ranks: place.ranks,
        key: Some(key),
        job: place.job.clone(),
        addresses: vec![address],
        server: "rank 0",
        time_limit: settings.start_timeout,
    };
    let near = options(ServerAddress::Local(socket)).join_if_open().await.ok().transpose()?;
    pmi.barrier().await?;

    pmi.barrier().await?;
    if let Some(client) = near {
        return Ok(client);
    }
    let addresses: Result<_, _> = pmi.get(ADDRESSES).await?.split(',').map(str::parse).collect();
    let mut addresses = addresses.map_err(|_| client::failure("garbled rank 0's addresses"))?;
    let ours = settings.network.listening(Reach::Network).unwrap_or_default();
    network::order(&mut addresses, &ours, &settings.network.preferred());
    let far = options(ServerAddress::AnyOf(addresses));
    far.join_if_open().await.map_err(|cause| Error::Startup {
        cause: format!(
            "rank {} cannot reach rank 0 {}: {cause} (TELPHER_NETWORK names the network that the \
             ranks share)",
            place.rank, far.addresses[0]
        ),
    })?
}

/// A key that the user has given counts too, for those who do not trust the launcher's channel.
fn key_and_socket(secret: &str, settings: &Settings) -> (Key, String) {
    let shared = Key::from_passphrase(secret.as_bytes());
    let socket = format!("telpher-job-{}", super::hex(shared.mac(&[b"telpher socket"])));
    (settings.key.map_or(shared, |given| given.derive(secret.as_bytes())), socket)
}
