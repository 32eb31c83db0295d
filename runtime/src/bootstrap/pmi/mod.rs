//! The meeting of ranks whose launcher offers PMI or PMIx, as Slurm, MPICH, Open MPI and PRRTE do.
//!
//! Rank 0 runs the server. The launcher carries only the key and an address, so each rank asks the launcher the same few things
//! whatever the size of the job:
//!
//! 1. Rank 0 opens an abstract socket, and puts a random key, from which the socket's name follows.
//! 2. After a barrier, every rank that can reach that socket joins.
//! 3. After another, rank 0 checks for empty slots. Only if there are some does it listen on the network, and put its
//!    addresses.
//! 4. After a third, the other ranks join there.

mod client;
mod pmix;

use std::io;
use std::net::IpAddr;

use async_trait::async_trait;
use telpher_auth::{Key, nonce};

pub(super) use self::client::PmiClient;
pub(super) use self::pmix::PmixClient;
use super::client::{JoinOptions, MeetingClient};
use super::rank_0;
use super::server::MeetingServer;
use super::socket::{self, ListenSocket, ServerAddress};
use crate::network::{self, Network, Reach};
use crate::{Error, Result};

const SECRET: &str = "tlph-key";
const ADDRESSES: &str = "tlph-at";

/// The launcher's store of keys and values.
#[async_trait]
pub(super) trait LauncherStore: Send {
    /// Other ranks can get the value after the next barrier. It is ASCII, without spaces or `=`.
    async fn put(&mut self, name: &'static str, value: &str) -> Result<()>;

    /// A value that rank 0 has put.
    async fn get(&mut self, name: &'static str) -> Result<String>;

    async fn barrier(&mut self) -> Result<()>;

    async fn finalize(&mut self) -> Result<()>;
}

/// Joins the meeting, and is then done with the launcher.
pub(super) async fn meet(
    mut pmi: impl LauncherStore,
    options: JoinOptions,
    network: &Network,
) -> Result<MeetingClient> {
    let client = match options.rank {
        0 => serve(&mut pmi, options, network).await?,
        _ => join(&mut pmi, options, network).await?,
    };
    // `mpiexec` ends the job when a rank exits without having finalized. So an error skips this, and success does it
    // now, since the program may later exit in any way that it likes.
    pmi.finalize().await?;
    Ok(client)
}

async fn serve(
    pmi: &mut dyn LauncherStore,
    mut options: JoinOptions,
    network: &Network,
) -> Result<MeetingClient> {
    let secret = super::hex(nonce());
    let socket = use_secret(&mut options, &secret);
    let listener =
        ListenSocket::local(&socket).map_err(|cause| Error::system("open the meeting", cause))?;
    let (server, client) = rank_0::serve(options, [listener])?;
    pmi.put(SECRET, &secret).await?;
    pmi.barrier().await?;

    pmi.barrier().await?;
    if !server.table.is_full() {
        pmi.put(ADDRESSES, &listen(&server, network)?.join(",")).await?;
    }
    pmi.barrier().await?;
    Ok(client)
}

/// Listens at each address that other machines might reach, and returns those addresses.
fn listen(server: &MeetingServer, network: &Network) -> Result<Vec<String>> {
    let networks = network.listening(Reach::Network).map_err(|cause| {
        Error::startup(format!("rank 0 cannot be met by the ranks on other machines: {cause}"))
    })?;
    let open = |ip: IpAddr| {
        let listener = socket::bind((ip, 0).into())?;
        let address = listener.local_addr()?;
        server.open(ListenSocket::Network(listener));
        Ok(address.to_string())
    };
    // An address that is still tentative cannot be bound, and the others may do.
    let (opened, failed): (Vec<io::Result<_>>, _) =
        networks.iter().map(|network| open(network.addr())).partition(Result::is_ok);
    let addresses = if opened.is_empty() { failed } else { opened };
    let addresses: io::Result<_> = addresses.into_iter().collect();
    addresses.map_err(|cause| Error::system("listen for the ranks on other machines", cause))
}

async fn join(
    pmi: &mut dyn LauncherStore,
    mut options: JoinOptions,
    network: &Network,
) -> Result<MeetingClient> {
    pmi.barrier().await?;
    let socket = use_secret(&mut options, &pmi.get(SECRET).await?);
    let near = options.join_if_open(&ServerAddress::Local(socket)).await.ok().transpose()?;
    pmi.barrier().await?;

    pmi.barrier().await?;
    if let Some(client) = near {
        return Ok(client);
    }
    let addresses: Result<_, _> = pmi.get(ADDRESSES).await?.split(',').map(str::parse).collect();
    let mut addresses = addresses.map_err(|_| client::failure("garbled rank 0's addresses"))?;
    let ours = network.listening(Reach::Network).unwrap_or_default();
    network::order(&mut addresses, &ours, &network.preferred());
    let far = ServerAddress::AnyOf(addresses);
    options.join_if_open(&far).await.map_err(|cause| {
        Error::startup(format!(
            "rank {} cannot reach rank 0 {far}: {cause} (TELPHER_NETWORK names the network that the ranks share)",
            options.rank
        ))
    })?
}

/// Sets the key that follows from rank 0's `secret`, and returns the name of rank 0's socket.
///
/// A key that the user has given counts too, for those who do not trust the launcher's channel.
fn use_secret(options: &mut JoinOptions, secret: &str) -> String {
    let shared = Key::from_passphrase(secret.as_bytes());
    options.key = Some(options.key.map_or(shared, |given| given.derive(secret.as_bytes())));
    format!("telpher-job-{}", super::hex(shared.mac(&[b"telpher socket"])))
}
