//! Giving frames to the transports, and queueing the control frames that find no room.

use std::ops::Range;
use std::task::Waker;

use super::{Links, Role};
use crate::peer::PeerId;
use crate::protocol::budget::Budget;
use crate::protocol::data::Source;
use crate::protocol::wire::{Checked, Control, Credit, Lane, MatchHeader, Violation};
use crate::transport::{Fill, Header, Transport};

/// How many stalled operations one pass resumes on a link. Resuming them all for one frame's room would take
/// quadratic time, and resuming one would leave room unused.
pub(crate) const RESUMED_PER_PASS: usize = 4;

/// The control frames that a connection may have queued besides the replies to its messages: one for each
/// of this side's own sends that a peer with the default limits can hold.
const SPARE_CONTROL_FRAMES: usize = 1 << 18;

impl Links {
    pub fn transports(&self) -> &[Box<dyn Transport>] {
        &self.transports
    }

    /// The list is empty while the transports are being polled. Event handlers therefore queue their frames.
    #[inline(always)]
    pub fn transports_mut(&mut self) -> &mut Vec<Box<dyn Transport>> {
        &mut self.transports
    }

    pub fn for_each_transport(&mut self, mut action: impl FnMut(&mut dyn Transport)) {
        self.transports.iter_mut().for_each(|transport| action(&mut **transport));
    }

    /// The transport of a link that has come up.
    #[inline]
    pub fn transport(&mut self, peer: PeerId) -> &mut dyn Transport {
        let index = self[peer].transport;
        &mut *self.transports[index]
    }

    /// A transport by its index, for a call that needs a [`submit`](Self::submit) after it.
    pub fn transport_to_submit(&mut self, index: usize) -> &mut dyn Transport {
        self.unsubmitted |= 1 << index;
        &mut *self.transports[index]
    }

    /// Asks the transport that is to carry a link for its limits, which an event handler could not do later.
    pub(super) fn read_limits(&mut self, peer: PeerId, transport: usize) {
        let transport = &self.transports[transport];
        let link = self.by_peer.get_mut(peer).expect("the peer has a link");
        link.max_body = transport.max_body(peer);
        link.segment_lengths = transport.segment_lengths().map(|len| len.min(link.max_body));
        (link.can_poll_peer, link.is_buffering) =
            (transport.can_poll_peer(), transport.is_buffering());
        link.needs_long_lookahead = transport.needs_long_lookahead();
    }

    /// Sends the first frame on a connection that is to carry the link. Returns `false` if there is no room.
    pub fn send_hello(&mut self, peer: PeerId, transport: usize) -> bool {
        self.read_limits(peer, transport);
        let buffer = &mut [0; _];
        let (header, body) = Control::Hello { credit: self.initial_credit }.encode(buffer);
        let is_sent = self.transport_to_submit(transport).send_bytes(peer, &header, body);
        self.was_refused |= !is_sent;
        is_sent
    }

    /// Makes a call that needs room on the link, and that returns whether it found any.
    #[inline(always)]
    pub(super) fn with_room(
        &mut self,
        peer: PeerId,
        call: impl FnOnce(&mut dyn Transport) -> bool,
    ) -> bool {
        let link = self.by_peer.get_mut(peer).expect("the peer has a link");
        let had_room = call(&mut *self.transports[link.transport]);
        if had_room {
            self.unsubmitted |= 1 << link.transport;
        } else {
            self.full += usize::from(!link.is_full);
            link.stats.room_stalls += u64::from(!link.is_full);
            (link.is_full, self.was_refused) = (true, true);
        }
        had_room
    }

    /// Sends a frame whose body `fill` writes in place. Returns `false` if there is no room.
    #[inline(always)]
    pub fn send(
        &mut self,
        budget: &mut Budget,
        peer: PeerId,
        header: Header,
        len: usize,
        fill: Fill<'_>,
    ) -> bool {
        let is_sent = self.with_room(peer, |transport| transport.send(peer, header, len, fill));
        if is_sent {
            budget.spend_frame(len);
        }
        is_sent
    }

    /// Sends a frame whose body is ready. Returns `false` if there is no room.
    #[inline(always)]
    pub fn send_bytes(
        &mut self,
        budget: &mut Budget,
        peer: PeerId,
        header: Header,
        body: &[u8],
    ) -> bool {
        let is_sent = self.with_room(peer, |transport| transport.send_bytes(peer, &header, body));
        if is_sent {
            budget.spend_frame(body.len());
        }
        is_sent
    }

