//! Batches. A *lot* is the operations of one batch on one part.
//!
//! The core holds their buffers, so it can send those that are partly full when memory runs short, at
//! a fence and on closing, whatever has become of the batch. A lot whose part is mapped applies its
//! buffers itself, with the latch taken once for each.

use super::access::AccessDescriptor;
use super::bundle::Bundle;
use super::data::Source;
use super::effects::Warning;
use super::frame::Command;
use super::layouts::HeldLayouts;
use super::link::RESUMED_PER_PASS;
use super::outbound::{Asker, Order};
use super::table::OpId;
use super::waiters::Waiter;
use super::{Core, WindowId};
use crate::peer::PeerId;
use crate::{Error, Result};

/// The bytes that batches may hold: in all, and for one target, so that a stopped one stalls no other.
const BATCHED: usize = 8 << 20;
const BATCHED_PER_LINK: usize = 512 << 10;

/// A buffer for a mapped part holds 256 words, which keeps the latch for a few microseconds.
const MAPPED_BUFFER: usize = 4 << 10;

/// The empty buffers that are kept.
const SPARES: usize = 32;

pub(super) struct Lot {
    peer: PeerId,
    window: WindowId,
    capacity: usize,
    is_mapped: bool,
    open: Option<Bundle>,
    /// Its orders that have not been answered.
    awaited: usize,
    /// The bytes that its gets have asked for, and those that have come, back to back.
    asked: usize,
    fetched: Vec<u8>,
    /// Why some of its operations were never confirmed.
    error: Option<Error>,
    /// The user has heard that its target has gone.
    is_reported: bool,
    /// The future that waits for room or for the end, if one does.
    owner: Option<Waiter>,
    /// It is in its link's queue for room.
    is_cramped: bool,
}

/// Why a lot has not taken all of an operation, or has not been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchPause {
    /// The turn is over.
    Fuel,
    /// The part's latch is taken. A caller that insists has the buffer sent to the owner instead.
    Locked,
    /// Wait for [`lot_has_room`](Core::lot_has_room).
    Room,
}

impl Core {
    pub fn open_lot(&mut self, peer: PeerId, window: WindowId) -> OpId {
        let link = &mut self.links[peer.index()];
        let is_mapped = link.outbound().mapping_of(window).is_some();
        let capacity = if is_mapped { link.max_body.min(MAPPED_BUFFER) } else { link.max_body };
        self.lots.insert(Lot {
            peer,
            window,
            capacity,
            is_mapped,
            open: None,
            awaited: 0,
            asked: 0,
            fetched: Vec::new(),
            error: None,
            is_reported: false,
            owner: None,
            is_cramped: false,
        })
    }

    /// Makes room for `len` more bytes of results. Returns where among them those will start.
    pub fn reserve_results(&mut self, key: OpId, len: usize) -> Option<usize> {
        let Lot { asked, fetched, .. } = &mut self.lots[key];
        fetched.try_reserve((*asked - fetched.len()).saturating_add(len)).ok().map(|()| *asked)
    }

    /// Copies in `span` from `done` on, and moves that on. Full buffers are sent.
    #[inline(always)]
    pub fn fill_lot(
        &mut self,
        key: OpId,
        span: &AccessDescriptor<'_>,
        done: &mut usize,
        from: &impl Source,
        insists: bool,
    ) -> Result<Option<BatchPause>> {
        loop {
            self.refusal(span.peer).inspect_err(|_| self.lots[key].is_reported = true)?;
            if span.len == 0 {
                return Ok(None);
            }
            if !self.has_batch_room(span.peer) {
                return Ok(Some(BatchPause::Room));
            }
            let lot = &mut self.lots[key];
            let bundle = lot.open.get_or_insert_with(|| {
                self.links[span.peer.index()].outbound().open_lots.insert(key);
                self.spare_bundles.pop().unwrap_or_default()
            });
            let before = bundle.len();
            let taken = bundle.add(span, (*done, span.len), from, lot.capacity);
            let (after, is_full) = (bundle.len(), bundle.is_full(span, lot.capacity));
            lot.asked += taken * span.verb.fetches();
            self.rebatch(span.peer, before, after);
            self.fuel -= after.saturating_sub(before).cast_signed();
            *done += taken;
            let pause = if is_full { self.send_lot(key, insists) } else { None };
            if *done == span.len {
                return Ok(None);
            }
            if pause.is_some() || !self.has_fuel() {
                return Ok(pause.or(Some(BatchPause::Fuel)));
            }
        }
    }

