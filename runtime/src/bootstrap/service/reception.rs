//! The task that takes a listener's calls, and sees each through its handshake.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, shutdown};
use telpher_auth::nonce;
use telpher_memory::ForkGuard;
use tokio::net::TcpStream;
use tokio::sync::SetOnce;
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use super::same_user::Guard;
use super::talk::{self, Choice, Offer, Secrets, Ways};
use crate::bootstrap::wire;
use crate::clock::{sleep, sleep_until, timeout};
use crate::config::Settings;
use crate::driver::Endpoint;
use crate::ops::shared::ConnectionGuard;
use crate::protocol::Session;
use crate::transport::watch::Readable;
use crate::warning::{Throttle, warn};
use crate::{Error, TransportKind};

/// How long a caller has to prove the key while there is no place for another. It takes two round trips.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// How long to leave calls waiting after the system has refused one, as for want of descriptors.
const RESPITE: Duration = Duration::from_millis(100);

/// Dropping it frees the address, and closes the connections that nobody has accepted.
pub(crate) struct Reception {
    pub address: SocketAddr,
    desk: Arc<Desk>,
    fork_guard: ForkGuard,
}

struct Desk {
    socket: TcpListener,
    guard: Option<Guard>,
    ways: Ways,
    endpoint: Arc<Endpoint>,
    settings: Settings,
    is_shut: SetOnce<()>,
}

/// How far a caller has got.
type Outcome<T> = (SocketAddr, io::Result<T>);

impl Reception {
    pub(super) fn open(
        (socket, guard): (TcpListener, Option<Guard>),
        address: SocketAddr,
        ways: Ways,
        endpoint: Arc<Endpoint>,
        settings: &Settings,
    ) -> Self {
        let (settings, is_shut) = (settings.clone(), SetOnce::new());
        let desk = Arc::new(Desk { socket, guard, ways, endpoint, settings, is_shut });
        let span = tracing::debug_span!(target: "telpher", "listener", %address);
        let weak = Arc::downgrade(&desk);
        desk.endpoint
            .spawn_helper(move || Box::pin(Desk::run(weak.upgrade()).instrument(span.clone())));
        Self { address, desk, fork_guard: ForkGuard::new() }
    }

    /// Takes no more calls, and ends the handshakes that are under way.
    pub fn shut(&self) {
        if self.fork_guard.is_owner() {
            _ = self.desk.is_shut.set(());
            // That frees the address now, where closing would wait for the task to have gone.
            _ = shutdown(&self.desk.socket, Shutdown::Read);
        }
    }
}

impl Drop for Reception {
    fn drop(&mut self) {
        self.shut();
        let has_failed = self.desk.endpoint.is_unwinding();
        self.desk.endpoint.tidy(|core| core.stop_accepting(has_failed));
    }
}

impl Desk {
    async fn run(this: Option<Arc<Self>>) {
        let Some(this) = this else { return };
        tokio::select! {
            biased;
            _ = this.is_shut.wait() => {}
            Err(cause) = this.clone().serve() => warn(format_args!("{}", Error::system("listen", cause))),
        }
    }

