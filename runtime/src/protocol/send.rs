//! Posting sends, and the queue in which they keep their order.
//!
//! A short message goes as one frame, at once if there is credit and room. Otherwise the core keeps
//! a copy of it, or for a long message an announcement, so a send that is never polled again holds
//! up no other. What follows an announcement is in `rendezvous`.

use super::credit::Credit;
use super::data::Source;
use super::envelope::Lane;
use super::frame::{Control, Data, MatchHeader};
use super::link::{LaneState, Link};
use super::scratch::Payload;
use super::table::OpId;
use super::waiters::Waiter;
use super::{Core, Job, LISTENER, Warning};
use crate::memory::Owned;
use crate::peer::PeerId;
use crate::{Error, Result, error};

/// What a buffered send is charged for its record, so that empty ones are bounded too.
const BUFFERED_OVERHEAD: usize = 256;

/// A send, apart from its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendDescriptor {
    pub peer: PeerId,
    pub label: MatchHeader,
    pub len: usize,
    /// Completes only once it has been received, however short it is.
    pub synchronous: bool,
    /// Whether its source can produce the same bytes twice.
    pub replayable: bool,
}

impl SendDescriptor {
    #[inline]
    fn is_short(&self, source: &impl Source, eager_limit: usize, link: &Link) -> bool {
        let is_internal = self.label.context.lane() == Lane::Internal;
        !self.synchronous
            && (self.len <= eager_limit || is_internal)
            && self.len <= link.max_body
            && source.ready(0) >= self.len
    }
}

pub(super) struct Send {
    pub parcel: SendDescriptor,
    /// `None` once its future has gone.
    pub owner: Option<Waiter>,
    pub stage: Stage,
    /// The copy of a queued eager message, whose byte credit is already spent.
    pub copy: Option<Payload>,
    /// Its slot among the core's buffers, if it owns its bytes.
    pub buffer: Option<usize>,
    /// What it counts against the budget, if it is a buffered send.
    pub charge: usize,
    /// The offset of the next segment, and how far segments may go.
    pub sent: usize,
    pub granted: usize,
    /// The most that `sent` has been.
    pub furthest: usize,
    /// The receiver may be reading the buffer.
    pub offered: bool,
    pub stalled: bool,
    /// Nothing is lost if the peer closes without it.
    pub is_dispensable: bool,
}

pub(super) enum Stage {
    Queued,
    Announced,
    /// It has failed, but keeps its buffer until the receiver lets go.
    Withdrawing(Box<Error>),
    Done(Result<(), Box<Error>>),
}

impl Core {
    /// Sends a short message if nothing stands in its way, without making a record of it.
    #[inline(always)]
    pub fn try_send(&mut self, parcel: &SendDescriptor, source: &impl Source) -> bool {
        let SendDescriptor { peer, label, len, .. } = *parcel;
        let Some(link) = self.links.get_mut(peer) else { return false };
        if !parcel.is_short(source, self.limits.eager, link) {
            return false;
        }
        let cost = Credit::eager(len);
        let is_open = link.refusal.is_none();
        let lane = link.lane(label.context.lane());
        let sent = is_open
            && lane.queue.is_empty()
            && lane.credit.messages > 0
            && lane.credit.bytes >= cost.bytes
            && self.transmit_part(peer, Data::Eager(label).encode(), source, (0, len));
        if sent {
            let link = &mut self.links[peer.index()];
            link.stats.messages_sent += 1;
            link.stats.bytes_sent += len as u64;
            let credit = &mut link.lane(label.context.lane()).credit;
            credit.messages -= 1;
            credit.bytes -= cost.bytes;
        }
        sent
    }

    /// The longest message to `peer` that is eager.
    pub fn eager_limit(&self, peer: PeerId) -> usize {
        self.links.get(peer).map_or(usize::MAX, |link| link.max_body).min(self.limits.eager)
    }

