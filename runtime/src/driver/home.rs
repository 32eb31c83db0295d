//! The runtime that an endpoint was started on, and moving its tasks away from that.
//!
//! A current-thread runtime runs only inside `block_on`. A program that waits on an endpoint from anywhere else may
//! never go back there. So the tasks of all that runtime's endpoints then move to the progress thread, for good. The
//! endpoint still closes when its first runtime shuts down.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::AbortHandle;

use super::Endpoint;
use super::progress_thread::ProgressThread;
use super::task::EndpointTask;
use crate::warning::warn;
use crate::{Error, Result};

type StartTask = Box<dyn Fn() -> BoxFuture<'static, ()> + Send>;

pub(super) struct Home {
    pub first: Handle,
    pub has_workers: bool,
    /// Where the tasks have moved to, or `None` if they could not.
    second: OnceLock<Option<Handle>>,
    side_tasks: Mutex<Vec<(StartTask, AbortHandle)>>,
    /// The thread that started the endpoint.
    thread: ThreadId,
    /// `thread` was panicking when it last dropped a handle outside any task, as it is when `main` panics.
    has_panicked: AtomicBool,
}

impl Home {
    pub fn current() -> Result<Self> {
        let first =
            Handle::try_current().map_err(|cause| Error::Startup { cause: cause.to_string() })?;
        let has_workers = first.runtime_flavor() == RuntimeFlavor::MultiThread;
        let (second, side_tasks, has_panicked) = Default::default();
        let thread = thread::current().id();
        Ok(Self { first, has_workers, second, side_tasks, thread, has_panicked })
    }

    /// Whether the caller is a task of the multi-thread scheduler, as the future of its `block_on` is not.
    #[inline]
    pub fn is_on_worker(&self) -> bool {
        self.has_workers && tokio::task::try_id().is_some()
    }

    /// A runtime cancels new tasks from the start of its shutdown on.
    fn is_shutting_down(&self) -> bool {
        matches!(self.first.spawn(async {}).now_or_never(), Some(Err(_)))
    }
}

impl Endpoint {
    /// Makes sure that the endpoint's tasks run while the caller waits.
    pub(super) fn keep_running(&self) {
        let Home { first, has_workers, second, .. } = &self.home;
        if !has_workers
            && second.get().is_none()
            && !Handle::try_current().is_ok_and(|here| here.id() == first.id())
        {
            // Its peers may be on the same runtime.
            self.siblings().iter().for_each(|endpoint| endpoint.move_once());
            self.move_once();
        }
    }

    fn move_once(&self) {
        let mut failure = None;
        self.home
            .second
            .get_or_init(|| self.move_tasks().map_err(|error| failure = Some(error)).ok());
        if let Some(error) = failure {
            warn(format_args!("this side works only while its own runtime runs: {error}"));
        }
    }

    #[cold]
    fn move_tasks(&self) -> Result<Handle> {
        let thread = ProgressThread::get()?;
        let runtime = thread.runtime.clone();
        let _context = runtime.enter();
        let endpoint = self.this.upgrade().ok_or(Error::Closed)?;
        EndpointTask::take_over(endpoint, thread)?;
        let mut side_tasks = self.home.side_tasks.lock().unwrap_or_else(PoisonError::into_inner);
        for (start, task) in side_tasks.iter_mut() {
            std::mem::replace(task, runtime.spawn(start()).abort_handle()).abort();
        }
        Ok(runtime.clone())
    }

    /// A runtime that runs while the caller waits, and for as long as the endpoint is open.
    pub fn runtime(&self) -> &Handle {
        self.keep_running();
        self.home.second.get().and_then(Option::as_ref).unwrap_or(&self.home.first)
    }

    /// Runs a task beside the endpoint's own. It is started afresh if the endpoint's tasks move. Call it before the
    /// endpoint is used. `start` must not keep the endpoint alive.
    pub fn spawn_side_task(&self, start: impl Fn() -> BoxFuture<'static, ()> + Send + 'static) {
        let task = self.home.first.spawn(start()).abort_handle();
        let mut side_tasks = self.home.side_tasks.lock().unwrap_or_else(PoisonError::into_inner);
        side_tasks.push((Box::new(start), task));
    }

    /// Call it when one of the user's handles is dropped.
    #[inline]
    pub fn note_drop(&self) {
        let Home { thread, has_panicked, .. } = &self.home;
        if thread::panicking() != has_panicked.load(Ordering::Relaxed)
            && tokio::task::try_id().is_none()
            && thread::current().id() == *thread
        {
            has_panicked.store(thread::panicking(), Ordering::Relaxed);
        }
    }

    /// Whether something is being dropped because of a panic: one on this thread, or one in `main`, after which the
    /// runtime's own threads drop its tasks.
    pub fn is_unwinding(&self) -> bool {
        thread::panicking()
            || self.home.has_panicked.load(Ordering::Relaxed) && self.home.is_shutting_down()
    }
}
