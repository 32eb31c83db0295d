//! The future of an operation, which polls the transports while it waits.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::task::coop;

use super::endpoint::{Endpoint, Engine};
use super::wait_policy::yield_cpu;
use super::{COPIED_PER_UNIT, SlowPath, charge_for_copying, yield_now};
use crate::peer::PeerId;
use crate::protocol::{ContextId, Core, Recipient, WaiterId};

/// Polls of the transports between two readings of the clock: a few hundred nanoseconds' worth, so that a quick
/// answer comes before the first reading.
const POLLS_PER_READING: u32 = 4;

/// How long a future spins after that first reading, before it yields. Its siblings in a `join!` wait meanwhile.
const INLINE_SPIN: Duration = Duration::from_nanos(700);

/// The same after the first yield, on the multi-thread scheduler. Each yield there wakes another worker,
/// which takes about this long.
const WORKER_SPIN: Duration = Duration::from_micros(10);

/// An answer that takes longer than this may need this very CPU: for a worker or a peer that has been moved
/// here, or for the kernel thread of a software device. Yielding the CPU then halves the latency of soft-RoCE.
const OVERDUE: Duration = Duration::from_micros(10);

/// What a future does to the core. It gets three chances to finish, each slower than the last: `fast_path`, `attempt`,
/// and `post` followed by `step`s.
pub(crate) trait Operation: Recipient {
    type Output;

    /// How often one poll may yield the CPU to other ranks. Yielding to the runtime in between costs a third as
    /// much again, but lets a sibling go on that the peer may be waiting for.
    const CPU_YIELDS_PER_POLL: u32 = 1;

    /// This alone is called without the lock. It is inlined into the user's code, where much of it folds away.
    #[inline(always)]
    fn fast_path(&mut self, _endpoint: &Endpoint) -> Option<Self::Output> {
        None
    }

    /// Finishes without being posted, if it can.
    #[inline]
    fn attempt(&mut self, _core: &mut Core) -> Option<Self::Output> {
        None
    }

    /// Whether it may [intercept](Recipient::intercept) its message after a failed `attempt`.
    #[inline]
    fn intercepts(&self) -> bool {
        false
    }

    /// Its output, if it has intercepted its message.
    #[inline]
    fn intercepted(&mut self) -> Option<Self::Output> {
        None
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId);

    /// Goes as far as it can. It is called after every event that concerns it, and may be at other times.
    fn step(&mut self, core: &mut Core) -> Option<Self::Output>;

    /// Whether it is still posted after `step` has given an output.
    #[inline]
    fn stays_posted(&self) -> bool {
        false
    }

    /// Ends it while it is posted.
    fn cancel(&mut self, core: &mut Core);
}

pub(crate) struct OpFuture<'a, O: Operation> {
    endpoint: &'a Endpoint,
    pub operation: O,
    state: OpState,
    wait: WaitPhase,
}

#[derive(Clone, Copy)]
enum OpState {
    New,
    Posted(WaiterId),
    Finished,
}

/// How long an operation has been without an event.
#[derive(Clone, Copy)]
enum WaitPhase {
    Fresh,
    SpinningSince(Instant),
    /// How often it has yielded its CPU to other ranks.
    Yielded(u32),
    /// It does not spin again until it has had an event.
    Parked,
}

/// How a critical section of a future ends.
enum PollOutcome<T> {
    Done(T),
    /// Let the runtime's other tasks run.
    Yield,
    /// Let other processes run, and then those tasks.
    YieldCpu,
    Park,
}

impl Engine {
    /// Tries to finish an operation with no record, which saves a third of the instructions of a short receive. It
    /// polls for half a microsecond for a message that the operation can intercept.
    #[inline(always)]
    fn attempt<O: Operation>(&mut self, operation: &mut O) -> Option<O::Output> {
        let output = operation.attempt(&mut self.core);
        if output.is_some()
            || !operation.intercepts()
            || !self.may_spin()
            || !self.core.is_nothing_queued()
        {
            return output;
        }
        self.state.on_future_poll();
        self.core.work();
        (0..POLLS_PER_READING)
            .any(|_| self.core.poll_spinning(operation))
            .then(|| operation.intercepted())?
    }

    /// Whether a future that is not posted may spin.
    #[inline(always)]
    fn may_spin(&self) -> bool {
        !self.state.has_poller() && !self.policy.spin.is_zero()
    }
}

