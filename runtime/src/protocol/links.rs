//! The links of an endpoint, by peer. A peer that has not been used has none, and takes one word.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::link::Link;
use crate::peer::PeerId;

/// Indexing it is for peers that an operation has [engaged](super::Core::engage), or that have sent
/// something.
pub(super) struct Links {
    by_peer: Vec<Option<Box<Link>>>,
    /// Shared with its iterators, so that they borrow nothing.
    peers: Arc<Vec<PeerId>>,
}

impl Links {
    pub fn new(ranks: u32) -> Self {
        Self { by_peer: (0..ranks).map(|_| None).collect(), peers: Arc::default() }
    }

    /// The size of the job.
    pub fn ranks(&self) -> usize {
        self.by_peer.len()
    }

    pub fn len(&self) -> usize {
        self.peers.len()
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&Link> {
        self.by_peer.get(peer.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.by_peer.get_mut(peer.index())?.as_deref_mut()
    }

    /// Adds the link to a peer that has none.
    pub fn insert(&mut self, peer: PeerId, link: Link) {
        self.by_peer[peer.index()] = Some(Box::new(link));
        Arc::make_mut(&mut self.peers).push(peer);
    }

    /// The peers that have a link now, in any state.
    pub fn peers(&self) -> impl Iterator<Item = PeerId> + use<> {
        let peers = self.peers.clone();
        (0..peers.len()).map(move |index| peers[index])
    }
}

const ENGAGED: &str = "the peer has been engaged";

impl Index<usize> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, peer: usize) -> &Link {
        self.by_peer[peer].as_deref().expect(ENGAGED)
    }
}

impl IndexMut<usize> for Links {
    #[inline(always)]
    fn index_mut(&mut self, peer: usize) -> &mut Link {
        self.by_peer[peer].as_deref_mut().expect(ENGAGED)
    }
}
