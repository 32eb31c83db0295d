//! Frames in and frames out: polling the transports and passing each event to its component, and sending what is queued.

use std::ops::ControlFlow;

use super::Core;
use crate::Error;
use crate::peer::PeerId;
use crate::protocol::context::Abort;
use crate::protocol::cx::Recipient;
use crate::protocol::link::{RESUMED_PER_PASS, Read, ReadFor, Role};
use crate::protocol::rma::target::IncomingRequest;
use crate::protocol::table::OpRef;
use crate::protocol::tagged::receiver::Arrival;
use crate::protocol::wire::{
    AbortCause, Checked, CollectiveTag, Control, Credit, Data, Frame, Lane, MatchHeader, Pattern,
    Violation,
};
use crate::transport::{Event, Handler, Token, Transport};

/// A busy transport is polled first, but for one poll in this many, so that it starves no other.
const POLLS_PER_ROTATION: u8 = 8;

/// One fast-path wait in this many polls all links first, so that a busy peer starves no other.
const PEER_POLLS_PER_POLL: u8 = 8;

/// What [`Core::poll_peer`] has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PeerPoll {
    NothingCame,
    /// It has shown the recipient a message, or has left the receive to the general path.
    Ended,
    /// It has polled all links instead, and has handled events of any kind.
    HadEvents,
}

#[derive(Default)]
pub(super) struct PollOrder {
    first_transport: usize,
    busy_polls: u8,
    peer_polls: u8,
}

/// Frames in.
impl Core {
    /// Handles a bounded number of events, and returns whether there were any.
    ///
    /// It stops at an event for the future that is being polled. What follows is often for an operation that the same
    /// task is about to post, which can then take it without a copy.
    #[inline]
    pub fn poll(&mut self, recipient: &mut impl Recipient) -> bool {
        self.poll_with(|transport, handler| transport.poll(handler), recipient)
    }

    /// As [`poll`](Self::poll), for a caller that is spinning.
    #[inline]
    pub fn poll_spinning(&mut self, recipient: &mut impl Recipient) -> bool {
        self.poll_with(|transport, handler| transport.poll_spinning(handler), recipient)
    }

