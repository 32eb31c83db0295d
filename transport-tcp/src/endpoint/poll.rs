//! Reading links in turn, handing over events, and going to sleep.

use super::transfer::BUDGET;
use super::{Endpoint, Event, Handler};
use crate::busy_poll::PollAction;
use crate::frame::FRAME;
use crate::poller::Source;
use crate::socket::Broken;
use crate::transfer::wire::Record;

/// The most events and reads of one poll.
const STEPS: usize = 64;

impl Endpoint {
    /// Hands over a bounded number of events, fairly among peers, until `handler` breaks off. It also moves a
    /// bounded part of the transfers, in both roles.
    ///
    /// Returns whether there were any, or may be more. Finding nothing takes no system call, except shortly after
    /// [`poll_spinning`](Self::poll_spinning) has been busy with one link.
    #[inline]
    pub fn poll(&mut self, handler: impl Handler) -> bool {
        !self.is_idle() && self.poll_and_deliver(false, handler)
    }

    /// As [`poll`](Self::poll), for a caller that is spinning. Shortly after any traffic it makes a
    /// system call, which finds a frame sooner than the descriptor would.
    #[inline]
    pub fn poll_spinning(&mut self, handler: impl Handler) -> bool {
        !self.is_idle() && self.poll_and_deliver(true, handler)
    }

    /// Asks that the next event make the descriptor readable.
    ///
    /// The caller then polls once more, and sleeps only if that finds nothing. A wake-up uses the request up.
    pub fn arm(&mut self) {
        self.is_armed = true;
        if let Some(peer) = self.busy_poll.release() {
            self.unmute(peer);
        }
    }

    /// Undoes [`arm`](Self::arm).
    pub fn disarm(&mut self) {
        self.is_armed = false;
    }

