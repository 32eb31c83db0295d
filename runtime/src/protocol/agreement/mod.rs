//! Agreements: the calls whose result is the same on all live ranks, whichever ranks die meanwhile.
//!
//! They use neither the contexts nor the credits of their communicator, so they work after it has been revoked. Once
//! started, an agreement goes on without its future. [`consensus`] has the algorithm.
//!
//! A rank opens a new communicator when it accepts the proposal, and not when it learns that it is decided. So every
//! member can receive before any has a handle to send with.

mod channel;
mod consensus;
mod request;
mod tree;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use self::channel::Channels;
use self::consensus::{Consensus, Outcome};
pub(crate) use self::request::{Agreed, AgreementRequest};
use self::request::{Participants, excluded};
use super::cx::{Cx, Waiter};
use super::group::Group;
use super::report::Pending;
use super::table::{OpId, OpRef, Table};
use super::wire::{
    AgreementId, AgreementStep, Ballot, Checked, CommunicatorId, ContextId, Joiner, Violation,
};
use crate::Result;
use crate::peer::PeerId;

/// How many results are kept for ranks that ask late. Any other is told that this rank is absent, and asks the next.
const RECENT: usize = 8;

#[derive(Default)]
pub(crate) struct Agreements {
    records: Table<Record>,
    running: BTreeMap<AgreementId, OpId>,
    /// For each open communicator, how many agreements each subset has started.
    started: HashMap<CommunicatorId, HashMap<Option<u64>, u64>>,
    /// The messages of agreements that this rank has yet to start.
    early: BTreeMap<AgreementId, Vec<(PeerId, AgreementStep)>>,
    recent: VecDeque<(AgreementId, Ballot)>,
    channels: Channels,
    events: VecDeque<AgreementEvent>,
}

pub(crate) enum AgreementEvent {
    /// This rank needs a link, to send this message.
    Send(PeerId, AgreementId, AgreementStep),
    /// Opens a new communicator in this rank's context.
    Open(ContextId, Arc<Group>),
    /// Closes one that was only proposed. No rank has a handle on it.
    Close(ContextId),
    /// Leaves one that no future of this rank will take. Other ranks may have it.
    Leave(ContextId),
    /// The context that was reserved for a new communicator has been opened, or never will be.
    Settled(ContextId),
}

struct Record {
    id: AgreementId,
    participants: Participants,
    consensus: Consensus,
    /// The ballot whose communicator is open.
    opened: Option<Ballot>,
    /// `None` once its future has been dropped.
    waiter: Option<Waiter>,
    result: Option<Result<Agreed>>,
}

impl Agreements {
    /// Events follow every call that takes a `Cx`, and `cancel` and `close_communicator`.
    pub fn next_event(&mut self) -> Option<AgreementEvent> {
        self.events.pop_front()
    }

    pub fn open_communicator(&mut self, id: CommunicatorId) {
        self.started.insert(id, HashMap::default());
    }

    /// Tells the ranks that wait for this one to start an agreement on a communicator that it never will.
    pub fn close_communicator(&mut self, id: CommunicatorId) {
        self.started.remove(&id);
        for (id, messages) in self.early.extract_if(.., |it, _| it.communicator == id) {
            let absent = |(peer, _)| AgreementEvent::Send(peer, id, AgreementStep::Absent);
            self.events.extend(messages.into_iter().map(absent));
        }
    }

    /// Starts an agreement that this rank takes part in. `context` is reserved for the communicator that it makes, if
    /// it makes one.
    pub fn start(
        &mut self,
        cx: &mut Cx,
        request: AgreementRequest,
        context: Option<ContextId>,
        waiter: Waiter,
    ) -> OpId {
        let (communicator, subset) = (request.parent.id, request.subset.as_ref().map(|it| it.1));
        let started = self.started.entry(communicator).or_default().entry(subset).or_default();
        let id = AgreementId { communicator, subset, sequence: *started };
        *started += 1;

        let joiner = context.map(|context| Joiner { context, host: request.host });
        let participants = Participants::new(request, joiner);
        let me = participants.index(cx.links.me()).expect("this rank takes part");
        let size = participants.group.size() as u32;
        let consensus = Consensus::new(me, size, participants.own_ballot(&cx.links, me));
        let waiter = Some(waiter);
        let mut record = Record { id, participants, consensus, opened: None, waiter, result: None };
        for (peer, step) in self.early.remove(&id).unwrap_or_default() {
            if record.on_message(peer, step).is_err() {
                record.on_gone(peer);
            }
        }
        let op = self.records.insert(record);
        self.running.insert(id, op);
        self.advance(cx, op);
        op
    }

    /// The result of an agreement. Its record is gone once this returns one.
    pub fn step(&mut self, op: OpId) -> Option<Result<Agreed>> {
        self.records[op].result.take().inspect(|_| self.records.discard(op))
    }

    /// Lets an agreement go on whose future has been dropped, so that the other ranks get their result.
    pub fn cancel(&mut self, op: OpId) {
        let record = &mut self.records[op];
        record.waiter = None;
        if record.result.is_some() {
            self.events.extend(record.take_open_context().map(AgreementEvent::Leave));
            self.records.discard(op);
        }
    }

