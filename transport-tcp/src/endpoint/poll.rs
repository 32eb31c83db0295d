//! Reading links in turn, handing over events, and going to sleep.

use std::ops::ControlFlow;

use super::{Endpoint, Event};
use crate::attention::Look;
use crate::watch::Source;

/// The most events and reads of one poll.
const STEPS: usize = 64;

impl Endpoint {
    /// Hands over a bounded number of events, fairly among peers, until `handler` breaks off.
    ///
    /// Returns whether there were any, or may be more. It makes no system call to find nothing, but
    /// shortly after [`poll_patiently`](Self::poll_patiently) has been busy with one link.
    #[inline]
    pub fn poll(&mut self, handler: impl FnMut(u32, Event<'_>) -> ControlFlow<()>) -> bool {
        self.look_and_deliver(false, handler)
    }

    /// As [`poll`](Self::poll), for a caller that is spinning. Shortly after any traffic it makes a
    /// system call, which finds a frame sooner than the descriptor would.
    #[inline]
    pub fn poll_patiently(
        &mut self,
        handler: impl FnMut(u32, Event<'_>) -> ControlFlow<()>,
    ) -> bool {
        self.look_and_deliver(true, handler)
    }

    /// Asks that the next event make the descriptor readable.
    ///
    /// The caller then polls once more, and sleeps only if that finds nothing. A wake-up uses the
    /// request up.
    pub fn arm(&mut self) {
        self.is_armed = true;
        if let Some(peer) = self.attention.release() {
            self.heed(peer);
        }
    }

    /// Takes that request back.
    pub fn disarm(&mut self) {
        self.is_armed = false;
    }

    #[inline]
    fn look_and_deliver(
        &mut self,
        is_spinning: bool,
        handler: impl FnMut(u32, Event<'_>) -> ControlFlow<()>,
    ) -> bool {
        if !self.has_leftovers() {
            match self.attention.look(is_spinning) {
                Look::Nowhere => return false,
                Look::Everywhere => self.look_everywhere(),
                Look::At(peer) => self.look_at(peer),
                Look::Focus(peer) => self.focus(peer),
                Look::Release(peer) => self.heed(peer),
            }
        }
        let any = self.deliver(handler);
        self.wake_for_leftovers();
        any || self.has_leftovers()
    }

    fn look_everywhere(&mut self) {
        self.take_events();
        // Those are meant for whoever sleeps on the descriptor. So is a caller, whose handshake may
        // outlast this spin.
        let is_sleepers = |(source, _): &(_, _)| matches!(source, Source::Alarm | Source::Bell);
        if self.lobby.can_let_in() || self.events.iter().any(is_sleepers) {
            self.watch.ring();
        }
    }

    #[inline]
    fn look_at(&mut self, peer: u32) {
        self.flush(peer);
        self.queue(peer);
    }

    fn focus(&mut self, peer: u32) {
        if let Some(link) = self.links.get(peer) {
            // If that fails, it only goes on waking people.
            let _ = self.watch.mute(&link.socket, peer);
        }
        // Whoever sleeps has to know that the descriptor no longer covers everything.
        self.wake();
        self.look_at(peer);
    }

    fn heed(&mut self, peer: u32) {
        let Some(link) = self.links.get(peer) else { return };
        if let Err(cause) = self.watch.heed(&link.socket, peer) {
            link.fail(cause.into());
            self.queue(peer);
        }
    }

    #[inline]
    fn deliver(&mut self, mut handler: impl FnMut(u32, Event<'_>) -> ControlFlow<()>) -> bool {
        let mut any = false;
        for _ in 0..STEPS {
            let from = self.inbox.peer();
            let flow = if let Some((peer, event)) = self.news.pop_front() {
                handler(peer, event)
            } else if let Some(frame) = self.inbox.pop() {
                match frame {
                    Ok((header, body)) => handler(from, Event::Frame(header, body)),
                    Err(cause) => {
                        self.complain(format!("closed the link to rank {from}: {cause}"));
                        self.lose(from, cause.to_string());
                        continue;
                    }
                }
            } else if let Some(peer) = self.readable.pop_front() {
                self.read(peer);
                continue;
            } else {
                break;
            };
            any = true;
            if flow.is_break() {
                break;
            }
        }
        any
    }

    /// Gives a link its turn, which is one read. The inbox holds no whole frame.
    fn read(&mut self, peer: u32) {
        let last = self.inbox.peer();
        if last != peer {
            let part = self.inbox.evict();
            if let Some(link) = self.links.get(last) {
                link.part = part;
            }
            let part = self.links.get(peer).map(|link| std::mem::take(&mut link.part));
            self.inbox.admit(peer, &part.unwrap_or_default());
        }
        let Some(link) = self.links.get(peer) else { return };
        link.is_queued = false;
        let space = self.inbox.space();
        match link.read(space) {
            Ok(0) => link.may_end = false,
            Ok(len) => {
                // A short read has taken all the bytes there were, and more will make an event.
                if len == space.len() || link.may_end {
                    self.queue(peer);
                }
                self.inbox.extend(len);
                self.note_traffic(peer);
            }
            Err(cause) => self.lose(peer, cause.to_string()),
        }
    }

    #[inline]
    pub(super) fn queue(&mut self, peer: u32) {
        if self.links.get(peer).is_some_and(|link| !std::mem::replace(&mut link.is_queued, true)) {
            self.readable.push_back(peer);
        }
    }

    /// Has a link that can no longer be written to read to its end.
    #[inline]
    pub(super) fn notice_breakage(&mut self, peer: u32) {
        if self.links.get(peer).is_some_and(|link| link.is_broken()) {
            self.queue(peer);
        }
    }

    #[inline]
    pub(super) fn note_traffic(&mut self, peer: u32) {
        if let Some(released) = self.attention.note(peer) {
            self.heed(released);
        }
    }

    /// Whether a poll has something to do that the kernel will not tell of again.
    #[inline]
    fn has_leftovers(&self) -> bool {
        !self.news.is_empty() || !self.readable.is_empty() || self.inbox.has_frame()
    }

    #[inline]
    pub(super) fn wake_for_leftovers(&mut self) {
        if self.is_armed && self.has_leftovers() {
            self.wake();
        }
    }

    fn wake(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.watch.ring();
        }
    }
}
