//! The server of a meeting. It runs in Telpher's launcher or, under any other launcher, in rank 0.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::sync::PoisonError;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::{FuturesUnordered, SelectAll};
use futures::{FutureExt, StreamExt};
use telpher_auth::{AcceptorLimits, Handshake, Key, Nonce, Refusal, nonce};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::select;
use tokio::sync::{Mutex, mpsc, watch};

use super::handshakes::Handshakes;
use super::slots::{RankSlot, SlotTable};
use super::socket::{ListenSocket, RemoteEnd, Socket};
use super::stream;
use super::wire::{self, Join, MeetingReply, MeetingRequest, another_job};
use crate::clock::timeout;
use crate::config::variables;
use crate::warning::warn;
use crate::{Error, Result};

/// A rank needs two round trips, which take long only on a swamped machine. A rank that is evicted dials again.
pub(super) const HANDSHAKE_LIMITS: AcceptorLimits = AcceptorLimits {
    capacity: 128,
    timeout: Duration::from_secs(60),
    grace: Duration::from_secs(1),
};

/// How long rank 0 waits for another rank to read its reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// The most refusals to warn of, so that a stranger cannot fill the job's log.
const MAX_WARNINGS: usize = 8;

/// How long a rank may take to exit after it has seen a departure. Its own closing may take half of that.
const RECENT: Duration = Duration::from_secs(10);

/// In `replied`, marks a rank that is not connected.
const ABSENT: u64 = u64::MAX;

/// A report that `witness` saw `rank` leave the job or a collective, and when.
#[derive(Clone, Copy)]
pub(crate) struct Departure {
    pub witness: u32,
    pub rank: u32,
    pub at: Duration,
}

/// The bootstrap server of one job.
pub(crate) struct MeetingServer {
    /// What a client must prove. Without a key, only this user on this machine is let in.
    key: Option<Key>,
    job: String,
    pub(super) salt: Nonce,
    pub table: SlotTable,
    /// Whether this is rank 0, and not a launcher that outlives the ranks.
    is_a_rank: bool,
    /// For each rank, the number of exchanges whose reply it has been sent.
    replied: watch::Sender<Vec<u64>>,
    departures: std::sync::Mutex<Vec<Departure>>,
    /// By rank: whether some survivor has left it out of a `shrink`.
    shrunk_away: Box<[AtomicBool]>,
    to_open: mpsc::UnboundedSender<ListenSocket>,
    opened: Mutex<mpsc::UnboundedReceiver<ListenSocket>>,
}

