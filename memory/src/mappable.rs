//! The blocks of an allocator that peers may map, and so write to.
//!
//! A block that can be lent as a slice must never be among them. The list is a table at the end of the
//! allocator's file, with one word for each page before it: the length of the block that starts there, if that
//! may be mapped. The file is sparse, so only the parts of the table that are in use take memory.

#![forbid(unsafe_code)]

use std::io;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{pread, pwrite};
use rustix::param::page_size;

use crate::memfd::Memfd;

const ENTRY: u64 = size_of::<u64>() as u64;

/// Where the blocks must end, and the table begins.
pub(crate) fn table_start(file: &Memfd) -> u64 {
    let page = page_size() as u64;
    let pages = file.size() / page;
    (pages - pages.div_ceil(page / ENTRY + 1)) * page
}

fn entry_of(file: &Memfd, offset: u64) -> u64 {
    table_start(file) + offset / page_size() as u64 * ENTRY
}

/// Lets peers map a block. If the kernel refuses, they reach it through frames.
pub(crate) fn give(file: &Memfd, offset: u64, len: usize) {
    _ = pwrite(file, &(len as u64).to_ne_bytes(), entry_of(file, offset));
}

/// Removes a block from the table, and frees the table's page if that is now empty. Mappings of the block stay.
///
/// It must not run at the same time as [`give`] on the same file.
pub(crate) fn withdraw(file: &Memfd, offset: u64) {
    give(file, offset, 0);
    let mut page = vec![0; page_size()];
    let (len, entry) = (page.len() as u64, entry_of(file, offset));
    let start = entry - entry % len;
    if pread(file, &mut page[..], start).is_ok() && page.iter().all(|&byte| byte == 0) {
        _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, len);
    }
}

/// Fails unless a block that may be mapped starts at `offset`, and has `len` bytes or more.
pub(crate) fn check(file: &Memfd, offset: u64, len: usize) -> io::Result<()> {
    file.check_range(offset, len)?;
    let mut entry = [0; ENTRY as usize];
    if offset < table_start(file) && offset.is_multiple_of(page_size() as u64) {
        pread(file, &mut entry, entry_of(file, offset))?;
    }
    if u64::from_ne_bytes(entry) >= len as u64 {
        return Ok(());
    }
    let message = format!("{len} bytes at {offset} have not been exposed for mapping");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}
