//! The receiver's side of an announced message: bringing its payload by the best route.
//!
//! | The sender's bytes | The transport | Route |
//! | --- | --- | --- |
//! | borrowed | any | grants and segments |
//! | a pool buffer | `Direct` | one copy from mapped memory |
//! | a pool buffer | `Offload` | reads by the device, straight into a pool buffer if there is one |
//! | on its heap | `Direct` | segments while they come, then one copy by the kernel |
//!
//! Two processes that copy through a ring at once are up to twice as fast as the kernel's one copy, so
//! that is kept for a sender that is busy or has no core. A copy that fails falls back on segments.

use foldhash::HashMap;
use slab::Slab;

use super::arrival::Body;
use super::data::{Destination, Recipient};
use super::frame::{Control, Offer};
use super::inflow::Inflow;
use super::receive::Stage;
use super::scratch::Scratch;
use super::table::OpId;
use super::{Core, Job, Reading};
use crate::Result;
use crate::memory::{Owned, Pages};
use crate::peer::PeerId;
use crate::transport::{Remote, Token};

/// How much one direct copy moves: long enough to hide the cost of a system call.
const DIRECT_PIECE: usize = 256 << 10;

/// The same, where it is copied twice because its destination has gaps: short enough to stay cached.
const STAGED_PIECE: usize = 32 << 10;

const ANNOUNCED: &str = "an announced message has a transfer";

pub(super) struct Transfer {
    /// The message's slot.
    pub message: usize,
    offer: Option<Offer>,
    inflow: Inflow,
    /// The destination of its present receive has accepted it.
    prepared: bool,
    patience: Patience,
}

/// How long a transfer waits for segments before it reads the sender's heap.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Patience {
    Untried,
    /// It is on the core's list. This much had arrived when that was last gone through.
    Watching(Option<usize>),
    Spent,
}

impl Transfer {
    pub fn new(message: usize, len: usize, offer: Option<Offer>) -> Self {
        Self {
            message,
            offer,
            inflow: Inflow::new(len),
            prepared: false,
            patience: Patience::Untried,
        }
    }

    pub fn restart(&mut self, scratch: &mut Scratch) {
        self.prepared = false;
        self.inflow.restart(scratch);
    }
}

/// By sender, and the sender's name for the message. They are large, so the map holds only their slots.
#[derive(Default)]
pub(super) struct Transfers {
    slots: HashMap<(PeerId, OpId), usize>,
    records: Slab<Transfer>,
}

impl Transfers {
    pub fn get_mut(&mut self, name: &(PeerId, OpId)) -> Option<&mut Transfer> {
        self.records.get_mut(*self.slots.get(name)?)
    }

    pub fn insert(&mut self, name: (PeerId, OpId), transfer: Transfer) {
        self.slots.insert(name, self.records.insert(transfer));
    }

    pub fn remove(&mut self, name: &(PeerId, OpId)) -> Option<Transfer> {
        self.slots.remove(name).map(|slot| self.records.remove(slot))
    }
}

impl Core {
    fn transfer(&mut self, peer: PeerId, send: OpId) -> &mut Transfer {
        self.transfers.get_mut(&(peer, send)).expect(ANNOUNCED)
    }

    /// Brings more of a message into the destination of the receive `key`. Returns a result once
    /// all of it is there, or if it does not fit or cannot come.
    pub(super) fn pull(
        &mut self,
        key: OpId,
        peer: PeerId,
        send: OpId,
        into: &mut dyn Destination,
    ) -> Option<Result<()>> {
        let transfer = self.transfers.get_mut(&(peer, send))?;
        if !transfer.prepared {
            if let Err(error) = into.prepare(&self.messages[transfer.message].status) {
                return Some(Err(error));
            }
            transfer.prepared = true;
        }
        let delivered = transfer.inflow.deliver(into, &mut self.scratch);
        let (offer, is_complete) = (transfer.offer, transfer.inflow.is_complete());
        self.fuel -= delivered.cast_signed();
        if offer.is_some_and(|offer| offer.heap) && transfer.patience == Patience::Untried {
            transfer.patience = Patience::Watching(None);
            self.watched.push((peer, send));
        }
        let offer = offer.filter(|offer| !offer.heap || transfer.patience == Patience::Spent);
        match offer {
            _ if is_complete => return Some(Ok(())),
            _ if self.links[peer.index()].has_ended() => return Some(self.refusal(peer)),
            Some(offer) if self.transport(peer).offload().is_some() => {
                self.read_pieces(key, peer, send, offer.at);
            }
            Some(offer) if self.copy_pieces(key, peer, send, offer, into) => {}
            Some(_) => {
                self.transfer(peer, send).offer = None;
                self.grant(peer, send);
            }
            None => self.grant(peer, send),
        }
        self.transfer(peer, send).inflow.is_complete().then_some(Ok(()))
    }

