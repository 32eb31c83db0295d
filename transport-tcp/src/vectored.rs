//! Reading and writing a socket through a list of spans, with no Rust reference to their bytes.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::io::Errno;
use telpher_memory::Span;

use crate::socket::Broken;

/// The most entries that Linux takes in one call.
const IOV_MAX: usize = 1024;

/// Ranges to be written to a socket. Those that do not fit in one call are left out.
#[derive(Default)]
pub(crate) struct Gather<'a>(List, PhantomData<&'a [u8]>);

/// Ranges to be filled from a socket. Those that do not fit in one call are left out.
#[derive(Default)]
pub(crate) struct Scatter<'a>(List, PhantomData<&'a mut [u8]>);

#[derive(Default)]
struct List {
    entries: ArrayVec<libc::iovec, IOV_MAX>,
    len: usize,
}

impl<'a> Gather<'a> {
    pub fn push(&mut self, bytes: &'a [u8]) {
        self.0.push(bytes.as_ptr().cast_mut(), bytes.len());
    }

    /// Adds the bytes of `span` from `offset` on.
    pub fn push_span(&mut self, span: &'a Span, offset: usize) {
        self.0.push_span(span, offset);
    }

    /// The bytes in the list.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Writes as much as there is room for, which may be nothing.
    pub fn write(&mut self, socket: &OwnedFd) -> Result<usize, Broken> {
        let message = self.0.message();
        // SAFETY: each entry is within a slice or a span that is borrowed for `'a`, and the kernel only reads it.
        let len = unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) };
        outcome(len)
    }
}

impl<'a> Scatter<'a> {
    pub fn push(&mut self, bytes: &'a mut [u8]) {
        self.0.push(bytes.as_mut_ptr(), bytes.len());
    }

    /// Adds the bytes of `span` from `offset` on.
    ///
    /// # Panics
    /// If the span is not lent.
    pub fn push_span(&mut self, span: &'a Span, offset: usize) {
        assert!(span.is_lent(), "only a lent span is written");
        self.0.push_span(span, offset);
    }

    /// Reads what there is, which may be nothing. The list must not be empty.
    pub fn read(&mut self, socket: &OwnedFd) -> Result<usize, Broken> {
        let mut message = self.0.message();
        // SAFETY: each entry is within a slice that is borrowed mutably for `'a`, or within a lent span that is
        // borrowed for `'a`. The kernel may write a lent span, since no slice of it exists.
        match unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, 0) } {
            0 => Err(Broken::HungUp),
            len => outcome(len),
        }
    }
}

impl List {
    fn push(&mut self, start: *mut u8, len: usize) {
        let entry = libc::iovec { iov_base: start.cast(), iov_len: len };
        if len != 0 && self.entries.try_push(entry).is_ok() {
            self.len += len;
        }
    }

    fn push_span(&mut self, span: &Span, offset: usize) {
        let len = span.len().checked_sub(offset).expect("the offset is within the span");
        self.push(span.as_ptr().wrapping_add(offset), len);
    }

    fn message(&mut self) -> libc::msghdr {
        // SAFETY: the struct holds only integers and raw pointers. Zeros mean no address and no control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) =
            (self.entries.as_mut_ptr(), self.entries.len() as _);
        message
    }
}

/// Interprets the result of the system call that has just returned.
fn outcome(len: isize) -> Result<usize, Broken> {
    usize::try_from(len).or_else(|_| match Errno::from_io_error(&std::io::Error::last_os_error()) {
        Some(Errno::AGAIN) => Ok(0),
        cause => Err(cause.unwrap_or(Errno::IO).into()),
    })
}
