//! The advisory lock of a part, which is granted in the order of asking.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::peer::PeerId;
use crate::protocol::cx::Cx;
use crate::protocol::table::OpId;
use crate::protocol::wire::Control;

/// An origin, and its id for the lock.
type Locker = (PeerId, OpId);

#[derive(Default)]
pub(super) struct LockQueue {
    holders: HashSet<Locker>,
    /// Whether the one holder has the lock to itself.
    is_exclusive: bool,
    /// By their place in the order of asking, with whether they want it to themselves.
    waiting: BTreeMap<u64, (Locker, bool)>,
    places: HashMap<Locker, u64>,
}

impl LockQueue {
    pub fn len(&self) -> usize {
        self.holders.len() + self.waiting.len()
    }

    pub fn lock(&mut self, cx: &mut Cx, locker: Locker, is_exclusive: bool) {
        let place = self.waiting.last_key_value().map_or(0, |(last, _)| last + 1);
        self.waiting.insert(place, (locker, is_exclusive));
        self.places.insert(locker, place);
        self.grant(cx);
    }

    /// Releases a lock, or withdraws the request for it.
    pub fn unlock(&mut self, cx: &mut Cx, locker: Locker) {
        self.holders.remove(&locker);
        self.places.remove(&locker).and_then(|place| self.waiting.remove(&place));
        self.grant(cx);
    }

    /// The same for all that `peer` holds or has asked for.
    pub fn unlock_all(&mut self, cx: &mut Cx, peer: PeerId) {
        self.holders.retain(|locker| locker.0 != peer);
        self.waiting.retain(|_, (locker, _)| locker.0 != peer);
        self.places.retain(|locker, _| locker.0 != peer);
        self.grant(cx);
    }

    fn grant(&mut self, cx: &mut Cx) {
        while let Some(next) = self.waiting.first_entry()
            && (self.holders.is_empty() || !next.get().1 && !self.is_exclusive)
        {
            let (locker @ (peer, lock), is_exclusive) = next.remove();
            self.places.remove(&locker);
            self.holders.insert(locker);
            self.is_exclusive = is_exclusive;
            cx.links.queue_control(peer, Control::LockGranted { lock });
        }
    }

    /// Ends every wait, for a region that is being revoked.
    pub fn grant_all(self, cx: &mut Cx) {
        for ((peer, lock), _) in self.waiting.into_values() {
            cx.links.queue_control(peer, Control::LockGranted { lock });
        }
    }
}
