//! A rank's side of a meeting that the launcher or rank 0 hosts.

#![forbid(unsafe_code)]

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::net::{SendFlags, send};
use telpher_auth::{Handshake, Key, Refusal};
use tokio::io::AsyncWriteExt;

use super::Meeting;
use super::door::{self, Address, Line};
use super::wire::{self, Answer, Request};
use crate::clock::{monotonic, sleep, timeout};
use crate::peer::PeerId;
use crate::transport::Identity;
use crate::{Error, Result};

/// The host keeps the time, since it knows who is missing. This is how much longer a rank waits, in
/// case the host itself is stuck.
const SLACK: Duration = Duration::from_secs(10);

/// How long after a rank's links the host may see the rank itself go. If it does not, only a link
/// has failed.
const DEPARTURE: Duration = Duration::from_secs(2);

/// The pause between calls doubles from the first of these to the second.
const REDIAL: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];

/// How many departures a rank tells its launcher of in a second. The one that is to blame for a failure is among the
/// first.
const TOLD_DEPARTURES: usize = 32;

/// What a rank needs to take its seat.
pub(super) struct Invitation {
    pub rank: u32,
    pub ranks: u32,
    pub key: Option<Key>,
    pub job: String,
    /// The host is at one of these. If there are several, the others may be anybody's.
    pub addresses: Vec<Address>,
    /// "the launcher" or "rank 0".
    pub host: &'static str,
    pub patience: Duration,
}

impl Invitation {
    /// Takes this rank's seat at a meeting that may not have begun.
    pub async fn accept(&self) -> Result<Guest> {
        self.call_until(|_| false).await.unwrap_or_else(|cause| {
            let late = super::name_the_missing([0], self.patience);
            let cause = format!("{late}: nothing answers {}: {cause}", self.addresses[0]);
            Err(Error::Startup { cause })
        })
    }

    /// Takes this rank's seat at a meeting that has begun. The outer error says why it is out of
    /// this rank's reach.
    pub async fn accept_if_open(&self) -> io::Result<Result<Guest>> {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
        self.call_until(|e| {
            matches!(e.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
        })
        .await
    }

    async fn call_until(&self, is_final: fn(&io::Error) -> bool) -> io::Result<Result<Guest>> {
        let mut failure = io::ErrorKind::TimedOut.into();
        let calls = async {
            let mut pause = REDIAL[0];
            loop {
                // All at once, since a stranger may never answer.
                let calls = self.addresses.iter().map(|address| self.call(address));
                let mut calls: FuturesUnordered<_> = calls.collect();
                while let Some(outcome) = calls.next().await {
                    match outcome {
                        Err(error) if !is_final(&error) => failure = error,
                        outcome => return outcome,
                    }
                }
                sleep(pause).await;
                pause = REDIAL[1].min(2 * pause);
            }
        };
        timeout(self.patience, calls).await.unwrap_or(Err(failure))
    }

    /// The inner error is a refusal, which another call would only repeat.
    async fn call(&self, address: &Address) -> io::Result<Result<Guest>> {
        let &Self { rank, ranks, key, host, patience, .. } = self;
        let (mut line, party) = address.dial().await?;
        let refusal = |why: &dyn std::fmt::Display| {
            Ok(Err(Error::Startup { cause: format!("cannot meet {host} {address}: {why}") }))
        };
        if !party.is_trusted(key.is_some()) {
            return refusal(&format_args!("its socket belongs to {party}"));
        }
        let handshake = Handshake::connect(wire::terms(key, rank), wire::host_name(&self.job));
        let shake = wire::shake(&mut line, handshake);
        let is_a_guess = self.addresses.len() > 1;
        match if is_a_guess { timeout(SLACK, shake).await?? } else { shake.await? } {
            Ok(_) => {}
            Err(why @ (Refusal::Stranger | Refusal::Purpose | Refusal::Name { .. }))
                if is_a_guess =>
            {
                return Err(io::Error::other(why));
            }
            Err(Refusal::Name { .. }) => return refusal(&another_job(&self.job)),
            Err(why) => return refusal(&why),
        }
        line.write_all(
            &[&ranks.to_le_bytes()[..], &wire::encode_string(self.job.as_bytes())].concat(),
        )
        .await?;
        let salt = match wire::read_answer(&mut line, 1).await? {
            Ok(welcome) => welcome.concat(),
            Err(why) => return refusal(&why),
        };
        let identity = Identity { me: PeerId(rank), ranks, key: wire::job_key(key, &salt).into() };
        Ok(Ok(Guest { line, identity, host, patience }))
    }
}

/// Why the host of the job called `ours`, or one of its guests, has nothing to do with the other side.
pub(super) fn another_job(ours: &str) -> String {
    let ours = if ours.is_empty() { "no name" } else { ours };
    format!("it belongs to another job (this one has {ours}; give each job a port of its own)")
}

/// A rank that has taken its seat. Dropping it leaves the meeting for good.
pub(super) struct Guest {
    pub line: Line,
    pub identity: Identity,
    /// What errors call the other end of the line.
    pub host: &'static str,
    pub patience: Duration,
}

/// A guest that keeps its seat, and belongs to no tokio runtime.
pub(super) struct Paused {
    line: OwnedFd,
    identity: Identity,
    host: &'static str,
    /// When it last began to count the departures that it tells of, and that count.
    told: (Duration, usize),
}

impl Guest {
    pub fn pause(self) -> Result<Paused> {
        let line = self.line.as_fd().try_clone_to_owned();
        let line = line.map_err(|cause| Error::system("keep this rank's seat", cause))?;
        Ok(Paused { line, identity: self.identity, host: self.host, told: Default::default() })
    }

