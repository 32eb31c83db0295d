//! The stream of requests from this rank to each target, and which of them the responses are for.

use std::collections::VecDeque;

use telpher_datatype::Datatype;

use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::fifo::{Fifo, Withdrawable};
use crate::protocol::table::{OpId, OpRef, PeerMap};
use crate::protocol::wire::{
    Checked, Command, Data, LayoutSlot, MAX_UNANSWERED, REQUEST_COST, SentLayouts, Violation,
    WindowId,
};
use crate::transport::Fill;

const UNASKED: Violation = Violation("a response to no request");

#[derive(Default)]
pub(super) struct RequestStreams {
    by_target: PeerMap<RequestStream>,
    /// The length of all their queues.
    pub queued: usize,
}

#[derive(Default)]
struct RequestStream {
    /// The requests that found the link full, or too much unanswered.
    queue: Fifo<QueuedRequest>,
    unanswered: VecDeque<Unanswered>,
    /// What those count towards `MAX_UNANSWERED`.
    in_flight: usize,
    layouts: SentLayouts,
}

/// A request, apart from the bytes of its body.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub window: WindowId,
    pub command: Command,
    /// The lengths of its body and of its response.
    pub len: usize,
    pub fetched: usize,
    pub requester: Requester,
}

/// Whom a response is for. That record may have gone by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Requester {
    Nobody,
    Access(OpId),
    Batch(OpId),
}

struct QueuedRequest {
    request: Request,
    body: Vec<u8>,
    /// The number of the link's device reads that must end first.
    after_reads: u64,
}

struct Unanswered {
    requester: Requester,
    /// The bytes of its response that have yet to come.
    fetched: usize,
    cost: usize,
}

impl Withdrawable for QueuedRequest {
    fn op(&self) -> Option<OpRef> {
        let Requester::Access(id) = self.request.requester else { return None };
        Some(OpRef::Access(id))
    }
}

impl RequestStream {
    /// Returns `false` if the link is full, or too much is unanswered.
    fn try_send(&mut self, cx: &mut Cx, peer: PeerId, request: Request, fill: Fill<'_>) -> bool {
        let Request { window, command, len, fetched, requester } = request;
        let (header, cost) =
            (Data::Request { window, command }.encode(), REQUEST_COST + len + fetched);
        let is_sent = self.in_flight + cost <= MAX_UNANSWERED
            && cx.links.send(&mut cx.budget, peer, header, len, fill);
        if is_sent {
            self.in_flight += cost;
            self.unanswered.push_back(Unanswered { requester, fetched, cost });
        }
        is_sent
    }
}

impl RequestStreams {
    /// Sends a request, or else queues a copy of it. Returns whether it is queued.
    pub fn send(&mut self, cx: &mut Cx, peer: PeerId, request: Request, fill: Fill<'_>) -> bool {
        let (stream, link) = (self.by_target.or_default(peer), &cx.links[peer]);
        // A release lets the target free memory, and a flush must also cover the device's atomics, which are reads.
        let follows_reads = matches!(request.command, Command::Release | Command::Flush);
        let after_reads = if follows_reads { link.reads_started() } else { 0 };
        if link.have_reads_ended(after_reads)
            && stream.queue.is_empty()
            && stream.try_send(cx, peer, request, fill)
        {
            return false;
        }
        let mut body = cx.scratch.take(request.len);
        body.resize(request.len, 0);
        fill(&mut body);
        cx.budget.spend_frame(request.len);
        stream.queue.push_back(QueuedRequest { request, body, after_reads });
        self.queued += 1;
        true
    }

    /// Sends a request that has no body, unless the peer takes no more. Returns whether it is queued.
    pub fn send_empty(
        &mut self,
        cx: &mut Cx,
        peer: PeerId,
        window: WindowId,
        command: Command,
        requester: Requester,
    ) -> bool {
        let request = Request { window, command, len: 0, fetched: 0, requester };
        cx.links[peer].is_open() && self.send(cx, peer, request, &mut |_| {})
    }

