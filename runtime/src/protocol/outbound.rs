//! The stream of orders from this rank to one target, and the answers to them.
//!
//! Everything one-sided that goes by frames is an *order*. The target does a link's orders in turn
//! and answers each, so an answer needs no name. Orders have a budget of their own, which bounds what
//! the target holds, and take turns with messages on a full link.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;

use super::data::Recipient;
use super::fifo::{Fifo, Item};
use super::frame::{Command, Data, Violation};
use super::layouts::SentLayouts;
use super::table::OpId;
use super::{Core, Job, WindowId};
use crate::Error;
use crate::memory::Exposed;
use crate::peer::PeerId;
use crate::transport::Fill;

/// The bodies and answers of the orders that one origin may have unanswered at one target: as much
/// as 40 µs carry at 400 Gbit/s.
pub(super) const UNANSWERED: usize = 2 << 20;

/// What an order costs on top of those, which stands for its record.
pub(super) const ORDER_COST: usize = 128;

const UNASKED: Violation = Violation("an answer to nothing that was asked");

#[derive(Default)]
pub(super) struct Outbound {
    /// Orders that found no room or no budget.
    queue: Fifo<Queued>,
    unanswered: VecDeque<Ticket>,
    spent: usize,
    /// The bytes that batches hold for this link, open or queued.
    pub batched: usize,
    pub open_lots: BTreeSet<OpId>,
    /// The lots that wait for room. Some have gone.
    pub cramped_lots: VecDeque<OpId>,
    /// The orders of batches that are queued or unanswered. Closing waits for them.
    pub unapplied: usize,
    /// The device was given a write or an atomic whose completion nobody waits for.
    pub has_loose_writes: bool,
    pub layouts: SentLayouts,
    /// The target's parts that this rank has mapped.
    pub mapped: HashMap<WindowId, Exposed>,
}

/// What is remembered of an order until it is answered.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub asker: Asker,
    /// The bytes of its answer that have yet to come.
    pub fetched: usize,
    cost: usize,
}

/// Whom an answer is for. The record may have gone by then.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Asker {
    Nobody,
    Access(OpId),
    Lot(OpId),
}

struct Queued {
    window: WindowId,
    command: Command,
    body: Vec<u8>,
    ticket: Ticket,
    /// The number of the link's device reads that must have ended.
    after_reads: u64,
}

impl Item for Queued {
    fn job(&self) -> Option<Job> {
        if let Asker::Access(key) = self.ticket.asker { Some(Job::Access(key)) } else { None }
    }
}

/// An order, less its body.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub window: WindowId,
    pub command: Command,
    pub len: usize,
    pub fetched: usize,
    pub asker: Asker,
}

