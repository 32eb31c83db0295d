//! Closing this endpoint.
//!
//! Operations that have not completed fail at once. Each link then delivers its buffered sends and batches, says
//! `Goodbye`, waits until the transport has passed that on, and is disconnected. A link that has
//! buffered sends first says `Closing`, so that two ranks never wait for each other to receive. It
//! says so again once all are announced, so that the peer does not wait for some other message.
//!
//! Only links that exist take part. News of a `Goodbye` travels to ranks that then take no call from this
//! one, so none is said until the links that have something to deliver have been made.

use super::frame::{Command, Control};
use super::link::Phase;
use super::outbound::Asker;
use super::{Core, Garbage, WindowId};
use crate::peer::PeerId;
use crate::{Error, Result};

impl Core {
    /// Starts to close. Operations fail with `reason` from now on.
    pub fn close(&mut self, reason: &Error) {
        if self.closing.is_some() {
            return;
        }
        self.seal_all_lots();
        if self.is_job() {
            self.break_all_collectives();
        }
        (self.closing, self.has_had_trouble) = (Some(reason.clone()), true);
        for key in self.sends.select(|send| send.owner.is_some()) {
            self.fail_send(key, reason.clone());
        }
        for key in self.receives.select(|receive| receive.stage.is_open()) {
            self.fail_receive(key, reason.clone());
        }
        // Those that are left have no receive, and so nothing in flight.
        (self.unexpected, self.messages, self.transfers) = Default::default();
        for peer in self.peers() {
            let link = &mut self.links[peer.index()];
            link.messages = 0;
            if link.owes_delivery() {
                self.warn_of_close(peer);
            } else if !link.is_made() {
                self.close_dial(peer, reason);
            }
            self.refuse(peer, reason);
        }
        self.alert_linking();
    }

    /// Tells a peer for which there is still something to deliver that this side takes no more.
    pub(super) fn warn_of_close(&mut self, peer: PeerId) {
        let link = &self.links[peer.index()];
        if !link.owes_delivery() {
            return;
        }
        // The peer may want one of those locks before it takes the delivery.
        if link.is_made() {
            self.tell(peer, WindowId::NONE, Command::UnlockAll, Asker::Nobody);
        }
        self.queue_after_reads(peer, Control::Closing { is_silent: false });
        // It may be waiting for news of a peer that it cannot reach.
        self.schedule(peer);
    }

    /// Closes without delivering anything more. Peers take this rank for dead.
    pub fn abort(&mut self, reason: &Error) {
        self.close(reason);
        self.transports.iter_mut().for_each(|transport| transport.record_exit(false));
        self.abandon_parts();
        for peer in self.peers() {
            self.end_link(peer, reason);
            self.disconnect(peer);
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    /// Takes each link as far towards its end as it can go. Returns whether all have got there.
    pub fn advance_close(&mut self) -> bool {
        let Some(reason) = self.closing.clone().filter(|_| self.dials.is_empty()) else {
            return false;
        };
        self.transports.iter_mut().for_each(|transport| transport.record_exit(true));
        self.peers().for_each(|peer| self.say_last_word(peer));
        self.tell_of_slow_close();
        self.submit();
        self.peers().for_each(|peer| self.end_if_drained(peer, &reason));
        self.ended_links == self.links.len() && self.lent.is_empty()
    }

    /// Tells the peer how far this side has got with closing, if that is news.
    pub(super) fn say_last_word(&mut self, peer: PeerId) {
        let link = &mut self.links[peer.index()];
        let (phase, word) = if !link.owes_delivery() {
            (Phase::Leaving, Control::Goodbye)
        } else if link.lanes.iter().all(|lane| lane.queue.is_empty()) {
            (Phase::Silent, Control::Closing { is_silent: true })
        } else {
            return;
        };
        if link.phase < phase {
            link.phase = phase;
            self.queue_after_reads(peer, word);
            self.flush(peer);
        }
    }

    pub(super) fn end_if_drained(&mut self, peer: PeerId, reason: &Error) {
        let link = &self.links[peer.index()];
        if link.phase == Phase::Leaving
            && link.control.is_empty()
            && link.after_reads.is_empty()
            && self.transport(peer).is_drained(peer)
        {
            self.end_link(peer, reason);
        }
        self.disconnect(peer);
    }

    /// Tells the transport of a link that has ended.
    pub(super) fn disconnect(&mut self, peer: PeerId) {
        let link = &mut self.links[peer.index()];
        if link.phase == Phase::Ended {
            link.phase = Phase::Disconnected;
            link.strays |= if link.is_made() { 1 << link.transport } else { 0 };
            // Every transport but the one to this side itself has had its ticket.
            link.strays |= if link.connection.is_some() { !1 } else { 0 };
            self.hang_up_strays(peer);
            self.hanging_up.retain(|&other| other != peer);
            self.notify_watchers(peer);
            self.vacate(peer);
        }
    }

    /// Gives up the transports and windows of an endpoint whose links have all been disconnected.
    /// Returns an error if a buffered send was ever lost.
    pub fn finish_close(&mut self) -> Result<()> {
        // A device gives back the buffers of receives once their links are down.
        while !self.lent.is_empty() && self.drain(&mut ()) {}
        self.unsubmitted = 0;
        self.garbage.extend(self.transports.drain(..).map(Garbage::Transport));
        self.abandon_parts();
        self.report_lots();
        self.undelivered.take().map_or(Ok(()), |lost| Err(Error::undelivered(lost)))
    }
}
