//! The limits of this process, and errors that name them.

#![forbid(unsafe_code)]

use std::fs;
use std::io;
use std::path::Path;
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// The longest file, a memfd included, that this process may make. Exceeding it raises a fatal signal.
pub fn file_size() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Checks `len` against [`file_size`].
///
/// # Errors
/// If it is above the limit, with advice on raising that.
pub fn check_file_size(len: u64) -> io::Result<()> {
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
pub fn descriptors() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The most that this process could ever keep in memory and swap, as found on the first call.
pub fn memory() -> u64 {
    static BYTES: OnceLock<u64> = OnceLock::new();
    *BYTES.get_or_init(|| {
        let machine = rustix::system::sysinfo();
        let bytes = |units: u64| units.saturating_mul(machine.mem_unit.into());
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let quota = cgroup_quota(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX);
        quota.min(bytes(machine.totalram)).saturating_add(bytes(machine.totalswap))
    })
}

/// Checks `len` against [`memory`]. The kernel grants any length of a memfd, and kills the process that goes on to use it.
pub(crate) fn check_memory(len: usize) -> io::Result<()> {
    /// Up to this length the limit is not looked up.
    const UNCHECKED_LEN: usize = 16 << 20;
    if len <= UNCHECKED_LEN || len as u64 <= memory() {
        return Ok(());
    }
    let message = format!("this process can have at most {} bytes", memory());
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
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

/// Maps the errno of a failed `action` to an error that names the limit behind it, if there is one.
pub fn cannot(action: &'static str) -> impl Fn(Errno) -> io::Error {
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
