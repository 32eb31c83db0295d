//! Serving a rank's windows, and making its links, while the program computes.
//!
//! A rank's *deputy* is a task on the process's service thread. It is on duty while the rank has a window
//! or a region, or a link is being made. While the rank's futures or its own task take events, it then only looks in on
//! a timer. Once a whole tick has gone without, it does that task's work, and then sleeps on the
//! descriptors with no timer. Whoever next takes a turn with the core wakes it, since that turn may leave
//! the transports unarmed or work undone.
//!
//! Off duty it sleeps on the transports' listeners alone, and costs traffic nothing. It ends once nobody
//! is left who could call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep as Timer};

use super::endpoint::{Endpoint, Engine, Sleep};
use super::service_thread::ServiceThread;
use super::task::{STANDBY, run, watch_transports};
use super::yield_now;
use crate::Result;
use crate::protocol::Core;
use crate::transport::watch::Watch;

struct Deputy {
    endpoint: Arc<Endpoint>,
    listeners: Vec<(usize, Watch)>,
    /// From when it first takes charge until it goes off duty, since they wake its thread.
    descriptors: Option<Vec<(usize, Watch)>>,
    timer: Pin<Box<Timer>>,
    state: State,
    _thread: Arc<ServiceThread>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    OffDuty,
    Standby,
    /// It has found the rank unattended, and nobody has taken a turn since.
    InCharge,
}

impl Endpoint {
    /// Sees to it that the rank has a deputy for as long as it has windows or may be called. Ranks
    /// within one process need none: they are all served by the runtime that made them.
    pub fn start_progress_thread(self: &Arc<Self>) -> Result<()> {
        self.with(Core::alert_linking);
        let needs_one = |engine: &Engine| {
            !engine.has_deputy && engine.core.transports.iter().any(|t| t.descriptor().is_some())
        };
        if !needs_one(&self.lock()) {
            return Ok(());
        }
        let thread = ServiceThread::get()?;
        let runtime = thread.runtime.clone();
        let _context = runtime.enter();
        let mut engine = self.lock();
        if needs_one(&engine) {
            runtime.spawn(Deputy {
                endpoint: self.clone(),
                listeners: watch_transports(&engine.core, |t| t.listener())?,
                descriptors: None,
                timer: Box::pin(tokio::time::sleep(STANDBY)),
                state: State::OffDuty,
                _thread: thread,
            });
            engine.has_deputy = true;
        }
        Ok(())
    }
}

#[cfg(feature = "test-hooks")]
impl Endpoint {
    pub fn disable_progress_thread(&self) {
        self.lock().has_deputy = true;
    }
}

impl Deputy {
    /// Has it polled again in a tick's time.
    fn stand_by(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.state = State::Standby;
        self.timer.as_mut().reset(Instant::now() + STANDBY);
        if self.timer.as_mut().poll(cx).is_ready() {
            yield_now(cx);
        }
        Poll::Pending
    }

    /// Does what the rank's task would. Returns whether there may be more.
    fn serve(&mut self, engine: &mut Engine, cx: &mut Context<'_>) -> bool {
        if self.descriptors.is_none() {
            self.descriptors = watch_transports(&engine.core, |t| t.descriptor()).ok();
        }
        let has_more = match &self.descriptors {
            Some(descriptors) => service(descriptors, engine, cx),
            None => {
                engine.service();
                false
            }
        };
        if matches!(engine.task, Sleep::Armed(_)) {
            return false;
        }
        engine.wake_task();
        engine.core.refuel();
        run(&mut engine.core);
        engine.core.arm(cx.waker());
        run(&mut engine.core) || has_more
    }
}

/// Lets the transports attend to those of `descriptors` that are readable. Returns whether there is more.
fn service(descriptors: &[(usize, Watch)], engine: &mut Engine, cx: &mut Context<'_>) -> bool {
    let mut has_more = false;
    for (index, descriptor) in descriptors {
        has_more |= descriptor.poll(cx, || {
            // A task that has armed the transports relies on that, so it is told if they are touched.
            engine.wake_task();
            engine.core.service(*index)
        });
    }
    has_more
}

fn is_needed(core: &Core) -> bool {
    core.has_parts() || core.is_linking()
}

impl Future for Deputy {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if this.state == State::Standby && this.timer.as_mut().poll(cx).is_pending() {
            return Poll::Pending;
        }
        let endpoint = this.endpoint.clone();
        let Some(mut engine) = endpoint.try_lock() else { return this.stand_by(cx) };
        let was_woken_by_turn = engine.deputy.take().is_none() && this.state == State::InCharge;
        engine.core.alarms.linking = None;
        let has_calls = !is_needed(&engine.core) && service(&this.listeners, &mut engine, cx);

        let poll = if !has_calls && !is_needed(&engine.core) {
            (this.state, this.descriptors) = (State::OffDuty, None);
            engine.has_deputy = engine.core.may_need_deputy();
            engine.core.alarms.linking = engine.has_deputy.then(|| cx.waker().clone());
            if engine.has_deputy { Poll::Pending } else { Poll::Ready(()) }
        } else if engine.attendance.take_for_deputy()
            || was_woken_by_turn
            || this.state == State::OffDuty
        {
            this.stand_by(cx)
        } else {
            // It looks again if that has left it nothing to do, to go off duty.
            if this.serve(&mut engine, cx) || !is_needed(&engine.core) {
                yield_now(cx);
            }
            if this.descriptors.is_some() {
                (this.state, engine.deputy) = (State::InCharge, Some(cx.waker().clone()));
                Poll::Pending
            } else {
                // With no descriptor to spare, it has only the timer to go by.
                this.stand_by(cx)
            }
        };
        endpoint.unlock_for_deputy(engine);
        poll
    }
}
