//! Sends, from posting to their result.
//!
//! An eager message leaves at once if there is credit and room. Otherwise a copy of it waits in its link's send queue,
//! as does the RTS of a long message. So a send that is never polled again holds up no other.

mod adopted;
mod detached;
mod exposure;
mod paging;
mod rendezvous;
#[cfg(test)]
mod tests;

use dlv_list::Index;
use slab::Slab;
use telpher_memory::Span;

use self::exposure::Exposure;
use self::paging::Paging;
use crate::config::Settings;
use crate::memory::{Address, Owned, Pinned};
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Garbage, Payload, UnpolledAt, Waiter};
use crate::protocol::data::Source;
use crate::protocol::link::Link;
use crate::protocol::report::Pending;
use crate::protocol::table::{OpId, OpRef, PeerMap, Table};
use crate::protocol::wire::{Control, Credit, Data, Envelope, Lane, MatchHeader};
use crate::trace::Label;
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Sender {
    eager_limit: usize,
    sends: Table<SendRecord>,
    /// The bytes of the sends that own theirs. A slot is empty while its buffer is in use.
    buffers: Slab<Option<Owned>>,
    peers: PeerMap<PeerSends>,
    /// The budget for the copies that buffered sends make, and how much of it is in use.
    buffered_limit: usize,
    buffered_bytes: usize,
    has_warned_of_budget: bool,
    last_grant: u64,
}

/// A send, apart from its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendDescriptor {
    pub peer: PeerId,
    pub header: MatchHeader,
    pub len: usize,
    /// It completes only once it has been received, however short it is.
    pub synchronous: bool,
    /// Its source can produce the same bytes twice.
    pub replayable: bool,
}

impl SendDescriptor {
    pub fn label(&self, name: &'static str) -> Label {
        Label::messages(name, Some(self.peer), Some(self.header.tag)).with_bytes(self.len)
    }
}

struct SendRecord {
    desc: SendDescriptor,
    /// `None` once the send is detached, or its future has been dropped.
    waiter: Option<Waiter>,
    state: SendState,
    /// The copy of a queued eager message, whose byte credit is already spent.
    copy: Option<Payload>,
    /// Its slot in `buffers`, if it owns its bytes.
    buffer: Option<usize>,
    /// Where its bytes are, if it borrows them and the kernel may read them.
    address: Option<Address>,
    /// The same bytes, if they lie in registered memory that a device could read.
    registered: Option<Span>,
    /// The runtime sends its segments from that address, until its future next steps.
    is_adopted: bool,
    unpolled_at: UnpolledAt,
    /// What it counts against the budget, if it is a buffered send.
    charge: usize,
    /// The offset of the next segment, the most that this has been, and how far the receiver has cleared it to go.
    sent: usize,
    furthest: usize,
    cleared: usize,
    exposure: Exposure,
    pinned: Pinned,
    paging: Paging,
    /// Its place among the operations that wait for room on the link.
    stalled_at: Option<Index<OpRef>>,
    /// Nothing is lost if the peer closes without it.
    is_dispensable: bool,
    /// The receiver has sent a CTS.
    is_answered: bool,
}

enum SendState {
    /// It has this place in its link's send queue.
    Queued(Index<OpId>),
    /// Its RTS has left.
    AwaitingFin,
    /// It has failed, but keeps its buffer until the receiver's FIN.
    Cancelling(Box<Error>),
    Done(Result<(), Box<Error>>),
}

#[derive(Default)]
struct PeerSends {
    awaiting_fin: usize,
    /// The detached sends that have not been delivered.
    detached: usize,
    /// The segments that have left, not counting repeats.
    segments: u64,
    has_warned_of_credit: bool,
}

impl SendRecord {
    fn is_done(&self) -> bool {
        matches!(self.state, SendState::Done(_))
    }
}

impl Sender {
    pub fn new(settings: &Settings, first_serial: u32) -> Self {
        let Settings { eager_limit, buffered_bytes: buffered_limit, .. } = *settings;
        Self { eager_limit, buffered_limit, sends: Table::new(first_serial), ..Self::default() }
    }

    /// The longest message to `peer` that is eager.
    pub fn eager_limit(&self, cx: &Cx, peer: PeerId) -> usize {
        cx.links.get(peer).map_or(usize::MAX, Link::max_body).min(self.eager_limit)
    }

    #[inline]
    fn is_eager(&self, link: &Link, desc: &SendDescriptor, source: &impl Source) -> bool {
        !desc.synchronous
            && (desc.len <= self.eager_limit || desc.header.context.lane() == Lane::Collectives)
            && desc.len <= link.max_body()
            && source.ready(0) >= desc.len
    }