    /// Sends and submits an eager message, if it is the first in its lane and has credit and room. This is the whole of
    /// a send's fast path, so it looks the link up once, and leaves a refusal to the general path to note.
    #[inline(always)]
    pub fn send_eager_now(&mut self, peer: PeerId, header: MatchHeader, body: &[u8]) -> bool {
        let Some(link) = self.by_peer.get_mut(peer) else { return false };
        let (lane, cost) = (header.context.lane(), Credit::eager(body.len()));
        // A link that is not up has no credit.
        let is_sent = link.is_open()
            && link.can_poll_peer
            && body.len() <= link.max_body
            && link.queue(lane).is_empty()
            && link.queue(lane).credit().covers(cost)
            && self.transports[link.transport].send_now(peer, &header.to_eager(), body);
        if is_sent {
            link.count_sent(body.len());
            link.queue_mut(lane).spend(cost);
        }
        is_sent
    }

    /// Sends a frame whose body is `range` of `source`. Returns `false` if there is no room.
    #[inline(always)]
    pub fn send_from(
        &mut self,
        budget: &mut Budget,
        peer: PeerId,
        header: Header,
        source: &impl Source,
        range: Range<usize>,
    ) -> bool {
        match source.as_bytes() {
            Some(bytes) => self.send_bytes(budget, peer, header, &bytes[range]),
            None => {
                self.send(budget, peer, header, range.len(), &mut |b| source.pack(range.start, b))
            }
        }
    }

    /// Sends a control frame ahead of those that are queued. Returns `false` if there is no room.
    pub fn send_control(&mut self, budget: &mut Budget, peer: PeerId, control: &Control) -> bool {
        let buffer = &mut [0; _];
        let (header, body) = control.encode(buffer);
        self.send_bytes(budget, peer, header, body)
    }

    pub fn queue_control(&mut self, peer: PeerId, control: Control) {
        if !self[peer].has_ended() {
            self[peer].control.push_back(control);
            self.schedule(peer);
        }
    }

    /// Sends the queued control frames. Returns `false` if room ran out.
    ///
    /// It fails for a client that keeps sending and reads no replies. An honest client has to read to get credit,
    /// and each message that it has credit for causes at most three replies.
    pub fn send_queued_control(&mut self, budget: &mut Budget, peer: PeerId) -> Checked<bool> {
        while let Some(&control) = self[peer].control.front() {
            if !self.send_control(budget, peer, &control) {
                let (link, limit) =
                    (&self[peer], 3 * self.initial_credit.messages + SPARE_CONTROL_FRAMES);
                if link.is_connection() && link.control.len() + link.after_reads.len() > limit {
                    return Err(Violation("requests whose replies it does not read"));
                }
                return Ok(false);
            }
            self[peer].control.pop_front();
        }
        Ok(true)
    }

    /// Returns credit to `peer`, if enough has become free.
    #[inline(always)]
    pub fn return_credit(&mut self, peer: PeerId, lane: Lane) {
        if self[peer].receive_credit(lane).may_be_due() {
            self.return_credit_if_due(peer, lane);
        }
    }

    #[inline(never)]
    fn return_credit_if_due(&mut self, peer: PeerId, lane: Lane) {
        if let Some(credit) = self[peer].receive_credit_mut(lane).lend() {
            self.queue_control(peer, Control::Credit { lane, credit });
        }
    }

    pub fn on_credit(&mut self, peer: PeerId, lane: Lane, credit: Credit) {
        self[peer].queue_mut(lane).add_credit(credit);
        self.schedule(peer);
    }

    pub fn on_room(&mut self, peer: PeerId) {
        self.full -= usize::from(std::mem::take(&mut self[peer].is_full));
        self.schedule(peer);
    }

    #[inline]
    pub fn is_any_full(&self) -> bool {
        self.full > 0
    }

    /// Whether some transport may hold bytes that it has accepted, and has yet to write.
    #[inline]
    pub fn has_buffering_link(&self) -> bool {
        self.has_buffering_link
    }

