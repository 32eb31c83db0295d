//! A connection that carries frames, and what is known of its socket.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::sockopt;

use crate::kernel;
use crate::socket::{self, Broken};

pub(crate) struct Link {
    pub socket: OwnedFd,
    /// Bytes that the socket had no room for. No frame is taken until they have been written.
    unsent: Vec<u8>,
    /// The start of a frame, while the inbox is another link's.
    pub part: Vec<u8>,
    /// Why nothing more can be written. It is reported once everything has been read.
    broken: Option<Broken>,
    /// Whether a send has been refused since the last `Room`.
    is_awaited: bool,
    /// Whether an end of stream may follow the unread bytes, with no edge of its own.
    pub may_end: bool,
    /// Whether the link is in the endpoint's `readable` queue.
    pub is_queued: bool,
    /// Whether the link is in the endpoint's `unacknowledged` list.
    pub is_unacknowledged: bool,
    /// When someone first waited for it to drain.
    pub draining_since: Option<Instant>,
    /// How much the peer had acknowledged when retransmissions were first seen, and when that was.
    stuck: Option<(u64, Instant)>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            unsent: Vec::new(),
            part: Vec::new(),
            broken: None,
            is_awaited: false,
            may_end: false,
            is_queued: false,
            is_unacknowledged: false,
            draining_since: None,
            stuck: None,
        }
    }

    /// Whether the link takes a frame now. If not, [`flush`](Self::flush) says when it does.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        let has_room = self.unsent.is_empty() && self.broken.is_none();
        self.is_awaited |= !has_room;
        has_room
    }

    /// Writes frames, and keeps the bytes that the socket does not take.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) {
        match socket::write(&self.socket, bytes) {
            Ok(len) => self.unsent.extend(&bytes[len..]),
            Err(cause) => self.fail(cause),
        }
    }

    /// Writes what was kept. Returns whether that has made room that someone is waiting for.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if self.unsent.is_empty() {
            return false;
        }
        match socket::write(&self.socket, &self.unsent) {
            Ok(len) if len == self.unsent.len() => {
                self.unsent = Vec::new();
                return std::mem::take(&mut self.is_awaited);
            }
            Ok(len) => drop(self.unsent.drain(..len)),
            Err(cause) => self.fail(cause),
        }
        false
    }

    /// Reads what there is. An error comes only after the last byte.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, Broken> {
        match (socket::read(&self.socket, into), self.broken) {
            // The kernel reports a socket's error only once, and a write may have consumed it.
            (Ok(0) | Err(_), Some(cause)) => Err(cause),
            (result, _) => result,
        }
    }

    #[cold]
    pub fn fail(&mut self, cause: Broken) {
        self.broken.get_or_insert(cause);
        (self.unsent, self.may_end) = (Vec::new(), true);
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Whether the peer's kernel has everything, so that not even a reset could lose any of it.
    pub fn is_drained(&self) -> bool {
        !self.is_broken() && self.backlog() == 0
    }

    /// The bytes that the peer's kernel does not have yet.
    pub fn backlog(&self) -> usize {
        self.unsent.len() + kernel::unacknowledged(self.socket.as_fd())
    }

    /// Fails the link if, for `limit`, the peer's machine has not answered, or has acknowledged nothing despite an open
    /// window. It is called several times within `limit`.
    pub fn check_progress(&mut self, limit: Duration) {
        let info = kernel::Info::of(self.socket.as_fd());
        let acknowledged = info.is_retransmitting().then_some(info.bytes_acknowledged);
        self.stuck.take_if(|(bytes, _)| Some(*bytes) != acknowledged);
        self.stuck = self.stuck.or(acknowledged.map(|bytes| (bytes, Instant::now())));
        if info.silence() >= limit {
            self.fail(Broken::Silent);
        } else if self.stuck.is_some_and(|(_, since)| since.elapsed() >= limit + limit / 4) {
            // The extra quarter lets a silent machine be reported as silent. Close with a reset, since a FIN would wait
            // behind the stuck bytes.
            _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
            self.fail(Broken::Unacknowledged);
        }
    }
}
