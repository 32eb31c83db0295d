//! A server's handle on its clients.

use std::net::SocketAddr;
use std::sync::Arc;

use super::impl_debug;
use super::peer::Peer;
#[cfg(doc)]
use crate::Error;
use crate::bootstrap::service::AcceptTask;
use crate::config::key_of;
use crate::ops::{ConnectionGuard, Shared};
use crate::peer::PeerId;
use crate::protocol::{ContextId, LISTENER};
use crate::{ListenerStats, Result};

/// Accepts connections at an address, from [`listen`](crate::listen).
///
/// A server can [`accept`](Self::accept) each client and give it a task, or receive from all of them in one
/// loop and look up the [`peer`](Self::peer) to answer:
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// let listener = telpher::listen("127.0.0.1:0").await?;
/// let server = telpher::connect(listener.address()).await?;
/// server.send(0, &[20u64, 22]).await?;
///
/// let (terms, request) = listener.recv_vec::<u64>(0).await?;
/// listener.peer(request.source())?.send(1, &[terms.iter().sum::<u64>()]).await?;
///
/// assert_eq!(server.recv_vec::<u64>(1).await?.0, [42]);
/// # Ok(()) }
/// ```
///
/// Clients connect whether or not anyone is accepting. Clones are cheap. When the last clone is dropped the
/// address is free again, the connections that have a [`Peer`] go on, and the others close.
///
/// # Receiving from any client
/// Such a receive goes on waiting when clients close or die, even in the middle of a message, and when there are none.
/// A message that is too long or of the wrong type is an error for that one receive, which names the client.
///
/// A slow client's long message does not hold up other clients' messages. The runtime gathers it meanwhile, and a later
/// receive gets it. Each client's messages keep their order.
#[derive(Clone)]
pub struct Listener {
    pub(crate) shared: Arc<Shared>,
    pub(super) accept_task: Arc<AcceptTask>,
    /// Held by the server of calls that is using it.
    pub(crate) server: Arc<tokio::sync::Mutex<()>>,
}

impl Listener {
    /// The address that it listens at, with the port that the system chose if it was given 0.
    #[doc(alias = "local_addr")]
    pub fn address(&self) -> SocketAddr {
        self.accept_task.address
    }

    /// Waits for the next client. The connection then closes when the last of its handles is dropped.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let listener = telpher::listen("127.0.0.1:0").await?;
    /// let address = listener.address();
    /// tokio::spawn(async move {
    ///     while let Ok(client) = listener.accept().await {
    ///         tokio::spawn(async move { client.send(0, "welcome").await });
    ///     }
    /// });
    /// assert_eq!(telpher::connect(address).await?.recv_vec::<u8>(0).await?.0, b"welcome");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Closed`] once the listener has closed or has [stopped accepting](Self::stop_accepting), or [`Error::RuntimeShutDown`].
    /// A client that fails its handshake or is refused causes no error here.
    ///
    /// # Cancel safety
    /// Dropping the future loses no connection.
    pub async fn accept(&self) -> Result<Peer> {
        let (id, number) = self.shared.accept().await?;
        Ok(self.client(id, number))
    }

    /// The client with `number`, which is the [source](crate::Status::source) of its messages.
    ///
    /// This does not count as accepting it, so dropping the handle leaves the connection open.
    ///
    /// # Errors
    /// [`Error::PeerClosed`] if the client has gone and been forgotten. That can happen as soon as its last message
    /// has been received.
    pub fn peer(&self, number: usize) -> Result<Peer> {
        let id = self.shared.endpoint.with(|core| core.acquire_connection(number))?;
        Ok(self.client(id, number as u32))
    }

    /// The clients that are connected now, the oldest first. As with [`peer`](Self::peer), this does not accept them.
    pub fn peers(&self) -> Vec<Peer> {
        let clients = self.shared.endpoint.with(|core| core.acquire_all());
        clients.into_iter().map(|(id, number)| self.client(id, number)).collect()
    }

    /// The totals of all clients. It takes time in proportion to their number.
    pub fn stats(&self) -> ListenerStats {
        self.shared.endpoint.with(|core| core.totals())
    }

    /// Lets clients connect with `secret` as their [key](crate::Config::key). [`Peer::key_name`] then gives `name`.
    ///
    /// The key that the listener was started with is named `default`. A key that already has the name is
    /// [removed](Self::remove_key), unless the secret is the same. Once a listener has had a key, it accepts nobody without one.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let listener = telpher::listen("127.0.0.1:0").await?;
    /// listener.add_key("billing", "a long random secret")?;
    ///
    /// let server = telpher::Config::new().key("a long random secret").connect(listener.address()).await?;
    /// assert_eq!(listener.accept().await?.key_name().as_deref(), Some("billing"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Setting`] if the secret is empty, or is that of another name.
    pub fn add_key(&self, name: &str, secret: &str) -> Result<()> {
        self.accept_task.add_key(name, key_of(secret))
    }

    /// Withdraws a key, and returns whether there was one of that name.
    ///
    /// The connections that have proved it end at once, as if their clients had died, and their waiting messages are
    /// dropped. To rotate a key, add the next under another name, and remove this one once its clients have moved.
    pub fn remove_key(&self, name: &str) -> bool {
        self.accept_task.remove_key(name)
    }

    /// Frees the address, as dropping the last clone would. The connections that have a [`Peer`] go on, and the others
    /// close. A [`Server`](crate::rpc::Server) on this listener shuts down gracefully.
    pub fn stop_accepting(&self) {
        self.accept_task.shut();
        self.shared.endpoint.with(|core| core.stop_accepting(false));
    }

    /// Stops listening, and [closes](Peer::close) every connection.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// let listener = telpher::listen("127.0.0.1:0").await?;
    /// let server = telpher::connect(listener.address()).await?;
    /// listener.close().await?;
    /// assert!(matches!(server.closed().await, telpher::Error::PeerClosed { .. }));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Undelivered`] if a client goes meanwhile without having received a buffered send.
    ///
    /// # Cancel safety
    /// After the first poll, closing goes on without the future.
    pub async fn close(&self) -> Result<()> {
        self.accept_task.shut();
        self.shared.endpoint.close().await
    }

    /// The core has already counted the handle that this makes.
    fn client(&self, peer: PeerId, number: u32) -> Peer {
        let endpoint = self.shared.endpoint.clone();
        let guard = Arc::new(ConnectionGuard { endpoint, peer });
        Peer::connected(self.shared.clone(), (peer, number), Some(guard))
    }

    #[inline]
    pub(super) fn local_side(&self) -> (&Arc<Shared>, ContextId, usize) {
        (&self.shared, ContextId::WORLD, LISTENER.index())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.endpoint.note_drop();
    }
}

impl_debug!([] Listener, |listener| Listener { address: listener.address() });
