//! What a client and a listener say to each other once both have proved the key.
//!
//! Each thing that is said has its length in front. So has each string in it. Numbers are little-endian.

use std::io;

use bytes::{Buf, BufMut};
use telpher_auth::{Handshake, Key, Parameters};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::config::MOST_CONNECTIONS;
use crate::peer::PeerId;
use crate::transport::WIRE_VERSION;
use crate::transport::open::KINDS;

/// Longer than any address, and than most reasons. The rest of one is cut off.
const LONGEST_STRING: usize = 1000;
const LONGEST: usize = (KINDS.len() + 1) * LONGEST_STRING;

/// The names of the two sides in the proof.
const LISTENER: u32 = 0;
const CLIENT: u32 = 1;

/// Without a key, both sides prove one that everybody knows.
fn terms(key: Option<Key>, me: u32) -> Parameters {
    Parameters { key: key.unwrap_or([0; 16].into()), version: WIRE_VERSION, purpose: *b"conn", me }
}

pub(crate) fn dial(key: Option<Key>) -> Handshake {
    Handshake::connect(terms(key, CLIENT), LISTENER)
}

pub(crate) fn answer(key: Option<Key>) -> Handshake {
    Handshake::accept(terms(key, LISTENER))
}

/// What only the two sides of one connection know.
pub(super) struct Secrets {
    /// The key of its link.
    pub ticket: [u8; 16],
    pub mark: u64,
}

impl Secrets {
    pub fn new(key: Option<Key>, salt: &[u8; 16]) -> Self {
        let ticket = terms(key, LISTENER).key.derive(salt);
        Self { ticket: ticket.into(), mark: u128::from_le_bytes(ticket.mac(&[b"mark"])) as u64 }
    }
}

/// For each of [`KINDS`], the listener's address, or why it does not have that transport.
pub(super) type Ways = [Result<Vec<u8>, String>; KINDS.len()];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Offer {
    Welcome {
        id: PeerId,
        salt: [u8; 16],
        ways: Ways,
    },
    /// The listener has this many connections, and takes no more.
    Full(u32),
    /// The client must first [prove its user](super::same_user). Another offer follows.
    Challenge {
        socket: [u8; 16],
        challenge: [u8; 16],
    },
    /// It has not.
    Refused,
}

impl Offer {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        match self {
            Self::Full(limit) => bytes = [&[1][..], &limit.to_le_bytes()].concat(),
            Self::Challenge { socket, challenge } => bytes = [&[2][..], socket, challenge].concat(),
            Self::Refused => bytes.put_u8(3),
            Self::Welcome { id, salt, ways } => {
                bytes.put_u8(0);
                bytes.put_u32_le(id.0);
                bytes.put_slice(salt);
                for way in ways {
                    bytes.put_u8(way.is_err().into());
                    put_string(&mut bytes, way.as_deref().unwrap_or_else(|why| why.as_bytes()));
                }
            }
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        match (bytes.try_get_u8().ok()?, bytes.as_chunks()) {
            (0, _) => {}
            (1, _) => return Some(Self::Full(u32::from_le_bytes(bytes.try_into().ok()?))),
            (2, (&[socket, challenge], [])) => return Some(Self::Challenge { socket, challenge }),
            (3, ([], [])) => return Some(Self::Refused),
            _ => return None,
        }
        let number = bytes.try_get_u32_le().ok()?;
        // The client's tables are as long as its id.
        let id = Some(PeerId(number)).filter(|id| (1..=MOST_CONNECTIONS).contains(&id.index()))?;
        let salt = bytes.split_off(..16)?.try_into().ok()?;
        let mut way = |_| match flag(&mut bytes)? {
            false => Some(Ok(string(&mut bytes)?.to_vec())),
            true => Some(Err(text(&mut bytes)?)),
        };
        let ways = KINDS.iter().map(&mut way).collect::<Option<Vec<_>>>()?.try_into().ok()?;
        bytes.is_empty().then_some(Self::Welcome { id, salt, ways })
    }
}

