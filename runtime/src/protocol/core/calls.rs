//! What futures call. Most of it goes straight to one component, whose method has the documentation.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;

use delegate::delegate;
use telpher_datatype::View;
use telpher_memory::{Direction, Page, RemoteMemory, Span};

use super::Core;
use crate::memory::{Exposed, Owned, Pages, Registrar};
use crate::peer::PeerId;
use crate::protocol::context::Abort;
use crate::protocol::cx::{Queued, Receipt, Recipient, Ticket, Waiter};
use crate::protocol::data::{Destination, Source};
use crate::protocol::group::{Group, Member};
use crate::protocol::link::{LISTENER, Link, Method, Role};
use crate::protocol::membership::Session;
use crate::protocol::report::{Names, Pending, hang_report};
use crate::protocol::rma::origin::{AccessPath, AccessProgress, BatchPause, PartPath};
use crate::protocol::rma::target::{PartMemory, PartPhase};
use crate::protocol::table::{OpId, OpRef};
use crate::protocol::tagged::receiver::{ReceiveKind, ReceiveMemory};
use crate::protocol::tagged::sender::SendDescriptor;
use crate::protocol::wire::{
    AbortCause, AccessDescriptor, CollectiveTag, Command, CommunicatorId, ContextId, Control,
    Envelope, Pattern, WindowId,
};
use crate::transport::{Remote, Transport};
use crate::{Error, PeerStats, Result, Route, Status, TransportKind};

