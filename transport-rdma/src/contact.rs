//! What it takes to reach an endpoint.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;

/// Where an endpoint listens, and the challenge that a request to it must answer.
///
/// rdma_cm's handshake has room for data only in the request and the reply, so the challenge travels with the address.
/// It is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    /// The address and port.
    pub address: SocketAddr,
    /// Random, and the endpoint's own.
    pub challenge: [u8; 16],
}

impl Contact {
    /// Reads a contact as it is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let (address, challenge) = text.split_once('/')?;
        let challenge = u128::from_str_radix(challenge, 16).ok()?.to_be_bytes();
        Some(Self { address: address.parse().ok()?, challenge })
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:032x}", self.address, u128::from_be_bytes(self.challenge))
    }
}
