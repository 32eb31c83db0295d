//! The host's side of a meeting. The host is Telpher's launcher or, under any other, rank 0.

#![forbid(unsafe_code)]

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::sync::PoisonError;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{FuturesUnordered, SelectAll};
use telpher_auth::{Handshake, Key, Refusal, nonce};
use tokio::io::AsyncReadExt;
use tokio::select;
use tokio::sync::{Mutex, mpsc, watch};

use super::door::{Door, Line, Party};
use super::guest::another_job;
use super::local::{Seat, Table};
use super::wire::{self, Request};
use crate::clock::{sleep, timeout};
use crate::config::variables;
use crate::warning::warn;
use crate::{Error, Result};

/// The callers that may be proving the key at one time. Others wait in the kernel's backlog.
pub(super) const MOST_HANDSHAKES: usize = 128;
/// How long a caller has for that. A rank needs two round trips, unless the machine is swamped.
const HANDSHAKE: Duration = Duration::from_secs(60);
/// How long it has while others are kept waiting. A rank that is cut off calls again.
const CROWDED_HANDSHAKE: Duration = Duration::from_secs(1);

/// How long rank 0 waits for another rank to take its answer.
const LAST_WORD: Duration = Duration::from_secs(5);

/// The refusals that are reported, so that a stranger cannot fill the job's log.
const MOST_WARNINGS: usize = 8;

/// How long a rank may take to exit over a departure that it has seen. Its own closing may take half of that.
const RECENT: Duration = Duration::from_secs(10);

/// In `Host::answered`, a rank that is owed nothing.
const ABSENT: u64 = u64::MAX;

/// That `witness` saw `rank` leave the job or a collective, and when.
#[derive(Clone, Copy)]
pub(crate) struct Departure {
    pub witness: u32,
    pub rank: u32,
    pub at: Duration,
}

/// Holds the meeting of one job's ranks.
pub(crate) struct Host {
    /// What a caller must prove. Without one, only this user on this machine is let in.
    key: Option<Key>,
    job: String,
    salt: [u8; 16],
    pub(super) table: Table,
    /// Whether this is rank 0, and not a launcher that outlives the ranks.
    is_a_rank: bool,
    /// For each rank, how many exchanges it has been sent the cards of.
    answered: watch::Sender<Vec<u64>>,
    refusals: AtomicUsize,
    departures: std::sync::Mutex<Vec<Departure>>,
    to_open: mpsc::UnboundedSender<Door>,
    opened: Mutex<mpsc::UnboundedReceiver<Door>>,
}