    /// Queues a send that [`try_send`](Self::try_send) did not take. It leaves with the next pass of
    /// [`work`](Self::work), if it can.
    pub fn post_send(
        &mut self,
        parcel: SendDescriptor,
        source: &impl Source,
        owner: Waiter,
    ) -> OpId {
        let (peer, lane) = (parcel.peer, parcel.label.context.lane());
        self.engage(peer);
        let eager_limit = self.limits.eager;
        let price = |link: &Link| {
            parcel.is_short(source, eager_limit, link).then(|| Credit::eager(parcel.len).bytes)
        };
        // A program that only sends has had no reason to look for the credit that came back.
        let lacks_credit = |link: &Link| {
            let credit = link.lanes[lane as usize].credit;
            credit.messages == 0 || price(link) > Some(credit.bytes)
        };
        while lacks_credit(&self.links[peer.index()]) && self.has_fuel() && self.drain(&mut ()) {}

        let link = &mut self.links[peer.index()];
        let cost = price(link);
        let LaneState { credit, queue, .. } = &link.lanes[lane as usize];
        let is_stalled = lacks_credit(link) || credit.messages <= queue.len();
        link.stats.credit_stalls += u64::from(link.is_made() && is_stalled);
        let stage = link.refusal.clone().map_or(Stage::Queued, |error| Stage::Done(Err(error)));
        let is_queued = matches!(stage, Stage::Queued);
        let lane = link.lane(lane);
        let copy = cost.filter(|&cost| is_queued && lane.credit.bytes >= cost).map(|cost| {
            lane.credit.bytes -= cost;
            Payload::fill(parcel.len, &mut self.scratch, |out| source.pack(0, out))
        });
        let key = self.sends.insert(Send {
            parcel,
            owner: Some(owner),
            stage,
            copy,
            buffer: None,
            charge: 0,
            sent: 0,
            granted: 0,
            furthest: 0,
            offered: false,
            stalled: false,
            is_dispensable: false,
        });
        if is_queued {
            lane.queue.push_back(key);
            self.schedule(peer);
        } else {
            self.waiters.notify(owner);
        }
        key
    }

    /// Gives a link that has just been made its credit, and charges the copies that wait for it anew.
    /// Those that the peer or the transport has no room for will be announced instead.
    pub(super) fn reprice_queued_sends(&mut self, peer: PeerId, allowance: Credit) {
        let link = &mut self.links[peer.index()];
        for (lane, credit) in link.lanes.iter_mut().zip(Credit::by_lane(allowance)) {
            lane.credit = credit;
            for &key in lane.queue.iter() {
                let send = &mut self.sends[key];
                let cost = Credit::eager(send.parcel.len.min(link.max_body)).bytes;
                let fits = send.parcel.len <= link.max_body && cost <= lane.credit.bytes;
                let Some(copy) = send.copy.take_if(|_| !fits) else {
                    lane.credit.bytes -= if send.copy.is_some() { cost } else { 0 };
                    continue;
                };
                if send.owner.is_none() && send.buffer.is_none() {
                    send.buffer =
                        Some(self.buffers.insert(Some(Owned::new(copy.bytes().to_vec()))));
                }
                copy.recycle(&mut self.scratch);
            }
        }
    }

