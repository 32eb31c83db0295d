//! The one thread of this process that serves endpoints while their own runtimes do not.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::{Error, Result};

/// It ends with its last handle.
pub(super) struct ProgressThread {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl ProgressThread {
    pub fn get() -> Result<Arc<Self>> {
        Self::find_or_start().map_err(|cause| Error::system("start the progress thread", cause))
    }

    fn find_or_start() -> io::Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<ProgressThread>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(thread) = running.upgrade() {
            return Ok(thread);
        }
        // The new thread builds the runtime. If the spawn failed, a runtime built here would be dropped in async code.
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
