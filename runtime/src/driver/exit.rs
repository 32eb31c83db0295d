//! The process's endpoints, and closing them when no task can: as their runtime shuts down, or as the
//! process exits.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use telpher_memory::ForkGuard;

use super::Endpoint;
use super::progress_task::PERIOD;
use crate::Error;

/// How long a runtime's shutdown waits for its endpoints. `main` may be about to return an error, which nobody sees
/// until then. The rest of the wait is left to the process's exit, which knows the status.
const SHUTDOWN: Duration = Duration::from_secs(5);

/// Endpoints by their addresses.
type Registry = BTreeMap<usize, Weak<Endpoint>>;

static ENDPOINTS: Mutex<Registry> = Mutex::new(Registry::new());

/// The process that owns the endpoints and the progress thread. A forked child must leave them alone.
static OWNER: OnceLock<ForkGuard> = OnceLock::new();

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Whether the process is in `exit`. No future is woken then, since its error could only add noise.
pub(super) fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Relaxed)
}

/// Makes this process the owner, unless it has inherited one. Returns the owner.
pub(super) fn set_owner() -> ForkGuard {
    *OWNER.get_or_init(ForkGuard::new)
}

#[inline]
pub(super) fn is_forked_child() -> bool {
    OWNER.get().is_some_and(|owner| owner.is_forked_child())
}

fn registry() -> Option<MutexGuard<'static, Registry>> {
    let is_ours = set_owner().is_owner();
    is_ours.then(|| ENDPOINTS.lock().unwrap_or_else(PoisonError::into_inner))
}

pub(super) fn register(endpoint: &Arc<Endpoint>) {
    static HANDLER: Once = Once::new();
    if let Some(mut all) = registry() {
        HANDLER.call_once(handler::install);
        all.insert(Arc::as_ptr(endpoint).addr(), Arc::downgrade(endpoint));
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(mut all) = registry() {
            all.remove(&std::ptr::from_mut(self).addr());
        }
    }
}

pub(super) fn open_endpoints() -> Vec<Arc<Endpoint>> {
    // One of these may be the last reference, so none is dropped while the registry is locked.
    let all: Option<Vec<_>> =
        registry().map(|all| all.values().filter_map(Weak::upgrade).collect());
    all.into_iter().flatten().filter(|it| !it.closed.initialized()).collect()
}

impl Endpoint {
    /// Takes closing as far as it goes now. Returns whether there was anything to do, or `None` once it has closed.
    fn advance_close(&self, reason: &Error) -> Option<bool> {
        let mut engine = self.lock();
        engine.core.reset_budget();
        engine.core.close(reason);
        engine.core.linger();
        engine.service();
        engine.tick_if_due(self);
        let is_busy = engine.run();
        let is_closed = engine.core.advance_close();
        self.unlock(engine);
        (!is_closed).then_some(is_busy)
    }

    /// The open endpoints that were started on the same runtime.
    pub(super) fn siblings(&self) -> Vec<Arc<Self>> {
        let mut all = open_endpoints();
        all.retain(|other| other.home.first.id() == self.home.first.id());
        all
    }

    /// Closes an endpoint whose runtime is going. Returns `false` if that goes on in the background.
    pub(super) fn close_with_runtime(self: &Arc<Self>) -> bool {
        let reason = &Error::RuntimeShutDown;
        // Ranks within one process share the runtime, so there is nobody to wait for.
        if self.advance_close(reason).is_none() || self.is_in_process {
            return true;
        } else if self.is_left_to_thread.swap(true, Ordering::Relaxed) {
            return false;
        }
        // Its peer may be one of the runtime's other endpoints, or be waiting for one.
        let mut all = self.siblings();
        all.retain(|it| !it.is_in_process && !it.is_left_to_thread.swap(true, Ordering::Relaxed));
        all.push(self.clone());
        let left = close_all(all, reason, Some(Instant::now() + SHUTDOWN));
        let closer = thread::Builder::new().name("telpher-closing".into());
        !left.is_empty() && closer.spawn(|| close_all(left, &Error::RuntimeShutDown, None)).is_err()
    }
}

/// Drives the closing of `endpoints` on this thread. Returns those that have not closed by `deadline`.
fn close_all(
    mut endpoints: Vec<Arc<Endpoint>>,
    reason: &Error,
    deadline: Option<Instant>,
) -> Vec<Arc<Endpoint>> {
    while !endpoints.is_empty() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        let mut is_busy = false;
        endpoints.retain(|endpoint| {
            let has_worked = endpoint.advance_close(reason);
            is_busy |= has_worked.unwrap_or(true);
            if has_worked.is_none() {
                endpoint.finish();
            }
            has_worked.is_some()
        });
        if !is_busy {
            thread::sleep(PERIOD);
        }
    }
    endpoints
}

/// After a success, delivers what has been sent. After a failure, peers are to take this process for dead, and it only
/// writes the frames that were being held back. Either way it writes the end of each trace.
fn on_exit(status: c_int) {
    let mut endpoints = open_endpoints();
    let traced = Vec::from_iter(endpoints.iter().filter(|it| it.is_traced()).cloned());
    endpoints.retain(|endpoint| !endpoint.is_in_process && (status == 0 || endpoint.is_service));
    if !endpoints.is_empty() || !traced.is_empty() {
        IS_EXITING.store(true, Ordering::Relaxed);
        let close = move || {
            match status {
                0 => drop(close_all(endpoints, &Error::Closed, None)),
                _ => endpoints.iter().for_each(|endpoint| endpoint.lock().core.allow_cork(false)),
            }
            traced.iter().for_each(|endpoint| endpoint.write_trace(true));
        };
        // This thread's thread-locals have been destroyed, and a subscriber may need its own.
        _ = thread::Builder::new()
            .name("telpher-exit".into())
            .spawn(close)
            .map(thread::JoinHandle::join);
    }
}

#[allow(unsafe_code)]
mod handler {
    #[cfg(target_env = "gnu")]
    pub fn install() {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn handler(status: c_int, _: *mut c_void) {
            super::on_exit(status);
        }
        // SAFETY: that is the function's signature in glibc, and it only stores the two arguments.
        unsafe { on_exit(handler, std::ptr::null_mut()) };
    }

    /// Only glibc tells a handler the status.
    #[cfg(not(target_env = "gnu"))]
    pub fn install() {
        extern "C" fn handler() {
            super::on_exit(0);
        }
        // SAFETY: it only stores the function.
        unsafe { libc::atexit(handler) };
    }
}