    /// Sends or applies the open buffer, if there is one.
    pub fn send_lot(&mut self, key: OpId, insists: bool) -> Option<BatchPause> {
        let lot = &self.lots[key];
        if lot.open.is_none() {
            return None;
        } else if lot.is_mapped && lot.awaited > 0 {
            // It goes back to applying its buffers itself once the owner has caught up.
            return Some(BatchPause::Room);
        }
        let pause = (!self.seal(key, insists)).then_some(BatchPause::Locked);
        // A loop that fills a batch may have no other reason to look for answers, or for orders.
        self.drain(&mut ());
        pause
    }

    /// Returns `false` if the latch is taken, unless it `insists`.
    fn seal(&mut self, key: OpId, insists: bool) -> bool {
        let Some(mut bundle) = self.lots[key].open.take() else { return true };
        let (&Lot { peer, window, .. }, held) = (&self.lots[key], bundle.len());
        let mut queued = 0;
        if !self.apply_directly(key, &mut bundle) {
            if self.lots[key].is_mapped && !insists {
                self.rebatch(peer, held, bundle.len());
                self.lots[key].open = Some(bundle);
                return false;
            }
            let body = bundle.seal();
            let (command, fetched) = (Command::Apply(body.summary), body.summary.fetched);
            let order = Order { window, command, len: body.len(), fetched, asker: Asker::Lot(key) };
            queued =
                if self.order(peer, order, &mut |out| body.write(out)) { 0 } else { body.len() };
            self.lots[key].awaited += 1;
            self.links[peer.index()].outbound().unapplied += 1;
        }
        self.links[peer.index()].outbound().open_lots.remove(&key);
        self.unbatch(peer, held - queued);
        self.recycle_bundle(bundle);
        true
    }

    fn apply_directly(&mut self, key: OpId, bundle: &mut Bundle) -> bool {
        let lot = &mut self.lots[key];
        let outbound = self.links[lot.peer.index()].outbound();
        let Some(memory) = outbound.mapping_of(lot.window).filter(|_| lot.awaited == 0) else {
            return false;
        };
        let body = bundle.seal();
        let latch = memory.latch().filter(|_| body.summary.is_atomic);
        if latch.is_some_and(|latch| !latch.take_soon(self.me)) {
            return false;
        }
        let applied = body.apply(memory, &HeldLayouts::default(), &mut lot.fetched);
        debug_assert_eq!(applied, Ok(()), "every piece was checked when it was added");
        if latch.is_some_and(|latch| latch.release(self.me)) {
            let owner = lot.peer;
            self.announce_unlatched(owner);
        }
        self.burn(body.summary.fetched);
        true
    }

    /// Sends every open buffer.
    pub(super) fn seal_all_lots(&mut self) {
        self.peers().for_each(|peer| self.seal_lots(peer));
    }

    fn seal_lots(&mut self, peer: PeerId) {
        while let Some(key) =
            self.links[peer.index()].outbound.as_mut().and_then(|o| o.open_lots.pop_first())
        {
            self.seal(key, true);
        }
    }

    pub(super) fn recycle_bundle(&mut self, mut bundle: Bundle) {
        if self.spare_bundles.len() < SPARES {
            bundle.clear();
            self.spare_bundles.push(bundle);
        }
    }

    #[inline]
    fn has_batch_room(&mut self, peer: PeerId) -> bool {
        self.batched < BATCHED && self.links[peer.index()].outbound().batched < BATCHED_PER_LINK
    }

    /// Books a buffer whose length has changed.
    #[inline]
    fn rebatch(&mut self, peer: PeerId, before: usize, after: usize) {
        let outbound = self.links[peer.index()].outbound();
        outbound.batched = outbound.batched + after - before;
        self.batched = self.batched + after - before;
    }

    /// Books bytes that have left.
    pub(super) fn unbatch(&mut self, peer: PeerId, len: usize) {
        self.rebatch(peer, len, 0);
        while let Some(peer) = self.cramped_links.pop_first() {
            self.schedule(peer);
        }
    }

