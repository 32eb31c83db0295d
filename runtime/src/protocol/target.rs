//! The windows that this endpoint exposes, and the puts and gets that reach them as frames.

use std::sync::Arc;

use foldhash::HashSet;
use telpher_shm::Mapping;

use super::frame::{Control, Data, Violation};
use super::table::Key;
use super::{Core, Garbage};
use crate::memory::Pages;
use crate::transport::{PeerId, Remote};

const OUTSIDE: Violation = Violation("an access outside a window");

/// An endpoint's name for one of its windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowId(pub u32);

pub(super) struct Exposed {
    pages: Pages,
    memory: Arc<Mapping>,
    len: usize,
    /// The ranks, this one too, that may still touch it. It is freed when the last lets go.
    holders: HashSet<PeerId>,
}

/// What is left to send of the answer to a get.
#[derive(Clone, Copy)]
pub(super) struct Serving {
    pub access: Key,
    pub window: WindowId,
    pub at: usize,
    pub offset: usize,
    pub end: usize,
}

impl Core {
    /// Exposes the first `len` bytes of `pages`, which `memory` maps, to every rank.
    pub fn expose(&mut self, pages: Pages, memory: Arc<Mapping>, len: usize) -> WindowId {
        let holders = self.peers().filter(|peer| !self.links[peer.index()].has_ended()).collect();
        let id = loop {
            self.next_window = self.next_window.wrapping_add(1);
            if !self.windows.contains_key(&WindowId(self.next_window)) {
                break WindowId(self.next_window);
            }
        };
        self.windows.insert(id, Exposed { pages, memory, len, holders });
        id
    }

    /// How `peer` can reach a window without frames, if it can.
    pub fn window_address(&self, window: WindowId, peer: PeerId) -> Option<Remote> {
        let transport = self.transports.get(self.links[peer.index()].transport)?;
        transport.expose(peer, &self.windows.get(&window)?.pages)
    }

    /// Tells `peer` that this rank has finished with a window of that peer's.
    pub fn release(&mut self, peer: PeerId, window: WindowId) {
        if self.closing.is_none() {
            self.queue_after_reads(peer, Control::Release { window });
        }
    }

    pub(super) fn on_release(&mut self, peer: PeerId, window: WindowId) {
        let Some(exposed) = self.windows.get_mut(&window) else { return };
        exposed.holders.remove(&peer);
        if exposed.holders.is_empty()
            && let Some(Exposed { pages, .. }) = self.windows.remove(&window)
        {
            self.garbage.push(Garbage::Pages(pages));
        }
    }

    pub(super) fn release_all_held_by(&mut self, peer: PeerId) {
        for window in self.windows.keys().copied().collect::<Vec<_>>() {
            self.on_release(peer, window);
        }
    }

    /// Lets go of every window without clearing it: a peer that has it mapped, and has not yet heard
    /// of the close, must not read zeros.
    pub(super) fn abandon_windows(&mut self) {
        let pages = self.windows.drain().map(|(_, exposed)| Garbage::Abandoned(exposed.pages));
        self.garbage.extend(pages);
    }

    fn checked(&self, peer: PeerId, window: WindowId, end: usize) -> Result<&Mapping, Violation> {
        let exposed = self.windows.get(&window);
        let exposed =
            exposed.filter(|exposed| end <= exposed.len && exposed.holders.contains(&peer));
        exposed.map(|exposed| &*exposed.memory).ok_or(OUTSIDE)
    }

    pub(super) fn on_put(
        &mut self,
        peer: PeerId,
        window: WindowId,
        at: usize,
        bytes: &[u8],
        last_of: Option<Key>,
    ) -> Result<(), Violation> {
        self.checked(peer, window, at + bytes.len())?.write(at, bytes);
        if let Some(access) = last_of {
            self.queue_control(peer, Control::Applied { access });
        }
        Ok(())
    }

    pub(super) fn on_get(&mut self, peer: PeerId, get: Serving) -> Result<(), Violation> {
        self.checked(peer, get.window, get.at + get.end)?;
        self.links[peer.index()].serving.push_back(get);
        self.schedule(peer);
        Ok(())
    }

    /// Answers a peer's gets. Returns `false` if room or fuel ran out.
    pub(super) fn serve_gets(&mut self, peer: PeerId) -> bool {
        loop {
            let link = &mut self.links[peer.index()];
            let Some(&Serving { access, window, at, offset, end }) = link.serving.front() else {
                return true;
            };
            // The get of a window that has since been freed was dropped.
            let Some(exposed) = self.windows.get(&window).filter(|_| offset < end) else {
                link.serving.pop_front();
                continue;
            };
            let (memory, len) = (exposed.memory.clone(), link.max_body.min(end - offset));
            let header = Data::Reply { access, offset }.encode();
            if !self.has_fuel()
                || !self.transmit(peer, header, len, &mut |body| memory.read(at + offset, body))
            {
                return false;
            }
            self.links[peer.index()].serving[0].offset += len;
        }
    }
}
