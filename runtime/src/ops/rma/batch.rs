//! Batches. The core holds a per-target batch for each rank that a user's batch reaches, and this module fills those
//! and waits for them.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use telpher_datatype::{Plain, Signature, bytes_of_mut, zeroed_vec};
use tokio::task::coop;

use super::{Locate, LockWait, MappedPart, NO_DATA, PartView, WindowPart, nowhere};
use crate::driver::{
    Endpoint, OpFuture, Operation, Outline, charge_for_copying, outline_operations,
    pause_after_copying, try_charge,
};
use crate::memory::{Opcode, zeroed};
use crate::protocol::{AccessDescriptor, AnySource, BatchPause, Core, OpId, Recipient, WaiterId};
use crate::trace::Label;
use crate::{Error, Result};

/// The state behind a [`Batch`](crate::Batch).
pub(crate) struct BatchState<T> {
    pub queues: Queues,
    /// The results of all gets, one after another.
    values: Vec<T>,
    gets: Vec<PendingGet>,
}

/// A get whose values arrive when the batch finishes.
struct PendingGet {
    rank: usize,
    /// The offset of its values among all the bytes that are fetched from `rank`.
    start: usize,
    values: Range<usize>,
}

impl<T: Plain> BatchState<T> {
    /// How many values of a get are zeroed or copied between checks of the task's budget.
    const PIECE: usize = (256 << 10) / (size_of::<T>() + 1) + 1;

    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { queues: Queues { endpoint, ids: Vec::new() }, values: Vec::new(), gets: Vec::new() }
    }

    /// Adds a get of `count` values. Returns where they will be in the result of [`finish`](Self::finish).
    pub fn get(
        &mut self,
        view: PartView<'_, T>,
        at: impl Locate,
        count: usize,
    ) -> impl Future<Output = Result<Range<usize>>> + Send {
        let view = view.by_fields();
        async move {
            // With a layout, the element type is that of the fields which it selects.
            let found = at.split().1.map_or(Signature::of::<T>(), |layout| layout.signature());
            let len = count.checked_mul(size_of::<T>());
            let len = len.ok_or_else(|| view.out_of_bounds(at.split().0, count))?;
            let access = view.check(&at, Opcode::Get, found, len, 1)?;

            let no_memory = || Error::out_of_memory(format!("hold {count} values"));
            let all = &mut self.values;
            all.try_reserve(count).map_err(|_| no_memory())?;
            let values = all.len()..all.len() + count;
            if size_of::<T>() == 0 {
                // Zero-sized values need no pieces, however many there are.
                *all = zeroed_vec(values.end).ok_or_else(no_memory)?;
            }
            while all.len() < values.end {
                let more = (values.end - all.len()).min(Self::PIECE);
                all.resize(all.len() + more, zeroed());
                pause_after_copying(more * size_of::<T>()).await;
            }
            if let Some(mapped) = self.queues.bypass(view) {
                mapped.copy(&access, &NO_DATA, &mut bytes_of_mut(&mut all[values.clone()])).await?;
            } else {
                let id = self.queues.open(view);
                let start = view.shared.endpoint.with(|core| core.reserve_results(id, len));
                let start = start.ok_or_else(no_memory)?;
                self.queues.add(view.untyped(), &access, 0, &NO_DATA).await?;
                let get = PendingGet { rank: view.part.rank, start, values: values.clone() };
                self.gets.extend((len > 0).then_some(get));
            }
            Ok(values)
        }
    }

    /// Sends the rest, waits until all has taken effect, and returns the results of the gets.
    pub async fn finish(&mut self) -> Result<Vec<T>> {
        let answers = self.queues.finish().await?;
        // Whatever this rank reads next, mapped targets can already see the data.
        fence(Ordering::SeqCst);
        for PendingGet { rank, mut start, values } in self.gets.drain(..) {
            for into in self.values[values].chunks_mut(Self::PIECE).map(bytes_of_mut) {
                into.copy_from_slice(&answers[rank][start..][..into.len()]);
                start += into.len();
                pause_after_copying(into.len()).await;
            }
        }
        Ok(mem::take(&mut self.values))
    }
}

/// A batch's per-target batches. If they are dropped unfinished, the core still sends them.
pub(crate) struct Queues {
    endpoint: Arc<Endpoint>,
    /// By rank. A mapped part has none until an accumulate has found its accumulate lock taken.
    ids: Vec<Option<OpId>>,
}

impl Queues {
    #[inline(always)]
    fn get<T>(&self, view: PartView<'_, T>) -> Option<OpId> {
        *self.ids.get(view.part.rank)?
    }

    pub fn open<T>(&mut self, view: PartView<'_, T>) -> OpId {
        let WindowPart { rank, peer, id: window, .. } = *view.part;
        self.ids.resize(self.ids.len().max(rank + 1), None);
        let open = || view.shared.endpoint.with(|core| core.open_batch(peer, window));
        *self.ids[rank].get_or_insert_with(open)
    }

