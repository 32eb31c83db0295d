//! What a handshake carries in rdma_cm's private data, besides the proof of the key.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};
use telpher_auth::{Refusal, codec, proof::MAGIC};

use crate::verbs::Path;

/// What one side can do. Signed, it must fit the 56 bytes of a connection request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Capabilities {
    /// The size of a receive slot, as a power of two.
    pub slot_shift: u8,
    /// The floor of its window.
    pub credits: u16,
    pub mtu: u8,
    pub read_depth: u8,
}

impl Capabilities {
    /// Checks a peer's values. A slot must hold a frame with a body of 64 bytes.
    pub fn validate(self) -> Result<Self, Rejection> {
        let Self { slot_shift, credits, mtu, read_depth } = self;
        let is_workable = slot_shift >= 7 && credits != 0 && mtu != 0 && read_depth != 0;
        is_workable.then_some(self).ok_or(Rejection::Malformed)
    }

    pub fn slot_bytes(self) -> usize {
        1usize.checked_shl(self.slot_shift.into()).unwrap_or(usize::MAX)
    }

    /// What this side and `theirs` can both do.
    pub fn path(self, theirs: Self) -> Path {
        let (mtu, read_depth) = (self.mtu.min(theirs.mtu), self.read_depth.min(theirs.read_depth));
        Path { mtu, read_depth, ece: None }
    }
}

/// Why a request is rejected. Other versions read `Version` too, so it must stay the second variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Rejection {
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
    #[error(
        "there is no locked memory for another RDMA link (see `ulimit -l` and TELPHER_PINNED_BUDGET)"
    )]
    Full,
}

impl Rejection {
    pub fn encode(self) -> Vec<u8> {
        [MAGIC, &codec::encode(&self)].concat()
    }

    pub fn decode(padded: &[u8]) -> Option<Self> {
        Some(codec::decode_prefix(padded.strip_prefix(MAGIC)?).ok()?.0)
    }
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Stranger | Refusal::Purpose => Self::Malformed,
            Refusal::Version { .. } => Self::Version,
            Refusal::Key => Self::Key,
            Refusal::Name { .. } => Self::Rank,
            Refusal::Replay(_) => Self::Duplicate,
        }
    }
}

#[cfg(test)]
mod tests {
    use telpher_auth::{Attempt, Authenticator, Key, Parameters};

    use super::*;

    const LARGEST: Capabilities =
        Capabilities { slot_shift: u8::MAX, credits: u16::MAX, mtu: u8::MAX, read_depth: u8::MAX };

    #[test]
    fn largest_request_fits_the_private_data() {
        let parameters = Parameters { key: Key::random(), version: !0, purpose: [!0; 4], me: !0 };
        let request = Authenticator::new(parameters).sign(&Attempt::connect(!0, [0; 16]), &LARGEST);
        assert!(request.len() <= 56);
    }

    #[test]
    fn unworkable_capabilities_are_rejected() {
        assert_eq!(LARGEST.validate(), Ok(LARGEST));
        for theirs in [
            Capabilities { slot_shift: 6, ..LARGEST },
            Capabilities { credits: 0, ..LARGEST },
            Capabilities { mtu: 0, ..LARGEST },
            Capabilities { read_depth: 0, ..LARGEST },
        ] {
            assert_eq!(theirs.validate(), Err(Rejection::Malformed));
        }
    }

    #[test]
    fn version_mismatch_has_a_fixed_encoding_that_survives_padding() {
        assert_eq!(Rejection::Version.encode(), b"TLPH\x01");
        assert_eq!(Rejection::decode(b"TLPH\x01\0\0\0"), Some(Rejection::Version));
        assert_eq!(Rejection::decode(&[0; 148]), None);
    }
}
