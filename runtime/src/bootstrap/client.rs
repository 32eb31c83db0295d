//! A rank's side of a meeting.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::net::{SendFlags, send};
use telpher_auth::{Handshake, Key, Nonce, Refusal, codec};

use super::Meeting;
use super::socket::{self, ServerAddress, Socket};
use super::stream;
use super::wire::{self, Join, MeetingReply, MeetingRequest, another_job};
use crate::clock::{monotonic, sleep, timeout};
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// The server enforces the time-out, since it knows who is missing. A client waits this much longer, in case the server
/// itself is stuck.
const SLACK: Duration = Duration::from_secs(10);

/// How long the server may take to see a rank go, after the rank's links have ended. If it does not, only a link has
/// failed.
const DEPARTURE_TIMEOUT: Duration = Duration::from_secs(2);

/// The pause between attempts to connect doubles from the first of these to the second.
const REDIAL: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];

/// The most departures that a rank reports to its launcher in a second. The departure that is to blame for a failure is
/// among the first.
const MAX_REPORTS: usize = 32;

/// What a rank needs to join a meeting.
pub(super) struct JoinOptions {
    pub rank: u32,
    pub ranks: u32,
    pub key: Option<Key>,
    pub job: String,
    /// What errors call the server, such as "the launcher".
    pub server: &'static str,
    pub time_limit: Duration,
}

impl JoinOptions {
    /// Joins a meeting that may not have begun. The server is at one of `addresses`, and the others may be anybody's.
    pub async fn join(&self, addresses: &[ServerAddress]) -> Result<MeetingClient> {
        self.dial_until(addresses, &[]).await.unwrap_or_else(|cause| {
            let late = super::describe_missing([0], self.time_limit);
            Err(Error::startup(format!("{late}: nothing answers {}: {cause}", addresses[0])))
        })
    }

    /// Joins a meeting that has begun. The outer error says why it is out of this rank's reach.
    pub async fn join_if_open(&self, address: &ServerAddress) -> io::Result<Result<MeetingClient>> {
        use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        let final_errors = [ConnectionRefused, HostUnreachable, NetworkUnreachable];
        self.dial_until(std::slice::from_ref(address), &final_errors).await
    }

    async fn dial_until(
        &self,
        addresses: &[ServerAddress],
        final_errors: &[ErrorKind],
    ) -> io::Result<Result<MeetingClient>> {
        let mut failure = ErrorKind::TimedOut.into();
        let attempts = async {
            let mut pause = REDIAL[0];
            loop {
                // All at once, since a stranger may never answer.
                let attempts = addresses.iter().map(|at| self.dial(at, addresses.len() > 1));
                let mut attempts: FuturesUnordered<_> = attempts.collect();
                while let Some(outcome) = attempts.next().await {
                    match outcome {
                        Err(error) if !final_errors.contains(&error.kind()) => failure = error,
                        outcome => return outcome,
                    }
                }
                sleep(pause).await;
                pause = REDIAL[1].min(2 * pause);
            }
        };
        timeout(self.time_limit, attempts).await.unwrap_or(Err(failure))
    }

    /// The inner error is a refusal, which another attempt would only repeat.
    async fn dial(
        &self,
        address: &ServerAddress,
        is_a_guess: bool,
    ) -> io::Result<Result<MeetingClient>> {
        let &Self { rank, ranks, key, server, .. } = self;
        let (mut socket, peer) = address.dial().await?;
        let refusal = |why: &dyn std::fmt::Display| {
            Ok(Err(Error::startup(format!("cannot meet {server} {address}: {why}"))))
        };
        if !peer.is_trusted(key.is_some()) {
            return refusal(&format_args!("its socket belongs to {peer}"));
        }
        let handshake =
            Handshake::connect(wire::parameters(key, rank), wire::server_name(&self.job));
        let proof = stream::authenticate(&mut socket, handshake);
        match if is_a_guess { timeout(SLACK, proof).await?? } else { proof.await? } {
            Ok(_) => {}
            Err(why @ (Refusal::Stranger | Refusal::Purpose | Refusal::Name { .. }))
                if is_a_guess =>
            {
                return Err(io::Error::other(why));
            }
            Err(Refusal::Name { .. }) => return refusal(&another_job(&self.job)),
            Err(why) => return refusal(&why),
        }
        stream::send(&mut socket, &Join { ranks, job: self.job.clone() }).await?;
        match stream::receive::<MeetingReply<Nonce>>(&mut socket, wire::MAX_LEN).await? {
            Ok(salt) => Ok(Ok(self.client(socket, &salt))),
            Err(why) => refusal(&why),
        }
    }

