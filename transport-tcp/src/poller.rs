//! The one descriptor that stands for all of an endpoint's sockets and time limits.
//!
//! Everything in it is edge-triggered, so whoever takes an event must remember it until a call on the socket has found
//! nothing more.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Result;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use telpher_auth::HandshakeId;

/// The most events that one `epoll_wait` takes.
pub(crate) const BATCH: usize = 64;

const ALL: EventFlags =
    EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::ET);

/// What an event is about. That socket may have been closed or replaced since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The link to a peer, or this side's attempt to make it.
    Peer(u32),
    /// An accepted connection that has yet to prove the key.
    Incoming(HandshakeId),
    Listener,
    Timer,
    Waker,
}

impl Source {
    fn encode(self) -> EventData {
        let (kind, index) = match self {
            Self::Peer(peer) => (0, peer.into()),
            Self::Incoming(id) => (1, id),
            Self::Listener => (2, 0),
            Self::Timer => (3, 0),
            Self::Waker => (4, 0),
        };
        EventData::new_u64(index << 3 | kind)
    }

    fn decode(data: EventData) -> Self {
        let index = data.u64() >> 3;
        match data.u64() & 7 {
            0 => Self::Peer(index as u32),
            1 => Self::Incoming(index),
            2 => Self::Listener,
            3 => Self::Timer,
            _ => Self::Waker,
        }
    }
}

pub(crate) struct Poller {
    pub epoll: OwnedFd,
    waker: OwnedFd,
    timer: OwnedFd,
    timer_time: Option<Instant>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // Neither is ever read: each write, and each expiry, is an edge.
        for (descriptor, source) in [(&waker, Source::Waker), (&timer, Source::Timer)] {
            epoll::add(&epoll, descriptor, source.encode(), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self { epoll, waker, timer, timer_time: None })
    }

    pub fn add(&self, socket: &OwnedFd, source: Source) -> Result<()> {
        epoll::add(&self.epoll, socket, source.encode(), ALL)
    }

    /// Reports everything about a socket as `peer`'s, starting with its present state.
    pub fn unmute(&self, socket: &OwnedFd, peer: u32) -> Result<()> {
        epoll::modify(&self.epoll, socket, Source::Peer(peer).encode(), ALL)
    }

    /// Stops reporting that bytes have arrived.
    pub fn mute(&self, socket: &OwnedFd, peer: u32) -> Result<()> {
        epoll::modify(&self.epoll, socket, Source::Peer(peer).encode(), ALL - EventFlags::IN)
    }

    /// Makes the descriptor readable.
    pub fn wake(&self) {
        // It fails only after 2⁶⁴ writes.
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    /// Has [`Source::Timer`] fire after `delay`, or sooner. A caller that is woken early must ask again.
    pub fn wake_within(&mut self, delay: Duration) {
        let wanted = Instant::now() + delay;
        if self.timer_time.is_none_or(|set| wanted < set) {
            self.timer_time = Some(wanted);
            let it_value = Timespec::try_from(delay).expect("the delay is less than a day");
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
                .expect("the timer and the delay are valid");
        }
    }

    /// Replaces `events` with a batch of those that have come.
    pub fn take(&mut self, events: &mut Vec<(Source, EventFlags)>) {
        events.clear();
        let mut batch = [MaybeUninit::uninit(); BATCH];
        // It does not sleep, so no signal interrupts it.
        if let Ok((taken, _)) = epoll::wait(&self.epoll, &mut batch, Some(&Timespec::default())) {
            events.extend(taken.iter().map(|event| (Source::decode(event.data), event.flags)));
        }
        if events.iter().any(|&(source, _)| source == Source::Timer) {
            self.timer_time = None;
        }
    }
}

/// A descriptor that is readable while any of these is.
pub(crate) fn any_of(descriptors: &[OwnedFd]) -> Result<OwnedFd> {
    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    for descriptor in descriptors {
        epoll::add(&epoll, descriptor, EventData::new_u64(0), EventFlags::IN)?;
    }
    Ok(epoll)
}
