//! The limits of this process, and errors that name them.

#![forbid(unsafe_code)]

use std::fs;
use std::io;
use std::path::Path;
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::geometry::Geometry;
use crate::heap::{Denial, Heap};
use crate::vendor::VENDOR;

/// What this process can do with shared memory, given its limits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The frames in flight in each direction of a link, by default and among few peers.
    pub depth: usize,
    /// The longest body of a frame on such a link.
    pub max_body: usize,
    /// The memory that the two ends of such a link share once all of it has been used.
    pub link_bytes: usize,
    /// The limit on open files. A link takes one, and a second while half of them are free.
    pub descriptors: u64,
    /// The limit on file size, if there is one. All blocks that peers ever map must fit in it.
    pub file_size: Option<u64>,
    /// The longest block that can be allocated.
    pub memory: u64,
    /// Why `process_vm_readv` fails even on this process itself, if it does.
    pub heap_denial: Option<Denial>,
}

impl Limits {
    /// Asks the system.
    pub fn of_this_process() -> Self {
        let (geometry, cookie) = (Geometry::choose(None, 2, file_size(), *VENDOR), 1_u64);
        let heap = Heap::try_out(std::process::id() as i32, [&raw const cookie as u64, cookie]);
        Self {
            depth: geometry.slots() as usize,
            max_body: geometry.max_body(),
            link_bytes: geometry.link_bytes(),
            descriptors: descriptors(),
            file_size: getrlimit(Resource::Fsize).current,
            memory: memory(),
            heap_denial: heap.denial(),
        }
    }
}

/// The longest file, a memfd included, that this process may make. Exceeding it is a fatal signal.
pub(crate) fn file_size() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

pub(crate) fn check_file_size(len: u64) -> io::Result<()> {
    let limit = file_size();
    if len <= limit {
        return Ok(());
    }
    let message = format!(
        "cannot share {len} bytes: the file size limit is {limit} bytes (raise it with `ulimit -f`)"
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, message))
}

/// How many descriptors this process may have open.
pub(crate) fn descriptors() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The most that this process could ever keep in memory and swap, as found on the first call.
pub(crate) fn memory() -> u64 {
    static BYTES: OnceLock<u64> = OnceLock::new();
    *BYTES.get_or_init(|| {
        let machine = rustix::system::sysinfo();
        let bytes = |units: u64| units.saturating_mul(machine.mem_unit.into());
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let quota = cgroup_quota(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX);
        quota.min(bytes(machine.totalram)).saturating_add(bytes(machine.totalswap))
    })
}

/// The lowest memory limit on the way from one of `groups` up to `root`, in either cgroup version.
fn cgroup_quota(root: &Path, groups: &str) -> Option<u64> {
    let quota = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| fs::read_to_string(hierarchy.join(group).join(file)).ok();
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| read(group)?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(quota).min()
}

/// Makes the error of a failed `action`, with the limit behind it if there is one.
pub(crate) fn cannot(action: &'static str) -> impl Fn(Errno) -> io::Error {
    move |errno| {
        let cause = io::Error::from(errno);
        let message = match errno {
            Errno::MFILE | Errno::TOOMANYREFS => format!(
                "cannot {action}: the limit of {} open files is reached (raise it with `ulimit -n`)",
                descriptors()
            ),
            _ => format!("cannot {action}: {cause}"),
        };
        io::Error::new(cause.kind(), message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_quota_above_a_group_counts() {
        let root = std::env::temp_dir().join(format!("telpher-cgroups-{}", std::process::id()));
        for (file, limit) in [
            ("job/memory.max", "3000\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/task/memory.max", "5000\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), limit).unwrap();
        }
        let quotas = ["0::/job/step/task\n", "5:cpu:/job\n4:memory:/unmounted\n", "0::/\n", ""]
            .map(|groups| cgroup_quota(&root, groups));
        fs::remove_dir_all(root).unwrap();
        assert_eq!(quotas, [Some(3000), Some(7000), None, None]);
    }
}
