//! Connections whose handshake is under way, and the descriptor that reports on every socket.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::handshake::{self, Heard, Host, Setback};
use crate::link::Link;
use crate::segment::Lane;
use crate::socket::{self, Name, Socket};
use crate::switchboard::{Channel, Switchboard};
use telpher_memory::limits::cannot;

/// What epoll reports. Lower tokens are peers, and higher ones strangers.
const LISTENER: u64 = 1 << 32;
const TIMER: u64 = LISTENER + 1;

/// The events, and the new connections, that one call of `service` deals with.
const BATCH: usize = 32;

/// Silent connections that are kept beyond one for each peer. The oldest gives way.
const EXTRA_STRANGERS: usize = 16;

/// How soon, and for how long, a step that finds the kernel busy is tried again.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const PATIENCE: Duration = Duration::from_secs(60);

const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// The next step of a handshake with a known peer.
#[derive(Debug)]
enum Step {
    Dial(Name),
    Greet(Socket),
    HearAnswer(Socket, [Lane; 2]),
    Answer(Box<Channel<Link>>),
}

#[derive(Debug)]
struct Attempt {
    step: Step,
    started: Instant,
    /// The peer's own connection, which crossed this one and lost. The peer drops it on hearing
    /// this one, and learns from its hang-up if this one fails.
    rival: Option<Socket>,
}

#[derive(Debug)]
pub(crate) struct Lobby {
    pub host: Host,
    pub name: Name,
    /// Attempts to connect that have failed, with the cause, until they are reported.
    pub failures: VecDeque<(u32, String)>,
    epoll: Arc<OwnedFd>,
    listener: OwnedFd,
    timer: OwnedFd,
    /// Given up when no descriptor is left, to accept a connection and tell it so.
    spare: Option<OwnedFd>,
    attempts: BTreeMap<u32, Attempt>,
    /// Accepted connections that have not yet said who they are, by token.
    strangers: BTreeMap<u64, Socket>,
    last_token: u64,
    /// Connections may be waiting that the listener will not report again.
    has_backlog: bool,
}

type Links = Switchboard<Link>;

impl Lobby {
    pub fn open(host: Host) -> io::Result<Self> {
        let name = handshake::random()?;
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(cannot("create an epoll set"))?;
        let listener = socket::listen(name).map_err(cannot("listen on a Unix socket"))?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(cannot("create a timer"))?;
        for (fd, token) in [(&listener, LISTENER), (&timer, TIMER)] {
            epoll::add(&epoll, fd, EventData::new_u64(token), EventFlags::IN | EventFlags::ET)
                .map_err(cannot("watch a descriptor"))?;
        }
        Ok(Self {
            host,
            name,
            failures: VecDeque::new(),
            epoll: Arc::new(epoll),
            listener,
            spare: timer.try_clone().ok(),
            timer,
            attempts: BTreeMap::new(),
            strangers: BTreeMap::new(),
            last_token: TIMER,
            has_backlog: false,
        })
    }

    pub fn connect(&mut self, peer: u32, address: &[u8], links: &mut Links) {
        if links.get(peer).is_some() || self.attempts.contains_key(&peer) {
            return;
        }
        match address.try_into() {
            Ok(name) => self.start(peer, Step::Dial(name), links),
            Err(_) => self.fail(peer, "the address is not one of shared memory".to_owned()),
        }
        // A quick peer has answered already, and a sleeper has not asked it for a knock.
        if links.get(peer).is_some() {
            self.wake_sleeper();
        }
    }