    /// Sends a lane's queue while there is credit. Returns `false` if room or fuel ran out.
    pub(super) fn flush_lane(&mut self, peer: PeerId, lane: Lane) -> bool {
        loop {
            let link = &mut self.links[peer.index()];
            let Some(&key) = link.lane(lane).queue.front() else { return true };
            if link.lane(lane).credit.messages == 0 {
                if !std::mem::replace(&mut link.warned_of_limit, true) {
                    let peer = error::name(self.number_of(peer), self.address_of(peer));
                    self.warn(match lane {
                        Lane::Notifications => Warning::NotificationLimit(peer),
                        Lane::User | Lane::Internal => Warning::MessageLimit(peer),
                    });
                }
                return true;
            }
            let send = &mut self.sends[key];
            let (label, copy) = (send.parcel.label, send.copy.take());
            let left = match &copy {
                Some(copy) => {
                    let (header, bytes) = (Data::Eager(label).encode(), copy.bytes());
                    self.transmit(peer, header, bytes.len(), &mut |b| b.copy_from_slice(bytes))
                }
                None => self.announce(key),
            };
            if !left {
                self.sends[key].copy = copy;
                return false;
            }
            let link = &mut self.links[peer.index()];
            link.stats.messages_sent += 1;
            link.stats.bytes_sent =
                link.stats.bytes_sent.wrapping_add(self.sends[key].parcel.len as u64);
            let state = link.lane(lane);
            state.queue.pop_front();
            state.credit.messages -= 1;
            if let Some(copy) = copy {
                copy.recycle(&mut self.scratch);
                self.finish_send(key, Ok(()));
            }
            if !self.has_fuel() {
                return false;
            }
        }
    }

    /// Lets a borrowed send go on. Its record is gone once this returns its result.
    pub fn step_send(&mut self, key: OpId, source: &impl Source) -> Option<Result<()>> {
        self.push_segments(key, source);
        self.step_owned_send(key).map(|(result, _)| result)
    }

    /// The result of a send, with the buffer that it was given, if it has one.
    pub fn step_owned_send(&mut self, key: OpId) -> Option<(Result<()>, Option<Owned>)> {
        if !matches!(self.sends[key].stage, Stage::Done(_)) {
            return None;
        }
        let Send { stage: Stage::Done(result), buffer, .. } = self.sends.remove(key) else {
            unreachable!("the stage was just seen");
        };
        Some((result.map_err(|error| *error), buffer.and_then(|slot| self.buffers.remove(slot))))
    }

    /// Whether the send still depends on its future for its bytes.
    pub fn needs_source(&self, key: OpId) -> bool {
        let send = &self.sends[key];
        send.copy.is_none() && matches!(send.stage, Stage::Queued | Stage::Announced)
    }

    /// Gives a send its bytes for good, so that it goes on without being polled.
    pub fn adopt(&mut self, key: OpId, buffer: Owned) {
        self.sends[key].buffer = Some(self.buffers.insert(Some(buffer)));
        if matches!(self.sends[key].stage, Stage::Announced) {
            self.offer_late(key);
            self.rouse(Job::Send(key));
        }
    }

    /// Counts a send against the budget for buffered sends. Returns `false` if it does not fit.
    pub fn charge(&mut self, key: OpId) -> bool {
        let send = &mut self.sends[key];
        let charge = send.parcel.len.saturating_add(BUFFERED_OVERHEAD);
        if matches!(send.stage, Stage::Done(_)) {
            return false;
        }
        if charge > self.limits.buffered_bytes.saturating_sub(self.buffered_bytes) {
            if !std::mem::replace(&mut self.warned_of_budget, true) {
                self.warn(Warning::BufferedBudget(self.limits.buffered_bytes));
            }
            return false;
        }
        self.buffered_bytes += charge;
        send.charge = charge;
        true
    }

    /// Takes over a charged send that needs its future no more. Returns the send's result so far.
    pub fn detach(&mut self, key: OpId) -> Result<()> {
        if let Some((result, buffer)) = self.step_owned_send(key) {
            self.discard(buffer);
            return result;
        }
        let send = &mut self.sends[key];
        send.owner = None;
        self.links[send.parcel.peer.index()].buffered += 1;
        Ok(())
    }

    /// Whether the budget allows a [consignment](Self::consign). Each link may have one beyond it.
    pub fn may_consign(&self, peer: PeerId) -> bool {
        self.buffered_bytes < self.limits.buffered_bytes
            || self.links.get(peer).is_none_or(|link| link.buffered == 0)
    }