    /// Sends an eager message if nothing stands in its way, without making a record of it.
    #[inline(always)]
    pub fn try_send(&self, cx: &mut Cx, desc: &SendDescriptor, source: &impl Source) -> bool {
        let SendDescriptor { peer, header, len, .. } = *desc;
        cx.trace_sending();
        let Some(link) = cx.links.get(peer).filter(|link| self.is_eager(link, desc, source)) else {
            return false;
        };
        let (lane, cost) = (header.context.lane(), Credit::eager(len));
        let frame = Data::Eager(header).encode();
        let is_sent = link.is_open()
            && !cx.revoked.has(peer, header.context)
            && link.queue(lane).is_empty()
            && link.queue(lane).credit().covers(cost)
            && cx.links.send_from(&mut cx.budget, peer, frame, source, 0..len);
        if is_sent {
            let link = &mut cx.links[peer];
            link.count_sent(len);
            link.queue_mut(lane).spend(cost);
            cx.trace_sent(peer, header.context);
        }
        is_sent
    }

    /// The fast path of [`try_send`](Self::try_send), for contiguous bytes over shared memory. It leaves no work.
    #[inline(always)]
    pub fn try_send_now(&self, cx: &mut Cx, desc: &SendDescriptor, bytes: &[u8]) -> bool {
        cx.trace_sending();
        let is_sent = !desc.synchronous
            && bytes.len() <= self.eager_limit
            && !cx.revoked.has(desc.peer, desc.header.context)
            && cx.links.send_eager_now(desc.peer, desc.header, bytes);
        if is_sent {
            cx.trace_sent(desc.peer, desc.header.context);
        }
        is_sent
    }

    /// Whether the link has too little credit for a send.
    pub fn lacks_credit(&self, link: &Link, desc: &SendDescriptor, source: &impl Source) -> bool {
        let cost =
            if self.is_eager(link, desc, source) { Credit::eager(desc.len) } else { Credit::RTS };
        !link.queue(desc.header.context.lane()).credit().covers(cost)
    }

    /// Queues a send to a peer that has a link. It leaves in the next pass over that link, if it can.
    pub fn post(
        &mut self,
        cx: &mut Cx,
        desc: SendDescriptor,
        source: &impl Source,
        waiter: Option<Waiter>,
    ) -> OpId {
        let (peer, lane) = (desc.peer, desc.header.context.lane());
        let error = cx.check_send(peer, desc.header.context).err();
        let is_open = error.is_none();
        let link = &mut cx.links[peer];
        let queue = link.queue(lane);
        let must_wait =
            self.lacks_credit(link, &desc, source) || queue.credit().messages <= queue.len();
        link.stats_mut().credit_stalls += u64::from(link.has_connected() && must_wait);
        let is_copied = is_open
            && self.is_eager(link, &desc, source)
            && link.queue_mut(lane).reserve_bytes(desc.len);
        let copy = || Payload::fill(desc.len, &mut cx.scratch, |out| source.pack(0, out));
        let id = self.sends.insert(SendRecord {
            desc,
            waiter,
            state: SendState::Done(error.map_or(Ok(()), |error| Err(error.into()))),
            copy: is_copied.then(copy),
            buffer: None,
            address: None,
            registered: None,
            is_adopted: false,
            unpolled_at: UnpolledAt::default(),
            charge: 0,
            sent: 0,
            furthest: 0,
            cleared: 0,
            exposure: Exposure::None,
            pinned: Pinned::NotConsidered,
            paging: Paging::PresentUpTo(0),
            stalled_at: None,
            is_dispensable: false,
            is_answered: false,
        });
        if is_open {
            self.sends[id].state = SendState::Queued(link.queue_mut(lane).push_back(id));
            cx.links.schedule(peer);
        } else if let Some(waiter) = waiter {
            cx.waiters.notify(waiter);
        }
        id
    }

    /// Charges the copies that waited for a link against the credit that the peer has now granted. A copy that does
    /// not fit that credit, or the transport's frames, goes by rendezvous instead.
    pub fn on_link_up(&mut self, cx: &mut Cx, peer: PeerId) {
        let link = &mut cx.links[peer];
        for id in link.queued_sends().collect::<Vec<_>>() {
            let send = &mut self.sends[id];
            let (len, lane) = (send.desc.len, send.desc.header.context.lane());
            let misfits =
                |_: &mut _| len > link.max_body() || !link.queue_mut(lane).reserve_bytes(len);
            let Some(copy) = send.copy.take_if(misfits) else { continue };
            if send.waiter.is_none() && send.buffer.is_none() {
                send.buffer = Some(self.buffers.insert(Some(Owned::new(copy.bytes().to_vec()))));
            }
            copy.recycle(&mut cx.scratch);
        }
    }

