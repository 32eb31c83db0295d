//! An endpoint: the state of one rank, listener or client, under one lock.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use telpher_memory::{ForkGuard, page_in};
use tokio::sync::SetOnce;

use super::engine::Engine;
use super::home::Home;
use super::lock::{Guard, Lock};
use super::task::EndpointTask;
use super::trace::TraceWriter;
use super::wait_policy::WaitPolicy;
use super::{Boxed, EndpointHold, exit, watchdog};
use crate::peer::PeerId;
use crate::protocol::{Core, Notice, OpRef};
use crate::warning::{Throttle, warn};
use crate::{Error, Result};

pub(crate) struct Endpoint {
    pub(super) engine: Lock<Engine>,
    /// A future or the endpoint's task has polled since the progress task last asked.
    pub(super) has_polled: AtomicBool,
    /// The result of closing, once everything has been freed.
    pub(super) closed: SetOnce<Result<()>>,
    /// Each future that waits for that, and will report it, holds a clone.
    closers: Arc<()>,
    /// Its runtime has shut down, and a thread is closing it instead.
    pub(super) is_left_to_thread: AtomicBool,
    pub(super) fork_guard: ForkGuard,
    pub(super) home: Home,
    /// Its peers are all in this process, so it keeps to tokio's clock, which a simulation may have paused.
    pub(super) is_in_process: bool,
    /// It is a listener or a client, which may [hold frames back](super::cork).
    pub(super) is_service: bool,
    pub(super) this: Weak<Self>,
    losses: Mutex<Throttle>,
    /// Called with each rank that this one sees leave, before any future is woken for that.
    pub on_departure: OnceLock<fn(PeerId)>,
    /// Called with the ranks that a `shrink` has left out.
    pub on_shrink: OnceLock<fn(Vec<u32>)>,
    pub(super) trace: OnceLock<TraceWriter>,
}

impl Endpoint {
    /// Starts the endpoint's task on the current runtime.
    pub fn start(
        core: Core,
        policy: WaitPolicy,
        hang_report: Option<Duration>,
    ) -> Result<Arc<Self>> {
        let home = Home::current()?;
        let is_in_process = core.transports().iter().all(|it| it.descriptor().is_none());
        let (contenders, is_service) = (core.budget().contenders(), core.is_service());
        let endpoint = Arc::new_cyclic(|this| Self {
            engine: Lock::new(Engine::new(core, policy, is_in_process), contenders),
            has_polled: AtomicBool::new(false),
            closed: SetOnce::new(),
            closers: Arc::default(),
            is_left_to_thread: AtomicBool::new(false),
            fork_guard: ForkGuard::new(),
            home,
            is_in_process,
            is_service,
            this: this.clone(),
            losses: Mutex::default(),
            on_departure: OnceLock::new(),
            on_shrink: OnceLock::new(),
            trace: OnceLock::new(),
        });
        EndpointTask::start(endpoint.clone())?;
        exit::register(&endpoint);
        #[cfg(feature = "metrics")]
        super::metrics::start(&endpoint);
        if let Some(timeout) = hang_report {
            let this = endpoint.this.clone();
            endpoint.spawn_side_task(move || Box::pin(watchdog::watch(this.upgrade(), timeout)));
        }
        Ok(endpoint)
    }

    pub fn set_wait_policy(&self, policy: WaitPolicy) {
        self.lock().policy = policy;
    }

