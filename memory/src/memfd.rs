//! Unnamed files of a sealed size, which vanish with their last user.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::limits::{self, cannot};

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A memfd that nobody can shrink, so that a mapping within its length never raises `SIGBUS`.
///
/// It is sparse: a page exists from its first use. It takes no room in `/dev/shm`.
#[derive(Debug)]
pub struct Memfd {
    fd: OwnedFd,
    len: u64,
}

impl Memfd {
    /// Makes `len` zeros. The `name` shows in `/proc/PID/maps`.
    ///
    /// # Errors
    /// If the limit on file size or on open files forbids it.
    pub fn create(name: &str, len: u64) -> io::Result<Self> {
        limits::check_file_size(len)?;
        let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(cannot("create a memfd"))?;
        fs::ftruncate(&fd, len).map_err(cannot("size a memfd"))?;
        fs::fcntl_add_seals(&fd, SEALS).map_err(cannot("seal a memfd"))?;
        Ok(Self { fd, len })
    }

    /// Takes over a descriptor from a peer.
    ///
    /// # Errors
    /// Unless it is sealed as [`create`](Self::create) seals it.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SEALS)) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the memory is not sealed"));
        }
        let len = fs::fstat(&fd).map_err(cannot("inspect a memfd"))?.st_size as u64;
        Ok(Self { fd, len })
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    pub(crate) fn check_range(&self, offset: u64, len: usize) -> io::Result<()> {
        if offset.checked_add(len as u64).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        let message = format!("{len} bytes at {offset} are outside the shared memory");
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }
}

impl AsFd for Memfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sealed_memory_is_adopted() {
        let sealed = Memfd::create("test", 5000).unwrap();
        assert!(fs::ftruncate(&sealed, 0).is_err());
        assert_eq!(Memfd::adopt(sealed.fd).unwrap().size(), 5000);

        let open = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        let device = std::fs::File::open("/dev/null").unwrap();
        for fd in [open.unwrap(), device.into()] {
            assert_eq!(Memfd::adopt(fd).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }
}
