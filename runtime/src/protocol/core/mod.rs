//! [`Core`] owns the components, and passes events between them.
//!
//! | File | What |
//! | --- | --- |
//! | this one | Links coming up and ending, and the endpoint closing: the events that concern every component |
//! | [`dispatch`] | Frames in, each to its component, and frames out, in order of urgency |
//! | [`calls`] | What futures call |
//! | [`recovery`] | The same, for opening, revoking and shrinking communicators |
//! | [`service`] | The same, for the connections of a listener or a client |
//! | [`progress`] | What the driver calls |

#[cfg(any(test, feature = "test-hooks"))]
mod audit;
mod calls;
mod dispatch;
mod progress;
mod recovery;
mod service;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::field::display;

#[cfg(any(test, feature = "test-hooks"))]
pub use self::audit::Audit;
pub(crate) use self::dispatch::PeerPoll;
use self::dispatch::PollOrder;
use super::agreement::Agreements;
use super::connect::{ConnectEvent, Connector};
use super::context::Contexts;
use super::cx::{Alarm, Cx, Garbage, log};
use super::group::{Group, Member};
use super::link::{LISTENER, Links, Role};
use super::membership::{Connections, Fate, Linger, Ring, RingEvent};
use super::rma::origin::Origin;
use super::rma::target::RmaTarget;
use super::tagged::receiver::Receiver;
use super::tagged::sender::Sender;
use super::wire::{Command, ContextId, Control, Credit, Lane, Violation, WindowId};
use crate::config::Settings;
use crate::peer::PeerId;
use crate::transport::Transport;
use crate::transport::directory::Directory;
use crate::{Error, Result};

/// The protocol state of one endpoint: a rank, a listener or a client.
pub(crate) struct Core {
    cx: Cx,
    sender: Sender,
    receiver: Receiver,
    origin: Origin,
    target: RmaTarget,
    contexts: Contexts,
    agreements: Agreements,
    connector: Connector,
    ring: Ring,
    connections: Connections,
    linger: Linger,
    poll_order: PollOrder,
}

impl Core {
    /// For a rank. The first of `transports` has a link from the rank to itself. The first [`work`](Self::work)
    /// starts to connect to its successor.
    pub fn new(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        settings: &Settings,
    ) -> Self {
        let world = Group::world(directory.ranks as usize);
        let mut core = Self::with_role(transports, directory, settings, Role::Rank, world);
        core.ring.repair(&mut core.cx);
        core.on_ring_events();
        core
    }

    /// As [`new`](Self::new), for a listener or a client. It has no connection yet.
    pub fn for_connections(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        settings: &Settings,
    ) -> Self {
        let role = if directory.me == LISTENER { Role::Listener } else { Role::Client };
        // With this as its world, a client can run out of peers to receive from, and a listener never does.
        let peers = BTreeSet::from([LISTENER, directory.me]).into_iter();
        let world =
            Group::new(peers.map(|peer| Member { peer, context: ContextId::WORLD }).collect());
        Self::with_role(transports, directory, settings, role, world)
    }

    fn with_role(
        transports: Vec<Box<dyn Transport>>,
        directory: Directory,
        settings: &Settings,
        role: Role,
        world: Group,
    ) -> Self {
        let Directory { me, ranks, .. } = directory;
        let first_serial = if settings.near_wrap { u32::MAX - 10 } else { 0 };
        let mut core = Self {
            cx: Cx::new(Links::new(transports, me, ranks, role, settings)),
            sender: Sender::new(settings, first_serial),
            receiver: Receiver::new(first_serial),
            origin: Origin::new(first_serial),
            target: RmaTarget::new(first_serial.into()),
            contexts: Contexts::new(ContextId(first_serial << 2)),
            agreements: Agreements::default(),
            connector: Connector::new(directory),
            ring: Ring::new(if role == Role::Rank { ranks as usize } else { 0 }),
            connections: Connections::new(role == Role::Listener),
            linger: Linger::new(settings.link_timeout),
            poll_order: PollOrder::default(),
        };
        core.open_communicator(ContextId::WORLD, Arc::new(world));
        core.bring_up(me, 0, core.cx.links.initial_credit());
        core
    }

