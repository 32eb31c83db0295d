//! Abstract Unix sockets, which have no file and vanish with their process.
//!
//! A link's socket carries its handshake and then its doorbell, and its hang-up is how a peer's death shows.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use telpher_memory::limits::cannot;
use telpher_memory::{ForkGuard, Memfd};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The most descriptors that come with one message.
const MAX_FDS: usize = 3;

/// The random part of a listener's name. No other machine or network namespace has the same.
pub(crate) type Name = [u8; 16];

fn address(name: Name) -> Result<SocketAddrUnix> {
    let name = format!("telpher-{:032x}", u128::from_be_bytes(name));
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

fn stream() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

pub(crate) fn listen(name: Name) -> Result<OwnedFd> {
    let listener = stream()?;
    net::bind(&listener, &address(name)?)?;
    net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// The descriptors that came with a message, in order.
pub(crate) struct Files {
    fds: std::vec::IntoIter<OwnedFd>,
    /// Some were dropped on the way.
    truncated: bool,
}

impl Files {
    pub fn next(&mut self) -> io::Result<Memfd> {
        match self.fds.next() {
            Some(fd) => Memfd::adopt(fd),
            None if self.truncated => Err(cannot("receive shared memory")(Errno::MFILE)),
            None => Err(io::Error::other("the handshake came without shared memory")),
        }
    }
}

/// A connected socket that never blocks.
#[derive(Debug)]
pub(crate) struct Socket {
    fd: OwnedFd,
    watcher: Option<Arc<OwnedFd>>,
    fork_guard: ForkGuard,
}

impl Socket {
    /// Connects at once, or fails: with `AGAIN` if the listener's backlog is full.
    pub fn connect(name: Name) -> Result<Self> {
        let fd = stream()?;
        net::connect(&fd, &address(name)?)?;
        Ok(Self::new(fd))
    }

    pub fn accept(listener: impl AsFd) -> Result<Self> {
        net::accept_with(listener, FLAGS).map(Self::new)
    }

    fn new(fd: OwnedFd) -> Self {
        Self { fd, watcher: None, fork_guard: ForkGuard::new() }
    }

    /// Has `epoll` report `token`, in place of any earlier one, while there is something to read.
    pub fn watch(&mut self, epoll: &Arc<OwnedFd>, token: u64) -> Result<()> {
        let (token, interest) = (EventData::new_u64(token), EventFlags::IN | EventFlags::RDHUP);
        match self.watcher {
            Some(_) => epoll::modify(epoll, &self.fd, token, interest)?,
            None => epoll::add(epoll, &self.fd, token, interest)?,
        }
        self.watcher = Some(Arc::clone(epoll));
        Ok(())
    }

    pub fn unwatch(&mut self) {
        if let Some(epoll) = self.watcher.take() {
            let _ = epoll::delete(epoll, &self.fd);
        }
    }

    /// The process at the other end, as this process's namespaces number it. Its pid is zero if they cannot see it.
    #[allow(unsafe_code)]
    pub fn credentials(&self) -> io::Result<libc::ucred> {
        // rustix cannot represent the pid 0 of a process in another namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, into) = (self.fd.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: The kernel writes at most `len` bytes, and any bits are a valid `ucred`.
        match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
            0 => Ok(peer),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Sends a message that is short enough to go whole or not at all.
    pub fn send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::MSGSIZE);
        }
        net::sendmsg(&self.fd, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Reads what is there, and returns its length, which is zero after a hang-up. `None` means nothing yet.
    pub fn receive(&self, into: &mut [u8]) -> Option<(usize, Files)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(into)];
        let (len, flags) = match net::recvmsg(&self.fd, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        {
            Ok(message) => (message.bytes, message.flags),
            Err(Errno::AGAIN) => return None,
            Err(_) => (0, ReturnFlags::empty()),
        };
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(fds) => Some(fds),
            _ => None,
        });
        let fds = Vec::from_iter(rights.flatten()).into_iter();
        Some((len, Files { fds, truncated: flags.contains(ReturnFlags::CTRUNC) }))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Merely closing would neither unwatch nor hang up while a child, between fork and exec, holds a duplicate.
        if self.fork_guard.is_owner() {
            self.unwatch();
            let _ = net::shutdown(&self.fd, Shutdown::Both);
        }
    }
}
