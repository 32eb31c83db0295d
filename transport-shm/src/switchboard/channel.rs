//! The two rings to and from one peer, and the knocks that go with them.

use std::mem;
use std::ops::ControlFlow::{self, Continue};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::{ASLEEP, GROUPS, LOOKS_AT_ONE};
use crate::ring::{Consumer, Corrupt, Header, Producer, Status};
use crate::segment::{Board, Lane, fence};

/// The reasons for a knock.
pub(super) const FRAMES: u32 = 1;
const ROOM: u32 = 2;

/// The frames that one poll takes from one channel before it turns to the next.
const BURST: usize = 32;

/// After so many frames in a row, with none sent back, the peer is streaming.
const STREAM: u8 = 6;

/// About 300 ns on Zen 4, in which a producer gets some eight frames ahead.
const SLIP_PAUSES: usize = 16;

/// Something that happened on the link to a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// The link is up, whichever side asked for it. This comes before its other events.
    Connected,
    /// A frame has arrived, with this header and body.
    Frame(Header, &'a [u8]),
    /// A send that found no room is worth trying again.
    Room,
    /// The link has ended, after all of its frames, or could not be made. The text says why.
    Lost(String),
}

/// Wakes the process at the other end of a channel.
pub(crate) trait Doorbell {
    fn ring(&self);
}

/// The two rings to and from one peer.
///
/// It changes with every frame, so it shares no cache line with what another thread may use.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Channel<L> {
    pub link: L,
    pub(super) producer: Producer,
    pub(super) consumer: Consumer,
    /// The peer's board, and this end's bit in it.
    pub board: Board,
    bit: u64,
    pub(super) announced: bool,
    pub(super) active: bool,
    /// Has had traffic since quiet channels were last parked.
    pub(super) busy: bool,
    /// Has frames for which the peer may not have been knocked.
    pub(super) unsubmitted: bool,
    /// Has received since it last sent, as in a conversation and not in a stream.
    pub(super) has_heard: bool,
    /// The frames that have come since this end last sent, or waited long.
    pub(super) run: u8,
    /// Owes an [`Event::Room`].
    pub(super) blocked: bool,
    /// Why no more frames will come.
    pub(super) end: Option<String>,
}

impl<L> Channel<L> {
    #[inline]
    pub fn ours(&self) -> &Status {
        self.consumer.status()
    }

    #[inline]
    pub fn theirs(&self) -> &Status {
        self.producer.status()
    }
}

impl<L: Doorbell> Channel<L> {
    /// `me` is this end's number at the peer, which owns `board`.
    pub fn new(
        link: L,
        [outgoing, incoming]: [Lane; 2],
        first: u32,
        board: Board,
        me: u32,
    ) -> Self {
        Self {
            link,
            producer: Producer::new(outgoing, first),
            consumer: Consumer::new(incoming, first),
            board,
            bit: 1 << (me % GROUPS),
            announced: false,
            active: false,
            busy: true,
            unsubmitted: false,
            has_heard: false,
            run: 0,
            blocked: false,
            end: None,
        }
    }

    pub fn max_body(&self) -> usize {
        self.producer.max_body()
    }

    pub fn outgrows_cache(&self) -> bool {
        self.producer.geometry().outgrows_cache()
    }

    /// Knocks if the peer has asked for it. A fence must come between the news and this call.
    #[inline]
    pub(super) fn notify(&self, reason: u32) {
        if self.theirs().wants.load(Relaxed) & reason != 0 {
            self.knock();
        }
    }

    #[cold]
    fn knock(&self) {
        self.theirs().wants.swap(0, Relaxed);
        if self.board.word().fetch_or(self.bit, Release) & ASLEEP != 0 {
            self.link.ring();
        }
    }

    /// A fence and another look at the rings must follow.
    pub(super) fn ask_for_knock(&self) {
        self.ours().wants.swap(if self.blocked { FRAMES | ROOM } else { FRAMES }, Relaxed);
    }

    pub(super) fn activate(&mut self, peer: u32, active: &mut Vec<u32>) {
        if !mem::replace(&mut self.active, true) {
            active.push(peer);
        }
    }

    /// Notes that the ring is full. Returns whether a body of `len` bytes fits after all.
    #[cold]
    pub(super) fn block(
        &mut self,
        len: usize,
        armed: bool,
        peer: u32,
        active: &mut Vec<u32>,
    ) -> bool {
        self.blocked = true;
        // Whether or not it fits: asking for a knock wipes out one that is not yet answered.
        self.activate(peer, active);
        // Another thread may be asleep already, and this is now one of the events it waits for.
        armed && {
            self.ask_for_knock();
            fence(SeqCst);
            self.producer.has_room(len)
        }
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.consumer.has_changed()
            || (self.blocked && self.producer.has_moved() != Ok(false))
            || !self.announced
            || self.end.is_some()
    }

    /// Offers the next frame to `take`, if one comes soon. The channel has been announced.
    #[inline(always)]
    pub fn listen(&mut self, take: impl FnOnce(Header, &[u8]) -> bool) -> Option<bool> {
        (self.busy, self.has_heard) = (true, true);
        self.producer.idle();
        if self.run >= STREAM && !self.consumer.has_changed() {
            self.slip();
        }
        self.consumer.changes_within(5 * LOOKS_AT_ONE).then_some(())?;
        let Ok(Some(len)) = self.consumer.peek() else { return Some(false) };
        let is_taken = self.consumer.offer(len, take);
        self.release();
        Some(is_taken)
    }

    /// Lets a stream that this end has caught up with get ahead again. Spinning on the slot that its producer
    /// is about to write would cost that a cache miss for every frame, and halve the rate.
    #[cold]
    fn slip(&mut self) {
        (0..SLIP_PAUSES).for_each(|_| std::hint::spin_loop());
        if !self.consumer.has_changed() {
            self.run = 0;
        }
    }

    /// Follows each frame.
    #[inline(always)]
    fn release(&mut self) {
        self.run = self.run.saturating_add(1);
        if self.consumer.release() {
            fence(SeqCst);
            self.notify(ROOM);
        }
    }

    /// Hands over events. Returns the cause once the channel is lost.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        mut handler: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<(), Option<String>> {
        let corrupt = |Corrupt| Continue(Some("the shared ring is corrupt".to_owned()));
        (self.busy, self.has_heard) = (true, true);
        if !mem::replace(&mut self.announced, true) {
            handler(Event::Connected)?;
        }
        let moved = if self.blocked { self.producer.has_moved() } else { Ok(false) };
        if moved == Ok(true) {
            self.blocked = false;
            handler(Event::Room)?;
        }
        for _ in 0..BURST {
            let len = match (self.consumer.peek(), moved) {
                (Ok(Some(len)), _) => len,
                (Ok(None), Ok(_)) if self.run >= STREAM => {
                    self.slip();
                    return Continue(None);
                }
                (Ok(None), Ok(_)) => return Continue(self.end.take()),
                (Err(error), _) | (_, Err(error)) => return corrupt(error),
            };
            let flow = self.consumer.receive(len, |head, body| handler(Event::Frame(head, body)));
            self.release();
            flow?;
        }
        Continue(None)
    }
}
