//! What the driver calls: to decide who polls and when to sleep, and to help the transfers that stand still.

use std::time::Duration;

use super::Core;
use crate::protocol::budget::Budget;
use crate::protocol::cx::{Alarm, Effects, PagesFor, Waiters};
use crate::protocol::link::Role;
use crate::protocol::table::OpRef;
use crate::trace::Recorder;

/// Long transfers that wait for a future, on this side or the other, which may not be polled.
impl Core {
    /// Whether [`on_lull`](Self::on_lull) or [`on_period`](Self::on_period) may have something to do.
    #[inline]
    pub fn has_stalled(&self) -> bool {
        self.cx.unpolled.len() > 0
            || self.receiver.needs_periods()
            || self.cx.has_queued_transfers()
    }

    /// Tells the core that whoever polls has had no event for `lull`. Returns whether that has given it work.
    #[inline]
    pub fn on_lull(&mut self, lull: Duration) -> bool {
        self.has_stalled() && {
            self.receiver.fall_back_on_heap_reads(&mut self.cx, Some(lull));
            self.cx
                .unpolled
                .unawaited(&mut self.cx.waiters)
                .into_iter()
                .for_each(|op| self.adopt(op));
            self.has_work() || self.cx.waiters.must_step()
        }
    }

    /// Tells the core that a future which was woken before the last call has had time to be polled.
    pub fn on_period(&mut self) {
        self.cx.waiters.on_period();
        self.receiver.rematch_displaced(&mut self.cx);
        self.receiver.fall_back_on_heap_reads(&mut self.cx, None);
        self.receiver.check_holders(&mut self.cx);
        self.cx.pass_stopped_transfers();
        self.cx.unpolled.overdue().into_iter().for_each(|op| self.adopt(op));
    }

    fn adopt(&mut self, op: OpRef) {
        match op {
            OpRef::Send(id) => self.sender.adopt(&mut self.cx, id),
            OpRef::Receive(id) => self.receiver.adopt(&mut self.cx, id),
            _ => unreachable!("only sends and receives are adopted"),
        }
    }

    /// Lets an operation go on whose [`Notice::Pin`](crate::protocol::Notice::Pin) has been acted on.
    pub fn on_pinned(&mut self, op: OpRef) {
        match op {
            OpRef::Send(id) => self.sender.on_pinned(&mut self.cx, id),
            OpRef::Receive(id) => self.receiver.on_pinned(&mut self.cx, id),
            _ => unreachable!("only sends and receives wait for that"),
        }
    }

    /// Lets that go on whose [`Notice::PageIn`](crate::protocol::Notice::PageIn) has been acted on.
    pub fn on_paged_in(&mut self, waiting: PagesFor) {
        match waiting {
            PagesFor::Send(id) => self.sender.on_paged_in(&mut self.cx, id),
            PagesFor::Requests(peer, number) if self.cx.links.number_of(peer) == number => {
                self.target.on_paged_in(&mut self.cx, peer)
            }
            PagesFor::Requests(..) => {}
        }
    }
}

/// Critical sections, polling and sleeping.
impl Core {
    /// Starts a critical section.
    #[inline]
    pub fn reset_budget(&mut self) {
        self.cx.budget.reset();
    }

    /// Leaves pinning, and all else that can wait, to the next critical section.
    pub fn stop_pinning(&mut self) {
        self.cx.budget.stop_pinning();
    }

    #[inline]
    pub fn budget(&self) -> &Budget {
        &self.cx.budget
    }

    /// Whether the critical section should end, because its budget is used up or another task should run.
    #[inline]
    pub fn must_yield(&self) -> bool {
        self.cx.budget.must_yield() || self.cx.waiters.is_any_due()
    }

    #[inline]
    pub fn waiters(&mut self) -> &mut Waiters {
        &mut self.cx.waiters
    }

