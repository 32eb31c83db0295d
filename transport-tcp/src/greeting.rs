//! A connection that is not yet a link.
//!
//! Both sides prove that they hold the key. The one that was dialled then says, in one byte, whether
//! this connection is to be the pair's link.

use std::os::fd::OwnedFd;
use std::time::Duration;

use telpher_auth::{Handshake, Parameters, Refusal};

use crate::Options;
use crate::socket::{self, Broken};

/// How often the time limits of unfinished connections are looked at, while there are any.
pub(crate) const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted = 1,
    /// Both sides have dialled, and the other connection is to be the link.
    Crossed,
    /// The pair has a link, or has had its chance of one.
    Spent,
    /// The dialler's number is not that of a peer.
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

pub(crate) struct Greeting {
    pub socket: OwnedFd,
    handshake: Handshake,
    unsent: Vec<u8>,
    /// Whether any bytes have gone, which shows that the connection is made.
    pub has_spoken: bool,
    /// Whether any have come. Before then, this side has proved nothing.
    pub has_heard: bool,
}

impl Greeting {
    /// Greets the peer that was `dialled`, or else whoever has called.
    pub fn new(socket: OwnedFd, options: &Options, dialled: Option<u32>) -> Self {
        let Options { key, version, me, .. } = *options;
        let terms = Parameters { key, version, purpose: *b"link", me };
        let handshake = match dialled {
            Some(peer) => Handshake::connect(terms, peer),
            None => Handshake::accept(terms),
        };
        Self { socket, handshake, unsent: Vec::new(), has_spoken: false, has_heard: false }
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
            self.has_heard = true;
            self.handshake.receive(&bytes[..len]);
        }
    }

    /// Returns whether everything has gone.
    fn write(&mut self) -> Result<bool, Broken> {
        if !self.unsent.is_empty() {
            let len = socket::write(&self.socket, &self.unsent)?;
            self.has_spoken |= len != 0;
            self.unsent.drain(..len);
        }
        Ok(self.unsent.is_empty())
    }

    /// Tells the dialler, and returns whether that worked.
    pub fn give_verdict(&self, verdict: Verdict) -> bool {
        socket::write(&self.socket, &[verdict as u8]) == Ok(1)
    }

    /// As [`prove`](Self::prove), for the dialler, and on to the verdict.
    pub fn hear_verdict(&mut self) -> Result<Option<Verdict>, Failure> {
        let mut byte = [0];
        if self.prove()?.is_none() || socket::read(&self.socket, &mut byte)? == 0 {
            return Ok(None);
        }
        let all = [Verdict::Accepted, Verdict::Crossed, Verdict::Spent, Verdict::Unknown];
        let verdict = all.into_iter().find(|&verdict| verdict as u8 == byte[0]);
        Ok(Some(verdict.ok_or(Refusal::Stranger)?))
    }
}
