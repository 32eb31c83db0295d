//! Version 1 of the PMI wire protocol: lines of `name=value` words, of which the first is `cmd`.
//!
//! No error quotes a line, since some hold the job's key.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::LauncherStore;
use crate::bootstrap::client::JoinOptions;
use crate::bootstrap::describe_missing;
use crate::bootstrap::socket::{self, Socket};
use crate::clock::{timeout, timeout_at};
use crate::descriptors::inherited_socket;
use crate::{Error, Result};

/// Launchers keep their lines to a kibibyte or two.
const LONGEST_LINE: usize = 16 << 10;
/// Telpher's values are some dozens of bytes, split into as many parts as the launcher's limit demands.
const MAX_PARTS: usize = 100;
/// What a part of a value begins with.
const MORE: char = '+';
const LAST: char = '.';

/// How long the launcher has to publish this rank's name, and then to look up all the others.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(2);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// One rank's conversation with its launcher.
pub(crate) struct PmiClient {
    socket: BufReader<Socket>,
    /// The start of a reply, which a time-out must not lose.
    unfinished: Vec<u8>,
    rank: u32,
    ranks: u32,
    time_limit: Duration,
    /// The name of the job's store.
    store: String,
    /// The longest key and value that the store takes.
    longest_key: usize,
    longest_value: usize,
    barriers_entered: u32,
    barriers_left: u32,
}

struct PmiReply(String);

impl PmiReply {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// Slurm has `info` in some replies, and MPICH nothing in others.
    fn is_success(&self) -> bool {
        self.get("rc").is_none_or(|rc| rc == "0")
            && self.get("info").is_none_or(|info| info == "ok")
    }
}

impl PmiClient {
    pub(in crate::bootstrap) async fn start(
        descriptor: RawFd,
        options: &JoinOptions,
    ) -> Result<Self> {
        let socket = inherited_socket(descriptor).and_then(socket::adopt).map_err(|cause| {
            Error::startup(format!(
                "PMI_FD is {descriptor}, which is not the launcher's socket: {cause} (has a wrapper \
                 closed it, as `sudo` and Python's `subprocess` do?)"
            ))
        })?;
        let mut client = Self {
            socket: BufReader::new(socket),
            unfinished: vec![],
            rank: options.rank,
            ranks: options.ranks,
            time_limit: options.time_limit,
            store: String::new(),
            longest_key: 0,
            longest_value: 0,
            barriers_entered: 0,
            barriers_left: 0,
        };
        client.call("init", " pmi_version=1 pmi_subversion=1", "response_to_init").await?;
        let limits = client.call("get_maxes", "", "maxes").await?;
        // The limits count the zero that ends a string in C.
        let limit = |name| limits.get(name)?.parse::<usize>().ok()?.checked_sub(1);
        (client.longest_key, client.longest_value) = limit("keylen_max")
            .zip(limit("vallen_max").filter(|&longest| longest >= 2))
            .ok_or_else(|| failure("gave no usable limits for keys and values"))?;
        let store = client.call("get_my_kvsname", "", "my_kvsname").await?;
        client.store = store.get("kvsname").ok_or_else(|| failure("named no store"))?.into();
        Ok(client)
    }

    fn locate(&self, name: &str, index: usize) -> Result<String> {
        let key = format!("{name}{index}");
        if key.len() > self.longest_key {
            return Err(failure(format_args!("takes no key as long as `{key}`")));
        }
        Ok(format!(" kvsname={} key={key}", self.store))
    }

    async fn leaves_barrier_by(&mut self, deadline: Instant) -> Result<bool> {
        while self.barriers_left < self.barriers_entered {
            let Ok(reply) = timeout_at(deadline, self.receive()).await else { return Ok(false) };
            let reply = reply.map_err(lost)?;
            if reply.get("cmd") == Some("barrier_out") && !reply.is_success() {
                return Err(failure("refused `barrier_in`"));
            }
        }
        Ok(true)
    }

    /// The ranks that have published no name. Each rank starts with its successor, so that a job that is too large to
    /// search in time is still covered.
    async fn find_missing(&mut self) -> Vec<u32> {
        let (deadline, mut missing) = (Instant::now() + LOOKUP_TIMEOUT, vec![]);
        for rank in (self.rank + 1..self.ranks).chain(0..self.rank) {
            let words = self.service_of(rank);
            match timeout_at(deadline, self.ask("lookup_name", &words, "lookup_result")).await {
                Ok(Ok(reply)) => missing.extend((!reply.is_success()).then_some(rank)),
                _ => break,
            }
        }
        missing.sort_unstable();
        missing
    }

    fn service_of(&self, rank: u32) -> String {
        format!(" service=tlph-{}-{}-{rank}", self.store, self.barriers_entered)
    }