impl Host {
    /// A launcher's meeting, and what every rank must be told beside its own number. A variable,
    /// unlike a descriptor, gets through any wrapper script.
    pub fn for_launcher(ranks: u32) -> Result<(Self, [(&'static str, String); 3])> {
        let (name, passphrase) = (super::hex(nonce()), super::hex(nonce()));
        let name = format!("telpher-job-{name}");
        let key = Key::from_passphrase(passphrase.as_bytes());
        let host = Self { is_a_rank: false, ..Self::for_rank_0(ranks, Some(key), String::new()) };
        host.open(Door::local(&name).map_err(|e| Error::system("open the launcher's socket", e))?);
        let size = (variables::SIZE, ranks.to_string());
        Ok((host, [size, (variables::LAUNCHER, name), (variables::LAUNCHER_KEY, passphrase)]))
    }

    pub(super) fn for_rank_0(ranks: u32, key: Option<Key>, job: String) -> Self {
        let (to_open, opened) = mpsc::unbounded_channel();
        Self {
            key,
            job,
            salt: nonce(),
            table: Table::new(ranks),
            is_a_rank: true,
            answered: watch::Sender::new(vec![ABSENT; ranks as usize]),
            refusals: AtomicUsize::new(0),
            departures: Default::default(),
            to_open,
            opened: Mutex::new(opened),
        }
    }

    pub(super) fn job_key(&self) -> Key {
        wire::job_key(self.key, &self.salt)
    }

    /// Takes callers from `door` too, whether or not it is already serving.
    pub(super) fn open(&self, door: Door) {
        let _ = self.to_open.send(door);
    }

    /// Tells those who wait for `rank` that it will not come, and how it ended.
    pub fn dismiss(&self, rank: u32, how: &str) {
        self.table.leave(rank, how);
    }

    /// What the ranks have told their launcher that may bear on a failure at that time.
    pub fn departures(&self, failed_at: Duration) -> Vec<Departure> {
        let all = self.departures.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter(|seen| seen.at + RECENT >= failed_at).copied().collect()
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
        let mut callers = SelectAll::new();
        let is_crowded = watch::Sender::new(false);
        let (mut handshakes, mut guests) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            let is_full = handshakes.len() == MOST_HANDSHAKES;
            is_crowded.send_if_modified(|was| std::mem::replace(was, is_full) != is_full);
            select! {
                Some(door) = opened.recv() => callers.push(door.callers()),
                Some(caller) = callers.next(), if !is_full => match caller {
                    Ok((line, party)) => handshakes.push(self.receive(line, party, &is_crowded)),
                    Err(error) if concerns_only_the_caller(&error) => {}
                    Err(error) => {
                        callers.clear();
                        self.table.fail(format!("the meeting's host cannot take a call: {error}"));
                    }
                },
                Some(admitted) = handshakes.next() => if let Some((line, seat)) = admitted {
                    guests.push(self.attend(line, seat));
                },
                Some(()) = guests.next() => {}
            }
        }
    }

    /// Lets a caller in, unless it is refused or takes too long.
    async fn receive(
        &self,
        mut line: Line,
        party: Party,
        is_crowded: &watch::Sender<bool>,
    ) -> Option<(Line, Seat)> {
        let is_in_the_way = async {
            sleep(CROWDED_HANDSHAKE).await;
            drop(is_crowded.subscribe().wait_for(|&is_crowded| is_crowded).await);
        };
        let verdict = select! {
            biased;
            verdict = timeout(HANDSHAKE, self.admit(&mut line, party)) => verdict.ok()?.ok()?,
            () = is_in_the_way => return None,
        };
        if let Err(cause) = &verdict
            && self.refusals.fetch_add(1, Ordering::Relaxed) < MOST_WARNINGS
        {
            warn(format_args!("the job's meeting has refused {party}: {cause}"));
        }
        Some((line, verdict.ok()?))
    }

    async fn admit(&self, line: &mut Line, party: Party) -> io::Result<Result<Seat, String>> {
        // One that is not trusted fails to prove a key that nobody has, and so learns why.
        let key = if party.is_trusted(self.key.is_some()) { self.key } else { Some(Key::random()) };
        let handshake = Handshake::accept(wire::terms(key, wire::host_name(&self.job)));
        let rank = match wire::shake(line, handshake).await? {
            Ok(rank) => rank,
            Err(Refusal::Name { .. }) => return Ok(Err(another_job(&self.job))),
            Err(refusal) => return Ok(Err(refusal.to_string())),
        };
        let (size, ranks) = (line.read_u32_le().await?, self.table.ranks);
        let job = String::from_utf8_lossy(&wire::read_string(line).await?).into_owned();
        if self.is_a_rank && self.table.has_failed() {
            // The caller may belong to the next job at this address, and will call again.
            return Err(ErrorKind::ConnectionAborted.into());
        }
        let seat = if job != self.job {
            Err(another_job(&job))
        } else if size == ranks {
            self.table.seat(rank)
        } else {
            Err(format!("rank {rank} was told of {size} ranks, but the job has {ranks}"))
        };
        let welcome = [self.salt.to_vec()];
        wire::write_answer(line, seat.as_ref().map(|_| &welcome[..]).map_err(|cause| &**cause))
            .await?;
        Ok(seat)
    }

    /// Answers one rank until the meeting fails, as it does if that rank hangs up.
    pub(super) async fn attend(&self, mut line: Line, mut seat: Seat) {
        let rank = seat.rank;
        self.note(rank, 0);
        let failure = self.answer(&mut line, &mut seat).await;
        drop(seat);
        self.let_others_hear_first(rank, ABSENT).await;
        if let Ok(cause) = failure {
            let _ = wire::write_answer(&mut line, Err(&cause)).await;
        }
        self.note(rank, ABSENT);
    }

    /// Returns why the meeting has failed.
    async fn answer(&self, line: &mut Line, seat: &mut Seat) -> io::Result<String> {
        let (rank, mut exchanges) = (seat.rank, 0);
        loop {
            let request = select! {
                request = Request::read(line) => request?,
                cause = self.table.failure(), if self.is_a_rank => return Ok(cause),
            };
            let (patience, card) = match request {
                Request::Question { patience, card } => (patience, card),
                Request::Departure { rank: gone, at } => {
                    self.note_departure(Departure { witness: rank, rank: gone, at });
                    continue;
                }
            };
            exchanges += u64::from(card.is_some());
            let answer = async {
                match card {
                    Some(card) => seat.exchange_within(card, patience).await,
                    None => {
                        timeout(patience, self.table.failure()).await.map_or(Ok([].into()), Err)
                    }
                }
            };
            let cards = select! {
                answer = answer => match answer {
                    Ok(cards) => cards,
                    Err(cause) => return Ok(cause),
                },
                // A rank that is waiting for its answer says nothing, so this one has hung up.
                _ = line.read_u8() => return Err(ErrorKind::UnexpectedEof.into()),
            };
            self.let_others_hear_first(rank, exchanges).await;
            wire::write_answer(line, Ok(&cards)).await?;
            self.note(rank, exchanges);
        }
    }

    /// Rank 0 may exit as soon as it has an answer, and would take the others' answers with it.
    async fn let_others_hear_first(&self, rank: u32, exchanges: u64) {
        if self.is_a_rank && rank == 0 {
            let mut answered = self.answered.subscribe();
            while answered.borrow_and_update()[1..].iter().any(|&count| count < exchanges)
                && timeout(LAST_WORD, answered.changed()).await.is_ok()
            {}
        }
    }

    fn note(&self, rank: u32, exchanges: u64) {
        self.answered.send_modify(|answered| answered[rank as usize] = exchanges);
    }
}

/// `accept` also reports what has happened to a connection while it waited.
fn concerns_only_the_caller(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        ConnectionAborted | ConnectionReset | HostUnreachable | NetworkDown | NetworkUnreachable
    )
}
