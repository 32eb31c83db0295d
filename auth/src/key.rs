//! Secrets, and proofs that are made with them.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

/// A secret that peers share. It is never sent, and never printed.
#[derive(Clone, Copy)]
pub struct Key([u8; 16]);

/// The first half of an HMAC-SHA-256, which is as hard to guess as the key.
pub type Proof = [u8; 16];

impl Key {
    /// A key that nobody else has.
    pub fn random() -> Self {
        Self(nonce())
    }

    /// The key that stands for a passphrase of any length.
    ///
    /// It is not stretched. Whoever records a handshake can try guesses at the speed of SHA-256.
    pub fn from_passphrase(passphrase: &[u8]) -> Self {
        Self(Self([0; 16]).prove(&[b"telpher passphrase", passphrase]))
    }

    /// A key for one `occasion`, which tells nothing of this key or of any other occasion's.
    #[must_use]
    pub fn derive(&self, occasion: &[u8]) -> Self {
        Self(self.prove(&[b"telpher derived key", occasion]))
    }

    /// What only a holder of this key can say of `parts`. The first should name what it is for.
    pub fn prove(&self, parts: &[&[u8]]) -> Proof {
        let whole = self.mac(parts).finalize().into_bytes();
        std::array::from_fn(|index| whole[index])
    }

    /// Whether this key made `proof` of `parts`. The time that it takes tells nothing.
    #[must_use]
    pub fn verifies(&self, parts: &[&[u8]], proof: &Proof) -> bool {
        self.mac(parts).verify_truncated_left(proof).is_ok()
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        for part in parts {
            // With their lengths, so that no two lists of parts run together into the same bytes.
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        mac
    }
}

impl From<[u8; 16]> for Key {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl From<Key> for [u8; 16] {
    fn from(key: Key) -> Self {
        key.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Bytes that nobody can foresee, from the kernel.
///
/// # Panics
/// If `getrandom` is forbidden, since no challenge is safe then.
pub fn nonce() -> [u8; 16] {
    let mut bytes = [0; 16];
    // The kernel never cuts short a request of up to 256 bytes.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("the kernel gives random bytes");
    bytes
}
