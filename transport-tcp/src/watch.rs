//! The one descriptor that stands for all of an endpoint's sockets and time limits.
//!
//! Everything in it is edge-triggered, so whoever takes an event keeps note of it until a call on
//! the socket has found nothing more.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Result;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// The most events that one look takes.
pub(crate) const BATCH: usize = 64;

const ALL: EventFlags =
    EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::ET);

/// What an event is about. By then it may be gone, and another may have its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The link to a peer, or this side's attempt to make it.
    Peer(u32),
    /// A place in the lobby.
    Caller(u32),
    Listener,
    Alarm,
    Bell,
}

impl Source {
    fn encode(self) -> EventData {
        let (kind, index): (u64, u32) = match self {
            Self::Peer(peer) => (0, peer),
            Self::Caller(place) => (1, place),
            Self::Listener => (2, 0),
            Self::Alarm => (3, 0),
            Self::Bell => (4, 0),
        };
        EventData::new_u64(kind << 32 | u64::from(index))
    }

    fn decode(data: EventData) -> Self {
        let data = data.u64();
        match data >> 32 {
            0 => Self::Peer(data as u32),
            1 => Self::Caller(data as u32),
            2 => Self::Listener,
            3 => Self::Alarm,
            _ => Self::Bell,
        }
    }
}

pub(crate) struct Watch {
    epoll: OwnedFd,
    bell: OwnedFd,
    alarm: OwnedFd,
    alarm_time: Option<Instant>,
}

impl Watch {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let alarm = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // Neither is ever read: each ring, and each expiry, is an edge.
        for (descriptor, source) in [(&bell, Source::Bell), (&alarm, Source::Alarm)] {
            epoll::add(&epoll, descriptor, source.encode(), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self { epoll, bell, alarm, alarm_time: None })
    }

    pub fn add(&self, socket: &OwnedFd, source: Source) -> Result<()> {
        epoll::add(&self.epoll, socket, source.encode(), ALL)
    }

    /// Reports everything about a socket as `peer`'s, starting with its present state.
    pub fn heed(&self, socket: &OwnedFd, peer: u32) -> Result<()> {
        epoll::modify(&self.epoll, socket, Source::Peer(peer).encode(), ALL)
    }

    /// Stops reporting that bytes have arrived.
    pub fn mute(&self, socket: &OwnedFd, peer: u32) -> Result<()> {
        epoll::modify(&self.epoll, socket, Source::Peer(peer).encode(), ALL - EventFlags::IN)
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        // It fails only after 2⁶⁴ rings.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Has [`Source::Alarm`] come after `delay`, or sooner. Whoever has more to wait for asks again.
    pub fn wake_within(&mut self, delay: Duration) {
        let wanted = Instant::now() + delay;
        if self.alarm_time.is_none_or(|set| wanted < set) {
            self.alarm_time = Some(wanted);
            let it_value = Timespec::try_from(delay).expect("the delay is less than a day");
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once)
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
        if events.iter().any(|&(source, _)| source == Source::Alarm) {
            self.alarm_time = None;
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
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