    /// A command that must succeed.
    async fn call(&mut self, command: &str, words: &str, expected: &str) -> Result<PmiReply> {
        let reply = timeout(self.time_limit, self.ask(command, words, expected)).await;
        let reply =
            reply.map_err(|_| failure(format_args!("did not answer `{command}` in time")))?;
        let reply = Some(reply.map_err(lost)?).filter(PmiReply::is_success);
        reply.ok_or_else(|| failure(format_args!("refused `{command}`")))
    }

    /// Sends a command and waits for its reply, skipping the end of a barrier and late replies to earlier commands.
    async fn ask(&mut self, command: &str, words: &str, expected: &str) -> io::Result<PmiReply> {
        self.send(command, words).await?;
        loop {
            let reply = self.receive().await?;
            if reply.get("cmd") == Some(expected) {
                return Ok(reply);
            }
        }
    }

    /// One write, since Slurm takes each read for one line.
    async fn send(&mut self, command: &str, words: &str) -> io::Result<()> {
        self.socket.write_all(format!("cmd={command}{words}\n").as_bytes()).await
    }

    async fn receive(&mut self) -> io::Result<PmiReply> {
        let room = (LONGEST_LINE - self.unfinished.len()) as u64;
        (&mut self.socket).take(room).read_until(b'\n', &mut self.unfinished).await?;
        if self.unfinished.last() != Some(&b'\n') {
            let is_full = self.unfinished.len() == LONGEST_LINE;
            let kind = if is_full { ErrorKind::InvalidData } else { ErrorKind::BrokenPipe };
            return Err(kind.into());
        }
        let reply = PmiReply(String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into());
        self.barriers_left +=
            u32::from(reply.get("cmd") == Some("barrier_out") && reply.is_success());
        Ok(reply)
    }
}

/// `what` is such as "refused `put`".
#[async_trait]
impl LauncherStore for PmiClient {
    async fn put(&mut self, name: &'static str, mut value: &str) -> Result<()> {
        for index in 0.. {
            let part;
            (part, value) = value.split_at(value.len().min(self.longest_value - 1));
            let mark = if value.is_empty() { LAST } else { MORE };
            let words = format!("{} value={mark}{part}", self.locate(name, index)?);
            self.call("put", &words, "put_result").await?;
            if value.is_empty() {
                break;
            }
        }
        Ok(())
    }

    async fn get(&mut self, name: &'static str) -> Result<String> {
        let mut value = String::new();
        for index in 0..MAX_PARTS {
            let reply = self.call("get", &self.locate(name, index)?, "get_result").await?;
            let part = reply.get("value").unwrap_or_default();
            if let Some(last) = part.strip_prefix(LAST) {
                return Ok(value + last);
            }
            let Some(part) = part.strip_prefix(MORE) else { break };
            value += part;
        }
        Err(failure(format_args!("garbled the value of `{name}`")))
    }

    /// Waits for every rank, and names those that do not come.
    ///
    /// The barrier does not say who is in it, and the store shows nothing until the barrier is over. The launcher's
    /// name service does answer meanwhile. So a rank publishes a name there after a tenth of its time-out, and looks up
    /// the other ranks' names when the time is up.
    async fn barrier(&mut self) -> Result<()> {
        let (start, time_limit) = (Instant::now(), self.time_limit);
        self.barriers_entered += 1;
        self.send("barrier_in", "").await.map_err(lost)?;
        if self.leaves_barrier_by(start + time_limit / 10).await? {
            return Ok(());
        }
        let words = format!("{} port=waiting", self.service_of(self.rank));
        let reply =
            timeout(PUBLISH_TIMEOUT, self.ask("publish_name", &words, "publish_result")).await;
        let has_name_service = matches!(reply, Ok(Ok(reply)) if reply.is_success());
        if self.leaves_barrier_by(start + time_limit).await? {
            return Ok(());
        }
        let missing = if has_name_service { self.find_missing().await } else { vec![] };
        if self.barriers_left == self.barriers_entered {
            return Ok(());
        }
        if !missing.is_empty() {
            return Err(Error::startup(describe_missing(missing, time_limit)));
        }
        Err(Error::startup(format!(
            "some rank did not join within {}, and the launcher does not say which \
             (TELPHER_START_TIMEOUT sets the limit)",
            humantime::format_duration(time_limit)
        )))
    }

    async fn finalize(&mut self) -> Result<()> {
        self.call("finalize", "", "finalize_ack").await.map(drop)
    }
}

pub(super) fn failure(what: impl Display) -> Error {
    Error::startup(format!("the launcher's PMI server {what}"))
}

fn lost(cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => failure(
            "has hung up (has the job been ended, or has another process joined as this rank?)",
        ),
        _ => failure(format_args!("cannot be understood: {cause}")),
    }
}