    /// Lets a few of the lots that wait for room try again, or else sees to it that there will be some.
    /// Waking them all would take quadratic time. The next pass wakes more, whatever these do.
    pub(super) fn resume_lots(&mut self, peer: PeerId) {
        if self.links[peer.index()].outbound.as_ref().is_none_or(|o| o.cramped_lots.is_empty()) {
            return;
        } else if self.batched >= BATCHED {
            self.seal_all_lots();
        } else if !self.has_batch_room(peer) {
            self.seal_lots(peer);
        }
        if !self.has_batch_room(peer) {
            self.cramped_links.insert(peer);
            return;
        }
        for _ in 0..RESUMED_PER_PASS {
            let Some(key) = self.links[peer.index()].outbound().cramped_lots.pop_front() else {
                return;
            };
            self.lots.get_mut(key).into_iter().for_each(|lot| lot.is_cramped = false);
            self.notify_lot(key);
        }
        self.schedule(peer);
    }

    fn notify_lot(&mut self, key: OpId) {
        if let Some(&mut Lot { owner: Some(owner), .. }) = self.lots.get_mut(key) {
            self.waiters.notify(owner);
        }
    }

    /// Sets the future that is told of a lot's news.
    pub fn watch_lot(&mut self, key: OpId, owner: Option<Waiter>) {
        self.lots[key].owner = owner;
    }

    /// Whether the lot is worth filling or sending again. If not, its future is told when it may be.
    pub fn lot_has_room(&mut self, key: OpId) -> bool {
        let Lot { peer, is_mapped, awaited, .. } = self.lots[key];
        let has_room = self.has_batch_room(peer);
        if !has_room && !std::mem::replace(&mut self.lots[key].is_cramped, true) {
            self.links[peer.index()].outbound().cramped_lots.push_back(key);
            self.schedule(peer);
        }
        self.refusal(peer).is_err() || has_room && !(is_mapped && awaited > 0)
    }

    /// Whether all that the lot has sent has been done, or never will be.
    pub fn is_lot_settled(&mut self, key: OpId) -> bool {
        self.lots[key].awaited == 0
    }

    /// Removes a lot that has been sent and is settled. Returns what its gets have brought.
    pub fn finish_lot(&mut self, key: OpId) -> Result<Vec<u8>> {
        let Lot { error, fetched, .. } = self.lots.remove(key);
        error.map_or(Ok(fetched), Err)
    }

    /// Sends what is left of a lot that nobody will wait for.
    pub fn abandon_lot(&mut self, key: OpId) {
        self.seal(key, true);
        self.report_lot(key);
        self.lots.remove(key);
    }

    /// Reports the failures that no batch has returned, of an endpoint that has closed.
    pub(super) fn report_lots(&mut self) {
        self.lots.select(|_| true).into_iter().for_each(|key| self.report_lot(key));
    }

    fn report_lot(&mut self, key: OpId) {
        let lot = &mut self.lots[key];
        if let Some(error) = lot.error.clone()
            && !std::mem::replace(&mut lot.is_reported, true)
        {
            self.report_lost_batch(&error);
        }
    }

    pub(super) fn report_lost_batch(&mut self, error: &Error) {
        self.undelivered.get_or_insert((0, error.clone())).0 += 1;
        if !self.is_closing() && !std::mem::replace(&mut self.warned_of_batch, true) {
            self.warn(Warning::LostBatch(error.clone()));
        }
    }

    pub(super) fn on_lot_fetched(&mut self, key: OpId, bytes: &[u8]) {
        if let Some(lot) = self.lots.get_mut(key) {
            lot.fetched.extend_from_slice(bytes);
        }
    }

    pub(super) fn on_lot_confirmed(&mut self, peer: PeerId, key: OpId) {
        self.links[peer.index()].outbound().unapplied -= 1;
        if let Some(lot) = self.lots.get_mut(key) {
            lot.awaited -= 1;
            if lot.awaited == 0 {
                self.notify_lot(key);
            }
        }
    }

    /// Fails the lots for a peer that takes no more. What they have sent is answered until the link ends.
    pub(super) fn fail_lots(&mut self, peer: PeerId, error: &Error) {
        let has_ended = self.links[peer.index()].has_ended();
        for key in self.lots.select(|lot| lot.peer == peer) {
            let lot = &mut self.lots[key];
            if has_ended && std::mem::take(&mut lot.awaited) > 0 || lot.open.is_some() {
                lot.error.get_or_insert_with(|| error.clone());
            }
            if let Some(bundle) = lot.open.take() {
                self.unbatch(peer, bundle.len());
            }
            self.notify_lot(key);
        }
        if let Some(outbound) = &mut self.links[peer.index()].outbound {
            (outbound.open_lots, outbound.cramped_lots) = Default::default();
        }
    }
}
