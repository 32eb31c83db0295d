//! Making and ending links, and the epoll set that drives handshakes, drains doorbells and notices hang-ups.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use telpher_auth::{Acceptor, AcceptorLimits, Attempt, HandshakeId, tie_break};
use telpher_memory::limits::cannot;
use telpher_memory::{Allocator, ForkGuard};

use super::{Endpoint, Options};
use crate::greeting::explain;
use crate::handshake::{self, BUSY, Handshaker};
use crate::link::Link;
use crate::poll_set::{Channel, PollSet};
use crate::segment::{ReadyMask, RingMemory};
use crate::socket::{self, Name, Socket};

/// Epoll's tokens. Each lower token is a peer's number.
const LISTENER: u64 = 1 << 32;
const TIMER: u64 = LISTENER + 1;
/// An accepted socket that has not yet sent its request has this token, plus its [`HandshakeId`].
const ACCEPTED: u64 = TIMER + 1;

/// The events, and the new connections, that one call of `service` deals with.
const BATCH: usize = 32;

/// Silent connections that are kept beyond one for each peer.
const EXTRA_HANDSHAKES: usize = 16;

/// How soon, and for how long, a step that finds the kernel busy is tried again.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

const NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// A handshake with a known peer.
#[derive(Debug)]
pub(super) struct PendingLink {
    attempt: Attempt,
    step: Step,
    started: Instant,
    /// The peer's own connection, which has lost the tie-break. The peer drops it on getting this side's request, and
    /// learns from its hang-up if this side's attempt fails.
    duplicate: Option<Socket>,
}

#[derive(Debug)]
enum Step {
    Dial(Name),
    SendRequest(Socket),
    ReadReply(Socket, [RingMemory; 2]),
    SendReply(Box<Channel<Link>>),
}

impl Endpoint {
    /// Starts to listen. Peers can map the blocks that `allocator` hands out from now on.
    ///
    /// # Errors
    /// If the system denies a memfd, a socket or a descriptor. The error names the limit.
    pub fn open(options: Options, allocator: &Allocator) -> io::Result<Self> {
        let handshaker = Handshaker::new(options, allocator)?;
        let links = PollSet::new(ReadyMask::map(&handshaker.ready_mask)?);
        let name = *handshaker.authenticator.challenge();
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(cannot("create an epoll set"))?;
        let listener = socket::listen(name).map_err(cannot("listen on a Unix socket"))?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(cannot("create a timer"))?;
        for (fd, token) in [(&listener, LISTENER), (&timer, TIMER)] {
            epoll::add(&epoll, fd, EventData::new_u64(token), EventFlags::IN | EventFlags::ET)
                .map_err(cannot("watch a descriptor"))?;
        }
        // Only this user gets as far as the acceptor, and a peer that is paused must not time out. So the oldest
        // connection goes only when another fills the pool, and then at once.
        let capacity = options.peers as usize + EXTRA_HANDSHAKES + 1;
        let limits = AcceptorLimits { capacity, timeout: Duration::MAX, grace: Duration::ZERO };
        Ok(Self {
            links,
            copiers: Vec::new(),
            fork_guard: ForkGuard::new(),
            handshaker,
            failures: VecDeque::new(),
            epoll: Arc::new(epoll),
            listener,
            spare: timer.try_clone().ok(),
            timer,
            pending: BTreeMap::new(),
            acceptor: Acceptor::new(limits),
            has_backlog: false,
        })
    }

    /// Starts to connect, which ends in [`Connected`](crate::Event::Connected) or [`Lost`](crate::Event::Lost).
    ///
    /// It does nothing if the link is up or on its way. Both sides may connect at once.
    pub fn connect(&mut self, peer: u32, address: &[u8]) {
        let is_known = self.links.get(peer).is_some() || self.pending.contains_key(&peer);
        if is_known || !self.fork_guard.is_owner() {
            return;
        }
        match address.try_into() {
            Ok(name) => self.start(Attempt::connect(peer, name), Step::Dial(name)),
            Err(_) => self.fail(peer, "the address is not one of shared memory"),
        }
        // A quick peer has replied already, and a thread that sleeps has not asked that peer for a notification.
        if self.links.get(peer).is_some() {
            self.wake_sleeper();
        }
    }

