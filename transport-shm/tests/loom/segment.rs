//! The shared memory of `src/segment.rs`, made of parts that loom watches.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::geometry::{Geometry, LINE};
use crate::ring::{Slot, Status};

#[derive(Debug)]
struct Memory {
    geometry: Geometry,
    status: Status,
    slots: Vec<Slot>,
    /// Loom fails the test if two threads use one of these lines without ordering.
    lines: Vec<UnsafeCell<()>>,
    /// Loom does not see this lock, which therefore orders nothing.
    bulk: Mutex<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub struct RingMemory(Arc<Memory>);

impl RingMemory {
    #[allow(clippy::arc_with_non_send_sync, reason = "loom's threads share one real thread")]
    pub fn new(geometry: Geometry) -> Self {
        Self(Arc::new(Memory {
            geometry,
            status: Status::default(),
            slots: (0..geometry.slots()).map(|_| Slot::default()).collect(),
            lines: (0..geometry.bulk() / LINE).map(|_| UnsafeCell::new(())).collect(),
            bulk: Mutex::new(vec![0; geometry.bulk() as usize]),
        }))
    }

    pub fn geometry(&self) -> Geometry {
        self.0.geometry
    }

    pub fn status(&self) -> &Status {
        &self.0.status
    }

    pub fn slot(&self, place: u32) -> &Slot {
        &self.0.slots[place as usize]
    }

    pub fn read_bulk<R>(&self, offset: u32, len: usize, read: impl FnOnce(&[u8]) -> R) -> R {
        let range = offset as usize..offset as usize + len;
        self.lines(&range).iter().for_each(|line| line.with(|_| ()));
        read(&self.0.bulk.lock().unwrap()[range])
    }

    pub fn write_bulk(&mut self, offset: u32, len: usize, write: impl FnOnce(&mut [u8])) {
        let range = offset as usize..offset as usize + len;
        self.lines(&range).iter().for_each(|line| line.with_mut(|_| ()));
        write(&mut self.0.bulk.lock().unwrap()[range]);
    }

    pub fn prefetch_slot_for_read(&self, _number: u32) {}

    pub fn prefetch_slot_for_write(&self, _number: u32) {}

    pub fn prefetch_bulk_for_write(&self, _offset: u32, _len: usize) {}

    fn lines(&self, bytes: &Range<usize>) -> &[UnsafeCell<()>] {
        &self.0.lines[bytes.start / LINE as usize..bytes.end.div_ceil(LINE as usize)]
    }
}

#[derive(Clone, Debug, Default)]
pub struct ReadyMask(Arc<AtomicU64>);

impl ReadyMask {
    pub fn word(&self) -> &AtomicU64 {
        &self.0
    }
}

pub fn long_copies_gain_by_prefetch() -> bool {
    false
}
