//! The future of an operation: its critical sections, from the first poll to its output or its drop.

use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::task::coop;

use super::endpoint::Endpoint;
use super::wait::{PollOutcome, WaitPhase};
use super::wait_policy::yield_cpu;
use super::{COPIED_PER_UNIT, SlowPath, charge_for_copying, try_charge, yield_now};
use crate::protocol::{Core, PeerPoll, Recipient, WaiterId};
use crate::trace::{Label, SpanId};

/// What a future does to the core. It gets three chances to finish, each slower than the last: `fast_path`, `attempt`,
/// and `post` followed by `step`s.
pub(crate) trait Operation: Recipient {
    type Output;

    /// How often one poll may yield the CPU to other ranks. Yielding to the runtime in between costs a third as
    /// much again, but lets a sibling go on that the peer may be waiting for.
    const CPU_YIELDS_PER_POLL: u32 = 1;

    /// Whether it spins in its first poll even where other futures have had siblings.
    const SPINS_FIRST: bool = false;

    /// Whether its task is likely to have other work, which a spin would hold up. On a worker it then parks at once, and
    /// the endpoint's task spins for it whenever that worker is idle.
    const IS_PASSIVE: bool = false;

    /// What a trace calls it. One that is only a step of another has no label.
    #[inline]
    fn label(&self) -> Option<Label> {
        None
    }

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

    /// Whether its fast path has already waited for its message in vain.
    #[inline]
    fn has_waited(&self) -> bool {
        false
    }

    /// Its output, if it has [intercepted](Recipient::intercept) its message.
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

pub(crate) type OpFuture<'a, O> = OpFutureOn<&'a Endpoint, O>;

/// The future of an operation on the endpoint that `E` points to.
pub(crate) struct OpFutureOn<E: Deref<Target = Endpoint>, O: Operation> {
    progress: OpProgress<O>,
    endpoint: E,
}

/// An operation, and how far it has got. Its owner must [cancel](Self::cancel) it before it drops it.
pub(crate) struct OpProgress<O> {
    pub operation: O,
    state: OpState,
    wait: WaitPhase,
    /// On a traced endpoint, from the first poll of a wait until its output.
    span: Option<SpanId>,
}

#[derive(Clone, Copy)]
enum OpState {
    New,
    Posted(WaiterId),
    Finished,
}

impl Endpoint {
    /// The fast path of a receive. Runs `start`, and if that returns `true`, [polls the peer](Core::poll_peer) for a
    /// message that `recipient` can intercept. Returns `true` if nothing came.
    #[inline(always)]
    pub fn poll_peer(
        &self,
        spins_first: bool,
        recipient: &mut impl Recipient,
        start: impl FnOnce(&mut Core) -> bool,
    ) -> bool {
        let mut engine = self.lock();
        engine.core.reset_budget();
        let is_new_period = engine.on_poll(self);
        engine.state.on_future_poll();
        let poll = match start(&mut engine.core) {
            true if engine.has_queue_of_futures() => Some(PeerPoll::Ended),
            true => {
                let may_wait = engine.may_spin_unposted(spins_first);
                let waits = if may_wait { engine.policy.peer_waits } else { 0 };
                Some(engine.core.poll_peer(waits, recipient))
            }
            false => None,
        };
        if is_new_period {
            engine.poll_for_period();
        }
        let copied = engine.core.budget().spent();
        self.unlock_quiet(
            engine,
            !is_new_period && poll.is_some_and(|it| it != PeerPoll::HadEvents),
        );
        charge_for_copying(copied);
        poll == Some(PeerPoll::NothingCame)
    }

    /// Ends the operation that is posted for `waiter`.
    fn cancel(&self, waiter: WaiterId, wait: WaitPhase, cancel: &mut dyn FnMut(&mut Core)) {
        let mut engine = self.lock();
        engine.core.reset_budget();
        engine.note_siblings(wait);
        // Dropping a waker may run other people's code, so this one outlives the lock.
        let _waker = engine.core.waiters().enter(waiter);
        cancel(&mut engine.core);
        engine.core.waiters().remove(waiter);
        engine.state.resign(waiter);
        self.unlock(engine);
    }
}

impl<E: Deref<Target = Endpoint>, O: Operation> OpFutureOn<E, O> {
    #[inline]
    pub fn on(endpoint: E, operation: O) -> Self {
        Self { endpoint, progress: OpProgress::new(operation) }
    }

    /// Cancels the operation now, if it is posted.
    #[inline(always)]
    pub fn cancel(&mut self) {
        self.progress.cancel(&self.endpoint);
    }

    /// Polls for the operation's next output.
    #[inline(always)]
    pub fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<O::Output>
    where
        O: SlowPath,
    {
        O::poll(&mut self.progress, &self.endpoint, cx)
    }

