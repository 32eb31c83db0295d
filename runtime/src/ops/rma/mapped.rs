//! Accesses to a part that this rank has mapped, which this CPU does itself.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use tokio::task::coop;

use crate::Result;
use crate::driver::{charge_for_copying, try_charge};
use crate::memory::{AccumulateLock, Exposed, Opcode};
use crate::ops::Shared;
use crate::peer::PeerId;
use crate::protocol::{AccessDescriptor, AnyDestination, AnySource, Destination, Source};

/// How much is copied between checks of the task's budget.
const COPIED_PIECE: usize = 512 << 10;

/// How much is done while the accumulate lock is held: about two microseconds' worth.
const LOCKED_PIECE: usize = 64 << 10;

/// Data with gaps passes through this much of the stack, which stays in the first-level cache.
const STAGED_PIECE: usize = 4 << 10;

/// How long a rank tries to take an accumulate lock. A holder that takes longer has been descheduled.
const LOCK_TIMEOUT: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub(crate) struct MappedPart<'a> {
    pub shared: &'a Shared,
    pub memory: &'a Exposed,
    pub open_flag: &'a AtomicBool,
}

impl<'a> MappedPart<'a> {
    /// Does a put or get, and yields whenever the task's budget is used up.
    pub fn copy(
        self,
        access: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        mut into: AnyDestination<'_>,
    ) -> impl Future<Output = Result<()>> {
        let mut done = 0;
        poll_fn(move |cx| {
            loop {
                ready!(coop::poll_proceed(cx)).made_progress();
                let piece = done..access.len.min(done + COPIED_PIECE);
                done = piece.end;
                self.check_open(access)?;
                perform(self.memory, access, piece.clone(), &from, &mut into)?;
                charge_for_copying(piece.len());
                if done == access.len {
                    publish(access);
                    return Poll::Ready(Ok(()));
                }
            }
        })
    }

    /// Does a short access at once, if the task has budget left and any accumulate lock that it needs is free.
    #[inline(always)]
    pub fn try_now(self, access: &AccessDescriptor<'_>, data: &[u8], fetched: &mut [u8]) -> bool {
        let is_atomic = access.opcode.is_atomic();
        let may = try_charge(access.len) && self.is_open();
        if !may || is_atomic && !self.lock(access.peer, AccumulateLock::try_take) {
            return false;
        }
        let is_done = self.memory.perform(access.opcode, access.location, 0, data, fetched).is_ok();
        if is_atomic {
            self.unlock(access.peer);
        }
        is_done
    }

    /// Does an accumulate or atomic piece by piece, for as long as it gets the accumulate lock. If the lock is taken it
    /// stops, at once or, if it `waits`, after [`LOCK_TIMEOUT`]. Returns the number of bytes done.
    pub async fn try_long(
        self,
        access: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        mut into: AnyDestination<'_>,
        waits: bool,
    ) -> Result<usize> {
        self.check_open(access)?;
        let (mut done, mut lock_wait) = (0, LockWait::default());
        while done < access.len && !lock_wait.is_over() {
            coop::consume_budget().await;
            let piece = done..access
                .len
                .min(done + LOCKED_PIECE / access.element_size * access.element_size);
            self.check_open(access)?;
            let take = if waits { AccumulateLock::take_soon } else { AccumulateLock::try_take };
            if self.lock(access.peer, take) {
                let result = perform(self.memory, access, piece.clone(), &from, &mut into);
                self.unlock(access.peer);
                result?;
                (done, lock_wait) = (piece.end, LockWait::default());
                charge_for_copying(piece.len());
            } else if waits {
                lock_wait.wait().await;
            } else {
                break;
            }
        }
        Ok(done)
    }

    /// Takes the accumulate lock of a part that was open just now, unless the part has closed since.
    #[inline(always)]
    fn lock(self, owner: PeerId, take: impl FnOnce(AccumulateLock<'a>, PeerId) -> bool) -> bool {
        let is_taken = self.memory.accumulate_lock().is_some_and(|lock| take(lock, self.shared.me));
        // Closing clears the flag and then waits for the lock, so at least one side sees the other.
        if is_taken && !self.is_open() {
            self.unlock(owner);
            return false;
        }
        is_taken
    }

    #[inline(always)]
    fn unlock(self, owner: PeerId) {
        if self.memory.accumulate_lock().is_some_and(|lock| lock.release(self.shared.me)) {
            announce_unlocked(self.shared, owner);
        }
    }

    #[inline(always)]
    fn is_open(self) -> bool {
        self.open_flag.load(Ordering::SeqCst)
    }

    fn check_open(self, access: &AccessDescriptor<'_>) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.shared.check_open(access.peer) }
    }
}

#[cold]
fn announce_unlocked(shared: &Shared, owner: PeerId) {
    shared.endpoint.with(|core| core.notify_lock_released(owner));
}

/// Ends a put. Whatever this rank reads next, the target can already see the data.
#[inline(always)]
pub(super) fn publish(access: &AccessDescriptor<'_>) {
    if matches!(access.opcode, Opcode::Put) {
        telpher_memory::finish_stores();
    }
}

/// Times the wait for an accumulate lock, from the first failed attempt.
#[derive(Default)]
pub(super) struct LockWait(Option<Instant>);

impl LockWait {
    #[inline]
    pub fn is_over(&self) -> bool {
        self.0.is_some_and(|since| since.elapsed() > LOCK_TIMEOUT)
    }

    pub async fn wait(&mut self) {
        self.0.get_or_insert_with(Instant::now);
        tokio::task::yield_now().await;
    }
}

/// Does one piece of an access.
#[inline]
pub(super) fn perform(
    memory: &Exposed,
    access: &AccessDescriptor<'_>,
    piece: Range<usize>,
    from: &impl Source,
    into: &mut impl Destination,
) -> Result<()> {
    let (Some(data), Some(fetched)) = (from.as_bytes(), into.as_bytes_mut()) else {
        return staged(memory, access, piece, from, into);
    };
    let times = |each| piece.start * each..piece.end * each;
    let (data, fetched) =
        (&data[times(access.opcode.sends())], &mut fetched[times(access.opcode.fetches())]);
    Ok(memory.perform(access.opcode, access.location, piece.start, data, fetched)?)
}

#[inline(never)]
fn staged(
    memory: &Exposed,
    access: &AccessDescriptor<'_>,
    piece: Range<usize>,
    from: &dyn Source,
    into: &mut dyn Destination,
) -> Result<()> {
    let (mut data, mut fetched) = ([0; STAGED_PIECE], [0; STAGED_PIECE]);
    let step = STAGED_PIECE / access.element_size * access.element_size;
    for offset in piece.clone().step_by(step) {
        let len = step.min(piece.end - offset);
        let data = &mut data[..len * access.opcode.sends()];
        let fetched = &mut fetched[..len * access.opcode.fetches()];
        if !data.is_empty() {
            from.pack(offset, data);
        }
        memory.perform(access.opcode, access.location, offset, data, fetched)?;
        if !fetched.is_empty() {
            into.unpack(offset, fetched);
        }
    }
    Ok(())
}
