//! A rank's side of the meeting that its launcher hosts.

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::Meeting;
use super::wire::{self, Hello, Request};
use crate::config::variables::{Environment, KEY, LAUNCHER, RANK, SIZE};
use crate::transport::{Identity, PeerId};
use crate::{Error, Result};

/// The launcher keeps the time, since it knows who is missing. This is how much longer a rank
/// waits, in case the launcher itself is stuck.
const SLACK: Duration = Duration::from_secs(10);

/// How long after a rank's links the launcher may see the rank itself go. If it does not, only a
/// link has failed.
const DEPARTURE: Duration = Duration::from_secs(2);

/// What a launcher has told this process.
pub(super) struct Invitation {
    socket: String,
    pub hello: Hello,
}

impl Invitation {
    /// `None` for a process that is on its own.
    pub fn read(environment: &Environment) -> Result<Option<Self>> {
        let number = |name, range: std::ops::RangeInclusive<u32>| {
            let text = environment.get(name).unwrap_or_default();
            text.parse().ok().filter(|n| range.contains(n)).ok_or_else(|| Error::Setting {
                name,
                value: text.into(),
                expected: format!("it must be a number from {} to {}", range.start(), range.end()),
            })
        };
        let Some(socket) = environment.get(LAUNCHER) else {
            return match (environment.get(RANK), environment.get(SIZE)) {
                (None, None) | (None | Some("0"), Some("1")) => Ok(None),
                _ => Err(Error::Startup {
                    cause: format!(
                        "{RANK} or {SIZE} makes this process one rank of several, but there is no \
                         launcher to meet the others through (start it with `telpher run`, or \
                         unset both)"
                    ),
                }),
            };
        };
        let ranks = number(SIZE, 1..=u32::MAX - 1)?;
        let rank = number(RANK, 0..=ranks - 1)?;
        let key = environment.get(KEY).and_then(|key| u128::from_str_radix(key, 16).ok());
        let key = key.ok_or_else(|| Error::Startup {
            cause: format!("{KEY} does not hold the key that the launcher put there"),
        })?;
        let hello = Hello { version: wire::VERSION, rank, ranks, key };
        Ok(Some(Self { socket: socket.into(), hello }))
    }

    /// Calls the launcher, and takes this rank's seat.
    pub async fn accept(&self, patience: Duration) -> Result<Guest> {
        let stream = timeout(patience + SLACK, self.connect()).await.map_err(io::Error::from);
        let stream = stream.flatten().map_err(|cause| Error::Startup {
            cause: format!(
                "the launcher that {LAUNCHER} names cannot be reached: {cause} (has it ended, or \
                 is this process in another network namespace?)"
            ),
        })?;
        let mut guest = Guest { stream, hello: self.hello, patience };
        guest.ask(&self.hello.encode(), 0).await?;
        Ok(guest)
    }

    /// Takes up a connection that [`Guest::pause`] gave.
    pub fn resume(&self, stream: Paused, patience: Duration) -> Result<Guest> {
        Ok(Guest { stream: stream.try_into().map_err(lost)?, hello: self.hello, patience })
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        loop {
            match UnixStream::connect(wire::abstract_path(&self.socket)).await {
                // Its backlog is full, while it is still starting ranks.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    sleep(Duration::from_millis(10)).await;
                }
                Ok(stream) if !wire::is_trusted(&stream)? => {
                    return Err(io::Error::other("its socket belongs to another user"));
                }
                result => return result,
            }
        }
    }
}

/// A connection to the launcher that belongs to no tokio runtime.
pub(super) type Paused = std::os::unix::net::UnixStream;

/// A rank that has taken its seat. Dropping it leaves the meeting for good.
pub(super) struct Guest {
    stream: UnixStream,
    hello: Hello,
    patience: Duration,
}

impl Guest {
    /// Keeps the seat between exchanges.
    pub fn pause(self) -> Option<Paused> {
        self.stream.into_std().ok()
    }

    /// Finds the cause behind an error in joining.
    ///
    /// A rank that loses a link gives up its other links, so the peer that this one has lost may
    /// be a bystander. Bystanders keep their seats while they ask, so the first to leave is not one.
    pub async fn explain(mut self, error: Error) -> Error {
        if !matches!(error, Error::PeerLost { .. }) {
            return error;
        }
        let request = Request { patience: DEPARTURE, card: None };
        self.ask(&request.encode(), 0).await.err().unwrap_or(error)
    }

    async fn ask(&mut self, request: &[u8], cards: u32) -> Result<Vec<Vec<u8>>> {
        let answer = timeout(self.patience + SLACK, async {
            self.stream.write_all(request).await?;
            wire::read_answer(&mut self.stream, cards).await
        });
        let answer = answer.await.map_err(io::Error::from).flatten().map_err(lost)?;
        answer.map_err(|cause| Error::Startup { cause })
    }
}

#[async_trait]
impl Meeting for Guest {
    fn identity(&self) -> Identity {
        let Hello { rank, ranks, key, .. } = self.hello;
        Identity { me: PeerId(rank), ranks, key: key.to_le_bytes() }
    }

    async fn exchange(&mut self, card: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let request = Request { patience: self.patience, card: Some(card) };
        self.ask(&request.encode(), self.hello.ranks).await
    }
}

fn lost(cause: io::Error) -> Error {
    Error::Startup { cause: format!("the launcher has stopped answering: {cause}") }
}