/// Sends: see [`Sender`](super::Sender).
impl Core {
    delegate! {
        to self.sender {
            pub fn eager_limit(&self, [&self.cx], peer: PeerId) -> usize;
            #[inline(always)]
            pub fn try_send(&mut self, [&mut self.cx], desc: &SendDescriptor, source: &impl Source) -> bool;
            #[inline(always)]
            pub fn try_send_now(&mut self, [&mut self.cx], desc: &SendDescriptor, bytes: &[u8]) -> bool;
            pub fn give_buffer(&mut self, [&mut self.cx], id: OpId, buffer: Owned);
            pub fn give_address(&mut self, [&mut self.cx], id: OpId, view: &View<'_>);
            #[inline]
            pub fn note_if_registered(&mut self, id: OpId, bytes: &[u8]);
            pub fn wanted_offset(&self, id: OpId) -> Option<usize>;
            pub fn step_send(&mut self, [&mut self.cx], id: OpId, source: &impl Source) -> Option<Result<()>>;
            pub fn step_owned_send(&mut self, id: OpId) -> Option<(Result<()>, Option<Owned>)>;
            pub fn cancel_send(&mut self, [&mut self.cx], id: OpId);
            pub fn charge_buffered(&mut self, [&mut self.cx], id: OpId) -> bool;
            pub fn needs_source(&self, id: OpId) -> bool;
            pub fn detach(&mut self, [&mut self.cx], id: OpId) -> Result<()>;
            pub fn may_send_detached(&self, peer: PeerId) -> bool;
            pub fn is_sending(&self, id: OpId) -> bool;
        }
        to self.cx {
            pub fn check_send(&self, peer: PeerId, context: ContextId) -> Result<()>;
        }
    }

    /// Whether short messages to and from `peer` can take the fast path.
    #[inline(always)]
    pub fn has_fast_path(&self, peer: PeerId) -> bool {
        self.cx.links.get(peer).is_some_and(Link::has_fast_path)
    }

    pub fn post_send(
        &mut self,
        desc: SendDescriptor,
        source: &impl Source,
        waiter: Waiter,
    ) -> OpId {
        self.prepare_send(&desc, source);
        self.sender.post(&mut self.cx, desc, source, Some(waiter))
    }

    pub fn send_detached(&mut self, desc: SendDescriptor, bytes: &[u8]) -> Result<OpId> {
        self.prepare_send(&desc, &bytes);
        self.sender.send_detached(&mut self.cx, desc, bytes)
    }

    fn prepare_send(&mut self, desc: &SendDescriptor, source: &impl Source) {
        self.connect(desc.peer);
        // A program that only sends has had no reason to poll for the credit that came back.
        while self.sender.lacks_credit(&self.cx.links[desc.peer], desc, source)
            && self.cx.budget.has_remaining()
            && self.poll(&mut ())
        {}
    }
}

/// Receives and byte streams: see [`Receiver`](super::Receiver).
impl Core {
    delegate! {
        to self.receiver {
            #[inline(always)]
            pub fn offer_unexpected(&mut self, [&mut self.cx], pattern: Pattern, recipient: &mut impl Recipient) -> bool;
            pub fn step_receive(&mut self, [&mut self.cx], id: OpId, into: &mut dyn Destination) -> Option<Result<Status>>;
            pub fn step_owned_receive(&mut self, [&mut self.cx], id: OpId) -> Option<(Result<Status>, Owned)>;
            pub fn step_probe(&mut self, [&mut self.cx], id: OpId) -> Option<Result<Status>>;
            pub fn step_claim(&mut self, [&mut self.cx], id: OpId) -> Option<Result<Status>>;
            pub fn cancel_receive(&mut self, [&mut self.cx], id: OpId, contents: Option<&View<'_>>);
            pub fn receipt(&self, id: OpId) -> Option<Receipt>;
            pub fn is_stream_broken(&self, envelope: Envelope) -> bool;
            pub fn close_stream(&mut self, [&mut self.cx], envelope: Envelope, has_read_last: bool);
        }
    }

    #[inline(always)]
    pub fn post_receive(
        &mut self,
        pattern: Pattern,
        kind: ReceiveKind,
        memory: ReceiveMemory,
        waiter: Waiter,
    ) -> OpId {
        pattern.source.inspect(|&peer| self.connect(peer));
        self.receiver.post(&mut self.cx, pattern, kind, memory, waiter)
    }

    pub fn post_owned_receive(&mut self, pattern: Pattern, buffer: Owned, waiter: Waiter) -> OpId {
        let memory = self.receiver.add_buffer(buffer);
        self.post_receive(pattern, ReceiveKind::Receive, memory, waiter)
    }

    pub fn peek(&mut self, pattern: Pattern) -> Result<Option<Status>> {
        pattern.source.inspect(|&peer| self.connect(peer));
        self.receiver.peek(&mut self.cx, pattern)
    }

    #[cold]
    pub fn put_back(&mut self, context: ContextId, receipt: Receipt, outcome: Result<&dyn Source>) {
        let rank = receipt.status.source();
        let source = match self.cx.links.role() {
            // A client that has been forgotten has no handle, so only receives from any peer can want its message.
            Role::Listener => self.connections.find(&self.cx, rank).or(Some(LISTENER)),
            Role::Rank | Role::Client => self.receiver.member_of(context, rank),
        };
        let source = source.filter(|_| !self.cx.is_revoked(context));
        if let Some(source) = source.filter(|&source| self.cx.links.takes_messages_from(source)) {
            let envelope = Envelope { context, source, tag: receipt.status.tag() };
            self.receiver.put_back(&mut self.cx, envelope, receipt, outcome);
            self.free_if_unused(source);
        }
    }

    pub fn open_stream(&mut self, envelope: Envelope) {
        self.connect(envelope.source);
        self.receiver.open_stream(&mut self.cx, envelope);
    }
}

/// Communicators and collectives: see [`Contexts`](super::Contexts).
impl Core {
    delegate! {
        to self.contexts {
            pub fn world(&self) -> Arc<Group>;
            pub fn end_reservation(&mut self, context: ContextId);
            pub fn check_collective(
                &self, [&self.cx], context: ContextId, tag: CollectiveTag, is_partner: impl Fn(usize) -> bool,
            ) -> Result<()>;
            pub fn leave_collective(&mut self, context: ContextId, tag: CollectiveTag);
        }
    }