    pub fn on_frame(&mut self, cx: &mut Cx, peer: PeerId, body: &[u8], is_last: bool) -> Checked {
        let Some((id, step)) = self.channels.on_frame(peer, body, is_last)? else { return Ok(()) };
        let started = self.started.get(&id.communicator).filter(|_| cx.links.closing().is_none());
        if let Some(&op) = self.running.get(&id) {
            self.records[op].on_message(peer, step)?;
            self.advance(cx, op);
        } else if started.is_some_and(|it| it.get(&id.subset).is_none_or(|&n| n <= id.sequence)) {
            self.early.entry(id).or_default().push((peer, step));
        } else if step.needs_answer() {
            let known = self.recent.iter().find(|(recent, _)| *recent == id);
            let answer = known.map(|(_, ballot)| AgreementStep::Decide(ballot.clone()));
            self.channels.queue(cx, peer, id, &answer.unwrap_or(AgreementStep::Absent));
        }
        Ok(())
    }

    /// Goes on without a peer that has closed, or is lost.
    pub fn on_peer_gone(&mut self, cx: &mut Cx, peer: PeerId) {
        for op in Vec::from_iter(self.running.values().copied()) {
            self.records[op].on_gone(peer);
            self.advance(cx, op);
        }
    }

    /// Fails the agreements of an endpoint that has begun to close.
    pub fn close(&mut self, cx: &mut Cx) {
        self.early.clear();
        Vec::from_iter(self.running.values().copied())
            .into_iter()
            .for_each(|op| self.advance(cx, op));
    }

    fn advance(&mut self, cx: &mut Cx, op: OpId) {
        if let Some(reason) = cx.links.closing().cloned() {
            return self.finish(cx, op, Err(reason));
        }
        let Record { id, participants, consensus, .. } = &mut self.records[op];
        // No event will come of a new neighbour that had gone before.
        let has_gone = |&index: &u32| cx.links.check_open(participants.peer(index)).is_err();
        while let Some(index) = { consensus.neighbours().find(has_gone) } {
            consensus.on_gone(index);
        }
        let (id, outcome) = (*id, consensus.advance());
        let messages = consensus.take_outbox().into_iter();
        let send = |(index, step)| AgreementEvent::Send(participants.peer(index), id, step);
        self.events.extend(messages.map(send));
        match outcome {
            None => {
                let record = &self.records[op];
                if let Some(held) = record.consensus.held().filter(|it| record.must_open(it)) {
                    _ = self.open(cx, op, held.clone());
                }
            }
            Some(Outcome::Excluded) => self.finish(cx, op, Err(excluded(&cx.links))),
            Some(Outcome::Decided(ballot)) => {
                self.recent.truncate(RECENT - 1);
                self.recent.push_front((id, ballot.clone()));
                let result = self.open(cx, op, ballot);
                self.finish(cx, op, result);
            }
        }
    }

    /// Opens the communicator of `ballot` in place of any other, and returns what the ballot means for the call.
    fn open(&mut self, cx: &Cx, op: OpId, ballot: Ballot) -> Result<Agreed> {
        let record = &mut self.records[op];
        let agreed = record.participants.result(&cx.links, &ballot)?;
        if let (Some(Joiner { context, .. }), Some((group, _))) =
            (record.participants.joiner, &agreed.communicator)
            && record.must_open(&ballot)
        {
            self.events
                .extend(record.opened.replace(ballot).map(|_| AgreementEvent::Close(context)));
            self.events.push_back(AgreementEvent::Open(context, group.clone()));
        }
        Ok(agreed)
    }

    fn finish(&mut self, cx: &mut Cx, op: OpId, result: Result<Agreed>) {
        let record = &mut self.records[op];
        self.running.remove(&record.id);
        if result.is_err() {
            self.events.extend(record.take_open_context().map(AgreementEvent::Leave));
        }
        self.events
            .extend(record.participants.joiner.map(|it| AgreementEvent::Settled(it.context)));
        record.result = Some(result);
        match record.waiter {
            Some(waiter) => cx.waiters.notify(waiter),
            None => self.cancel(op),
        }
    }

    delegate::delegate! {
        to self.channels {
            pub fn queue(&mut self, cx: &mut Cx, peer: PeerId, id: AgreementId, step: &AgreementStep);
            pub fn send_queued(&mut self, cx: &mut Cx, peer: PeerId) -> bool;
            pub fn on_link_ended(&mut self, peer: PeerId);
        }
    }

    /// Whether no other rank is waiting for this one's part in an agreement that it has started.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.channels.is_idle()
    }

    pub fn pending(&self) -> impl Iterator<Item = (OpRef, Pending)> {
        self.running.values().filter_map(|&op| {
            let Record { participants, consensus, .. } = &self.records[op];
            let AgreementRequest { call, ref parent, .. } = participants.request;
            let peer = participants.peer(consensus.awaited()?);
            Some((OpRef::Agreement(op), Pending::Agreement(call.name(), parent.member(0), peer)))
        })
    }

    #[cfg(any(test, feature = "test-hooks"))]
    pub fn records(&self) -> usize {
        self.records.len() + self.early.len() + usize::from(!self.channels.is_idle())
    }
}

impl Record {
    fn on_message(&mut self, peer: PeerId, step: AgreementStep) -> Checked {
        let fits = step.ballot().is_none_or(|ballot| ballot.fits(self.participants.group.size()));
        let from = self.participants.index(peer).filter(|_| fits);
        let from = from.ok_or(Violation("a message of an agreement among other ranks"))?;
        self.consensus.on_message(from, step);
        Ok(())
    }

    fn on_gone(&mut self, peer: PeerId) {
        self.participants.index(peer).inspect(|&index| self.consensus.on_gone(index));
    }

    fn must_open(&self, ballot: &Ballot) -> bool {
        self.participants.joiner.is_some() && self.opened.as_ref() != Some(ballot)
    }

    fn take_open_context(&mut self) -> Option<ContextId> {
        self.opened.take().and(self.participants.joiner).map(|joiner| joiner.context)
    }
}
