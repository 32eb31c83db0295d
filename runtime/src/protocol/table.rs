//! Tables of records: by the id of an operation, and by peer.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::peer::PeerId;

const STALE: &str = "an id that is in use has its record";

/// Names a record. Ids travel in frames, which may arrive after the record has gone, so an id does not come to mean
/// another record when its slot is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct OpId {
    slot: u32,
    serial: u32,
}

impl OpId {
    /// Stands in for the id of an operation that has not been posted.
    pub const UNSET: Self = Self { slot: u32::MAX, serial: 0 };

    pub(super) fn slot(self) -> usize {
        self.slot as usize
    }

    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.serial) << 32 | u64::from(self.slot)
    }

    pub(super) const fn from_bits(bits: u64) -> Self {
        Self { slot: bits as u32, serial: (bits >> 32) as u32 }
    }
}

/// Names an operation of any kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OpRef {
    Send(OpId),
    Receive(OpId),
    /// The transfer of the long message in this slot, whichever receive holds it. The slot may have been used again.
    Message(usize),
    Access(OpId),
    /// A list of pages that is moved in place.
    List(OpId),
    Agreement(OpId),
}

pub(super) struct Table<T> {
    slots: Vec<(u32, Option<T>)>,
    vacant: Vec<u32>,
    /// It may wrap: a stale id would have to stay in flight for 2³² insertions to be mistaken.
    next_serial: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<T> Table<T> {
    pub fn new(first_serial: u32) -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), next_serial: first_serial }
    }

    #[inline]
    pub fn insert(&mut self, record: T) -> OpId {
        self.insert_with(|| record)
    }

    /// Builds the record in place. Copying a record that has just been written, as a `Slab` does,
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
    #[inline(always)]
    pub fn discard(&mut self, id: OpId) {
        debug_assert!(self.get_mut(id).is_some());
        self.slots[id.slot()].1 = None;
        self.vacant.push(id.slot);
    }

    pub fn get(&self, id: OpId) -> Option<&T> {
        let (serial, record) = self.slots.get(id.slot())?;
        record.as_ref().filter(|_| *serial == id.serial)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.vacant.len() == self.slots.len()
    }

    /// The most records that it has had at once.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut T> {
        let (serial, record) = self.slots.get_mut(id.slot())?;
        record.as_mut().filter(|_| *serial == id.serial)
    }

    /// Removes a record that is known to be there.
    #[inline]
    pub fn remove(&mut self, id: OpId) -> T {
        self.vacant.push(id.slot);
        let (serial, record) = &mut self.slots[id.slot()];
        debug_assert_eq!(*serial, id.serial);
        record.take().expect(STALE)
    }

    /// The id of the record in an occupied slot.
    #[inline]
    pub fn id_at(&self, slot: usize) -> OpId {
        OpId { slot: slot as u32, serial: self.slots[slot].0 }
    }

    /// The ids of the records that `wanted` accepts.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<OpId> {
        let records = self.slots.iter().enumerate();
        let records = records.filter(|(_, (_, record))| record.as_ref().is_some_and(&wanted));
        records.map(|(slot, _)| self.id_at(slot)).collect()
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }
}

impl<T> Index<OpId> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: OpId) -> &T {
        let (serial, record) = &self.slots[id.slot()];
        debug_assert_eq!(*serial, id.serial);
        record.as_ref().expect(STALE)
    }
}

impl<T> IndexMut<OpId> for Table<T> {
    #[inline]
    fn index_mut(&mut self, id: OpId) -> &mut T {
        let (serial, record) = &mut self.slots[id.slot()];
        debug_assert_eq!(*serial, id.serial);
        record.as_mut().expect(STALE)
    }
}

/// A value for some of an endpoint's peers. Each of the others takes at most one word.
pub(super) struct PeerMap<T>(Vec<Option<Box<T>>>);

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PeerMap<T> {
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.0.get(peer.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.index())?.as_deref_mut()
    }

    #[inline]
    pub fn or_default(&mut self, peer: PeerId) -> &mut T
    where
        T: Default,
    {
        self.slot(peer).get_or_insert_default()
    }

    pub fn insert(&mut self, peer: PeerId, value: T) {
        *self.slot(peer) = Some(Box::new(value));
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<T>> {
        self.0.get_mut(peer.index())?.take()
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(Option::as_deref)
    }

    #[inline]
    fn slot(&mut self, peer: PeerId) -> &mut Option<Box<T>> {
        if peer.index() >= self.0.len() {
            self.0.resize_with(peer.index() + 1, || None);
        }
        &mut self.0[peer.index()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_id_misses_the_slots_next_record_across_the_wrap() {
        let mut table = Table::new(u32::MAX);
        let old = table.insert("old");
        table.remove(old);
        let new = table.insert("new");
        assert_eq!(old.slot(), new.slot());
        assert_eq!(table.get_mut(old), None);
        assert_eq!(table.get_mut(OpId::from_bits(new.to_bits())), Some(&mut "new"));
    }
}
