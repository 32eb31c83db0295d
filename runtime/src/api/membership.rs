//! A rank's place in one communicator, which all handles on that communicator share.

use std::sync::Arc;

use super::Communicator;
use super::collectives::{Collectives, Hosts};
use crate::Error;
use crate::ops::shared::Shared;
use crate::protocol::{Context, Group};

/// Dropping it leaves the communicator, unless that is the world, which lasts as long as the rank.
pub(super) struct Membership {
    shared: Arc<Shared>,
    pub group: Arc<Group>,
    pub rank: usize,
    /// The same for the ranks of one host.
    pub host: u32,
    pub hosts: Option<Hosts>,
    pub collectives: Collectives,
}

impl Communicator {
    /// The communicator in whose `group` this is `rank`. `hosts` has a number for each member.
    pub(super) fn new(shared: Arc<Shared>, group: Arc<Group>, rank: usize, hosts: &[u32]) -> Self {
        let context = group.member(rank).context;
        let membership = Membership {
            shared: shared.clone(),
            group,
            rank,
            host: hosts[rank],
            hosts: Hosts::new(hosts, rank),
            collectives: Collectives::default(),
        };
        Self { shared, context, membership: Arc::new(membership) }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let (context, next) = (self.group.member(self.rank).context, self.collectives.next());
        if context == Context::WORLD {
            return;
        }
        self.shared.endpoint.tidy(|core| {
            let rank = self.shared.me.index();
            next.inspect(|&next| {
                core.break_collectives(context, next, &Error::CollectiveAbandoned { rank })
            });
            core.close_scope(context);
        });
    }
}