    /// Ends the link or the attempt, with no further event. The peer still gets what was sent.
    pub fn disconnect(&mut self, peer: u32) {
        self.handshaker.authenticator.revoke(peer);
        self.drop_attempt(peer);
        self.links.remove(peer);
    }

    fn drop_attempt(&mut self, peer: u32) {
        self.pending.remove(&peer);
        self.failures.retain(|(other, _)| *other != peer);
    }

    /// Whether a connection has been begun or accepted, and its outcome has yet to be handed over.
    pub fn is_handshaking(&self) -> bool {
        let is_accepting = self.has_backlog || !self.acceptor.is_empty();
        let is_connecting = !self.pending.is_empty() || !self.failures.is_empty();
        is_accepting || is_connecting || self.links.has_unannounced()
    }

    /// Deals with wake-ups, handshakes and hang-ups, whose events [`poll`](Self::poll) then has.
    ///
    /// Returns whether the descriptor may still be readable.
    pub fn service(&mut self) -> bool {
        if self.fork_guard.is_forked_child() {
            return false;
        }
        let mut events = [MaybeUninit::uninit(); BATCH];
        let events = match epoll::wait(&self.epoll, &mut events, Some(&NOW)) {
            Ok((events, _)) => events,
            Err(errno) => return errno == Errno::INTR,
        };
        let mut more = events.len() == BATCH;
        for epoll::Event { data, flags, .. } in events.iter().copied() {
            match data.u64() {
                LISTENER => self.accept(),
                TIMER => {
                    self.accept();
                    for peer in Vec::from_iter(self.pending.keys().copied()) {
                        self.resume(peer);
                    }
                }
                token @ ACCEPTED.. => self.read_request(token - ACCEPTED),
                peer if self.links.get(peer as u32).is_some() => {
                    more |= self.on_link_socket(peer as u32, flags);
                    continue;
                }
                peer => self.resume(peer as u32),
            }
            // A greeting may have a doorbell or a hang-up behind it.
            more = true;
        }
        more
    }