    #[inline]
    pub fn enter_collective(&mut self, context: ContextId, tag: CollectiveTag, is_alone: bool) {
        self.contexts.enter(self.me(), context, tag, is_alone);
        self.on_context_events();
    }

    /// Notes that the blocks which this rank and another have for each other do not fit together.
    pub fn note_mismatch(
        &mut self,
        context: ContextId,
        ours: CollectiveTag,
        theirs: (PeerId, CollectiveTag),
    ) {
        let cause = AbortCause::Disagreed([(self.me(), ours), theirs]);
        self.contexts.note_abort(Abort { context, tag: ours, cause });
        self.on_context_events();
    }

    pub fn abort_collectives(&mut self, context: ContextId, tag: CollectiveTag, error: &Error) {
        self.contexts.abort(&mut self.cx, context, tag, error);
        self.on_context_events();
    }
}

/// One-sided operations at their origin: see [`Origin`](super::Origin).
impl Core {
    delegate! {
        to self.origin {
            pub fn part_path(
                &mut self, [&mut self.cx], peer: PeerId, part: WindowId, remote: Option<Remote>, len: usize,
            ) -> PartPath;
            pub fn map_part(&mut self, [&self.cx], peer: PeerId, part: WindowId, memory: Exposed) -> PartPath;
            pub fn release_part(&mut self, [&mut self.cx], peer: PeerId, part: WindowId);
            pub fn post_access(&mut self, [&mut self.cx], desc: &AccessDescriptor<'_>, path: AccessPath, done: usize, waiter: Waiter) -> OpId;
            pub fn step_access(
                &mut self, [&mut self.cx], id: OpId, desc: &AccessDescriptor<'_>,
                from: &impl Source, into: &mut dyn Destination,
            ) -> AccessProgress;
            pub fn cancel_access(&mut self, [&mut self.cx], id: OpId);
            pub fn post_transfer(
                &mut self, peer: PeerId, start: RemoteMemory, direction: Direction, pages: Vec<Page>, waiter: Waiter,
            ) -> OpId;
            pub fn step_transfer(&mut self, [&mut self.cx], id: OpId) -> Option<Result<bool>>;
            pub fn cancel_transfer(&mut self, [&mut self.cx], id: OpId);
            pub fn has_dropped_writes(&self, peer: PeerId) -> bool;
            pub fn unflushed_targets(&mut self, [&mut self.cx]) -> Vec<PeerId>;
            pub fn post_flush(&mut self, [&mut self.cx], peer: PeerId, waiter: Waiter) -> OpId;
            pub fn post_lock(
                &mut self, [&mut self.cx], peer: PeerId, part: WindowId, is_exclusive: bool, waiter: Waiter,
            ) -> OpId;
            pub fn step_wait(&mut self, [&mut self.cx], id: OpId) -> Option<Result<()>>;
            pub fn cancel_lock(&mut self, [&mut self.cx], peer: PeerId, part: WindowId, lock: OpId);
            pub fn open_batch(&mut self, [&self.cx], peer: PeerId, part: WindowId) -> OpId;
            pub fn reserve_results(&mut self, id: OpId, len: usize) -> Option<usize>;
            pub fn watch_batch(&mut self, id: OpId, waiter: Option<Waiter>);
            pub fn batch_has_room(&mut self, [&mut self.cx], id: OpId) -> bool;
            pub fn is_batch_settled(&mut self, id: OpId) -> bool;
            pub fn finish_batch(&mut self, id: OpId) -> Result<Vec<u8>>;
            pub fn abandon_batch(&mut self, [&mut self.cx], id: OpId);
        }
        to self.cx {
            pub fn ticket(&mut self, peer: PeerId, direction: Direction, len: usize) -> Option<Ticket>;
            pub fn may_issue(&mut self, ticket: Ticket, queued: Queued) -> bool;
            pub fn finish_issuing(&mut self, ticket: Option<Ticket>);
        }
    }

    /// Whether this rank's device can ask that of `peer` for atomics.
    pub fn has_device_atomics(&mut self, peer: PeerId) -> bool {
        self.check_open(peer).is_ok()
            && self.cx.links.transport(peer).offload().is_some_and(|it| it.has_atomics())
    }

    /// Tells a target that this rank has released an accumulate lock which that target had reserved.
    pub fn notify_lock_released(&mut self, target: PeerId) {
        self.cx.links.queue_control(target, Control::AccumulateLockReleased);
    }

    pub fn unlock(&mut self, peer: PeerId, window: WindowId, lock: OpId) {
        self.origin.command(&mut self.cx, peer, window, Command::Unlock { lock });
    }

    /// Copies an access into a batch from `done` on, and advances `done`. Full packets are sent.
    #[inline(always)]
    pub fn fill_batch(
        &mut self,
        id: OpId,
        desc: &AccessDescriptor<'_>,
        done: &mut usize,
        from: &impl Source,
        force: bool,
    ) -> Result<Option<BatchPause>> {
        while let Some(is_full) = self.origin.add_to_batch(&mut self.cx, id, desc, from, done)? {
            let pause = if is_full { self.send_batch(id, force) } else { None };
            if *done == desc.len {
                return Ok(None);
            } else if pause.is_some() || !self.cx.budget.has_remaining() {
                return Ok(pause.or(Some(BatchPause::Budget)));
            }
        }
        Ok(Some(BatchPause::Room))
    }

    pub fn send_batch(&mut self, id: OpId, force: bool) -> Option<BatchPause> {
        if !self.origin.has_open_packet(id) {
            return None;
        }
        let pause = self.origin.send_batch(&mut self.cx, id, force);
        if pause != Some(BatchPause::Room) {
            // A loop that fills a batch may have no other reason to poll for responses, or for others' requests.
            self.poll(&mut ());
        }
        pause
    }
}

/// Windows and regions at their target: see [`RmaTarget`](super::RmaTarget).
impl Core {
    delegate! {
        to self.target {
            pub fn randomise_window_ids(&mut self, random: u32);
            /// Notes that this rank has passed the barrier of the collective that is making a window.
            #[call(set_phase)]
            pub fn finish_part(&mut self, part: WindowId, [PartPhase::Made]);
            pub fn freeze_part(&mut self, part: WindowId);
            pub fn use_device_atomics(&mut self, [&mut self.cx], part: WindowId) -> bool;
            pub fn part_address(&self, [&self.cx], part: WindowId, peer: PeerId) -> Option<Remote>;
        }
    }

