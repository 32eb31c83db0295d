//! The one message that each side of a handshake sends: a signed greeting, or a refusal.

#![forbid(unsafe_code)]

use std::io;

use serde::{Deserialize, Serialize};
use telpher_auth::Refusal;
use telpher_auth::codec::{self, Preamble, Reason};

const MAGIC: &[u8] = b"telpher\0";

/// No message is longer.
pub(crate) const MAX_LEN: usize = Reason::MAX_LEN + 16;

/// The payload that each side signs. The link gets the rings that the connector describes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub slots: u32,
    pub bulk: u32,
    /// The number of each ring's first frame.
    pub first: u32,
    /// The address of a random word in the sender's memory, and that word.
    pub cookie: [u64; 2],
}

pub(crate) fn encode(version: u16, message: Result<Vec<u8>, Reason>) -> Vec<u8> {
    Preamble { magic: MAGIC, version }.prepend(&codec::encode(&message))
}

/// The signed greeting in a message, or why there is none. An empty message is a hang-up.
pub(crate) fn decode(version: u16, bytes: &[u8]) -> io::Result<Vec<u8>> {
    if bytes.is_empty() {
        return Err(io::Error::other("the peer hung up during the handshake"));
    }
    let body = Preamble { magic: MAGIC, version }.strip(bytes).map_err(explain)?;
    let (message, _): (Result<_, Reason>, _) = codec::decode_prefix(body).map_err(explain)?;
    message.map_err(|reason| io::Error::other(format!("the peer refused: {reason}")))
}

/// Words a refusal so that it reads the same on both sides.
pub(crate) fn explain(refusal: impl Into<Refusal>) -> io::Error {
    io::Error::other(match refusal.into() {
        Refusal::Stranger | Refusal::Purpose => "the handshake is not Telpher's".to_owned(),
        Refusal::Version { ours, theirs } => format!(
            "the peer speaks version {theirs} of the protocol and this process version {ours} \
             (build both with the same Telpher)"
        ),
        Refusal::Key => "authentication failed: the key is another job's".to_owned(),
        Refusal::Name { wanted, found } => {
            format!("the connector has asked for rank {wanted} and reached rank {found}")
        }
        Refusal::Replay(peer) => format!("a request of rank {peer} has been repeated"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_message_is_read_and_the_longest_refusal_fits() {
        let bytes = encode(9, Ok(vec![7; 60]));
        assert_eq!(decode(9, &bytes).unwrap(), [7; 60]);
        assert!((0..bytes.len()).all(|len| decode(9, &bytes[..len]).is_err()));
        assert!(encode(9, Err("x".repeat(5000).into())).len() <= MAX_LEN);
    }

    #[test]
    fn another_version_is_named_whatever_follows_its_number() {
        let error = decode(9, b"telpher\0\x06\0\x01...").unwrap_err();
        assert!(error.to_string().contains("speaks version 6"));
    }
}
