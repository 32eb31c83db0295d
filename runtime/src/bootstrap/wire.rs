//! What a rank and its launcher say to each other.
//!
//! The rank sends a [`Hello`] and then any number of [`Request`]s. Each gets an [`Answer`]. Numbers
//! are little-endian, and a string of bytes has its length in front.

#![forbid(unsafe_code)]

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;

/// The version of this conversation. It stands first in a hello, and a refusal never changes its
/// form, so that any two versions can tell each other that they differ.
pub(super) const VERSION: u32 = 1;

/// A card holds a few addresses, or something for each of a few thousand ranks.
const LONGEST_CARD: usize = 1 << 20;

/// The cards of an exchange (none for any other question), or why the meeting has failed.
pub(super) type Answer = Result<Vec<Vec<u8>>, String>;

const REFUSAL: u32 = u32::MAX;

/// Who a rank takes itself to be.
#[derive(Clone, Copy)]
pub(super) struct Hello {
    pub version: u32,
    pub rank: u32,
    pub ranks: u32,
    pub key: u128,
}

impl Hello {
    pub fn encode(self) -> Vec<u8> {
        let mut bytes = [self.version, self.rank, self.ranks].map(u32::to_le_bytes).concat();
        bytes.extend(self.key.to_le_bytes());
        bytes
    }

    /// The rest of a hello is read only if its version is ours.
    pub async fn read(from: &mut UnixStream) -> io::Result<Self> {
        let mut hello = Self { version: from.read_u32_le().await?, rank: 0, ranks: 0, key: 0 };
        if hello.version == VERSION {
            hello.rank = from.read_u32_le().await?;
            hello.ranks = from.read_u32_le().await?;
            hello.key = from.read_u128_le().await?;
        }
        Ok(hello)
    }
}

/// Asks for an exchange or, without a card, for the cause of a failure that is expected.
pub(super) struct Request {
    pub patience: Duration,
    pub card: Option<Vec<u8>>,
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = (self.patience.as_millis() as u64).to_le_bytes().to_vec();
        bytes.push(self.card.is_some().into());
        self.card.iter().for_each(|card| put_string(&mut bytes, card));
        bytes
    }

    pub async fn read(from: &mut UnixStream) -> io::Result<Self> {
        let patience = Duration::from_millis(from.read_u64_le().await?);
        let card = if from.read_u8().await? == 0 { None } else { Some(read_string(from).await?) };
        Ok(Self { patience, card })
    }
}

pub(super) fn encode_answer(answer: Result<&[Vec<u8>], &String>) -> Vec<u8> {
    let mut bytes = answer.map_or(REFUSAL, |cards| cards.len() as u32).to_le_bytes().to_vec();
    match answer {
        Ok(cards) => cards.iter().for_each(|card| put_string(&mut bytes, card)),
        Err(cause) => put_string(&mut bytes, cause.as_bytes()),
    }
    bytes
}

/// Reads an answer that should hold `count` cards.
pub(super) async fn read_answer(from: &mut UnixStream, count: u32) -> io::Result<Answer> {
    // Nothing follows an answer, so the buffer ends up empty.
    let from = &mut tokio::io::BufReader::new(from);
    match from.read_u32_le().await? {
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

fn put_string(into: &mut Vec<u8>, string: &[u8]) {
    into.extend((string.len() as u32).to_le_bytes());
    into.extend(string);
}

async fn read_string(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let len = from.read_u32_le().await? as usize;
    if len > LONGEST_CARD {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut string = vec![0; len];
    from.read_exact(&mut string).await?;
    Ok(string)
}

/// Anybody on the machine can reach an abstract socket, so each side asks the kernel who the other
/// is. Root is allowed for, since a rank may run under `setpriv` or `sudo`.
pub(super) fn is_trusted(other: &UnixStream) -> io::Result<bool> {
    let (ours, theirs) = (rustix::process::geteuid().as_raw(), other.peer_cred()?.uid());
    Ok(ours == theirs || ours == 0 || theirs == 0)
}

/// The path by which tokio knows the abstract socket `name`.
pub(super) fn abstract_path(name: &str) -> String {
    format!("\0{name}")
}
