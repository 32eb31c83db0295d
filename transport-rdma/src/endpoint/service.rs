//! Sleeping and waking, and the timer that finds dead peers.
//!
//! A peer whose process ends is reported by its kernel, through rdma_cm. A machine that dies says
//! nothing, and a queue pair that only receives would never notice. So every link gets an empty
//! write each second. The peer's device answers it, however busy or stopped the peer's process is.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Endpoint;
use super::link::{Awaited, Pair};
use crate::Result;
use crate::cm::{Channel, CmEvent};
use crate::verbs::{AsyncEvent, CompletionQueue, Device, Request, step};

const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// The most events of one source that a call takes. A handshake's step takes about a millisecond.
const EVENTS: usize = 8;

const COMPLETIONS: u64 = 0;
const CONNECTIONS: u64 = 1;
const ASYNC_EVENTS: u64 = 2;
const TIMER: u64 = 3;
const WAKER: u64 = 4;

/// One descriptor for all that can wake an endpoint.
pub(super) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    pub ticking: bool,
    waker: OwnedFd,
}

impl Poller {
    pub fn new(device: &Device, completions: &CompletionQueue, channel: &Channel) -> Result<Self> {
        step(device.hooks(), "create the descriptors that RDMA sleeps on", || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
            let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            for (source, descriptor) in [
                (COMPLETIONS, completions.as_fd()),
                (CONNECTIONS, channel.as_fd()),
                (ASYNC_EVENTS, device.async_fd()),
                (TIMER, timer.as_fd()),
                (WAKER, waker.as_fd()),
            ] {
                let data = epoll::EventData::new_u64(source);
                epoll::add(&epoll, descriptor, data, epoll::EventFlags::IN)?;
            }
            Ok(Self { epoll, timer, ticking: false, waker })
        })
    }

    /// Starts or stops the timer. It fails only for bad arguments.
    pub fn set_ticking(&mut self, ticking: bool) -> io::Result<()> {
        let period = if ticking { TICK } else { NOW };
        let every = Itimerspec { it_interval: period, it_value: period };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &every)?;
        self.ticking = ticking;
        Ok(())
    }

    /// Wakes whoever sleeps, since the backlog has grown with no completion to announce it.
    pub fn wake(&self) {
        // It fails only if the counter is full, and then it is readable.
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }
}

/// Resets a timerfd or an eventfd, and says whether it had gone off.
fn reset(descriptor: &OwnedFd) -> bool {
    rustix::io::read(descriptor, &mut [0; 8]).is_ok()
}

impl AsFd for Endpoint {
    /// Readable when [`service`](Self::service) has something to do.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.epoll.as_fd()
    }
}

impl Endpoint {
    /// Asks that the next completion make the descriptor readable.
    ///
    /// Completions that are queued already do not, so sleep only once a later
    /// [`poll`](Self::poll) has returned `false`. Arm again after each [`service`](Self::service).
    pub fn arm(&mut self) {
        if !self.config.hooks.allows_probes() && self.poller.ticking && !self.is_handshaking() {
            let _ = self.poller.set_ticking(false);
        }
        self.arm_origins();
        if !self.armed {
            self.armed = true;
            if let Err(error) = self.completions.arm() {
                self.close_all(&format!("cannot arm the completion queue: {error}"));
            }
        }
    }

    /// Takes wake-ups, advances handshakes and probes peers. Events come out of [`poll`](Self::poll).
    ///
    /// Returns `true` if the descriptor may still be readable.
    pub fn service(&mut self) -> bool {
        let mut ready = [MaybeUninit::<epoll::Event>::uninit(); 5];
        let Ok((ready, _)) = epoll::wait(&self.poller.epoll, &mut ready, Some(&NOW)) else {
            return true;
        };
        let mut more = false;
        for source in ready.iter().map(|event| event.data.u64()) {
            match self.serve(source) {
                Ok(left_over) => more |= left_over,
                Err(error) => self.stop_watching(source, &error),
            }
        }
        self.submit();
        more
    }

    /// Returns whether events may be left over.
    fn serve(&mut self, source: u64) -> io::Result<bool> {
        match source {
            COMPLETIONS => return self.serve_completions(),
            CONNECTIONS => return self.serve_connections(),
            ASYNC_EVENTS => return self.serve_async_events(),
            TIMER if reset(&self.poller.timer) => self.tick(),
            WAKER => _ = reset(&self.poller.waker),
            _ => {}
        }
        Ok(false)
    }

    /// Each queue has at most one event pending, since it is not armed again before that event is taken.
    fn serve_completions(&mut self) -> io::Result<bool> {
        match self.completions.take_event()? {
            None => return Ok(false),
            Some(None) => self.armed = false,
            Some(Some(peer)) => self.on_origin_event(peer),
        }
        Ok(self.completions.has_siblings())
    }

    fn serve_connections(&mut self) -> io::Result<bool> {
        for _ in 0..EVENTS {
            match self.channel.next_event()? {
                None => return Ok(false),
                Some(CmEvent::Request(id, data)) => self.on_request(id, &data),
                Some(CmEvent::Peer(peer, progress)) => self.advance(peer, progress),
                Some(CmEvent::DeviceRemoved) => self.close_all("the device was removed"),
                Some(CmEvent::Other) => {}
            }
        }
        Ok(true)
    }

    fn serve_async_events(&mut self) -> io::Result<bool> {
        for _ in 0..EVENTS {
            match self.device.next_async_event()? {
                None => return Ok(false),
                Some(AsyncEvent::QueuePair(number, cause)) => {
                    if let Some(&peer) = self.peers.get(&number) {
                        self.on_failure(peer, cause);
                    }
                }
                Some(AsyncEvent::Fatal(cause)) => self.close_all(cause),
                Some(AsyncEvent::Other) => {}
            }
        }
        Ok(true)
    }

    /// A descriptor whose device has gone stays readable, and fails every read.
    #[cold]
    fn stop_watching(&mut self, source: u64, error: &io::Error) {
        self.close_all(&format!("the device has failed or was removed: {error}"));
        let descriptor = match source {
            COMPLETIONS => self.completions.as_fd(),
            CONNECTIONS => self.channel.as_fd(),
            _ => self.device.async_fd(),
        };
        let _ = epoll::delete(&self.poller.epoll, descriptor);
    }

    /// Readable for rdma_cm's events, such as a connection request, but not for traffic.
    pub fn listener(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// Whether a connection has been begun or accepted, and its outcome has yet to be handed over.
    pub fn is_handshaking(&self) -> bool {
        self.links.has_unannounced()
    }

    /// Probes every link, and ends the attempts that have taken too long.
    fn tick(&mut self) {
        let limit = self.config.connect_timeout;
        for peer in 0..self.config.ranks {
            let Some(link) = self.links.get_mut(peer) else { continue };
            // Probe only while no completion is awaited. Soft-RoCE restarts its retry timer with each request, so a
            // probe every second would keep a dead peer alive.
            if self.config.hooks.allows_probes()
                && link.is_up()
                && link.pair.requests().all(|request| request.awaited.is_none())
            {
                link.stage(peer, Pair::Main, Request::probe(Awaited::Probe), &mut self.staged);
            } else if !link.announced && link.began.elapsed() >= limit {
                let cause = format!(
                    "no answer in {limit:?} (check that RDMA packets pass both ways, as with `rping`)"
                );
                self.close(peer, &cause);
            }
        }
    }
}
