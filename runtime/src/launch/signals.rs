//! The signals that a launcher passes on to its ranks.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixDatagram;
use std::ptr;
use std::sync::Arc;

use rustix::net::{SendFlags, send};
use rustix::process::Signal;
use signal_hook_registry::{SigId, register_sigaction, unregister};

const STOPPING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const FORWARDED: [Signal; 2] = [Signal::USR1, Signal::USR2];

/// A signal that the launcher got.
#[derive(Clone, Copy)]
pub(super) struct CaughtSignal {
    pub signal: Signal,
    /// The terminal sent it, for a key such as Ctrl-C. The ranks share the terminal, so they already have the signal.
    pub from_terminal: bool,
}

impl CaughtSignal {
    pub fn stops_the_job(self) -> bool {
        STOPPING.contains(&self.signal)
    }
}

/// The queue of caught signals. `tokio::signal` is not used, since it does not report a signal's sender.
pub(super) struct Signals {
    queue: tokio::net::UnixDatagram,
    handlers: Vec<SigId>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let (queue, sender) = UnixDatagram::pair()?;
        queue.set_nonblocking(true)?;
        let mut this = Self { queue: queue.try_into()?, handlers: vec![] };
        let sender = Arc::new(sender);
        for signal in STOPPING.into_iter().chain(FORWARDED) {
            // Under `nohup`, leave `SIGHUP` ignored, so that the ranks inherit that.
            if signal == Signal::HUP && is_ignored(signal) {
                continue;
            }
            let sender = sender.clone();
            let handler = move |info: &libc::siginfo_t| {
                let from_terminal = info.si_code == libc::SI_KERNEL && signal != Signal::HUP;
                let record = [signal.as_raw() as u8, from_terminal.into()];
                let _ = send(&sender, &record, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            };
            // SAFETY: the handler makes one async-signal-safe call, which does not block.
            this.handlers.push(unsafe { register_sigaction(signal.as_raw(), handler) }?);
        }
        if is_ignored(Signal::CHILD) {
            // While `SIGCHLD` is ignored, the kernel discards the ranks' exit statuses.
            // SAFETY: this replaces no handler, and installs none.
            unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        }
        Ok(this)
    }

    /// The next signal. Dropping the future loses none.
    pub async fn next(&self) -> CaughtSignal {
        let mut record = [0; 2];
        let received = self.queue.recv(&mut record).await;
        match received.ok().and_then(|_| Signal::from_named_raw(record[0].into())) {
            Some(signal) => CaughtSignal { signal, from_terminal: record[1] != 0 },
            // The runtime is shutting down.
            None => std::future::pending().await,
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.handlers.drain(..).for_each(|handler| _ = unregister(handler));
    }
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only writes to `action`, for which all zeros are valid.
    unsafe {
        libc::sigaction(signal.as_raw(), ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
