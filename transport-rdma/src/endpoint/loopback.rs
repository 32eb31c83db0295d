//! Atomics that an endpoint asks of its own device.
//!
//! A device's atomics are not atomic against a CPU's, so a word's owner goes through the device as its peers do. It
//! uses a queue pair that is connected to itself, and so needs no handshake. Each atomic must wait for the previous one
//! anyway, so the pair carries one at a time.
//!
//! The pair's first two requests are a *trial* on a word whose value is known. Verbs does not say in which byte order
//! an atomic's result comes, so no other atomic starts, on any link, until the trial has shown it.

use std::collections::VecDeque;
use std::mem;
use std::ops::ControlFlow::{self, Continue};

use super::{Endpoint, Event, Handler, Pending, Token};
use crate::locked_memory::Claim;
use crate::verbs::{Buffer, Device, Operation, QueuePair, Queues, Request, Sent, Slot};
use crate::{Access, Atomic, Remote, Result};

/// The trial's word starts as this, and has this added. Its bytes all differ, and some sums carry.
const TRIAL: u64 = 0x0123_4567_89ab_cdef;

const QUEUES: Queues = Queues::one_sided(1);

/// How a device's results differ from the host's words.
#[derive(Clone, Copy)]
pub(super) enum ByteOrder {
    Host,
    Reversed,
}

impl ByteOrder {
    pub fn to_host(self, result: u64) -> u64 {
        match self {
            Self::Host => result,
            Self::Reversed => result.swap_bytes(),
        }
    }
}

enum LoopbackState {
    /// With room set aside for the pair.
    Unused {
        _reserve: Claim,
    },
    /// With the result of the trial's first request, once that has come.
    OnTrial(Option<u64>),
    Ready(ByteOrder),
    Failed(String),
}

pub(super) struct Loopback {
    state: LoopbackState,
    pair: Option<QueuePair<()>>,
    /// The unfinished atomics. Only the first can be posted.
    queue: VecDeque<(Remote, Atomic, Token)>,
    /// Where results land. `None` while a request holds it.
    result: Option<Slot>,
    /// The trial's word. No peer is told its key.
    word: Option<Slot>,
}

impl Loopback {
    /// Registers the loopback's page at once, since windows may have taken all locked memory by the first atomic.
    pub fn new(device: &Device) -> Result<Self> {
        let mut slots = Slot::pool(device, 2, size_of::<u64>(), Access::Atomic)?;
        let (result, mut word) = (slots.pop(), slots.remove(0));
        word.bytes_mut().copy_from_slice(&TRIAL.to_ne_bytes());
        let state = LoopbackState::Unused { _reserve: Claim::new(2 * QUEUES.bytes()) };
        Ok(Self { state, result, word: Some(word), ..Self::absent() })
    }

    /// For connections, whose device can register no word for atomics.
    pub fn absent() -> Self {
        let state = LoopbackState::Failed("a connection has no atomics".into());
        Self { state, pair: None, queue: VecDeque::new(), result: None, word: None }
    }

    /// `None` unless the device has passed the trial.
    pub fn byte_order(&self) -> Option<ByteOrder> {
        if let LoopbackState::Ready(order) = self.state { Some(order) } else { None }
    }

    pub fn failure(&self) -> Option<&str> {
        if let LoopbackState::Failed(cause) = &self.state { Some(cause) } else { None }
    }
}

impl Endpoint {
    /// Whether the device has atomics, and has not failed at one of this endpoint's own.
    pub fn has_atomics(&self) -> bool {
        self.device.limits().has_atomics && self.loopback.failure().is_none()
    }

    /// Has the device do an atomic on a word of this endpoint's own, as it would for a peer.
    ///
    /// It never lacks room. [`OwnAtomic`](Event::OwnAtomic) always follows, in the order of the
    /// calls. Once one has failed, all later ones do.
    pub fn own_atomic(&mut self, at: Remote, atomic: Atomic, token: Token) {
        self.loopback.queue.push_back((at, atomic, token));
        if self.loopback.failure().is_some() {
            self.backlog.push_back(Pending::Refused);
            self.poller.wake();
        }
        self.advance_loopback();
    }