    fn on_connect_event(&mut self, peer: PeerId, event: ConnectEvent) {
        match event {
            ConnectEvent::Agreed { transport, credit } => self.bring_up(peer, transport, credit),
            ConnectEvent::Unreachable => {
                if self.ring.on_unreachable(&mut self.cx, peer) {
                    self.give_up(peer);
                }
            }
            ConnectEvent::PeerClosed => {
                self.ring.record(&mut self.cx, peer, Fate::Closed);
                self.end_link(peer, &self.cx.links.closed_error(peer));
            }
        }
        self.on_ring_events();
    }

    fn on_ring_events(&mut self) {
        while let Some(event) = self.ring.next_event() {
            match event {
                RingEvent::Connect(peer) => self.connect(peer),
                RingEvent::Suspect(peer) => {
                    self.connect(peer);
                    self.cx.links.schedule(peer);
                }
                RingEvent::Gone(peer) => self.release_parts_of(peer),
            }
        }
    }

    /// Ends the link to a peer that no transport reaches.
    fn give_up(&mut self, peer: PeerId) {
        if self.ring.has_closed(peer) {
            self.end_link(peer, &self.cx.links.closed_error(peer));
        } else {
            self.on_lost(peer, self.connector.why_unreachable(&self.cx.links, peer));
        }
    }

    #[inline]
    fn on_context_events(&mut self) {
        if self.contexts.take_must_recheck() {
            self.wake_collectives();
        }
    }

    #[cold]
    fn wake_collectives(&mut self) {
        // A collective that is not posted would otherwise intercept its next message, and finish without a check.
        self.cx.budget.request_yield();
        self.sender.wake_lane(&mut self.cx, Lane::Collectives);
        self.receiver.wake_lane(&mut self.cx, Lane::Collectives);
    }

    #[inline]
    fn on_target_events(&mut self) {
        while let Some(part) = self.target.next_freed() {
            self.receiver.close_context(&mut self.cx, ContextId::notifications(part));
        }
    }

    fn release_parts_of(&mut self, peer: PeerId) {
        self.target.release_all(&mut self.cx, peer);
        self.on_target_events();
    }

    /// Opens a link to traffic. It calls no transport, so an event handler may call it.
    fn bring_up(&mut self, peer: PeerId, transport: usize, credit: Credit) {
        let cx = &mut self.cx;
        self.connector.finish(cx, peer);
        cx.links.bring_up(peer, transport, credit);
        self.sender.on_link_up(cx, peer);
        self.contexts.on_link_up(cx, peer);
        self.ring.on_link_up(cx, peer);
        cx.links.schedule(peer);
        self.connections.on_link_up(cx, peer);
        if peer != cx.links.me() {
            log!(self.cx, DEBUG, peer = self.cx.links.number_of(peer), route = self.route(peer).map(display); "link made");
        }
        self.connector.check_fallback(&mut self.cx, peer);
    }

    /// Has new sends and accesses to `peer` fail with `error`, and fails the accesses that are under way.
    fn refuse(&mut self, peer: PeerId, error: &Error) {
        self.cx.links[peer].refuse(error);
        self.origin.on_refused(&mut self.cx, peer, error);
        self.cx.waiters.notify_watchers(peer);
        self.agree_without(peer);
    }

    /// Handles a peer's `Closing`.
    fn on_peer_closing(&mut self, peer: PeerId, has_stopped_sending: bool) {
        let error = &self.cx.links.closed_error(peer);
        self.cx.budget.request_yield();
        self.cx.report_departure(peer);
        self.sender.fail_all_to(&mut self.cx, peer, error);
        if has_stopped_sending {
            self.ring.record(&mut self.cx, peer, Fate::Closed);
            self.ring.repair(&mut self.cx);
            self.on_ring_events();
        }
        if !self.is_closing() {
            self.refuse(peer, error);
            self.receiver.on_peer_closing(&mut self.cx, peer, error);
            if has_stopped_sending {
                self.receiver.on_peer_stopped(&mut self.cx, peer, error);
            }
        }
    }

    #[cold]
    fn on_violation(&mut self, peer: PeerId, Violation(what): Violation) {
        self.on_lost(peer, format!("it broke the protocol with {what}"));
    }

    #[cold]
    fn on_lost(&mut self, peer: PeerId, cause: String) {
        self.end_link(peer, &self.cx.links.lost_error(peer, cause));
    }

