//! This process's limit on open files.

#![forbid(unsafe_code)]

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit by `descriptors` if they would take half of it, as far as the hard limit allows. The usual
/// one is 1,024. Returns the limit that is then in force.
pub(crate) fn make_room_for(descriptors: u64) -> u64 {
    let limit = getrlimit(Resource::Nofile);
    if let Some(current) = limit.current.filter(|&current| descriptors > current / 2) {
        let current = Some((current + descriptors).min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// What a rank may need for links to all of a job's ranks: two for each, more while they are being made, and some
/// for its transports.
pub(crate) fn for_job(ranks: u32) -> u64 {
    3 * u64::from(ranks) + 64
}