    /// Sends a lane's queue while there is credit. Returns `false` if room or the work budget ran out.
    pub fn send_queued(&mut self, cx: &mut Cx, peer: PeerId, lane: Lane) -> bool {
        while let Some(&id) = cx.links[peer].queue(lane).front() {
            if !cx.links[peer].queue(lane).credit().covers(Credit::RTS) {
                self.warn_of_credit(cx, peer, lane);
                break;
            } else if self.sends[id].copy.is_none() && self.awaits_pinning(cx, id) {
                break;
            }
            let SendDescriptor { header, len, .. } = self.sends[id].desc;
            let frame = Data::Eager(header).encode();
            cx.trace_sending();
            let is_sent = match &self.sends[id].copy {
                Some(copy) => cx.links.send_bytes(&mut cx.budget, peer, frame, copy.bytes()),
                None => self.send_rts(cx, id),
            };
            if !is_sent {
                return false;
            }
            cx.links[peer].count_sent(len);
            cx.trace_sent(peer, header.context);
            cx.links[peer].queue_mut(lane).pop_sent();
            if let Some(copy) = self.sends[id].copy.take() {
                copy.recycle(&mut cx.scratch);
                self.finish(cx, id, Ok(()));
            }
            if !cx.budget.has_remaining() {
                return false;
            }
        }
        true
    }

    fn warn_of_credit(&mut self, cx: &mut Cx, peer: PeerId, lane: Lane) {
        if std::mem::replace(&mut self.peers.or_default(peer).has_warned_of_credit, true) {
            return;
        }
        let peer = cx.links.name(&[peer]);
        cx.effects.warn(match lane {
            Lane::Notifications => format!(
                "notifying puts to {peer} are waiting: it holds {} notifications from this side that it \
                 has not awaited",
                Credit::NOTIFICATIONS.messages
            ),
            Lane::Collectives => format!(
                "collectives are waiting for {peer}: it holds {} of this side's messages for collectives \
                 that it has not reached",
                Credit::COLLECTIVES.messages
            ),
            Lane::User => format!(
                "sends to {peer} are waiting: it holds as many messages from this side as it will \
                 without receiving them (its limit is TELPHER_UNEXPECTED_MESSAGES)"
            ),
        });
    }

    /// Lets a borrowed send go on. Its record is gone once this returns its result.
    pub fn step_send(&mut self, cx: &mut Cx, id: OpId, source: &impl Source) -> Option<Result<()>> {
        let send = &mut self.sends[id];
        send.is_adopted = false;
        cx.unpolled.remove(&mut send.unpolled_at);
        self.send_segments(cx, id, source);
        self.withdraw_if_done(cx, id);
        self.step_owned_send(id).map(|(result, _)| result)
    }

    /// Removes a send that is done. Returns its result, with its buffer if it owns one.
    pub fn step_owned_send(&mut self, id: OpId) -> Option<(Result<()>, Option<Owned>)> {
        let send = self.sends[id].is_done().then(|| self.sends.remove(id))?;
        let SendState::Done(result) = send.state else { unreachable!("the send is done") };
        let buffer = send.buffer.and_then(|slot| self.buffers.remove(slot));
        Some((result.map_err(|error| *error), buffer))
    }

    /// Removes a send that is done, and frees its buffer. Returns its result.
    fn discard(&mut self, cx: &mut Cx, id: OpId) -> Option<Result<()>> {
        let (result, buffer) = self.step_owned_send(id)?;
        cx.effects.free_later(buffer.map(Garbage::Buffer));
        Some(result)
    }

    /// Withdraws the send of a future that has been dropped.
    pub fn cancel_send(&mut self, cx: &mut Cx, id: OpId) {
        self.fail(cx, id, Error::Closed);
        self.withdraw_if_done(cx, id);
        if self.discard(cx, id).is_none() {
            self.sends[id].waiter = None;
        }
    }

    /// Ends a send from this side, so that its message does not arrive unless it already has.
    fn fail(&mut self, cx: &mut Cx, id: OpId, error: Error) {
        let send = &mut self.sends[id];
        let SendDescriptor { peer, header, len, .. } = send.desc;
        match send.state {
            SendState::Queued(place) => {
                cx.links[peer].queue_mut(header.context.lane()).remove(place);
                if send.pinned == Pinned::Pending {
                    // Later sends have waited behind it.
                    cx.links.schedule(peer);
                }
                let queue = cx.links[peer].queue_mut(header.context.lane());
                if let Some(copy) = send.copy.take() {
                    queue.add_credit(Credit { messages: 0, ..Credit::eager(len) });
                    copy.recycle(&mut cx.scratch);
                }
            }
            SendState::AwaitingFin => {
                let needs_fin = send.exposure == Exposure::Kept;
                cx.links.queue_control(peer, Control::Cancel { send: id, needs_fin });
                if needs_fin {
                    return send.state = SendState::Cancelling(Box::new(error));
                }
            }
            SendState::Cancelling(_) | SendState::Done(_) => return,
        }
        self.finish(cx, id, Err(error));
    }

