//! This process's limit on open files.

#![forbid(unsafe_code)]

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit (usually 1,024) by `descriptors` if they would take more than half of it, as far as the hard
/// limit allows. Returns the resulting limit.
pub(crate) fn make_room_for(descriptors: u64) -> u64 {
    let limit = getrlimit(Resource::Nofile);
    if let Some(current) = limit.current.filter(|&current| descriptors > current / 2) {
        let current = Some((current + descriptors).min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The descriptors that a rank may need for links to all `ranks`: two for each link, a third while it connects, and 64
/// for the transports themselves.
pub(crate) fn for_job(ranks: u32) -> u64 {
    3 * u64::from(ranks) + 64
}
