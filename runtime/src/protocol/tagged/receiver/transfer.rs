//! The receiver's side of a rendezvous: bringing a matched message's payload in the best way.
//!
//! | The sender's bytes | The transport | How they come |
//! | --- | --- | --- |
//! | borrowed | any | CTS and segments |
//! | a pool buffer | `Direct` | one copy from mapped memory |
//! | a pool buffer | `Offload` | reads by the device, straight into a pool buffer if the receive has one |
//! | on its heap | `Direct` | segments while they come, then one copy by the kernel |
//!
//! Two processes that copy through a ring at once are up to twice as fast as the kernel's one copy, so the kernel's is
//! kept for a sender that is busy or has no core. A copy that fails falls back on segments.

use foldhash::HashMap;
use slab::Slab;

use crate::memory::{Owned, Pages, Shape};
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Reassembly};
use crate::protocol::data::Destination;
use crate::protocol::table::OpId;
use crate::protocol::wire::{Control, RemoteBuffer};
use crate::transport::{Remote, Token};
use crate::{Result, Status};

/// How much one direct copy moves: long enough to hide the cost of a system call.
const DIRECT_PIECE: usize = 256 << 10;

/// The same for a destination with gaps, which needs a second copy: short enough to stay in the cache.
const STAGED_PIECE: usize = 32 << 10;

const EXISTS: &str = "a rendezvous message has a transfer";

/// The sender, and the id of its send.
pub(super) type TransferId = (PeerId, OpId);

#[derive(Default)]
pub(super) struct Transfers {
    /// Transfers are large, so the map holds only their slots.
    slots: HashMap<TransferId, usize>,
    records: Slab<Transfer>,
    /// The transfers that would read the sender's heap if its segments stopped coming. Some have ended.
    pub awaiting_segments: Vec<TransferId>,
    /// The receives whose pages a device has, with what it takes to make those a buffer again.
    pub lent: HashMap<OpId, Shape>,
}

pub(super) struct Transfer {
    /// The message's slot.
    pub message: usize,
    status: Status,
    pub buffer: Option<RemoteBuffer>,
    pub reassembly: Reassembly,
    /// The destination of its present receive has accepted the message.
    pub is_prepared: bool,
    heap_read: HeapRead,
}

/// Whether a transfer has given up on segments, to read the sender's heap instead.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HeapRead {
    NotConsidered,
    /// It is in `awaiting_segments`. This much had arrived at the last check.
    Postponed(Option<usize>),
    Chosen,
}

/// How far [`Transfers::pull`] has got.
pub(super) enum Pull {
    /// The whole message is in the destination, or it does not fit or cannot come.
    Done(Result<()>),
    /// An event will follow.
    Waiting,
    OutOfBudget,
    LinkFull,
}

impl Transfers {
    pub fn insert(&mut self, id: TransferId, transfer: Transfer) {
        self.slots.insert(id, self.records.insert(transfer));
    }

    pub fn get_mut(&mut self, id: TransferId) -> Option<&mut Transfer> {
        self.records.get_mut(*self.slots.get(&id)?)
    }

    pub fn remove(&mut self, cx: &mut Cx, id: TransferId) {
        let slot = self.slots.remove(&id).expect(EXISTS);
        self.records.remove(slot).reassembly.restart(&mut cx.scratch);
    }

    /// Forgets what has arrived, so that another receive gets the message from its first byte.
    pub fn restart(&mut self, cx: &mut Cx, id: TransferId) {
        let transfer = self.get_mut(id).expect(EXISTS);
        transfer.is_prepared = false;
        transfer.reassembly.restart(&mut cx.scratch);
    }

    /// Moves what has arrived into the receive's memory, and asks for more.
    pub fn pull(&mut self, cx: &mut Cx, id: TransferId, into: &mut dyn Destination) -> Pull {
        let (peer, transfer) = (id.0, &mut self.records[self.slots[&id]]);
        if !transfer.is_prepared
            && let Err(error) = into.prepare(&transfer.status)
        {
            return Pull::Done(Err(error));
        }
        transfer.is_prepared = true;
        cx.budget.spend_bytes(transfer.reassembly.deliver(into, &mut cx.scratch));
        if transfer.buffer.is_some_and(|it| it.is_heap)
            && transfer.heap_read == HeapRead::NotConsidered
        {
            transfer.heap_read = HeapRead::Postponed(None);
            self.awaiting_segments.push(id);
        }
        match transfer.buffer.filter(|it| !it.is_heap || transfer.heap_read == HeapRead::Chosen) {
            _ if transfer.reassembly.is_complete() => Pull::Done(Ok(())),
            _ if cx.links[peer].has_ended() => Pull::Done(cx.links.check_open(peer)),
            Some(from) if cx.links.transport(peer).offload().is_some() => {
                transfer.read(cx, id, from.at)
            }
            Some(from) => transfer.copy(cx, peer, from, into).unwrap_or_else(|| {
                transfer.buffer = None;
                transfer.send_cts(cx, id)
            }),
            None => transfer.send_cts(cx, id),
        }
    }

    /// Has transfers stop waiting for segments, and read their senders' heaps: all of them if this side `is_idle`,
    /// and otherwise those that have not moved since the last call. `on_stop` gets each one's message.
    pub fn stop_awaiting_segments(&mut self, is_idle: bool, mut on_stop: impl FnMut(usize)) {
        self.awaiting_segments.retain(|id| {
            let Some(&slot) = self.slots.get(id) else { return false };
            let transfer = &mut self.records[slot];
            let now = HeapRead::Postponed(Some(transfer.reassembly.arrived()));
            let has_moved = !is_idle && transfer.heap_read != now;
            transfer.heap_read = if has_moved { now } else { HeapRead::Chosen };
            if !has_moved {
                on_stop(transfer.message);
            }
            has_moved
        });
    }

