//! Starting a listener.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};

use telpher_auth::nonce;
use telpher_memory::Arena;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::same_user::Guard;
use super::{Reception, to_itself};
use crate::bootstrap::door::Door;
use crate::bootstrap::site::Surroundings;
use crate::config::{Settings, variables};
use crate::descriptors::make_room_for;
use crate::protocol::{Core, LISTENER};
use crate::transport::Identity;
use crate::transport::directory::{Column, Directory};
use crate::transport::open::{KINDS, Peers, cause_of, open};
use crate::warning::{unused_device, warn};
use crate::{Config, Error, Listener, Result, TransportKind};

/// Takes connections at a TCP address, such as `"0.0.0.0:4000"`. No launcher is needed.
///
/// Without a [key](Config::key) it must be on loopback and serves only its own user, unless it is told to
/// [let anyone in](Config::keyless). It raises the soft limit on open files to fit its clients. See
/// [`Listener`] for an example, and [`connect`](crate::connect) for the client's side.
///
/// # Errors
/// [`Error::System`] if the address cannot be resolved or is in use. [`Error::Setting`] if there is no key,
/// or for a bad `TELPHER_*` variable. [`Error::Transport`] if a transport is named and unusable.
///
/// # Cancel safety
/// It waits only for a name to be resolved, and has started nothing by then.
pub async fn listen(address: impl ToSocketAddrs) -> Result<Listener> {
    Config::new().listen(address).await
}

impl Config {
    /// As [`listen`](crate::listen), with these settings.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let config = telpher::Config::new().key("a long random secret");
    /// let listener = config.listen("127.0.0.1:0").await?;
    ///
    /// assert!(config.connect(listener.address()).await.is_ok());
    /// assert!(telpher::connect(listener.address()).await.is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`listen`](crate::listen), whose cancel safety it shares.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let settings = self.resolve()?;
        listen_at_first(lookup_host(address).await.map_err(unresolved)?.collect(), &settings)
    }
}

fn unresolved(cause: io::Error) -> Error {
    Error::system("resolve the address to listen at", cause)
}

/// Listens at the first of `addresses` that can be bound.
fn listen_at_first(addresses: Vec<SocketAddr>, settings: &Settings) -> Result<Listener> {
    let mut failure = unresolved(ErrorKind::NotFound.into());
    for address in addresses {
        if !is_loopback(address) && settings.key.is_none() && !settings.is_keyless {
            let expected = format!(
                "anyone who can reach {address} could connect, so set a key, or else {}=yes",
                variables::KEYLESS.name
            );
            return Err(Error::Setting { name: variables::KEY, value: String::new(), expected });
        }
        match Door::bind(address).and_then(|socket| Ok((socket.local_addr()?, socket))) {
            Ok((address, socket)) => return start(socket, address, settings),
            Err(cause) => failure = Error::system(format!("listen at {address}"), cause),
        }
    }
    Err(failure)
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn start(socket: TcpListener, address: SocketAddr, settings: &Settings) -> Result<Listener> {
    make_room_for((settings.max_connections + settings.max_handshakes) as u64);
    let guard = (settings.key.is_none() && !settings.is_keyless).then(Guard::new).transpose();
    let guard = guard.map_err(|cause| Error::system("open a Unix socket", cause))?;
    // Nobody has this key. Each client gets a ticket instead.
    let identity =
        Identity { me: LISTENER, ranks: settings.max_connections as u32 + 1, key: nonce() };
    let peers = Peers::Connections(settings.max_connections);
    let (mut transports, mut columns) = (to_itself(LISTENER, settings), Vec::new());
    let ways = KINDS.map(|kind| {
        let opened = match settings.transport {
            Some(named) if named != kind => Err(format!("the transport is set to {named}")),
            None if kind == TransportKind::Rdma && is_loopback(address) => {
                Err("it is not opened for an address on loopback".to_owned())
            }
            _ => open(kind, identity, peers, settings, &Arena::private()).map_err(cause_of),
        };
        let own = opened.as_ref().map(|_| transports.len()).map_err(String::clone);
        columns.push(Column::new(kind, own, []));
        opened.map(|transport| transports.push_mut(transport).address())
    });
    if let Some(transport) = settings.transport {
        let way = KINDS.iter().position(|&kind| kind == transport).map(|index| ways[index].clone());
        let way = way.unwrap_or_else(|| Err("a listener's peers are other processes".to_owned()));
        way.map_err(|cause| Error::Transport { transport, cause })?;
    } else if let ([_, Err(why), _], false) = (&ways, is_loopback(address))
        && let Some(device) = Surroundings::of_this_process().rdma_device
    {
        warn(format_args!("{}", unused_device(&format!("the listener has {device}, but {why}"))));
    }
    tracing::debug!(target: "telpher", %address, "listening");
    let directory = Directory { me: LISTENER, ranks: identity.ranks, columns };
    let core = Core::for_connections(transports, directory, settings);
    Listener::start(core, settings, |endpoint| {
        Reception::open((socket, guard), address, ways, endpoint, settings)
    })
}