    /// Has the next pass send what waits for the link.
    #[inline]
    pub fn schedule(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self[peer].is_scheduled, true) {
            self.scheduled.push_back(peer);
        }
    }

    #[inline]
    pub fn scheduled(&self) -> usize {
        self.scheduled.len()
    }

    /// The next link that has something to do. It cannot be scheduled again until it has been
    /// [unscheduled](Self::unschedule).
    pub fn pop_scheduled(&mut self) -> Option<PeerId> {
        self.scheduled.pop_front()
    }

    pub fn unschedule(&mut self, peer: PeerId) {
        self[peer].is_scheduled = false;
    }

    /// Has the transports start what they have been given.
    #[inline(always)]
    pub fn submit(&mut self) {
        if self.unsubmitted != 0 {
            self.submit_each();
        }
    }

    /// As [`submit`](Self::submit), but a transport that writes with a system call may wait for more frames. Those are
    /// likely if some future `is_coming`, or if the transport has more frames that the program may answer.
    #[inline(always)]
    pub fn submit_or_cork(&mut self, is_coming: bool) {
        match self.may_cork {
            _ if self.unsubmitted == 0 => {}
            true => self.submit_uncorked(is_coming),
            false => self.submit_each(),
        }
    }

    #[inline(never)]
    fn submit_uncorked(&mut self, is_coming: bool) {
        let is_corked = |it: &dyn Transport| it.is_buffering() && (is_coming || it.has_unread());
        let transports = self.transports.iter().enumerate();
        let corked = transports
            .fold(0, |bits, (index, it)| bits | u32::from(is_corked(&**it)) << index)
            & self.unsubmitted;
        self.unsubmitted &= !corked;
        self.submit_each();
        self.unsubmitted = corked;
    }

    pub fn allow_cork(&mut self, is_allowed: bool) {
        self.submit();
        self.may_cork = is_allowed && self.has_buffering_link && self.role != Role::Rank;
    }

    #[inline]
    pub fn has_unsubmitted(&self) -> bool {
        self.unsubmitted != 0
    }

    #[inline(never)]
    fn submit_each(&mut self) {
        while self.unsubmitted != 0 {
            self.transports[self.unsubmitted.trailing_zeros() as usize].submit();
            self.unsubmitted &= self.unsubmitted - 1;
        }
    }

    /// Shows the next frame from `peer` to `take`, if it is an eager message within its credit in `lane`. It may
    /// wait briefly, so many times. Returns whether the frame was taken, or `None` if none came.
    #[inline(always)]
    pub fn poll_peer(
        &mut self,
        budget: &mut Budget,
        peer: PeerId,
        lane: Lane,
        waits: usize,
        mut take: impl FnMut(MatchHeader, &[u8]) -> bool,
    ) -> Option<bool> {
        // Submit the other transports now. This one's fence is cheaper after the wait, when its stores have drained.
        if self.unsubmitted & !(1 << self[peer].transport) != 0 {
            self.submit();
        }
        let link = self.by_peer.get_mut(peer).expect("the peer has a link");
        let (credit, mut len) = (&mut link.receive_credits[lane as usize], 0);
        let is_taken =
            self.transports[link.transport].poll_peer(peer, waits, &mut |&header, body| {
                let Some(header) = MatchHeader::of_eager(header) else { return false };
                len = body.len();
                credit.lent().covers(Credit::eager(len)) && take(header, body)
            });
        if is_taken == Some(true) {
            credit.spend(Credit::eager(len));
            let is_due = credit.may_be_due();
            link.count_received(len);
            budget.spend_frame(len);
            if is_due {
                self.return_credit_if_due(peer, lane);
            }
        }
        is_taken
    }

    /// Asks every transport for a wake-up. The caller polls once more before it sleeps.
    pub fn arm(&mut self, waker: &Waker) {
        self.was_refused = false;
        self.for_each_transport(|transport| transport.arm(waker));
    }

    /// Whether a transport has refused something since [`arm`](Self::arm), and must be armed again to report room.
    #[inline]
    pub fn needs_arming(&self) -> bool {
        self.was_refused
    }

    /// Gives up the transports of an endpoint that has closed.
    pub fn take_transports(&mut self) -> Vec<Box<dyn Transport>> {
        self.unsubmitted = 0;
        std::mem::take(&mut self.transports)
    }
}
