//! Queues between the ranks of one process, and from a rank to itself.
//!
//! Each rank has one mailbox for all its senders. Its owner swaps the whole batch for an empty one,
//! so a message takes no allocation, and the lock is not held while messages are handled.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::{mem, ops};

use super::{Event, Fill, Handler, Header, PeerId, Transport, TransportKind};
use crate::config::Settings;

const MAX_BODY: usize = 32 << 10;

/// What one batch holds: as much as a shared-memory ring, so that programs meet back-pressure at
/// about the same point.
const BATCH_FRAMES: usize = 1024;
const BATCH_BYTES: usize = 256 << 10;

pub(crate) struct InProcess {
    me: PeerId,
    /// Those of the ranks from `first` on.
    mailboxes: Arc<[Mailbox]>,
    first: PeerId,
    connected: Vec<bool>,
    depth: usize,
    /// The batch that is being handed over, and how many of its letters have been.
    batch: Batch,
    handed: usize,
}

#[derive(Default)]
struct Mailbox {
    has_letters: AtomicBool,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    batch: Batch,
    /// The senders that found it full.
    refused: Vec<PeerId>,
    waker: Option<Waker>,
}

#[derive(Default)]
struct Batch {
    letters: Vec<Letter>,
    /// It never shrinks, so that it is zeroed only once.
    bodies: Vec<u8>,
    used: usize,
}

enum Letter {
    Frame(PeerId, Header, ops::Range<usize>),
    Room(PeerId),
    Lost(PeerId),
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
    /// The transports of these ranks, each connected to all of them.
    pub fn mesh(ranks: ops::Range<u32>, settings: &Settings) -> impl Iterator<Item = Self> + use<> {
        let mailboxes: Arc<[Mailbox]> = ranks.clone().map(|_| Mailbox::default()).collect();
        let (first, depth) = (PeerId(ranks.start), settings.queue_depth.unwrap_or(BATCH_FRAMES));
        ranks.map(move |me| Self {
            me: PeerId(me),
            connected: vec![true; mailboxes.len()],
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

    fn notify(&self, peer: PeerId, letter: Letter) {
        let mailbox = self.mailbox(peer);
        mailbox.post(mailbox.lock(), letter);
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
            let (Letter::Frame(peer, ..) | Letter::Room(peer) | Letter::Lost(peer)) = *letter;
            let event = match letter {
                _ if !self.connected[self.place(peer)] => continue,
                Letter::Frame(_, header, body) => {
                    Event::Frame { peer, header: *header, body: &self.batch.bodies[body.clone()] }
                }
                Letter::Room(_) => Event::Room(peer),
                Letter::Lost(_) => Event::Lost { peer, cause: "it ended without closing".into() },
            };
            if handler(event).is_break() {
                break;
            }
        }
        true
    }
}

impl Transport for InProcess {
    fn kind(&self) -> TransportKind {
        TransportKind::InProcess
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Its links are all made along with it.
    fn connect(&mut self, _peer: PeerId, _address: &[u8]) {}

    fn max_body(&self, _peer: PeerId) -> usize {
        MAX_BODY
    }

    fn send(&mut self, peer: PeerId, header: Header, len: usize, fill: Fill<'_>) -> bool {
        if !self.connected[self.place(peer)] {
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

    fn arm(&mut self, waker: &Waker) {
        self.mailbox(self.me).lock().waker = Some(waker.clone());
    }

    fn disarm(&mut self) {
        self.mailbox(self.me).lock().waker = None;
    }

    fn disconnect(&mut self, peer: PeerId) {
        let place = self.place(peer);
        if mem::take(&mut self.connected[place]) {
            self.notify(peer, Letter::Lost(self.me));
        }
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        for place in 0..self.connected.len() as u32 {
            self.disconnect(PeerId(self.first.0 + place));
        }
        *self.mailbox(self.me).lock() = Inbox::default();
    }
}