impl Outbound {
    pub fn is_backed_up(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether something that this rank has started may not have reached the target's memory yet.
    pub fn has_loose_ends(&self) -> bool {
        self.has_loose_writes || self.is_backed_up() || !self.unanswered.is_empty()
    }

    #[cfg(test)]
    pub fn unfinished(&self) -> usize {
        self.queue.len() + self.unanswered.len()
    }

    pub fn mapping_of(&self, window: WindowId) -> Option<&Exposed> {
        self.mapped.get(&window)
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn held(&self) -> usize {
        self.queue.len() + self.unanswered.len() + self.spent + self.batched + self.unapplied
    }
}

impl Core {
    /// Sends an order, or else queues a copy of it. Returns whether it has left.
    pub(super) fn order(&mut self, peer: PeerId, order: Order, fill: Fill<'_>) -> bool {
        let Order { window, command, len, fetched, asker } = order;
        let ticket = Ticket { asker, fetched, cost: ORDER_COST + len + fetched };
        let link = &mut self.links[peer.index()];
        // A device that read from freed memory would break the connection, and its atomics are reads.
        let follows_reads = matches!(command, Command::Release | Command::Flush);
        let after_reads = if follows_reads { link.reads_started } else { 0 };
        let is_next = after_reads <= link.reads_ended && !link.outbound().is_backed_up();
        if is_next && self.send_order(peer, window, command, ticket, len, fill) {
            return true;
        }
        let mut body = self.scratch.take(len);
        body.resize(len, 0);
        fill(&mut body);
        self.burn(len);
        self.queued_orders += 1;
        let queued = Queued { window, command, body, ticket, after_reads };
        self.links[peer.index()].outbound().queue.push_back(queued);
        false
    }

    /// Gives an order about no window in particular, whose answer nobody waits for.
    pub(super) fn command(&mut self, peer: PeerId, command: Command, body: &[u8]) {
        let (window, asker) = (WindowId::NONE, Asker::Nobody);
        let order = Order { window, command, len: body.len(), fetched: 0, asker };
        self.order(peer, order, &mut |out| out.copy_from_slice(body));
    }

    /// Gives an order that has no body, unless the peer takes no more. Returns whether it is queued.
    pub(super) fn tell(
        &mut self,
        peer: PeerId,
        window: WindowId,
        command: Command,
        asker: Asker,
    ) -> bool {
        let order = Order { window, command, len: 0, fetched: 0, asker };
        self.links[peer.index()].refusal.is_none() && !self.order(peer, order, &mut |_| {})
    }

    fn send_order(
        &mut self,
        peer: PeerId,
        window: WindowId,
        command: Command,
        ticket: Ticket,
        len: usize,
        fill: Fill<'_>,
    ) -> bool {
        let is_sent = self.links[peer.index()].outbound().spent + ticket.cost <= UNANSWERED
            && self.transmit(peer, Data::Order { window, command }.encode(), len, fill);
        if is_sent {
            let outbound = self.links[peer.index()].outbound();
            outbound.spent += ticket.cost;
            outbound.unanswered.push_back(ticket);
        }
        is_sent
    }

    /// Sends the orders that wait. Returns `false` if room or fuel ran out.
    pub(super) fn flush_orders(&mut self, peer: PeerId) -> bool {
        while self.has_fuel() {
            let link = &mut self.links[peer.index()];
            let is_due = |queued: &Queued| queued.after_reads <= link.reads_ended;
            let outbound = link.outbound.as_mut().filter(|o| o.queue.front().is_some_and(is_due));
            let Some(queued) = outbound.and_then(|outbound| outbound.queue.pop_front()) else {
                return true;
            };
            let Queued { window, command, ticket, ref body, .. } = queued;
            let fill = &mut |out: &mut [u8]| out.copy_from_slice(body);
            if !self.send_order(peer, window, command, ticket, body.len(), fill) {
                self.links[peer.index()].outbound().queue.push_front(queued);
                return !self.links[peer.index()].full;
            }
            self.on_dequeued(peer, queued);
        }
        false
    }

    fn on_dequeued(&mut self, peer: PeerId, Queued { body, ticket, .. }: Queued) {
        self.queued_orders -= 1;
        match ticket.asker {
            Asker::Nobody => {}
            Asker::Access(key) => self.on_piece_left(key),
            Asker::Lot(_) => self.unbatch(peer, body.len()),
        }
        self.scratch.give(body);
    }

    /// Withdraws the queued order of an access that has gone.
    pub(super) fn withdraw_order(&mut self, peer: PeerId, access: OpId) {
        self.links[peer.index()].outbound().queue.withdraw(Job::Access(access));
        self.queued_orders -= 1;
        self.schedule(peer);
    }

    /// Takes bytes of the oldest order's answer, after which `done` orders are complete.
    pub(super) fn on_answer(
        &mut self,
        peer: PeerId,
        done: u32,
        bytes: &[u8],
        sink: &mut dyn Recipient,
    ) -> Result<(), Violation> {
        let oldest = self.links[peer.index()].outbound().unanswered.front_mut().ok_or(UNASKED)?;
        oldest.fetched = oldest.fetched.checked_sub(bytes.len()).ok_or(UNASKED)?;
        match oldest.asker {
            _ if bytes.is_empty() => {}
            Asker::Access(key) => self.on_fetched(peer, key, None, bytes, sink),
            Asker::Lot(key) => self.on_lot_fetched(key, bytes),
            Asker::Nobody => {}
        }
        for _ in 0..done {
            let outbound = self.links[peer.index()].outbound();
            let ticket = outbound.unanswered.pop_front_if(|t| t.fetched == 0).ok_or(UNASKED)?;
            outbound.spent -= ticket.cost;
            match ticket.asker {
                Asker::Access(key) => self.on_confirmed(peer, key),
                Asker::Lot(key) => self.on_lot_confirmed(peer, key),
                Asker::Nobody => {}
            }
        }
        if self.links[peer.index()].outbound().is_backed_up() {
            self.schedule(peer);
        }
        Ok(())
    }

    /// Fails the access of the oldest order, which the owner of its region would not do.
    #[cold]
    pub(super) fn on_refusal(&mut self, peer: PeerId) -> Result<(), Violation> {
        let outbound = self.links[peer.index()].outbound();
        let is_of_no_batch = |ticket: &mut Ticket| !matches!(ticket.asker, Asker::Lot(_));
        let ticket = outbound.unanswered.pop_front_if(is_of_no_batch).ok_or(UNASKED)?;
        outbound.spent -= ticket.cost;
        if let Asker::Access(key) = ticket.asker {
            let cause = "it has been revoked, or its handle is not the one that was given";
            self.fail_access(key, Error::Region { rank: self.number_of(peer), cause });
        }
        self.schedule(peer);
        Ok(())
    }

    /// Forgets the orders to a peer whose link has ended, and reports the batches that nobody else
    /// will.
    pub(super) fn abandon_orders(&mut self, peer: PeerId, error: &Error) {
        let Some(outbound) = self.links[peer.index()].outbound.as_mut() else { return };
        let queue: Vec<_> = std::iter::from_fn(|| outbound.queue.pop_front()).collect();
        let unanswered = std::mem::take(&mut outbound.unanswered);
        (outbound.spent, outbound.unapplied, outbound.has_loose_writes) = (0, 0, false);
        outbound.layouts = SentLayouts::default();
        let mut askers = queue.iter().map(|queued| &queued.ticket).chain(&unanswered);
        let is_orphan = |ticket: &Ticket| match ticket.asker {
            Asker::Lot(key) => self.lots.get_mut(key).is_none(),
            Asker::Nobody | Asker::Access(_) => false,
        };
        if askers.any(is_orphan) {
            self.report_lost_batch(error);
        }
        queue.into_iter().for_each(|queued| self.on_dequeued(peer, queued));
        self.fail_lots(peer, error);
    }

    /// Sends every partly full batch, and lists the peers that a fence must then hear from.
    pub fn loose_ends(&mut self) -> Vec<PeerId> {
        self.seal_all_lots();
        let is_loose = |peer: &PeerId| {
            let link = &self.links[peer.index()];
            let is_reading = link.reads_ended != link.reads_started && !link.has_ended();
            is_reading || link.outbound.as_ref().is_some_and(|o| o.has_loose_ends())
        };
        // An access that was forgotten may have given the device writes, and no flush.
        let writing = self.accesses.select(|access| access.needs_flush);
        let writing = writing.into_iter().map(|key| self.accesses[key].peer);
        let peers: BTreeSet<_> = self.peers().filter(is_loose).chain(writing).collect();
        peers.into_iter().collect()
    }
}
