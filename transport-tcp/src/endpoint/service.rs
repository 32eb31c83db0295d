//! Acting on what the descriptor reports.

use rustix::event::epoll::EventFlags;

use super::{Endpoint, Event};
use crate::watch::{BATCH, Source};

impl Endpoint {
    /// Does a bounded part of what a readable descriptor calls for. What that reveals comes out of
    /// [`poll`](Self::poll).
    ///
    /// Returns `true` if there may be more to do.
    pub fn service(&mut self) -> bool {
        let has_more = self.take_events();
        if self.lobby.can_let_in()
            && let Err(cause) = self.lobby.let_in(&self.options, &mut self.watch)
        {
            self.complain(format!("cannot accept a connection: {cause}"));
        }
        if self.lobby.can_let_in() {
            self.watch.ring();
        }
        has_more
    }

    /// As [`service`](Self::service), but lets no caller in.
    pub(super) fn take_events(&mut self) -> bool {
        let mut events = std::mem::take(&mut self.events);
        self.watch.take(&mut events);
        let mut is_alarmed = false;
        for &(source, flags) in &events {
            match source {
                Source::Peer(peer) => self.on_socket(peer, flags),
                Source::Caller(place) => self.advance_caller(place),
                Source::Listener => self.lobby.has_queue = true,
                Source::Alarm => is_alarmed = true,
                Source::Bell => {}
            }
        }
        if is_alarmed {
            self.on_alarm();
        }
        self.events = events;
        self.events.len() >= BATCH
    }

    /// The flags may be those of an attempt that has given way to the link, so they are only hints.
    fn on_socket(&mut self, peer: u32, flags: EventFlags) {
        let Some(link) = self.links.get(peer) else { return self.advance_dial(peer) };
        link.may_end |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        if link.may_end || flags.contains(EventFlags::IN) {
            self.queue(peer);
        }
        if flags.contains(EventFlags::OUT) {
            self.flush(peer);
        }
    }

    #[inline]
    pub(super) fn flush(&mut self, peer: u32) {
        if self.links.get(peer).is_some_and(|link| link.flush()) {
            self.news.push_back((peer, Event::Room));
        }
        self.notice_breakage(peer);
    }

    fn on_alarm(&mut self) {
        for (from, failure) in self.lobby.expire(&mut self.watch) {
            self.report_refusal(&from, failure);
        }
        for peer in self.dials.keys().copied().collect::<Vec<_>>() {
            self.advance_dial(peer);
        }
        let mut unsettled = std::mem::take(&mut self.unsettled);
        unsettled.retain(|&peer| {
            let Some(link) = self.links.get(peer) else { return false };
            if link.is_drained() {
                link.is_unsettled = false;
                return false;
            }
            link.check_progress(self.options.link_timeout);
            self.notice_breakage(peer);
            true
        });
        self.unsettled = unsettled;
        self.watch_for_silence();
    }

    /// The kernel sends no keepalive while it has something else to send, and goes on trying that for
    /// a quarter of an hour.
    pub(super) fn watch_for_silence(&mut self) {
        if !self.unsettled.is_empty() {
            self.watch.wake_within(self.options.link_timeout / 8);
        }
    }
}
