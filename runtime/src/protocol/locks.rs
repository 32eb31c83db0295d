//! The advisory locks of a part, which its owner grants in the order of asking.

use std::collections::VecDeque;

use super::bundle::OUTSIDE;
use super::frame::{Command, Control, Violation};
use super::outbound::Asker;
use super::table::Key;
use super::waiters::Owner;
use super::{Core, WindowId};
use crate::transport::PeerId;

/// The most requests for the lock of one region. More are refused, since its peer need not be trusted.
const REGION_LOCKS: usize = 1 << 12;

/// The requests that have been granted, and then those that wait.
#[derive(Default)]
pub(super) struct LockQueue {
    requests: VecDeque<Request>,
    granted: usize,
}

#[derive(Clone, Copy)]
struct Request {
    peer: PeerId,
    lock: Key,
    is_exclusive: bool,
}

impl LockQueue {
    fn grant_next(&mut self) -> Option<Request> {
        let next = *self.requests.get(self.granted)?;
        let can_share = !next.is_exclusive && !self.requests[0].is_exclusive;
        (self.granted == 0 || can_share).then(|| self.granted += 1).map(|()| next)
    }
}

impl Core {
    /// Asks for a lock. The access ends when it is granted, and its key then names the lock.
    pub fn post_lock(
        &mut self,
        peer: PeerId,
        window: WindowId,
        is_exclusive: bool,
        owner: Owner,
    ) -> Key {
        let lock = self.post_wait(peer, owner);
        let is_queued =
            self.tell(peer, window, Command::Lock { lock, is_exclusive }, Asker::Access(lock));
        // It awaits the answer and the grant.
        (self.accesses[lock].is_queued, self.accesses[lock].awaited) = (is_queued, 2);
        lock
    }

    /// Gives up a request. One that has not left is withdrawn, so that none pile up for a stopped peer.
    pub fn cancel_lock(&mut self, peer: PeerId, window: WindowId, lock: Key) {
        let has_left = !self.accesses[lock].is_queued;
        self.remove_access(lock);
        if has_left {
            self.unlock(peer, window, lock);
        }
    }

    pub fn unlock(&mut self, peer: PeerId, window: WindowId, lock: Key) {
        self.tell(peer, window, Command::Unlock { lock }, Asker::Nobody);
    }

    pub(super) fn on_lock(
        &mut self,
        peer: PeerId,
        window: WindowId,
        lock: Key,
        is_exclusive: bool,
    ) -> Result<(), Violation> {
        let part = self.parts.get_mut(&window).filter(|part| part.admits(peer)).ok_or(OUTSIDE)?;
        if part.locks.requests.len() == REGION_LOCKS && part.window().is_none() {
            return Err(OUTSIDE);
        }
        part.locks.requests.push_back(Request { peer, lock, is_exclusive });
        self.grant_locks(window);
        Ok(())
    }

    pub(super) fn on_unlock(&mut self, peer: PeerId, window: WindowId, lock: Key) {
        let Some(part) = self.parts.get_mut(&window) else { return };
        let LockQueue { requests, granted } = &mut part.locks;
        if let Some(position) = requests.iter().position(|r| (r.peer, r.lock) == (peer, lock)) {
            requests.remove(position);
            *granted -= usize::from(position < *granted);
            self.grant_locks(window);
        }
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
        let LockQueue { requests, granted } = &mut part.locks;
        *granted -= requests.range(..*granted).filter(|request| request.peer == peer).count();
        requests.retain(|request| request.peer != peer);
        self.grant_locks(window);
    }

    /// Lets go of those that wait for the lock of a region that is being revoked. Their accesses will fail.
    pub(super) fn grant_all_locks(&mut self, region: WindowId) {
        let locks = self.parts.get_mut(&region).map(|part| std::mem::take(&mut part.locks));
        let LockQueue { requests, granted } = locks.unwrap_or_default();
        for &Request { peer, lock, .. } in requests.range(granted..) {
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