    /// Makes the pair if there is none yet, and gives it its next request if it is idle.
    pub(super) fn advance_loopback(&mut self) {
        if matches!(self.loopback.state, LoopbackState::Unused { .. })
            && let Err(cause) = self.open_loopback()
        {
            return self.fail_loopback(&cause.to_string());
        }
        let Loopback { state, pair: Some(pair), queue, result, word: Some(word) } =
            &mut self.loopback
        else {
            return;
        };
        let operation = match (state, queue.front()) {
            (LoopbackState::OnTrial(_), _) => Operation::Atomic(word.remote(), Atomic::Add(TRIAL)),
            (LoopbackState::Ready(_), Some(&(at, atomic, _))) => Operation::Atomic(at, atomic),
            _ => return,
        };
        let Some(buffer) = result.take().map(Buffer::Slot) else { return };
        pair.push(Request { operation, buffer, len: size_of::<u64>(), awaited: Some(()) });
        if let Err(error) = pair.post(drop) {
            self.fail_loopback(&format!("cannot post a work request: {error}"));
        }
    }

    #[cold]
    fn open_loopback(&mut self) -> Result<(), Box<dyn std::error::Error>> {
        if !self.device.limits().has_atomics {
            return Err("the device has none".into());
        }
        let mut pair = self.new_pair(QUEUES)?;
        pair.connect_to_itself()?;
        self.peers.insert(pair.number(), self.config.rank);
        (self.loopback.pair, self.loopback.state) = (Some(pair), LoopbackState::OnTrial(None));
        Ok(())
    }

    /// Takes the result of the posted request.
    pub(super) fn retire_own(
        &mut self,
        sent: &Sent,
        handler: &mut impl Handler,
    ) -> ControlFlow<()> {
        let Loopback { state, pair, queue, result, .. } = &mut self.loopback;
        let request = pair.as_mut().and_then(|pair| pair.retire(sent));
        let Some(slot) = request.and_then(|request| request.buffer.into_slot()) else {
            return Continue(());
        };
        let old = result.insert(slot).atomic_result();
        let mut ended = None;
        match *state {
            LoopbackState::OnTrial(None) => *state = LoopbackState::OnTrial(Some(old)),
            LoopbackState::OnTrial(Some(first)) => self.end_trial([first, old]),
            LoopbackState::Ready(order) => {
                ended = queue.pop_front().map(|(.., token)| (token, order.to_host(old)));
            }
            LoopbackState::Unused { .. } | LoopbackState::Failed(_) => {}
        }
        self.advance_loopback();
        match ended {
            Some((token, old)) => handler(self.config.rank, Event::OwnAtomic(token, Ok(old))),
            None => Continue(()),
        }
    }

    #[cold]
    fn end_trial(&mut self, results: [u64; 2]) {
        let fits = |order: &ByteOrder| results.map(|old| order.to_host(old)) == [TRIAL, 2 * TRIAL];
        match [ByteOrder::Host, ByteOrder::Reversed].into_iter().find(fits) {
            Some(order) => {
                self.loopback.state = LoopbackState::Ready(order);
                self.release_blocked();
            }
            None => self.fail_loopback("the device's results are wrong in either byte order"),
        }
    }

    /// Destroys the pair for good. The atomics that have not ended are refused from the backlog.
    #[cold]
    pub(super) fn fail_loopback(&mut self, cause: &str) {
        if self.loopback.failure().is_some() {
            return;
        }
        let cause = format!("cannot do atomics through {}: {cause}", self.device.name());
        self.loopback.state = LoopbackState::Failed(cause);
        if let Some(mut pair) = self.loopback.pair.take() {
            pair.destroy();
            // Its completions must be taken before another pair gets the same number.
            self.take_all_completions();
            self.peers.remove(&pair.number());
        }
        self.backlog.push_back(Pending::Refused);
        self.release_blocked();
        self.poller.wake();
    }

    /// Fails the oldest atomic that has not ended, and has the next step fail the next.
    #[cold]
    pub(super) fn refuse_own(&mut self, handler: &mut impl Handler) -> ControlFlow<()> {
        let Some((.., token)) = self.loopback.queue.pop_front() else { return Continue(()) };
        self.backlog.push_front(Pending::Refused);
        let cause = self.loopback.failure().unwrap_or_default().into();
        handler(self.config.rank, Event::OwnAtomic(token, Err(cause)))
    }

    /// Reports room on the links whose atomics may have waited for the trial.
    fn release_blocked(&mut self) {
        for peer in 0..self.config.ranks {
            if self.links.up(peer).is_some_and(|link| mem::take(&mut link.blocked)) {
                self.backlog.push_back(Pending::Room(peer));
            }
        }
    }
}
