//! The state of the link to one peer.

use std::collections::BTreeSet;
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use telpher_auth::Attempt;

use super::Token;
use super::grants::Grants;
use super::loopback::ByteOrder;
use crate::cm::Id;
use crate::credits::Credits;
use crate::verbs::{Path, QueuePair, Request};

/// What the completion of a request means to the endpoint.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Handshake,
    /// Only that the peer's device is alive, and has received all earlier requests.
    Probe,
    Read(Token),
    Atomic(Token, ByteOrder),
    Transferred(Token),
    Flushed(Token),
}

/// Which of a link's queue pairs a request is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pair {
    Main,
    /// The one for the peer's [grants](super::grants).
    Origin,
}

pub(super) struct Link {
    pub pair: QueuePair<Awaited>,
    pub grants: Option<Box<Grants>>,
    /// Whether the peer is in the endpoint's `with_notices` list. Frames wait until it has left that.
    pub has_notices: bool,
    pub path: Path,
    /// `None` once the link is closed. Its last events may still be in the backlog.
    pub id: Option<Id>,
    /// Why it was closed, if that is to be reported.
    pub cause: Option<String>,
    pub credits: Credits,
    /// The longest message that both sides' slots hold. Zero until the peer's capabilities have arrived.
    pub message_bytes: usize,
    /// The address that this side has dialled. `None` if it has accepted.
    pub target: Option<SocketAddr>,
    pub attempt: Attempt,
    /// When the attempt to connect began.
    pub began: Instant,
    /// Whether `Connected` has been reported.
    pub announced: bool,
    /// Whether frames and other events are dropped.
    pub muted: bool,
    /// Whether a call returned `false`, and `Room` is owed when something on this link frees up.
    pub blocked: bool,
    /// Whether the peer is in the endpoint's `staged` list.
    pub staged: bool,
}

impl Link {
    pub fn new(
        pair: QueuePair<Awaited>,
        id: Id,
        attempt: Attempt,
        target: Option<SocketAddr>,
    ) -> Self {
        Self {
            pair,
            grants: None,
            has_notices: false,
            path: Path::default(),
            id: Some(id),
            cause: None,
            credits: Credits::default(),
            message_bytes: 0,
            target,
            attempt,
            began: Instant::now(),
            announced: false,
            muted: false,
            blocked: false,
            staged: false,
        }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        self.announced && self.id.is_some()
    }

    #[inline]
    pub fn pair(&self, which: Pair) -> Option<&QueuePair<Awaited>> {
        match which {
            Pair::Main => Some(&self.pair),
            Pair::Origin => Some(&self.grants.as_ref()?.origin()?.pair),
        }
    }

    #[inline]
    pub fn pair_mut(&mut self, which: Pair) -> Option<&mut QueuePair<Awaited>> {
        match which {
            Pair::Main => Some(&mut self.pair),
            Pair::Origin => Some(&mut self.grants.as_mut()?.origin_mut()?.pair),
        }
    }

    /// The send slots of both pairs.
    #[inline]
    pub fn slots_held(&self) -> usize {
        self.pair.slots_held() + self.pair(Pair::Origin).map_or(0, QueuePair::slots_held)
    }

    /// Queues a request on a pair that exists, and lists the link in `staged` for the next `submit`.
    #[inline]
    pub fn stage(&mut self, peer: u32, on: Pair, request: Request<Awaited>, staged: &mut Vec<u32>) {
        self.pair_mut(on).expect("the link has the pair").push(request);
        if !mem::replace(&mut self.staged, true) {
            staged.push(peer);
        }
    }
}

/// The links, by peer.
pub(super) struct Links {
    entries: Vec<Option<Box<Link>>>,
    /// The peers whose link has ended, and whose share of the [receive queue](super::receives) is never granted again.
    spent: BTreeSet<u32>,
    /// Includes the peer of every link that has not been announced. Others are pruned lazily.
    recent: Vec<u32>,
    /// Whether a peer's number can be used again.
    reuses: bool,
}

impl Links {
    pub fn new(ranks: u32, reuses: bool) -> Self {
        let entries = (0..ranks).map(|_| None).collect();
        Self { entries, spent: BTreeSet::new(), recent: Vec::new(), reuses }
    }

    #[inline]
    pub fn get(&self, peer: u32) -> Option<&Link> {
        self.entries.get(peer as usize)?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, peer: u32) -> Option<&mut Link> {
        self.entries.get_mut(peer as usize)?.as_deref_mut()
    }

    /// The link, if it can carry requests.
    #[inline]
    pub fn up(&mut self, peer: u32) -> Option<&mut Link> {
        self.get_mut(peer).filter(|link| link.is_up())
    }

    pub fn is_vacant(&self, peer: u32) -> bool {
        matches!(self.entries.get(peer as usize), Some(None)) && !self.spent.contains(&peer)
    }

    pub fn insert(&mut self, peer: u32, link: Link) {
        let mut recent = mem::take(&mut self.recent);
        recent.retain(|&peer| self.is_unannounced(peer));
        recent.push(peer);
        self.recent = recent;
        self.entries[peer as usize] = Some(Box::new(link));
    }

    pub fn has_unannounced(&self) -> bool {
        self.recent.iter().any(|&peer| self.is_unannounced(peer))
    }

    fn is_unannounced(&self, peer: u32) -> bool {
        self.get(peer).is_some_and(|link| !link.announced)
    }

    /// Forgets a link. An attempt that came to nothing can be made again.
    pub fn remove(&mut self, peer: u32) -> Option<Link> {
        let link = self.entries.get_mut(peer as usize)?.take()?;
        if link.announced && !self.reuses {
            self.spent.insert(peer);
        }
        Some(*link)
    }
}