    async fn serve(self: Arc<Self>) -> io::Result<()> {
        let calls = Readable::new(self.socket.as_fd())?;
        let accept = || {
            let (socket, from) = self.socket.accept()?;
            socket.set_nonblocking(true)?;
            Ok((TcpStream::from_std(socket)?, from))
        };
        let guard = self.guard.as_ref().map(|it| Ok((it, Readable::new(it.socket.as_fd())?)));
        let guard = guard.transpose().map_err(|error: io::Error| error)?;
        let answer_user = async || match &guard {
            Some((guard, calls)) => calls.when_ready(|| guard.answer()).await,
            None => std::future::pending().await,
        };
        let (mut proving, mut linking) = (JoinSet::new(), JoinSet::new());
        // Those that are proving, the oldest first, among some that have finished.
        let mut arrivals = VecDeque::<(Instant, SocketAddr, AbortHandle)>::new();
        let mut throttle = Throttle::default();
        loop {
            arrivals.retain(|(.., task)| !task.is_finished());
            let is_full = proving.len() >= self.settings.max_handshakes;
            let oldest = arrivals.front().map(|&(since, ..)| since + LEAST_PATIENCE);
            let (from, error) = tokio::select! {
                answered = answer_user() => {
                    if answered.is_err() {
                        sleep(RESPITE).await;
                    }
                    continue;
                }
                call = calls.when_ready(accept), if !is_full => match call {
                    Ok((socket, from)) => {
                        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                        let task = proving.spawn(self.clone().prove(socket, from).in_current_span());
                        arrivals.push_back((Instant::now(), from, task));
                        continue;
                    }
                    Err(cause) => {
                        complain(&mut throttle, Error::system("accept a connection", cause).to_string());
                        sleep(RESPITE).await;
                        continue;
                    }
                },
                Some(proved) = proving.join_next() => match proved {
                    Ok((from, Ok(socket))) => {
                        let span = tracing::debug_span!(target: "telpher", "accept", %from);
                        linking.spawn(self.clone().link(socket, from).instrument(span));
                        continue;
                    }
                    Ok((from, Err(error))) => (from, error),
                    Err(_) => continue,
                },
                Some(linked) = linking.join_next() => match linked {
                    Ok((from, Err(error))) => (from, error),
                    _ => continue,
                },
                () = async { sleep_until(oldest.unwrap_or_else(Instant::now)).await }, if is_full && oldest.is_some() => {
                    let Some((_, from, task)) = arrivals.pop_front() else { continue };
                    task.abort();
                    // Its place is free only once it has gone.
                    while !task.is_finished() {
                        tokio::task::yield_now().await;
                    }
                    (from, io::Error::other("it was slow, and the listener is at TELPHER_MAX_HANDSHAKES"))
                }
            };
            tracing::debug!(target: "telpher", %from, %error, "no connection");
            // Health checks, and clients that change their minds, hang up.
            let hang_ups =
                [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
            if !hang_ups.contains(&error.kind()) {
                complain(&mut throttle, format!("refused a connection from {from}: {error}"));
            }
        }
    }

    async fn prove(self: Arc<Self>, mut socket: TcpStream, from: SocketAddr) -> Outcome<TcpStream> {
        let proof = async {
            let proof = wire::shake(&mut socket, talk::answer(self.settings.key)).await?;
            proof.map_err(|refusal| io::Error::new(ErrorKind::InvalidData, refusal))?;
            match &self.guard {
                Some(guard) => guard.challenge(&mut socket).await,
                None => Ok(()),
            }
        };
        (from, self.in_time(proof).await.map(|()| socket))
    }

    async fn link(self: Arc<Self>, socket: TcpStream, from: SocketAddr) -> Outcome<()> {
        (from, self.in_time(self.offer(socket, from)).await)
    }

    async fn offer(&self, mut socket: TcpStream, address: SocketAddr) -> io::Result<()> {
        let salt = nonce();
        let Secrets { ticket, mark } = Secrets::new(self.settings.key, &salt);
        let session = Session { address, mark, passed_over: Vec::new() };
        let Some(id) = self.endpoint.with(|core| core.invite(session, ticket)) else {
            let limit = self.settings.max_connections;
            talk::say(&mut socket, &Offer::Full(limit as u32).encode()).await?;
            return Err(io::Error::other(format!(
                "there are {limit} (raise TELPHER_MAX_CONNECTIONS)"
            )));
        };
        let _guard = ConnectionGuard { endpoint: self.endpoint.clone(), peer: id, is_users: false };
        talk::say(&mut socket, &Offer::Welcome { id, salt, ways: self.ways.clone() }.encode())
            .await?;

        let choice = talk::hear(&mut socket, Choice::decode).await?;
        let is_link = choice.kind() == TransportKind::Tcp;
        let socket = is_link.then(|| socket.into_std()).transpose()?.map(Into::into);
        self.endpoint.with(|core| core.settle_session(id, choice.passed_over(), socket));
        let linked = self.endpoint.until(id, |core| core.step_link(id)).await;
        linked.map(drop).map_err(|error| io::Error::new(ErrorKind::ConnectionReset, error))
    }

    async fn in_time<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let late = "it has not finished the handshake within TELPHER_CONNECT_TIMEOUT";
        let result = timeout(self.settings.connect_timeout, step).await;
        result.map_err(|_| io::Error::new(ErrorKind::TimedOut, late))?
    }
}

fn complain(throttle: &mut Throttle, complaint: String) {
    if let Some(warning) = throttle.admit(complaint, Instant::now()) {
        warn(format_args!("{warning}"));
    }
}