    /// Finds the cause behind an error in joining.
    ///
    /// A rank that loses a link gives up its other links, so the peer that this one has lost may
    /// be a bystander. Bystanders keep their seats while they ask, so the first to leave is not one.
    pub async fn explain(mut self, error: Error) -> Error {
        if !matches!(error, Error::PeerLost { .. }) {
            return error;
        }
        match self.ask(DEPARTURE, None).await {
            Ok(Ok(_)) => error,
            Ok(Err(cause)) => Error::Startup { cause },
            Err(lost) => lost,
        }
    }

    async fn ask(&mut self, patience: Duration, card: Option<Vec<u8>>) -> Result<Answer> {
        let cards = if card.is_some() { self.identity.ranks } else { 0 };
        let request = Request::Question { patience, card };
        let answer = timeout(patience + SLACK, async {
            // A host that has hung up may have said why.
            let _ = self.line.write_all(&request.encode()).await;
            wire::read_answer(&mut self.line, cards).await
        });
        answer.await.flatten().map_err(|cause| {
            let cause = match cause.kind() {
                io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                    format!("{} left before all had joined", self.host)
                }
                _ => format!("{} has stopped answering: {cause}", self.host),
            };
            Error::Startup { cause }
        })
    }
}

impl Paused {
    /// Tells the launcher that `rank` has just been seen to leave. A rank says so little that there is room.
    pub fn tell_of_departure(&mut self, rank: u32) {
        let at = monotonic();
        if at >= self.told.0 + Duration::from_secs(1) {
            self.told = (at, 0);
        }
        self.told.1 += 1;
        if self.told.1 <= TOLD_DEPARTURES {
            _ = send(&self.line, &Request::Departure { rank, at }.encode(), SendFlags::NOSIGNAL);
        }
    }

    pub fn resume(self, patience: Duration) -> Result<Guest> {
        let line = door::adopt(self.line);
        let line = line.map_err(|cause| Error::system("return to this rank's seat", cause))?;
        Ok(Guest { line, identity: self.identity, host: self.host, patience })
    }
}

#[async_trait]
impl Meeting for Guest {
    fn identity(&self) -> Identity {
        self.identity
    }

    async fn exchange(&mut self, card: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.ask(self.patience, Some(card)).await?.map_err(|cause| Error::Startup { cause })
    }

    fn addresses(&self) -> Vec<IpAddr> {
        door::ends(&self.line)
    }
}