    /// Posts a short buffered send that no future waits for. Its link's watchers are told when it is no
    /// longer [under way](Self::is_sending). An empty one only marks an end, which closing does too.
    pub fn consign(&mut self, parcel: SendDescriptor, bytes: &[u8]) -> Result<OpId> {
        let waiter = self.waiters.add();
        let key = self.post_send(parcel, &bytes, waiter.into());
        if self.needs_source(key) {
            self.adopt(key, Owned::new(bytes.to_vec()));
        }
        if !matches!(self.sends[key].stage, Stage::Done(_)) {
            self.sends[key].charge = bytes.len() + BUFFERED_OVERHEAD;
            self.buffered_bytes += bytes.len() + BUFFERED_OVERHEAD;
        }
        self.sends[key].is_dispensable = bytes.is_empty();
        self.waiters.remove(waiter);
        self.detach(key).map(|()| key)
    }

    pub fn is_sending(&mut self, key: OpId) -> bool {
        self.sends.get_mut(key).is_some()
    }

    /// Withdraws the send of a future that has been dropped.
    pub fn cancel_send(&mut self, key: OpId) {
        self.fail_send(key, Error::Closed);
        match self.step_owned_send(key) {
            Some((_, buffer)) => self.discard(buffer),
            None => self.sends[key].owner = None,
        }
    }

    /// Ends a send from this side, so that its message does not arrive unless it already has.
    pub(super) fn fail_send(&mut self, key: OpId, error: Error) {
        let send = &mut self.sends[key];
        let SendDescriptor { peer, label, len, .. } = send.parcel;
        match send.stage {
            Stage::Queued => {
                let lane = self.links[peer.index()].lane(label.context.lane());
                lane.queue.withdraw(Job::Send(key));
                if let Some(copy) = send.copy.take() {
                    lane.credit.add(Credit { messages: 0, ..Credit::eager(len) });
                    copy.recycle(&mut self.scratch);
                }
            }
            Stage::Announced => {
                let needs_ack = send.offered;
                self.queue_control(peer, Control::Cancel { send: key, needs_ack });
                if needs_ack {
                    self.sends[key].stage = Stage::Withdrawing(Box::new(error));
                    return;
                }
            }
            Stage::Withdrawing(_) | Stage::Done(_) => return,
        }
        self.finish_send(key, Err(error));
    }

    /// Completes a send that is in no queue, and whose memory the receiver has let go of.
    pub(super) fn finish_send(&mut self, key: OpId, result: Result<()>) {
        let send = &mut self.sends[key];
        let peer = send.parcel.peer;
        let link = &mut self.links[peer.index()];
        let result = match std::mem::replace(&mut send.stage, Stage::Queued) {
            Stage::Announced => {
                link.announced -= 1;
                result.map_err(Box::new)
            }
            Stage::Withdrawing(error) => {
                link.announced -= 1;
                Err(error)
            }
            _ => result.map_err(Box::new),
        };
        if std::mem::take(&mut send.stalled) {
            link.stalled.withdraw(Job::Send(key));
        }
        let charge = std::mem::take(&mut send.charge);
        self.buffered_bytes -= charge;
        if let Some(owner) = send.owner {
            send.stage = Stage::Done(result);
            return self.waiters.notify(owner);
        }
        if charge > 0 {
            link.buffered -= 1;
            if let Err(cause) = result
                && !(send.is_dispensable && matches!(*cause, Error::PeerClosed { .. }))
            {
                // A listener's `close` does not report what its connections have lost before.
                let is_own = self.me == LISTENER && self.closing.is_none();
                let connection = link.connection.as_mut().filter(|_| is_own);
                let lost = connection.map_or(&mut self.undelivered, |c| &mut c.undelivered);
                lost.get_or_insert((0, *cause)).0 += 1;
            }
            if link.is_hung_up {
                self.schedule(peer);
            }
            self.notify_watchers(peer);
        }
        let buffer = self.sends.remove(key).buffer.and_then(|slot| self.buffers.remove(slot));
        self.discard(buffer);
    }
}
