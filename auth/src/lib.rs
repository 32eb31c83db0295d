//! Keys, and the challenge and response by which Telpher's peers prove that they hold one.
//!
//! A [`Handshake`] does no I/O. Its owner carries bytes between it and a stream of any kind:
//!
//! ```
//! use std::io::{Read, Write};
//! use telpher_auth::{Handshake, Key, Terms};
//!
//! fn shake(mut stream: impl Read + Write, mut handshake: Handshake) -> std::io::Result<u32> {
//!     loop {
//!         stream.write_all(&handshake.take_output())?;
//!         if let Some(outcome) = handshake.outcome() {
//!             return outcome.map_err(std::io::Error::other);
//!         }
//!         let mut bytes = vec![0; handshake.wants()];
//!         stream.read_exact(&mut bytes)?;
//!         handshake.receive(&bytes);
//!     }
//! }
//!
//! let terms = Terms { key: Key::random(), version: 1, purpose: *b"demo", me: 0 };
//! let (near, far) = std::os::unix::net::UnixStream::pair()?;
//! let listener = std::thread::spawn(move || shake(far, Handshake::answer(terms)));
//! assert_eq!(shake(near, Handshake::dial(Terms { me: 7, ..terms }, 0))?, 0);
//! assert_eq!(listener.join().unwrap()?, 7);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! It says who is at the other end when a connection is made. What follows is neither encrypted nor
//! signed.

#![forbid(unsafe_code)]

mod handshake;
mod key;
#[cfg(test)]
mod tests;

pub use handshake::{Handshake, Refusal, Terms};
pub use key::{Key, Proof, nonce};
