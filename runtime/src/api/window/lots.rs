//! A batch's side of the lots that the core holds for it: filling them, and waiting when that must.

use telpher_datatype::Plain;
use tokio::task::coop;

use super::Target;
use super::mapped::{Mapped, Patience};
use crate::Result;
use crate::driver::{
    COPIED_PER_UNIT, Driven, Endpoint, Operation, charge_for_copying, spend_budget,
};
use crate::protocol::{Core, Key, Pause, Sink, Source, Span, WaiterId};

/// Each operation counts against the task's budget as its length and this much more, so that a loop
/// yields after 8,192 small ones.
const OPERATION_COST: usize = 128;

#[derive(Default)]
pub(super) struct Lots {
    /// By rank. A mapped part has none until its first accumulate.
    by_rank: Vec<Option<Lot>>,
    cost: usize,
}

#[derive(Clone, Copy)]
struct Lot {
    key: Key,
    /// The bytes that its gets have asked for.
    asked: usize,
    /// The caller has been given its error.
    has_failed: bool,
}

impl Lots {
    #[inline]
    fn get(&self, rank: usize) -> Option<&Lot> {
        self.by_rank.get(rank)?.as_ref()
    }

    /// The bytes that gets have asked of `rank`'s lot.
    pub fn asked(&self, rank: usize) -> usize {
        self.get(rank).map_or(0, |lot| lot.asked)
    }

    /// The target's memory, if a put or get can go straight there and overtake nothing.
    #[inline(always)]
    pub fn bypass<'a, T: Plain>(&self, target: Target<'a, T>) -> Option<Mapped<'a>> {
        target.mapped().filter(|_| self.get(target.part.peer.index()).is_none())
    }

    /// Counts an operation against the task's budget. Returns whether it is short, and within that.
    #[inline(always)]
    pub fn may_go_on(&mut self, len: usize) -> bool {
        self.cost += OPERATION_COST + len.min(COPIED_PER_UNIT);
        self.cost < COPIED_PER_UNIT || {
            self.cost = 0;
            len < COPIED_PER_UNIT && spend_budget()
        }
    }

    /// Adds an operation without waiting, if it can. If not, `done` says how far it got.
    #[inline(always)]
    pub fn try_add(
        &mut self,
        endpoint: &Endpoint,
        span: &Span<'_>,
        done: &mut usize,
        from: &impl Source,
    ) -> Result<bool> {
        Ok(self.may_go_on(span.len)
            && self.lot(endpoint, span).fill(endpoint, span, done, from, false)?.is_none())
    }

    pub async fn add(
        &mut self,
        endpoint: &Endpoint,
        span: &Span<'_>,
        mut done: usize,
        from: &impl Source,
    ) -> Result<()> {
        coop::consume_budget().await;
        charge_for_copying(span.len - done);
        let (lot, mut patience) = (self.lot(endpoint, span), Patience::default());
        loop {
            let before = done;
            let Some(pause) = lot.fill(endpoint, span, &mut done, from, patience.is_over())? else {
                return Ok(());
            };
            if done > before {
                patience = Patience::default();
            }
            sit_out(pause, endpoint, lot.key, &mut patience).await;
        }
    }

    /// Sends the buffers that are partly full.
    pub async fn send(&self, endpoint: &Endpoint) {
        for &Lot { key, .. } in self.by_rank.iter().flatten() {
            let mut patience = Patience::default();
            while let Some(pause) = endpoint.with(|core| core.send_lot(key, patience.is_over())) {
                sit_out(pause, endpoint, key, &mut patience).await;
            }
        }
    }

    /// Sends the rest and waits for all of it. Returns what has been fetched from each rank.
    pub async fn finish(&mut self, endpoint: &Endpoint) -> Result<Vec<Vec<u8>>> {
        self.send(endpoint).await;
        for lot in self.by_rank.iter().flatten() {
            Driven::new(endpoint, Wait { key: lot.key, is_over: Core::is_lot_settled }).await;
        }
        let finish = |lot: Option<Lot>| match lot {
            Some(lot) => endpoint.with(|core| core.finish_lot(lot.key)),
            None => Ok(Vec::new()),
        };
        // Every lot ends, whichever fail.
        self.by_rank.drain(..).map(finish).collect::<Vec<_>>().into_iter().collect()
    }

    pub fn abandon(&mut self, endpoint: &Endpoint) {
        for lot in self.by_rank.drain(..).flatten() {
            endpoint.tidy(|core| core.abandon_lot(lot.key, !lot.has_failed));
        }
    }

    #[inline(always)]
    fn lot(&mut self, endpoint: &Endpoint, span: &Span<'_>) -> &mut Lot {
        let rank = span.peer.index();
        if self.by_rank.len() <= rank {
            self.by_rank.resize(rank + 1, None);
        }
        self.by_rank[rank].get_or_insert_with(|| {
            let key = endpoint.with(|core| core.open_lot(span.peer, span.window));
            Lot { key, asked: 0, has_failed: false }
        })
    }
}

impl Lot {
    #[inline(always)]
    fn fill(
        &mut self,
        endpoint: &Endpoint,
        span: &Span<'_>,
        done: &mut usize,
        from: &impl Source,
        insists: bool,
    ) -> Result<Option<Pause>> {
        let before = *done;
        let filled = endpoint.with(|core| core.fill_lot(self.key, span, done, from, insists));
        self.asked += (*done - before) * span.verb.fetches();
        self.has_failed |= filled.is_err();
        filled
    }
}

async fn sit_out(pause: Pause, endpoint: &Endpoint, key: Key, patience: &mut Patience) {
    match pause {
        Pause::Fuel => tokio::task::yield_now().await,
        Pause::Latch => patience.wait().await,
        Pause::Room => Driven::new(endpoint, Wait { key, is_over: Core::lot_has_room }).await,
    }
}

/// A wait for something to become of a lot.
struct Wait {
    key: Key,
    is_over: fn(&mut Core, Key) -> bool,
}

impl Sink for Wait {}

impl Operation for Wait {
    type Output = ();

    fn attempt(&mut self, core: &mut Core) -> Option<()> {
        (self.is_over)(core, self.key).then_some(())
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        core.watch_lot(self.key, Some(waiter.into()));
    }

    fn step(&mut self, core: &mut Core) -> Option<()> {
        self.attempt(core).inspect(|()| self.cancel(core))
    }

    fn cancel(&mut self, core: &mut Core) {
        core.watch_lot(self.key, None);
    }
}
