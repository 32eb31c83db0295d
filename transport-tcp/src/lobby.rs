//! The listeners, and the callers that have yet to prove the key.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use slab::Slab;

use crate::Options;
use crate::greeting::{Failure, Greeting, TICK};
use crate::socket::{self, Broken};
use crate::watch::{BATCH, Source, Watch, any_of};

/// The most callers that are let in at once. Others wait in the kernel's queue.
const PLACES: usize = 128;

/// How long a caller has. A peer that was too busy to keep to it calls again.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long it has while there is no place for another.
pub(crate) const LEAST_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Lobby {
    listeners: Vec<OwnedFd>,
    /// Stands for the listeners, unless there is just one.
    any_listener: Option<OwnedFd>,
    pub addresses: Vec<SocketAddr>,
    callers: Slab<Caller>,
    /// Whether a listener may have a connection waiting.
    pub has_queue: bool,
    /// Whether one has that could not be taken, which no event will tell of again.
    has_failed: bool,
}

pub(crate) struct Caller {
    pub greeting: Greeting,
    pub from: String,
    since: Instant,
}

impl Lobby {
    /// Listens at each address that allows it. It is an error if all refuse.
    pub fn open(options: &Options, watch: &Watch) -> io::Result<Self> {
        let (mut listeners, mut addresses, mut causes) = (vec![], vec![], vec![]);
        for &ip in &options.addresses {
            match socket::listen(ip) {
                Ok((listener, address)) => {
                    watch.add(&listener, Source::Listener)?;
                    listeners.push(listener);
                    addresses.push(address);
                }
                Err(cause) => causes.push(format!("at {ip}: {}", Broken::from(cause))),
            }
        }
        if listeners.is_empty() && !causes.is_empty() {
            return Err(io::Error::other(format!("cannot listen {}", causes.join("; "))));
        }
        let any_listener = (listeners.len() != 1).then(|| any_of(&listeners)).transpose()?;
        Ok(Self {
            listeners,
            any_listener,
            addresses,
            callers: Slab::new(),
            has_queue: false,
            has_failed: false,
        })
    }

    /// Lets in a bounded number of callers. After an error, the alarm calls for another try.
    pub fn let_in(&mut self, options: &Options, watch: &mut Watch) -> Result<(), Broken> {
        self.has_queue = false;
        watch.wake_within(TICK);
        for listener in &self.listeners {
            for turn in 0.. {
                if turn == BATCH || self.callers.len() == PLACES {
                    self.has_queue = true;
                    break;
                }
                let (socket, from) = match socket::accept(listener, options) {
                    Ok(accepted) => accepted,
                    Err(Errno::AGAIN) => break,
                    Err(Errno::CONNABORTED) => continue,
                    Err(cause) => {
                        self.has_failed = true;
                        return Err(cause.into());
                    }
                };
                watch.add(&socket, Source::Caller(self.callers.vacant_key() as u32))?;
                let greeting = Greeting::new(socket, options, None);
                self.callers.insert(Caller { greeting, from, since: Instant::now() });
            }
        }
        Ok(())
    }

    /// Whether nobody is in it, or known to be waiting to come in.
    pub fn is_empty(&self) -> bool {
        self.callers.is_empty() && !self.has_queue && !self.has_failed
    }

    /// Whether [`let_in`](Self::let_in) has something to do.
    pub fn can_let_in(&self) -> bool {
        self.has_queue && self.callers.len() < PLACES
    }

    /// Moves a caller on. If that ends its stay, returns it with its number or its failure.
    pub fn advance(&mut self, place: u32) -> Option<(Caller, Result<u32, Failure>)> {
        let outcome = self.callers.get_mut(place as usize)?.greeting.prove().transpose()?;
        Some((self.callers.remove(place as usize), outcome))
    }

    /// Sends away the callers whose time is up, and returns where they were from.
    pub fn expire(&mut self, watch: &mut Watch) -> Vec<(String, Failure)> {
        let patience = if self.callers.len() == PLACES { LEAST_PATIENCE } else { PATIENCE };
        self.has_queue |= std::mem::take(&mut self.has_failed);
        let mut late = Vec::new();
        self.callers.retain(|_, caller| {
            let is_late = caller.since.elapsed() >= patience;
            late.extend(is_late.then(|| (caller.from.clone(), Failure::Slow(patience))));
            !is_late
        });
        if !self.callers.is_empty() {
            watch.wake_within(TICK);
        }
        late
    }
}

impl AsFd for Lobby {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.any_listener.as_ref().unwrap_or_else(|| &self.listeners[0]).as_fd()
    }
}
