//! Queues between the ranks of one process, and from a rank to itself.
//!
//! Each rank has one mailbox for all its senders. Its owner swaps the whole batch for an empty one,
//! so a message takes no allocation, and the lock is not held while messages are handled.
//! A link is only a byte at each end, and a mailbox has no memory until it is written to.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;
use std::{mem, ops};

use super::{Connecting, DataPath, Event, Fill, Handler, Header, TransportKind, Waking};
use crate::config::Settings;
use crate::peer::PeerId;

const MAX_BODY: usize = 32 << 10;

/// What one batch holds: as much as a modest shared-memory ring, so that programs meet back-pressure at
/// about the same point.
const BATCH_FRAMES: usize = 1024;
const BATCH_BYTES: usize = 256 << 10;

const ENDED: &str = "it ended without closing";

pub(crate) struct InProcess {
    me: PeerId,
    /// Those of the ranks from `first` on.
    mailboxes: Arc<[Mailbox]>,
    first: PeerId,
    links: Vec<State>,
    depth: usize,
    /// The batch that is being handed over, and how many of its letters have been.
    batch: Batch,
    handed: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unused,
    /// This side has asked for the link, and has yet to report it.
    Asked,
    Up,
    Ended,
}

#[derive(Default)]
struct Mailbox {
    has_letters: AtomicBool,
    has_closed: OnceLock<bool>,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    batch: Batch,
    /// The senders that found it full.
    refused: Vec<PeerId>,
    waker: Option<Waker>,
    /// Its owner has gone.
    is_shut: bool,
}

#[derive(Default)]
struct Batch {
    letters: Vec<Letter>,
    /// It never shrinks, so that it is zeroed only once.
    bodies: Vec<u8>,
    used: usize,
}

enum Letter {
    Connected(PeerId),
    Frame(PeerId, Header, ops::Range<usize>),
    Room(PeerId),
    Lost(PeerId),
}

