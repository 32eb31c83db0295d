//! One rank's state, under one lock.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use telpher_memory::ForkGuard;
use tokio::sync::SetOnce;

use super::home::Home;
use super::task::{Task, run};
use super::wait_policy::WaitPolicy;
use super::{Boxed, exit, watchdog};
use crate::peer::PeerId;
use crate::protocol::{Core, Notice, TICK, WaiterId};
use crate::warning::{Throttle, warn};
use crate::{Error, Result};

/// Makes the system calls of [`Endpoint::look`] a small part of its cost.
const LOOKS_PER_SERVICE: u32 = 256;

pub(crate) struct Endpoint {
    engine: Mutex<Engine>,
    /// Tells a future that spins with the lock that someone wants it.
    contended: AtomicBool,
    /// The result of closing, once everything has been freed.
    pub(super) closed: SetOnce<Result<()>>,
    /// The futures that wait for that, and will report it.
    closers: AtomicUsize,
    /// Its runtime has shut down, and some thread is seeing it through closing.
    pub(super) is_left_to_thread: AtomicBool,
    pub(super) fork_guard: ForkGuard,
    pub(super) home: Home,
    pub(super) this: Weak<Self>,
    losses: Mutex<Throttle>,
    /// Called with each rank that this one sees leave, before any future hears of that.
    pub on_departure: OnceLock<fn(PeerId)>,
}

pub(super) struct Engine {
    pub core: Core,
    pub pace: WaitPolicy,
    /// Its runtime is the multi-thread one.
    pub has_workers: bool,
    pub poller: Option<WaiterId>,
    pub attendance: Attendance,
    pub has_deputy: bool,
    /// The deputy, while it sleeps with no timer.
    pub deputy: Option<Waker>,
    /// The last poller gave up after the whole spin time, so the task need not spin too.
    pub has_spun: bool,
    pub task: Sleep,
    looks: u32,
    next_tick: Option<Instant>,
    /// Its peers are all in this process, so it keeps to tokio's clock, which a simulation may have paused.
    pub is_in_process: bool,
    /// Its task is now the one on the service thread.
    pub has_moved: bool,
    has_finished: bool,
}

/// Whether anyone has looked for events since the task, and since the deputy, last asked.
#[derive(Default)]
pub(super) struct Attendance {
    for_task: bool,
    for_deputy: bool,
}

impl Attendance {
    /// Notes that a future has looked.
    #[inline]
    pub fn note_future(&mut self) {
        (self.for_task, self.for_deputy) = (true, true);
    }

    pub fn note_task(&mut self) {
        self.for_deputy = true;
    }

    pub fn take_for_task(&mut self) -> bool {
        std::mem::take(&mut self.for_task)
    }

    pub fn take_for_deputy(&mut self) -> bool {
        std::mem::take(&mut self.for_deputy)
    }
}

/// How the endpoint's task is asleep.
pub(super) enum Sleep {
    /// It will be polled without being woken.
    Awake,
    Standby(Waker),
    Armed(Waker),
}

impl Engine {
    pub fn wake_task(&mut self) {
        if let Sleep::Standby(waker) | Sleep::Armed(waker) =
            std::mem::replace(&mut self.task, Sleep::Awake)
        {
            self.core.waiters.due.push_back(waker);
        }
    }

    /// Gives the core a tick if one is due. Returns when the next is, if it needs another.
    pub fn tick_if_due(&mut self) -> Option<Instant> {
        if self.next_tick.is_none() && !self.core.needs_ticks() {
            return None;
        }
        let now =
            if self.is_in_process { tokio::time::Instant::now().into() } else { Instant::now() };
        if self.next_tick.take_if(|due| *due <= now).is_some() {
            self.core.tick();
        }
        // Another runtime's clock may have set the last.
        let next = self.next_tick.map_or(now + TICK, |due| due.min(now + TICK));
        self.next_tick = self.core.needs_ticks().then_some(next);
        self.next_tick
    }

    /// Attends to the descriptors out of turn.
    pub fn service(&mut self) {
        self.core.service_all();
        // That may have used up the task's wake-up.
        self.wake_task();
    }

    #[inline]
    fn needs_task(&self) -> bool {
        match self.task {
            Sleep::Awake => false,
            Sleep::Standby(_) => {
                self.poller.is_none() && (self.core.needs_events() || self.core.has_work())
            }
            Sleep::Armed(_) => self.core.has_outgrown_arming(),
        }
    }
}

impl Endpoint {
    /// Starts the endpoint's task on the current runtime.
    pub fn start(core: Core, pace: WaitPolicy, hang_report: Option<Duration>) -> Result<Arc<Self>> {
        let home = Home::current()?;
        let is_in_process = core.transports.iter().all(|it| it.descriptor().is_none());
        let engine = Engine {
            core,
            pace,
            has_workers: home.has_workers,
            poller: None,
            attendance: Attendance::default(),
            has_deputy: false,
            deputy: None,
            has_spun: true,
            task: Sleep::Awake,
            looks: 0,
            next_tick: None,
            is_in_process,
            has_moved: false,
            has_finished: false,
        };
        let endpoint = Arc::new_cyclic(|this| Self {
            engine: Mutex::new(engine),
            contended: AtomicBool::new(false),
            closed: SetOnce::new(),
            closers: AtomicUsize::new(0),
            is_left_to_thread: AtomicBool::new(false),
            fork_guard: ForkGuard::new(),
            home,
            this: this.clone(),
            losses: Mutex::default(),
            on_departure: OnceLock::new(),
        });
        Task::start(endpoint.clone())?;
        exit::register(&endpoint);
        if let Some(patience) = hang_report {
            let this = endpoint.this.clone();
            endpoint.spawn_helper(move || Box::pin(watchdog::watch(this.upgrade(), patience)));
        }
        Ok(endpoint)
    }