    pub fn disconnect(&mut self, peer: u32) {
        self.attempts.remove(&peer);
        self.failures.retain(|(other, _)| *other != peer);
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    pub fn is_empty(&self) -> bool {
        let has_callers = self.has_backlog || !self.strangers.is_empty();
        !has_callers && self.attempts.is_empty() && self.failures.is_empty()
    }

    /// Deals with the sockets that are ready. Returns whether more may be.
    pub fn service(&mut self, links: &mut Links) -> bool {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let events = match epoll::wait(&self.epoll, &mut events, Some(&NOW)) {
            Ok((events, _)) => events,
            Err(errno) => return errno == Errno::INTR,
        };
        let mut more = events.len() == BATCH;
        for epoll::Event { data, flags, .. } in events.iter().copied() {
            let token = data.u64();
            let peer = u32::try_from(token).ok();
            if let Some(peer) = peer.filter(|&peer| links.get(peer).is_some()) {
                more |= attend(peer, flags, links);
                continue;
            }
            match (token, peer) {
                (_, Some(peer)) => self.resume(peer, links),
                (LISTENER, _) => self.accept(links),
                (TIMER, _) => {
                    self.accept(links);
                    for peer in Vec::from_iter(self.attempts.keys().copied()) {
                        self.resume(peer, links);
                    }
                }
                _ => self.identify(token, links),
            }
            // A greeting may have a doorbell or a hang-up behind it.
            more = true;
        }
        more
    }

    fn accept(&mut self, links: &mut Links) {
        self.has_backlog = false;
        for _ in 0..BATCH {
            match Socket::accept(&self.listener) {
                Ok(socket) => self.admit(socket, links),
                Err(Errno::AGAIN) => return,
                Err(errno @ (Errno::MFILE | Errno::NFILE)) => {
                    // The kernel reports this before it looks whether anyone is waiting.
                    self.spare = None;
                    let refused = Socket::accept(&self.listener).map(|socket| {
                        self.host.refuse(&socket, cannot("accept a connection")(errno));
                    });
                    self.spare = self.timer.try_clone().ok();
                    if refused == Err(Errno::AGAIN) {
                        return;
                    }
                }
                Err(_) => break,
            }
        }
        self.has_backlog = true;
        self.set_timer(RETRY);
    }

    fn admit(&mut self, mut socket: Socket, links: &mut Links) {
        self.last_token += 1;
        let token = self.last_token;
        if let Err(error) =
            handshake::check_user(&socket).and_then(|()| self.watch(&mut socket, token))
        {
            self.host.refuse(&socket, error);
            return;
        }
        self.strangers.insert(token, socket);
        self.identify(token, links);
        if self.strangers.len() > self.host.options().peers as usize + EXTRA_STRANGERS {
            self.strangers.pop_first();
        }
    }

    fn identify(&mut self, token: u64, links: &mut Links) {
        let Some(socket) = self.strangers.remove(&token) else { return };
        match self.host.hear(&socket) {
            None => drop(self.strangers.insert(token, socket)),
            Some(Ok(heard)) => self.welcome(socket, heard, links),
            Some(Err(reason)) => drop(self.host.refuse(&socket, reason)),
        }
    }

    fn welcome(&mut self, mut socket: Socket, heard: Heard, links: &mut Links) {
        let peer = heard.peer();
        socket.unwatch();
        if links.get(peer).is_some() {
            self.host.refuse(&socket, format!("rank {peer} is connected already"));
        } else if let Some(ours) = self.attempts.get_mut(&peer)
            && self.host.options().me > peer
        {
            // Both sides have connected at once, and the higher one prevails.
            ours.rival = Some(socket);
        } else if let Ok(channel) = self.host.open(socket, heard, None) {
            self.disconnect(peer);
            self.start(peer, Step::Answer(Box::new(channel)), links);
        }
    }

    fn start(&mut self, peer: u32, step: Step, links: &mut Links) {
        self.attempts.insert(peer, Attempt { step, started: Instant::now(), rival: None });
        self.resume(peer, links);
    }

    /// Takes an attempt as far as it goes without waiting.
    fn resume(&mut self, peer: u32, links: &mut Links) {
        let Some(mut attempt) = self.attempts.remove(&peer) else { return };
        let setback = loop {
            attempt.step = match attempt.step {
                Step::Dial(name) => match self.host.dial(name) {
                    Ok(socket) => Step::Greet(socket),
                    Err(setback) => break setback,
                },
                Step::Greet(mut socket) => match self.host.greet(&socket, peer) {
                    Ok(lanes) => match self.watch(&mut socket, peer.into()) {
                        Ok(()) => Step::HearAnswer(socket, lanes),
                        Err(error) => return self.fail(peer, error.to_string()),
                    },
                    Err(setback) => {
                        attempt.step = Step::Greet(socket);
                        break setback;
                    }
                },
                Step::HearAnswer(socket, lanes) => {
                    let Some(heard) = self.host.hear(&socket) else {
                        attempt.step = Step::HearAnswer(socket, lanes);
                        return drop(self.attempts.insert(peer, attempt));
                    };
                    return match heard.and_then(|heard| self.host.open(socket, heard, Some(lanes)))
                    {
                        Ok(channel) => self.establish(peer, channel, links),
                        Err(cause) => self.fail(peer, cause),
                    };
                }
                Step::Answer(channel) => match self.host.answer(&channel.link.socket, peer) {
                    Ok(()) => return self.establish(peer, *channel, links),
                    Err(setback) => {
                        attempt.step = Step::Answer(channel);
                        break setback;
                    }
                },
            };
        };
        match setback {
            Setback::Busy(_) if attempt.started.elapsed() < PATIENCE => {
                self.attempts.insert(peer, attempt);
                self.set_timer(RETRY);
            }
            Setback::Busy(error) => self.fail(peer, error.to_string()),
            Setback::Failed(cause) => self.fail(peer, cause),
        }
    }

    fn establish(&mut self, peer: u32, mut channel: Channel<Link>, links: &mut Links) {
        match self.watch(&mut channel.link.socket, peer.into()) {
            Ok(()) => links.insert(peer, channel),
            Err(error) => self.fail(peer, error.to_string()),
        }
    }

    fn fail(&mut self, peer: u32, cause: String) {
        self.failures.push_back((peer, cause));
        self.wake_sleeper();
    }

    /// Wakes a thread that sleeps on the descriptor while another one connects.
    fn wake_sleeper(&self) {
        self.set_timer(Timespec { tv_sec: 0, tv_nsec: 1 });
    }

    fn watch(&self, socket: &mut Socket, token: u64) -> io::Result<()> {
        socket.watch(&self.epoll, token).map_err(cannot("watch a socket"))
    }

    fn set_timer(&self, delay: Timespec) {
        let once = Itimerspec { it_interval: NOW, it_value: delay };
        // It fails only for bad arguments.
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}

impl AsFd for Lobby {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Silences a link's doorbell, or notes its hang-up. Returns whether there may be more to read.
fn attend(peer: u32, flags: EventFlags, links: &mut Links) -> bool {
    let Some(channel) = links.get_mut(peer) else { return false };
    let mut rings = [0; 64];
    if flags != EventFlags::IN {
        channel.link.socket.unwatch();
        links.end(peer, "its process has ended or closed the link".to_owned());
        return false;
    }
    channel.link.socket.receive(&mut rings).is_some_and(|read| read.len == rings.len())
}
