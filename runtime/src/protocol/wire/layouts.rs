//! The cache of layouts that a target keeps for each origin, so that a layout is sent only once.
//!
//! The origin alone decides what goes in which slot, and says so in the same stream as the requests that use the
//! slot. So the two sides always agree, and there are no misses.

use std::cell::OnceCell;

use telpher_datatype::Datatype;

use super::{Checked, Violation};

/// More than the 26 neighbours of a cell.
const SLOTS: usize = 32;

/// The longest encoding that is cached: some 20,000 irregular blocks, or any regular layout.
const MAX_ENCODED: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayoutSlot(pub u8);

/// The origin's copy of the cache, the most recently used first.
#[derive(Default)]
pub(crate) struct SentLayouts(Vec<SentLayout>);

struct SentLayout {
    slot: LayoutSlot,
    layout: Datatype,
    /// `None` if the encoding is too long to cache. Remembering that saves encoding the layout again.
    encoded: Option<Vec<u8>>,
}

impl SentLayouts {
    /// The slot of `layout`, unless it cannot be cached. If the target does not have it yet, this also gives the
    /// encoding, which the caller must send. A layout is added only if the caller `may_send`.
    pub fn slot_for(
        &mut self,
        layout: &Datatype,
        may_send: bool,
    ) -> Option<(LayoutSlot, Option<Vec<u8>>)> {
        if let Some(sent) = self.find(|sent| sent.layout.is_clone_of(layout)) {
            return sent.encoded.is_some().then_some((sent.slot, None));
        }
        let encoded = Some(layout.encode()).filter(|encoded| encoded.len() <= MAX_ENCODED);
        if let Some(sent) = self.find(|sent| encoded.is_some() && sent.encoded == encoded) {
            sent.layout = layout.clone();
            return Some((sent.slot, None));
        } else if !may_send {
            return None;
        }
        let evicted = if self.0.len() == SLOTS { self.0.pop() } else { None };
        let slot = evicted.map_or(LayoutSlot(self.0.len() as u8), |sent| sent.slot);
        self.0.insert(0, SentLayout { slot, layout: layout.clone(), encoded: encoded.clone() });
        encoded.is_some().then_some((slot, encoded))
    }

    /// Moves the entry that it finds to the front.
    fn find(&mut self, is_wanted: impl Fn(&SentLayout) -> bool) -> Option<&mut SentLayout> {
        let position = self.0.iter().position(is_wanted)?;
        self.0[..=position].rotate_right(1);
        self.0.first_mut()
    }
}

/// The target's side.
#[derive(Default)]
pub(crate) struct LayoutCache {
    slots: Vec<Option<CachedLayout>>,
    /// What has arrived of the next encoding.
    partial: Vec<u8>,
}

/// A decoded layout can take fifty times the memory of its encoding. So it is kept only once an access has used
/// it, which a peer without a window or a region cannot bring about.
struct CachedLayout {
    encoded: Vec<u8>,
    decoded: OnceCell<Option<Datatype>>,
}

impl LayoutCache {
    pub fn get(&self, LayoutSlot(slot): LayoutSlot) -> Option<&Datatype> {
        let CachedLayout { encoded, decoded } = self.slots.get(usize::from(slot))?.as_ref()?;
        decoded.get_or_init(|| Datatype::decode(encoded).ok()).as_ref()
    }

    pub fn define(&mut self, slot: LayoutSlot, part: &[u8], is_last: bool) -> Checked {
        const BAD: Violation = Violation("a malformed layout");
        let slot = usize::from(slot.0);
        if slot >= SLOTS || self.partial.len() + part.len() > MAX_ENCODED {
            return Err(BAD);
        }
        self.partial.extend_from_slice(part);
        if is_last {
            let encoded = std::mem::take(&mut self.partial);
            Datatype::decode(&encoded).map_err(|_| BAD)?;
            self.slots.resize_with(self.slots.len().max(slot + 1), || None);
            self.slots[slot] = Some(CachedLayout { encoded, decoded: OnceCell::new() });
        }
        Ok(())
    }
}