    /// Takes the operation as far as it goes without waiting. It needs no task, and ignores tokio's budget.
    pub fn try_output(&mut self) -> Option<O::Output> {
        self.progress.try_output(&self.endpoint)
    }
}

impl<'a, O: Operation> OpFuture<'a, O> {
    #[inline]
    pub fn new(endpoint: &'a Endpoint, operation: O) -> Self {
        Self::on(endpoint, operation)
    }

    /// Takes over an operation that is already posted for `waiter`.
    pub fn resume(endpoint: &'a Endpoint, operation: O, waiter: WaiterId) -> Self {
        let mut future = Self::on(endpoint, operation);
        future.attach(waiter);
        future
    }
}

impl<O> OpProgress<O> {
    #[inline]
    pub fn new(operation: O) -> Self {
        Self { operation, state: OpState::New, wait: WaitPhase::New, span: None }
    }

    /// The same progress, for another form of the operation.
    #[inline]
    pub fn with<P>(&self, operation: P) -> OpProgress<P> {
        OpProgress { operation, state: self.state, wait: self.wait, span: self.span }
    }
}

impl<O: Operation> OpProgress<O> {
    /// Makes a new future that of an operation which is posted for `waiter`.
    #[inline]
    pub fn attach(&mut self, waiter: WaiterId) {
        self.state = OpState::Posted(waiter);
    }

    /// Leaves an operation that [stays posted](Operation::stays_posted) to whoever will resume it.
    pub fn suspend(&mut self) -> Option<WaiterId> {
        match std::mem::replace(&mut self.state, OpState::Finished) {
            OpState::Posted(waiter) => Some(waiter),
            OpState::New | OpState::Finished => None,
        }
    }

    #[inline(always)]
    pub fn cancel(&mut self, endpoint: &Endpoint) {
        if let OpState::Posted(waiter) = self.state {
            self.cancel_posted(endpoint, waiter);
        }
    }

    #[inline(never)]
    fn cancel_posted(&mut self, endpoint: &Endpoint, waiter: WaiterId) {
        self.state = OpState::Finished;
        if !endpoint.fork_guard.is_forked_child() {
            endpoint.cancel(waiter, self.wait, &mut |core| self.operation.cancel(core));
        }
        self.end_span(endpoint);
    }

    #[inline]
    fn end_span(&mut self, endpoint: &Endpoint) {
        self.span.take().inspect(|&span| endpoint.end_span(span));
    }