    /// Ends a link, and fails whatever waits on its peer. It calls no transport, so an event handler may call it.
    #[cold]
    fn end_link(&mut self, peer: PeerId, error: &Error) {
        let cx = &mut self.cx;
        // A peer that has had this side's `Goodbye` disconnects without one of its own.
        let may_disconnect =
            cx.links[peer].has_said_goodbye() || self.connector.is_unconfirmed(peer);
        if !cx.links.end(peer) {
            return;
        }
        self.connector.finish(cx, peer);
        self.ring.on_link_ended(cx, peer, error, may_disconnect);
        self.linger.on_link_ended(peer);
        self.agreements.on_link_ended(peer);
        // This schedules the link, which is then disconnected.
        cx.links.on_room(peer);
        self.sender.fail_all_to(cx, peer, error);
        self.origin.on_link_ended(cx, peer, error);
        self.target.on_link_ended(peer);
        if cx.links.closing().is_some() {
            // Other ranks' requests may be waiting for this peer's locks, and their closing for those requests.
            return self.target.unlock_for(cx, peer);
        }
        log!(cx, DEBUG, peer = cx.links.number_of(peer), error = display(error.clone()); "link ended");
        self.refuse(peer, error);
        if self.cx.links.role() == Role::Listener {
            // A listener has only regions, each with one user, and its receives from any peer outlive every client.
            self.cx.budget.request_yield();
        } else {
            self.target.unlock_for(&mut self.cx, peer);
            self.release_parts_of(peer);
            if !matches!(error, Error::PeerClosed { .. }) {
                self.receiver.on_peer_lost(&mut self.cx, peer, error);
                self.contexts.on_peer_lost(peer);
                self.on_context_events();
            }
        }
        self.receiver.on_link_ended(&mut self.cx, peer, error);
        self.ring.repair(&mut self.cx);
        self.on_ring_events();
    }

    /// If the link has ended, tells the transports, and frees its id once nothing refers to that.
    fn disconnect(&mut self, peer: PeerId) {
        if self.cx.links.disconnect(peer) {
            self.linger.on_disconnected(peer);
            self.cx.waiters.notify_watchers(peer);
        }
        self.free_if_unused(peer);
    }

    fn free_if_unused(&mut self, peer: PeerId) {
        if self.connections.free_if_unused(&mut self.cx, peer) {
            self.connector.forget(peer);
            self.sender.forget(peer);
            self.receiver.forget(peer);
            self.origin.forget(peer);
        }
        if let Some(evicted) = self.connections.evict_excess() {
            self.close_if_unheld(evicted);
        }
    }

    /// Closes a connection that neither a handle nor the accept queue has.
    fn close_if_unheld(&mut self, peer: PeerId) {
        if let Some(has_panicked) = self.connections.unheld(peer) {
            if has_panicked && !self.cx.links[peer].is_hung_up() {
                self.end_link(peer, &Error::Closed);
            }
            self.hang_up(peer);
            if !self.is_closing() {
                self.linger.start(&mut self.cx, peer);
            }
        }
        self.free_if_unused(peer);
    }

    /// Starts to close one connection, by the steps that every link takes in [`close`](Self::close). What the peer
    /// has sent and no receive has matched is dropped.
    pub fn hang_up(&mut self, peer: PeerId) {
        self.connections.dequeue(peer);
        if self.is_closing() || self.cx.links[peer].is_hung_up() {
            return;
        }
        self.sender.fail_awaited(&mut self.cx, Some(peer), &Error::Closed);
        self.receiver.hang_up(&mut self.cx, peer);
        if !self.cx.links.has_connected(peer) {
            self.end_link(peer, &Error::Closed);
        } else if !self.cx.links[peer].has_ended() {
            self.send_closing(peer);
            self.linger.on_hang_up(peer);
        }
        self.refuse(peer, &Error::Closed);
        self.cx.links[peer].hang_up();
        self.cx.links.schedule(peer);
    }

    /// Starts to close the endpoint. Operations that have not completed fail with `reason`, as do all later ones.
    ///
    /// Each link then delivers its detached sends and batches, says `Goodbye`, waits until the transport has passed
    /// that on, and is disconnected. A link with something to deliver first says `Closing`, so that two ranks never
    /// wait for each other to receive.
    pub fn close(&mut self, reason: &Error) {
        if self.is_closing() {
            return;
        }
        let cx = &mut self.cx;
        self.origin.send_all_batches(cx);
        if cx.links.role() == Role::Rank {
            self.contexts.abort_all(cx);
        }
        cx.links.begin_close(reason);
        self.sender.fail_awaited(cx, None, reason);
        self.receiver.close(cx, reason);
        self.agreements.close(cx);
        self.on_agreement_events();
        for peer in self.cx.links.peers() {
            if !self.send_closing(peer) && !self.cx.links.has_connected(peer) {
                let credit = self.cx.links.initial_credit();
                match self.connector.close(peer) {
                    Some(transport) => self.bring_up(peer, transport, credit),
                    None => self.end_link(peer, reason),
                }
            }
            self.refuse(peer, reason);
        }
        self.cx.waiters.raise(Alarm::Progress);
    }

