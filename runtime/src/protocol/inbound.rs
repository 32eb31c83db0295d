//! The stream of orders from one origin to this rank's windows.
//!
//! An order is done straight from its frame. Only one that finds the latch taken, or that needs the
//! device, is copied and *deferred*, and the link's later orders then queue behind it.

use std::collections::VecDeque;

use super::bundle::{Body, OUTSIDE};
use super::frame::{Command, Data, Violation};
use super::layouts::HeldLayouts;
use super::outbound::{ORDER_COST, UNANSWERED};
use super::part::Backing;
use super::{Core, WindowId};
use crate::peer::PeerId;

#[derive(Default)]
pub(super) struct Inbound {
    deferred: VecDeque<Deferred>,
    /// Why the first of those is not worth trying, if it is not.
    pub hold_up: Option<HoldUp>,
    answers: VecDeque<Answer>,
    /// The cost of both, which the origin's budget bounds.
    held: usize,
    layouts: HeldLayouts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HoldUp {
    Locked,
    Device,
}

struct Deferred {
    window: WindowId,
    command: Command,
    body: Vec<u8>,
}

/// What one order has fetched, and how many are complete after it.
struct Answer {
    bytes: Vec<u8>,
    sent: usize,
    done: u32,
    /// It stands for one order that was [refused](super::regions).
    is_refusal: bool,
}

impl Inbound {
    #[cfg(any(test, feature = "test-hooks"))]
    pub fn held(&self) -> usize {
        self.deferred.len() + self.answers.len() + self.held
    }

    fn check_budget(&self) -> Result<(), Violation> {
        if self.held <= UNANSWERED { Ok(()) } else { Err(Violation("orders past its budget")) }
    }
}

impl Core {
    pub(super) fn on_order(
        &mut self,
        peer: PeerId,
        window: WindowId,
        command: Command,
        body: &[u8],
    ) -> Result<(), Violation> {
        let is_next = self.links[peer.index()].inbound().deferred.is_empty();
        let needs_device = matches!(command, Command::Count { .. });
        if needs_device || !is_next || !self.obey(peer, window, command, body)? {
            let mut copy = self.scratch.take(body.len());
            copy.extend_from_slice(body);
            let inbound = self.links[peer.index()].inbound();
            inbound.held += ORDER_COST + body.len();
            inbound.deferred.push_back(Deferred { window, command, body: copy });
            self.schedule(peer);
        }
        self.links[peer.index()].inbound().check_budget()
    }

    /// Does an order and queues its answer, or else notes what holds it up and returns `false`.
    fn obey(
        &mut self,
        peer: PeerId,
        window: WindowId,
        command: Command,
        body: &[u8],
    ) -> Result<bool, Violation> {
        match self.try_obey(peer, window, command, body) {
            // A window outlives its users and they know its length. Neither holds for a region.
            Err(OUTSIDE) if self.parts.get(&window).is_none_or(|part| part.window().is_none()) => {
                let inbound = self.links[peer.index()].inbound();
                inbound.held += ORDER_COST;
                let refusal = Answer { bytes: Vec::new(), sent: 0, done: 1, is_refusal: true };
                inbound.answers.push_back(refusal);
                self.schedule(peer);
                Ok(true)
            }
            result => result,
        }
    }

    #[inline]
    fn try_obey(
        &mut self,
        peer: PeerId,
        window: WindowId,
        command: Command,
        body: &[u8],
    ) -> Result<bool, Violation> {
        let mut fetched = Vec::new();
        match command {
            Command::Apply(summary) => {
                let body = Body::parse(body, summary)?;
                fetched = self.scratch.take(summary.fetched);
                if !self.apply(peer, window, body, &mut fetched)? {
                    self.scratch.give(fetched);
                    self.links[peer.index()].inbound().hold_up = Some(HoldUp::Locked);
                    self.awaiting_latches.push(peer);
                    return Ok(false);
                }
            }
            Command::Count { at } => {
                self.start_count(peer, window, at, body)?;
                self.links[peer.index()].inbound().hold_up = Some(HoldUp::Device);
                return Ok(false);
            }
            Command::Define { slot, is_last } => {
                self.links[peer.index()].inbound().layouts.define(slot, body, is_last)?;
                self.end_turn();
            }
            Command::Lock { lock, is_exclusive } => {
                self.on_lock(peer, window, lock, is_exclusive)?
            }
            Command::Unlock { lock } => self.on_unlock(peer, window, lock),
            Command::UnlockAll => self.unlock_everywhere(peer),
            Command::Release => self.on_release(peer, window),
            Command::Flush => {}
        }
        self.answer(peer, fetched);
        Ok(true)
    }

