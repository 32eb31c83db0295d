//! What a guest and its host say to each other.
//!
//! After both have proved the key, the guest gives the job's size and name, and gets an [`Answer`] that holds
//! the job's salt. It then sends any number of [`Request`]s. When the meeting fails, rank 0 answers the next of those
//! without waiting for it, and hangs up.
//!
//! Numbers are little-endian, and a string of bytes has its length in front.

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use telpher_auth::{Handshake, Key, Parameters, Refusal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};

use super::door::Line;

/// The version of this conversation, and of the cards.
pub(super) const VERSION: u16 = 4;

/// A card holds a few addresses, or something for each of a few thousand ranks.
const LONGEST_CARD: usize = 1 << 20;

/// The cards of an exchange (none for any other question), or why the meeting has failed.
pub(super) type Answer = Result<Vec<Vec<u8>>, String>;

const REFUSAL: u32 = u32::MAX;

/// The host's name in a handshake. It depends on the job's, so that a guest knows another job's host from one of its
/// own that has another key. The job's whole name is compared afterwards.
pub(super) fn host_name(job: &str) -> u32 {
    u128::from_le_bytes(terms(None, 0).key.mac(&[job.as_bytes()])) as u32
}

/// Without a key, both sides prove one that everybody knows, and rely on being the same user.
pub(super) fn terms(key: Option<Key>, me: u32) -> Parameters {
    Parameters { key: key.unwrap_or([0; 16].into()), version: VERSION, purpose: *b"meet", me }
}

/// The key of one job's links. Two jobs that are given the same key get different ones, and a job
/// that is given none has a salt that only its ranks have seen.
pub(super) fn job_key(key: Option<Key>, salt: &[u8]) -> Key {
    terms(key, 0).key.derive(salt)
}

/// Runs a handshake to its end, and returns the other side's name.
pub(super) async fn shake(
    line: &mut (impl AsyncRead + AsyncWrite + Unpin),
    mut handshake: Handshake,
) -> io::Result<Result<u32, Refusal>> {
    loop {
        line.write_all(&handshake.take_output()).await?;
        if let Some(outcome) = handshake.outcome() {
            return Ok(outcome);
        }
        let mut bytes = vec![0; handshake.wants()];
        line.read_exact(&mut bytes).await?;
        handshake.receive(&bytes);
    }
}

pub(super) enum Request {
    /// Asks for an exchange or, without a card, for the cause of a failure that is expected.
    Question { patience: Duration, card: Option<Vec<u8>> },
    /// Tells the launcher that the guest saw `rank` leave, at this time of the monotonic clock. It gets no answer.
    Departure { rank: u32, at: Duration },
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        let (time, kind, rest) = match self {
            Self::Question { patience, card: None } => (patience, 0, Vec::new()),
            Self::Question { patience, card: Some(card) } => (patience, 1, encode_string(card)),
            Self::Departure { rank, at } => (at, 2, rank.to_le_bytes().into()),
        };
        [&(time.as_nanos() as u64).to_le_bytes()[..], &[kind], &rest].concat()
    }

    pub async fn read(from: &mut Line) -> io::Result<Self> {
        let time = Duration::from_nanos(from.read_u64_le().await?);
        Ok(match from.read_u8().await? {
            0 => Self::Question { patience: time, card: None },
            2 => Self::Departure { rank: from.read_u32_le().await?, at: time },
            _ => Self::Question { patience: time, card: Some(read_string(from).await?) },
        })
    }
}

/// Every guest gets the same cards at once, so they are not copied whole for each.
pub(super) async fn write_answer(
    to: &mut Line,
    answer: Result<&[Vec<u8>], &str>,
) -> io::Result<()> {
    let cause = [answer.err().unwrap_or_default().into()];
    let (count, strings) =
        answer.map_or((REFUSAL, &cause[..]), |cards| (cards.len() as u32, cards));
    let mut to = BufWriter::new(to);
    to.write_u32_le(count).await?;
    to.write_u64_le(strings.iter().map(|string| 4 + string.len() as u64).sum()).await?;
    for string in strings {
        to.write_u32_le(string.len() as u32).await?;
        to.write_all(string).await?;
    }
    to.flush().await
}

/// Reads an answer that should hold `count` cards, and nothing that follows it.
pub(super) async fn read_answer(from: &mut Line, count: u32) -> io::Result<Answer> {
    let (given, len) = (from.read_u32_le().await?, from.read_u64_le().await?);
    let from = &mut BufReader::new(from.take(len));
    match given {
        REFUSAL => Ok(Err(String::from_utf8_lossy(&read_string(from).await?).into_owned())),
        given if given == count => {
            let mut cards = vec![];
            for _ in 0..count {
                cards.push(read_string(from).await?);
            }
            Ok(Ok(cards))
        }
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub(super) fn encode_string(string: &[u8]) -> Vec<u8> {
    [&(string.len() as u32).to_le_bytes(), string].concat()
}

pub(super) async fn read_string(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let len = from.read_u32_le().await? as usize;
    if len > LONGEST_CARD {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut string = vec![0; len];
    from.read_exact(&mut string).await?;
    Ok(string)
}
