//! The future of an operation, which drives the transports while it waits.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::task::coop;

use super::endpoint::{Endpoint, Engine};
use super::wait_policy::offer_core;
use super::{COPIED_PER_UNIT, SlowPath, charge_for_copying, yield_now};
use crate::peer::PeerId;
use crate::protocol::{self, Core, Recipient, WaiterId};

/// Looks at the transports between two readings of the clock: a few hundred nanoseconds' worth, so
/// that a quick answer comes before the first.
const LOOKS_PER_READING: u32 = 4;

/// How long a poll goes on looking after that first reading. Its siblings in a `join!` wait.
const INLINE_SPIN: Duration = Duration::from_nanos(700);

/// The same once they have had a turn, on the multi-thread scheduler. Each yield there wakes another worker,
/// which takes about this long.
const WORKER_SPIN: Duration = Duration::from_micros(10);

/// An answer that takes longer than this may need this very core: for a worker or a peer that has been moved
/// here, or for the kernel's thread of a software device. Offering it halves the latency of soft-RoCE.
const OVERDUE: Duration = Duration::from_micros(10);

/// What a future does to the core. Its methods are called with the lock held.
pub(crate) trait Operation: Recipient {
    type Output;

    /// How often one poll may offer its core to other ranks. A turn of the runtime in between costs a third as
    /// much again, but lets a sibling go on that the peer may be waiting for.
    const OFFERS_PER_POLL: u32 = 1;

    /// Finishes by the shortest way, if it can. This alone is called without the lock, and is inlined into
    /// the user's code, where much of it folds away.
    #[inline(always)]
    fn fast_path(&mut self, _endpoint: &Endpoint) -> Option<Self::Output> {
        None
    }

    /// Finishes without being posted, if it can.
    #[inline]
    fn attempt(&mut self, _core: &mut Core) -> Option<Self::Output> {
        None
    }

    /// Whether it may [intercept](Recipient::intercept) its message, and so finish without being posted.
    #[inline]
    fn listens(&self) -> bool {
        false
    }

    /// Its output, if it has done that.
    #[inline]
    fn heard(&mut self) -> Option<Self::Output> {
        None
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId);

    /// Goes as far as it can. It is called after every piece of news, and may be at other times.
    fn step(&mut self, core: &mut Core) -> Option<Self::Output>;

    /// Whether it is still posted after `step` has given an output.
    #[inline]
    fn goes_on(&self) -> bool {
        false
    }

    /// Ends it while it is posted.
    fn cancel(&mut self, core: &mut Core);
}

pub(crate) struct Driven<'a, O: Operation> {
    endpoint: &'a Endpoint,
    pub operation: O,
    state: State,
    wait: Wait,
}

#[derive(Clone, Copy)]
enum State {
    New,
    Posted(WaiterId),
    Finished,
}

/// How long an operation has been without news.
#[derive(Clone, Copy)]
enum Wait {
    Fresh,
    Since(Instant),
    /// How often it has offered its core to other ranks.
    Offers(u32),
    /// It has parked, and does not spin again until it has news.
    Over,
}

enum Turn<T> {
    Done(T),
    Yield,
    /// As `Yield`, after other processes have had a turn.
    Offer,
    Park,
}

impl Engine {
    /// Tries to finish an operation with no record, which saves a third of the instructions of a short
    /// receive.
    #[inline(always)]
    fn attempt<O: Operation>(&mut self, operation: &mut O) -> Option<O::Output> {
        let output = operation.attempt(&mut self.core);
        if output.is_some() || !operation.listens() {
            return output;
        }
        self.listen(operation).then(|| operation.heard())?
    }

    /// Looks for half a microsecond for a message that `sink` can [intercept](Recipient::intercept). Returns
    /// whether there were any events.
    #[inline(always)]
    fn listen(&mut self, sink: &mut impl Recipient) -> bool {
        if self.poller.is_some() || self.pace.spin.is_zero() || !self.core.is_nothing_queued() {
            return false;
        }
        self.attendance.note_future();
        self.core.work();
        (0..LOOKS_PER_READING).any(|_| self.core.drain_patiently(sink))
    }
}

impl Endpoint {
    /// Runs `start`, and if that returns `true`, lets `sink` [listen](Core::listen_to) to `peer`. It is a
    /// first poll with no future. Returns `true` if it has waited in vain.
    #[inline(always)]
    pub fn ask(
        &self,
        (peer, context): (PeerId, protocol::Context),
        sink: &mut impl Recipient,
        start: impl FnOnce(&mut Core) -> bool,
    ) -> bool {
        let mut engine = self.lock();
        engine.core.refuel();
        let may_listen =
            start(&mut engine.core) && engine.poller.is_none() && !engine.pace.spin.is_zero();
        let is_in_vain = may_listen && {
            engine.attendance.note_future();
            engine.core.listen_to(peer, context, sink)
        };
        let copied = engine.core.fuel_spent();
        self.unlock(engine);
        charge_for_copying(copied);
        is_in_vain
    }