    /// Whether there are wakers or [effects](Self::take_effects) for when the lock has been released.
    #[inline]
    pub fn has_effects(&self) -> bool {
        self.cx.waiters.is_any_due() || !self.cx.effects.is_empty()
    }

    #[inline]
    pub fn recorder(&mut self) -> &mut Option<Box<Recorder>> {
        &mut self.cx.recorder
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.cx.effects)
    }

    /// Whether something that has completed for its caller is likely to be held up if nobody polls.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.sender.has_detached()
            || self.origin.needs_polling()
            || !self.linger.hanging_up().is_empty()
            || self.is_closing()
    }

    /// Whether anything may be left for the endpoint's task, such as bytes that a socket could not write.
    #[inline]
    pub fn may_need_task(&self) -> bool {
        self.cx.links.is_any_full() || self.has_socket_link() || self.needs_polling()
    }

    /// Whether a send, a receive or an agreement is under way, or a transport may hold frames that have yet to leave.
    #[inline]
    fn has_transfers(&self) -> bool {
        !self.sender.is_idle()
            || !self.receiver.is_idle()
            || !self.agreements.is_idle()
            || self.cx.links.is_any_full()
            || self.cx.links.has_buffering_link()
    }

    /// Whether only a system call can tell if some link has frames.
    #[inline]
    pub fn has_socket_link(&self) -> bool {
        self.cx.links.has_buffering_link()
    }

    /// Whether peers may make requests of this endpoint, which no future of its own waits for.
    #[inline]
    pub fn has_parts(&self) -> bool {
        self.target.has_parts()
    }

    /// See [`DataPath::defer_fences`](crate::transport::DataPath::defer_fences).
    pub fn defer_fences(&mut self, may_defer: bool) {
        self.cx.links.for_each_transport(|transport| transport.defer_fences(may_defer));
    }

    /// Submits what has been sent, and says whether a service may from now on hold frames back while more are likely to
    /// follow. If so, the caller must call this again within a few milliseconds.
    pub fn allow_cork(&mut self, is_allowed: bool) {
        self.cx.links.allow_cork(is_allowed);
    }

    pub fn is_service(&self) -> bool {
        self.cx.links.role() != Role::Rank
    }

    /// Whether frames are held back, after [`work`](Self::work).
    #[inline]
    pub fn is_corked(&self) -> bool {
        self.cx.links.has_unsubmitted()
    }

    #[inline]
    pub fn uncork(&mut self) {
        self.cx.links.submit();
    }

    pub fn disarm(&mut self) {
        self.cx.links.for_each_transport(|transport| transport.disarm());
    }

    /// Whether something has come up since [`arm`](Self::arm) that no event of a transport need follow.
    #[inline]
    pub fn needs_rearming(&self) -> bool {
        self.has_work() || self.cx.links.needs_arming()
    }

    /// Lets a transport attend to its descriptor. Returns whether that may still be readable.
    pub fn service(&mut self, transport: usize) -> bool {
        let cx = &mut self.cx;
        let Some(transport) = cx.links.transports_mut().get_mut(transport) else { return false };
        let has_more = transport.service();
        if cx.waiters.alarm(Alarm::Progress).is_some() && transport.is_handshaking() {
            cx.waiters.raise(Alarm::Progress);
        }
        // No event says that a socket has drained.
        self.linger.hanging_up().iter().for_each(|&peer| cx.links.schedule(peer));
        has_more
    }

    /// Whether a link is being made, which a peer may be waiting for.
    pub fn is_connecting(&self) -> bool {
        self.connector.pending() > 0 || self.transports().iter().any(|it| it.is_handshaking())
    }

    /// Whether peers may be waiting for this endpoint while the program computes: to apply their requests or, in a job,
    /// to move a message.
    #[inline]
    pub fn may_hold_up_peers(&self) -> bool {
        let is_rank = self.cx.links.role() == Role::Rank;
        (self.has_parts() || is_rank && self.has_transfers() || self.has_stalled())
            && !self.transports().is_empty()
    }
}
