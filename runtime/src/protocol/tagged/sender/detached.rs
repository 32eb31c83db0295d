//! Detached sends: buffered sends that have completed for their caller, and are delivered from a copy.

use super::{SendDescriptor, SendState, Sender};
use crate::memory::Owned;
use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::table::OpId;
use crate::{Error, Result};

/// What a buffered send is charged for its record, so that empty ones are bounded too.
const RECORD_CHARGE: usize = 256;

impl Sender {
    /// Counts a send against the budget for buffered sends. Returns `false` if it does not fit, or is done.
    pub fn charge_buffered(&mut self, cx: &mut Cx, id: OpId) -> bool {
        let send = &mut self.sends[id];
        let charge = send.desc.len.saturating_add(RECORD_CHARGE);
        if send.is_done() {
            return false;
        } else if charge <= self.buffered_limit.saturating_sub(self.buffered_bytes) {
            (send.charge, self.buffered_bytes) = (charge, self.buffered_bytes + charge);
            return true;
        } else if !std::mem::replace(&mut self.has_warned_of_budget, true) {
            cx.effects.warn(format!(
                "a buffered send is waiting like an ordinary one: its copy does not fit the budget of {} \
                 bytes (raise TELPHER_BUFFERED_BYTES)",
                self.buffered_limit
            ));
        }
        false
    }

    /// Whether the send still depends on its future for its bytes.
    pub fn needs_source(&self, id: OpId) -> bool {
        let send = &self.sends[id];
        send.copy.is_none() && matches!(send.state, SendState::Queued(_) | SendState::AwaitingFin)
    }

    /// Takes over a charged send that no longer needs its future. If the send has already ended, this gives its result.
    pub fn detach(&mut self, cx: &mut Cx, id: OpId) -> Result<()> {
        self.discard(cx, id).unwrap_or_else(|| {
            self.sends[id].waiter = None;
            self.peers.or_default(self.sends[id].desc.peer).detached += 1;
            Ok(())
        })
    }

    /// Whether the budget allows [`send_detached`](Self::send_detached). Each link may have one send beyond it.
    pub fn may_send_detached(&self, peer: PeerId) -> bool {
        self.buffered_bytes < self.buffered_limit || !self.owes_delivery(peer)
    }

    /// Posts a short send that no future waits for. The link's watchers are notified when it is no longer
    /// [under way](Self::is_sending).
    pub fn send_detached(
        &mut self,
        cx: &mut Cx,
        desc: SendDescriptor,
        bytes: &[u8],
    ) -> Result<OpId> {
        let id = self.post(cx, desc, &bytes, None);
        if self.needs_source(id) {
            self.give_buffer(cx, id, Owned::new(bytes.to_vec()));
        }
        let send = &mut self.sends[id];
        if !send.is_done() {
            send.charge = bytes.len() + RECORD_CHARGE;
            self.buffered_bytes += send.charge;
        }
        // An empty one only marks the end of a stream, which the peer's closing does too.
        send.is_dispensable = bytes.is_empty();
        self.detach(cx, id).map(|()| id)
    }

    pub fn is_sending(&self, id: OpId) -> bool {
        self.sends.get(id).is_some()
    }

    pub(super) fn on_detached_done(&mut self, cx: &mut Cx, peer: PeerId, loss: Option<Error>) {
        self.peers.or_default(peer).detached -= 1;
        if let Some(cause) = loss {
            cx.links.note_loss(peer, cause);
        }
        // A link that is hanging up may now say `Goodbye`.
        if cx.links[peer].is_hung_up() {
            cx.links.schedule(peer);
        }
        cx.waiters.notify_watchers(peer);
    }

    /// Whether `peer` has yet to get a detached send.
    pub fn owes_delivery(&self, peer: PeerId) -> bool {
        self.peers.get(peer).is_some_and(|sends| sends.detached > 0)
    }

    /// The segments that `peer` has been sent, and the detached sends that it has yet to get.
    pub fn progress(&self, peer: PeerId) -> (u64, usize) {
        self.peers.get(peer).map_or((0, 0), |sends| (sends.segments, sends.detached))
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }
}