    /// Returns `false` if the latch is taken.
    fn apply(
        &mut self,
        peer: PeerId,
        window: WindowId,
        body: Body<'_>,
        fetched: &mut Vec<u8>,
    ) -> Result<bool, Violation> {
        let part = self.parts.get_mut(&window).filter(|part| part.admits(peer)).ok_or(OUTSIDE)?;
        let layouts = &self.links[peer.index()].inbound().layouts;
        let memory = match &mut part.backing {
            Backing::Window { memory, .. } => &*memory,
            Backing::Region(loan) => {
                let result = body.apply(loan, layouts, fetched);
                self.burn(fetched.len());
                return result.map(|()| true);
            }
        };
        let latch = memory.latch().filter(|_| body.summary.is_atomic);
        if latch.is_some_and(|latch| !latch.take_or_reserve(self.me)) {
            return Ok(false);
        }
        let result = body.apply(memory, layouts, fetched);
        if let Some(latch) = latch {
            // Only this core reserves it, and may have done so for another link's order too.
            _ = latch.release(self.me);
            self.on_unlatched();
        }
        self.burn(fetched.len());
        result.map(|()| true)
    }

    /// Completes the oldest order that is not complete.
    fn answer(&mut self, peer: PeerId, bytes: Vec<u8>) {
        let inbound = self.links[peer.index()].inbound();
        inbound.held += ORDER_COST + bytes.len();
        match inbound.answers.back_mut() {
            Some(last) if bytes.is_empty() && !last.is_refusal => {
                last.done += 1;
                self.scratch.give(bytes);
            }
            _ => inbound.answers.push_back(Answer { bytes, sent: 0, done: 1, is_refusal: false }),
        }
        self.schedule(peer);
    }

    /// Has the orders that found a latch taken tried again.
    pub(super) fn on_unlatched(&mut self) {
        while let Some(peer) = self.awaiting_latches.pop() {
            if let Some(inbound) = &mut self.links[peer.index()].inbound {
                inbound.hold_up = None;
                self.schedule(peer);
            }
        }
    }

    /// Completes the deferred order that the device has done.
    pub(super) fn finish_count(&mut self, peer: PeerId, old: u64) {
        if let Some(Deferred { body, .. }) = self.undefer(peer) {
            self.scratch.give(body);
            self.links[peer.index()].inbound().hold_up = None;
            let mut bytes = self.scratch.take(8);
            bytes.extend_from_slice(&old.to_ne_bytes());
            self.answer(peer, bytes);
        }
    }

    fn undefer(&mut self, peer: PeerId) -> Option<Deferred> {
        let inbound = self.links[peer.index()].inbound.as_mut()?;
        inbound.deferred.pop_front().inspect(|order| inbound.held -= ORDER_COST + order.body.len())
    }

    /// Does the deferred orders that nothing holds up. Returns `false` if fuel ran out.
    pub(super) fn obey_deferred(&mut self, peer: PeerId) -> bool {
        let is_free = |inbound: &Inbound| inbound.hold_up.is_none();
        while self.has_fuel() {
            let is_due = self.links[peer.index()].inbound.as_deref().is_some_and(is_free);
            let Some(order) = is_due.then(|| self.undefer(peer)).flatten() else { return true };
            self.burn(order.body.len());
            let obeyed = self.obey(peer, order.window, order.command, &order.body);
            let inbound = self.links[peer.index()].inbound();
            match obeyed.and_then(|is_done| inbound.check_budget().map(|()| is_done)) {
                Ok(true) => self.scratch.give(order.body),
                Ok(false) => {
                    inbound.held += ORDER_COST + order.body.len();
                    inbound.deferred.push_front(order);
                }
                Err(violation) => self.expel(peer, violation),
            }
        }
        false
    }

    /// Sends the answers that wait. Returns `false` if room or fuel ran out.
    pub(super) fn flush_answers(&mut self, peer: PeerId) -> bool {
        loop {
            let link = &mut self.links[peer.index()];
            let Some(mut answer) = link.inbound.as_mut().and_then(|i| i.answers.pop_front()) else {
                return true;
            };
            let rest = &answer.bytes[answer.sent..];
            let part = &rest[..rest.len().min(link.max_body)];
            let done = if part.len() == rest.len() { answer.done } else { 0 };
            let fill = &mut |body: &mut [u8]| body.copy_from_slice(part);
            let frame = if answer.is_refusal { Data::Refusal } else { Data::Answer { done } };
            let is_sent = self.has_fuel() && self.transmit(peer, frame.encode(), part.len(), fill);
            let inbound = self.links[peer.index()].inbound();
            if is_sent {
                inbound.held -= done as usize * ORDER_COST + part.len();
                answer.sent += part.len();
            }
            if is_sent && done > 0 {
                self.scratch.give(answer.bytes);
            } else {
                inbound.answers.push_front(answer);
            }
            if !is_sent {
                return false;
            }
        }
    }
}
