//! The advisory locks of a part, which its owner grants in the order of asking.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::bundle::OUTSIDE;
use super::frame::{Command, Control, Violation};
use super::outbound::Asker;
use super::table::OpId;
use super::waiters::Waiter;
use super::{Core, WindowId};
use crate::peer::PeerId;

/// The most requests for the lock of one region. More are refused, since its peer need not be trusted.
const REGION_LOCKS: usize = 1 << 12;

#[derive(Default)]
pub(super) struct LockQueue {
    holders: HashSet<(PeerId, OpId)>,
    /// Whether the one holder has it to itself.
    is_exclusive: bool,
    /// By their place in the order of asking.
    waiting: BTreeMap<u64, Request>,
    places: HashMap<(PeerId, OpId), u64>,
}

#[derive(Clone, Copy)]
struct Request {
    peer: PeerId,
    lock: OpId,
    is_exclusive: bool,
}

impl LockQueue {
    fn len(&self) -> usize {
        self.holders.len() + self.waiting.len()
    }

    fn push(&mut self, request: Request) {
        let place = self.waiting.last_key_value().map_or(0, |(last, _)| last + 1);
        self.waiting.insert(place, request);
        self.places.insert((request.peer, request.lock), place);
    }

    /// Ends a lock, or the request for it.
    fn remove(&mut self, name: (PeerId, OpId)) {
        self.holders.remove(&name);
        self.places.remove(&name).and_then(|place| self.waiting.remove(&place));
    }

    fn grant_next(&mut self) -> Option<Request> {
        let next = self.waiting.first_entry()?;
        let can_share = !next.get().is_exclusive && !self.is_exclusive;
        let next = (self.holders.is_empty() || can_share).then(|| next.remove())?;
        self.places.remove(&(next.peer, next.lock));
        self.holders.insert((next.peer, next.lock));
        self.is_exclusive = next.is_exclusive;
        Some(next)
    }
}

impl Core {
    /// Asks for a lock. The access ends when it is granted, and its key then names the lock.
    pub fn post_lock(
        &mut self,
        peer: PeerId,
        window: WindowId,
        is_exclusive: bool,
        owner: Waiter,
    ) -> OpId {
        let lock = self.post_wait(peer, owner);
        let is_queued =
            self.tell(peer, window, Command::Lock { lock, is_exclusive }, Asker::Access(lock));
        // It awaits the answer and the grant.
        (self.accesses[lock].is_queued, self.accesses[lock].awaited) = (is_queued, 2);
        lock
    }

    /// Gives up a request. One that has not left is withdrawn, so that none pile up for a stopped peer.
    pub fn cancel_lock(&mut self, peer: PeerId, window: WindowId, lock: OpId) {
        let has_left = !self.accesses[lock].is_queued;
        self.remove_access(lock);
        if has_left {
            self.unlock(peer, window, lock);
        }
    }

    pub fn unlock(&mut self, peer: PeerId, window: WindowId, lock: OpId) {
        self.tell(peer, window, Command::Unlock { lock }, Asker::Nobody);
    }

    pub(super) fn on_lock(
        &mut self,
        peer: PeerId,
        window: WindowId,
        lock: OpId,
        is_exclusive: bool,
    ) -> Result<(), Violation> {
        let part = self.parts.get_mut(&window).filter(|part| part.admits(peer)).ok_or(OUTSIDE)?;
        if part.locks.len() == REGION_LOCKS && part.window().is_none() {
            return Err(OUTSIDE);
        }
        part.locks.push(Request { peer, lock, is_exclusive });
        self.grant_locks(window);
        Ok(())
    }

    pub(super) fn on_unlock(&mut self, peer: PeerId, window: WindowId, lock: OpId) {
        let Some(part) = self.parts.get_mut(&window) else { return };
        part.locks.remove((peer, lock));
        self.grant_locks(window);
    }

    pub(super) fn unlock_everywhere(&mut self, peer: PeerId) {
        self.end_turn();
        for window in self.parts.keys().copied().collect::<Vec<_>>() {
            self.unlock_all(peer, window);
        }
    }

    /// Ends all that `peer` holds or has asked for.
    pub(super) fn unlock_all(&mut self, peer: PeerId, window: WindowId) {
        let Some(part) = self.parts.get_mut(&window) else { return };
        let LockQueue { holders, waiting, places, .. } = &mut part.locks;
        holders.retain(|(holder, _)| *holder != peer);
        waiting.retain(|_, request| request.peer != peer);
        places.retain(|(asker, _), _| *asker != peer);
        self.grant_locks(window);
    }

    /// Lets go of those that wait for the lock of a region that is being revoked. Their accesses will fail.
    pub(super) fn grant_all_locks(&mut self, region: WindowId) {
        let locks = self.parts.get_mut(&region).map(|part| std::mem::take(&mut part.locks));
        for Request { peer, lock, .. } in locks.unwrap_or_default().waiting.into_values() {
            self.queue_control(peer, Control::Granted { lock });
        }
    }

    fn grant_locks(&mut self, window: WindowId) {
        while let Some(Request { peer, lock, .. }) =
            self.parts.get_mut(&window).and_then(|part| part.locks.grant_next())
        {
            self.queue_control(peer, Control::Granted { lock });
        }
    }
}
