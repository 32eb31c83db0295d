//! A batch's side of the lots that the core holds for it: filling them, and waiting when that must.

use telpher_datatype::Plain;
use tokio::task::coop;

use super::mapped::{Mapped, Patience};
use super::target::nowhere;
use super::{Part, Target};
use crate::Result;
use crate::driver::{
    Driven, Endpoint, Operation, Outline, charge_for_copying, may_go_on, outline_operations,
};
use crate::protocol::{AccessDescriptor, AnySource, BatchPause, Core, OpId, Recipient, WaiterId};

/// By rank. A mapped part has none until an accumulate has found its latch taken.
#[derive(Default)]
pub(super) struct Lots(Vec<Option<OpId>>);

impl Lots {
    #[inline(always)]
    fn get<T>(&self, target: Target<'_, T>) -> Option<OpId> {
        *self.0.get(target.part.rank)?
    }

    pub fn open<T>(&mut self, target: Target<'_, T>) -> OpId {
        let Part { rank, peer, id: window, .. } = *target.part;
        self.0.resize(self.0.len().max(rank + 1), None);
        let open = || target.shared.endpoint.with(|core| core.open_lot(peer, window));
        *self.0[rank].get_or_insert_with(open)
    }

    /// The target's memory, if an operation can go straight there and overtake nothing.
    #[inline(always)]
    pub fn bypass<'a, T: Plain>(&self, target: Target<'a, T>) -> Option<Mapped<'a>> {
        target.mapped().filter(|_| self.get(target).is_none())
    }

    /// Does or adds an operation without waiting, as [`Target::try_now`] does. If it cannot, `done` says
    /// how far it got.
    #[inline(always)]
    pub fn try_add<T: Plain>(
        &self,
        target: Target<'_, T>,
        span: &AccessDescriptor<'_>,
        data: &[u8],
        done: &mut usize,
    ) -> bool {
        match (self.get(target), target.mapped()) {
            (Some(key), _) => {
                may_go_on(span.len) && fill(&target.shared.endpoint, key, *span, data, done)
            }
            (None, Some(mapped)) => mapped.try_now(span, data, &mut []),
            (None, None) => false,
        }
    }

    /// Does or adds the rest of a put or accumulate. On a mapped part accumulates are done directly for as
    /// long as nobody else wants the latch, and from then on buffers take it once for many.
    #[inline(never)]
    pub fn write(
        &mut self,
        target: Target<'_, u8>,
        span: AccessDescriptor<'_>,
        mut done: usize,
        from: AnySource<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            if let Some(mapped) = self.bypass(target) {
                if !span.verb.is_atomic() {
                    return mapped.copy(&span, from, &mut nowhere()).await;
                }
                done = mapped.try_long(&span, from, &mut nowhere(), false).await?;
                if done == span.len {
                    return Ok(());
                }
            }
            self.add(target, &span, done, from).await
        })
    }

    #[inline(never)]
    pub fn add(
        &mut self,
        target: Target<'_, u8>,
        span: &AccessDescriptor<'_>,
        mut done: usize,
        from: AnySource<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            coop::consume_budget().await;
            let (endpoint, key, mut patience) =
                (&target.shared.endpoint, self.open(target), Patience::default());
            loop {
                let (before, insists) = (done, patience.is_over());
                let pause =
                    endpoint.with(|core| core.fill_lot(key, span, &mut done, &from, insists))?;
                charge_for_copying(done - before);
                let Some(pause) = pause else { return Ok(()) };
                if done > before {
                    patience = Patience::default();
                }
                sit_out(pause, endpoint, key, &mut patience).await;
                coop::consume_budget().await;
            }
        })
    }

    /// Sends the buffers that are partly full.
    pub async fn send(&self, endpoint: &Endpoint) {
        for &key in self.0.iter().flatten() {
            let mut patience = Patience::default();
            while let Some(pause) = endpoint.with(|core| core.send_lot(key, patience.is_over())) {
                sit_out(pause, endpoint, key, &mut patience).await;
            }
        }
    }

    /// Sends the rest and waits for all of it. Returns what has been fetched from each rank.
    #[inline(never)]
    pub fn finish(
        &mut self,
        endpoint: &Endpoint,
    ) -> Outline<impl Sized, impl Future<Output = Result<Vec<Vec<u8>>>>> {
        Outline::new(move || async move {
            self.send(endpoint).await;
            for &key in self.0.iter().flatten() {
                Driven::new(endpoint, Wait { key, is_over: Core::is_lot_settled }).await;
            }
            let finish = |key: Option<OpId>| match key {
                Some(key) => endpoint.with(|core| core.finish_lot(key)),
                None => Ok(Vec::new()),
            };
            // Every lot ends, whichever fail.
            self.0.drain(..).map(finish).collect::<Vec<_>>().into_iter().collect()
        })
    }

    pub fn abandon(&mut self, endpoint: &Endpoint) {
        for key in self.0.drain(..).flatten() {
            endpoint.tidy(|core| core.abandon_lot(key));
        }
    }
}

#[inline(never)]
fn fill(
    endpoint: &Endpoint,
    key: OpId,
    span: AccessDescriptor<'_>,
    data: &[u8],
    done: &mut usize,
) -> bool {
    endpoint.with(|core| matches!(core.fill_lot(key, &span, done, &data, false), Ok(None)))
}

async fn sit_out(pause: BatchPause, endpoint: &Endpoint, key: OpId, patience: &mut Patience) {
    match pause {
        BatchPause::Fuel => tokio::task::yield_now().await,
        BatchPause::Locked => patience.wait().await,
        BatchPause::Room => Driven::new(endpoint, Wait { key, is_over: Core::lot_has_room }).await,
    }
}

/// A wait for something to become of a lot.
struct Wait {
    key: OpId,
    is_over: fn(&mut Core, OpId) -> bool,
}

impl Recipient for Wait {}

outline_operations!(Wait);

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
