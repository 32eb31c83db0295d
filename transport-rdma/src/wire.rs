//! What crosses a link. Numbers are little-endian.
//!
//! A message is one or more frames, and its immediate data counts the credits that it returns.
//!
//! ```text
//! frame   body length: u64 | header: 3 × u64 | body | zeroes to a multiple of 8, if a frame follows
//! ```

#![forbid(unsafe_code)]

use telpher_auth::Key;

use crate::verbs::Path;

/// The fixed part of a frame, which means nothing to this crate.
pub type Header = [u64; 3];

/// The bytes of a frame before its body.
pub(crate) const PREFIX: usize = 32;

/// Where a frame starts that follows `len` bytes.
#[inline]
pub(crate) fn next_frame(len: usize) -> usize {
    len.next_multiple_of(8)
}

/// Writes a frame after the first `used` bytes of `message`, and returns the new length.
#[inline]
pub(crate) fn write_frame(
    message: &mut [u8],
    used: usize,
    header: Header,
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> usize {
    let start = next_frame(used);
    // The slot's last message may have been for another peer.
    message[used..start].iter_mut().for_each(|byte| *byte = 0);
    let (prefix, body) = message[start..start + PREFIX + len].split_at_mut(PREFIX);
    let words = [len as u64, header[0], header[1], header[2]];
    prefix.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    fill(body);
    start + PREFIX + len
}

/// The frame at `start`, and where the next would be. `None` if it is cut short.
#[inline]
pub(crate) fn read_frame(message: &[u8], start: usize) -> Option<(Header, &[u8], usize)> {
    let (prefix, rest) = message.get(start..)?.split_first_chunk::<PREFIX>()?;
    let word = |index: usize| u64::from_le_bytes(prefix.as_chunks().0[index]);
    let body = rest.get(..usize::try_from(word(0)).ok()?)?;
    Some(([word(1), word(2), word(3)], body, next_frame(start + PREFIX + body.len())))
}

const MAGIC: [u8; 4] = *b"TLPH";

/// What each side says of itself, within the 56 bytes that a connection request can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub version: u16,
    /// New for each hello. A request's is the challenge that its answer must meet.
    pub nonce: [u8; 16],
    pub from: u32,
    pub to: u32,
    pub slot_bytes: u32,
    pub window: u32,
    pub mtu: u8,
    pub read_depth: u8,
}

/// What a hello proves the key against. The key itself is never sent.
#[derive(Clone, Copy)]
pub(crate) enum Challenge {
    /// For a request: the one in the listener's contact.
    Request([u8; 16]),
    /// For its answer: the request's nonce.
    Answer([u8; 16]),
}

impl Challenge {
    fn with<'a>(&'a self, hello: &'a [u8]) -> [&'a [u8]; 3] {
        match self {
            Self::Request(challenge) => [b"telpher rdma request", challenge, hello],
            Self::Answer(challenge) => [b"telpher rdma answer", challenge, hello],
        }
    }
}

/// Why a connection is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the handshake is malformed")]
    Malformed,
    #[error("the two sides run different versions of Telpher")]
    Version,
    #[error("the two sides belong to different jobs")]
    Key,
    #[error("another rank listens at that address")]
    Rank,
    #[error("the two sides have been connected before")]
    Duplicate,
    #[error("both sides asked at once, and the other's request is the one to answer")]
    Crossed,
    #[error("the peer has as many RDMA links as its locked-memory limit allows (`ulimit -l`)")]
    Full,
}

impl Hello {
    pub fn encode(&self, key: Key, challenge: Challenge) -> Vec<u8> {
        let words = [self.from, self.to, self.slot_bytes, self.window].map(u32::to_le_bytes);
        let (version, path) = (self.version.to_le_bytes(), [self.mtu, self.read_depth]);
        let mut bytes = [&MAGIC[..], &version, &self.nonce, words.as_flattened(), &path].concat();
        bytes.extend(key.mac(&challenge.with(&bytes)));
        bytes
    }

    /// Reads a peer's hello, which may be padded, and checks it against this side's.
    pub fn answer(
        &self,
        whole: &[u8],
        key_of: impl FnOnce(u32) -> Key,
        challenge: Challenge,
    ) -> Result<Self, Refusal> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Refusal> {
            let (first, rest) = bytes.split_first_chunk().ok_or(Refusal::Malformed)?;
            *bytes = rest;
            Ok(*first)
        }
        let require = |holds: bool, refusal| if holds { Ok(()) } else { Err(refusal) };
        let bytes = &mut &whole[..];
        require(take(bytes)? == MAGIC, Refusal::Malformed)?;
        require(take(bytes)? == self.version.to_le_bytes(), Refusal::Version)?;
        let nonce = take(bytes)?;
        let mut word = || take(bytes).map(u32::from_le_bytes);
        let (from, to, slot_bytes, window) = (word()?, word()?, word()?, word()?);
        let [mtu, read_depth] = take(bytes)?;
        let said = &whole[..whole.len() - bytes.len()];
        require(key_of(from).verifies(&challenge.with(said), &take(bytes)?), Refusal::Key)?;
        require(to == self.from && from != to, Refusal::Rank)?;
        let workable =
            slot_bytes as usize >= PREFIX + 64 && window != 0 && mtu != 0 && read_depth != 0;
        require(workable, Refusal::Malformed)?;
        Ok(Self { nonce, from, to, slot_bytes, window, mtu, read_depth, ..*self })
    }

    /// What this side and `theirs` can both do.
    pub fn path(&self, theirs: &Self) -> Path {
        Path { mtu: self.mtu.min(theirs.mtu), read_depth: self.read_depth.min(theirs.read_depth) }
    }
}