    fn grant(&mut self, peer: PeerId, send: OpId) {
        let inflow = &mut self.transfers.get_mut(&(peer, send)).expect(ANNOUNCED).inflow;
        let resume = inflow.take_resume();
        if let Some(end) = inflow.next_end(&mut self.scratch) {
            inflow.request(end);
            self.queue_control(peer, Control::Grant { send, resume, end });
        }
    }

    /// Whether this rank can read the ordinary memory of `peer`, as far as is known.
    #[cfg(feature = "test-hooks")]
    pub fn can_read_heap(&mut self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| link.is_made() && !link.has_ended())
            && self.transport(peer).direct().is_some_and(|direct| direct.reads_heap(peer))
    }

    /// Has transfers stop waiting for segments and read the sender's heap: all of them if `idle`,
    /// else those that have not moved since the last call. Returns whether there were any.
    pub fn lose_patience(&mut self, idle: bool) -> bool {
        let mut any = false;
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|name| {
            let Some(transfer) = self.transfers.get_mut(name) else { return false };
            let now = Patience::Watching(Some(transfer.inflow.arrived()));
            if !idle && std::mem::replace(&mut transfer.patience, now) != now {
                return true;
            }
            transfer.patience = Patience::Spent;
            if let Some(key) = self.messages[transfer.message].receive {
                self.rouse(Job::Receive(key));
                any = true;
            }
            false
        });
        self.watched = watched;
        any
    }

    /// Copies from the sender's memory while there is fuel. Returns `false` if that cannot be done.
    fn copy_pieces(
        &mut self,
        key: OpId,
        peer: PeerId,
        send: OpId,
        offer: Offer,
        into: &mut dyn Destination,
    ) -> bool {
        let transport = &mut self.transports[self.links[peer.index()].transport];
        let (Some(direct), Some(transfer)) =
            (transport.direct(), self.transfers.get_mut(&(peer, send)))
        else {
            return false;
        };
        if offer.heap && !direct.reads_heap(peer) {
            return false;
        }
        let len = self.messages[transfer.message].status.len();
        while transfer.inflow.arrived() < len {
            if self.fuel <= 0 {
                self.rouse(Job::Receive(key));
                break;
            }
            let offset = transfer.inflow.arrived();
            let (from, rest) = (offer.at.at(offset), len - offset);
            let copied = if let Some(bytes) = into.as_bytes_mut() {
                let piece = &mut bytes[offset..offset + rest.min(DIRECT_PIECE)];
                direct.copy(peer, from, piece).map(|()| piece.len())
            } else {
                let mut piece = self.scratch.take(STAGED_PIECE);
                piece.resize(rest.min(STAGED_PIECE), 0);
                let copied = direct.copy(peer, from, &mut piece);
                let copied = copied.map(|()| into.unpack(offset, &piece)).map(|()| piece.len());
                self.scratch.give(piece);
                copied
            };
            let Ok(copied) = copied else { return false };
            transfer.inflow.skip(copied);
            self.links[peer.index()].stats.bytes_read_directly += copied as u64;
            self.fuel -= copied.cast_signed();
        }
        true
    }

    fn read_pieces(&mut self, key: OpId, peer: PeerId, send: OpId, from: Remote) {
        let inflow = &mut self.transfers.get_mut(&(peer, send)).expect(ANNOUNCED).inflow;
        inflow.take_resume();
        let Some(end) = inflow.next_end(&mut self.scratch) else { return };
        let start = inflow.requested();
        let reached = self.start_reads(peer, from, start..end, Reading::Message(send));
        self.transfer(peer, send).inflow.request(reached);
        self.links[peer.index()].stats.bytes_read_directly += (reached - start) as u64;
        if reached < end {
            self.stall(peer, Job::Receive(key));
        }
    }

    /// Takes a segment, or what a device has read.
    pub(super) fn on_segment(
        &mut self,
        peer: PeerId,
        send: OpId,
        offset: usize,
        bytes: &[u8],
        sink: &mut dyn Recipient,
    ) {
        let Some(transfer) = self.transfers.get_mut(&(peer, send)) else { return };
        let key = self.messages[transfer.message].receive;
        let into = key.map(|key| &self.receives[key]).and_then(|receive| match receive.buffer {
            Some(slot) => self.buffers[slot].as_mut().map(|buffer| buffer as &mut dyn Destination),
            None if self.waiters.is_current(receive.owner) => {
                sink.destination(receive.owner.member)
            }
            None => None,
        });
        // Its own receive would take the next segment without the extra copy.
        self.should_give_way |= into.is_none() && transfer.prepared;
        transfer.inflow.accept(offset, bytes, into, &mut self.scratch);
        if let Some(key) = key.filter(|_| transfer.prepared) {
            self.rouse(Job::Receive(key));
        }
    }

    pub(super) fn on_offer(&mut self, peer: PeerId, send: OpId, offer: Offer) {
        let Some(transfer) = self.transfers.get_mut(&(peer, send)) else { return };
        transfer.offer = Some(offer);
        if let Some(key) = self.messages[transfer.message].receive {
            self.rouse(Job::Receive(key));
        }
    }

    /// The sender and its name for the announced message that a receive holds.
    fn announced_for(&self, key: OpId) -> Option<(PeerId, OpId)> {
        let Stage::Matched(slot) = self.receives[key].stage else { return None };
        let Body::Announced(send) = self.messages[slot].body else { return None };
        Some((self.messages[slot].envelope.source, send))
    }

    /// Brings the message of a receive that owns its memory, and tells its future once that has
    /// only to collect the result.
    pub(super) fn run_owned_receive(&mut self, key: OpId) {
        let Some(slot) = self.receives.get_mut(key).and_then(|receive| receive.buffer) else {
            return;
        };
        let Some(mut buffer) = self.take_unless_lent(key, slot) else { return };
        let is_ready = match self.announced_for(key) {
            Some((peer, send)) => self.pull(key, peer, send, &mut buffer).is_some(),
            None => !matches!(self.receives[key].stage, Stage::Waiting),
        };
        self.buffers[slot] = Some(buffer);
        if is_ready {
            self.waiters.notify(self.receives[key].owner);
        }
    }

    /// Takes a receive's buffer from its slot, unless a device has it or can be given it now.
    pub(super) fn take_unless_lent(&mut self, key: OpId, slot: usize) -> Option<Owned> {
        let mut buffer = self.buffers[slot].take()?;
        let Some((peer, send)) = self.announced_for(key) else { return Some(buffer) };
        let transfer = self.transfer(peer, send);
        let (Some(offer), false) = (transfer.offer, transfer.prepared) else { return Some(buffer) };
        let message = transfer.message;
        let status = self.messages[message].status;
        let has_ended = self.links[peer.index()].has_ended();
        let transport = self.transport(peer);
        if status.is_empty()
            || has_ended
            || transport.offload().is_none()
            || buffer.pages().is_none_or(|pages| transport.expose(peer, pages).is_none())
            || buffer.prepare(&status).is_err()
        {
            return Some(buffer);
        }

        let (pages, shape) = buffer.into_pages();
        let token = Token([key.to_bits(), send.to_bits()]);
        let mut kept = Some(pages);
        self.attempt(peer, |transport| {
            if let Some(offload) = transport.offload() {
                let read = |pages| offload.read_into(peer, offer.at, status.len(), pages, token);
                kept = kept.take().map(read).and_then(|result| result.err());
            }
            kept.is_none()
        });
        if let Some(pages) = kept {
            self.buffers[slot] = Some(Owned::from_pages(pages, shape));
            self.stall(peer, Job::Receive(key));
        } else {
            self.links[peer.index()].reads_started += 1;
            self.lent.insert(key, shape);
        }
        None
    }

    pub(super) fn on_read_into(&mut self, peer: PeerId, token: Token, pages: Pages, whole: bool) {
        let [key, send] = token.0.map(OpId::from_bits);
        self.on_read_ended(peer);
        let Some(shape) = self.lent.remove(&key) else { return };
        let buffer = Owned::from_pages(pages, shape);
        let Some(slot) = self.receives.get_mut(key).and_then(|receive| receive.buffer) else {
            return self.discard(Some(buffer));
        };
        self.buffers[slot] = Some(buffer);
        if self.announced_for(key) == Some((peer, send)) {
            let transfer = self.transfers.get_mut(&(peer, send)).expect(ANNOUNCED);
            // A read that failed is not tried again: the link's loss is on its way.
            transfer.prepared = true;
            if whole {
                let len = self.messages[transfer.message].status.len();
                transfer.inflow.skip(len);
                self.links[peer.index()].stats.bytes_read_directly += len as u64;
            }
        }
        self.rouse(Job::Receive(key));
    }
}
