//! Warnings that reach the user whether or not the program has set up `tracing`.

#![forbid(unsafe_code)]

use std::fmt::Arguments;
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// Reports to the `tracing` subscriber, or to standard error if there is none.
///
/// A warning explains a stall or a slow path, which a program without a subscriber suffers too.
#[cold]
pub(crate) fn warn(message: Arguments<'_>) {
    if tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        // One write, so that the lines of several ranks do not interleave.
        let _ = std::io::stderr().write_all(format!("telpher: warning: {message}\n").as_bytes());
    } else {
        tracing::warn!(target: "telpher", "{message}");
    }
}

/// The warning about an RDMA device that could have carried traffic between machines, and does not.
pub(crate) fn unused_device(why: &str) -> String {
    format!("an RDMA device goes unused: {why} (set TELPHER_TRANSPORT=tcp if that is intended)")
}