impl Refusal {
    const ALL: [Self; 7] = [
        Self::Malformed,
        Self::Version,
        Self::Key,
        Self::Rank,
        Self::Duplicate,
        Self::Crossed,
        Self::Full,
    ];

    pub fn encode(self) -> Vec<u8> {
        [&MAGIC[..], &[self as u8]].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let code = *bytes.strip_prefix(&MAGIC)?.first()?;
        Self::ALL.into_iter().find(|&refusal| refusal as u8 == code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Hello = Hello {
        version: 1,
        nonce: [7; 16],
        from: 0,
        to: 1,
        slot_bytes: 4096,
        window: 4,
        mtu: 5,
        read_depth: 16,
    };
    const THEIRS: Hello = Hello { from: 1, to: 0, mtu: 3, nonce: [9; 16], ..OURS };
    const KEY: [u8; 16] = *b"sixteen byte key";
    const CHALLENGE: Challenge = Challenge::Request([1; 16]);

    fn encode(hello: Hello) -> Vec<u8> {
        hello.encode(KEY.into(), CHALLENGE)
    }

    fn answer(bytes: &[u8]) -> Result<Hello, Refusal> {
        OURS.answer(bytes, |_| KEY.into(), CHALLENGE)
    }

    #[test]
    fn hello_proves_the_key_for_one_challenge_and_does_not_hold_it() {
        assert!(!encode(THEIRS).windows(16).any(|bytes| bytes == KEY));
        for (key, challenge) in [
            ([8; 16], CHALLENGE),
            (KEY, Challenge::Request([2; 16])),
            (KEY, Challenge::Answer([1; 16])),
        ] {
            assert_eq!(answer(&THEIRS.encode(key.into(), challenge)), Err(Refusal::Key));
        }
        for changed in 6..56 {
            let mut bytes = encode(THEIRS);
            bytes[changed] ^= 1;
            assert_eq!(answer(&bytes), Err(Refusal::Key), "byte {changed}");
        }
        assert_eq!(Refusal::decode(&Refusal::Key.encode()), Some(Refusal::Key));
    }

    #[test]
    fn hello_fits_a_connection_request_and_survives_padding() {
        let mut bytes = encode(THEIRS);
        assert!(bytes.len() <= 56);
        assert!((0..bytes.len()).all(|len| answer(&bytes[..len]) == Err(Refusal::Malformed)));
        bytes.resize(196, 0);
        assert_eq!(answer(&bytes), Ok(THEIRS));
    }

    #[test]
    fn unacceptable_hello_is_refused_with_its_reason() {
        for (hello, refusal) in [
            (Hello { version: 2, ..THEIRS }, Refusal::Version),
            (Hello { to: 2, ..THEIRS }, Refusal::Rank),
            (Hello { from: 0, ..THEIRS }, Refusal::Rank),
            (Hello { slot_bytes: 8, ..THEIRS }, Refusal::Malformed),
            (Hello { window: 0, ..THEIRS }, Refusal::Malformed),
            (Hello { read_depth: 0, ..THEIRS }, Refusal::Malformed),
        ] {
            assert_eq!(answer(&encode(hello)), Err(refusal));
            assert_eq!(Refusal::decode(&refusal.encode()), Some(refusal));
        }
    }

    #[test]
    fn frames_share_a_message_and_leave_no_stale_bytes_between_them() {
        let mut message = [0xee; 128];
        let first = write_frame(&mut message, 0, [1, 2, 3], 3, |body| body.fill(9));
        let len = write_frame(&mut message, first, [4, 5, 6], 0, |_| ());
        assert!(!message[..len].contains(&0xee));
        assert_eq!(read_frame(&message[..len], 0), Some(([1, 2, 3], &[9, 9, 9][..], 40)));
        assert_eq!(read_frame(&message[..len], 40), Some(([4, 5, 6], &[][..], len)));
    }

    #[test]
    fn frame_that_is_cut_short_or_claims_too_much_is_refused() {
        let mut message = [0; 64];
        let len = write_frame(&mut message, 0, [0; 3], 8, |_| ());
        assert!((0..len).all(|cut| read_frame(&message[..cut], 0).is_none()));
        message[..8].fill(0xff);
        assert_eq!(read_frame(&message, 0), None);
    }
}
