//! The sender's side of a long or synchronous message.
//!
//! ```text
//! Announce ->            the receive's own poll answers
//!          <- Grant      and keeps the grant ahead of the data
//! Segment  ->
//! ...
//!          <- Ack        from the receive's last poll
//! ```
//!
//! An owned buffer is *offered* in the announcement, and a receiver that can reach it may read it
//! instead. The receiver's side is in `transfer`.

use super::data::Source;
use super::effects::log;
use super::frame::{Control, Data, Offer, Violation};
use super::send::{SendDescriptor, Stage};
use super::table::OpId;
use super::{Core, Job};
use crate::peer::PeerId;
use crate::{Error, Result};

/// What goes right behind an announcement, on the chance that its receive is waiting: about as much
/// as can be copied before the grant is back. A receiver that is not ready drops it and asks again.
const HEAD_START: usize = 64 << 10;

impl Core {
    /// Sends the announcement, if there is room.
    pub(super) fn announce(&mut self, key: OpId) -> bool {
        let SendDescriptor { peer, label, len, replayable, .. } = self.sends[key].parcel;
        let offer = self.offer(key);
        if !self.transmit_control(peer, Control::Announce { label, send: key, len, offer }) {
            return false;
        }
        let (send, link) = (&mut self.sends[key], &mut self.links[peer.index()]);
        (send.stage, send.offered) = (Stage::Announced, offer.is_some());
        link.announced += 1;
        link.stats.rendezvous_sent += 1;
        let is_offered = offer.is_some();
        log!(self, TRACE, peer = link.number, tag = label.tag, len = len, is_offered = is_offered; "announced");
        // Behind other long messages there is no round trip to hide.
        if link.announced == 1 && replayable && offer.is_none_or(|offer| offer.heap) {
            send.granted = len.min(HEAD_START);
            self.rouse(Job::Send(key));
        }
        true
    }

    /// Offers a buffer that a send was given after it had been announced.
    pub(super) fn offer_late(&mut self, key: OpId) {
        if let Some(offer) = self.offer(key) {
            self.sends[key].offered = true;
            self.queue_control(self.sends[key].parcel.peer, Control::Offer { send: key, offer });
        }
    }

    fn offer(&self, key: OpId) -> Option<Offer> {
        let peer = self.sends[key].parcel.peer;
        let buffer = self.buffers[self.sends[key].buffer?].as_ref()?;
        let transport = &self.transports[self.links[peer.index()].transport];
        match buffer.pages() {
            Some(pages) => transport.expose(peer, pages).map(|at| Offer { at, heap: false }),
            None => transport.expose_heap(peer, buffer.bytes()).map(|at| Offer { at, heap: true }),
        }
    }

    /// Sends the segments that have been granted, as far as room, fuel and the source allow.
    pub(super) fn push_segments(&mut self, key: OpId, source: &impl Source) {
        loop {
            let send = &self.sends[key];
            let (peer, offset) = (send.parcel.peer, send.sent);
            if !matches!(send.stage, Stage::Announced) || offset >= send.granted {
                return;
            }
            let most = self.links[peer.index()].segment_len(send.parcel.len);
            let len = (send.granted - offset).min(most).min(source.ready(offset));
            if len == 0 {
                return;
            }
            if !self.has_fuel() {
                return self.rouse(Job::Send(key));
            }
            let header = Data::Segment { send: key, offset }.encode();
            if !self.transmit_part(peer, header, source, (offset, len)) {
                return self.stall(peer, Job::Send(key));
            }
            let send = &mut self.sends[key];
            send.sent += len;
            if send.sent > send.furthest {
                send.furthest = send.sent;
                self.links[peer.index()].new_segments += 1;
            }
        }
    }

    /// The offset of a segment that has been granted and not sent.
    pub fn wanted_offset(&self, key: OpId) -> Option<usize> {
        let send = &self.sends[key];
        (matches!(send.stage, Stage::Announced) && send.sent < send.granted).then_some(send.sent)
    }

    /// Pushes the segments of a send that owns its bytes.
    pub(super) fn run_owned_send(&mut self, key: OpId) {
        let Some(slot) = self.sends.get_mut(key).and_then(|send| send.buffer) else { return };
        if let Some(buffer) = self.buffers[slot].take() {
            self.push_segments(key, &buffer);
            self.buffers[slot] = Some(buffer);
        }
    }

    pub(super) fn on_grant(
        &mut self,
        peer: PeerId,
        key: OpId,
        resume: Option<usize>,
        end: usize,
    ) -> Result<(), Violation> {
        let Some(send) = self.sends.get_mut(key) else { return Ok(()) };
        if send.parcel.peer != peer || !matches!(send.stage, Stage::Announced) {
            return Ok(());
        }
        if end > send.parcel.len || resume.is_some_and(|resume| resume > end) {
            return Err(Violation("a grant beyond the end of a message"));
        }
        match resume {
            Some(resume) if resume != send.sent && !send.parcel.replayable => {
                self.fail_send(key, Error::CannotReplay { rank: self.number_of(peer) });
                return Ok(());
            }
            Some(resume) => (send.sent, send.granted) = (resume, end),
            None => send.granted = send.granted.max(end),
        }
        self.rouse(Job::Send(key));
        Ok(())
    }

    /// Completes a send that its receiver has finished with, or has declined.
    pub(super) fn on_ack(&mut self, peer: PeerId, key: OpId, result: Result<()>) {
        if let Some(send) = self.sends.get_mut(key)
            && send.parcel.peer == peer
            && matches!(send.stage, Stage::Announced | Stage::Withdrawing(_))
        {
            let (peer, tag) = (self.links[peer.index()].number, send.parcel.label.tag);
            log!(self, TRACE, peer = peer, tag = tag; "acknowledged");
            self.finish_send(key, result);
        }
    }
}