impl Endpoint {
    /// The fast path of a receive. Runs `start`, and if that returns `true`, [polls `peer`](Core::poll_peer) for a
    /// message that `recipient` can intercept. Returns `true` if the wait timed out.
    #[inline(always)]
    pub fn poll_peer(
        &self,
        (peer, context): (PeerId, ContextId),
        recipient: &mut impl Recipient,
        start: impl FnOnce(&mut Core) -> bool,
    ) -> bool {
        let mut engine = self.lock();
        engine.core.reset_budget();
        let has_timed_out = start(&mut engine.core) && engine.may_spin() && {
            engine.state.on_future_poll();
            engine.core.poll_peer(peer, context, recipient)
        };
        let copied = engine.core.budget().spent();
        self.unlock(engine);
        charge_for_copying(copied);
        has_timed_out
    }

    /// Ends the operation that is posted for `waiter`.
    fn cancel(&self, waiter: WaiterId, cancel: &mut dyn FnMut(&mut Core)) {
        let mut engine = self.lock();
        engine.core.reset_budget();
        // Dropping a waker may run other people's code, so this one outlives the lock.
        let _waker = engine.core.waiters().enter(waiter);
        cancel(&mut engine.core);
        engine.core.waiters().remove(waiter);
        engine.state.resign(waiter);
        self.unlock(engine);
    }
}

impl<'a, O: Operation> OpFuture<'a, O> {
    #[inline]
    pub fn new(endpoint: &'a Endpoint, operation: O) -> Self {
        Self { endpoint, operation, state: OpState::New, wait: WaitPhase::Fresh }
    }

    /// Takes over an operation that is already posted for `waiter`.
    pub fn resume(endpoint: &'a Endpoint, operation: O, waiter: WaiterId) -> Self {
        Self { endpoint, operation, state: OpState::Posted(waiter), wait: WaitPhase::Fresh }
    }

