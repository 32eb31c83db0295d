//! Which rings to poll, and when to wake a sleeping peer.
//!
//! An endpoint polls only its *active* channels. To *park* a quiet channel, it sets a flag that asks for a
//! notification, and then checks the ring once more. The other end checks that flag after it sends or releases. Both
//! sides have a `SeqCst` fence between their store and their load, so at least one sees the other's store.
//!
//! A sender's fence waits for its frame's cache line, which would bound the rate of a stream. So a sender that is sure to
//! run again soon checks the flag without a fence, and checks again later with one. The first check misses only a flag
//! that was set at that very moment.
//!
//! A notification sets a bit in the endpoint's *ready mask*, a single word, so any number of parked channels cost a
//! poll one load. To sleep, the endpoint parks every channel and sets [`ASLEEP`] in the mask, which tells notifiers to
//! ring the doorbell too. Only the sleeper clears that bit, so a peer that stops halfway through a notification keeps
//! no other peer from waking it.

#![forbid(unsafe_code)]

mod channel;

use std::mem;
use std::ops::ControlFlow::{self, Continue};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

pub use self::channel::Event;
use self::channel::FRAMES;
pub(crate) use self::channel::{Channel, Doorbell};
use crate::ring::{Header, INLINE};
use crate::segment::{ReadyMask, fence};

/// Peers whose numbers are equal modulo this share a bit of the ready mask.
const GROUPS: u32 = 63;
const ASLEEP: u64 = 1 << GROUPS;

/// A channel is parked after one to two times this many polls without traffic. By then polling it has cost more than
/// the few cache misses of a notification.
const QUIET_POLLS: u32 = 1024;

/// Polling this many channels, however quiet, delays a frame less than a notification would.
const ALWAYS_ACTIVE: usize = 8;

/// The iterations that take about 100 ns: when spinning on one ring's next slot, and when spinning on all rings.
const SPINS_ON_ONE: usize = 256;
const SPINS_ON_ALL: usize = 16;

