//! The memory of a region.

#![forbid(unsafe_code)]

use telpher_datatype::{Error, SharedBytes};

use super::accessible::start;
use super::{Accessible, Location, Owned};

/// A buffer that a peer may read, and perhaps write. Only the endpoint that holds it touches it.
pub(crate) struct Loan {
    buffer: Owned,
    is_writable: bool,
}

impl Loan {
    /// A buffer that is to be writable has been erased from an [`OwnedBufferMut`](super::OwnedBufferMut).
    pub fn new(buffer: Owned, is_writable: bool) -> Self {
        Self { buffer, is_writable }
    }

    pub fn into_buffer(self) -> Owned {
        self.buffer
    }

    /// A buffer that is not writable counts as empty, so that every write is out of bounds.
    fn writable(&mut self) -> &mut [u8] {
        if self.is_writable { self.buffer.bytes_mut() } else { &mut [] }
    }
}

impl Accessible for &mut Loan {
    fn read(&self, location: Location<'_>, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let (bytes, len) = (self.buffer.bytes(), into.len());
        match location.layout {
            Some(layout) => SharedBytes::pack_from(bytes, layout, location.at, offset, into),
            None => start(location.at, offset, len, bytes.len())
                .map(|at| into.copy_from_slice(&bytes[at..][..len])),
        }
    }

    fn write(&mut self, location: Location<'_>, offset: usize, from: &[u8]) -> Result<(), Error> {
        let (bytes, len) = (self.writable(), from.len());
        match location.layout {
            Some(layout) => SharedBytes::from(bytes).unpack(layout, location.at, offset, from),
            None => start(location.at, offset, len, bytes.len())
                .map(|at| bytes[at..][..len].copy_from_slice(from)),
        }
    }

    fn writable_bytes(&mut self) -> SharedBytes<'_> {
        self.writable().into()
    }
}
