//! This rank's parts of windows, with its [regions](super::regions), and how it reaches other ranks'.
//!
//! A window's part is freed when its last holder lets go, with an order that names the part. A rank that fails in
//! the window's making may never learn that name. So the making ends with a barrier, and has three [`Phase`]s.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::HashSet;

use super::envelope::Context;
use super::frame::{Command, Control};
use super::locks::LockQueue;
use super::outbound::Asker;
use super::{CollectiveTag, Core, Garbage, Group};
use crate::Result;
use crate::memory::{AccumulateLock, Exposed, Loan, Pages};
use crate::peer::PeerId;
use crate::transport::Remote;

/// An endpoint's name for one of its parts. None is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowId(pub u64);

impl WindowId {
    /// In orders that are about no window.
    pub const NONE: Self = Self(u64::MAX);
}

pub(super) struct Part {
    pub backing: Backing,
    /// The ranks, this one too, that may still touch it.
    holders: HashSet<PeerId>,
    phase: Phase,
    pub locks: LockQueue,
    /// If its atomics are the device's: the transport, and the part's address there.
    pub device: Option<(usize, Remote)>,
    /// The atomics that this rank's device has yet to finish on it.
    pub counting: usize,
}

/// Where a part's owner is in the making of its window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Before the barrier. No rank can have the window, so only the owner's hold counts.
    Unshared,
    /// In the barrier of this collective, or failed there. A rank's report that it has failed in it lets go too.
    Sharing(Context, CollectiveTag),
    /// Every holder knows the part's name. Serial numbers wrap, so the stamp must not be kept.
    Made,
}

pub(super) enum Backing {
    Window { pages: Pages, memory: Exposed },
    Region(Loan),
}

impl Part {
    pub fn window(&self) -> Option<(&Pages, &Exposed)> {
        match &self.backing {
            Backing::Window { pages, memory } => Some((pages, memory)),
            Backing::Region(_) => None,
        }
    }

    /// A region needs none, since only its owner touches it.
    pub fn latch(&self) -> Option<AccumulateLock<'_>> {
        self.window()?.1.latch()
    }

    fn into_pages(self) -> Option<Pages> {
        if let Backing::Window { pages, .. } = self.backing { Some(pages) } else { None }
    }

    fn is_unused(&self, owner: PeerId) -> bool {
        let is_held = match self.phase {
            Phase::Unshared => self.admits(owner),
            Phase::Sharing(..) | Phase::Made => !self.holders.is_empty(),
        };
        !is_held && self.counting == 0
    }

    pub fn admits(&self, peer: PeerId) -> bool {
        self.holders.contains(&peer)
    }
}

/// The best way to a part.
pub(crate) enum PartAccess {
    /// The flag is cleared when the owner closes or is lost, or this rank closes.
    Mapped(Exposed, Arc<AtomicBool>),
    Device(Remote),
    Frames,
}

impl Core {
    /// Exposes `memory`, which lies in `pages`, to a group that is making a window.
    pub fn expose(&mut self, pages: Pages, memory: Exposed, group: Arc<Group>) -> WindowId {
        self.add_part(Backing::Window { pages, memory }, group, Phase::Unshared)
    }

    /// Notes that this rank enters the barrier of the collective that is making a window, unless that has failed.
    pub fn share(
        &mut self,
        window: WindowId,
        context: Context,
        stamp: CollectiveTag,
    ) -> Result<()> {
        // A member that has reported its failure will not do so again.
        self.check_collective(context, stamp, |_| false)?;
        self.advance(window, Phase::Sharing(context, stamp));
        Ok(())
    }

    /// Notes that this rank has passed that barrier.
    pub fn finish_making(&mut self, window: WindowId) {
        self.advance(window, Phase::Made);
    }

    fn advance(&mut self, window: WindowId, phase: Phase) {
        if let Some(part) = self.parts.get_mut(&window) {
            part.phase = phase;
        }
    }

    /// Has ids start at a place that follows from `random`, so that another endpoint's mean nothing here.
    pub fn scatter_window_ids(&mut self, random: u32) {
        self.next_window += u64::from(random) << 30;
    }

    pub(super) fn add_part(
        &mut self,
        backing: Backing,
        group: Arc<Group>,
        phase: Phase,
    ) -> WindowId {
        let members = group.members().map(|member| member.peer);
        let holders = members.filter(|&peer| !self.has_gone(peer)).collect();
        let id = loop {
            self.next_window += 1;
            // Contexts have fewer bits, and come round again.
            if !self.scopes.contains_key(&Context::notifications(WindowId(self.next_window))) {
                break WindowId(self.next_window);
            }
        };
        let locks = LockQueue::default();
        self.parts.insert(id, Part { backing, holders, phase, locks, device: None, counting: 0 });
        self.open_scope(Context::notifications(id), group);
        id
    }

