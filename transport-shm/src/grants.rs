//! Grants: ranges that the peer reads by itself, until they are revoked.
//!
//! The owner lists them in a table in its arena. The reader looks a grant up, copies, and then checks that the entry is
//! still there, so a revocation waits for nobody. It copies from a mapping if the range is in a file, and has the
//! kernel copy otherwise. Nothing is ever written this way, since a mapping cannot be taken back.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use telpher_memory::{Arena, Block, FileId, GrantId, PeerFile, Span, finish_stores};

use crate::link::Link;
use crate::poll_set::Channel;

/// The table's entries. Its pages take memory only once they are used.
const ENTRIES: u64 = 4096;

/// A grant is in one of this many entries from the one that its id selects, or else it is not listed.
const PROBES: u64 = 16;

/// An entry is the id, which is zero while it is free, and then these words.
const ENTRY_BYTES: u64 = 64;
const FIELDS: usize = 5;

/// The files that a reader keeps mapped for one peer.
const MAPPED_FILES: usize = 64;

/// Where a granted range is.
struct Entry {
    address: u64,
    len: u64,
    /// With the range's offset there.
    file: Option<(FileId, usize)>,
}

impl Entry {
    fn encode(&self) -> [u64; FIELDS] {
        let (descriptor, inode, offset) = self.file.map_or((u64::MAX, 0, 0), |(file, offset)| {
            (file.descriptor.into(), file.inode, offset as u64)
        });
        [self.address, self.len, descriptor, inode, offset]
    }

    fn decode([address, len, descriptor, inode, offset]: [u64; FIELDS]) -> Self {
        let file = descriptor.try_into().map(|descriptor| FileId { descriptor, inode });
        Self { address, len, file: file.ok().map(|file| (file, offset as usize)) }
    }
}

/// The offsets in a table at which `id` may be.
fn places(id: GrantId) -> impl Iterator<Item = u64> {
    // Ids are consecutive, and long-lived ones must not crowd together.
    let first = id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - ENTRIES.ilog2());
    (first..first + PROBES).map(|index| index % ENTRIES * ENTRY_BYTES)
}

/// Both directions of a link.
#[derive(Debug, Default)]
pub(crate) struct Grants {
    table: Option<Block>,
    /// This side's grants, with their places in the table.
    listed: HashMap<GrantId, (usize, Span)>,
    /// The peer's files, the most recently used first. `None` if one cannot be mapped.
    files: Vec<(FileId, Option<PeerFile>)>,
}

impl Channel<Link> {
    pub fn grant(&mut self, arena: &Arena, id: GrantId, memory: &Span) -> Option<()> {
        if self.link.grants.table.is_none() {
            let table = arena.allocate((ENTRIES * ENTRY_BYTES) as usize).ok()?;
            self.ours().grant_table.store(arena.offset_of(&table)? + 1, Relaxed);
            self.link.grants.table = Some(table);
        }
        let Grants { table, listed, .. } = &mut self.link.grants;
        let table = table.as_ref()?.mapping();
        let is_free = |&place: &usize| {
            let mut id = [0; 8];
            table.read(place, &mut id);
            id == [0; 8]
        };
        let place = places(id).map(|place| place as usize).find(is_free)?;
        let address = memory.as_ptr().expose_provenance() as u64;
        let entry = Entry { address, len: memory.len() as u64, file: memory.file() };
        table.write(place + 8, entry.encode().map(u64::to_ne_bytes).as_flattened());
        fence(Release);
        table.write(place, &id.0.to_ne_bytes());
        listed.insert(id, (place, memory.clone()));
        Some(())
    }

    pub fn revoke(&mut self, id: GrantId) {
        let Grants { table, listed, .. } = &mut self.link.grants;
        if let (Some(table), Some((place, _memory))) = (table, listed.remove(&id)) {
            table.mapping().write(place, &[0; 8]);
            // The program may change the memory next.
            finish_stores();
        }
    }

    /// Whether the entry at `place` of the peer's arena is that of `id`. Earlier reads come before, and later ones after.
    fn is_listed_at(&mut self, place: u64, id: GrantId) -> bool {
        let mut found = [0; 8];
        fence(Acquire);
        let is_read = self.arena().and_then(|arena| arena.read(place, &mut found)).is_ok();
        fence(Acquire);
        is_read && found == id.0.to_ne_bytes()
    }

    /// The place and the entry of one of the peer's grants, if that has at least `len` bytes.
    fn look_up(&mut self, id: GrantId, len: usize) -> Option<(u64, Entry)> {
        let table = self.theirs().grant_table.load(Relaxed).checked_sub(1).filter(|_| id.0 != 0)?;
        let mut places = places(id).map(|place| table.saturating_add(place));
        let place = places.find(|&place| self.is_listed_at(place, id))?;
        let mut words = [[0; 8]; FIELDS];
        self.arena().ok()?.read(place + 8, words.as_flattened_mut()).ok()?;
        let entry = Entry::decode(words.map(u64::from_ne_bytes));
        (self.is_listed_at(place, id) && entry.len >= len as u64).then_some((place, entry))
    }

    pub fn reaches(&mut self, id: GrantId, len: usize) -> bool {
        self.look_up(id, len)
            .is_some_and(|(_, entry)| entry.file.is_some() || self.link.heap.denial().is_none())
    }

    pub fn read_granted(&mut self, id: GrantId, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let found = self.look_up(id, offset.saturating_add(into.len()));
        let (place, entry) = found.ok_or(io::ErrorKind::NotFound)?;
        let mapped = entry.file.and_then(|(file, start)| Some((self.link.map(file)?, start)));
        let copied = match mapped {
            Some((file, start)) => file.read(start.saturating_add(offset), into),
            None => self.read_heap(entry.address.wrapping_add(offset as u64), into),
        };
        let result = match self.is_listed_at(place, id) {
            true => copied.and_then(|()| self.check_open()),
            false => Err(io::ErrorKind::NotFound.into()),
        };
        // These may be bytes that the owner has written since.
        result.inspect_err(|_| into.fill(0))
    }
}

impl Link {
    fn map(&mut self, file: FileId) -> Option<&PeerFile> {
        let files = &mut self.grants.files;
        match files.iter().position(|(id, _)| *id == file) {
            Some(index) => files[..=index].rotate_right(1),
            None => {
                // The owner has closed the file that had this descriptor before.
                files.retain(|(id, _)| id.descriptor != file.descriptor);
                files.truncate(MAPPED_FILES - 1);
                files.insert(0, (file, PeerFile::open(self.heap.pid(), file).ok()));
            }
        }
        files[0].1.as_ref()
    }
}
