//! The sender's side of a long or synchronous message: RTS, then segments for each CTS, until the FIN.

use super::{Exposure, SendDescriptor, SendState, Sender};
use crate::memory::Owned;
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, log};
use crate::protocol::data::Source;
use crate::protocol::table::{OpId, OpRef};
use crate::protocol::wire::{Checked, Control, Data, RemoteBuffer, Violation};
use crate::{Error, Result};

/// The bytes that follow an RTS without waiting for a CTS, in case the receive is already waiting. That is about
/// as much as can be copied before the CTS is back. A receiver that is not ready drops them, and asks again.
const HEAD_START: usize = 64 << 10;

impl Sender {
    /// Returns `false` if there is no room.
    pub(super) fn send_rts(&mut self, cx: &mut Cx, id: OpId) -> bool {
        let SendDescriptor { peer, header, len, replayable, .. } = self.sends[id].desc;
        let buffer = self.expose(cx, id);
        let rts = Control::Rts { header, send: id, len, buffer };
        if !cx.links.send_control(&mut cx.budget, peer, &rts) {
            let exposure = &mut self.sends[id].exposure;
            // A grant is kept for the next try.
            if !matches!(exposure, Exposure::Granted(_)) {
                *exposure = Exposure::None;
            }
            return false;
        }
        let (send, to_peer) = (&mut self.sends[id], self.peers.or_default(peer));
        send.state = SendState::AwaitingFin;
        to_peer.awaiting_fin += 1;
        cx.links[peer].stats_mut().rendezvous_sent += 1;
        let (peer, is_offered) = (cx.links[peer].number(), buffer.is_some());
        log!(cx, TRACE, peer = peer, tag = header.tag, len = len, is_offered = is_offered; "announced");
        // Behind other long messages there is no round trip to hide.
        if to_peer.awaiting_fin == 1
            && replayable
            && matches!(buffer, None | Some(RemoteBuffer::Heap(_)))
        {
            send.cleared = len.min(HEAD_START);
            self.mark_ready(cx, id);
        }
        true
    }

    /// Gives a send its bytes for good, so that it goes on without its future being polled.
    pub fn give_buffer(&mut self, cx: &mut Cx, id: OpId, buffer: Owned) {
        self.sends[id].buffer = Some(self.buffers.insert(Some(buffer)));
        self.expose_late(cx, id);
    }

    /// Tells the receiver of bytes that have become readable, if the RTS has already left.
    pub(super) fn expose_late(&mut self, cx: &mut Cx, id: OpId) {
        if matches!(self.sends[id].state, SendState::AwaitingFin) {
            if let Some(buffer) = self.expose(cx, id) {
                cx.links.queue_control(
                    self.sends[id].desc.peer,
                    Control::LateBuffer { send: id, buffer },
                );
            }
            self.mark_ready(cx, id);
        }
    }

    /// Handles a CTS. One for a send that has ended is ignored.
    pub fn on_cts(
        &mut self,
        cx: &mut Cx,
        peer: PeerId,
        id: OpId,
        resume: Option<usize>,
        end: usize,
    ) -> Checked {
        let Some(send) = self.sends.get_mut(id) else { return Ok(()) };
        if send.desc.peer != peer || !matches!(send.state, SendState::AwaitingFin) {
            return Ok(());
        } else if end > send.desc.len || resume.is_some_and(|resume| resume > end) {
            return Err(Violation("a request for bytes beyond the end of a message"));
        }
        if !std::mem::replace(&mut send.is_answered, true) {
            cx.trace_answer(peer, send.desc.header.context);
        }
        match resume {
            Some(resume) if resume != send.sent && !send.desc.replayable => {
                self.fail(cx, id, Error::CannotReplay { rank: cx.links.number_of(peer) });
                return Ok(());
            }
            Some(resume) => (send.sent, send.cleared) = (resume, end),
            None => send.cleared = send.cleared.max(end),
        }
        self.mark_ready(cx, id);
        Ok(())
    }

    /// The offset of the next segment, if the receiver has cleared it.
    pub fn wanted_offset(&self, id: OpId) -> Option<usize> {
        let send = &self.sends[id];
        (matches!(send.state, SendState::AwaitingFin) && send.sent < send.cleared)
            .then_some(send.sent)
    }

    /// Sends the segments that the receiver has cleared, as far as room, the work budget and the source allow.
    pub(super) fn send_segments(&mut self, cx: &mut Cx, id: OpId, source: &impl Source) {
        while let Some(offset) = self.wanted_offset(id) {
            let send = &mut self.sends[id];
            let peer = send.desc.peer;
            let longest = cx.links[peer].segment_len(send.desc.len);
            let len = (send.cleared - offset).min(longest).min(source.ready(offset));
            if len == 0 {
                return;
            } else if !cx.budget.has_remaining() {
                return self.mark_ready(cx, id);
            }
            let header = Data::Segment { send: id, offset }.encode();
            if !cx.links.send_from(&mut cx.budget, peer, header, source, offset..offset + len) {
                return cx.links[peer].stall(OpRef::Send(id), &mut send.stalled_at);
            }
            send.sent += len;
            if send.sent > send.furthest {
                send.furthest = send.sent;
                self.peers.or_default(peer).segments += 1;
            }
        }
    }

    /// Sends the segments of a send that needs no future for that, if it is still there.
    pub fn run(&mut self, cx: &mut Cx, id: OpId) {
        let Some(send) = self.sends.get(id) else { return };
        if send.is_adopted {
            self.run_adopted(cx, id);
        } else if let Some(slot) = send.buffer
            && let Some(buffer) = self.buffers[slot].take()
        {
            let present = self.present_end(cx, id, &buffer).min(buffer.bytes().len());
            if self.wanted_offset(id).is_some_and(|offset| offset < present) {
                self.send_segments(cx, id, &&buffer.bytes()[..present]);
                if self.wanted_offset(id) == Some(present) {
                    self.mark_ready(cx, id);
                }
            }
            self.buffers[slot] = Some(buffer);
        }
    }

    /// Lets a send go on that was waiting for room.
    pub fn resume(&mut self, cx: &mut Cx, id: OpId) {
        self.sends[id].stalled_at = None;
        self.mark_ready(cx, id);
    }

    pub(super) fn mark_ready(&mut self, cx: &mut Cx, id: OpId) {
        let send = &mut self.sends[id];
        if send.buffer.is_some() || send.is_adopted {
            cx.run_soon(OpRef::Send(id));
        } else if let Some(waiter) = send.waiter {
            cx.waiters.notify(waiter);
            // The receiver of lent bytes reads them itself when segments stop coming, which saves two copies.
            if send.address.is_some() && send.exposure != Exposure::Borrowed {
                cx.unpolled.add(OpRef::Send(id), waiter.id, &mut send.unpolled_at);
            }
        }
    }

    /// Completes a send that its receiver has finished with, or has declined.
    pub fn on_fin(&mut self, cx: &mut Cx, peer: PeerId, id: OpId, result: Result<()>) {
        if let Some(send) = self.sends.get(id)
            && send.desc.peer == peer
            && matches!(send.state, SendState::AwaitingFin | SendState::Cancelling(_))
        {
            log!(cx, TRACE, peer = cx.links.number_of(peer), tag = send.desc.header.tag; "acknowledged");
            if !send.is_answered {
                cx.trace_answer(peer, send.desc.header.context);
            }
            if send.exposure == Exposure::Borrowed {
                self.sends[id].exposure = Exposure::None;
            }
            self.finish(cx, id, result);
        }
    }
}