    /// Whether the device can read the whole message straight into `buffer`, and nothing else has been tried.
    pub fn can_read_into(&self, cx: &mut Cx, id: TransferId, buffer: &mut Owned) -> bool {
        let peer = id.0;
        let Transfer { status, buffer: from, is_prepared, .. } = self.records[self.slots[&id]];
        from.is_some()
            && !is_prepared
            && !status.is_empty()
            && !cx.links[peer].has_ended()
            && cx.links.transport(peer).offload().is_some()
            && buffer.pages().and_then(|it| cx.links.transport(peer).expose(peer, it)).is_some()
            && buffer.prepare(&status).is_ok()
    }

    /// Lends `buffer` to the device, for such a read. Returns it if there is no room.
    pub fn read_into(
        &mut self,
        cx: &mut Cx,
        receive: OpId,
        id @ (peer, send): TransferId,
        buffer: Owned,
    ) -> Result<(), Owned> {
        let Transfer { status, buffer: Some(from), .. } = self.records[self.slots[&id]] else {
            return Err(buffer);
        };
        let (pages, shape) = buffer.into_pages();
        let (token, mut kept) = (Token([receive.to_bits(), send.to_bits()]), Some(pages));
        cx.links.offload_read(peer, |device| {
            kept = kept.take().and_then(|pages| {
                device.read_into(peer, from.at, status.len(), pages, token).err()
            });
            kept.is_none()
        });
        if let Some(pages) = kept {
            return Err(Owned::from_pages(pages, shape));
        }
        self.lent.insert(receive, shape);
        Ok(())
    }

    /// Makes the pages that the device has given back a buffer again. Returns it with the ids of its receive and send.
    pub fn reclaim(&mut self, token: Token, pages: Pages) -> Option<(OpId, OpId, Owned)> {
        let [receive, send] = token.0.map(OpId::from_bits);
        Some((receive, send, Owned::from_pages(pages, self.lent.remove(&receive)?)))
    }

    /// Notes the end of the read. One that has failed is not tried again, since the link is about to be lost.
    pub fn on_read_into(&mut self, cx: &mut Cx, id: TransferId, is_complete: bool) {
        let transfer = self.get_mut(id).expect(EXISTS);
        transfer.is_prepared = true;
        if is_complete {
            transfer.reassembly.skip(transfer.status.len());
            cx.links[id.0].stats_mut().bytes_read_directly += transfer.status.len() as u64;
        }
    }
}

impl Transfer {
    pub fn new(message: usize, status: Status, buffer: Option<RemoteBuffer>) -> Self {
        let (reassembly, heap_read) = (Reassembly::new(status.len()), HeapRead::NotConsidered);
        Self { message, status, buffer, reassembly, is_prepared: false, heap_read }
    }

    /// Asks the sender for more segments, if enough of the last have arrived.
    fn send_cts(&mut self, cx: &mut Cx, (peer, send): TransferId) -> Pull {
        let resume = self.reassembly.take_resume();
        if let Some(end) = self.reassembly.next_end(&mut cx.scratch) {
            self.reassembly.request(end);
            cx.links.queue_control(peer, Control::Cts { send, resume, end });
        }
        Pull::Waiting
    }

    /// Has the device read the next part of the message.
    fn read(&mut self, cx: &mut Cx, (peer, send): TransferId, from: Remote) -> Pull {
        self.reassembly.take_resume();
        let Some(end) = self.reassembly.next_end(&mut cx.scratch) else { return Pull::Waiting };
        let start = self.reassembly.requested();
        let reached = cx.links.read_message(peer, send, from, start..end);
        self.reassembly.request(reached);
        cx.links[peer].stats_mut().bytes_read_directly += (reached - start) as u64;
        if reached < end { Pull::LinkFull } else { Pull::Waiting }
    }

    /// Copies from the sender's memory with this CPU. Returns `None` if that cannot be done.
    fn copy(
        &mut self,
        cx: &mut Cx,
        peer: PeerId,
        from: RemoteBuffer,
        into: &mut dyn Destination,
    ) -> Option<Pull> {
        if from.is_heap && !cx.links.transport(peer).direct()?.reads_heap(peer) {
            return None;
        }
        while let rest @ 1.. = self.status.len() - self.reassembly.arrived() {
            if !cx.budget.has_remaining() {
                return Some(Pull::OutOfBudget);
            }
            let (offset, direct) = (self.reassembly.arrived(), cx.links.transport(peer).direct()?);
            let copied = if let Some(bytes) = into.as_bytes_mut() {
                let piece = &mut bytes[offset..offset + rest.min(DIRECT_PIECE)];
                direct.copy(peer, from.at.at(offset), piece).map(|()| piece.len())
            } else {
                let mut piece = cx.scratch.take(STAGED_PIECE);
                piece.resize(rest.min(STAGED_PIECE), 0);
                let copied = direct.copy(peer, from.at.at(offset), &mut piece);
                let copied = copied.map(|()| into.unpack(offset, &piece)).map(|()| piece.len());
                cx.scratch.give(piece);
                copied
            };
            let copied = copied.ok()?;
            self.reassembly.skip(copied);
            cx.links[peer].stats_mut().bytes_read_directly += copied as u64;
            cx.budget.spend_bytes(copied);
        }
        Some(Pull::Done(Ok(())))
    }
}