    /// The client that has been given its slot on `socket`.
    pub fn client(&self, socket: Socket, salt: &Nonce) -> MeetingClient {
        let &Self { rank, ranks, key, server, time_limit, .. } = self;
        // Two jobs that are given the same key get different keys for their links, and a job that is given none has a
        // salt that only its ranks have seen.
        let key = stream::key_or_public(key).derive(salt).into();
        let identity = Identity { me: PeerId(rank), ranks, key };
        MeetingClient { socket, identity, server, time_limit }
    }
}

/// A rank that holds its slot at the server. Dropping it leaves the meeting for good.
pub(super) struct MeetingClient {
    pub socket: Socket,
    identity: Identity,
    server: &'static str,
    time_limit: Duration,
}

/// A client that keeps its slot, and belongs to no tokio runtime.
pub(super) struct PausedClient {
    socket: OwnedFd,
    identity: Identity,
    server: &'static str,
    /// The start of the current second, and the departures seen in it.
    reports: (Duration, usize),
}

impl MeetingClient {
    pub fn pause(self) -> Result<PausedClient> {
        let Self { socket, identity, server, .. } = self;
        let socket = socket.as_fd().try_clone_to_owned().map_err(cannot_keep)?;
        Ok(PausedClient { socket, identity, server, reports: Default::default() })
    }

    /// Finds the cause behind an error in joining.
    ///
    /// A rank that loses a link gives up its other links, so the peer that this rank has lost may be a bystander.
    /// Bystanders stay connected to the server while they ask, so the first rank to leave it is the cause.
    pub async fn explain(mut self, error: Error) -> Error {
        if !matches!(error, Error::PeerLost { .. }) {
            return error;
        }
        self.ask(DEPARTURE_TIMEOUT, None).await.err().unwrap_or(error)
    }

    /// Asks for an exchange or, without a contribution, waits for the meeting to fail.
    async fn ask(&mut self, limit: Duration, data: Option<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let nanos = limit.as_nanos() as u64;
        let count = if data.is_some() { self.identity.ranks } else { 0 };
        let request = match data {
            Some(data) => MeetingRequest::Exchange { timeout: nanos, data },
            None => MeetingRequest::AwaitFailure { timeout: nanos },
        };
        let reply = timeout(limit + SLACK, async {
            // A server that has hung up may have said why.
            let _ = stream::send(&mut self.socket, &request).await;
            wire::receive_gathered(&mut self.socket, count as usize).await
        });
        let reply = reply.await.flatten().map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                format!("{} left before all had joined", self.server)
            }
            _ => format!("{} has stopped answering: {cause}", self.server),
        });
        reply.flatten().map_err(Error::startup)
    }
}

impl PausedClient {
    /// Tells the launcher that `rank` has just been seen to leave. A rank sends so little that the socket has room.
    pub fn report_departure(&mut self, rank: u32) {
        let at = monotonic();
        if at >= self.reports.0 + Duration::from_secs(1) {
            self.reports = (at, 0);
        }
        self.reports.1 += 1;
        if self.reports.1 <= MAX_REPORTS {
            self.report(&MeetingRequest::Departure { rank, at: at.as_nanos() as u64 });
        }
    }

    pub fn report(&self, request: &MeetingRequest) {
        _ = send(&self.socket, &codec::frame(request), SendFlags::NOSIGNAL);
    }

    pub fn resume(self, time_limit: Duration) -> Result<MeetingClient> {
        let socket = socket::adopt(self.socket).map_err(cannot_keep)?;
        Ok(MeetingClient { socket, identity: self.identity, server: self.server, time_limit })
    }
}

fn cannot_keep(cause: io::Error) -> Error {
    Error::system("keep the connection to the job's meeting", cause)
}

#[async_trait]
impl Meeting for MeetingClient {
    fn identity(&self) -> Identity {
        self.identity
    }

    async fn exchange(&mut self, data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.ask(self.time_limit, Some(data)).await
    }

    fn addresses(&self) -> Vec<IpAddr> {
        socket::ends(&self.socket)
    }
}
