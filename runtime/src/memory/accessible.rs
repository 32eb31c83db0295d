//! Doing a verb to memory of any kind.

#![forbid(unsafe_code)]

use telpher_datatype::{Error, Reduction, SharedBytes};

use super::{Location, Opcode};

/// Memory that one-sided operations reach. Each method works on the packed bytes of `site` from `offset`
/// on, and fails without touching anything if they are not all there.
pub(crate) trait Accessible {
    fn read(&self, site: Location<'_>, offset: usize, into: &mut [u8]) -> Result<(), Error>;

    fn write(&mut self, site: Location<'_>, offset: usize, from: &[u8]) -> Result<(), Error>;

    fn reduce(
        &mut self,
        site: Location<'_>,
        offset: usize,
        reduction: Reduction,
        from: &[u8],
    ) -> Result<(), Error>;

    /// Starts to fetch the cache line at `at`, if that is worth while.
    #[inline]
    fn prepare_to_write(&self, _at: usize) {}

    /// `data` and `fetched` have the lengths that the verb calls for. For an atomic verb the caller
    /// keeps others out.
    #[inline(always)]
    fn perform(
        &mut self,
        verb: Opcode,
        site: Location<'_>,
        offset: usize,
        data: &[u8],
        fetched: &mut [u8],
    ) -> Result<(), Error> {
        if verb.fetches() > 0 {
            self.read(site, offset, fetched)?;
            telpher_memory::finish_loads();
        }
        match verb {
            Opcode::Put => self.write(site, offset, data),
            Opcode::Accumulate(reduction) | Opcode::GetAccumulate(reduction) => {
                self.reduce(site, offset, reduction, data)
            }
            Opcode::CompareAndSwap => match data.split_at(fetched.len()) {
                (expected, new) if expected == fetched => self.write(site, offset, new),
                _ => Ok(()),
            },
            Opcode::Get | Opcode::GetAtomic => Ok(()),
        }
    }
}

/// Where `len` consecutive bytes start that lie `offset` after `at`, if they are among `total`.
#[inline(always)]
pub(super) fn start(at: usize, offset: usize, len: usize, total: usize) -> Result<usize, Error> {
    let offset = at.saturating_add(offset);
    let is_inside = offset <= total && len <= total - offset;
    if is_inside { Ok(offset) } else { Err(Error::PastEnd { offset, len, total }) }
}

#[inline(always)]
pub(super) fn reduce(
    bytes: SharedBytes<'_>,
    site: Location<'_>,
    offset: usize,
    reduction: Reduction,
    from: &[u8],
) -> Result<(), Error> {
    match site.layout {
        Some(layout) => bytes.reduce_into(layout, site.at, offset, reduction, from),
        None => bytes.reduce(site.at.saturating_add(offset), reduction, from),
    }
}
