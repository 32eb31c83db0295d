//! Turning completions into events.

use std::ops::ControlFlow::{self, Continue};
use std::{io, mem};

use super::link::{Awaited, Link, Pair};
use super::{Endpoint, Event, Handler, Token};
use crate::verbs::{Buffer, Completion, Operation, Received, Request, Sent, Slot, Status};
use crate::wire::{self, Kind};

/// The most steps that one call takes. A message can hold 512 frames, and a batch 16 messages.
const STEPS: usize = 256;

/// An entry of the backlog, with its peer. Each step reports at most one event.
pub(super) enum Pending {
    /// A message, and where its next frame starts.
    Message(u32, Received, usize),
    Sent(u32, Pair, Sent),
    /// A transfer on the origin pair has failed.
    Abandoned(u32, Token),
    GrantsFailed(u32),
    Failed(u32, Status),
    Room(u32),
    /// The queue pair is destroyed. All of its completions are earlier in the backlog.
    Closed(u32),
    Lost(u32, String),
    /// The loopback has failed, and atomics may still wait for it.
    Refused,
}

impl Endpoint {
    /// Hands over a bounded number of events, each with its peer, until `handler` breaks off.
    ///
    /// Returns `false` if there was nothing to do, which takes no system call. After `true`, which
    /// may come without any event, poll again before sleeping.
    #[inline]
    pub fn poll(&mut self, mut handler: impl Handler) -> bool {
        if self.backlog.is_empty() {
            let granted =
                if self.with_requests.is_empty() { 0 } else { self.take_origin_completions() };
            match self.take_completions() {
                Ok(0) if granted == 0 => return false,
                Ok(_) => {}
                Err(_) if self.listener.is_none() && granted == 0 => return false,
                Err(error) => self.close_all(&format!("cannot poll for completions: {error}")),
            }
        }
        for _ in 0..STEPS {
            let Some(pending) = self.backlog.pop_front() else { break };
            if self.step(pending, &mut handler).is_break() {
                break;
            }
        }
        self.replenish();
        true
    }

    /// Moves a batch from the completion queue to the backlog, and counts it.
    #[inline]
    pub(super) fn take_completions(&mut self) -> io::Result<usize> {
        self.completions.poll(|pair, completion| match (self.peers.get(&pair), completion) {
            (Some(&peer), Completion::Received(received)) => {
                self.backlog.push_back(Pending::Message(peer, received, 0));
            }
            (Some(&peer), Completion::Sent(sent)) => {
                self.backlog.push_back(Pending::Sent(peer, Pair::Main, sent))
            }
            (peer, Completion::Failed(status, received)) => {
                received.into_iter().for_each(|slot| self.receives.release(peer.copied(), slot));
                self.backlog.extend(peer.map(|&peer| Pending::Failed(peer, status)));
            }
            (None, Completion::Received(received)) => self.receives.release(None, received),
            (None, Completion::Sent(_)) => {}
        })
    }

    #[inline]
    fn step(&mut self, pending: Pending, handler: &mut impl Handler) -> ControlFlow<()> {
        match pending {
            Pending::Message(peer, received, at) => self.deliver(peer, received, at, handler),
            Pending::Sent(peer, _, sent) if peer == self.config.rank => {
                self.retire_own(&sent, handler)
            }
            Pending::Sent(peer, pair, sent) => self.retire(peer, pair, &sent, handler),
            Pending::Abandoned(peer, token) => handler(peer, Event::Transferred(token, false)),
            Pending::GrantsFailed(peer) => self.report_failure(peer, handler),
            Pending::Room(peer) if self.is_connected(peer) => handler(peer, Event::Room),
            Pending::Room(_) => Continue(()),
            Pending::Failed(peer, status) => {
                // The first failure is the cause. The rest were flushed after it.
                self.on_failure(peer, &status.to_string());
                Continue(())
            }
            Pending::Closed(peer) => self.reclaim(peer, handler),
            Pending::Lost(peer, cause) => handler(peer, Event::Lost(cause)),
            Pending::Refused => self.refuse_own(handler),
        }
    }

    /// Hands over the frame at `at`. The rest of the message goes back to the head of the backlog.
    #[inline]
    fn deliver(
        &mut self,
        peer: u32,
        received: Received,
        at: usize,
        handler: &mut impl Handler,
    ) -> ControlFlow<()> {
        let Some(link) = self.links.get_mut(peer).filter(|link| !link.muted) else {
            self.receives.release(Some(peer), received);
            return Continue(());
        };
        if !link.announced {
            link.announced = true;
            self.backlog.push_front(Pending::Message(peer, received, at));
            self.open_grants_early(peer);
            return handler(peer, Event::Connected);
        }
        let message = self.receives.message(peer, &received);
        let (mut flow, has_frames) = (Continue(()), !message.is_empty());
        if has_frames {
            let Some((kind, body, next)) = wire::read_frame(message, at) else {
                self.abort_link(peer, received, "the peer sent a malformed message");
                return flow;
            };
            let Kind::User(header) = kind else {
                let notice = body.to_vec();
                self.deliver_notice(peer, received, &notice, next);
                return flow;
            };
            flow = handler(peer, Event::Frame(header, body));
            if next < message.len() {
                self.backlog.push_front(Pending::Message(peer, received, next));
                return flow;
            }
        }
        self.end_message(peer, received, has_frames);
        flow
    }

