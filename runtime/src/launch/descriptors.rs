//! Closes the descriptors that a reaper inherits. It runs after `fork`, so nothing here allocates or locks.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::{Mode, OFlags, RawDir, open};

/// The last-resort scan stops after this many unused numbers in a row. The kernel assigns the lowest free number, so no
/// descriptor lies beyond such a gap. The limit on open files is no use as a bound: in a container it is often 10^9.
const LONGEST_GAP: RawFd = 1 << 14;

/// Closes every descriptor except `kept`. That includes the launcher's ends of the reapers' control sockets, and the
/// pipe on which `Command::spawn` waits for the `exec`.
///
/// # Safety
/// The descriptors' owners must never use or close them again.
pub(super) unsafe fn close_all_but(kept: RawFd) {
    let close_range = |first: RawFd, last: RawFd| {
        // SAFETY: the caller's promise. Linux has the call since 5.9, and seccomp may deny it.
        first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0
    };
    // SAFETY: the caller's promise.
    let close = |descriptor| descriptor == kept || unsafe { libc::close(descriptor) } == 0;

    if close_range(0, kept - 1) && close_range(kept + 1, RawFd::MAX) {
        return;
    }
    if for_each_listed(|descriptor| _ = close(descriptor)).is_err() {
        let (mut descriptor, mut last_open) = (0, kept);
        while descriptor - last_open < LONGEST_GAP {
            if close(descriptor) {
                last_open = last_open.max(descriptor);
            }
            descriptor += 1;
        }
    }
}

/// Visits the open descriptors. Fails if `/proc` cannot list them.
fn for_each_listed(visit: impl Fn(RawFd)) -> rustix::io::Result<()> {
    let list = open(c"/proc/self/fd", OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&list, &mut buffer);
    while let Some(entry) = entries.next() {
        let number = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok());
        number.into_iter().filter(|&number| number != list.as_raw_fd()).for_each(&visit);
    }
    Ok(())
}
