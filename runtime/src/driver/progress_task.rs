//! Serving an endpoint's windows, and making its links, while the program computes.
//!
//! The *progress task* runs on the process's progress thread. It is needed while the endpoint has a window or a
//! region, or a link is being made. While futures or the endpoint's own task poll, it only checks on them once a
//! millisecond. Once a whole millisecond has gone by without a poll, it does that task's work, and then sleeps on the
//! descriptors.
//!
//! While it is not needed it sleeps on the transports' listeners alone, and so costs traffic nothing. It ends once no
//! peer is left that could connect.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep};

use super::endpoint::{Endpoint, Engine};
use super::progress_thread::ProgressThread;
use super::task::{Descriptors, STANDBY, run};
use super::yield_now;
use crate::Result;
use crate::protocol::Alarm;

struct ProgressTask {
    endpoint: Arc<Endpoint>,
    listeners: Descriptors,
    /// They wake its thread for all traffic, so it watches them only from when it takes over until it is not needed.
    descriptors: Option<Descriptors>,
    timer: Pin<Box<Sleep>>,
    sleep: SleepsOn,
    _thread: Arc<ProgressThread>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SleepsOn {
    Listeners,
    Timer,
    Descriptors,
}

impl Endpoint {
    /// Makes sure that there is a progress task for as long as the endpoint has windows, or peers may connect. Ranks
    /// within one process need none: they are all served by the runtime that made them.
    pub fn start_progress_thread(self: &Arc<Self>) -> Result<()> {
        self.with(|core| core.waiters().raise(Alarm::Connecting));
        let needs_one = |engine: &Engine| {
            !engine.state.has_progress_task()
                && engine.core.transports().iter().any(|it| it.descriptor().is_some())
        };
        if !needs_one(&self.lock()) {
            return Ok(());
        }
        let thread = ProgressThread::get()?;
        let runtime = thread.runtime.clone();
        let _context = runtime.enter();
        let mut engine = self.lock();
        if needs_one(&engine) {
            runtime.spawn(ProgressTask {
                endpoint: self.clone(),
                listeners: Descriptors::watch(&engine.core, |transport| transport.listener())?,
                descriptors: None,
                timer: Box::pin(tokio::time::sleep(STANDBY)),
                sleep: SleepsOn::Listeners,
                _thread: thread,
            });
            engine.state.set_has_progress_task(true);
        }
        Ok(())
    }

    #[cfg(feature = "test-hooks")]
    pub fn disable_progress_thread(&self) {
        self.lock().state.set_has_progress_task(true);
    }
}

impl Future for ProgressTask {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if this.sleep == SleepsOn::Timer && this.timer.as_mut().poll(cx).is_pending() {
            return Poll::Pending;
        }
        let endpoint = this.endpoint.clone();
        let Some(mut engine) = endpoint.try_lock() else { return this.stand_by(cx) };
        let was_disarmed =
            engine.state.disarm_progress_task().is_none() && this.sleep == SleepsOn::Descriptors;
        *engine.core.waiters().alarm(Alarm::Connecting) = None;
        let is_accepting =
            !engine.core.needs_progress_thread() && service(&this.listeners, &mut engine, cx);
        let poll = if !is_accepting && !engine.core.needs_progress_thread() {
            (this.sleep, this.descriptors) = (SleepsOn::Listeners, None);
            let stays = engine.core.may_need_progress_thread();
            engine.state.set_has_progress_task(stays);
            *engine.core.waiters().alarm(Alarm::Connecting) = stays.then(|| cx.waker().clone());
            if stays { Poll::Pending } else { Poll::Ready(()) }
        } else if engine.state.take_has_anyone_polled()
            || was_disarmed
            || this.sleep == SleepsOn::Listeners
        {
            this.stand_by(cx)
        } else {
            // If that has left it unneeded, it runs once more to go back to the listeners.
            if this.take_over(&mut engine, cx) || !engine.core.needs_progress_thread() {
                yield_now(cx);
            }
            if this.descriptors.is_some() {
                this.sleep = SleepsOn::Descriptors;
                engine.state.arm_progress_task(cx.waker().clone());
                Poll::Pending
            } else {
                // The process has run out of descriptors, which leaves only the timer.
                this.stand_by(cx)
            }
        };
        // `unlock` would wake this very task.
        endpoint.run_effects(engine);
        poll
    }
}

impl ProgressTask {
    fn stand_by(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.sleep = SleepsOn::Timer;
        self.timer.as_mut().reset(Instant::now() + STANDBY);
        if self.timer.as_mut().poll(cx).is_ready() {
            yield_now(cx);
        }
        Poll::Pending
    }

    /// Does what the endpoint's task would. Returns whether there may be more.
    fn take_over(&mut self, engine: &mut Engine, cx: &mut Context<'_>) -> bool {
        if self.descriptors.is_none() {
            self.descriptors =
                Descriptors::watch(&engine.core, |transport| transport.descriptor()).ok();
        }
        let has_more = match &self.descriptors {
            Some(descriptors) => service(descriptors, engine, cx),
            None => {
                engine.service();
                false
            }
        };
        if engine.state.is_task_armed() {
            return false;
        }
        engine.wake_task();
        engine.core.reset_budget();
        run(&mut engine.core);
        engine.core.arm(cx.waker());
        run(&mut engine.core) || has_more
    }
}

/// Lets the transports attend to those of `descriptors` that are readable. Returns whether there is more.
fn service(descriptors: &Descriptors, engine: &mut Engine, cx: &mut Context<'_>) -> bool {
    descriptors.poll(cx, |transport| {
        // This may disarm the transports, and an armed task relies on them.
        engine.wake_task();
        engine.core.service(transport)
    })
}
