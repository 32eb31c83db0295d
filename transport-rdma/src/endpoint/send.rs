//! Frames, writes, reads and atomics.

use super::link::{Awaited, Link};
use super::{Endpoint, Token};
use crate::verbs::{Buffer, Operation, Request};
use crate::wire::{self, PREFIX};
use crate::{Atomic, Header, MemoryRegion, Remote};

/// A request this long is posted without waiting for `submit`: it is a full packet, so a doorbell of
/// its own costs little, and it travels while the next is filled.
const POST_AT_ONCE: usize = 4096;

/// What a request needs besides an entry in the send queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Needs {
    Nothing,
    Slot,
    SlotAndCredit,
}

impl Endpoint {
    /// The longest body of a frame to `peer`, and the most that one write or read moves.
    pub fn max_body(&self, peer: u32) -> usize {
        let link = self.links.get(peer).filter(|link| link.announced);
        link.map_or(self.sizes.slot_bytes, |link| link.message_bytes) - PREFIX
    }

    /// Sends a frame with a body of `len` bytes, which `fill` writes.
    ///
    /// Frames that are sent to one peer before the next [`submit`](Self::submit) share a work
    /// request and a credit, as far as they fit.
    ///
    /// # Panics
    /// If `len` is above [`max_body`](Self::max_body).
    #[inline]
    pub fn send(
        &mut self,
        peer: u32,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(link) = self.links.up(peer) else { return false };
        link.check_length(len);
        let capacity = link.message_bytes;
        if let Some((slot, used)) = link.pair.open_send()
            && wire::next_frame(*used) + PREFIX + len <= capacity
        {
            *used = wire::write_frame(slot.bytes_mut(), *used, header, len, fill);
            return true;
        }
        self.stage_slot(peer, Needs::SlotAndCredit, None, |link, slot| {
            let len = wire::write_frame(slot, 0, header, len, fill);
            (Operation::Send { immediate: link.credits.spend() }, len)
        })
    }

    /// Writes `len` bytes, which `fill` provides. No later frame overtakes them.
    ///
    /// # Panics
    /// If `len` is above [`max_body`](Self::max_body).
    pub fn write(
        &mut self,
        peer: u32,
        to: Remote,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.stage_slot(peer, Needs::Slot, None, |link, slot| {
            link.check_length(len);
            fill(&mut slot[..len]);
            (Operation::Write(to), len)
        })
    }

    /// Asks for [`Flushed`](super::Event::Flushed). `probe` is a byte that the peer lets this side read.
    ///
    /// A write's own completion says only that the peer's card has the bytes. A read is answered after earlier writes
    /// have reached memory.
    pub fn flush(&mut self, peer: u32, probe: Remote, token: Token) -> bool {
        self.stage_slot(peer, Needs::Slot, Some(Awaited::Flushed(token)), |_, _| {
            (Operation::Read(probe), 1)
        })
    }

    /// Asks for [`Read`](super::Event::Read) with `len` bytes.
    ///
    /// # Panics
    /// If `len` is above [`max_body`](Self::max_body).
    pub fn read(&mut self, peer: u32, from: Remote, len: usize, token: Token) -> bool {
        self.stage_slot(peer, Needs::Slot, Some(Awaited::Read(token)), |link, _| {
            link.check_length(len);
            (Operation::Read(from), len)
        })
    }

    /// Asks the peer's device for an atomic, and for [`Read`](super::Event::Read) with the old value.
    ///
    /// It is done after all earlier requests to this peer, and before all later ones. The link ends
    /// if either device has no [atomics](Self::has_atomics).
    pub fn atomic(&mut self, peer: u32, at: Remote, atomic: Atomic, token: Token) -> bool {
        let Some(order) = self.loopback.byte_order() else {
            self.await_trial(peer);
            return false;
        };
        self.stage_slot(peer, Needs::Slot, Some(Awaited::Atomic(token, order)), |_, _| {
            (Operation::Atomic(at, atomic), size_of::<u64>())
        })
    }

