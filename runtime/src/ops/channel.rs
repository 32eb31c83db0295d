//! How this side and one peer address each other, in one communicator or on one connection.

use std::ops::Deref;
use std::sync::Arc;

use super::{ConnectionGuard, Mailbox, Shared};
use crate::TagMask;
use crate::driver::{Endpoint, EndpointHold, OpFutureOn, Operation};
use crate::peer::PeerId;
use crate::protocol::{ContextId, Pattern};

/// The state behind a [`Peer`](crate::Peer).
#[derive(Clone)]
pub(crate) struct Channel {
    pub shared: Arc<Shared>,
    pub peer: PeerId,
    /// The peer's rank in the communicator, or the number of its connection.
    pub rank: u32,
    /// The context in which this side receives.
    pub context: ContextId,
    /// The context in which the peer receives.
    pub peer_context: ContextId,
    /// For a listener's client. Without it, `peer` could come to mean another client.
    pub connection: Option<Arc<ConnectionGuard>>,
}

/// What the future of an operation with a peer keeps, in place of a borrow of the [`Channel`].
pub(crate) struct ChannelHold {
    endpoint: EndpointHold,
    _connection: Option<Arc<ConnectionGuard>>,
}

pub(crate) type ChannelFuture<O> = OpFutureOn<ChannelHold, O>;

impl Deref for ChannelHold {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Channel {
    #[inline(always)]
    pub fn hold(&self) -> ChannelHold {
        let endpoint = EndpointHold::new(&self.shared.endpoint);
        ChannelHold { endpoint, _connection: self.connection.clone() }
    }

    #[inline(always)]
    pub fn future<O: Operation>(&self, operation: O) -> ChannelFuture<O> {
        OpFutureOn::on(self.hold(), operation)
    }

    /// The peer's messages that have one of `tags`.
    #[inline]
    pub fn mailbox(&self, tags: TagMask) -> Mailbox<'_> {
        let pattern = Pattern { context: self.context, source: Some(self.peer), tags };
        Mailbox { shared: &self.shared, pattern }
    }
}
