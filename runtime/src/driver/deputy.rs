//! Serving a rank's windows while the program computes.
//!
//! A rank that has a window has a *deputy*, a task on the process's service thread. While the rank's
//! futures or its own task take events, the deputy only looks in on a timer. Once a whole tick has gone
//! without, it does that task's work, and then sleeps on the descriptors with no timer. Whoever next
//! takes a turn with the core wakes it, since that turn may leave the transports unarmed or work undone.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep as Timer};

use super::endpoint::{Endpoint, Engine, Sleep};
use super::task::{STANDBY, run, watch_transports};
use super::yield_now;
use crate::transport::watch::Watch;
use crate::{Error, Result};

/// The one thread of this process on which deputies run. It ends with the last of them.
struct ServiceThread {
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl ServiceThread {
    fn get() -> io::Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<ServiceThread>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(thread) = running.upgrade() {
            return Ok(thread);
        }
        // The runtime is made there, since one that fails to move could not be dropped here.
        let ((stop, stopped), (ready, started)) = (oneshot::channel(), std::sync::mpsc::channel());
        std::thread::Builder::new().name("telpher".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    _ = ready.send(Ok(runtime.handle().clone()));
                    _ = runtime.block_on(stopped);
                }
                Err(error) => _ = ready.send(Err(error)),
            }
        })?;
        let runtime = started.recv().map_err(io::Error::other)??;
        let thread = Arc::new(Self { runtime, _stop: stop });
        *running = Arc::downgrade(&thread);
        Ok(thread)
    }
}

struct Deputy {
    endpoint: Arc<Endpoint>,
    descriptors: Vec<(usize, Watch)>,
    timer: Pin<Box<Timer>>,
    /// It has found the rank unattended, and nobody has taken a turn since.
    is_in_charge: bool,
    _thread: Arc<ServiceThread>,
}

impl Endpoint {
    /// Sees to it that the rank has a deputy for as long as it has windows. Ranks within one process
    /// need none: they are all served by the runtime that made them.
    pub fn appoint_deputy(self: &Arc<Self>) -> Result<()> {
        let needs_one = |engine: &Engine| {
            !engine.has_deputy && engine.core.transports.iter().any(|t| t.descriptor().is_some())
        };
        if !needs_one(&self.lock()) {
            return Ok(());
        }
        let thread =
            ServiceThread::get().map_err(|e| Error::system("start the service thread", e))?;
        let runtime = thread.runtime.clone();
        let _context = runtime.enter();
        let mut engine = self.lock();
        if needs_one(&engine) {
            let descriptors = watch_transports(&engine.core)?;
            let (endpoint, timer) = (self.clone(), Box::pin(tokio::time::sleep(STANDBY)));
            runtime.spawn(Deputy {
                endpoint,
                descriptors,
                timer,
                is_in_charge: false,
                _thread: thread,
            });
            engine.has_deputy = true;
        }
        Ok(())
    }
}

#[cfg(feature = "test-hooks")]
impl Endpoint {
    pub fn forgo_deputy(&self) {
        self.lock().has_deputy = true;
    }
}

impl Deputy {
    /// Has it polled again in a tick's time.
    fn stand_by(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.is_in_charge = false;
        self.timer.as_mut().reset(Instant::now() + STANDBY);
        if self.timer.as_mut().poll(cx).is_ready() {
            yield_now(cx);
        }
        Poll::Pending
    }

    /// Does what the rank's task would. Returns whether there may be more.
    fn serve(&self, engine: &mut Engine, cx: &mut Context<'_>) -> bool {
        // A task that has armed the transports relies on that, so it is told if they are touched.
        let mut has_more = false;
        for (index, descriptor) in &self.descriptors {
            has_more |= descriptor.poll(cx, || {
                engine.wake_task();
                engine.core.transports[*index].service()
            });
        }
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

impl Future for Deputy {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if !this.is_in_charge && this.timer.as_mut().poll(cx).is_pending() {
            return Poll::Pending;
        }
        let endpoint = this.endpoint.clone();
        let Some(mut engine) = endpoint.try_lock() else { return this.stand_by(cx) };
        if !engine.core.has_parts() {
            engine.has_deputy = false;
            return Poll::Ready(());
        }
        let was_woken_by_turn = this.is_in_charge && engine.deputy.take().is_none();
        if engine.attendance.take_for_deputy() || was_woken_by_turn {
            return this.stand_by(cx);
        }
        if this.serve(&mut engine, cx) {
            yield_now(cx);
        }
        this.is_in_charge = true;
        endpoint.unlock_for_deputy(engine, cx.waker().clone());
        Poll::Pending
    }
}
