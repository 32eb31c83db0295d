//! Pooled records, under keys that do not come to mean another record when a slot is reused.

use std::ops::{Index, IndexMut};

const STALE: &str = "a key that is in use has its record";

/// Names a record. Keys travel in frames, which may arrive after the record has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct OpId {
    slot: u32,
    serial: u32,
}

impl OpId {
    /// Stands in for the key of an operation that has not been posted.
    pub const UNSET: Self = Self { slot: u32::MAX, serial: 0 };

    pub(super) fn slot(self) -> usize {
        self.slot as usize
    }

    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.slot)
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self { slot: bits as u32, serial: (bits >> 32) as u32 }
    }
}

pub(super) struct Table<T> {
    slots: Vec<(u32, Option<T>)>,
    vacant: Vec<u32>,
    /// It may wrap: a stale key would have to stay in flight for 2³² insertions to be mistaken.
    next_serial: u32,
}

impl<T> Table<T> {
    pub fn new(first_serial: u32) -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), next_serial: first_serial }
    }

    #[inline]
    pub fn insert(&mut self, record: T) -> OpId {
        self.insert_with(|| record)
    }

    /// Has the record made in its place. Copying one that has just been made, as a `Slab` does,
    /// stalls the processor for longer than the rest of posting a receive takes.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> OpId {
        let slot = self.vacant.pop().unwrap_or_else(|| self.grow());
        let serial = self.next_serial;
        self.next_serial = serial.wrapping_add(1);
        let place = &mut self.slots[slot as usize];
        place.0 = serial;
        place.1.get_or_insert_with(make);
        OpId { slot, serial }
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push((0, None));
        self.slots.len() as u32 - 1
    }

    /// Drops a record without moving it out.
    #[inline]
    pub fn discard(&mut self, key: OpId) {
        debug_assert!(self.get_mut(key).is_some());
        self.slots[key.slot()].1.take();
        self.vacant.push(key.slot);
    }

    pub fn get(&self, key: OpId) -> Option<&T> {
        let (serial, record) = self.slots.get(key.slot())?;
        record.as_ref().filter(|_| *serial == key.serial)
    }

    /// The most records that it has had at once.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn get_mut(&mut self, key: OpId) -> Option<&mut T> {
        let (serial, record) = self.slots.get_mut(key.slot())?;
        record.as_mut().filter(|_| *serial == key.serial)
    }

    /// Removes a record that is known to be there.
    #[inline]
    pub fn remove(&mut self, key: OpId) -> T {
        self.vacant.push(key.slot);
        let (serial, record) = &mut self.slots[key.slot()];
        debug_assert_eq!(*serial, key.serial);
        record.take().expect(STALE)
    }

    /// The key of the record in an occupied slot.
    #[inline]
    pub fn key_at(&self, slot: usize) -> OpId {
        OpId { slot: slot as u32, serial: self.slots[slot].0 }
    }

    /// The keys of the records that `wanted` accepts.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<OpId> {
        let records = self.slots.iter().enumerate();
        let records = records.filter(|(_, (_, record))| record.as_ref().is_some_and(&wanted));
        records.map(|(slot, _)| self.key_at(slot)).collect()
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }
}

impl<T> Index<OpId> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: OpId) -> &T {
        let (serial, record) = &self.slots[key.slot()];
        debug_assert_eq!(*serial, key.serial);
        record.as_ref().expect(STALE)
    }
}

impl<T> IndexMut<OpId> for Table<T> {
    #[inline]
    fn index_mut(&mut self, key: OpId) -> &mut T {
        let (serial, record) = &mut self.slots[key.slot()];
        debug_assert_eq!(*serial, key.serial);
        record.as_mut().expect(STALE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_key_misses_the_slots_next_record_across_the_wrap() {
        let mut table = Table::new(u32::MAX);
        let old = table.insert("old");
        table.remove(old);
        let new = table.insert("new");
        assert_eq!(old.slot(), new.slot());
        assert_eq!(table.get_mut(old), None);
        assert_eq!(table.get_mut(OpId::from_bits(new.to_bits())), Some(&mut "new"));
    }
}
