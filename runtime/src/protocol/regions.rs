//! Regions: buffers that are exposed to one peer, and can be taken back.
//!
//! A region is a part that only orders reach, on every transport. Those are done under the endpoint's
//! lock, so once the part has been removed no access can land. An order about a region that is not
//! there, or that asks for more than was given, is *refused*: its access fails, and the link goes on.

use std::sync::Arc;

use super::envelope::{Context, Lane};
use super::part::{Backing, Phase};
use super::{Core, Group, Member, WindowId};
use crate::memory::{Loan, Owned};
use crate::peer::PeerId;

impl Core {
    /// Lets `peer` reach `loan`, unless it has gone. It is kept until it is revoked either way.
    pub fn expose_region(&mut self, peer: PeerId, loan: Loan) -> WindowId {
        let group = Group::new([Member { peer, context: Context::WORLD }].into());
        self.engage(peer);
        self.add_part(Backing::Region(loan), Arc::new(group), Phase::Made)
    }

    pub fn revoke(&mut self, peer: PeerId, region: WindowId) -> Owned {
        self.grant_all_locks(region);
        let scope = Context::notifications(region);
        // Looking for notifications takes time in proportion to all messages.
        if self.links[peer.index()].lane(Lane::Notifications).ledger.held().messages > 0 {
            self.close_scope(scope);
        }
        self.scopes.remove(&scope);
        match self.parts.remove(&region).map(|part| part.backing) {
            Some(Backing::Region(loan)) => loan.into_buffer(),
            _ => unreachable!("a region is revoked once"),
        }
    }

    /// What tells the regions that `owner` has exposed to `user` from those of any other pair,
    /// connection or direction. One of the two is this endpoint.
    pub fn region_mark(&self, owner: PeerId, user: PeerId) -> u64 {
        let link = self.links.get(if owner == self.me { user } else { owner });
        let connection = link.and_then(|link| link.connection.as_ref());
        connection.map_or(0, |c| c.session.mark) ^ (u64::from(owner.0) << 32 | u64::from(user.0))
    }
}