/// Takes one event with its peer, and says whether the caller wants more.
pub trait Handler: FnMut(u32, Event<'_>) -> ControlFlow<()> {}

impl<F: FnMut(u32, Event<'_>) -> ControlFlow<()>> Handler for F {}

/// All the channels of an endpoint, by peer.
#[derive(Debug)]
pub(crate) struct PollSet<L> {
    ready_mask: ReadyMask,
    channels: Vec<Option<Box<Channel<L>>>>,
    active: Vec<u32>,
    /// The channels that have been sent frames since the last fence.
    unsubmitted: Vec<u32>,
    defers_fences: bool,
    /// The index in `active` at which the next poll starts.
    cursor: usize,
    polls: u32,
    armed: bool,
}

impl<L: Doorbell> PollSet<L> {
    pub fn new(ready_mask: ReadyMask) -> Self {
        let (channels, active, unsubmitted, defers_fences, cursor, polls, armed) =
            Default::default();
        Self { ready_mask, channels, active, unsubmitted, defers_fences, cursor, polls, armed }
    }

    #[inline]
    pub fn get(&self, peer: u32) -> Option<&Channel<L>> {
        self.channels.get(peer as usize)?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, peer: u32) -> Option<&mut Channel<L>> {
        self.channels.get_mut(peer as usize)?.as_deref_mut()
    }

    /// Adds the channel to a peer that has none.
    pub fn insert(&mut self, peer: u32, channel: Channel<L>) {
        let len = self.channels.len().max(peer as usize + 1);
        self.channels.resize_with(len, || None);
        self.channels[peer as usize] = Some(Box::new(channel));
        self.activate(peer);
    }

    pub fn remove(&mut self, peer: u32) {
        if self.channels.get_mut(peer as usize).and_then(Option::take).is_some() {
            self.active.retain(|&other| other != peer);
        }
    }

    /// Whether a channel has yet to report [`Event::Connected`]. Such a channel is never parked.
    pub fn has_unannounced(&self) -> bool {
        self.active.iter().any(|&peer| self.get(peer).is_some_and(|channel| !channel.announced))
    }

    /// Has the channel reported as lost once the frames that are in it have been handed over.
    pub fn end(&mut self, peer: u32, cause: String) {
        if let Some(channel) = self.get_mut(peer) {
            channel.end = Some(cause);
            self.activate(peer);
        }
    }

    #[inline]
    pub fn send(
        &mut self,
        peer: u32,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(channel) = self.channels.get_mut(peer as usize).and_then(Option::as_deref_mut)
        else {
            return false;
        };
        if channel.end.is_some() {
            return false;
        }
        if !channel.producer.has_room(len)
            && !channel.block(len, self.armed, peer, &mut self.active)
        {
            return false;
        }
        channel.producer.send(header, len, fill);
        channel.end_streak();
        if !mem::replace(&mut channel.unsubmitted, true) {
            self.unsubmitted.push(peer);
        }
        if self.defers_fences {
            channel.notify_if_wanted(FRAMES);
        }
        true
    }

    /// Sends and submits a frame whose body travels in its slot, in the usual case that this needs no fence and no
    /// bookkeeping. Returns `false` otherwise.
    #[inline(always)]
    pub fn try_send_inline(&mut self, peer: u32, header: &Header, body: &[u8]) -> bool {
        let defers_fences = self.defers_fences;
        self.get_mut(peer).is_some_and(|channel| {
            let is_usual = defers_fences && channel.unsubmitted && channel.end.is_none();
            let is_sent =
                is_usual && body.len() <= INLINE && channel.producer.try_send_inline(header, body);
            if is_sent {
                channel.end_streak();
                channel.notify_if_wanted(FRAMES);
            }
            is_sent
        })
    }

    /// Tells parked and sleeping peers of the frames that have been sent to them.
    #[inline]
    pub fn submit(&mut self) {
        if !self.defers_fences && !self.unsubmitted.is_empty() {
            self.fence_and_notify();
        }
    }

    pub fn defer_fences(&mut self, may_defer: bool) {
        self.defers_fences = may_defer;
        self.fence_and_notify();
    }

    #[inline]
    fn fence_and_notify(&mut self) {
        fence(SeqCst);
        while let Some(peer) = self.unsubmitted.pop() {
            if let Some(channel) = self.get_mut(peer) {
                channel.unsubmitted = false;
                channel.notify_if_wanted(FRAMES);
            }
        }
    }

    /// Whether a poll would certainly do nothing. It is short, and free of stores and calls.
    #[inline]
    pub fn is_idle(&self) -> bool {
        let is_quiet = |&peer: &u32| self.get(peer).is_some_and(|channel| !channel.has_events());
        self.ready_mask.word().load(Relaxed) & !ASLEEP == 0
            && self.active.len() <= ALWAYS_ACTIVE
            && self.active.iter().all(is_quiet)
    }

    /// As [`poll`](Self::poll), but waits a short while for an event.
    #[inline]
    pub fn poll_spinning(&mut self, mut handler: impl Handler) -> bool {
        if let [peer] = self.active[..]
            && self.is_idle()
            && let Some(channel) = self.get_mut(peer).filter(|channel| !channel.blocked)
        {
            channel.producer.idle();
            let found = channel.consumer.changes_within(SPINS_ON_ONE);
            if found && let Continue(Some(cause)) = channel.deliver(|event| handler(peer, event)) {
                self.lose(peer, cause, handler);
            }
            return found;
        }
        !(0..SPINS_ON_ALL).all(|_| self.is_idle()) && self.poll(handler)
    }

    #[cold]
    fn lose(&mut self, peer: u32, cause: String, mut handler: impl Handler) {
        self.remove(peer);
        let _ = handler(peer, Event::Lost(cause));
    }

    /// Hands over a bounded number of events, and says whether there were any.
    #[inline]
    pub fn poll(&mut self, mut handler: impl Handler) -> bool {
        if self.ready_mask.word().load(Relaxed) & !ASLEEP != 0 {
            self.activate_ready(self.ready_mask.word().fetch_and(ASLEEP, Acquire));
        }
        if self.active.len() > ALWAYS_ACTIVE {
            self.polls += 1;
            if self.polls == QUIET_POLLS {
                self.polls = 0;
                self.park(|channel| !mem::take(&mut channel.busy));
            }
        }
        let mut found = false;
        for _ in 0..self.active.len() {
            let index = if self.cursor < self.active.len() { self.cursor } else { 0 };
            self.cursor = index + 1;
            let peer = self.active[index];
            let Some(channel) = self.get_mut(peer).filter(|channel| channel.has_events()) else {
                continue;
            };
            found = true;
            match channel.deliver(|event| handler(peer, event)) {
                Continue(None) => {}
                Continue(Some(cause)) => {
                    self.lose(peer, cause, handler);
                    break;
                }
                ControlFlow::Break(()) => break,
            }
        }
        found
    }

    /// Asks for the doorbell. It rings for every event that the next poll does not find.
    pub fn arm(&mut self) {
        self.armed = true;
        self.activate_ready(self.ready_mask.word().swap(ASLEEP, Acquire));
        self.park(|_| true);
    }

    #[inline]
    pub fn disarm(&mut self) {
        if mem::take(&mut self.armed) {
            self.ready_mask.word().fetch_and(!ASLEEP, Relaxed);
        }
    }

    /// Activates the channels whose peers have notified.
    #[cold]
    fn activate_ready(&mut self, ready_mask: u64) {
        for group in (0..GROUPS).filter(|group| ready_mask >> group & 1 != 0) {
            for peer in (group..self.channels.len() as u32).step_by(GROUPS as usize) {
                if self.get(peer).is_some_and(|channel| channel.ours().wants.load(Relaxed) == 0) {
                    self.activate(peer);
                }
            }
        }
    }

    pub fn activate(&mut self, peer: u32) {
        if let Some(Some(channel)) = self.channels.get_mut(peer as usize) {
            channel.activate(peer, &mut self.active);
        }
    }

    /// Parks the active channels that are `quiet`, unless they turn out to have events.
    #[cold]
    fn park(&mut self, mut quiet: impl FnMut(&mut Channel<L>) -> bool) {
        let mut active = mem::take(&mut self.active);
        for &peer in &active {
            if let Some(channel) = self.get_mut(peer)
                && quiet(channel)
            {
                channel.active = false;
                channel.request_notification();
            }
        }
        fence(SeqCst);
        active.retain(|&peer| {
            self.get_mut(peer).is_some_and(|channel| {
                channel.active |= channel.has_events();
                channel.active
            })
        });
        self.active = active;
    }
}