    /// Whether something that has completed for its caller has yet to be delivered.
    fn owes_delivery(&self, peer: PeerId) -> bool {
        self.sender.owes_delivery(peer) || self.origin.owes_delivery(peer)
    }

    /// If this side still owes `peer` a delivery, tells it that this side takes no more. Returns whether it does.
    fn send_closing(&mut self, peer: PeerId) -> bool {
        if !self.owes_delivery(peer) {
            return false;
        }
        // The peer may want one of this side's locks before it takes the delivery.
        if self.cx.links.has_connected(peer) {
            self.origin.command(&mut self.cx, peer, WindowId::NONE, Command::UnlockAll);
        }
        self.cx.links.queue_after_reads(peer, Control::Closing { has_stopped_sending: false });
        // A link that is waiting for gossip about an unreachable peer gives up in the next pass.
        self.cx.links.schedule(peer);
        true
    }

    pub fn is_closing(&self) -> bool {
        self.cx.links.closing().is_some()
    }

    /// Takes each link as far towards its end as it can go. Returns whether all have got there.
    pub fn advance_close(&mut self) -> bool {
        // Gossip about a `Goodbye` makes other ranks turn this one away, so none is said while links are being made.
        let reason = self.cx.links.closing().filter(|_| self.connector.pending() == 0);
        let Some(reason) = reason.cloned() else { return false };
        self.cx.links.for_each_transport(|transport| transport.record_exit(true));
        self.cx.links.peers().for_each(|peer| self.announce_close(peer));
        self.ring.announce_slow_close(&mut self.cx);
        self.cx.links.submit();
        self.cx.links.peers().for_each(|peer| self.end_if_drained(peer, &reason));
        self.cx.links.have_all_ended() && !self.has_lent_pages()
    }

    fn has_lent_pages(&self) -> bool {
        self.receiver.has_lent_pages() || self.origin.has_lent_pages()
    }

    fn announce_close(&mut self, peer: PeerId) {
        if self.cx.links.announce_close(peer, self.owes_delivery(peer)) {
            self.send_queued(peer);
        }
    }

    fn end_if_drained(&mut self, peer: PeerId, reason: &Error) {
        if self.cx.links.is_drained(peer) {
            self.end_link(peer, reason);
        }
        self.disconnect(peer);
    }

    /// Lets every connection of an endpoint that is closing give up on a stuck peer.
    pub fn linger(&mut self) {
        self.cx.links.peers().for_each(|peer| self.linger.start(&mut self.cx, peer));
    }

    /// Closes without delivering anything more. Peers take this endpoint for dead.
    pub fn abort(&mut self, reason: &Error) {
        self.close(reason);
        self.cx.links.for_each_transport(|transport| transport.record_exit(false));
        self.target.abandon_windows(&mut self.cx);
        for peer in self.cx.links.peers() {
            self.end_link(peer, reason);
            self.disconnect(peer);
        }
    }

    /// Gives up the transports and windows of an endpoint whose links have all been disconnected. Fails if a detached
    /// send or a batch was ever lost.
    pub fn finish_close(&mut self) -> Result<()> {
        // A transport gives back the pages of transfers once their links are down.
        while self.has_lent_pages() && self.poll(&mut ()) {}
        let cx = &mut self.cx;
        cx.effects.free_later(cx.links.take_transports().into_iter().map(Garbage::Transport));
        self.target.abandon_windows(cx);
        self.origin.report_batches(cx);
        cx.links.take_undelivered()
    }

    /// Whether the driver is to call [`tick`](Self::tick), every [`TICK`](super::TICK).
    pub fn needs_ticks(&self) -> bool {
        self.ring.needs_ticks()
            || self.linger.needs_ticks(&self.cx)
            || self.receiver.has_displaced()
    }

    pub fn tick(&mut self) {
        self.receiver.rematch_displaced(&mut self.cx);
        for peer in self.linger.tick(&mut self.cx, |peer| self.sender.progress(peer)) {
            self.end_link(peer, &Error::Closed);
        }
        for peer in self.ring.tick(&mut self.cx) {
            self.give_up(peer);
        }
    }
}