    #[inline(never)]
    fn deliver_notice(&mut self, peer: u32, received: Received, notice: &[u8], next: usize) {
        match self.on_notice(peer, notice) {
            Err(why) => {
                self.abort_link(peer, received, &format!("the peer sent a bad notice: {why}"))
            }
            Ok(()) if next < self.receives.message(peer, &received).len() => {
                self.backlog.push_front(Pending::Message(peer, received, next));
            }
            Ok(()) => self.end_message(peer, received, true),
        }
    }

    /// Accounts for a message that has been handed over, and frees its slot.
    #[inline]
    fn end_message(&mut self, peer: u32, received: Received, has_frames: bool) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let was_overdue = link.credits.is_overdue();
        if link.credits.receive(received.immediate, has_frames).is_err() {
            return self.abort_link(peer, received, "the peer has overdrawn its credits");
        }
        if link.credits.is_overdue() && !was_overdue {
            self.creditors.push(peer);
        }
        if received.immediate != 0 && mem::take(&mut link.blocked) {
            self.backlog.push_back(Pending::Room(peer));
        }
        self.receives.release(Some(peer), received);
    }

    /// Closes the link to a peer that has broken the protocol, and drops its remaining frames.
    #[cold]
    fn abort_link(&mut self, peer: u32, received: Received, cause: &str) {
        self.receives.release(Some(peer), received);
        self.close(peer, cause);
        if let Some(link) = self.links.get_mut(peer) {
            link.muted = true;
        }
    }

    /// Frees what the requests up to `sent` held. Only the last of them can be awaited.
    fn retire(
        &mut self,
        peer: u32,
        on: Pair,
        sent: &Sent,
        handler: &mut impl Handler,
    ) -> ControlFlow<()> {
        let Some(link) = self.links.get_mut(peer) else { return Continue(()) };
        let (mut flow, was_announced) = (Continue(()), link.announced);
        while let Some(request) = link.pair_mut(on).and_then(|pair| pair.retire(sent)) {
            let Request { buffer, len, awaited, .. } = request;
            // Drop the span before its owner learns that the device has finished.
            let slot = buffer.into_slot();
            let old;
            let event = match awaited {
                Some(Awaited::Transferred(token)) => Some(Event::Transferred(token, true)),
                _ if link.muted => None,
                Some(Awaited::Read(token)) => {
                    Some(Event::Read(token, slot.as_ref().map_or(&[], |slot| &slot.bytes()[..len])))
                }
                Some(Awaited::Atomic(token, order)) => {
                    old = order.to_host(slot.as_ref().map_or(0, Slot::atomic_result)).to_ne_bytes();
                    Some(Event::Read(token, &old))
                }
                Some(Awaited::Flushed(token)) => Some(Event::Flushed(token)),
                Some(Awaited::Handshake) => {
                    (!mem::replace(&mut link.announced, true)).then_some(Event::Connected)
                }
                Some(Awaited::Probe) | None => None,
            };
            if let Some(event) = event {
                flow = handler(peer, event);
            }
            if let Some(slot) = slot {
                self.free.give_back(slot, link.slots_held());
            }
        }
        if mem::take(&mut link.blocked) {
            self.backlog.push_back(Pending::Room(peer));
        }
        if link.announced && !was_announced {
            self.open_grants_early(peer);
        }
        self.post(peer);
        flow
    }

    /// Frees what a closed link's requests held, and then the link.
    #[cold]
    fn reclaim(&mut self, peer: u32, handler: &mut impl Handler) -> ControlFlow<()> {
        while let Some(link) = self.links.get_mut(peer)
            && let Some(request) = link.pair.abandon()
        {
            if let Some(slot) = request.buffer.into_slot() {
                self.free.give_back(slot, link.slots_held());
            }
            if let Some(Awaited::Transferred(token)) = request.awaited {
                self.backlog.push_front(Pending::Closed(peer));
                return handler(peer, Event::Transferred(token, false));
            }
        }
        self.receives.close(peer);
        if let Some(Link { cause: Some(cause), announced, target, .. }) = self.links.remove(peer) {
            let cause = if announced { cause } else { self.failed_attempt(target, &cause) };
            self.backlog.push_front(Pending::Lost(peer, cause));
        }
        Continue(())
    }

    /// Posts the receives that were used, and only then returns the credits that are overdue.
    #[inline]
    fn replenish(&mut self) {
        if let Err(error) = self.receives.post() {
            self.close_all(&format!("cannot post receives: {error}"));
        }
        if !self.with_notices.is_empty() {
            self.submit();
        }
        while let Some(peer) = self.creditors.pop() {
            if let Some(link) = self.links.up(peer)
                && let Some(immediate) = link.credits.take_overdue()
            {
                let operation = Operation::Send { immediate };
                link.pair.push(Request { operation, buffer: Buffer::None, len: 0, awaited: None });
                self.post(peer);
            }
        }
    }
}