    fn accept(&mut self) {
        self.has_backlog = false;
        for _ in 0..BATCH {
            match Socket::accept(&self.listener) {
                Ok(socket) => self.admit(socket),
                Err(Errno::AGAIN) => return,
                Err(errno @ (Errno::MFILE | Errno::NFILE)) => {
                    // The kernel reports this even if no connection is waiting.
                    self.spare = None;
                    let refused = Socket::accept(&self.listener).map(|socket| {
                        self.handshaker.refuse(&socket, cannot("accept a connection")(errno));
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

    fn admit(&mut self, mut socket: Socket) {
        let token = ACCEPTED + self.acceptor.next_id();
        if let Err(error) =
            handshake::check_user(&socket).and_then(|()| self.watch(&mut socket, token))
        {
            return self.handshaker.refuse(&socket, error);
        }
        let now = Instant::now();
        let id = self.acceptor.insert(socket, now);
        self.read_request(id);
        while self.acceptor.expire(now).is_some() {}
    }

    fn read_request(&mut self, id: HandshakeId) {
        let message = self.acceptor.get_mut(id).and_then(|socket| self.handshaker.read(socket));
        let Some(message) = message else { return };
        let Some(mut socket) = self.acceptor.remove(id) else { return };
        let check =
            |(signed, files): (Vec<u8>, _)| Ok((self.handshaker.check_request(&signed)?, files));
        let ((attempt, greeting), files) = match message.and_then(check) {
            Ok(request) => request,
            Err(reason) => return self.handshaker.refuse(&socket, reason),
        };
        let peer = attempt.peer;
        socket.unwatch();
        if self.links.get(peer).is_some() {
            self.handshaker.refuse(&socket, format!("rank {peer} is connected already"));
        } else if let Some(ours) = self.pending.get_mut(&peer)
            && !tie_break::decides(self.handshaker.options.me, peer)
        {
            ours.duplicate = Some(socket);
        } else if let Ok(channel) = self.handshaker.open(socket, (greeting, files), None) {
            self.drop_attempt(peer);
            self.start(attempt, Step::SendReply(Box::new(channel)));
        }
    }

    fn start(&mut self, attempt: Attempt, step: Step) {
        let pending = PendingLink { attempt, step, started: Instant::now(), duplicate: None };
        self.pending.insert(attempt.peer, pending);
        self.resume(attempt.peer);
    }

    fn resume(&mut self, peer: u32) {
        if let Err(cause) = self.advance(peer) {
            self.fail(peer, cause);
        }
    }

    /// Takes a handshake as far as it goes without waiting.
    fn advance(&mut self, peer: u32) -> io::Result<()> {
        let Some(mut pending) = self.pending.remove(&peer) else { return Ok(()) };
        let (handshaker, attempt) = (&self.handshaker, &pending.attempt);
        let (step, error) = loop {
            pending.step = match pending.step {
                Step::Dial(name) => match handshake::dial(name) {
                    Ok(socket) => Step::SendRequest(socket),
                    Err(error) => break (Step::Dial(name), Some(error)),
                },
                Step::SendRequest(mut socket) => match handshaker.send_request(&socket, attempt) {
                    Ok(pair) => {
                        self.watch(&mut socket, peer.into())?;
                        Step::ReadReply(socket, pair)
                    }
                    Err(error) => break (Step::SendRequest(socket), Some(error)),
                },
                Step::ReadReply(socket, pair) => {
                    let Some((signed, files)) = handshaker.read(&socket).transpose()? else {
                        break (Step::ReadReply(socket, pair), None);
                    };
                    let reply = handshaker.authenticator.check_reply(attempt, &signed);
                    let channel =
                        handshaker.open(socket, (reply.map_err(explain)?, files), Some(pair))?;
                    return self.establish(peer, channel);
                }
                Step::SendReply(channel) => {
                    match handshaker.send(&channel.link.socket, attempt, None) {
                        Ok(()) => return self.establish(peer, *channel),
                        Err(error) => break (Step::SendReply(channel), Some(error)),
                    }
                }
            };
        };
        if let Some(error) = error {
            if error.kind() != BUSY || pending.started.elapsed() >= RETRY_TIMEOUT {
                return Err(error);
            }
            self.set_timer(RETRY);
        }
        self.pending.insert(peer, PendingLink { step, ..pending });
        Ok(())
    }

    fn establish(&mut self, peer: u32, mut channel: Channel<Link>) -> io::Result<()> {
        self.watch(&mut channel.link.socket, peer.into())?;
        self.links.insert(peer, channel);
        Ok(())
    }

    fn fail(&mut self, peer: u32, cause: impl ToString) {
        self.failures.push_back((peer, cause.to_string()));
        self.wake_sleeper();
    }

    /// Wakes a thread that sleeps on the descriptor while another thread connects.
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

    /// Drains a link's doorbell, or notes its hang-up. Returns whether there may be more to read.
    fn on_link_socket(&mut self, peer: u32, flags: EventFlags) -> bool {
        let Some(channel) = self.links.get_mut(peer) else { return false };
        let mut rings = [0; 64];
        if flags != EventFlags::IN {
            channel.link.socket.unwatch();
            self.links.end(peer, "its process has ended or closed the link".to_owned());
            return false;
        }
        channel.link.socket.receive(&mut rings).is_some_and(|(len, _)| len == rings.len())
    }
}
