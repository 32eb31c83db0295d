//! The target of one-sided operations: this endpoint's parts of windows, and its regions.
//!
//! A window's part is freed when the last rank that holds it sends `Release`, which names the part. A rank that fails
//! while the window is being made may never learn that name. So making a window ends with a barrier, and a part goes
//! through three [phases](PartPhase).
//!
//! A region is a part that one peer may use. Requests reach it on every transport, and are applied under the endpoint's
//! lock. The transport is given a grant of it too, which is revoked with it. So no access can land once the region has
//! been removed. A request for a region that is not there, or for more than was exposed, is *rejected*: its access fails,
//! and the link goes on.

mod locks;
mod paging;
mod requests;
#[cfg(test)]
mod tests;

use foldhash::{HashMap, HashSet};
use telpher_memory::Span;

use self::locks::LockQueue;
use self::requests::Incoming;
pub(crate) use self::requests::IncomingRequest;
use crate::memory::{Exposed, Pages};
use crate::peer::PeerId;
use crate::protocol::cx::{Cx, Garbage};
use crate::protocol::group::Group;
use crate::protocol::table::PeerMap;
use crate::protocol::wire::{CollectiveTag, ContextId, WindowId};
use crate::transport::Remote;

#[derive(Default)]
pub(crate) struct RmaTarget {
    parts: HashMap<WindowId, Part>,
    last_id: u64,
    incoming: PeerMap<Incoming>,
    /// The origins whose next request has found an accumulate lock taken.
    awaiting_lock: Vec<PeerId>,
    /// The parts that have been freed, until [`next_freed`](Self::next_freed) reports them.
    freed: Vec<WindowId>,
    /// The regions that were exposed before their link was up. Some have been revoked.
    ungranted: PeerMap<Vec<WindowId>>,
}

struct Part {
    memory: PartMemory,
    /// The ranks that may still touch it. This rank is one of them.
    holders: HashSet<PeerId>,
    phase: PartPhase,
    locks: LockQueue,
    /// If a device does its atomics: the transport, and the part's address there.
    device: Option<(usize, Remote)>,
    /// The atomics that this rank's device has yet to finish on it.
    device_atomics: usize,
    /// Its holders may have slices of it.
    is_frozen: bool,
    /// One of those has lost its link without releasing it. That rank may be alive, and still reading.
    must_stay: bool,
}

pub(crate) enum PartMemory {
    Window {
        pages: Pages,
        exposed: Exposed,
    },
    /// With the one peer that may use it. Its owner keeps a clone, so dropping this frees nothing.
    Region(Span, PeerId),
}

/// Where this rank is in the making of a part's window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PartPhase {
    /// Before the barrier. No other rank can have the window yet, so only this rank's hold counts.
    Unshared,
    /// In the barrier of this collective, or failed there. A rank's abort of the collective releases its hold too.
    Sharing(ContextId, CollectiveTag),
    /// Every holder knows the part's id. Sequence numbers wrap, so the collective's tag must not be kept.
    Made,
}

impl Part {
    fn window(&self) -> Option<(&Pages, &Exposed)> {
        let PartMemory::Window { pages, exposed } = &self.memory else { return None };
        Some((pages, exposed))
    }

    fn into_pages(self) -> Option<Pages> {
        if let PartMemory::Window { pages, .. } = self.memory { Some(pages) } else { None }
    }
}

impl RmaTarget {
    /// Parts are numbered from after `last_id`.
    pub fn new(last_id: u64) -> Self {
        Self { last_id, ..Self::default() }
    }

    /// The component's one event: a part has been freed, so no more notifications to it are wanted. It can follow
    /// any request, and whatever frees, revokes or releases a part.
    #[inline]
    pub fn next_freed(&mut self) -> Option<WindowId> {
        self.freed.pop()
    }

    /// Moves the ids to a range that follows from `random`, so that another endpoint's ids mean nothing here.
    pub fn randomise_window_ids(&mut self, random: u32) {
        self.last_id += u64::from(random) << 30;
    }

    /// An id that has never been used.
    pub fn next_id(&mut self) -> WindowId {
        self.last_id += 1;
        WindowId(self.last_id)
    }

    /// Lets the members of `group` that have not gone reach `memory`.
    pub fn expose(&mut self, cx: &Cx, id: WindowId, memory: PartMemory, group: &Group) {
        let holders =
            group.members().map(|it| it.peer).filter(|&peer| !cx.links.has_gone(peer)).collect();
        let phase =
            if let PartMemory::Region(..) = memory { PartPhase::Made } else { PartPhase::Unshared };
        let (locks, device, device_atomics, is_frozen, must_stay) = Default::default();
        let part =
            Part { memory, holders, phase, locks, device, device_atomics, is_frozen, must_stay };
        self.parts.insert(id, part);
    }

    pub fn freeze_part(&mut self, id: WindowId) {
        self.parts.entry(id).and_modify(|part| part.is_frozen = true);
    }

    pub fn set_phase(&mut self, id: WindowId, phase: PartPhase) {
        self.parts.entry(id).and_modify(|part| part.phase = phase);
    }

    pub fn has_parts(&self) -> bool {
        !self.parts.is_empty()
    }

    /// The address at which `peer` can reach a part without requests, if it can.
    pub fn part_address(&self, cx: &Cx, id: WindowId, peer: PeerId) -> Option<Remote> {
        let transport = cx.links.transports().get(cx.links[peer].transport()?)?;
        transport.expose(peer, self.parts.get(&id)?.window()?.0)
    }

