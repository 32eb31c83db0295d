//! Acting on what the descriptor reports.

use rustix::event::epoll::EventFlags;

use super::{Endpoint, Event};
use crate::poller::{BATCH, Source};

impl Endpoint {
    /// Does a bounded part of what a readable descriptor calls for. What that reveals comes out of
    /// [`poll`](Self::poll).
    ///
    /// Returns `true` if there may be more to do.
    pub fn service(&mut self) -> bool {
        let has_more = self.take_events();
        if self.listener.can_accept()
            && let Err(cause) = self.listener.accept(&self.options, &mut self.poller)
        {
            self.warn(format!("cannot accept a connection: {cause}"));
        }
        if self.listener.can_accept() {
            self.poller.wake();
        }
        if !self.writable.is_empty() {
            self.write_transfers(&mut 0);
            self.wake_for_leftovers();
        }
        has_more
    }

    /// As [`service`](Self::service), but accepts no connection and writes no transfer.
    pub(super) fn take_events(&mut self) -> bool {
        let mut ready = std::mem::take(&mut self.ready);
        self.poller.take(&mut ready);
        let mut has_timer_fired = false;
        for &(source, flags) in &ready {
            match source {
                Source::Peer(peer) => self.on_socket(peer, flags),
                Source::Incoming(id) => self.advance_incoming(id),
                Source::Listener => self.listener.has_backlog = true,
                Source::Timer => has_timer_fired = true,
                Source::Waker => {}
            }
        }
        if has_timer_fired {
            self.on_timer();
        }
        self.ready = ready;
        self.ready.len() >= BATCH
    }

    /// The flags are only hints: they may belong to an attempt that the link has replaced.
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

    /// Writes the frames that a link has kept. If its transfers have something to write too, it waits for its turn.
    #[inline]
    pub(super) fn flush(&mut self, peer: u32) {
        if self.queue_output(peer) {
            return;
        }
        if self.links.get(peer).is_some_and(|link| link.flush()) {
            self.events.push_back((peer, Event::Room));
        }
        self.notice_breakage(peer);
    }

    fn on_timer(&mut self) {
        for (from, failure) in self.listener.on_timer(&mut self.poller) {
            self.report_refusal(from, failure);
        }
        for peer in self.dials.keys().copied().collect::<Vec<_>>() {
            self.advance_dial(peer);
        }
        let mut unacknowledged = std::mem::take(&mut self.unacknowledged);
        unacknowledged.retain(|&peer| {
            let Some(link) = self.links.get(peer) else { return false };
            if link.is_settled() {
                link.transfers.take_if(|transfers| transfers.is_idle());
                link.is_unacknowledged = false;
                return false;
            }
            link.check_progress(self.options.link_timeout);
            self.notice_breakage(peer);
            true
        });
        self.unacknowledged = unacknowledged;
        self.watch_for_silence();
    }

    /// Sets the timer that finds silent peers. The kernel sends no keepalive while it has data to retransmit, and goes
    /// on retransmitting for a quarter of an hour.
    pub(super) fn watch_for_silence(&mut self) {
        if !self.unacknowledged.is_empty() {
            self.poller.wake_within(self.options.link_timeout / 8);
        }
    }
}