    /// Completes a send that is in no queue, and whose own buffer the receiver no longer reads.
    fn finish(&mut self, cx: &mut Cx, id: OpId, result: Result<()>) {
        let send = &mut self.sends[id];
        let (peer, state) =
            (send.desc.peer, std::mem::replace(&mut send.state, SendState::Done(Ok(()))));
        if !matches!(state, SendState::Queued(_)) {
            self.peers.or_default(peer).awaiting_fin -= 1;
        }
        send.state = match state {
            SendState::Cancelling(error) => SendState::Done(Err(error)),
            _ => SendState::Done(result.map_err(Box::new)),
        };
        if let Exposure::Granted(grant) = send.exposure {
            cx.links.revoke(peer, grant, matches!(send.state, SendState::Done(Ok(()))));
        }
        cx.links[peer].unstall(&mut send.stalled_at);
        cx.unpolled.remove(&mut send.unpolled_at);
        let (charge, is_dispensable) = (std::mem::take(&mut send.charge), send.is_dispensable);
        self.buffered_bytes -= charge;
        if let Some(waiter) = send.waiter {
            cx.waiters.notify(waiter);
        } else if let Some(result) = self.discard(cx, id).filter(|_| charge > 0) {
            let is_loss = |error: &Error| match error {
                Error::PeerClosed { .. } => !is_dispensable,
                // Revoking is the program's own way to discard what is under way.
                Error::Revoked { .. } => false,
                _ => true,
            };
            self.on_detached_done(cx, peer, result.err().filter(is_loss));
        }
    }

    /// Fails the sends that a future waits for, to `peer` or to all. Detached sends go on.
    pub fn fail_awaited(&mut self, cx: &mut Cx, peer: Option<PeerId>, error: &Error) {
        let is_hit =
            |send: &SendRecord| send.waiter.is_some() && peer.is_none_or(|it| it == send.desc.peer);
        self.sends.select(is_hit).into_iter().for_each(|id| self.fail(cx, id, error.clone()));
    }

    /// Fails the sends on revoked communicators.
    pub fn fail_revoked(&mut self, cx: &mut Cx) {
        for id in self.sends.select(|send| !send.is_done()) {
            let SendDescriptor { peer, header, .. } = self.sends[id].desc;
            if let Some(error) = cx.revoked.error(peer, header.context) {
                self.fail(cx, id, error);
            }
        }
    }

    /// Fails every send to a peer that will read no more, of frames or of this side's memory.
    pub fn fail_all_to(&mut self, cx: &mut Cx, peer: PeerId, error: &Error) {
        for id in cx.links[peer].queued_sends().collect::<Vec<_>>() {
            self.fail(cx, id, error.clone());
        }
        if self.awaiting_fin(peer) > 0 {
            for id in self.sends.select(|send| send.desc.peer == peer && !send.is_done()) {
                self.finish(cx, id, Err(error.clone()));
            }
        }
    }

    /// Wakes the futures of all sends in a lane.
    pub fn wake_lane(&self, cx: &mut Cx, lane: Lane) {
        for id in self.sends.select(|send| send.desc.header.context.lane() == lane) {
            self.sends[id].waiter.inspect(|&waiter| cx.waiters.notify(waiter));
        }
    }

    /// Forgets a connection whose id is to be used again.
    pub fn forget(&mut self, peer: PeerId) {
        self.peers.remove(peer);
    }

    pub fn awaiting_fin(&self, peer: PeerId) -> usize {
        self.peers.get(peer).map_or(0, |sends| sends.awaiting_fin)
    }

    /// Whether some send that has completed for its caller has yet to be delivered.
    #[inline]
    pub fn has_detached(&self) -> bool {
        self.buffered_bytes > 0
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sends.is_empty()
    }

    pub fn pending(&self, cx: &Cx) -> impl Iterator<Item = (OpRef, Pending)> {
        self.sends.select(|send| !send.is_done()).into_iter().map(|id| {
            let SendDescriptor { peer, header, .. } = self.sends[id].desc;
            let why = match self.sends[id].state {
                SendState::Queued(_) if !cx.links.has_connected(peer) => {
                    ", which waits for the link"
                }
                SendState::Queued(_) if cx.links[peer].is_full() => ", which waits for it to poll",
                SendState::Queued(_) => ", which waits for it to receive earlier messages",
                _ => ", which it has not received",
            };
            let envelope = Envelope { context: header.context, source: peer, tag: header.tag };
            (OpRef::Send(id), Pending::Send(envelope, why))
        })
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> usize {
        let counted = self.peers.values().map(|sends| sends.awaiting_fin + sends.detached);
        self.sends.len() + self.buffers.len() + counted.sum::<usize>()
    }
}