    /// Exposes memory that lies in `pages` to a group that is making a window.
    pub fn expose_part(&mut self, pages: Pages, exposed: Exposed, group: Arc<Group>) -> WindowId {
        self.expose(PartMemory::Window { pages, exposed }, group)
    }

    /// Lets `peer` reach `memory`, unless it has gone. Either way, the span is kept until it is revoked.
    pub fn expose_region(&mut self, peer: PeerId, memory: Span) -> WindowId {
        self.connect(peer);
        let group = Group::new([Member { peer, context: ContextId::WORLD }].into());
        let group = Arc::new(group.part_of(CommunicatorId::NONE));
        let id = self.expose(PartMemory::Region(memory, peer), group);
        self.target.grant(&mut self.cx, id);
        id
    }

    fn expose(&mut self, memory: PartMemory, group: Arc<Group>) -> WindowId {
        let mut id = self.target.next_id();
        // The context of a part's notifications has fewer bits than its id, and so comes round again.
        while self.receiver.has_context(ContextId::notifications(id)) {
            id = self.target.next_id();
        }
        self.target.expose(&self.cx, id, memory, &group);
        self.open_context(ContextId::notifications(id), group);
        id
    }

    /// Notes that this rank enters the barrier of the collective that is making a window, unless that has failed.
    pub fn share_part(
        &mut self,
        part: WindowId,
        context: ContextId,
        tag: CollectiveTag,
    ) -> Result<()> {
        // A member that has already aborted the collective will send nothing more to release its hold.
        self.check_collective(context, tag, |_| false)?;
        self.target.set_phase(part, PartPhase::Sharing(context, tag));
        Ok(())
    }

