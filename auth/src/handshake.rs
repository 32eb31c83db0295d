//! Mutual challenge and response over a stream of bytes.
//!
//! ```text
//! dialler                      answerer
//! hello                  ──▶
//!                        ◀──   hello
//! proof of both hellos   ──▶
//!                        ◀──   proof of both hellos, or zeroes
//!
//! hello   "TLPH" | version: u16 | purpose: 4 bytes | from: u32 | to: u32 | nonce: 16 bytes
//! ```
//!
//! Numbers are little-endian, and the first six bytes stay as they are in every version. Each side
//! judges the other's hello for itself, so both come to the same refusal and none has to be sent.
//!
//! A proof covers both nonces, so it cannot be replayed; its maker's role, so it cannot be reflected;
//! and the purpose and both names, so it is of no use with anyone else. The dialler proves first, so
//! whoever merely connects gets nothing against which to try guesses.

use crate::key::{Key, Proof, nonce};

const MAGIC: &[u8; 4] = b"TLPH";
/// The magic and the version.
const PREAMBLE: usize = 6;
const HELLO: usize = PREAMBLE + 28;

const DIALLER: &[u8] = b"telpher dialler";
const ANSWERER: &[u8] = b"telpher answerer";

/// What one side brings to a handshake. The other must have the same, but for its name.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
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
    /// It has another [`Terms::version`].
    #[error("it speaks version {theirs} of Telpher's protocol, and this side version {ours}")]
    Version {
        /// This side's.
        ours: u16,
        /// The other side's.
        theirs: u16,
    },
    /// It has another [`Terms::purpose`].
    #[error("it wants another kind of Telpher connection")]
    Purpose,
    /// The dialler has reached someone else than it meant to.
    #[error("rank {wanted} was dialled, and rank {found} answered")]
    Name {
        /// Whom the dialler asked for.
        wanted: u32,
        /// Who answered.
        found: u32,
    },
    /// It has another [`Terms::key`].
    #[error(
        "it does not hold the same key (TELPHER_KEY or `Config::key` differs, or it belongs to another job)"
    )]
    Key,
}

/// One side of a handshake.
///
/// Its owner sends the [output](Self::take_output), even after a refusal, and then passes what
/// arrives to [`receive`](Self::receive), until there is an [outcome](Self::outcome). Limiting the
/// time is the owner's job. No input makes it panic, or hold more than a hello and a proof.
#[derive(Debug)]
pub struct Handshake {
    terms: Terms,
    /// Whom this side has dialled, if it is the dialler.
    dialled: Option<u32>,
    /// This side's hello, once it is known whom that is to.
    said: Vec<u8>,
    /// The other side's hello and proof, as far as they have come.
    heard: Vec<u8>,
    output: Vec<u8>,
    outcome: Option<Result<u32, Refusal>>,
}

impl Handshake {
    /// The side that has connected, and expects the name `peer` at the other end.
    pub fn dial(terms: Terms, peer: u32) -> Self {
        let mut handshake = Self { dialled: Some(peer), ..Self::answer(terms) };
        handshake.greet(peer);
        handshake
    }

    /// The side that has accepted a connection, from whoever holds the key.
    pub fn answer(terms: Terms) -> Self {
        Self { terms, dialled: None, said: vec![], heard: vec![], output: vec![], outcome: None }
    }

    /// What is to be sent now. All of it together is 50 bytes, which fit any new socket.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    /// How many bytes it needs for its next step, which is none once it has an outcome.
    ///
    /// Reading no more than this leaves whatever follows the handshake in the stream.
    pub fn wants(&self) -> usize {
        let steps = [MAGIC.len(), PREAMBLE, HELLO, HELLO + size_of::<Proof>()];
        let next = steps.into_iter().find(|&step| step > self.heard.len());
        next.filter(|_| self.outcome.is_none()).map_or(0, |step| step - self.heard.len())
    }

    /// Takes bytes that have arrived, in pieces of any size. Returns how many were its own.
    pub fn receive(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while self.outcome.is_none() && !rest.is_empty() {
            let wanted = self.wants();
            let (piece, later) = rest.split_at(wanted.min(rest.len()));
            self.heard.extend(piece);
            rest = later;
            if piece.len() == wanted {
                self.outcome = self.step().transpose();
            }
        }
        bytes.len() - rest.len()
    }

    /// The other side's name, once it has proved that it holds the key.
    pub fn outcome(&self) -> Option<Result<u32, Refusal>> {
        self.outcome
    }

    fn step(&mut self) -> Result<Option<u32>, Refusal> {
        match self.heard.len() {
            ..PREAMBLE if self.heard != MAGIC => return Err(Refusal::Stranger),
            ..PREAMBLE => {}
            PREAMBLE => self.check_version()?,
            HELLO => self.check_hello()?,
            _ => return self.check_proof().map(Some),
        }
        Ok(None)
    }

    fn check_version(&mut self) -> Result<(), Refusal> {
        let (ours, theirs) = (self.terms.version, u16::from_le_bytes(self.field(MAGIC.len())));
        if ours == theirs {
            return Ok(());
        }
        if self.dialled.is_none() {
            self.output.extend(MAGIC.iter().chain(&ours.to_le_bytes()));
        }
        Err(Refusal::Version { ours, theirs })
    }

    fn check_hello(&mut self) -> Result<(), Refusal> {
        let (wanted, found) = match self.dialled {
            Some(peer) => (peer, self.peer()),
            None => {
                self.greet(self.peer());
                (u32::from_le_bytes(self.field(PREAMBLE + 8)), self.terms.me)
            }
        };
        if self.field(PREAMBLE) != self.terms.purpose {
            return Err(Refusal::Purpose);
        }
        if wanted != found {
            return Err(Refusal::Name { wanted, found });
        }
        if self.dialled.is_some() {
            self.output.extend(self.terms.key.prove(&self.transcript(DIALLER)));
        }
        Ok(())
    }

    fn check_proof(&mut self) -> Result<u32, Refusal> {
        let (key, is_dialler) = (self.terms.key, self.dialled.is_some());
        let prover = if is_dialler { ANSWERER } else { DIALLER };
        let is_proved = key.verifies(&self.transcript(prover), &self.field(HELLO));
        if !is_dialler {
            let proof = is_proved.then(|| key.prove(&self.transcript(ANSWERER)));
            self.output.extend(proof.unwrap_or_default());
        }
        if is_proved { Ok(self.peer()) } else { Err(Refusal::Key) }
    }

    fn greet(&mut self, peer: u32) {
        let Terms { version, purpose, me, .. } = self.terms;
        let names = [me, peer].map(u32::to_le_bytes);
        self.said = [MAGIC, &version.to_le_bytes()[..], &purpose, names.as_flattened()].concat();
        self.said.extend(nonce());
        self.output.extend(&self.said);
    }

    /// What `prover` proves: its role, the dialler's hello and the answerer's.
    fn transcript<'a>(&'a self, prover: &'a [u8]) -> [&'a [u8]; 3] {
        let (said, heard) = (&self.said[..], &self.heard[..HELLO]);
        if self.dialled.is_some() { [prover, said, heard] } else { [prover, heard, said] }
    }

    fn peer(&self) -> u32 {
        u32::from_le_bytes(self.field(PREAMBLE + 4))
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.heard[offset + index])
    }
}
