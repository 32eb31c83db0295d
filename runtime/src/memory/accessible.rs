//! Applying an opcode to memory of any kind.

#![forbid(unsafe_code)]

use telpher_datatype::{Error, SharedBytes};

use super::{Location, Opcode};

/// Memory that one-sided operations reach. Each method works on the packed bytes of `location` from `offset`
/// on, and fails without touching anything if they are not all there.
pub(crate) trait Accessible {
    fn read(&self, location: Location<'_>, offset: usize, into: &mut [u8]) -> Result<(), Error>;

    fn write(&mut self, location: Location<'_>, offset: usize, from: &[u8]) -> Result<(), Error>;

    /// The bytes that reductions may change.
    fn writable_bytes(&mut self) -> SharedBytes<'_>;

    /// Prefetches the cache line at `at`, if that is worth while.
    #[inline]
    fn prepare_to_write(&self, _at: usize) {}

    /// `data` and `fetched` have the lengths that the opcode calls for. For an atomic opcode the caller
    /// must hold the accumulate lock.
    #[inline(always)]
    fn perform(
        &mut self,
        opcode: Opcode,
        location: Location<'_>,
        offset: usize,
        data: &[u8],
        fetched: &mut [u8],
    ) -> Result<(), Error> {
        if opcode.fetches() > 0 {
            self.read(location, offset, fetched)?;
            telpher_memory::finish_loads();
        }
        match opcode {
            Opcode::Put => self.write(location, offset, data),
            Opcode::Accumulate(reduction) | Opcode::GetAccumulate(reduction) => {
                let bytes = self.writable_bytes();
                match location.layout {
                    Some(layout) => bytes.reduce_into(layout, location.at, offset, reduction, data),
                    None => bytes.reduce(location.at.saturating_add(offset), reduction, data),
                }
            }
            Opcode::CompareAndSwap => match data.split_at(fetched.len()) {
                (expected, new) if expected == fetched => self.write(location, offset, new),
                _ => Ok(()),
            },
            Opcode::Get | Opcode::GetAtomic => Ok(()),
        }
    }
}

/// Returns `at + offset`, if the `len` bytes from there lie within the first `total`.
#[inline(always)]
pub(super) fn start(at: usize, offset: usize, len: usize, total: usize) -> Result<usize, Error> {
    let offset = at.saturating_add(offset);
    let is_inside = offset <= total && len <= total - offset;
    if is_inside { Ok(offset) } else { Err(Error::PastEnd { offset, len, total }) }
}