    /// Runs `action` on the core, and then does whatever that has made necessary.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut Core) -> R) -> R {
        let mut engine = self.lock();
        engine.core.reset_budget();
        let result = action(&mut engine.core);
        self.unlock(engine);
        result
    }

    /// As [`with`](Self::with), for the fast paths that are inlined into users' code. `action` must not poll, park or end
    /// a future, nor leave anything that needs polling.
    #[inline(always)]
    pub fn with_quiet<R>(&self, action: impl FnOnce(&mut Core) -> R) -> R {
        let mut engine = self.lock();
        engine.core.reset_budget();
        let result = action(&mut engine.core);
        self.unlock_quiet(engine, true);
        result
    }

    pub fn is_forked_child(&self) -> bool {
        self.fork_guard.is_forked_child()
    }

    /// As [`with`](Self::with), for a destructor. In a forked child it does nothing: the rank is the
    /// parent's, and the thread that held the lock is not there to release it.
    pub fn with_unless_forked(&self, action: impl FnOnce(&mut Core)) {
        if !self.fork_guard.is_forked_child() {
            self.with(action);
        }
    }

    /// Polls until `find` finds something, there are no more events, or the work budget runs out. It never waits.
    pub fn poll_for<R>(&self, mut find: impl FnMut(&mut Core) -> Option<R>) -> Option<R> {
        let mut engine = self.lock();
        engine.begin_try(self);
        let core = &mut engine.core;
        let mut found = find(core);
        while found.is_none() && core.budget().has_remaining() && core.poll(&mut ()) {
            found = find(core);
        }
        if found.is_none() {
            core.on_lull(Duration::ZERO);
        }
        self.unlock(engine);
        found
    }

    /// Does what there is to do, within the work budget. Returns whether there was anything.
    pub fn run(&self) -> bool {
        let mut engine = self.lock();
        engine.core.reset_budget();
        let any = engine.run();
        self.unlock(engine);
        any
    }

    /// Closes, and waits until every link has ended and everything has been freed.
    pub fn close(&self) -> Boxed<'_, Result<()>> {
        Box::pin(async {
            let _closer = self.closers.clone();
            self.begin_close(true);
            self.closed.wait().await.clone()
        })
    }

    /// Closes an endpoint that has no handles left. After a panic, peers are to take it for dead.
    pub fn close_in_background(&self) {
        EndpointHold::drop_spare();
        if self.fork_guard.is_forked_child() || self.closed.initialized() {
            return;
        } else if self.is_unwinding() {
            self.with(|core| core.abort(&Error::Closed));
        }
        self.begin_close(false);
    }

    /// Ends whatever has not closed, frees everything, and warns of what is lost unless a future will report that.
    pub(super) fn finish(&self) {
        let mut engine = self.lock();
        if std::mem::replace(&mut engine.has_finished, true) {
            return;
        }
        engine.core.reset_budget();
        engine.core.abort(&Error::RuntimeShutDown);
        let result = engine.core.finish_close();
        engine.wake_task();
        #[cfg(feature = "metrics")]
        let report = super::metrics::Report::new(&mut engine);
        self.unlock(engine);
        #[cfg(feature = "metrics")]
        if !exit::is_exiting() {
            report.send();
        }
        self.write_trace(true);
        if let (Err(error), 1) = (&result, Arc::strong_count(&self.closers)) {
            warn(format_args!("{error}"));
        }
        let unreported =
            self.losses.lock().unwrap_or_else(PoisonError::into_inner).take_unreported();
        if unreported > 0 {
            warn(format_args!("messages were lost with {unreported} more client(s)"));
        }
        if !exit::is_exiting() {
            // Nothing else sets it.
            _ = self.closed.set(result);
        }
    }

    fn begin_close(&self, is_awaited: bool) {
        self.keep_running();
        let mut engine = self.lock();
        if engine.core.expects_connections() {
            // This rank may be the only one that can tell the others how its neighbours have ended.
            engine.core.reset_budget();
            engine.service();
            engine.run();
        }
        engine.core.reset_budget();
        engine.core.close(&Error::Closed);
        // This is not left to the task, since the process may exit before that is next polled.
        engine.core.work();
        engine.core.advance_close();
        if !is_awaited {
            engine.core.linger();
        }
        engine.wake_task();
        self.unlock(engine);
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, Engine> {
        self.engine.lock()
    }

    /// [Ends](Engine::end_section) a critical section.
    #[inline(always)]
    pub(super) fn unlock<'a>(&'a self, mut engine: Guard<'a, Engine>) {
        engine.end_section();
        if engine.core.has_effects() {
            return self.run_effects(engine);
        }
        engine.release();
    }

    /// As [`unlock`](Self::unlock), but [quicker](Engine::end_quiet_section) if the section `may_be_quiet`.
    #[inline(always)]
    pub(super) fn unlock_quiet<'a>(&'a self, mut engine: Guard<'a, Engine>, may_be_quiet: bool) {
        if !(may_be_quiet && engine.end_quiet_section()) {
            return self.unlock_out_of_line(engine);
        }
        engine.release();
    }

    #[inline(never)]
    fn unlock_out_of_line<'a>(&'a self, engine: Guard<'a, Engine>) {
        self.unlock(engine);
    }

    /// Releases the lock first: wakers, subscribers and allocators are other people's code, and may come back for it.
    #[inline(never)]
    pub(super) fn run_effects<'a>(&'a self, mut engine: Guard<'a, Engine>) {
        let mut has_pinned = false;
        loop {
            let (wakers, effects) = (engine.core.waiters().take_due(), engine.core.take_effects());
            let has_more = engine.core.has_effects();
            drop(engine);
            for notice in effects.notices() {
                if let (&Notice::Departure(peer), Some(tell)) = (notice, self.on_departure.get()) {
                    tell(peer);
                }
            }
            if !exit::is_exiting() {
                wakers.into_iter().for_each(Waker::wake);
            }
            let notices = effects.free().into_iter();
            let pinned: Vec<_> = notices.filter_map(|notice| self.act_on(notice)).collect();
            if !has_more && pinned.is_empty() {
                return;
            }
            engine = self.lock();
            if !pinned.is_empty() {
                engine.core.reset_budget();
                // Each send that leaves has the next one pinned. This caller must not be held for a whole queue.
                if std::mem::replace(&mut has_pinned, true) {
                    engine.core.stop_pinning();
                }
                pinned.into_iter().for_each(|op| engine.core.on_pinned(op));
                engine.end_section();
            }
        }
    }

    /// Returns the operation whose memory it has pinned, if any.
    fn act_on(&self, notice: Notice) -> Option<OpRef> {
        match notice {
            Notice::Warning(warning) => warn(format_args!("{warning}")),
            Notice::Loss(loss) => {
                let mut losses = self.losses.lock().unwrap_or_else(PoisonError::into_inner);
                let warning = losses.admit(loss, Instant::now());
                drop(losses);
                warning.inspect(|warning| warn(format_args!("{warning}")));
            }
            Notice::Event(emit) => emit(),
            Notice::Departure(_) => {}
            Notice::Pin(pinning, op) => {
                pinning.run();
                return Some(op);
            }
            Notice::PageIn(addresses, waiting) if !exit::is_exiting() => {
                let this = self.this.clone();
                self.home.first.spawn_blocking(move || {
                    addresses.into_iter().for_each(page_in);
                    this.upgrade().inspect(|this| this.with(|core| core.on_paged_in(waiting)));
                });
            }
            Notice::PageIn(_, waiting) => self.with(|core| core.on_paged_in(waiting)),
        }
        None
    }
}