impl MeetingServer {
    /// A launcher's server, and the environment variables that every rank needs besides its own number. A variable,
    /// unlike a descriptor, gets through any wrapper script.
    pub fn for_launcher(ranks: u32) -> Result<(Self, [(&'static str, String); 3])> {
        let (name, passphrase) = (super::hex(nonce()), super::hex(nonce()));
        let name = format!("telpher-job-{name}");
        let key = Key::from_passphrase(passphrase.as_bytes());
        let server = Self { is_a_rank: false, ..Self::for_rank_0(ranks, Some(key), "") };
        let listener = ListenSocket::local(&name);
        server.open(listener.map_err(|cause| Error::system("open the launcher's socket", cause))?);
        let size = (variables::SIZE, ranks.to_string());
        Ok((server, [size, (variables::LAUNCHER, name), (variables::LAUNCHER_KEY, passphrase)]))
    }

    pub(super) fn for_rank_0(ranks: u32, key: Option<Key>, job: &str) -> Self {
        let (to_open, opened) = mpsc::unbounded_channel();
        Self {
            key,
            job: job.into(),
            salt: nonce(),
            table: SlotTable::new(ranks),
            is_a_rank: true,
            replied: watch::Sender::new(vec![ABSENT; ranks as usize]),
            departures: Default::default(),
            shrunk_away: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            to_open,
            opened: Mutex::new(opened),
        }
    }

    /// Accepts connections from `listener` too, whether or not the server is already running.
    pub(super) fn open(&self, listener: ListenSocket) {
        let _ = self.to_open.send(listener);
    }

    /// The reported departures that may explain a failure at `failed_at`.
    pub fn departures(&self, failed_at: Duration) -> Vec<Departure> {
        let all = self.departures.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter(|seen| seen.at + RECENT >= failed_at).copied().collect()
    }

    pub fn is_shrunk_away(&self, rank: u32) -> bool {
        self.shrunk_away[rank as usize].load(Ordering::Relaxed)
    }

    fn note_departure(&self, departure: Departure) {
        let mut all = self.departures.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() == all.capacity() && !self.table.has_failed() {
            all.retain(|old| old.at + RECENT >= departure.at);
            let left = all.len();
            all.reserve(left);
        }
        all.push(departure);
    }

    /// Answers the ranks for as long as it is polled.
    pub async fn serve(&self) -> Infallible {
        let mut opened = self.opened.lock().await;
        let mut incoming = SelectAll::new();
        let mut handshakes = Handshakes::new(HANDSHAKE_LIMITS);
        let mut clients = FuturesUnordered::new();
        let mut warnings = 0..MAX_WARNINGS;
        loop {
            select! {
                Some(listener) = opened.recv() => incoming.push(listener.incoming()),
                Some(accepted) = incoming.next(), if !handshakes.is_full() => match accepted {
                    Ok((mut socket, peer)) => handshakes.push(peer, async move {
                        (self.admit(&mut socket, peer).await, socket)
                    }),
                    Err(error) if concerns_one_connection(&error) => {}
                    Err(error) => {
                        incoming.clear();
                        self.table.fail(format!("the meeting cannot accept a connection: {error}"));
                    }
                },
                (peer, outcome) = handshakes.next() => match outcome {
                    Ok((Ok(Ok(slot)), socket)) => clients.push(self.serve_client(socket, slot)),
                    Ok((Ok(Err(cause)), _socket)) if warnings.next().is_some() => {
                        warn(format_args!("the job's meeting has refused {peer}: {cause}"));
                    }
                    _ => {}
                },
                Some(()) = clients.next() => {}
            }
        }
    }

    /// Runs a client's handshake, and returns its slot or why it is refused.
    async fn admit(
        &self,
        socket: &mut Socket,
        peer: RemoteEnd,
    ) -> io::Result<MeetingReply<RankSlot>> {
        // An untrusted client is made to prove a key that nobody has, and so learns why it is refused.
        let key = if peer.is_trusted(self.key.is_some()) { self.key } else { Some(Key::random()) };
        let handshake = Handshake::accept(wire::parameters(key, wire::server_name(&self.job)));
        let rank = match stream::authenticate(socket, handshake).await? {
            Ok(rank) => rank,
            Err(Refusal::Name { .. }) => return Ok(Err(another_job(&self.job))),
            Err(refusal) => return Ok(Err(refusal.to_string())),
        };
        let Join { ranks: size, job } = stream::receive(socket, wire::MAX_LEN).await?;
        let ranks = self.table.ranks;
        if self.is_a_rank && self.table.has_failed() {
            // The client may belong to the next job at this address, and will dial again.
            return Err(ErrorKind::ConnectionAborted.into());
        }
        let slot = if job != self.job {
            Err(another_job(&job))
        } else if size == ranks {
            self.table.claim(rank)
        } else {
            Err(format!("rank {rank} was told of {size} ranks, but the job has {ranks}"))
        };
        stream::send(socket, &slot.as_ref().map(|_| self.salt)).await?;
        Ok(slot)
    }

    /// Answers one rank until the meeting fails, as it does if that rank hangs up.
    pub(super) async fn serve_client(&self, mut socket: Socket, mut slot: RankSlot) {
        let rank = slot.rank;
        self.set_replied(rank, 0);
        let failure = self.serve_requests(&mut socket, &mut slot).await;
        drop(slot);
        self.reply_to_others_first(rank, ABSENT).await;
        if let Ok(cause) = failure {
            let _ = stream::send(&mut socket, &MeetingReply::<()>::Err(cause)).await;
        }
        self.set_replied(rank, ABSENT);
    }

    /// Replies to one rank's requests. Returns why the meeting has failed.
    async fn serve_requests(&self, socket: &mut Socket, slot: &mut RankSlot) -> io::Result<String> {
        let (rank, mut exchanges) = (slot.rank, 0);
        loop {
            let request = select! {
                request = stream::receive(socket, wire::MAX_LEN) => request?,
                cause = self.table.failure(), if self.is_a_rank => return Ok(cause),
            };
            let reply = match request {
                MeetingRequest::Exchange { timeout, data } => {
                    exchanges += 1;
                    slot.exchange_within(data, Duration::from_nanos(timeout)).boxed()
                }
                MeetingRequest::AwaitFailure { timeout: nanos } => {
                    let failure = timeout(Duration::from_nanos(nanos), self.table.failure());
                    failure.map(|cause| cause.map_or(Ok(wire::encode_gathered(&[])), Err)).boxed()
                }
                MeetingRequest::Shrunk { without } => {
                    let flags =
                        without.into_iter().filter_map(|it| self.shrunk_away.get(it as usize));
                    flags.for_each(|flag| flag.store(true, Ordering::Relaxed));
                    continue;
                }
                MeetingRequest::Departure { rank: gone, at } => {
                    let at = Duration::from_nanos(at);
                    self.note_departure(Departure { witness: rank, rank: gone, at });
                    continue;
                }
            };
            let reply = select! {
                reply = reply => match reply {
                    Ok(reply) => reply,
                    Err(cause) => return Ok(cause),
                },
                // A rank sends nothing while it waits for a reply, so this is a hang-up.
                _ = socket.read_u8() => return Err(ErrorKind::UnexpectedEof.into()),
            };
            self.reply_to_others_first(rank, exchanges).await;
            socket.write_all(&reply).await?;
            self.set_replied(rank, exchanges);
        }
    }

    /// Rank 0 may exit as soon as it has a reply, and its server would never send the other ranks' replies.
    async fn reply_to_others_first(&self, rank: u32, exchanges: u64) {
        if self.is_a_rank && rank == 0 {
            let mut replied = self.replied.subscribe();
            while replied.borrow_and_update()[1..].iter().any(|&count| count < exchanges)
                && timeout(REPLY_TIMEOUT, replied.changed()).await.is_ok()
            {}
        }
    }

    fn set_replied(&self, rank: u32, exchanges: u64) {
        self.replied.send_modify(|replied| replied[rank as usize] = exchanges);
    }
}

/// `accept` also reports what has happened to a connection while it waited.
fn concerns_one_connection(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        ConnectionAborted | ConnectionReset | HostUnreachable | NetworkDown | NetworkUnreachable
    )
}
