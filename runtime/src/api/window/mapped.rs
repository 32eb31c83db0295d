//! Accesses to a part that this rank has mapped, which this CPU does itself.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use tokio::task::coop;

use crate::Result;
use crate::driver::{charge_for_copying, may_go_on};
use crate::memory::{AccumulateLock, Exposed, Opcode};
use crate::ops::shared::Shared;
use crate::peer::PeerId;
use crate::protocol::{AccessDescriptor, AnyDestination, AnySource, Destination, Source};

/// How much is copied between looks at the task's budget.
const COPIED_PIECE: usize = 512 << 10;

/// How much is done with the latch held: about two microseconds' worth.
const LATCHED_PIECE: usize = 64 << 10;

/// Data with gaps passes through this much of the stack, which stays in the first-level cache.
const STAGED_PIECE: usize = 4 << 10;

/// How long a rank tries for a latch. A holder that takes longer has lost its core.
const PATIENCE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub(super) struct Mapped<'a> {
    pub shared: &'a Shared,
    pub memory: &'a Exposed,
    pub open_flag: &'a AtomicBool,
}

impl<'a> Mapped<'a> {
    /// Does a put or get, and yields whenever the task has had its share.
    pub fn copy(
        self,
        span: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        mut into: AnyDestination<'_>,
    ) -> impl Future<Output = Result<()>> {
        let mut done = 0;
        poll_fn(move |cx| {
            loop {
                ready!(coop::poll_proceed(cx)).made_progress();
                let piece = done..span.len.min(done + COPIED_PIECE);
                done = piece.end;
                self.check_open(span)?;
                perform(self.memory, span, piece.clone(), &from, &mut into)?;
                charge_for_copying(piece.len());
                if done == span.len {
                    publish(span);
                    return Poll::Ready(Ok(()));
                }
            }
        })
    }

    /// Does a short access at once, if the task may go on and any latch that it needs is free.
    #[inline(always)]
    pub fn try_now(self, span: &AccessDescriptor<'_>, data: &[u8], fetched: &mut [u8]) -> bool {
        let is_atomic = span.verb.is_atomic();
        let may = may_go_on(span.len) && self.is_open();
        if !may || is_atomic && !self.latch(span.peer, AccumulateLock::try_take) {
            return false;
        }
        let is_done = self.memory.perform(span.verb, span.site, 0, data, fetched).is_ok();
        if is_atomic {
            self.unlatch(span.peer);
        }
        is_done
    }

    /// Does an accumulate or atomic piece by piece, for as long as the latch is to be had, or unless it
    /// `is_patient`, is free. Returns how far it got.
    pub async fn try_long(
        self,
        span: &AccessDescriptor<'_>,
        from: AnySource<'_>,
        mut into: AnyDestination<'_>,
        is_patient: bool,
    ) -> Result<usize> {
        self.check_open(span)?;
        let (mut done, mut patience) = (0, Patience::default());
        while done < span.len && !patience.is_over() {
            coop::consume_budget().await;
            let piece = done..span.len.min(done + LATCHED_PIECE / span.grain * span.grain);
            self.check_open(span)?;
            let take =
                if is_patient { AccumulateLock::take_soon } else { AccumulateLock::try_take };
            if self.latch(span.peer, take) {
                let result = perform(self.memory, span, piece.clone(), &from, &mut into);
                self.unlatch(span.peer);
                result?;
                (done, patience) = (piece.end, Patience::default());
                charge_for_copying(piece.len());
            } else if is_patient {
                patience.wait().await;
            } else {
                break;
            }
        }
        Ok(done)
    }

    /// Takes the latch of a part that was open just now, unless it has closed since.
    #[inline(always)]
    fn latch(self, owner: PeerId, take: impl FnOnce(AccumulateLock<'a>, PeerId) -> bool) -> bool {
        let is_taken = self.memory.latch().is_some_and(|latch| take(latch, self.shared.me));
        // Closing clears the flag and then waits for the latch, so one of the two sees the other.
        if is_taken && !self.is_open() {
            self.unlatch(owner);
            return false;
        }
        is_taken
    }

    #[inline(always)]
    fn unlatch(self, owner: PeerId) {
        if self.memory.latch().is_some_and(|latch| latch.release(self.shared.me)) {
            announce_unlatched(self.shared, owner);
        }
    }

    #[inline(always)]
    fn is_open(self) -> bool {
        self.open_flag.load(Ordering::SeqCst)
    }

    fn check_open(self, span: &AccessDescriptor<'_>) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.shared.refusal(span.peer) }
    }
}

#[cold]
fn announce_unlatched(shared: &Shared, owner: PeerId) {
    shared.endpoint.with(|core| core.announce_unlatched(owner));
}

/// Ends a put. Whatever this rank reads next, the target can already see the data.
#[inline(always)]
pub(super) fn publish(span: &AccessDescriptor<'_>) {
    if matches!(span.verb, Opcode::Put) {
        telpher_memory::finish_stores();
    }
}

/// The wait for a latch.
#[derive(Default)]
pub(super) struct Patience(Option<Instant>);

impl Patience {
    #[inline]
    pub fn is_over(&self) -> bool {
        self.0.is_some_and(|since| since.elapsed() > PATIENCE)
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
    span: &AccessDescriptor<'_>,
    piece: Range<usize>,
    from: &impl Source,
    into: &mut impl Destination,
) -> Result<()> {
    let (Some(data), Some(fetched)) = (from.as_bytes(), into.as_bytes_mut()) else {
        return staged(memory, span, piece, from, into);
    };
    let times = |each| piece.start * each..piece.end * each;
    let (data, fetched) =
        (&data[times(span.verb.sends())], &mut fetched[times(span.verb.fetches())]);
    Ok(memory.perform(span.verb, span.site, piece.start, data, fetched)?)
}

#[inline(never)]
fn staged(
    memory: &Exposed,
    span: &AccessDescriptor<'_>,
    piece: Range<usize>,
    from: &dyn Source,
    into: &mut dyn Destination,
) -> Result<()> {
    let (mut data, mut fetched) = ([0; STAGED_PIECE], [0; STAGED_PIECE]);
    let step = STAGED_PIECE / span.grain * span.grain;
    for offset in piece.clone().step_by(step) {
        let len = step.min(piece.end - offset);
        let data = &mut data[..len * span.verb.sends()];
        let fetched = &mut fetched[..len * span.verb.fetches()];
        if !data.is_empty() {
            from.pack(offset, data);
        }
        memory.perform(span.verb, span.site, offset, data, fetched)?;
        if !fetched.is_empty() {
            into.unpack(offset, fetched);
        }
    }
    Ok(())
}