    pub fn free_part(&mut self, part: WindowId) {
        self.target.free(&mut self.cx, part);
        self.on_target_events();
    }

    pub fn revoke(&mut self, region: WindowId) {
        self.target.revoke(&mut self.cx, region);
        self.on_target_events();
    }

    /// Tells the regions that `owner` has exposed to `user` from those of any other pair, connection or direction.
    /// One of the two is this endpoint.
    pub fn region_fingerprint(&self, owner: PeerId, user: PeerId) -> u64 {
        let session = self.connections.session(if owner == self.me() { user } else { owner });
        session.map_or(0, |session| session.nonce) ^ (u64::from(owner.0) << 32 | u64::from(user.0))
    }
}

/// Links, and what the user can learn of them: see [`Links`](super::Links) and
/// [`Connector`](super::Connector).
impl Core {
    delegate! {
        to self.cx.links {
            pub fn me(&self) -> PeerId;
            pub fn check_open(&self, peer: PeerId) -> Result<()>;
            pub fn address_of(&self, peer: PeerId) -> Option<SocketAddr>;
            pub fn set_departure_hint(&mut self, hint: String);
            pub fn expects_connections(&self) -> bool;
            pub fn transports(&self) -> &[Box<dyn Transport>];
            pub fn registrar(&self, peer: PeerId) -> Option<Arc<dyn Registrar>>;
            pub fn method(&mut self, peer: PeerId, start: RemoteMemory, len: usize, direction: Direction) -> Method;
            pub fn arm(&mut self, waker: &Waker);
        }
        to self.connector {
            pub fn connect(&mut self, [&mut self.cx], peer: PeerId);
            pub fn transport_kind(&self, [&self.cx.links], peer: PeerId) -> Option<TransportKind>;
            pub fn why_rdma_failed(&self, [&self.cx.links], peer: PeerId) -> Option<String>;
            pub fn warn_of_next_fallback(&mut self);
        }
    }

    /// The route of the link to `peer`, or why it will never have one, once that is known.
    pub fn step_link(&self, peer: PeerId) -> Option<Result<Route>> {
        self.route(peer).map(Ok).or_else(|| self.check_open(peer).err().map(Err))
    }

    pub(super) fn route(&self, peer: PeerId) -> Option<Route> {
        let Some(Session { passed_over, .. }) = self.connections.session(peer) else {
            return self.connector.route(&self.cx.links, peer);
        };
        Some(Route { transport: self.transport_kind(peer)?, passed_over: passed_over.clone() })
    }

    pub fn stats(&self, peer: PeerId) -> PeerStats {
        let unacknowledged_sends = self.sender.awaiting_fin(peer);
        let stats = self.cx.links.get(peer).map(Link::stats).unwrap_or_default();
        PeerStats { transport: self.transport_kind(peer), unacknowledged_sends, ..stats }
    }

    fn pending(&self) -> impl Iterator<Item = (OpRef, Pending)> {
        let receives = self.receiver.pending().filter(|(_, it)| !it.is_idle_wait(&self.cx.links));
        let messages = receives.chain(self.sender.pending(&self.cx));
        messages.chain(self.origin.pending()).chain(self.agreements.pending())
    }

    /// The operations that are waiting for something.
    pub fn unfinished(&self) -> Vec<OpRef> {
        self.pending().map(|(op, _)| op).collect()
    }

    pub fn hang_report(&self) -> String {
        let awaited = self.pending().map(|(_, item)| item);
        let group_of = |member| self.receiver.group_of(member, self.me());
        let names = Names { links: &self.cx.links, group_of: &group_of };
        hang_report(&names, awaited, self.receiver.unexpected())
    }
}
