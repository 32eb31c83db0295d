//! A connection that carries frames and transfers, and what is known of its socket.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::sockopt;

use crate::socket::{self, Broken};
use crate::transfer::{Transfers, Written};
use crate::{MAX_BODY, kernel};

pub(crate) struct Link {
    pub socket: OwnedFd,
    /// Bytes of frames that the socket had no room for, or that wait for a batch of `transfers` to be finished.
    unsent: Vec<u8>,
    /// `None` until there is a grant or a transfer.
    pub transfers: Option<Box<Transfers>>,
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
            transfers: None,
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

    /// The state of the link's transfers, which is made on first use.
    pub fn use_transfers(&mut self) -> &mut Transfers {
        self.transfers.get_or_insert_default()
    }

    #[inline]
    fn has_batch(&self) -> bool {
        self.transfers.as_ref().is_some_and(|transfers| transfers.has_batch())
    }

    /// Whether frames have been kept that are yet to be written.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether there are bytes that must be written before any others.
    #[inline]
    pub fn is_writing(&self) -> bool {
        self.has_unsent() || self.has_batch()
    }

    /// Whether the link takes a frame now. If not, [`flush`](Self::flush) says when it does.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        // Frames collect behind a batch. Otherwise only one short frame might leave for each chunk.
        let has_room = (self.unsent.is_empty() || self.has_batch() && self.unsent.len() < MAX_BODY)
            && self.broken.is_none();
        self.is_awaited |= !has_room;
        has_room
    }

    /// Writes frames, and keeps the bytes that the socket does not take.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) {
        if self.is_writing() {
            return self.unsent.extend(bytes);
        }
        match socket::write(&self.socket, bytes) {
            Ok(len) => {
                self.note_frames(len);
                self.unsent.extend(&bytes[len..]);
            }
            Err(cause) => self.fail(cause),
        }
    }

    #[inline]
    fn note_frames(&mut self, len: usize) {
        if let Some(transfers) = &mut self.transfers {
            transfers.history.note_frames(len);
        }
    }

    /// Writes what was kept, unless a batch is before it. Returns whether that has made room that someone is waiting
    /// for.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if self.unsent.is_empty() || self.has_batch() {
            return false;
        }
        match socket::write(&self.socket, &self.unsent).inspect(|&len| self.note_frames(len)) {
            Ok(len) if len == self.unsent.len() => {
                self.unsent = Vec::new();
                return std::mem::take(&mut self.is_awaited);
            }
            Ok(len) => drop(self.unsent.drain(..len)),
            Err(cause) => self.fail(cause),
        }
        false
    }

    /// Writes a batch of transfers and then the frames that were kept, as far as the socket allows. Also returns what
    /// [`flush`](Self::flush) does.
    ///
    /// Batches and kept frames take turns, so that neither starves the other.
    pub fn write_batch(&mut self) -> (Written, bool) {
        let (Some(transfers), None) = (&mut self.transfers, self.broken) else {
            return Default::default();
        };
        let has_frames = !self.unsent.is_empty();
        if !has_frames {
            transfers.stage();
        }
        let mut written = transfers.write(&self.socket).unwrap_or_else(|cause| {
            self.fail(cause);
            Written::default()
        });
        if !has_frames || self.has_batch() {
            return (written, false);
        }
        let has_made_room = self.flush();
        written.is_full = self.has_unsent();
        if !written.is_full {
            // The next batch takes its place now, before new frames can fill the socket again.
            self.use_transfers().stage();
        }
        (written, has_made_room)
    }

    /// Reads what there is. An error comes only after the last byte.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, Broken> {
        self.or_broken(socket::read(&self.socket, into))
    }

    /// As [`read`](Self::read), but an incoming payload goes to its spans first, and counts in the length.
    pub fn read_payload_and(&mut self, after: &mut [u8]) -> Result<usize, Broken> {
        let result = match self.transfers.as_mut().filter(|it| it.is_receiving()) {
            Some(transfers) => transfers.read(&self.socket, after),
            None => socket::read(&self.socket, after),
        };
        self.or_broken(result)
    }

    #[inline]
    fn or_broken(&self, read: Result<usize, Broken>) -> Result<usize, Broken> {
        match (read, self.broken) {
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

    /// Whether the peer's kernel has every frame, so that not even a reset could lose one.
    pub fn is_drained(&self) -> bool {
        !self.is_broken() && self.backlog() == 0
    }

    /// The bytes of frames that the peer's kernel does not have yet.
    pub fn backlog(&self) -> usize {
        let held = kernel::unacknowledged(self.socket.as_fd());
        self.unsent.len() + self.transfers.as_ref().map_or(held, |it| it.history.frames_among(held))
    }

    /// Whether the peer's kernel has all that there was to write, of transfers too.
    pub fn is_settled(&self) -> bool {
        !self.is_broken() && !self.is_writing() && kernel::unacknowledged(self.socket.as_fd()) == 0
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
