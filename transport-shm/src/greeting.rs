//! The one message that each side of a handshake sends: a greeting, or a refusal.
//!
//! Every version starts a message with the same magic and its own number, so that a mismatch can
//! be told from noise.

#![forbid(unsafe_code)]

use crate::geometry::Geometry;

const MAGIC: [u8; 8] = *b"telpher\0";
const GREETING: u8 = 1;
const REFUSAL: u8 = 2;

/// No message is longer.
pub(crate) const LONGEST: usize = 256;

/// Who speaks to whom, and which rings it would make. Those of the connector count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub key: [u8; 16],
    pub from: u32,
    pub to: u32,
    pub geometry: Geometry,
    /// The number of each ring's first frame.
    pub first: u32,
    /// The address of a random word in the speaker's memory, and that word.
    pub cookie: [u64; 2],
}

impl Greeting {
    pub fn encode(&self, version: u16) -> Vec<u8> {
        let mut bytes = preamble(version, GREETING);
        bytes.extend(self.key);
        let numbers = [self.from, self.to, self.geometry.slots(), self.geometry.bulk(), self.first];
        bytes.extend(numbers.into_iter().flat_map(u32::to_le_bytes));
        bytes.extend(self.cookie.into_iter().flat_map(u64::to_le_bytes));
        bytes
    }

    /// Reads a greeting, or says why there is none. An empty message is a hang-up.
    pub fn decode(mut bytes: &[u8], version: u16) -> Result<Self, String> {
        if bytes.is_empty() {
            return Err("the peer hung up during the handshake".to_owned());
        }
        let bytes = &mut bytes;
        let noise = || "the handshake is not Telpher's".to_owned();
        take(bytes).filter(|magic| *magic == MAGIC).ok_or_else(noise)?;
        let theirs = take(bytes).map(u16::from_le_bytes).ok_or_else(noise)?;
        if theirs != version {
            return Err(format!(
                "the peer speaks version {theirs} of the protocol and this process version \
                 {version} (build both with the same Telpher)"
            ));
        }
        match take(bytes) {
            Some([GREETING]) => Self::fields(bytes).ok_or_else(noise),
            Some([REFUSAL]) => Err(format!("the peer refused: {}", String::from_utf8_lossy(bytes))),
            _ => Err(noise()),
        }
    }

    fn fields(bytes: &mut &[u8]) -> Option<Self> {
        let key = take(bytes)?;
        let mut number = || take(bytes).map(u32::from_le_bytes);
        let (from, to) = (number()?, number()?);
        let (geometry, first) = (Geometry::new(number()?, number()?)?, number()?);
        let cookie = [take(bytes)?, take(bytes)?].map(u64::from_le_bytes);
        Some(Self { key, from, to, geometry, first, cookie })
    }
}

pub(crate) fn refusal(version: u16, reason: &str) -> Vec<u8> {
    let mut bytes = preamble(version, REFUSAL);
    bytes.extend(reason.bytes().take(LONGEST - bytes.len()));
    bytes
}

fn preamble(version: u16, kind: u8) -> Vec<u8> {
    [&MAGIC[..], &version.to_le_bytes(), &[kind]].concat()
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vendor::Vendor;

    fn greeting() -> Greeting {
        let geometry = Geometry::choose(None, 2, u64::MAX, Vendor::Other);
        Greeting { key: [7; 16], from: 1, to: 2, geometry, first: 3, cookie: [4, 5] }
    }

    #[test]
    fn only_a_whole_greeting_is_read() {
        let bytes = greeting().encode(9);
        assert!(Greeting::decode(&bytes, 9) == Ok(greeting()));
        assert!((0..bytes.len()).all(|len| Greeting::decode(&bytes[..len], 9).is_err()));
    }

    #[test]
    fn no_changed_bit_goes_unnoticed() {
        let bytes = greeting().encode(9);
        for bit in 0..8 * bytes.len() {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(Greeting::decode(&changed, 9) != Ok(greeting()), "bit {bit}");
        }
    }
}
