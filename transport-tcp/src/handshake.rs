//! A connection that is not yet a link.
//!
//! Both sides prove that they hold the key. The acceptor then sends a one-byte verdict on whether this connection is to
//! be the pair's link.

use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use telpher_auth::{Handshake, Parameters, Refusal, codec};

use crate::Options;
use crate::socket::{self, Broken};

/// How often the time limits of unfinished connections are checked, while there are any.
pub(crate) const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Accepted,
    /// Both sides have dialled, and the other connection is to be the link.
    Crossed,
    /// The pair has a link, has had one, or has called off its attempt.
    Spent,
    /// The connector's number is not that of a peer.
    Unknown,
}

/// Why a connection has not become a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Broken(#[from] Broken),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("it has not finished the handshake in {} s", .0.as_secs_f32())]
    Slow(Duration),
    #[error("the two ranks have been connected before, or one has given the other up")]
    Spent,
    #[error("the two sides disagree on the ranks of the job")]
    Unknown,
}

pub(crate) struct PendingLink {
    pub socket: OwnedFd,
    handshake: Handshake,
    unsent: Vec<u8>,
    /// Whether any bytes have been sent, which shows that the connection is made.
    pub has_sent: bool,
    /// Whether any bytes have arrived. Before then, this side has sent no proof.
    pub has_received: bool,
}

impl PendingLink {
    /// Starts a handshake with the peer that was `dialled`, or else with whoever has connected.
    pub fn new(socket: OwnedFd, options: &Options, dialled: Option<u32>) -> Self {
        let Options { key, version, me, .. } = *options;
        let parameters = Parameters { key, version, purpose: *b"link", me };
        let handshake = match dialled {
            Some(peer) => Handshake::connect(parameters, peer),
            None => Handshake::accept(parameters),
        };
        Self { socket, handshake, unsent: Vec::new(), has_sent: false, has_received: false }
    }

    /// Goes as far as the socket allows. Returns the other side's number once it has proved the key.
    pub fn prove(&mut self) -> Result<Option<u32>, Failure> {
        let mut bytes = [0; 256];
        loop {
            self.unsent.extend(self.handshake.take_output());
            let written = self.write();
            match self.handshake.outcome() {
                Some(Err(refusal)) => {
                    // Closing with bytes unread would reset the connection, and the answer with it.
                    let _ = socket::read(&self.socket, &mut bytes);
                    return Err(refusal.into());
                }
                _ if !written? => return Ok(None),
                Some(Ok(peer)) => return Ok(Some(peer)),
                None => {}
            }
            let len = socket::read(&self.socket, &mut bytes[..self.handshake.wants()])?;
            if len == 0 {
                return Ok(None);
            }
            self.has_received = true;
            self.handshake.receive(&bytes[..len]);
        }
    }

    /// Returns whether all output has been written.
    fn write(&mut self) -> Result<bool, Broken> {
        if !self.unsent.is_empty() {
            let len = socket::write(&self.socket, &self.unsent)?;
            self.has_sent |= len != 0;
            self.unsent.drain(..len);
        }
        Ok(self.unsent.is_empty())
    }

    /// Returns whether the verdict was written.
    pub fn send_verdict(&self, verdict: Verdict) -> bool {
        socket::write(&self.socket, &codec::encode(&verdict)) == Ok(1)
    }

    /// As [`prove`](Self::prove), for the connector, and then reads the verdict.
    pub fn read_verdict(&mut self) -> Result<Option<Verdict>, Failure> {
        let mut byte = [0];
        if self.prove()?.is_none() || socket::read(&self.socket, &mut byte)? == 0 {
            return Ok(None);
        }
        Ok(Some(codec::decode(&byte).map_err(Refusal::from)?))
    }
}