    /// Ends the operation that is posted for `waiter`.
    fn cancel(&self, waiter: WaiterId, cancel: &mut dyn FnMut(&mut Core)) {
        let mut engine = self.lock();
        engine.core.refuel();
        let _waker = engine.core.waiters.enter(waiter);
        cancel(&mut engine.core);
        engine.core.waiters.remove(waiter);
        engine.poller.take_if(|poller| *poller == waiter);
        self.unlock(engine);
    }
}

impl<'a, O: Operation> Driven<'a, O> {
    #[inline]
    pub fn new(endpoint: &'a Endpoint, operation: O) -> Self {
        Self { endpoint, operation, state: State::New, wait: Wait::Fresh }
    }

    /// Takes over an operation that is already posted for `waiter`.
    pub fn resume(endpoint: &'a Endpoint, operation: O, waiter: WaiterId) -> Self {
        Self { endpoint, operation, state: State::Posted(waiter), wait: Wait::Fresh }
    }

    /// Leaves an operation that [goes on](Operation::goes_on) to whoever will resume it.
    pub fn suspend(&mut self) -> Option<WaiterId> {
        match std::mem::replace(&mut self.state, State::Finished) {
            State::Posted(waiter) => Some(waiter),
            State::New | State::Finished => None,
        }
    }

    /// Cancels the operation now, if it is posted.
    #[inline]
    pub fn cancel(&mut self) {
        if let Some(waiter) = self.suspend().filter(|_| !self.endpoint.fork_guard.is_forked_child())
        {
            self.endpoint.cancel(waiter, &mut |core| self.operation.cancel(core));
        }
    }

    /// Polls for the operation's next output.
    #[inline(always)]
    pub fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<O::Output>
    where
        O: SlowPath,
    {
        O::poll(self, cx)
    }

    /// The body of every [`SlowPath`].
    #[inline(always)]
    pub fn take_turns(&mut self, cx: &mut Context<'_>) -> Poll<O::Output> {
        for _ in 0..O::OFFERS_PER_POLL {
            if let Some(poll) = self.take_turn(cx) {
                return poll;
            } else if let Some(absence) = offer_core() {
                self.endpoint.lock().pace.abstain(absence);
                break;
            } else if let Wait::Since(_) = self.wait {
                // It has been spinning too.
                break;
            }
        }
        yield_now(cx);
        Poll::Pending
    }

    /// Returns `None` if other processes should have a turn before the next.
    #[inline(always)]
    fn take_turn(&mut self, cx: &mut Context<'_>) -> Option<Poll<O::Output>> {
        // A task that has used up its budget still posts, since the first poll fixes the order.
        let budget = coop::poll_proceed(cx);
        let mut parked = None;
        let mut engine = self.endpoint.lock();
        engine.core.refuel();
        let turn = if let State::New = self.state
            && budget.is_ready()
            && let Some(output) = engine.attempt(&mut self.operation)
        {
            self.state = State::Finished;
            Turn::Done(output)
        } else {
            let waiter = self.post(&mut engine.core);
            parked = engine.core.waiters.enter(waiter);
            if parked.is_none() && matches!(self.wait, Wait::Over) {
                self.wait = Wait::Fresh;
            }
            let turn =
                if budget.is_ready() { self.drive(&mut engine, waiter) } else { Turn::Yield };
            match turn {
                Turn::Done(_) => self.after_output(&mut engine, waiter),
                Turn::Yield | Turn::Offer => {}
                Turn::Park => {
                    let same = parked.take_if(|waker| waker.will_wake(cx.waker()));
                    engine.core.waiters.park(waiter, same.unwrap_or_else(|| cx.waker().clone()));
                }
            }
            turn
        };
        let (copied, leaves_work) = (engine.core.fuel_spent(), engine.core.may_need_task());
        self.endpoint.unlock(engine);
        drop(parked);
        if leaves_work {
            self.endpoint.keep_running();
        }

        // Without a budget, tokio has already arranged the next poll.
        let Poll::Ready(budget) = budget else { return Some(Poll::Pending) };
        // Also when it must wait, or each of its siblings in a `join!` could copy as much again.
        if matches!(turn, Turn::Done(_)) || copied >= COPIED_PER_UNIT {
            budget.made_progress();
            charge_for_copying(copied);
        }
        match turn {
            Turn::Done(output) => return Some(Poll::Ready(output)),
            Turn::Yield => yield_now(cx),
            Turn::Offer => return None,
            Turn::Park => {}
        }
        Some(Poll::Pending)
    }