    /// The slot in which `peer` will have `layout` by the time of the next request, if it can cache the layout.
    pub fn slot_for(&mut self, cx: &mut Cx, peer: PeerId, layout: &Datatype) -> Option<LayoutSlot> {
        let stream = self.by_target.or_default(peer);
        // A definition cannot be withdrawn, so those for a stopped peer would pile up in the queue.
        let (slot, encoded) = stream.layouts.slot_for(layout, stream.queue.is_empty())?;
        let max_body = cx.links[peer].max_body();
        let mut parts = encoded.iter().flat_map(|encoded| encoded.chunks(max_body)).peekable();
        while let Some(part) = parts.next() {
            let command = Command::DefineLayout { slot, is_last: parts.peek().is_none() };
            let (window, requester) = (WindowId::NONE, Requester::Nobody);
            let request = Request { window, command, len: part.len(), fetched: 0, requester };
            self.send(cx, peer, request, &mut |body| body.copy_from_slice(part));
        }
        Some(slot)
    }

    /// Sends the first request of the queue and returns it, unless it must wait for room, responses or the device.
    pub fn send_next(&mut self, cx: &mut Cx, peer: PeerId) -> Option<Request> {
        let stream = self.by_target.get_mut(peer)?;
        if !cx.links[peer].have_reads_ended(stream.queue.front()?.after_reads) {
            return None;
        }
        let queued = stream.queue.pop_front()?;
        let fill = &mut |body: &mut [u8]| body.copy_from_slice(&queued.body);
        if !stream.try_send(cx, peer, queued.request, fill) {
            stream.queue.push_front(queued);
            return None;
        }
        self.queued -= 1;
        cx.scratch.give(queued.body);
        Some(queued.request)
    }

    /// Withdraws the queued request of an access that has gone.
    pub fn withdraw(&mut self, cx: &mut Cx, peer: PeerId, access: OpId) {
        self.by_target.or_default(peer).queue.withdraw(OpRef::Access(access));
        self.queued -= 1;
        cx.links.schedule(peer);
    }

    /// Counts `len` bytes of the oldest request's response, and returns whom they are for.
    pub fn on_fetched(&mut self, peer: PeerId, len: usize) -> Checked<Requester> {
        let oldest =
            self.by_target.get_mut(peer).and_then(|it| it.unanswered.front_mut()).ok_or(UNASKED)?;
        oldest.fetched = oldest.fetched.checked_sub(len).ok_or(UNASKED)?;
        Ok(oldest.requester)
    }

    /// Ends the oldest request, which the target has completed or has rejected.
    pub fn end_oldest(&mut self, peer: PeerId, is_rejection: bool) -> Checked<Requester> {
        let is_valid = |oldest: &mut Unanswered| match is_rejection {
            // Only requests for regions are rejected, and regions have no batches.
            true => !matches!(oldest.requester, Requester::Batch(_)),
            false => oldest.fetched == 0,
        };
        let stream = self.by_target.get_mut(peer).ok_or(UNASKED)?;
        let oldest = stream.unanswered.pop_front_if(is_valid).ok_or(UNASKED)?;
        stream.in_flight -= oldest.cost;
        Ok(oldest.requester)
    }

    /// Forgets a target's stream. Returns the requesters, each with the length of its body if that was still queued.
    pub fn abandon(&mut self, peer: PeerId) -> Vec<(Requester, Option<usize>)> {
        let Some(stream) = self.by_target.remove(peer) else { return Vec::new() };
        self.queued -= stream.queue.len();
        let queued = stream.queue.iter().map(|it| (it.request.requester, Some(it.request.len)));
        queued.chain(stream.unanswered.iter().map(|it| (it.requester, None))).collect()
    }

    pub fn is_backed_up(&self, peer: PeerId) -> bool {
        self.by_target.get(peer).is_some_and(|stream| !stream.queue.is_empty())
    }

    /// The requests to `peer` that are queued or unanswered.
    pub fn unfinished(&self, peer: PeerId) -> usize {
        self.by_target.get(peer).map_or(0, |stream| stream.queue.len() + stream.unanswered.len())
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> usize {
        self.queued + self.by_target.values().map(|it| it.queue.len() + it.in_flight).sum::<usize>()
    }
}