    /// Owes the link a `Room` once the loopback's trial has passed, or ends the link if the trial has failed.
    #[cold]
    fn await_trial(&mut self, peer: u32) {
        let Some(link) = self.links.up(peer) else { return };
        link.blocked = true;
        self.advance_loopback();
        if let Some(cause) = self.loopback.failure().map(String::from) {
            self.close(peer, &cause);
        }
    }

    /// Reads any number of bytes into `into` from `offset` on, with no copy.
    ///
    /// [`Filled`](super::Event::Filled), [`Abandoned`](super::Event::Abandoned) or
    /// [`Forfeited`](super::Event::Forfeited) follows, and the region stays registered until then.
    ///
    /// # Panics
    /// If the bytes do not fit, or the region is another device's.
    pub fn read_into(
        &mut self,
        peer: u32,
        from: Remote,
        len: usize,
        into: &MemoryRegion,
        offset: usize,
        token: Token,
    ) -> bool {
        assert!(*into.device() == self.device, "the region is registered with another device");
        assert!(offset <= into.size() && len <= into.size() - offset, "the region is too short");
        if !self.make_room(peer, Needs::Nothing) {
            return false;
        }
        let Some(link) = self.links.up(peer) else { return false };
        let most = self.device.limits().message;
        for done in (0..len.max(1)).step_by(most) {
            let request = Request {
                operation: Operation::Read(from.at(done)),
                buffer: Buffer::Region(into.clone(), offset + done),
                len: most.min(len - done),
                awaited: (len - done <= most).then_some(Awaited::Filled(token)),
            };
            link.stage(peer, request, &mut self.staged);
        }
        true
    }

    /// Posts what is held back, as one chain for each peer. Call it after every run of requests.
    #[inline]
    pub fn submit(&mut self) {
        while let Some(peer) = self.staged.pop() {
            if let Some(link) = self.links.get_mut(peer) {
                link.staged = false;
                self.post(peer);
            }
        }
    }

    #[inline]
    pub(super) fn post(&mut self, peer: u32) {
        if let Some(link) = self.links.get_mut(peer).filter(|link| link.id.is_some())
            && let Err(error) = link.pair.post(&mut self.free)
        {
            self.close(peer, &format!("cannot post a work request: {error}"));
        }
    }

    /// Stages a request on a free slot. `prepare` fills the slot, and returns the operation and its length.
    #[inline]
    fn stage_slot(
        &mut self,
        peer: u32,
        needs: Needs,
        awaited: Option<Awaited>,
        prepare: impl FnOnce(&mut Link, &mut [u8]) -> (Operation, usize),
    ) -> bool {
        if !self.make_room(peer, needs) {
            return false;
        }
        // The slot leaves the pool only afterwards, in case the caller's closure panics.
        let (Some(link), Some(slot)) = (self.links.up(peer), self.free.next()) else {
            return false;
        };
        let (operation, len) = prepare(link, slot.bytes_mut());
        let buffer = self.free.take(link.pair.slots_held()).map_or(Buffer::None, Buffer::Slot);
        link.stage(peer, Request { operation, buffer, len, awaited }, &mut self.staged);
        if len >= POST_AT_ONCE {
            self.post(peer);
        }
        true
    }

    #[inline]
    fn make_room(&mut self, peer: u32, needs: Needs) -> bool {
        self.has_room(peer, needs) || self.submit_or_wait(peer, needs)
    }

    #[inline]
    fn has_room(&self, peer: u32, needs: Needs) -> bool {
        self.links.get(peer).is_some_and(|link| {
            link.is_up()
                && link.pair.has_room()
                && (needs == Needs::Nothing || self.free.has_one_for(link.pair.slots_held()))
                && (needs != Needs::SlotAndCredit || link.credits.can_send())
        })
    }

    /// Posting frees the slots of inline requests, and has a completion follow all the others.
    #[cold]
    fn submit_or_wait(&mut self, peer: u32, needs: Needs) -> bool {
        self.submit();
        if self.has_room(peer, needs) {
            return true;
        }
        if let Some(link) = self.links.up(peer) {
            link.blocked = true;
        }
        false
    }
}

impl Link {
    #[inline]
    fn check_length(&self, len: usize) {
        assert!(len <= self.message_bytes - PREFIX, "{len} bytes are more than a slot holds");
    }
}