    /// Leaves an operation that [stays posted](Operation::stays_posted) to whoever will resume it.
    pub fn suspend(&mut self) -> Option<WaiterId> {
        match std::mem::replace(&mut self.state, OpState::Finished) {
            OpState::Posted(waiter) => Some(waiter),
            OpState::New | OpState::Finished => None,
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
    pub fn poll_slow(&mut self, cx: &mut Context<'_>) -> Poll<O::Output> {
        for _ in 0..O::CPU_YIELDS_PER_POLL {
            if let Some(poll) = self.poll_locked(cx) {
                return poll;
            } else if let Some(time) = yield_cpu() {
                self.endpoint.lock().policy.back_off(time);
                break;
            } else if let WaitPhase::SpinningSince(_) = self.wait {
                // Its siblings have already waited for a spin.
                break;
            }
        }
        yield_now(cx);
        Poll::Pending
    }

    /// One critical section. Returns `None` if the CPU should be yielded before the next.
    #[inline(always)]
    fn poll_locked(&mut self, cx: &mut Context<'_>) -> Option<Poll<O::Output>> {
        // A task that has used up tokio's budget still posts, since the first poll fixes the order.
        let task_budget = coop::poll_proceed(cx);
        let mut parked = None;
        let mut engine = self.endpoint.lock();
        engine.core.reset_budget();
        let outcome = if let OpState::New = self.state
            && task_budget.is_ready()
            && let Some(output) = engine.attempt(&mut self.operation)
        {
            self.state = OpState::Finished;
            PollOutcome::Done(output)
        } else {
            let waiter = self.post(&mut engine.core);
            parked = engine.core.waiters().enter(waiter);
            if parked.is_none() && matches!(self.wait, WaitPhase::Parked) {
                self.wait = WaitPhase::Fresh;
            }
            let outcome = if task_budget.is_ready() {
                self.drive(&mut engine, waiter)
            } else {
                PollOutcome::Yield
            };
            match outcome {
                PollOutcome::Done(_) => self.after_output(&mut engine, waiter),
                PollOutcome::Yield | PollOutcome::YieldCpu => {}
                PollOutcome::Park => {
                    let same = parked.take_if(|waker| waker.will_wake(cx.waker()));
                    engine.core.waiters().park(waiter, same.unwrap_or_else(|| cx.waker().clone()));
                }
            }
            outcome
        };
        let (copied, may_need_task) = (engine.core.budget().spent(), engine.core.may_need_task());
        self.endpoint.unlock(engine);
        drop(parked);
        if may_need_task {
            self.endpoint.keep_running();
        }

        // If the task has no budget, tokio has already arranged the next poll.
        let Poll::Ready(task_budget) = task_budget else { return Some(Poll::Pending) };
        // A future that must wait is charged too, or each of its siblings in a `join!` could copy as much again.
        if matches!(outcome, PollOutcome::Done(_)) || copied >= COPIED_PER_UNIT {
            task_budget.made_progress();
            charge_for_copying(copied);
        }
        match outcome {
            PollOutcome::Done(output) => return Some(Poll::Ready(output)),
            PollOutcome::Yield => yield_now(cx),
            PollOutcome::YieldCpu => return None,
            PollOutcome::Park => {}
        }
        Some(Poll::Pending)
    }

    #[inline]
    fn post(&mut self, core: &mut Core) -> WaiterId {
        match self.state {
            OpState::Posted(waiter) => waiter,
            OpState::New => {
                let waiter = core.waiters().add();
                self.state = OpState::Posted(waiter);
                self.operation.post(core, waiter);
                waiter
            }
            OpState::Finished => panic!("a Telpher future was polled after it had completed"),
        }
    }

    #[inline]
    fn after_output(&mut self, engine: &mut Engine, waiter: WaiterId) {
        engine.state.resign(waiter);
        self.wait = WaitPhase::Fresh;
        if !self.operation.stays_posted() {
            engine.core.waiters().remove(waiter);
            self.state = OpState::Finished;
        }
    }

    /// Steps the operation and polls the transports in turn. Every event is followed by a step, so a message
    /// that went straight into the operation's memory is always reported by this poll.
    #[inline]
    fn drive(&mut self, engine: &mut Engine, waiter: WaiterId) -> PollOutcome<O::Output> {
        let Engine { core, state, policy, .. } = engine;
        let can_spin = !policy.spin.is_zero();
        // The long spin comes once in a poll, or events for other futures could make the poll last many times as long.
        let has_yielded = matches!(self.wait, WaitPhase::SpinningSince(_));
        let mut long_spin = (has_yielded && self.endpoint.home.has_workers).then_some(WORKER_SPIN);
        loop {
            let had_event = core.waiters().take_had_event();
            if let Some(output) = self.operation.step(core) {
                return PollOutcome::Done(output);
            }
            core.work();
            if had_event {
                self.wait = WaitPhase::Fresh;
            }
            if can_spin || policy.shares_cpu {
                state.volunteer(waiter, had_event);
            }
            if core.must_yield() {
                return PollOutcome::Yield;
            } else if core.waiters().must_step() {
                continue;
            }
            state.on_future_poll();
            let is_polling = state.is_poller(waiter) && !matches!(self.wait, WaitPhase::Parked);
            let may_spin = is_polling && can_spin;
            if core.poll(&mut self.operation)
                || core.has_work()
                || may_spin && self.spin(core, long_spin.take().unwrap_or(INLINE_SPIN))
            {
                continue;
            }
            if may_spin && let Some(spun) = self.time_spun().filter(|&spun| spun < policy.spin) {
                let yields_cpu = spun >= OVERDUE && policy.allows_cpu_yield(0);
                return if yields_cpu { PollOutcome::YieldCpu } else { PollOutcome::Yield };
            } else if is_polling && !can_spin {
                let yields = if let WaitPhase::Yielded(yields) = self.wait { yields } else { 0 };
                if policy.allows_cpu_yield(yields) {
                    self.wait = WaitPhase::Yielded(yields + 1);
                    return PollOutcome::YieldCpu;
                }
            }
            if state.is_last(waiter) {
                if core.fall_back_on_heap_reads(true) {
                    continue;
                }
                state.give_up();
            }
            self.wait = WaitPhase::Parked;
            return PollOutcome::Park;
        }
    }

    /// Polls until there is an event, or for `limit`. There is no `spin_loop` hint between polls: it would add 10 to
    /// 35 ns to each message.
    #[inline]
    fn spin(&mut self, core: &mut Core, limit: Duration) -> bool {
        let mut since = None;
        loop {
            for _ in 0..POLLS_PER_READING {
                if core.poll_spinning(&mut self.operation) {
                    return true;
                } else if self.endpoint.is_contended() {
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
    fn time_spun(&mut self) -> Option<Duration> {
        match self.wait {
            WaitPhase::Fresh => self.wait = WaitPhase::SpinningSince(Instant::now()),
            WaitPhase::SpinningSince(since) => return Some(since.elapsed()),
            WaitPhase::Yielded(_) | WaitPhase::Parked => return None,
        }
        Some(Duration::ZERO)
    }
}

impl<O: SlowPath> Future for OpFuture<'_, O> {
    type Output = O::Output;

    // A debug build has one copy for each operation, and not one for each `await`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<O::Output> {
        let this = self.get_mut();
        if let OpState::New = this.state
            && coop::has_budget_remaining()
            && let Some(output) = this.operation.fast_path(this.endpoint)
        {
            this.state = OpState::Finished;
            return Poll::Ready(output);
        }
        this.poll_output(cx)
    }
}

// Nothing points into it: the core holds only ids.
impl<O: Operation> Unpin for OpFuture<'_, O> {}

impl<O: Operation> Drop for OpFuture<'_, O> {
    #[inline]
    fn drop(&mut self) {
        self.cancel();
    }
}
