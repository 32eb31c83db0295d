//! This side's attempt to reach a peer, at each of its addresses in turn.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::greeting::{Failure, Greeting, Verdict};
use crate::lobby::LEAST_PATIENCE;
use crate::socket::{self, Broken};
use crate::watch::{Source, Watch};
use crate::{Options, kernel};

/// How long an address that does not answer keeps the others waiting. It allows for one lost packet.
const TURN: Duration = Duration::from_secs(2);

/// How long to wait for the peer's connection, which has crossed this side's, before dialling again.
const CROSSED_PAUSE: Duration = Duration::from_secs(1);

/// How often to dial again after being sent away for slowness, which a stranger may seem to do.
const REDIALS: u32 = 8;

pub(crate) struct Dial {
    peer: u32,
    /// Those that may yet work. The first is being tried.
    addresses: VecDeque<SocketAddr>,
    /// What was wrong with the others.
    causes: Vec<String>,
    greeting: Option<Greeting>,
    /// When that was dialled, or else when the next is to be.
    dialled: Instant,
    /// When the attempt last got any further.
    moved: Instant,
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
            greeting: None,
            dialled: now,
            moved: now,
            redials: 0,
        }
    }

    /// Whether the peer may accept this connection with no further word from this side.
    pub fn is_committed(&self) -> bool {
        self.greeting.as_ref().is_some_and(|greeting| greeting.has_heard)
    }

    /// Goes as far as it can. Returns the link's socket, or why there will be none, once it knows.
    pub fn advance(&mut self, options: &Options, watch: &Watch) -> Option<Result<OwnedFd, String>> {
        while let Some(&address) = self.addresses.front() {
            match self.step(address, options, watch) {
                Ok(Step::Wait) => return None,
                Ok(Step::Accepted) => return self.greeting.take().map(|made| Ok(made.socket)),
                Ok(Step::DialAfter(pause)) => self.dialled = Instant::now() + pause,
                Err(failure) => {
                    self.causes.push(format!("cannot connect to {address}: {failure}"));
                    self.addresses.pop_front();
                }
            }
            self.greeting = None;
        }
        let has_tried = !self.causes.is_empty();
        Some(Err(if has_tried { self.causes.join("; ") } else { "it has no address".into() }))
    }

    fn step(&mut self, to: SocketAddr, options: &Options, watch: &Watch) -> Result<Step, Failure> {
        let now = Instant::now();
        let greeting = match &mut self.greeting {
            Some(greeting) => greeting,
            None if now < self.dialled => return Ok(Step::Wait),
            vacant => {
                let socket = socket::dial(to, options).map_err(Broken::from)?;
                watch.add(&socket, Source::Peer(self.peer)).map_err(Broken::from)?;
                self.dialled = now;
                vacant.insert(Greeting::new(socket, options, Some(self.peer)))
            }
        };
        let before = (greeting.has_spoken, greeting.has_heard);
        let verdict = greeting.hear_verdict();
        if before != (greeting.has_spoken, greeting.has_heard) {
            self.moved = now;
        }
        let (age, stalled) = (now - self.dialled, now - self.moved);
        match verdict {
            Ok(Some(Verdict::Accepted)) => Ok(Step::Accepted),
            Ok(Some(Verdict::Crossed)) => Ok(Step::DialAfter(CROSSED_PAUSE)),
            Ok(Some(Verdict::Spent)) => Err(Failure::Spent),
            Ok(Some(Verdict::Unknown)) => Err(Failure::Unknown),
            // This side may have been too busy for the peer's patience.
            Err(Failure::Broken(Broken::HungUp)) if age >= LEAST_PATIENCE => {
                (self.redials, self.moved) = (self.redials + 1, now);
                let again = (self.redials <= REDIALS).then_some(Step::DialAfter(Duration::ZERO));
                again.ok_or(Broken::HungUp.into())
            }
            Err(failure) => Err(failure),
            Ok(None) if age < TURN.min(options.connect_timeout) => Ok(Step::Wait),
            // The peer's kernel has answered, so the peer itself may only be busy or paused.
            Ok(None) if greeting.has_spoken => {
                if kernel::Info::of(greeting.socket.as_fd()).silence() >= options.link_timeout {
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
