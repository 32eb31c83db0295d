//! The launcher's side of a meeting: an abstract Unix socket, which leaves nothing behind.

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::local::{Seat, Table};
use super::wire::{self, Hello, Request};
use crate::config::variables;
use crate::{Error, Result};

/// How long a caller has to say who it is. A rank does so at once, unless the machine is swamped.
const HELLO_PATIENCE: Duration = Duration::from_secs(60);

/// Holds the meeting of one job's ranks.
pub(crate) struct Host {
    name: String,
    listener: UnixListener,
    table: Table,
}

impl Host {
    pub fn open(ranks: u32) -> Result<Self> {
        let name = format!("telpher-job-{:032x}", u128::from_le_bytes(super::random()));
        let listener = UnixListener::bind(wire::abstract_path(&name))
            .map_err(|cause| Error::system("open the launcher's socket", cause))?;
        Ok(Self { name, listener, table: Table::new(ranks) })
    }

    /// What every rank must be told, beside its own number. A variable, unlike a descriptor, gets
    /// through any wrapper script.
    pub fn variables(&self) -> [(&'static str, String); 3] {
        [
            (variables::SIZE, self.table.ranks.to_string()),
            (variables::LAUNCHER, self.name.clone()),
            (variables::KEY, format!("{:032x}", u128::from_le_bytes(self.table.key))),
        ]
    }

    /// Tells those who wait for `rank` that it will not come, and how it ended.
    pub fn dismiss(&self, rank: u32, how: &str) {
        self.table.leave(rank, how);
    }

    /// Answers the ranks for as long as it is polled, or until it can accept no more.
    pub async fn serve(&self) -> Error {
        let mut callers = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((caller, _)) => callers.push(self.attend(caller)),
                    Err(cause) => return Error::system("accept a rank's connection", cause),
                },
                // A caller that breaks off has given up its seat, which tells the others.
                Some(_) = callers.next() => {}
            }
        }
    }

    async fn attend(&self, mut caller: UnixStream) -> io::Result<()> {
        if !wire::is_trusted(&caller)? {
            return Ok(());
        }
        let seat = self.admit(timeout(HELLO_PATIENCE, Hello::read(&mut caller)).await??);
        caller.write_all(&wire::encode_answer(seat.as_ref().map(|_| &[][..]))).await?;
        let Ok(mut seat) = seat else { return Ok(()) };
        loop {
            let Request { patience, card } = Request::read(&mut caller).await?;
            let answer = async {
                match card {
                    Some(card) => seat.exchange_within(card, patience).await,
                    None => seat.failure_within(patience).await.map_or(Ok([].into()), Err),
                }
            };
            let cards = tokio::select! {
                cards = answer => cards,
                // A rank that is waiting for its answer says nothing, so this one has hung up.
                _ = caller.read_u8() => return Ok(()),
            };
            caller.write_all(&wire::encode_answer(cards.as_deref())).await?;
        }
    }

    fn admit(&self, hello: Hello) -> Result<Seat, String> {
        if hello.version != wire::VERSION {
            Err(format!(
                "the launcher speaks version {} and this program version {}: build both from one \
                 release of Telpher",
                wire::VERSION,
                hello.version
            ))
        } else if hello.key != u128::from_le_bytes(self.table.key) {
            Err(format!("{} is not this job's key", variables::KEY))
        } else if hello.ranks != self.table.ranks {
            let (size, ranks) = (variables::SIZE, self.table.ranks);
            Err(format!("{size} is {}, but the launcher started {ranks}", hello.ranks))
        } else {
            self.table.seat(hello.rank)
        }
    }
}