    /// Whether a poll would do nothing, as in a job whose ranks all share memory.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.busy_poll.has_ended() && !self.has_leftovers()
    }

    #[inline(never)]
    fn poll_and_deliver(&mut self, is_spinning: bool, handler: impl Handler) -> bool {
        if !self.has_input() {
            match self.busy_poll.next_action(is_spinning) {
                PollAction::Skip if self.has_transfer_work() => {}
                PollAction::Skip => return false,
                PollAction::Epoll => self.poll_all(),
                PollAction::Read(peer) => self.poll_link(peer),
                PollAction::Focus(peer) => self.focus(peer),
                PollAction::Release(peer) => self.unmute(peer),
            }
        }
        let any = self.deliver(handler);
        self.wake_for_leftovers();
        any || self.has_leftovers()
    }

    fn poll_all(&mut self) {
        self.take_events();
        // The timer and the waker are meant for whoever sleeps on the descriptor. So is a new connection, whose
        // handshake may outlast this spin.
        let is_for_sleeper = |(source, _): &(_, _)| matches!(source, Source::Timer | Source::Waker);
        if self.listener.can_accept() || self.ready.iter().any(is_for_sleeper) {
            self.poller.wake();
        }
    }

    #[inline]
    fn poll_link(&mut self, peer: u32) {
        self.flush(peer);
        self.queue(peer);
    }

    fn focus(&mut self, peer: u32) {
        if let Some(link) = self.links.get(peer) {
            // If this fails, the socket merely goes on causing wake-ups.
            let _ = self.poller.mute(&link.socket, peer);
        }
        // Whoever sleeps has to know that the descriptor no longer covers everything.
        self.wake();
        self.poll_link(peer);
    }

    fn unmute(&mut self, peer: u32) {
        let Some(link) = self.links.get(peer) else { return };
        if let Err(cause) = self.poller.unmute(&link.socket, peer) {
            link.fail(cause.into());
            self.queue(peer);
        }
    }

    #[inline]
    fn deliver(&mut self, mut handler: impl Handler) -> bool {
        let (mut any, mut spent) = (false, 0);
        // Reading and writing take turns to go first, since either can use up the budget.
        if !self.writable.is_empty() {
            self.has_written_first = !self.has_written_first;
            if self.has_written_first {
                self.write_transfers(&mut spent);
            }
        }
        for _ in 0..STEPS {
            let from = self.inbox.peer();
            let flow = if let Some((peer, event)) = self.events.pop_front() {
                handler(peer, event)
            } else if let Some(record) = self.inbox.pop() {
                match record {
                    Ok((FRAME, header, body)) => handler(from, Event::Frame(header, body)),
                    Ok((kind, header, body)) => {
                        let record = Record::decode(kind, header, body);
                        spent += self.on_record(from, record);
                        continue;
                    }
                    Err(cause) => {
                        self.abort_link(from, cause);
                        continue;
                    }
                }
            } else if spent >= BUDGET {
                break;
            } else if let Some(peer) = self.readable.pop_front() {
                spent += self.read(peer);
                continue;
            } else if !self.writable.is_empty() {
                self.write_transfers(&mut spent);
                continue;
            } else {
                break;
            };
            any = true;
            if flow.is_break() {
                return true;
            }
        }
        // It comes last, or a handler that breaks off at it could keep the links from being read.
        if self.moved != 0 {
            let _ = handler(self.options.me, Event::Moved(std::mem::take(&mut self.moved)));
            return true;
        }
        any
    }

    /// Reads from a link once, and returns the bytes that were for transfers. The inbox must hold no whole record.
    fn read(&mut self, peer: u32) -> usize {
        let last = self.inbox.peer();
        if last != peer {
            let part = self.inbox.evict();
            if let Some(link) = self.links.get(last) {
                link.part = part;
            }
            let part = self.links.get(peer).map(|link| std::mem::take(&mut link.part));
            self.inbox.admit(peer, &part.unwrap_or_default());
        }
        let Some(link) = self.links.get(peer) else { return 0 };
        link.is_queued = false;
        if link.transfers.is_some() {
            return self.read_with_transfers(peer);
        }
        let space = self.inbox.space();
        let (result, wanted) = (link.read(space), space.len());
        let len = self.after_read(peer, result, wanted);
        self.inbox.extend(len);
        0
    }

    /// Acts on the result of a read that had room for `wanted` bytes, and returns its length.
    #[inline]
    pub(super) fn after_read(
        &mut self,
        peer: u32,
        result: Result<usize, Broken>,
        wanted: usize,
    ) -> usize {
        let Some(link) = self.links.get(peer) else { return 0 };
        match result {
            Ok(0) => link.may_end = false,
            Ok(len) => {
                // A short read has taken all the bytes there were, and more will make an event.
                if len == wanted || link.may_end {
                    self.queue(peer);
                }
                self.note_traffic(peer);
            }
            Err(cause) => self.lose(peer, cause),
        }
        result.unwrap_or(0)
    }

    #[inline]
    pub(super) fn queue(&mut self, peer: u32) {
        if self.links.get(peer).is_some_and(|link| !std::mem::replace(&mut link.is_queued, true)) {
            self.readable.push_back(peer);
        }
    }

    /// Queues a link whose writes have failed, so that it is read to its end.
    #[inline]
    pub(super) fn notice_breakage(&mut self, peer: u32) {
        if self.links.get(peer).is_some_and(|link| link.is_broken()) {
            self.queue(peer);
        }
    }

    #[inline]
    pub(super) fn note_traffic(&mut self, peer: u32) {
        if let Some(released) = self.busy_poll.note(peer) {
            self.unmute(released);
        }
    }

    /// Whether a poll has work that the kernel will not report again.
    #[inline]
    fn has_leftovers(&self) -> bool {
        self.has_input() || self.has_transfer_work()
    }

    #[inline]
    fn has_input(&self) -> bool {
        !self.events.is_empty() || !self.readable.is_empty() || self.inbox.has_record()
    }

    #[inline]
    fn has_transfer_work(&self) -> bool {
        !self.writable.is_empty() || self.moved != 0
    }

    #[inline]
    pub(super) fn wake_for_leftovers(&mut self) {
        if self.is_armed && self.has_leftovers() {
            self.wake();
        }
    }

    fn wake(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.poller.wake();
        }
    }
}
