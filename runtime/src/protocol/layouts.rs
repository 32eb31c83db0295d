//! The layouts that a target holds for one origin, so that each is sent once.
//!
//! The origin alone decides what goes in which slot, and says so in the same stream as the accesses
//! that use it. So the two sides always agree, and there are no misses.

use std::cell::OnceCell;

use telpher_datatype::Datatype;

use super::Core;
use super::frame::{Command, Violation};
use crate::peer::PeerId;

/// More than the 26 neighbours of a cell.
const SLOTS: usize = 32;

/// The longest wire form that is kept: some 20,000 irregular blocks, or any regular layout.
const LONGEST: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(pub u8);

/// The origin's side, the last used first.
#[derive(Default)]
pub(super) struct SentLayouts(Vec<Sent>);

struct Sent {
    slot: Slot,
    layout: Datatype,
    /// `None` if it is too long, which is worth remembering too.
    wire: Option<Vec<u8>>,
}

impl SentLayouts {
    fn find(&mut self, is_it: impl Fn(&Sent) -> bool) -> Option<&mut Sent> {
        let position = self.0.iter().position(is_it)?;
        self.0[..=position].rotate_right(1);
        self.0.first_mut()
    }
}

impl Core {
    /// The slot in which `peer` has `layout` by the time of the next order, if it can have it.
    pub(super) fn slot_for(&mut self, peer: PeerId, layout: &Datatype) -> Option<Slot> {
        let max_body = self.links[peer.index()].max_body;
        let outbound = self.links[peer.index()].outbound();
        if let Some(sent) = outbound.layouts.find(|sent| sent.layout.is_clone_of(layout)) {
            return sent.wire.is_some().then_some(sent.slot);
        }
        let wire = Some(layout.encode()).filter(|wire| wire.len() <= LONGEST);
        if let Some(sent) = outbound.layouts.find(|sent| wire.is_some() && sent.wire == wire) {
            sent.layout = layout.clone();
            return Some(sent.slot);
        }
        // A definition cannot be withdrawn, so those for a stopped peer would pile up.
        if outbound.is_backed_up() {
            return None;
        }
        let known = &mut outbound.layouts.0;
        let evicted = if known.len() == SLOTS { known.pop() } else { None };
        let slot = evicted.map_or(Slot(known.len() as u8), |sent| sent.slot);
        let mut parts = wire.iter().flat_map(|wire| wire.chunks(max_body)).peekable();
        while let Some(part) = parts.next() {
            self.command(peer, Command::Define { slot, is_last: parts.peek().is_none() }, part);
        }
        let is_held = wire.is_some();
        let sent = Sent { slot, layout: layout.clone(), wire };
        self.links[peer.index()].outbound().layouts.0.insert(0, sent);
        is_held.then_some(slot)
    }
}

/// The target's side.
#[derive(Default)]
pub(super) struct HeldLayouts {
    slots: Vec<Option<Held>>,
    /// The parts so far of a wire form.
    partial: Vec<u8>,
}

/// A layout can take fifty times the memory of its wire form. So it is kept only once it has been used, which a
/// peer that has been given no part cannot do.
struct Held {
    wire: Vec<u8>,
    layout: OnceCell<Option<Datatype>>,
}

impl HeldLayouts {
    pub fn get(&self, Slot(slot): Slot) -> Option<&Datatype> {
        let Held { wire, layout } = self.slots.get(usize::from(slot))?.as_ref()?;
        layout.get_or_init(|| Datatype::decode(wire).ok()).as_ref()
    }

    pub fn define(&mut self, slot: Slot, part: &[u8], is_last: bool) -> Result<(), Violation> {
        const BAD: Violation = Violation("a malformed layout");
        let slot = usize::from(slot.0);
        if slot >= SLOTS || self.partial.len() + part.len() > LONGEST {
            return Err(BAD);
        }
        self.partial.extend_from_slice(part);
        if is_last {
            let wire = std::mem::take(&mut self.partial);
            Datatype::decode(&wire).map_err(|_| BAD)?;
            self.slots.resize_with(self.slots.len().max(slot + 1), || None);
            self.slots[slot] = Some(Held { wire, layout: OnceCell::new() });
        }
        Ok(())
    }
}
