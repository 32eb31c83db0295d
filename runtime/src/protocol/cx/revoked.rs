//! The contexts of revoked communicators, in which nothing is sent or received.

use foldhash::HashMap;

use crate::Error;
use crate::peer::PeerId;
use crate::protocol::group::Member;
use crate::protocol::wire::ContextId;

/// It has each member's context, for the revoked communicators that this rank has not dropped.
#[derive(Default)]
pub(crate) struct RevokedContexts {
    /// With the rank that has revoked it.
    revokers: HashMap<(PeerId, ContextId), PeerId>,
}

impl RevokedContexts {
    pub fn add(&mut self, members: impl Iterator<Item = Member>, by: PeerId) {
        self.revokers.extend(members.map(|Member { peer, context }| ((peer, context), by)));
    }

    pub fn remove(&mut self, members: impl Iterator<Item = Member>) {
        members.for_each(|Member { peer, context }| _ = self.revokers.remove(&(peer, context)));
    }

    /// Whether `context`, in which `receiver` receives, has been revoked.
    #[inline(always)]
    pub fn has(&self, receiver: PeerId, context: ContextId) -> bool {
        !self.revokers.is_empty() && self.revoker(receiver, context).is_some()
    }

    /// The error of an operation in that context, if it has been.
    #[inline]
    pub fn error(&self, receiver: PeerId, context: ContextId) -> Option<Error> {
        let by = (!self.revokers.is_empty()).then(|| self.revoker(receiver, context))??;
        Some(Error::Revoked { rank: by.index() })
    }

    #[inline(never)]
    fn revoker(&self, receiver: PeerId, context: ContextId) -> Option<PeerId> {
        self.revokers.get(&(receiver, context.base())).copied()
    }
}