    /// Leaves the atomics of a part to a device, if one has it registered. Returns whether one has.
    ///
    /// A device's atomics are not atomic against a CPU's. So a rank that cannot ask that device itself, as this rank
    /// cannot, sends a request, and this rank passes it to the device.
    pub fn use_device_atomics(&mut self, cx: &mut Cx, id: WindowId) -> bool {
        let (me, Some(part)) = (cx.links.me(), self.parts.get_mut(&id)) else { return false };
        part.device =
            cx.links.transports_mut().iter_mut().enumerate().find_map(|(index, transport)| {
                transport.offload().filter(|device| device.has_atomics())?;
                Some((index, transport.expose(me, part.window()?.0)?))
            });
        part.device.is_some()
    }

    /// Has the transport grant a region, at once or when the link comes up.
    pub fn grant(&mut self, cx: &mut Cx, id: WindowId) {
        let Some(&Part { memory: PartMemory::Region(ref span, peer), .. }) = self.parts.get(&id)
        else {
            return;
        };
        if cx.links[peer].has_connected() || cx.links[peer].has_ended() {
            cx.links.grant(peer, id.into(), span);
        } else {
            self.ungranted.or_default(peer).push(id);
        }
    }

    /// Grants the regions that have waited for a link to come up.
    #[inline]
    pub fn grant_waiting(&mut self, cx: &mut Cx, peer: PeerId) {
        if self.ungranted.get(peer).is_some() {
            self.ungranted
                .remove(peer)
                .into_iter()
                .flat_map(|ids| ids.into_iter())
                .for_each(|id| self.grant(cx, id));
        }
    }

    /// Removes a region. Peers that wait for its lock get it, and their accesses then fail.
    pub fn revoke(&mut self, cx: &mut Cx, id: WindowId) {
        let Some(Part { memory: PartMemory::Region(_, peer), locks, .. }) = self.parts.remove(&id)
        else {
            unreachable!("a region is revoked once");
        };
        cx.links.revoke(peer, id.into(), false);
        locks.grant_all(cx);
        self.freed.push(id);
    }

    /// Frees a window's part that no other rank knows of, or still holds.
    pub fn free(&mut self, cx: &mut Cx, id: WindowId) {
        if let Some(part) = self.parts.remove(&id) {
            let garbage = if part.must_stay { Garbage::Abandoned } else { Garbage::Pages };
            cx.effects.free_later(part.into_pages().map(garbage));
        }
        self.freed.push(id);
    }

    fn free_if_unused(&mut self, cx: &mut Cx, id: WindowId) {
        let Some(part) = self.parts.get(&id).filter(|part| part.window().is_some()) else { return };
        let is_held = match part.phase {
            PartPhase::Unshared => part.holders.contains(&cx.links.me()),
            PartPhase::Sharing(..) | PartPhase::Made => !part.holders.is_empty(),
        };
        if !is_held && part.device_atomics == 0 {
            self.free(cx, id);
        }
    }

    /// Ends the hold of `peer` on a part, and its locks there.
    fn release(&mut self, cx: &mut Cx, peer: PeerId, id: WindowId) {
        if let Some(part) = self.parts.get_mut(&id) {
            part.holders.remove(&peer);
            part.locks.unlock_all(cx, peer);
            self.free_if_unused(cx, id);
        }
    }

    /// Ends all the holds of a peer that has gone.
    pub fn release_all(&mut self, cx: &mut Cx, peer: PeerId) {
        for part in self.parts.values_mut() {
            part.must_stay |= part.is_frozen && part.holders.contains(&peer);
        }
        for id in self.parts.keys().copied().collect::<Vec<_>>() {
            self.release(cx, peer, id);
        }
    }

    /// Ends the hold of a peer that has aborted a collective, if that collective was making a window.
    pub fn on_abort(&mut self, cx: &mut Cx, peer: PeerId, context: ContextId, tag: CollectiveTag) {
        let unmade =
            self.parts.iter().find(|(_, part)| part.phase == PartPhase::Sharing(context, tag));
        unmade.map(|(&id, _)| id).inspect(|&id| self.release(cx, peer, id));
    }

    /// Releases the accumulate locks and the window locks of a peer whose link has ended.
    pub fn unlock_for(&mut self, cx: &mut Cx, peer: PeerId) {
        for lock in self.parts.values().filter_map(|part| part.window()?.1.accumulate_lock()) {
            _ = peer != cx.links.me() && lock.release(peer);
        }
        self.unlock_all(cx, peer);
        self.on_accumulate_lock_released(cx);
    }

    fn unlock_all(&mut self, cx: &mut Cx, peer: PeerId) {
        cx.budget.request_yield();
        self.parts.values_mut().for_each(|part| part.locks.unlock_all(cx, peer));
    }

    /// Gives up every window's part without clearing it: a peer that has it mapped, and has not yet heard
    /// of the close, must not read zeros.
    pub fn abandon_windows(&mut self, cx: &mut Cx) {
        let windows = self.parts.extract_if(|_, part| part.window().is_some());
        cx.effects
            .free_later(windows.filter_map(|(_, part)| part.into_pages()).map(Garbage::Abandoned));
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> usize {
        self.parts.len() + self.incoming.values().map(Incoming::records).sum::<usize>()
    }
}
