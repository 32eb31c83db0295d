//! A peer's blocks, mapped piece by piece as they are read.

#![forbid(unsafe_code)]

use std::io;

use crate::mappable;
use crate::mapping::Mapping;
use crate::memfd::Memfd;

/// A mapping costs only address space until it is read, so pieces are large and few.
const GRANULE: u64 = 64 << 20;
const MAX_GRANULES: usize = 16;

/// The file of another process's [`Allocator`](crate::Allocator).
#[derive(Debug)]
pub struct PeerBlocks {
    file: Memfd,
    /// Cached mappings with their offsets, the most recently used first. Offsets are never reused, so no mapping goes
    /// stale. A granule covers blocks of every kind, so it is only ever read.
    granules: Vec<(u64, Mapping)>,
}

impl PeerBlocks {
    /// Wraps the file that the peer got from [`Allocator::share`](crate::Allocator::share).
    pub fn new(file: Memfd) -> Self {
        Self { file, granules: Vec::new() }
    }

    /// Maps the block at `offset` for reading and writing.
    ///
    /// # Errors
    /// Unless the peer has [exposed](crate::Allocator::expose) all `len` bytes for mapping.
    pub fn map(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        mappable::check(&self.file, offset, len)?;
        Mapping::shared(&self.file, offset, len)
    }

    /// Fills `into` from `offset`.
    ///
    /// # Errors
    /// If the range is outside the file, or cannot be mapped.
    pub fn read(&mut self, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        self.file.check_range(offset, into.len())?;
        while !into.is_empty() {
            let within = offset % GRANULE;
            let len = into.len().min((GRANULE - within) as usize);
            let (piece, rest) = into.split_at_mut(len);
            self.granule(offset - within)?.read(within as usize, piece);
            (offset, into) = (offset + len as u64, rest);
        }
        Ok(())
    }

    fn granule(&mut self, start: u64) -> io::Result<&Mapping> {
        match self.granules.iter().position(|(offset, _)| *offset == start) {
            Some(index) => self.granules[..=index].rotate_right(1),
            None => {
                self.granules.truncate(MAX_GRANULES - 1);
                let len = GRANULE.min(self.file.size() - start) as usize;
                let mapping = Mapping::shared(&self.file, start, len)?;
                self.granules.insert(0, (start, mapping));
            }
        }
        Ok(&self.granules[0].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_cross_granules_and_keep_few_mapped() {
        let borders = 1..3 * MAX_GRANULES as u64;
        let mut blocks = PeerBlocks::new(Memfd::create("test", borders.end * GRANULE).unwrap());
        for border in borders.clone() {
            rustix::io::pwrite(&blocks.file, &(!border).to_be_bytes(), border * GRANULE - 3)
                .unwrap();
        }
        for border in borders.clone().chain(borders.rev()) {
            let mut word = [0; 8];
            blocks.read(border * GRANULE - 3, &mut word).unwrap();
            assert_eq!(u64::from_be_bytes(word), !border);
            assert!(blocks.granules.len() <= MAX_GRANULES);
        }
    }

    #[test]
    fn reads_end_with_the_file() {
        let mut blocks = PeerBlocks::new(Memfd::create("test", 5000).unwrap());
        blocks.read(4990, &mut [0; 10]).unwrap();
        for offset in [4991, GRANULE, u64::MAX - 5] {
            let error = blocks.read(offset, &mut [0; 10]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        }
    }
}
