//! The proof of the key.
//!
//! Each side sends a *hello*, and a MAC of its role, a *challenge* and that hello. The challenge holds a nonce of the
//! verifier's, so a proof cannot be replayed. The role keeps it from being reflected. The hello holds the purpose and
//! both names, so a proof is of no use with anyone else. The connector proves first, so whoever merely connects gets
//! nothing against which to try guesses.
//!
//! ```text
//! hello   "TLPH" | version: u16 | purpose: 4 bytes | from: u32 | to: u32 | nonce: 16 bytes
//! ```

use serde::{Deserialize, Serialize};

use crate::codec::{self, Malformed, Preamble};
use crate::key::{Key, Nonce};

/// The start of every hello.
pub const MAGIC: &[u8] = b"TLPH";

/// What one side brings to a handshake. The other side must have the same, but for its name.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    /// The secret.
    pub key: Key,
    /// The version of whatever follows the handshake.
    pub version: u16,
    /// What the connection is for.
    pub purpose: [u8; 4],
    /// This side's name, such as its rank.
    pub me: u32,
}

/// Why a handshake has failed. Each reads as a clause about the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Its first bytes are not a hello.
    #[error("it does not speak Telpher's protocol")]
    Stranger,
    /// It has another [`Parameters::version`].
    #[error("it speaks version {theirs} of Telpher's protocol, and this side version {ours}")]
    Version {
        /// This side's.
        ours: u16,
        /// The other side's.
        theirs: u16,
    },
    /// It has another [`Parameters::purpose`].
    #[error("it wants another kind of Telpher connection")]
    Purpose,
    /// The connector has reached someone other than it meant to.
    #[error("rank {wanted} was dialled, and rank {found} answered")]
    Name {
        /// Whom the connector asked for.
        wanted: u32,
        /// Who answered.
        found: u32,
    },
    /// It has another [`Parameters::key`].
    #[error(
        "it does not hold the same key (TELPHER_KEY or `Config::key` differs, or it belongs to another job)"
    )]
    Key,
    /// An [`Authenticator`](crate::Authenticator) has seen this request, in this peer's name, before.
    #[error("it has repeated a request of rank {0}")]
    Replay(u32),
}

impl From<Malformed> for Refusal {
    fn from(Malformed: Malformed) -> Self {
        Self::Stranger
    }
}

/// What follows the preamble. Its length is fixed, so that a stream's reader takes nothing that follows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    purpose: [u8; 4],
    #[serde(with = "postcard::fixint::le")]
    pub from: u32,
    #[serde(with = "postcard::fixint::le")]
    to: u32,
    pub nonce: Nonce,
}

impl Parameters {
    pub(crate) fn preamble(&self) -> Preamble {
        Preamble { magic: MAGIC, version: self.version }
    }

    pub(crate) fn encode_hello(&self, to: u32, nonce: Nonce) -> Vec<u8> {
        let hello = Hello { purpose: self.purpose, from: self.me, to, nonce };
        self.preamble().prepend(&codec::encode(&hello))
    }

    /// Also returns the bytes that follow the hello.
    pub(crate) fn decode_hello<'a>(&self, bytes: &'a [u8]) -> Result<(Hello, &'a [u8]), Refusal> {
        Ok(codec::decode_prefix(self.preamble().strip(bytes)?)?)
    }

    /// Checks that the other side's hello is meant for this side. A connector gives the peer that it has `dialled`.
    pub(crate) fn check_hello(&self, hello: &Hello, dialled: Option<u32>) -> Result<(), Refusal> {
        if hello.purpose != self.purpose {
            return Err(Refusal::Purpose);
        }
        let (wanted, found) = dialled.map_or((hello.to, self.me), |peer| (peer, hello.from));
        if wanted == found { Ok(()) } else { Err(Refusal::Name { wanted, found }) }
    }
}

/// The side that makes a proof.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Connector,
    Acceptor,
}

impl Role {
    /// What this side's proof is the MAC of. `message` is its hello, with any payload.
    pub fn transcript<'a>(self, challenge: &'a [u8], message: &'a [u8]) -> [&'a [u8]; 3] {
        match self {
            Self::Connector => [b"telpher connector", challenge, message],
            Self::Acceptor => [b"telpher acceptor", challenge, message],
        }
    }
}