    #[inline(always)]
    fn poll_with(
        &mut self,
        poll: impl Fn(&mut dyn Transport, Handler<'_>) -> bool,
        recipient: &mut impl Recipient,
    ) -> bool {
        // Handlers need all of `self`, and never call a transport.
        let mut transports = std::mem::take(self.cx.links.transports_mut());
        let (mut any, count) = (false, transports.len());
        for step in 0..count {
            let index = self.poll_order.first_transport + step;
            let index = if index < count { index } else { index - count };
            any |= poll(&mut *transports[index], &mut |event| {
                self.on_event(index, event, recipient);
                if self.must_pause() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            if any && self.must_pause() {
                let order = &mut self.poll_order;
                order.busy_polls = order.busy_polls.wrapping_add(1);
                let next = index + usize::from(order.busy_polls.is_multiple_of(POLLS_PER_ROTATION));
                order.first_transport = if next < count { next } else { 0 };
                break;
            }
        }
        // The placeholder is empty. Forgetting it keeps a call to its destructor out of this loop.
        std::mem::forget(std::mem::replace(self.cx.links.transports_mut(), transports));
        if any {
            self.receiver.after_events(&mut self.cx);
        }
        any
    }

    #[inline]
    fn must_pause(&self) -> bool {
        self.cx.waiters.must_step() || self.cx.budget.must_yield()
    }

    /// The fast path of a receive that is not posted, and names its source. It shows `recipient` its message if that
    /// has come, or if it comes within so many brief `waits`.
    #[inline(always)]
    pub fn poll_peer(&mut self, waits: usize, recipient: &mut impl Recipient) -> PeerPoll {
        let Some(pattern @ Pattern { source: Some(peer), .. }) = recipient.unposted() else {
            return PeerPoll::Ended;
        };
        if self.offer_unexpected(pattern, recipient)
            || !self.has_fast_path(peer)
            || self.has_work()
            || self.cx.links.is_any_full()
            || !self.receiver.may_bypass(peer, pattern)
        {
            return PeerPoll::Ended;
        }
        self.poll_order.peer_polls = self.poll_order.peer_polls.wrapping_add(1);
        if self.poll_order.peer_polls.is_multiple_of(PEER_POLLS_PER_POLL)
            && self.poll_out_of_line(recipient)
        {
            return PeerPoll::HadEvents;
        }
        match self.receiver.poll_peer(&mut self.cx, (peer, pattern), waits, recipient) {
            true => PeerPoll::NothingCame,
            false => PeerPoll::Ended,
        }
    }

    /// Shows a probe that names its source the next frame from there, whatever else there is to do.
    pub fn show_next_frame(&mut self, probe: &mut impl Recipient) {
        if let Some(pattern @ Pattern { source: Some(peer), .. }) = probe.unposted()
            && self.has_fast_path(peer)
            && self.receiver.may_bypass(peer, pattern)
        {
            self.receiver.poll_peer(&mut self.cx, (peer, pattern), 0, probe);
        }
    }

    #[inline(never)]
    fn poll_out_of_line(&mut self, recipient: &mut impl Recipient) -> bool {
        self.poll(recipient)
    }

    #[inline(always)]
    fn is_up(&self, peer: PeerId, transport: usize) -> bool {
        self.cx.links.get(peer).is_some_and(|link| link.is_up_on(transport))
    }

    /// An eager message is handled in line, and all else out of line.
    #[inline(always)]
    fn on_event(&mut self, transport: usize, event: Event<'_>, recipient: &mut impl Recipient) {
        if let Event::Frame { peer, header, body } = event
            && let Some(header) = MatchHeader::of_eager(header)
            && self.is_up(peer, transport)
        {
            std::mem::forget(event);
            self.cx.budget.spend_frame(body.len());
            if let Err(violation) = self.on_eager(peer, header, body, recipient) {
                self.on_violation(peer, violation);
            }
        } else {
            self.on_any_event(transport, event, recipient);
        }
    }

    #[inline(never)]
    fn on_any_event(&mut self, transport: usize, event: Event<'_>, recipient: &mut dyn Recipient) {
        match event {
            Event::Frame { peer, header, body } if self.is_up(peer, transport) => {
                self.cx.budget.spend_frame(body.len());
                let result = Frame::decode(header, body).and_then(|frame| match frame {
                    Frame::Data(data) => self.on_data(peer, data, body, recipient),
                    Frame::Control(control) => self.on_control(peer, control),
                });
                result.unwrap_or_else(|violation| self.on_violation(peer, violation));
            }
            Event::Room(peer) if self.is_up(peer, transport) => self.cx.links.on_room(peer),
            Event::Read { peer, token, bytes } if self.is_up(peer, transport) => {
                let (purpose, at) = self.on_read_ended(peer, token);
                let Self { cx, receiver, origin, .. } = self;
                cx.budget.spend_frame(bytes.len());
                match purpose {
                    ReadFor::Message(id) => {
                        receiver.on_segment(cx, (peer, id), at, bytes, recipient)
                    }
                    ReadFor::Access(id) if origin.uses_device(id) => {
                        origin.on_fetched(cx, peer, id, Some(at), bytes, recipient)
                    }
                    _ => {}
                }
            }
            Event::Transferred { peer, token, is_complete } => match self
                .on_read_ended(peer, token)
                .0
            {
                ReadFor::Receive(id) => self.receiver.on_transferred(&mut self.cx, id, is_complete),
                ReadFor::List(id) => self.origin.on_transferred(&mut self.cx, id, is_complete),
                ReadFor::Message(_) | ReadFor::Access(_) => {}
            },
            Event::Flushed { peer, token } if self.is_up(peer, transport) => {
                if let (ReadFor::Access(id), _) = self.on_read_ended(peer, token)
                    && self.origin.uses_device(id)
                {
                    self.origin.on_confirmed(&mut self.cx, peer, id);
                }
            }
            Event::GrantsFailed(peer) => {
                self.receiver.on_grants_failed(&mut self.cx, peer);
                self.origin.on_grants_failed(&mut self.cx, peer);
            }
            Event::Moved(len) => self.cx.budget.spend_frame(len),
            Event::OwnAtomic { token, old } => {
                let failure = self.target.on_device_atomic(&mut self.cx, token, old);
                self.on_target_events();
                if let Some((peer, error)) = failure {
                    self.end_link(peer, &error);
                }
            }
            Event::Lost { peer, cause } if self.is_up(peer, transport) => self.on_lost(peer, cause),
            event => self.on_connecting_event(transport, event),
        }
    }

    /// Returns what the read was for, and at which offset.
    fn on_read_ended(&mut self, peer: PeerId, token: Token) -> (ReadFor, usize) {
        let Read { purpose, offset, is_counted } = token.into();
        if is_counted {
            self.origin.retry_requests(&mut self.cx, peer);
            self.cx.links.on_read_ended(peer);
        }
        (purpose, offset)
    }

    /// Handles an event of a transport that does not carry the link to its peer.
    #[cold]
    fn on_connecting_event(&mut self, transport: usize, event: Event<'_>) {
        let cx = &mut self.cx;
        cx.budget.spend_frame(0);
        match event {
            Event::Warning(warning) => cx.effects.warn(warning),
            Event::Connected(peer) => {
                self.connector.on_connected(cx, peer, transport);
                self.ring.on_reached(peer);
            }
            Event::Lost { peer, cause } => {
                let was_last = self.connector.on_lost(cx, peer, transport, &cause);
                // A client that has chosen its transport tries no other.
                if was_last && self.connections.has_chosen(peer) {
                    self.on_lost(peer, cause);
                }
            }
            Event::Room(peer) if self.connector.is_pending(peer) => cx.links.schedule(peer),
            Event::Frame { peer, header, body } if self.connector.is_pending(peer) => {
                let frame = Frame::decode(header, body);
                match frame.and_then(|frame| self.connector.on_frame(cx, peer, transport, frame)) {
                    Ok(Some(event)) => self.on_connect_event(peer, event),
                    Ok(None) => {}
                    Err(violation) => self.on_violation(peer, violation),
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn on_data(
        &mut self,
        peer: PeerId,
        data: Data,
        body: &[u8],
        recipient: &mut dyn Recipient,
    ) -> Checked {
        let Self { cx, receiver, origin, target, .. } = self;
        match data {
            Data::Eager(header) => self.on_eager(peer, header, body, recipient)?,
            Data::Segment { send, offset } => {
                receiver.on_segment(cx, (peer, send), offset, body, recipient)
            }
            Data::Request { window, command } => {
                let result = target.on_request(cx, IncomingRequest { peer, window, command, body });
                self.on_target_events();
                result?;
            }
            Data::Response { done } => origin.on_response(cx, peer, body, done, recipient)?,
            Data::Rejection => origin.on_rejection(cx, peer)?,
            Data::Gossip => {
                self.ring.on_gossip(cx, peer, body)?;
                self.on_ring_events();
                self.receiver.on_departures(&mut self.cx);
            }
            Data::Agreement { .. } if cx.links.role() != Role::Rank => {
                return Err(Violation("an agreement outside a job"));
            }
            Data::Agreement { is_last } => {
                self.agreements.on_frame(cx, peer, body, is_last)?;
                self.on_agreement_events();
            }
        }
        Ok(())
    }

    fn on_control(&mut self, peer: PeerId, control: Control) -> Checked {
        let Self { cx, sender, receiver, .. } = self;
        match control {
            // This side has closed without waiting for the answer to its own `Hello`.
            Control::Hello { .. } if cx.links.closing().is_some() => {}
            Control::Hello { .. } => return Err(Violation("a second `Hello`")),
            Control::Rts { header, send, len, buffer } => {
                let lane = header.context.lane();
                match self.admit(peer, header, len, Credit::RTS)? {
                    Some(arrival) => self.receiver.on_rts(&mut self.cx, arrival, send, buffer)?,
                    None => self.receiver.on_dropped_rts(&mut self.cx, peer, header.context, send),
                }
                self.cx.links.return_credit(peer, lane);
            }
            Control::LateBuffer { send, buffer } => {
                receiver.on_late_buffer(cx, (peer, send), buffer)
            }
            Control::Cts { send, resume, end } => sender.on_cts(cx, peer, send, resume, end)?,
            Control::Fin { send } => sender.on_fin(cx, peer, send, Ok(())),
            Control::Decline { send } => {
                cx.report_departure(peer);
                let error = Error::CommunicatorDropped { rank: cx.links.number_of(peer) };
                sender.on_fin(cx, peer, send, Err(error));
            }
            Control::Cancel { send, needs_fin } => receiver.on_cancel(cx, (peer, send), needs_fin),
            Control::Unreadable { send } => sender.on_unreadable(cx, peer, send),
            Control::Credit { lane, credit } => cx.links.on_credit(peer, lane, credit),
            Control::LockGranted { lock } => self.origin.on_confirmed(cx, peer, lock),
            Control::AccumulateLockReleased => self.target.on_accumulate_lock_released(cx),
            Control::Abort { .. } | Control::Dropped(_) | Control::Revoke(_)
                if cx.links.role() != Role::Rank =>
            {
                return Err(Violation("the abort of a collective outside a job"));
            }
            Control::Abort { context, tag, cause } => {
                self.on_abort(peer, Abort { context, tag: CollectiveTag::of_tag(tag), cause })
            }
            Control::Dropped(range) => {
                self.contexts.on_dropped(peer, range);
                self.on_context_events();
            }
            Control::Revoke(revocation) => self.on_revocation(revocation),
            Control::Closing { has_stopped_sending } => {
                self.on_peer_closing(peer, has_stopped_sending)
            }
            Control::Goodbye => self.end_link(peer, &self.cx.links.closed_error(peer)),
        }
        Ok(())
    }

    #[inline(always)]
    fn on_eager(
        &mut self,
        peer: PeerId,
        header: MatchHeader,
        body: &[u8],
        recipient: &mut (impl Recipient + ?Sized),
    ) -> Checked {
        if let Some(arrival) = self.admit(peer, header, body.len(), Credit::eager(body.len()))? {
            self.receiver.on_eager(&mut self.cx, arrival, body, recipient);
        }
        self.cx.links.return_credit(peer, header.context.lane());
        Ok(())
    }

    /// Checks an eager message or an RTS that has this length and cost. Returns `None` if it is to be dropped.
    #[inline(always)]
    fn admit(
        &mut self,
        peer: PeerId,
        header: MatchHeader,
        len: usize,
        cost: Credit,
    ) -> Checked<Option<Arrival>> {
        let message = self.receiver.admit(&mut self.cx, peer, header, len, cost)?;
        let (context, theirs) = (header.context, (peer, header.collective_tag()));
        let is_checked = message.is_some() && context.lane() == Lane::Collectives;
        if is_checked && !self.contexts.check_message(self.me(), context, theirs) {
            self.on_context_events();
            return Ok(None);
        }
        Ok(message)
    }

    #[cold]
    fn on_abort(&mut self, peer: PeerId, abort: Abort) {
        self.target.on_abort(&mut self.cx, peer, abort.context, abort.tag);
        self.on_target_events();
        self.contexts.on_abort(&mut self.cx, peer, abort);
        self.on_context_events();
        // The program may stop polling once it has its error, so a death is passed on now.
        if let AbortCause::Lost(lost) = abort.cause {
            self.ring.on_reported_loss(&mut self.cx, lost);
            self.on_ring_events();
        }
    }
}

/// Frames out.
impl Core {
    /// Whether [`work`](Self::work) has something to do now.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.cx.links.scheduled() > 0 || self.cx.runnable() > 0
    }

    /// Runs the operations that need no future, sends what the scheduled links have queued, and submits what has been
    /// sent unless that is [corked](Self::allow_cork).
    #[inline(always)]
    pub fn work(&mut self) {
        if self.has_work() {
            self.pass();
        }
        self.cx.links.submit_or_cork(self.cx.waiters.notified() > 0);
    }

    /// What becomes ready during a pass is left for the next.
    #[inline(never)]
    fn pass(&mut self) {
        for _ in 0..self.cx.runnable() {
            match self.cx.budget.has_remaining().then(|| self.cx.pop_runnable()).flatten() {
                Some(OpRef::Send(id)) => self.sender.run(&mut self.cx, id),
                Some(OpRef::Receive(id)) => self.receiver.run(&mut self.cx, id),
                Some(OpRef::Message(slot)) => self.receiver.run_message(&mut self.cx, slot),
                Some(OpRef::Access(_) | OpRef::List(_) | OpRef::Agreement(_)) | None => break,
            }
        }
        // Even with no budget left, so that a FIN leaves with the poll that made it.
        for _ in 0..self.cx.links.scheduled() {
            let Some(peer) = self.cx.links.pop_scheduled() else { break };
            self.send_queued(peer);
            if self.cx.links[peer].is_hung_up() {
                self.announce_close(peer);
                self.cx.links.submit();
                self.end_if_drained(peer, &Error::Closed);
            }
        }
    }

    /// Sends what waits for a link, the most urgent first, for as long as there is room.
    pub(super) fn send_queued(&mut self, peer: PeerId) {
        self.cx.links.revoke_queued(peer);
        if self.cx.links[peer].needs_connector() && !self.advance_connect(peer) {
            return;
        }
        self.target.grant_waiting(&mut self.cx, peer);
        // The link still counts as scheduled here, since the responses leave below.
        let applied = self.target.apply_deferred(&mut self.cx, peer);
        self.on_target_events();
        if let Err(violation) = applied {
            self.on_violation(peer, violation);
        }
        let cx = &mut self.cx;
        cx.links.unschedule(peer);
        if cx.links[peer].has_ended() {
            return self.disconnect(peer);
        } else if applied == Ok(false) {
            cx.links.schedule(peer);
        }
        self.origin.resume_batches(cx, peer);
        // These go before the control frames, since the peer reads nothing after a `Goodbye`.
        if !self.ring.send_gossip(cx, peer) || !self.agreements.send_queued(cx, peer) {
            return;
        }
        match cx.links.send_queued_control(&mut cx.budget, peer) {
            Ok(true) => {}
            Ok(false) => return,
            Err(violation) => return self.on_violation(peer, violation),
        }
        let has_sent_all = self.sender.send_queued(cx, peer, Lane::Collectives)
            && self.sender.send_queued(cx, peer, Lane::Notifications)
            && self.send_bulk(peer);
        if !self.cx.links[peer].is_full() {
            self.resume_stalled(peer);
            if !has_sent_all || self.cx.links[peer].stalled() > 0 {
                self.cx.links.schedule(peer);
            }
        }
    }

    /// Makes the calls to transports that a new link needs. Returns whether the link has come up or has ended.
    #[cold]
    fn advance_connect(&mut self, peer: PeerId) -> bool {
        // The link still counts as scheduled here, since the caller does whatever this gives it to do.
        if let Some(event) = self.connector.advance(&mut self.cx, peer) {
            self.on_connect_event(peer, event);
        }
        self.cx.links.disconnect_unwanted(peer);
        self.cx.links.unschedule(peer);
        self.cx.links.has_connected(peer) || self.cx.links[peer].has_ended()
    }

    /// Sends the user's messages and one-sided traffic, which take turns to go first. Returns `false` if room or the
    /// work budget ran out.
    fn send_bulk(&mut self, peer: PeerId) -> bool {
        let cx = &mut self.cx;
        let messages_first = cx.links[peer].do_messages_go_first();
        let have_sent_all = [messages_first, !messages_first].map(|is_messages| {
            let spent = cx.budget.spent();
            let has_sent_all = match is_messages {
                true => self.sender.send_queued(cx, peer, Lane::User),
                false => self.target.send_responses(cx, peer) && self.origin.send_queued(cx, peer),
            };
            if cx.budget.spent() > spent {
                cx.links[peer].note_served(is_messages);
            }
            has_sent_all
        });
        have_sent_all == [true; 2]
    }

    fn resume_stalled(&mut self, peer: PeerId) {
        for _ in 0..RESUMED_PER_PASS {
            match self.cx.links[peer].pop_stalled() {
                Some(OpRef::Send(id)) => self.sender.resume(&mut self.cx, id),
                Some(OpRef::Receive(id)) => self.receiver.resume(&mut self.cx, id),
                Some(OpRef::Message(slot)) => self.receiver.on_room(&mut self.cx, slot),
                Some(OpRef::Access(id)) => self.origin.resume(&mut self.cx, id),
                Some(OpRef::List(id)) => self.origin.resume_list(&mut self.cx, id),
                Some(OpRef::Agreement(_)) | None => break,
            }
        }
    }
}