/// Why the client has passed over each of the first [`KINDS`]. It has chosen the next.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Choice(pub Vec<String>);

impl Choice {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.iter().for_each(|why| put_string(&mut bytes, why.as_bytes()));
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let reasons = std::iter::from_fn(|| (!bytes.is_empty()).then(|| text(&mut bytes)));
        let reasons: Vec<_> = reasons.take(KINDS.len()).collect::<Option<_>>()?;
        (reasons.len() < KINDS.len()).then_some(Self(reasons))
    }

    pub(super) fn kind(&self) -> crate::TransportKind {
        KINDS[self.0.len()]
    }

    pub(super) fn passed_over(&self) -> Vec<(crate::TransportKind, String)> {
        KINDS.into_iter().zip(self.0.iter().cloned()).collect()
    }
}

fn put_string(bytes: &mut Vec<u8>, string: &[u8]) {
    let string = &string[..string.len().min(LONGEST_STRING)];
    bytes.put_u16_le(string.len() as u16);
    bytes.put_slice(string);
}

fn flag(bytes: &mut &[u8]) -> Option<bool> {
    bytes.try_get_u8().ok().filter(|&flag| flag <= 1).map(|flag| flag == 1)
}

fn string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.try_get_u16_le().ok().map(usize::from).filter(|&len| len <= LONGEST_STRING)?;
    bytes.split_off(..len)
}

/// It ends up in logs, so it is made printable.
fn text(bytes: &mut &[u8]) -> Option<String> {
    let printable = |&byte: &u8| if matches!(byte, b' '..=b'~') { byte.into() } else { '?' };
    Some(string(bytes)?.iter().map(printable).collect())
}

pub(super) async fn say(socket: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(bytes.len() as u16).to_le_bytes(), bytes].concat()).await
}

/// Reads one thing, and nothing that follows it.
pub(super) async fn hear<T>(
    socket: &mut TcpStream,
    decode: fn(&[u8]) -> Option<T>,
) -> io::Result<T> {
    let malformed = || io::Error::new(io::ErrorKind::InvalidData, "its handshake is malformed");
    let len = usize::from(socket.read_u16_le().await?);
    let mut bytes = vec![0; Some(len).filter(|&len| len <= LONGEST).ok_or_else(malformed)?];
    socket.read_exact(&mut bytes).await?;
    decode(&bytes).ok_or_else(malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offer_survives_its_encoding_and_a_cut_one_is_refused() {
        let ways = [Ok(vec![0, 255]), Err("there is no device".to_owned()), Ok(Vec::new())];
        let welcome = Offer::Welcome { id: PeerId(3), salt: [9; 16], ways };
        let challenge = Offer::Challenge { socket: [1; 16], challenge: [2; 16] };
        for offer in [Offer::Full(7), welcome, challenge, Offer::Refused] {
            let bytes = offer.encode();
            assert!((0..bytes.len()).all(|len| Offer::decode(&bytes[..len]).is_none()));
            assert_eq!(Offer::decode(&bytes), Some(offer));
        }
    }

    #[test]
    fn id_that_would_take_large_tables_is_refused() {
        for id in [0, MOST_CONNECTIONS as u32 + 1, u32::MAX].map(PeerId) {
            let ways = [(); 3].map(|()| Ok(Vec::new()));
            assert_eq!(Offer::decode(&Offer::Welcome { id, salt: [0; 16], ways }.encode()), None);
        }
    }

    #[test]
    fn choice_names_a_transport_and_has_no_control_characters() {
        let decoded = |count| Choice::decode(&Choice(vec!["a\nb".to_owned(); count]).encode());
        assert_eq!(decoded(2), Some(Choice(vec!["a?b".to_owned(); 2])));
        assert_eq!(decoded(3), None);
    }
}