impl Letter {
    fn sender(&self) -> PeerId {
        let (Self::Connected(peer) | Self::Frame(peer, ..) | Self::Room(peer) | Self::Lost(peer)) =
            *self;
        peer
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, mut inbox: MutexGuard<'_, Inbox>, letter: Letter) {
        inbox.batch.letters.push(letter);
        self.has_letters.store(true, Ordering::Release);
        let waker = inbox.waker.take();
        drop(inbox);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl InProcess {
    /// The transports of these ranks. Each has a link to itself, and can connect to the others.
    pub fn mesh(ranks: ops::Range<u32>, settings: &Settings) -> impl Iterator<Item = Self> + use<> {
        let mailboxes: Arc<[Mailbox]> = ranks.clone().map(|_| Mailbox::default()).collect();
        let (first, depth) = (PeerId(ranks.start), settings.queue_depth.unwrap_or(BATCH_FRAMES));
        let state = |is_own| if is_own { State::Up } else { State::Unused };
        ranks.clone().map(move |me| Self {
            me: PeerId(me),
            links: ranks.clone().map(|rank| state(rank == me)).collect(),
            mailboxes: mailboxes.clone(),
            first,
            depth,
            batch: Batch::default(),
            handed: 0,
        })
    }

    fn place(&self, peer: PeerId) -> usize {
        peer.index() - self.first.index()
    }

    fn mailbox(&self, peer: PeerId) -> &Mailbox {
        &self.mailboxes[self.place(peer)]
    }

    /// Returns `false` if `peer` has gone.
    fn notify(&self, peer: PeerId, letter: Letter) -> bool {
        let mailbox = self.mailbox(peer);
        let inbox = mailbox.lock();
        let is_open = !inbox.is_shut;
        if is_open {
            mailbox.post(inbox, letter);
        }
        is_open
    }

    /// Swaps the batch that has been handed over for the next.
    fn collect(&mut self) {
        self.batch.letters.clear();
        (self.batch.used, self.handed) = (0, 0);
        let mailbox = &self.mailboxes[self.place(self.me)];
        let mut inbox = mailbox.lock();
        mem::swap(&mut inbox.batch, &mut self.batch);
        mailbox.has_letters.store(false, Ordering::Relaxed);
        // Mailboxes are locked one at a time, so that no order among them is needed.
        while let Some(sender) = inbox.refused.pop() {
            drop(inbox);
            self.notify(sender, Letter::Room(self.me));
            inbox = mailbox.lock();
            if self.is_full(&inbox.batch, MAX_BODY) {
                break;
            }
        }
    }

    fn is_full(&self, batch: &Batch, len: usize) -> bool {
        batch.letters.len() >= self.depth || batch.used + len > BATCH_BYTES
    }

    /// Out of line, so that an empty poll sets up no stack frame.
    #[inline(never)]
    fn hand_over(&mut self, handler: Handler<'_>) -> bool {
        if self.handed == self.batch.letters.len() {
            self.collect();
        }
        while let Some(letter) = self.batch.letters.get(self.handed) {
            self.handed += 1;
            let peer = letter.sender();
            let state = &mut self.links[peer.index() - self.first.index()];
            let event = match letter {
                Letter::Connected(_) if matches!(state, State::Unused | State::Asked) => {
                    *state = State::Up;
                    Event::Connected(peer)
                }
                Letter::Connected(_) => continue,
                _ if *state != State::Up => continue,
                Letter::Frame(_, header, body) => {
                    Event::Frame { peer, header: *header, body: &self.batch.bodies[body.clone()] }
                }
                Letter::Room(_) => Event::Room(peer),
                Letter::Lost(_) => {
                    *state = State::Ended;
                    Event::Lost { peer, cause: ENDED.into() }
                }
            };
            if handler(event).is_break() {
                break;
            }
        }
        true
    }
}

impl DataPath for InProcess {
    fn max_body(&self, _peer: PeerId) -> usize {
        MAX_BODY
    }

    fn send(&mut self, peer: PeerId, header: Header, len: usize, fill: Fill<'_>) -> bool {
        if self.links[self.place(peer)] != State::Up {
            return false;
        }
        let mailbox = self.mailbox(peer);
        let mut inbox = mailbox.lock();
        if self.is_full(&inbox.batch, len) {
            if !inbox.refused.contains(&self.me) {
                inbox.refused.push(self.me);
            }
            return false;
        }
        let batch = &mut inbox.batch;
        let body = batch.used..batch.used + len;
        if batch.bodies.len() < body.end {
            batch.bodies.resize(body.end, 0);
        }
        fill(&mut batch.bodies[body.clone()]);
        batch.used = body.end;
        mailbox.post(inbox, Letter::Frame(self.me, header, body));
        true
    }

    fn poll(&mut self, handler: Handler<'_>) -> bool {
        let has_letters = self.handed < self.batch.letters.len()
            || self.mailbox(self.me).has_letters.load(Ordering::Acquire);
        has_letters && self.hand_over(handler)
    }
}

impl Connecting for InProcess {
    fn kind(&self) -> TransportKind {
        TransportKind::InProcess
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, peer: PeerId, _address: &[u8]) {
        let place = self.place(peer);
        if matches!(self.links[place], State::Unused | State::Ended) {
            let has_ended = mem::replace(&mut self.links[place], State::Asked) == State::Ended;
            // First, so that it comes before whatever the peer sends.
            self.notify(self.me, Letter::Connected(peer));
            if has_ended || !self.notify(peer, Letter::Connected(self.me)) {
                self.notify(self.me, Letter::Lost(peer));
            }
        }
    }

    fn record_exit(&mut self, has_closed: bool) {
        _ = self.mailbox(self.me).has_closed.set(has_closed);
    }

    fn has_closed_cleanly(&self, peer: PeerId) -> Option<bool> {
        let place = peer.index().checked_sub(self.first.index())?;
        self.mailboxes.get(place)?.has_closed.get().copied()
    }

    fn disconnect(&mut self, peer: PeerId) {
        let place = self.place(peer);
        if matches!(self.links[place], State::Asked | State::Up) {
            self.links[place] = State::Ended;
            self.notify(peer, Letter::Lost(self.me));
        }
    }
}

impl Waking for InProcess {
    fn arm(&mut self, waker: &Waker) {
        self.mailbox(self.me).lock().waker = Some(waker.clone());
    }

    fn disarm(&mut self) {
        self.mailbox(self.me).lock().waker = None;
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        let shut = Inbox { is_shut: true, ..Inbox::default() };
        let unread = mem::replace(&mut *self.mailbox(self.me).lock(), shut).batch.letters;
        for letter in self.batch.letters[self.handed..].iter().chain(&unread) {
            if let Letter::Connected(caller) = *letter {
                self.notify(caller, Letter::Lost(self.me));
            }
        }
        for place in 0..self.links.len() as u32 {
            self.disconnect(PeerId(self.first.0 + place));
        }
    }
}
