//! Reading another process's ordinary memory, with `process_vm_readv`.
//!
//! Whether the kernel allows it depends on seccomp, Yama, credentials and more, so the handshake tries it. A pid can be
//! reused, or belong to another namespace, so each call first reads the peer's cookie: a random word whose address and
//! value came in the handshake.

use std::{fmt, io};

use rustix::io::Errno;

/// The most that one system call is asked for. The kernel stops short of 2 GiB by itself.
const CHUNK: usize = 64 << 20;

/// The cookie and the data: each an address in the other process, and where its bytes go.
type Parts<'a> = [(u64, &'a mut [u8]); 2];

/// Whether one process can read the ordinary memory of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapAccess {
    /// It can, as far as is known.
    Allowed,
    /// The trial during the handshake failed, and the reader has not tried since.
    Denied(Denial),
    /// A copy has been denied, so the reader has had an error that says why.
    Abandoned,
}

impl HeapAccess {
    pub(crate) fn to_word(self) -> u32 {
        match self {
            Self::Allowed => 0,
            Self::Denied(Denial(errno)) => errno as u32,
            Self::Abandoned => u32::MAX,
        }
    }

    pub(crate) fn from_word(word: u32) -> Self {
        match word {
            0 => Self::Allowed,
            u32::MAX => Self::Abandoned,
            errno => Self::Denied(Denial(errno as i32)),
        }
    }
}

/// Why `process_vm_readv` cannot be used on a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denial(i32);

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let error = io::Error::from_raw_os_error(self.0);
        match self.0 {
            libc::ESRCH => f.write_str("process_vm_readv cannot see into another pid namespace"),
            libc::EPERM => write!(f, "seccomp or ptrace rules deny process_vm_readv: {error}"),
            _ => write!(f, "process_vm_readv fails: {error}"),
        }
    }
}

impl std::error::Error for Denial {}

/// The address space of a peer.
#[derive(Debug)]
pub(crate) struct Heap {
    pid: i32,
    cookie: [u64; 2],
    denial: Option<Denial>,
}

impl Heap {
    /// Finds out whether process `pid` can be read, and holds the `cookie`: an address and a value.
    pub fn probe(pid: i32, cookie: [u64; 2]) -> Self {
        let mut heap = Self { pid, cookie, denial: None };
        // An empty read would succeed without a check of permissions.
        let trial = heap.read_with(read_process, cookie[0], &mut [0]);
        heap.denial = trial.err().map(|errno| Denial(errno.raw_os_error()));
        heap
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn denial(&self) -> Option<Denial> {
        self.denial
    }

    /// Fills `into` from `address`. An error that holds a [`Denial`] is permanent.
    pub fn read(&mut self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let denial = match self.denial {
            Some(denial) => denial,
            None => match self.read_with(read_process, address, into) {
                Ok(()) => return Ok(()),
                // A bad address, a peer that has died, or a passing shortage.
                Err(errno @ (Errno::FAULT | Errno::SRCH | Errno::NOMEM)) => {
                    return Err(errno.into());
                }
                Err(errno) => *self.denial.insert(Denial(errno.raw_os_error())),
            },
        };
        Err(io::Error::new(io::ErrorKind::PermissionDenied, denial))
    }

    fn read_with(
        &self,
        mut call: impl FnMut(i32, Parts<'_>) -> Result<usize, Errno>,
        address: u64,
        into: &mut [u8],
    ) -> Result<(), Errno> {
        let mut done = 0;
        while done < into.len() {
            let mut cookie = [0; 8];
            let end = into.len().min(done + CHUNK);
            let data = (address.wrapping_add(done as u64), &mut into[done..end]);
            let count = match call(self.pid, [(self.cookie[0], &mut cookie), data]) {
                Err(Errno::FAULT) => 0,
                count => count?,
            };
            if count < cookie.len() || u64::from_ne_bytes(cookie) != self.cookie[1] {
                return Err(Errno::SRCH);
            }
            // A short count hides an error, which shows when the next call gets no further.
            if count == cookie.len() {
                return Err(Errno::FAULT);
            }
            done += count - cookie.len();
        }
        Ok(())
    }
}

/// Fills the buffers in turn from their addresses in process `pid`. Returns the bytes read.
#[allow(unsafe_code)]
fn read_process(pid: i32, mut parts: Parts<'_>) -> Result<usize, Errno> {
    let iovec = |base: *mut u8, len| libc::iovec { iov_base: base.cast(), iov_len: len };
    let remote = parts.each_ref().map(|(address, into)| iovec(*address as *mut u8, into.len()));
    let local = parts.each_mut().map(|(_, into)| iovec(into.as_mut_ptr(), into.len()));
    // SAFETY: The kernel writes only to the local ranges, which are borrowed exclusively, and it
    // checks the remote ones.
    let count = unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
    usize::try_from(count)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

#[cfg(test)]
mod tests {
    use super::*;

    static COOKIE: u64 = 0x0123_4567_89ab_cdef;

    fn own_heap(value: u64) -> Heap {
        Heap::probe(std::process::id() as i32, [&raw const COOKIE as u64, value])
    }

    /// A kernel whose byte at each address is that address modulo 251, and that stops early.
    fn short_reads(most: usize) -> impl FnMut(i32, Parts<'_>) -> Result<usize, Errno> {
        move |_, [(_, cookie), (address, into)]| {
            assert!(into.len() <= CHUNK);
            cookie.copy_from_slice(&COOKIE.to_ne_bytes());
            let len = into.len().min(most);
            (address..).zip(&mut into[..len]).for_each(|(at, byte)| *byte = (at % 251) as u8);
            Ok(cookie.len() + len)
        }
    }

    #[test]
    fn short_reads_resume_at_any_byte() {
        for (most, len) in [(1, 100), (7, 10_000), (4095, 10_000), (usize::MAX, CHUNK + 100)] {
            let (from, mut into) = ((1 << 32) - 50, vec![0; len]);
            own_heap(COOKIE).read_with(short_reads(most), from, &mut into).unwrap();
            assert!((from..).zip(into).all(|(at, byte)| u64::from(byte) == at % 251));
        }
    }

    #[test]
    fn a_read_that_gets_no_further_is_an_error() {
        assert_eq!(own_heap(COOKIE).read_with(short_reads(0), 0, &mut [0]), Err(Errno::FAULT));
    }

    #[test]
    fn a_process_without_the_cookie_is_not_read() {
        let mut heap = own_heap(!COOKIE);
        assert!(heap.denial().is_some());
        let error = heap.read(&raw const COOKIE as u64, &mut [0]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    }
}