    #[inline(always)]
    pub fn poll(&mut self, endpoint: &Endpoint, cx: &mut Context<'_>) -> Poll<O::Output>
    where
        O: SlowPath,
    {
        if let OpState::New = self.state
            && !endpoint.is_traced()
            && let Some(output) = self.try_fast_path(endpoint)
        {
            return Poll::Ready(output);
        }
        O::poll(self, endpoint, cx)
    }

    #[inline(always)]
    fn try_fast_path(&mut self, endpoint: &Endpoint) -> Option<O::Output> {
        if !coop::has_budget_remaining() {
            return None;
        }
        let output = self.operation.fast_path(endpoint)?;
        self.state = OpState::Finished;
        Some(output)
    }

    /// Starts a span if none is open, and only then takes the fast path.
    #[inline(never)]
    fn start_traced(&mut self, endpoint: &Endpoint) -> Option<O::Output> {
        if self.span.is_none() {
            self.span = endpoint.begin_span(|| self.operation.label());
        }
        let output = matches!(self.state, OpState::New).then(|| self.try_fast_path(endpoint))??;
        self.end_span(endpoint);
        Some(output)
    }

    fn try_output(&mut self, endpoint: &Endpoint) -> Option<O::Output> {
        let mut engine = endpoint.lock();
        engine.begin_try(endpoint);
        let core = &mut engine.core;
        let waiter = self.post(core);
        let _waker = core.waiters().enter(waiter);
        let output = loop {
            core.waiters().take_had_event();
            let output = self.operation.step(core);
            core.work();
            let goes_on = output.is_none()
                && core.budget().has_remaining()
                && (core.waiters().must_step()
                    || core.poll(&mut self.operation)
                    || core.on_lull(Duration::ZERO));
            if !goes_on {
                break output;
            }
        };
        self.end_wait(core, waiter, output.is_some());
        engine.state.resign(waiter);
        endpoint.unlock(engine);
        self.end_span(endpoint);
        output
    }

    /// The body of every [`SlowPath`].
    #[inline(always)]
    pub fn poll_slow(&mut self, endpoint: &Endpoint, cx: &mut Context<'_>) -> Poll<O::Output> {
        if endpoint.is_traced()
            && let Some(output) = self.start_traced(endpoint)
        {
            return Poll::Ready(output);
        }
        // A task that has used up tokio's budget still posts, since the first poll fixes the order.
        let task_budget = coop::poll_proceed(cx);
        let (mut copied, mut cpu_yields, mut is_unposted) =
            (0, 0, matches!(self.state, OpState::New));
        let poll = loop {
            match self.poll_locked(
                endpoint,
                cx.waker(),
                task_budget.is_ready(),
                (&mut copied, &mut is_unposted),
            ) {
                PollOutcome::Done(output) => break Poll::Ready(output),
                PollOutcome::Park => break Poll::Pending,
                PollOutcome::Continue => continue,
                PollOutcome::YieldCpu => {
                    cpu_yields += 1;
                    // The siblings of a future that spins have already waited for that.
                    if let Some(time) = yield_cpu() {
                        endpoint.lock().policy.back_off(time);
                    } else if cpu_yields < O::CPU_YIELDS_PER_POLL
                        && self.wait != WaitPhase::Spinning
                    {
                        continue;
                    }
                }
                // tokio has already arranged the next poll.
                PollOutcome::Yield if task_budget.is_pending() => break Poll::Pending,
                PollOutcome::Yield => {}
            }
            yield_now(cx);
            break Poll::Pending;
        };
        // A future that must wait is charged too, or each of its siblings in a `join!` could copy as much again.
        if let Poll::Ready(task_budget) = task_budget
            && (poll.is_ready() || copied >= COPIED_PER_UNIT)
            && !(is_unposted && self.operation.has_waited() && try_charge(copied))
        {
            task_budget.made_progress();
            charge_for_copying(copied);
        }
        if poll.is_ready() {
            self.end_span(endpoint);
        }
        poll
    }

    /// One critical section. It adds to `copied`, and clears `is_unposted` if it posts the operation.
    #[inline(always)]
    fn poll_locked(
        &mut self,
        endpoint: &Endpoint,
        waker: &Waker,
        has_task_budget: bool,
        (copied, is_unposted): (&mut usize, &mut bool),
    ) -> PollOutcome<O::Output> {
        let mut parked = None;
        let mut engine = endpoint.lock();
        engine.core.reset_budget();
        let outcome = if let OpState::New = self.state
            && has_task_budget
            && let Some(output) = engine.attempt(endpoint, &mut self.operation)
        {
            self.state = OpState::Finished;
            PollOutcome::Done(output)
        } else {
            *is_unposted = false;
            let waiter = self.post(&mut engine.core);
            parked = engine.core.waiters().enter(waiter);
            let outcome = match has_task_budget {
                true => engine.drive(
                    endpoint,
                    (&mut self.operation, waiter),
                    &mut self.wait,
                    parked.is_some(),
                ),
                false => PollOutcome::Yield,
            };
            if let PollOutcome::Done(_) = outcome {
                engine.state.resign(waiter);
                self.end_wait(&mut engine.core, waiter, true);
            } else if let PollOutcome::Park = outcome {
                let same = parked.take_if(|parked| parked.will_wake(waker));
                engine.core.waiters().park(waiter, same.unwrap_or_else(|| waker.clone()));
            }
            outcome
        };
        *copied += engine.core.budget().spent();
        let may_need_task = matches!(outcome, PollOutcome::Park) || engine.core.may_need_task();
        endpoint.unlock(engine);
        drop(parked);
        if may_need_task {
            endpoint.keep_running();
        }
        outcome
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
    fn end_wait(&mut self, core: &mut Core, waiter: WaiterId, has_output: bool) {
        self.wait = WaitPhase::New;
        if has_output && !self.operation.stays_posted() {
            core.waiters().remove(waiter);
            self.state = OpState::Finished;
        } else {
            core.waiters().end_wait(waiter);
        }
    }
}

impl<E: Deref<Target = Endpoint>, O: SlowPath> Future for OpFutureOn<E, O> {
    type Output = O::Output;

    // A debug build has one copy for each operation, and not one for each `await`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<O::Output> {
        let Self { progress, endpoint } = self.get_mut();
        progress.poll(endpoint, cx)
    }
}

impl<E: Deref<Target = Endpoint>, O: Operation> Deref for OpFutureOn<E, O> {
    type Target = OpProgress<O>;

    #[inline(always)]
    fn deref(&self) -> &OpProgress<O> {
        &self.progress
    }
}

impl<E: Deref<Target = Endpoint>, O: Operation> DerefMut for OpFutureOn<E, O> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut OpProgress<O> {
        &mut self.progress
    }
}

// Nothing points into it: the core holds only ids.
impl<E: Deref<Target = Endpoint>, O: Operation> Unpin for OpFutureOn<E, O> {}

impl<E: Deref<Target = Endpoint>, O: Operation> Drop for OpFutureOn<E, O> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cancel();
    }
}
