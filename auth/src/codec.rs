//! The encoding of control messages: [postcard](https://docs.rs/postcard), over serde's derives.
//!
//! A decoded value takes memory in proportion to its input, whatever lengths that input claims. On a stream each
//! message is a [`frame`], whose length is checked before anything is allocated for it.

use std::io;

use serde::{Deserialize, Serialize};

use crate::Refusal;

/// The bytes are not a message of the expected type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("its handshake is malformed")]
pub struct Malformed;

impl From<Malformed> for io::Error {
    fn from(error: Malformed) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// Encodes a message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("a control message has a known length")
}

/// Encodes a message without allocating. Returns `None` if it does not fit `buffer`.
#[inline]
pub fn encode_into<'a>(message: &impl Serialize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    Some(postcard::to_slice(message, buffer).ok()?)
}

/// Decodes a message.
///
/// # Errors
/// Unless `bytes` are exactly one message.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Malformed> {
    let (message, rest) = decode_prefix(bytes)?;
    rest.is_empty().then_some(message).ok_or(Malformed)
}

/// Decodes a message that may be padded, and also returns the bytes that follow it.
///
/// # Errors
/// Unless `bytes` start with a whole message.
pub fn decode_prefix<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), Malformed> {
    postcard::take_from_bytes(bytes).map_err(|_| Malformed)
}

/// Encodes a message for a stream: its length as a little-endian `u32`, and then its bytes.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = encode(message);
    [&u32::try_from(body.len()).unwrap_or(u32::MAX).to_le_bytes(), &body[..]].concat()
}

/// The number of bytes that follow the first four of a [`frame`].
///
/// # Errors
/// If that is above `max`.
pub fn frame_len(prefix: [u8; 4], max: usize) -> Result<usize, Malformed> {
    Some(u32::from_le_bytes(prefix) as usize).filter(|&len| len <= max).ok_or(Malformed)
}

/// The start of a connection's first message. Its format never changes, so that any two versions can tell each other
/// from noise.
#[derive(Clone, Copy, Debug)]
pub struct Preamble {
    /// The first bytes.
    pub magic: &'static [u8],
    /// Follows them, little-endian.
    pub version: u16,
}

impl Preamble {
    /// The preamble, followed by `body`.
    pub fn prepend(self, body: &[u8]) -> Vec<u8> {
        [self.magic, &self.version.to_le_bytes(), body].concat()
    }

    /// What follows the preamble in `bytes`.
    ///
    /// # Errors
    /// [`Refusal::Version`] for another version's preamble, and [`Refusal::Stranger`] for anything else.
    pub fn strip(self, bytes: &[u8]) -> Result<&[u8], Refusal> {
        let rest = bytes.strip_prefix(self.magic).ok_or(Refusal::Stranger)?;
        let (version, body) = rest.split_first_chunk().ok_or(Refusal::Stranger)?;
        let (ours, theirs) = (self.version, u16::from_le_bytes(*version));
        if ours == theirs { Ok(body) } else { Err(Refusal::Version { ours, theirs }) }
    }
}

/// Why a peer has refused something. It ends up in logs, so it is cut short and made printable, on decoding too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
#[serde(from = "String")]
pub struct Reason(String);

impl Reason {
    /// The most bytes that are kept.
    pub const MAX_LEN: usize = 1000;
}

impl From<String> for Reason {
    fn from(text: String) -> Self {
        let printable = |byte: u8| if matches!(byte, b' '..=b'~') { byte.into() } else { '?' };
        Self(text.bytes().take(Self::MAX_LEN).map(printable).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Message = (u32, Vec<String>);

    #[test]
    fn only_a_whole_message_is_decoded() {
        let message = (70_000, vec!["some".to_owned(), "text".to_owned()]);
        let mut bytes = encode(&message);
        assert!((0..bytes.len()).all(|len| decode::<Message>(&bytes[..len]).is_err()));
        assert_eq!(decode(&bytes), Ok(message.clone()));
        bytes.push(0);
        assert_eq!(decode::<Message>(&bytes), Err(Malformed));
        assert_eq!(decode_prefix(&bytes), Ok((message, &[0][..])));
    }

    #[test]
    fn claimed_length_is_checked_before_anything_is_allocated() {
        assert_eq!(decode::<Vec<u64>>(&encode(&(u64::MAX >> 8))), Err(Malformed));
        let prefix = *frame(&[0u8; 9]).first_chunk().unwrap();
        assert_eq!([9, 8].map(|max| frame_len(prefix, max)), [Ok(9), Err(Malformed)]);
    }

    #[test]
    fn reason_is_short_and_printable_whoever_encoded_it() {
        let reason: Reason = decode(&encode(&"a\nb".repeat(1000))).unwrap();
        assert_eq!(reason.to_string(), "a?b".repeat(1000)[..Reason::MAX_LEN]);
    }
}