    /// Frees a window's part that no other rank has heard of, or still holds.
    pub fn withdraw(&mut self, window: WindowId) {
        self.garbage
            .extend(self.parts.remove(&window).and_then(Part::into_pages).map(Garbage::Pages));
        self.close_scope(Context::notifications(window));
    }

    /// Whether any rank may still send orders about a window or region of this one's.
    pub fn has_parts(&self) -> bool {
        !self.parts.is_empty() && !self.transports.is_empty()
    }

    /// How `peer` can reach a part without frames, if it can.
    pub fn window_address(&self, window: WindowId, peer: PeerId) -> Option<Remote> {
        let transport = self.transports.get(self.links[peer.index()].transport)?;
        transport.expose(peer, self.parts.get(&window)?.window()?.0)
    }

    /// Chooses how to reach a part of `len` bytes that `peer` has exposed, at `remote` if at all.
    pub fn reach(
        &mut self,
        peer: PeerId,
        window: WindowId,
        remote: Option<Remote>,
        len: usize,
    ) -> PartAccess {
        let Some(remote) = remote.filter(|_| self.refusal(peer).is_ok()) else {
            return PartAccess::Frames;
        };
        let transport = self.transport(peer);
        if transport.offload().is_some() {
            return PartAccess::Device(remote);
        }
        match transport.direct().and_then(|d| d.map(peer, remote, Exposed::footprint(len)).ok()) {
            Some(mapping) => self.reach_mapped(peer, window, Exposed::new(Arc::new(mapping), len)),
            None => PartAccess::Frames,
        }
    }

    pub fn reach_mapped(&mut self, peer: PeerId, window: WindowId, memory: Exposed) -> PartAccess {
        let link = &mut self.links[peer.index()];
        let is_open = link.refusal.is_none();
        if is_open {
            link.outbound().mapped.insert(window, memory.clone());
        }
        let flag = link.open_flag.get_or_insert_with(|| Arc::new(AtomicBool::new(is_open)));
        PartAccess::Mapped(memory, flag.clone())
    }

    /// Tells the owner of a part whose latch this rank has released, and found reserved.
    pub fn announce_unlatched(&mut self, owner: PeerId) {
        self.queue_control(owner, Control::Unlatched);
    }

    /// Waits for this rank's other threads to leave the latches of a peer that takes no more
    /// accesses. Once the link has ended, that peer frees whatever they seem to hold.
    pub(super) fn leave_latches(&mut self, peer: PeerId) {
        let Some(outbound) = &mut self.links[peer.index()].outbound else { return };
        for (_, memory) in outbound.mapped.drain() {
            memory.latch().inspect(|latch| latch.outwait(self.me));
            self.garbage.push(Garbage::Mapping(memory));
        }
    }

    /// Tells `peer` that this rank has finished with a part of that peer's.
    pub fn release(&mut self, peer: PeerId, window: WindowId) {
        if let Some(outbound) = &mut self.links[peer.index()].outbound {
            self.garbage.extend(outbound.mapped.remove(&window).map(Garbage::Mapping));
        }
        self.tell(peer, window, Command::Release, Asker::Nobody);
    }

    pub(super) fn on_release(&mut self, peer: PeerId, window: WindowId) {
        if let Some(part) = self.parts.get_mut(&window) {
            part.holders.remove(&peer);
            self.unlock_all(peer, window);
            self.free_if_unused(window);
        }
    }

    /// Lets go for a `peer` that has failed in a collective, if that was making a window.
    pub(super) fn release_unmade(&mut self, peer: PeerId, context: Context, stamp: CollectiveTag) {
        let unmade =
            self.parts.iter().find(|(_, part)| part.phase == Phase::Sharing(context, stamp));
        if let Some((&window, _)) = unmade {
            self.on_release(peer, window);
        }
    }

    pub(super) fn free_if_unused(&mut self, window: WindowId) {
        if self
            .parts
            .get(&window)
            .is_some_and(|part| part.window().is_some() && part.is_unused(self.me))
        {
            self.withdraw(window);
        }
    }

    /// Frees the latches and locks that a peer whose link has ended was holding.
    pub(super) fn unlatch_and_unlock(&mut self, peer: PeerId) {
        for latch in self.parts.values().filter_map(Part::latch) {
            _ = peer != self.me && latch.release(peer);
        }
        self.unlock_everywhere(peer);
        self.on_unlatched();
    }

    pub(super) fn release_all_held_by(&mut self, peer: PeerId) {
        for window in self.parts.keys().copied().collect::<Vec<_>>() {
            self.on_release(peer, window);
        }
    }

    /// Lets go of every window's part without clearing it: a peer that has it mapped, and has not yet heard
    /// of the close, must not read zeros.
    pub(super) fn abandon_parts(&mut self) {
        let windows = self.parts.extract_if(|_, part| part.window().is_some());
        self.garbage
            .extend(windows.filter_map(|(_, part)| part.into_pages()).map(Garbage::Abandoned));
    }
}
