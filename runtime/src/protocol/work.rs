//! Deciding who moves an operation on, and how much one turn may do.
//!
//! An operation that borrows its memory can only be moved on by its own future, which is told. One
//! that owns its memory is a *chore*, done by whoever next has the core.

use std::task::Waker;

use super::Core;
use super::table::OpId;
use crate::peer::PeerId;

/// The bytes that one turn may copy: some tens of microseconds, beside which a yield costs little.
const FUEL: isize = 512 << 10;

/// What a frame costs on top of its bytes, so that a turn handles at most 2,048.
const FRAME_FUEL: isize = 256;

/// An operation that has something to do. It may have gone by the time that it is looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Job {
    Send(OpId),
    Receive(OpId),
    Access(OpId),
}

impl Core {
    /// Starts a turn.
    #[inline]
    pub fn refuel(&mut self) {
        (self.fuel, self.should_give_way) = (FUEL, false);
    }

    #[inline]
    pub fn has_fuel(&self) -> bool {
        self.fuel > 0
    }

    /// Roughly the bytes that this turn has copied.
    #[inline]
    pub fn fuel_spent(&self) -> usize {
        (FUEL - self.fuel).cast_unsigned()
    }

    #[inline]
    pub(super) fn burn(&mut self, frame_len: usize) {
        self.fuel -= FRAME_FUEL + frame_len.cast_signed();
    }

    /// Takes no more events in this turn. Call it after one that takes long, and costs the peer no credit.
    pub(super) fn end_turn(&mut self) {
        self.should_give_way = true;
    }

    /// Whether this turn should end, because it is used up or another task should run.
    #[inline]
    pub fn is_turn_over(&self) -> bool {
        !self.has_fuel() || self.should_give_way || !self.waiters.due.is_empty()
    }

    /// Gets an operation moved on.
    #[inline]
    pub(super) fn rouse(&mut self, job: Job) {
        let (owner, is_chore) = match job {
            Job::Send(key) => (self.sends[key].owner, self.sends[key].buffer.is_some()),
            Job::Receive(key) => {
                (Some(self.receives[key].owner), self.receives[key].buffer.is_some())
            }
            Job::Access(key) => (Some(self.accesses[key].owner), false),
        };
        if is_chore {
            if self.chores.back() != Some(&job) {
                self.chores.push_back(job);
            }
        } else if let Some(owner) = owner {
            self.waiters.notify(owner);
        }
    }

    fn stalled_flag(&mut self, job: Job) -> &mut bool {
        match job {
            Job::Send(key) => &mut self.sends[key].stalled,
            Job::Receive(key) => &mut self.receives[key].stalled,
            Job::Access(key) => &mut self.accesses[key].stalled,
        }
    }

    /// Has a job roused once the link has room. A job leaves that queue before its record goes.
    pub(super) fn stall(&mut self, peer: PeerId, job: Job) {
        if !std::mem::replace(self.stalled_flag(job), true) {
            self.links[peer.index()].stalled.push_back(job);
        }
    }

    pub(super) fn resume(&mut self, job: Job) {
        *self.stalled_flag(job) = false;
        self.rouse(job);
    }

    /// Makes one pass over the chores and the frames that wait, and starts what it has sent.
    #[inline(always)]
    pub fn work(&mut self) {
        if self.has_work() {
            self.pass();
        }
        self.submit();
    }

    #[inline(never)]
    fn pass(&mut self) {
        for _ in 0..self.chores.len() {
            if !self.has_fuel() {
                break;
            }
            match self.chores.pop_front() {
                Some(Job::Send(key)) => self.run_owned_send(key),
                Some(Job::Receive(key)) => self.run_owned_receive(key),
                Some(Job::Access(_)) | None => {}
            }
        }
        // Even without fuel, so that an acknowledgement leaves with the poll that made it.
        for _ in 0..self.scheduled.len() {
            if let Some(peer) = self.scheduled.pop_front() {
                self.flush(peer);
                if self.links[peer.index()].is_hung_up {
                    self.advance_hang_up(peer);
                }
            }
        }
    }

    #[inline]
    pub(super) fn submit(&mut self) {
        while self.unsubmitted != 0 {
            self.transports[self.unsubmitted.trailing_zeros() as usize].submit();
            self.unsubmitted &= self.unsubmitted - 1;
        }
    }

    /// Whether [`work`](Self::work) has something to do now.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.scheduled.is_empty() || !self.chores.is_empty()
    }

    /// Whether a task or a peer is likely to be held up if nobody takes events.
    #[inline]
    pub fn needs_events(&self) -> bool {
        self.waiters.any_parked()
            || self.full_links > 0
            || self.buffered_bytes + self.queued_orders > 0
            || !self.buffers.is_empty()
            || !self.hanging_up.is_empty()
            || self.closing.is_some()
    }

    /// Whether anything may be left for the endpoint's task. A socket keeps to itself what it could not write.
    #[inline]
    pub fn may_need_task(&self) -> bool {
        self.needs_events() || self.has_tcp_links
    }

    /// Whether something has come up since [`arm`](Self::arm) that no event may follow.
    #[inline]
    pub fn has_outgrown_arming(&self) -> bool {
        self.has_work() || self.refused || !self.watched.is_empty()
    }

    /// Asks every transport for a wake-up. The caller looks once more before it sleeps.
    pub fn arm(&mut self, waker: &Waker) {
        self.refused = false;
        self.transports.iter_mut().for_each(|transport| transport.arm(waker));
    }

    pub fn disarm(&mut self) {
        self.transports.iter_mut().for_each(|transport| transport.disarm());
    }
}
