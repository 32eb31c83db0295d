//! Running a future on a thread that has no runtime.
//!
//! tokio's `block_on` would add a third to the latency of a short message, and panics where this returns an error.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use tokio::runtime::{EnterGuard, Handle, RuntimeFlavor};
use tokio::task::coop;

use super::exit::{is_forked_child, set_owner};
use super::progress_thread::ProgressThread;
use crate::{Error, Result};

struct Parker {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

thread_local! {
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
    static PARKER: (Arc<Parker>, Waker) = {
        let parker = Arc::new(Parker { thread: thread::current(), is_woken: AtomicBool::new(false) });
        (parker.clone(), parker.into())
    };
}

/// Shows that this thread may block, and that futures find a runtime to start their tasks on.
pub(crate) struct Blocker {
    _runtime: Option<EnterGuard<'static>>,
}

impl Blocker {
    pub fn enter() -> Result<Self> {
        let refuse = |place| Err(Error::CannotBlock { place });
        let runtime = match Handle::try_current() {
            _ if is_forked_child() => return refuse("in a forked child"),
            _ if IS_BLOCKING.get() => return refuse("inside another `wait`: use `.await` there"),
            Ok(_) if is_in_task() => {
                return refuse("in async code: use `.await`, or `spawn_blocking`");
            }
            // Nothing need be running a current-thread runtime.
            Ok(here) if here.runtime_flavor() == RuntimeFlavor::MultiThread => None,
            Err(error) if error.is_thread_local_destroyed() => return refuse(ENDING),
            _ => Some(own_runtime()?.runtime.enter()),
        };
        IS_BLOCKING.set(true);
        Ok(Self { _runtime: runtime })
    }

    /// For a future that starts no task and no timer.
    #[inline(always)]
    pub fn enter_without_runtime() -> Result<Self> {
        let is_outside = Handle::try_current().is_err_and(|error| error.is_missing_context());
        if is_outside && !is_forked_child() && !IS_BLOCKING.replace(true) {
            Ok(Self { _runtime: None })
        } else {
            Self::enter()
        }
    }

    #[inline(always)]
    pub fn block_on<T>(self, mut future: Pin<&mut impl Future<Output = Result<T>>>) -> Result<T> {
        PARKER
            .try_with(
                #[inline(always)]
                |(parker, waker)| loop {
                    if let Poll::Ready(result) =
                        future.as_mut().poll(&mut Context::from_waker(waker))
                    {
                        return result;
                    }
                    // The future may itself have parked this thread, and used up the token.
                    while !parker.is_woken.swap(false, Ordering::Acquire) {
                        thread::park();
                    }
                },
            )
            .unwrap_or_else(|_| Err(Error::CannotBlock { place: ENDING }))
    }
}

const ENDING: &str = "in a thread that is ending";

impl Drop for Blocker {
    #[inline]
    fn drop(&mut self) {
        IS_BLOCKING.set(false);
    }
}

/// The progress thread, which from now on lasts as long as the process.
fn own_runtime() -> Result<&'static ProgressThread> {
    static RUNTIME: OnceLock<Arc<ProgressThread>> = OnceLock::new();
    Ok(match RUNTIME.get() {
        Some(runtime) => runtime,
        None => {
            set_owner();
            ProgressThread::get().map(|it| RUNTIME.get_or_init(|| it))?
        }
    })
}

/// Whether a runtime is polling the caller. tokio tells that only by giving a task, or the future of a `block_on`, a
/// budget of 128 units. A thread that may block has no limit.
#[cold]
fn is_in_task() -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    let mut spend = || coop::has_budget_remaining().then(|| coop::poll_proceed(cx));
    // Dropping the first unit puts the budget back as it was.
    let _first = spend();
    (0..128).any(|_| spend().map(|unit| unit.map(|it| it.made_progress())).is_none())
}