    /// The target's mapped memory, if an operation can go straight there without overtaking a queued one.
    #[inline(always)]
    fn bypass<'a, T: Plain>(&self, view: PartView<'a, T>) -> Option<MappedPart<'a>> {
        view.mapped().filter(|_| self.get(view).is_none())
    }

    /// The fast path: does or queues an operation without waiting. If it returns `false`, `done` says how far it got.
    #[inline(always)]
    pub fn try_add<T: Plain>(
        &self,
        view: PartView<'_, T>,
        access: &AccessDescriptor<'_>,
        data: &[u8],
        done: &mut usize,
    ) -> bool {
        match (self.get(view), view.mapped()) {
            (Some(id), _) => {
                try_charge(access.len) && fill(&view.shared.endpoint, id, *access, data, done)
            }
            (None, Some(mapped)) => mapped.try_now(access, data, &mut []),
            (None, None) => false,
        }
    }

    /// Does or queues the rest of a put or accumulate. On a mapped part, accumulates are done directly until the
    /// accumulate lock is found taken. From then on they are queued, so that one acquisition serves many.
    #[inline(never)]
    pub fn write(
        &mut self,
        view: PartView<'_, u8>,
        access: AccessDescriptor<'_>,
        mut done: usize,
        from: AnySource<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            if let Some(mapped) = self.bypass(view) {
                if !access.opcode.is_atomic() {
                    return mapped.copy(&access, from, &mut nowhere()).await;
                }
                done = mapped.try_long(&access, from, &mut nowhere(), false).await?;
                if done == access.len {
                    return Ok(());
                }
            }
            self.add(view, &access, done, from).await
        })
    }

    #[inline(never)]
    fn add(
        &mut self,
        view: PartView<'_, u8>,
        access: &AccessDescriptor<'_>,
        mut done: usize,
        from: AnySource<'_>,
    ) -> Outline<impl Sized, impl Future<Output = Result<()>>> {
        Outline::new(move || async move {
            coop::consume_budget().await;
            let (id, mut lock_wait) = (self.open(view), LockWait::default());
            loop {
                let (before, timed_out) = (done, lock_wait.is_over());
                let fill =
                    |core: &mut Core| core.fill_batch(id, access, &mut done, &from, timed_out);
                let pause = self.endpoint.with(fill)?;
                charge_for_copying(done - before);
                let Some(pause) = pause else { return Ok(()) };
                if done > before {
                    lock_wait = LockWait::default();
                }
                self.wait_out(pause, id, &mut lock_wait).await;
                coop::consume_budget().await;
            }
        })
    }

    /// Sends the buffers that are partly full.
    pub async fn send(&self) {
        let endpoint = &self.endpoint;
        for &id in self.ids.iter().flatten() {
            let mut lock_wait = LockWait::default();
            while let Some(pause) = endpoint.with(|core| core.send_batch(id, lock_wait.is_over())) {
                self.wait_out(pause, id, &mut lock_wait).await;
            }
        }
    }

    /// Sends the rest and waits for all of it. Returns the bytes that were fetched from each rank.
    #[inline(never)]
    fn finish(&mut self) -> Outline<impl Sized, impl Future<Output = Result<Vec<Vec<u8>>>>> {
        Outline::new(move || async move {
            self.send().await;
            for &id in self.ids.iter().flatten() {
                self.until(id, Core::is_batch_settled).await;
            }
            let finish = |id: Option<OpId>| match id {
                Some(id) => self.endpoint.with(|core| core.finish_batch(id)),
                None => Ok(Vec::new()),
            };
            // Every per-target batch is ended, even if an earlier one fails.
            self.ids.drain(..).map(finish).collect::<Vec<_>>().into_iter().collect()
        })
    }

    async fn wait_out(&self, pause: BatchPause, id: OpId, lock_wait: &mut LockWait) {
        match pause {
            BatchPause::Budget => tokio::task::yield_now().await,
            BatchPause::Locked => lock_wait.wait().await,
            BatchPause::Room => self.until(id, Core::batch_has_room).await,
        }
    }

    fn until(&self, id: OpId, is_over: fn(&mut Core, OpId) -> bool) -> OpFuture<'_, QueueWait> {
        OpFuture::new(&self.endpoint, QueueWait { id, is_over })
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        for id in self.ids.drain(..).flatten() {
            self.endpoint.with_unless_forked(|core| core.abandon_batch(id));
        }
    }
}

#[inline(never)]
fn fill(
    endpoint: &Endpoint,
    id: OpId,
    access: AccessDescriptor<'_>,
    data: &[u8],
    done: &mut usize,
) -> bool {
    endpoint.with(|core| matches!(core.fill_batch(id, &access, done, &data, false), Ok(None)))
}

/// Waits until `is_over` holds for a per-target batch.
struct QueueWait {
    id: OpId,
    is_over: fn(&mut Core, OpId) -> bool,
}

impl Recipient for QueueWait {}

outline_operations!(QueueWait);

impl Operation for QueueWait {
    type Output = ();

    fn label(&self) -> Option<Label> {
        Some(Label::messages("batch", None, None))
    }

    fn attempt(&mut self, core: &mut Core) -> Option<()> {
        (self.is_over)(core, self.id).then_some(())
    }

    fn post(&mut self, core: &mut Core, waiter: WaiterId) {
        core.watch_batch(self.id, Some(waiter.into()));
    }

    fn step(&mut self, core: &mut Core) -> Option<()> {
        self.attempt(core).inspect(|()| self.cancel(core))
    }

    fn cancel(&mut self, core: &mut Core) {
        core.watch_batch(self.id, None);
    }
}
