//! Who polls the transports: the driver's state machine.
//!
//! Three parties can, and each takes over when the one before it stops:
//!
//! 1. The *poller*, one waiting future, until it finishes or has spun for long enough. Other futures park at once, and
//!    the poller wakes them.
//! 2. The endpoint's task, when there is no poller, or the poller has missed a whole standby period. Otherwise the task
//!    [sleeps](TaskState).
//! 3. The progress task, when nobody has polled for such a period, and peers may be waiting.
//!
//! The timers are needed because a future can stop being polled without being dropped, and a runtime can stop running
//! its tasks while the program computes.

use std::mem::take;
use std::task::Waker;

use crate::protocol::WaiterId;

#[derive(Default)]
pub(super) struct PollState {
    poller: Option<WaiterId>,
    task: TaskState,
    has_progress_task: bool,
    /// Set while the progress task has the transports armed. Any other party's critical section may disarm them, and
    /// so must wake it.
    progress_waker: Option<Waker>,
    /// A future has polled since the task last asked.
    has_future_polled: bool,
    /// A future or the task has polled since the progress task last asked.
    has_anyone_polled: bool,
    /// The last poller gave up after spinning for the whole time, so the task need not spin too.
    has_spun: bool,
}

#[derive(Default)]
pub(super) enum TaskState {
    /// It will run again without being woken.
    #[default]
    Running,
    /// It sleeps on a timer. Futures are polling, so the transports are not armed, and peers pay for no wake-ups.
    Standby(Waker),
    /// It sleeps on the transports' descriptors. It has no timer, so nothing hides a lost wake-up.
    Armed(Waker),
}

/// What the endpoint's task is to do when it runs.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum TaskDuty {
    StandBy,
    Poll { has_future_polled: bool, has_spun: bool },
}

/// Futures.
impl PollState {
    #[inline]
    pub fn has_poller(&self) -> bool {
        self.poller.is_some()
    }

    #[inline]
    pub fn is_poller(&self, future: WaiterId) -> bool {
        self.poller == Some(future)
    }

    #[inline]
    pub fn on_future_poll(&mut self) {
        (self.has_future_polled, self.has_anyone_polled) = (true, true);
    }

    /// Makes `future` the poller if there is none. A future that `had_event` also displaces a poller that only waits,
    /// so that it takes its own data without an extra copy.
    #[inline]
    pub fn volunteer(&mut self, future: WaiterId, had_event: bool) {
        if had_event || self.poller.is_none() {
            self.poller = Some(future);
        }
    }

    /// For a future that has an output, or is cancelled.
    #[inline]
    pub fn resign(&mut self, future: WaiterId) {
        self.poller.take_if(|poller| *poller == future);
    }

    /// Whether no other future will poll once this one has parked.
    #[inline]
    pub fn is_last(&self, future: WaiterId) -> bool {
        self.poller.is_none_or(|poller| poller == future)
    }

    /// Leaves the polling to the task, as the last future parks.
    #[inline]
    pub fn give_up(&mut self) {
        (self.poller, self.has_spun) = (None, true);
    }
}

/// The endpoint's task.
impl PollState {
    pub fn new() -> Self {
        Self { has_spun: true, ..Self::default() }
    }

    /// Closing does not wait for a poller, whose operation has failed and which may never be polled again.
    pub fn on_task_run(&mut self, has_timer_fired: bool, is_closing: bool) -> TaskDuty {
        if self.has_poller() && !is_closing {
            if !has_timer_fired || take(&mut self.has_future_polled) {
                return TaskDuty::StandBy;
            }
            self.poller = None;
        }
        self.has_anyone_polled = true;
        TaskDuty::Poll {
            has_future_polled: take(&mut self.has_future_polled),
            has_spun: take(&mut self.has_spun),
        }
    }

    pub fn set_task(&mut self, state: TaskState) {
        self.task = state;
    }

    pub fn is_task_armed(&self) -> bool {
        matches!(self.task, TaskState::Armed(_))
    }

    /// Whether a critical section must wake the task as it ends. The core says whether it `needs_polling`, and
    /// whether it `needs_rearming`.
    #[inline]
    pub fn needs_task(
        &self,
        needs_polling: impl Fn() -> bool,
        needs_rearming: impl Fn() -> bool,
    ) -> bool {
        match self.task {
            TaskState::Running => false,
            TaskState::Standby(_) => !self.has_poller() && needs_polling(),
            TaskState::Armed(_) => needs_rearming(),
        }
    }

    /// Returns the task's waker, unless it is running.
    pub fn wake_task(&mut self) -> Option<Waker> {
        let (TaskState::Standby(waker) | TaskState::Armed(waker)) = take(&mut self.task) else {
            return None;
        };
        Some(waker)
    }
}

/// The progress task.
impl PollState {
    pub fn has_progress_task(&self) -> bool {
        self.has_progress_task
    }

    pub fn set_has_progress_task(&mut self, has_one: bool) {
        self.has_progress_task = has_one;
    }

    /// Whether anyone else has polled since the last call.
    pub fn take_has_anyone_polled(&mut self) -> bool {
        take(&mut self.has_anyone_polled)
    }

    pub fn arm_progress_task(&mut self, waker: Waker) {
        self.progress_waker = Some(waker);
    }

    /// Returns its waker, if it had armed the transports.
    #[inline]
    pub fn disarm_progress_task(&mut self) -> Option<Waker> {
        // Every critical section calls this, so the usual case stores nothing.
        self.progress_waker.as_ref()?;
        self.progress_waker.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Waiters;

    /// A state in which the first future is the poller, and has polled.
    fn polling() -> (PollState, [WaiterId; 2]) {
        let (mut state, mut waiters) = (PollState::new(), Waiters::default());
        let futures = [waiters.add(), waiters.add()];
        state.volunteer(futures[0], false);
        state.on_future_poll();
        (state, futures)
    }

    #[test]
    fn only_a_future_with_an_event_displaces_the_poller() {
        let (mut state, [first, second]) = polling();
        state.volunteer(second, false);
        state.resign(second);
        assert!(state.is_poller(first) && !state.is_last(second));
        state.volunteer(second, true);
        assert!(state.is_poller(second));
    }

    #[test]
    fn task_takes_over_from_a_poller_that_misses_a_whole_period() {
        let (mut state, _) = polling();
        assert_eq!(state.on_task_run(true, false), TaskDuty::StandBy);
        assert_eq!(state.on_task_run(false, false), TaskDuty::StandBy);
        assert_eq!(
            state.on_task_run(true, false),
            TaskDuty::Poll { has_future_polled: false, has_spun: true }
        );
        assert!(!state.has_poller());
    }

    #[test]
    fn poller_that_gives_up_wakes_the_task_and_spares_it_the_spin() {
        let (mut state, _) = polling();
        state.has_spun = false;
        state.set_task(TaskState::Standby(Waker::noop().clone()));
        assert!(!state.needs_task(|| true, || true));
        state.give_up();
        assert!(state.needs_task(|| true, || false) && state.wake_task().is_some());
        assert_eq!(
            state.on_task_run(false, false),
            TaskDuty::Poll { has_future_polled: true, has_spun: true }
        );
    }
}
