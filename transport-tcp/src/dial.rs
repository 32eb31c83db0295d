//! This side's attempt to reach a peer, at each of its addresses in turn.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::handshake::{Failure, PendingLink, Verdict};
use crate::listener::LIMITS;
use crate::poller::{Poller, Source};
use crate::socket::{self, Broken};
use crate::{Options, kernel};

/// How long an address that does not answer keeps the others waiting. It allows for one lost packet.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);

/// How long to wait for the peer's connection, which has crossed this side's, before dialling again.
const CROSSED_PAUSE: Duration = Duration::from_secs(1);

/// How many times to dial again after a hang-up that looks like an eviction. A stranger's hang-up can look the same.
const REDIALS: u32 = 8;

pub(crate) struct Dial {
    peer: u32,
    /// The addresses that may yet work. The first is being tried.
    addresses: VecDeque<SocketAddr>,
    /// Why the other addresses failed.
    causes: Vec<String>,
    pending: Option<PendingLink>,
    /// When the pending connection was dialled or, if there is none, when to dial next.
    dialled: Instant,
    /// When the attempt last got any further.
    progressed: Instant,
    redials: u32,
}

enum Step {
    Wait,
    DialAfter(Duration),
    Accepted,
}

impl Dial {
    pub fn new(peer: u32, addresses: &[SocketAddr]) -> Self {
        let (addresses, now) = (addresses.iter().copied().collect(), Instant::now());
        Self {
            peer,
            addresses,
            causes: vec![],
            pending: None,
            dialled: now,
            progressed: now,
            redials: 0,
        }
    }

    /// Whether the peer may accept this connection with no further word from this side.
    pub fn is_committed(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.has_received)
    }

    /// Goes as far as it can. Returns the link's socket, or why there will be none, once it knows.
    pub fn advance(
        &mut self,
        options: &Options,
        poller: &Poller,
    ) -> Option<Result<OwnedFd, String>> {
        while let Some(&address) = self.addresses.front() {
            match self.step(address, options, poller) {
                Ok(Step::Wait) => return None,
                Ok(Step::Accepted) => return self.pending.take().map(|made| Ok(made.socket)),
                Ok(Step::DialAfter(pause)) => self.dialled = Instant::now() + pause,
                Err(failure) => {
                    self.causes.push(format!("cannot connect to {address}: {failure}"));
                    self.addresses.pop_front();
                }
            }
            self.pending = None;
        }
        let has_tried = !self.causes.is_empty();
        Some(Err(if has_tried { self.causes.join("; ") } else { "it has no address".into() }))
    }

    fn step(
        &mut self,
        to: SocketAddr,
        options: &Options,
        poller: &Poller,
    ) -> Result<Step, Failure> {
        let now = Instant::now();
        let pending = match &mut self.pending {
            Some(pending) => pending,
            None if now < self.dialled => return Ok(Step::Wait),
            vacant => {
                let socket = socket::dial(to, options).map_err(Broken::from)?;
                poller.add(&socket, Source::Peer(self.peer)).map_err(Broken::from)?;
                self.dialled = now;
                vacant.insert(PendingLink::new(socket, options, Some(self.peer)))
            }
        };
        let before = (pending.has_sent, pending.has_received);
        let verdict = pending.read_verdict();
        if before != (pending.has_sent, pending.has_received) {
            self.progressed = now;
        }
        let (age, stalled) = (now - self.dialled, now - self.progressed);
        match verdict {
            Ok(Some(Verdict::Accepted)) => Ok(Step::Accepted),
            Ok(Some(Verdict::Crossed)) => Ok(Step::DialAfter(CROSSED_PAUSE)),
            Ok(Some(Verdict::Spent)) => Err(Failure::Spent),
            Ok(Some(Verdict::Unknown)) => Err(Failure::Unknown),
            // The peer may have evicted this handshake because this side was busy.
            Err(Failure::Broken(Broken::HungUp)) if age >= LIMITS.grace => {
                (self.redials, self.progressed) = (self.redials + 1, now);
                let again = (self.redials <= REDIALS).then_some(Step::DialAfter(Duration::ZERO));
                again.ok_or(Broken::HungUp.into())
            }
            Err(failure) => Err(failure),
            Ok(None) if age < ADDRESS_TIMEOUT.min(options.connect_timeout) => Ok(Step::Wait),
            // The peer's kernel has answered, so the peer itself may only be busy or paused.
            Ok(None) if pending.has_sent => {
                if kernel::Info::of(pending.socket.as_fd()).silence() >= options.link_timeout {
                    Err(Broken::Silent.into())
                } else if stalled >= options.connect_timeout {
                    Err(Failure::Slow(options.connect_timeout))
                } else {
                    Ok(Step::Wait)
                }
            }
            Ok(None) if stalled >= options.link_timeout => Err(Broken::Silent.into()),
            Ok(None) if self.addresses.len() == 1 => Ok(Step::Wait),
            Ok(None) => {
                self.addresses.rotate_left(1);
                Ok(Step::DialAfter(Duration::ZERO))
            }
        }
    }
}
