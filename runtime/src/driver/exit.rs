//! Closing endpoints when no task can see to that: as their runtime shuts down, or as the process exits.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, Weak};
use std::thread;

use telpher_shm::Origin;

use super::Endpoint;
use super::task::{STANDBY, run};
use crate::Error;

/// The endpoints that have peers outside their own runtime. Some have gone.
static ENDPOINTS: Mutex<Vec<Weak<Endpoint>>> = Mutex::new(Vec::new());

/// The process that has them. A forked child must leave them alone.
static OWNER: OnceLock<Origin> = OnceLock::new();

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Whether the process is in `exit`. No future is woken then, since its error could only add noise.
pub(super) fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Relaxed)
}

pub(super) fn register(endpoint: &Arc<Endpoint>) {
    static HANDLER: Once = Once::new();
    if OWNER.get_or_init(Origin::here).is_here() {
        HANDLER.call_once(handler::install);
        let mut all = ENDPOINTS.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() == all.capacity() {
            all.retain(|endpoint| endpoint.strong_count() > 0);
            let left = all.len();
            all.reserve(left);
        }
        all.push(Arc::downgrade(endpoint));
    }
}

fn open_endpoints() -> Vec<Arc<Endpoint>> {
    if !OWNER.get().is_some_and(|owner| owner.is_here()) {
        return Vec::new();
    }
    let all = ENDPOINTS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    all.iter().filter_map(Weak::upgrade).filter(|it| !it.closed.initialized()).collect()
}

impl Endpoint {
    /// Takes closing as far as it goes now. Returns whether there was anything to do, unless it has closed.
    fn advance_close(&self, reason: &Error) -> Option<bool> {
        let mut engine = self.lock();
        engine.core.refuel();
        engine.core.close(reason);
        engine.core.linger_all();
        engine.service();
        engine.tick_if_due();
        let is_busy = run(&mut engine.core);
        let is_closed = engine.core.advance_close();
        self.unlock(engine);
        (!is_closed).then_some(is_busy)
    }

    /// Blocks until an endpoint whose runtime is going has closed.
    pub(super) fn close_with_runtime(self: &Arc<Self>) {
        let reason = &Error::RuntimeShutDown;
        // Ranks within one process share the runtime, so there is nobody to wait for.
        if self.advance_close(reason).is_some() && !self.lock().is_in_process {
            // Its peer may be one of the runtime's other endpoints, or be waiting for one.
            let mut all = open_endpoints();
            all.retain(|other| other.home.first.id() == self.home.first.id());
            close_all(all.into_iter().chain([self.clone()]).collect(), reason);
        }
    }
}

fn close_all(mut endpoints: Vec<Arc<Endpoint>>, reason: &Error) {
    while !endpoints.is_empty() {
        let mut is_busy = false;
        endpoints.retain(|it| it.advance_close(reason).inspect(|busy| is_busy |= busy).is_some());
        if !is_busy && !endpoints.is_empty() {
            thread::sleep(STANDBY);
        }
    }
}

/// After a success, delivers what has been sent. After a failure, peers are to take this process for dead.
fn on_exit(status: c_int) {
    let endpoints = open_endpoints();
    if status == 0 && !endpoints.is_empty() {
        IS_EXITING.store(true, Ordering::Relaxed);
        // This thread's thread-locals have been destroyed, and a subscriber may need its own.
        let closer = thread::Builder::new().name("telpher-exit".into()).spawn(move || {
            close_all(endpoints.clone(), &Error::Closed);
            endpoints.iter().for_each(|endpoint| _ = endpoint.finish());
        });
        _ = closer.map(thread::JoinHandle::join);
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
