//! The connections that a listener has accepted, and that have yet to prove the key.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A bounded pool of unfinished handshakes, each with its state `T`.
///
/// Anybody can connect and then say nothing. The owner stops accepting while the pool [is full](Self::is_full), so
/// strangers cannot use up its descriptors. A full pool evicts its oldest handshake after a short grace, so they cannot
/// keep a real peer in the kernel's backlog for long either.
#[derive(Debug)]
pub struct Acceptor<T> {
    limits: AcceptorLimits,
    /// Ids rise, so the first is the oldest.
    handshakes: BTreeMap<HandshakeId, (Instant, T)>,
    next_id: HandshakeId,
}

/// How many handshakes an [`Acceptor`] holds, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct AcceptorLimits {
    /// The most handshakes at once.
    pub capacity: usize,
    /// How long a handshake may take. [`Duration::MAX`] is no limit.
    pub timeout: Duration,
    /// How long the oldest may take while the pool is full.
    pub grace: Duration,
}

/// Names a handshake. Ids count up from zero and are never reused, so a stale event finds nothing.
pub type HandshakeId = u64;

/// Why an [`Acceptor`] has given up on a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// It has reached [`AcceptorLimits::timeout`].
    TimedOut,
    /// It has reached [`AcceptorLimits::grace`], and the pool was full.
    Evicted,
}

impl<T> Acceptor<T> {
    /// An empty pool.
    pub fn new(limits: AcceptorLimits) -> Self {
        Self { limits, handshakes: BTreeMap::new(), next_id: 0 }
    }

    /// Whether no handshake is under way.
    pub fn is_empty(&self) -> bool {
        self.handshakes.is_empty()
    }

    /// Whether new connections must wait in the kernel's backlog.
    pub fn is_full(&self) -> bool {
        self.handshakes.len() >= self.limits.capacity
    }

    /// The id that the next [`insert`](Self::insert) will give, under which to register the socket with a poller.
    pub fn next_id(&self) -> HandshakeId {
        self.next_id
    }

    /// Adds a handshake that starts `now`.
    ///
    /// # Panics
    /// If the pool is full.
    pub fn insert(&mut self, handshake: T, now: Instant) -> HandshakeId {
        assert!(!self.is_full(), "a connection was accepted with no room for its handshake");
        self.handshakes.insert(self.next_id, (now, handshake));
        self.next_id += 1;
        self.next_id - 1
    }

    /// The handshake, unless it has ended.
    pub fn get_mut(&mut self, id: HandshakeId) -> Option<&mut T> {
        self.handshakes.get_mut(&id).map(|(_, handshake)| handshake)
    }

    /// Takes out a handshake that has succeeded or failed.
    pub fn remove(&mut self, id: HandshakeId) -> Option<T> {
        self.handshakes.remove(&id).map(|(_, handshake)| handshake)
    }

    /// When to call [`expire`](Self::expire) next. An `insert` can bring it forward.
    pub fn deadline(&self) -> Option<Instant> {
        let (started, _) = self.handshakes.values().next()?;
        started.checked_add(self.time_limit().0)
    }

    /// Takes out the oldest handshake, if its time is up. Call it until it returns `None`.
    pub fn expire(&mut self, now: Instant) -> Option<(T, Expiry)> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        let (_, expiry) = self.time_limit();
        self.handshakes.pop_first().map(|(_, (_, handshake))| (handshake, expiry))
    }

    fn time_limit(&self) -> (Duration, Expiry) {
        let AcceptorLimits { timeout, grace, .. } = self.limits;
        let evicts = self.is_full() && grace < timeout;
        if evicts { (grace, Expiry::Evicted) } else { (timeout, Expiry::TimedOut) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn pool_of_two(timeout: Duration) -> (Acceptor<char>, Instant) {
        (Acceptor::new(AcceptorLimits { capacity: 2, timeout, grace: SECOND }), Instant::now())
    }

    #[test]
    fn full_pool_evicts_only_its_oldest_and_the_rest_get_their_whole_time() {
        let (mut pool, start) = pool_of_two(10 * SECOND);
        let ids = ['a', 'b'].map(|name| pool.insert(name, start));
        assert!(pool.is_full() && pool.expire(start + SECOND / 2).is_none());
        assert_eq!(pool.expire(start + SECOND), Some(('a', Expiry::Evicted)));
        assert_eq!(pool.expire(start + SECOND), None);
        assert_eq!(pool.deadline(), Some(start + 10 * SECOND));
        assert_eq!(pool.expire(start + 10 * SECOND), Some(('b', Expiry::TimedOut)));
        assert!(pool.is_empty() && pool.deadline().is_none());
        assert!(!ids.contains(&pool.insert('c', start)) && pool.get_mut(ids[0]).is_none());
    }

    #[test]
    fn finished_handshake_spares_the_oldest_from_eviction() {
        let (mut pool, start) = pool_of_two(Duration::MAX);
        let ids = ['a', 'b'].map(|name| pool.insert(name, start));
        assert_eq!(pool.deadline(), Some(start + SECOND));
        assert_eq!((pool.remove(ids[1]), pool.deadline()), (Some('b'), None));
    }
}