    #[inline]
    fn post(&mut self, core: &mut Core) -> WaiterId {
        match self.state {
            State::Posted(waiter) => waiter,
            State::New => {
                let waiter = core.waiters.add();
                self.state = State::Posted(waiter);
                self.operation.post(core, waiter);
                waiter
            }
            State::Finished => panic!("a Telpher future was polled after it had completed"),
        }
    }

    #[inline]
    fn after_output(&mut self, engine: &mut Engine, waiter: WaiterId) {
        engine.poller.take_if(|poller| *poller == waiter);
        self.wait = Wait::Fresh;
        if !self.operation.goes_on() {
            engine.core.waiters.remove(waiter);
            self.state = State::Finished;
        }
    }

    /// Steps the operation and takes events in turn. Every event is followed by a step, so a message
    /// that went straight into the operation's memory is always reported by this poll.
    #[inline]
    fn drive(&mut self, engine: &mut Engine, waiter: WaiterId) -> Turn<O::Output> {
        let can_spin = !engine.pace.spin.is_zero();
        let can_poll = can_spin || engine.pace.shares_core;
        // Once in a poll, or events for others could make it last for many times that.
        let has_yielded = matches!(self.wait, Wait::Since(_));
        let mut long_spin = (has_yielded && engine.has_workers).then_some(WORKER_SPIN);
        loop {
            let had_news = engine.core.waiters.take_stirred();
            if let Some(output) = self.operation.step(&mut engine.core) {
                return Turn::Done(output);
            }
            engine.core.work();
            if had_news {
                self.wait = Wait::Fresh;
            }
            // One that is under way displaces one that only waits, to take its own data directly.
            if can_poll && (had_news || engine.poller.is_none()) {
                engine.poller = Some(waiter);
            }
            if engine.core.is_turn_over() {
                return Turn::Yield;
            }
            if engine.core.waiters.is_stirred() {
                continue;
            }
            engine.attendance.note_future();
            let may_poll = engine.poller == Some(waiter) && !matches!(self.wait, Wait::Over);
            let may_spin = may_poll && can_spin;
            if engine.core.drain(&mut self.operation)
                || engine.core.has_work()
                || may_spin && self.spin(&mut engine.core, long_spin.take().unwrap_or(INLINE_SPIN))
            {
                continue;
            }
            if may_spin
                && let Some(waited) = self.waited().filter(|&waited| waited < engine.pace.spin)
            {
                let offers = waited >= OVERDUE && engine.pace.allows_offer(0);
                return if offers { Turn::Offer } else { Turn::Yield };
            } else if may_poll && !can_spin {
                let offers = if let Wait::Offers(offers) = self.wait { offers } else { 0 };
                if engine.pace.allows_offer(offers) {
                    self.wait = Wait::Offers(offers + 1);
                    return Turn::Offer;
                }
            }
            if engine.poller.is_none_or(|poller| poller == waiter) {
                if engine.core.lose_patience(true) {
                    continue;
                }
                (engine.poller, engine.has_spun) = (None, true);
            }
            self.wait = Wait::Over;
            return Turn::Park;
        }
    }

    /// Looks for events for a short while. There is no `spin_loop` hint between looks: it adds 10 to 35 ns to
    /// each message.
    #[inline]
    fn spin(&mut self, core: &mut Core, limit: Duration) -> bool {
        let mut since = None;
        loop {
            for _ in 0..LOOKS_PER_READING {
                if core.drain_patiently(&mut self.operation) {
                    return true;
                }
                if self.endpoint.is_contended() {
                    return false;
                }
            }
            let now = Instant::now();
            if now - *since.get_or_insert(now) >= limit {
                return false;
            }
        }
    }

    /// How long it has spun across yields, unless it has given that up.
    fn waited(&mut self) -> Option<Duration> {
        match self.wait {
            Wait::Fresh => self.wait = Wait::Since(Instant::now()),
            Wait::Since(since) => return Some(since.elapsed()),
            Wait::Offers(_) | Wait::Over => return None,
        }
        Some(Duration::ZERO)
    }
}

impl<O: SlowPath> Future for Driven<'_, O> {
    type Output = O::Output;

    // A debug build has one copy for each operation, and not one for each `await`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<O::Output> {
        let this = self.get_mut();
        if let State::New = this.state
            && coop::has_budget_remaining()
            && let Some(output) = this.operation.fast_path(this.endpoint)
        {
            this.state = State::Finished;
            return Poll::Ready(output);
        }
        this.poll_output(cx)
    }
}

// Nothing points into it: the core holds only keys.
impl<O: Operation> Unpin for Driven<'_, O> {}

impl<O: Operation> Drop for Driven<'_, O> {
    #[inline]
    fn drop(&mut self) {
        self.cancel();
    }
}
