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
    links: Vec<LinkState>,
    depth: usize,
    /// The batch that is being delivered, and how many of its items have been.
    batch: FrameBatch,
    delivered: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkState {
    Unused,
    /// This side has asked for the link, and has yet to report it.
    Requested,
    Up,
    Ended,
}

#[derive(Default)]
struct Mailbox {
    has_items: AtomicBool,
    has_closed: OnceLock<bool>,
    state: Mutex<MailboxState>,
}

#[derive(Default)]
struct MailboxState {
    batch: FrameBatch,
    /// The senders that found it full.
    refused: Vec<PeerId>,
    waker: Option<Waker>,
    /// Its owner has gone.
    is_closed: bool,
}

#[derive(Default)]
struct FrameBatch {
    items: Vec<MailboxItem>,
    /// It never shrinks, so that it is zeroed only once.
    bodies: Vec<u8>,
    used: usize,
}

enum MailboxItem {
    Connected(PeerId),
    Frame(PeerId, Header, ops::Range<usize>),
    Room(PeerId),
    Lost(PeerId),
}

impl MailboxItem {
    fn sender(&self) -> PeerId {
        let (Self::Connected(peer) | Self::Frame(peer, ..) | Self::Room(peer) | Self::Lost(peer)) =
            *self;
        peer
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, MailboxState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, mut state: MutexGuard<'_, MailboxState>, item: MailboxItem) {
        state.batch.items.push(item);
        self.has_items.store(true, Ordering::Release);
        let waker = state.waker.take();
        drop(state);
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
        let state = |is_own| if is_own { LinkState::Up } else { LinkState::Unused };
        ranks.clone().map(move |me| Self {
            me: PeerId(me),
            links: ranks.clone().map(|rank| state(rank == me)).collect(),
            mailboxes: mailboxes.clone(),
            first,
            depth,
            batch: FrameBatch::default(),
            delivered: 0,
        })
    }

    fn place(&self, peer: PeerId) -> usize {
        peer.index() - self.first.index()
    }

    fn mailbox(&self, peer: PeerId) -> &Mailbox {
        &self.mailboxes[self.place(peer)]
    }

    /// Returns `false` if `peer` has gone.
    fn notify(&self, peer: PeerId, item: MailboxItem) -> bool {
        let mailbox = self.mailbox(peer);
        let state = mailbox.lock();
        let is_open = !state.is_closed;
        if is_open {
            mailbox.post(state, item);
        }
        is_open
    }

    /// Swaps the batch that has been delivered for the next.
    fn collect(&mut self) {
        self.batch.items.clear();
        (self.batch.used, self.delivered) = (0, 0);
        let mailbox = &self.mailboxes[self.place(self.me)];
        let mut state = mailbox.lock();
        mem::swap(&mut state.batch, &mut self.batch);
        mailbox.has_items.store(false, Ordering::Relaxed);
        // Mailboxes are locked one at a time, so that no order among them is needed.
        while let Some(sender) = state.refused.pop() {
            drop(state);
            self.notify(sender, MailboxItem::Room(self.me));
            state = mailbox.lock();
            if self.is_full(&state.batch, MAX_BODY) {
                break;
            }
        }
    }

    fn is_full(&self, batch: &FrameBatch, len: usize) -> bool {
        batch.items.len() >= self.depth || batch.used + len > BATCH_BYTES
    }

    /// Out of line, so that an empty poll sets up no stack frame.
    #[inline(never)]
    fn deliver(&mut self, handler: Handler<'_>) -> bool {
        if self.delivered == self.batch.items.len() {
            self.collect();
        }
        while let Some(item) = self.batch.items.get(self.delivered) {
            self.delivered += 1;
            let peer = item.sender();
            let state = &mut self.links[peer.index() - self.first.index()];
            let event = match item {
                MailboxItem::Connected(_)
                    if matches!(state, LinkState::Unused | LinkState::Requested) =>
                {
                    *state = LinkState::Up;
                    Event::Connected(peer)
                }
                MailboxItem::Connected(_) => continue,
                _ if *state != LinkState::Up => continue,
                MailboxItem::Frame(_, header, body) => {
                    Event::Frame { peer, header: *header, body: &self.batch.bodies[body.clone()] }
                }
                MailboxItem::Room(_) => Event::Room(peer),
                MailboxItem::Lost(_) => {
                    *state = LinkState::Ended;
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
        if self.links[self.place(peer)] != LinkState::Up {
            return false;
        }
        let mailbox = self.mailbox(peer);
        let mut state = mailbox.lock();
        if self.is_full(&state.batch, len) {
            if !state.refused.contains(&self.me) {
                state.refused.push(self.me);
            }
            return false;
        }
        let batch = &mut state.batch;
        let body = batch.used..batch.used + len;
        if batch.bodies.len() < body.end {
            batch.bodies.resize(body.end, 0);
        }
        fill(&mut batch.bodies[body.clone()]);
        batch.used = body.end;
        mailbox.post(state, MailboxItem::Frame(self.me, header, body));
        true
    }

    fn poll(&mut self, handler: Handler<'_>) -> bool {
        let has_items = self.delivered < self.batch.items.len()
            || self.mailbox(self.me).has_items.load(Ordering::Acquire);
        has_items && self.deliver(handler)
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
        if matches!(self.links[place], LinkState::Unused | LinkState::Ended) {
            let has_ended =
                mem::replace(&mut self.links[place], LinkState::Requested) == LinkState::Ended;
            // This side is told first, so that the event comes before whatever the peer sends.
            self.notify(self.me, MailboxItem::Connected(peer));
            if has_ended || !self.notify(peer, MailboxItem::Connected(self.me)) {
                self.notify(self.me, MailboxItem::Lost(peer));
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
        if matches!(self.links[place], LinkState::Requested | LinkState::Up) {
            self.links[place] = LinkState::Ended;
            self.notify(peer, MailboxItem::Lost(self.me));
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
        let closed = MailboxState { is_closed: true, ..MailboxState::default() };
        let unread = mem::replace(&mut *self.mailbox(self.me).lock(), closed).batch.items;
        for item in self.batch.items[self.delivered..].iter().chain(&unread) {
            if let MailboxItem::Connected(caller) = *item {
                self.notify(caller, MailboxItem::Lost(self.me));
            }
        }
        for place in 0..self.links.len() as u32 {
            self.disconnect(PeerId(self.first.0 + place));
        }
    }
}