    pub fn set_wait_policy(&self, pace: WaitPolicy) {
        self.lock().pace = pace;
    }

    /// Runs `action` on the core, and then does whatever that has made necessary.
    #[inline(always)]
    pub fn with<R>(&self, action: impl FnOnce(&mut Core) -> R) -> R {
        let mut engine = self.lock();
        engine.core.refuel();
        let result = action(&mut engine.core);
        self.unlock(engine);
        result
    }

    /// As [`with`](Self::with), for a destructor. In a forked child it does nothing: the rank is the
    /// parent's, and the thread that held the lock is not there to release it.
    pub fn tidy(&self, action: impl FnOnce(&mut Core)) {
        if !self.fork_guard.is_forked_child() {
            self.with(action);
        }
    }

    /// Takes events until `find` finds something, or there are none, or for one turn. It never waits.
    ///
    /// It also looks at the descriptors now and then, so that a loop that never awaits still learns
    /// of a dead peer.
    pub fn look<R>(&self, mut find: impl FnMut(&mut Core) -> Option<R>) -> Option<R> {
        let mut engine = self.lock();
        engine.attendance.note_future();
        engine.looks = engine.looks.wrapping_add(1);
        engine.core.refuel();
        if engine.looks.is_multiple_of(LOOKS_PER_SERVICE) {
            engine.service();
            engine.tick_if_due();
        }
        let core = &mut engine.core;
        let mut found = find(core);
        while found.is_none() && core.has_fuel() && core.drain(&mut ()) {
            found = find(core);
        }
        self.unlock(engine);
        found
    }

    /// Does what there is to do, for one turn at most. Returns whether there was anything.
    pub fn run(&self) -> bool {
        self.with(run)
    }

    /// Closes, and waits until every link has ended and everything has been freed.
    pub fn close(&self) -> Boxed<'_, Result<()>> {
        struct Closer<'a>(&'a AtomicUsize);

        impl Drop for Closer<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }

        Box::pin(async {
            self.closers.fetch_add(1, Ordering::Relaxed);
            let _closer = Closer(&self.closers);
            self.begin_close(true);
            self.closed.wait().await.clone()
        })
    }

    /// Closes an endpoint that has no handles left. After a panic, peers are to take it for dead.
    pub fn let_go(&self) {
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
        engine.core.refuel();
        engine.core.abort(&Error::RuntimeShutDown);
        let result = engine.core.finish_close();
        engine.wake_task();
        self.unlock(engine);
        if let (Err(error), 0) = (&result, self.closers.load(Ordering::Relaxed)) {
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
        if engine.core.expects_calls() {
            // This rank may be the only one that can tell the others how its neighbours have ended.
            engine.core.refuel();
            engine.service();
            run(&mut engine.core);
        }
        engine.core.refuel();
        engine.core.close(&Error::Closed);
        // Here and now, since the process may exit before the task is next polled.
        engine.core.work();
        engine.core.advance_close();
        if !is_awaited {
            engine.core.linger_all();
        }
        engine.wake_task();
        self.unlock(engine);
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.try_lock().unwrap_or_else(|| self.wait_for_lock())
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, Engine>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, Engine> {
        self.contended.store(true, Ordering::Relaxed);
        let engine = self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        self.contended.store(false, Ordering::Relaxed);
        engine
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.contended.load(Ordering::Relaxed)
    }

    /// Ends a turn: sends what it has queued, and sees to it that someone drives the rest.
    #[inline(always)]
    pub(super) fn unlock<'a>(&'a self, mut engine: MutexGuard<'a, Engine>) {
        engine.core.work();
        engine.core.waiters.leave();
        if engine.needs_task() {
            engine.wake_task();
        }
        if engine.deputy.is_some() {
            let deputy = engine.deputy.take();
            engine.core.waiters.due.extend(deputy);
        }
        if engine.core.has_effects() {
            self.run_effects(engine);
        }
    }

    /// Ends a turn of the deputy, which does not wake itself.
    pub(super) fn unlock_for_deputy<'a>(&'a self, engine: MutexGuard<'a, Engine>) {
        self.run_effects(engine);
    }

    /// Wakers, subscribers and allocators are other people's code, and may come back for the lock.
    #[inline(never)]
    fn run_effects<'a>(&'a self, mut engine: MutexGuard<'a, Engine>) {
        loop {
            let effects = engine.core.take_effects();
            let has_more = engine.core.has_effects();
            drop(engine);
            for notice in &effects.notices {
                if let (&Notice::Departure(peer), Some(tell)) = (notice, self.on_departure.get()) {
                    tell(peer);
                }
            }
            if !exit::is_exiting() {
                effects.wakers.into_iter().for_each(Waker::wake);
            }
            effects.garbage.into_iter().for_each(|garbage| garbage.free());
            effects.notices.into_iter().for_each(|notice| self.give(notice));
            if !has_more {
                return;
            }
            engine = self.lock();
        }
    }

    fn give(&self, notice: Notice) {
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
        }
    }
}
