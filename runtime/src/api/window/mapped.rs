//! Accesses to a part that this rank has mapped, which this CPU does itself.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use tokio::task::coop;

use crate::Result;
use crate::api::shared::Shared;
use crate::driver::{charge_for_copying, may_go_on};
use crate::memory::{Exposed, Latch, Verb};
use crate::protocol::{Destination, Source, Span};
use crate::transport::PeerId;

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
    pub is_open: &'a AtomicBool,
}

impl<'a> Mapped<'a> {
    /// Does a put or get, and yields whenever the task has had its share.
    #[inline]
    pub fn copy(
        self,
        span: &Span<'_>,
        from: &impl Source,
        into: &mut impl Destination,
    ) -> impl Future<Output = Result<()>> {
        let mut done = 0;
        poll_fn(move |cx| {
            loop {
                ready!(coop::poll_proceed(cx)).made_progress();
                let piece = done..span.len.min(done + COPIED_PIECE);
                done = piece.end;
                self.check_open(span)?;
                perform(self.memory, span, piece.clone(), from, into)?;
                charge_for_copying(piece.len());
                if done == span.len {
                    publish(span);
                    return Poll::Ready(Ok(()));
                }
            }
        })
    }

    /// Does a short access at once, if the task may go on and any latch that it needs is free. Whatever
    /// stands in the way is left for the long way to wait for or report.
    #[inline(always)]
    pub fn try_now(self, span: &Span<'_>, from: &impl Source, into: &mut impl Destination) -> bool {
        if !may_go_on(span.len) {
            false
        } else if span.verb.is_atomic() {
            self.latched(span, 0..span.len, Latch::try_take, from, into)
        } else {
            self.is_open.load(Ordering::Acquire)
                && perform(self.memory, span, 0..span.len, from, into).is_ok()
        }
    }

    /// Does an accumulate or atomic piece by piece, for as long as the latch is to be had, or unless it
    /// `is_patient`, is free. Returns how far it got.
    pub async fn try_long(
        self,
        span: &Span<'_>,
        from: &impl Source,
        into: &mut impl Destination,
        is_patient: bool,
    ) -> Result<usize> {
        self.check_open(span)?;
        let (mut done, mut patience) = (0, Patience::default());
        while done < span.len && !patience.is_over() {
            coop::consume_budget().await;
            let piece = done..span.len.min(done + LATCHED_PIECE / span.grain * span.grain);
            self.check_open(span)?;
            let take = if is_patient { Latch::take_soon } else { Latch::try_take };
            if self.latched(span, piece.clone(), take, from, into) {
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

    /// Returns `false`, having done nothing, if `take` does not get the latch or the part is closed.
    #[inline(always)]
    fn latched(
        self,
        span: &Span<'_>,
        piece: Range<usize>,
        take: impl FnOnce(Latch<'a>, PeerId) -> bool,
        from: &impl Source,
        into: &mut impl Destination,
    ) -> bool {
        let (me, is_open) = (self.shared.me, || self.is_open.load(Ordering::SeqCst));
        let Some(latch) = self.memory.latch().filter(|&latch| is_open() && take(latch, me)) else {
            return false;
        };
        // Closing clears the flag and then waits for the latch, so one of the two sees the other.
        let is_done = is_open() && perform(self.memory, span, piece, from, into).is_ok();
        if latch.release(me) {
            announce_unlatched(self.shared, span.peer);
        }
        is_done
    }

    fn check_open(self, span: &Span<'_>) -> Result<()> {
        if self.is_open.load(Ordering::Acquire) { Ok(()) } else { self.shared.refusal(span.peer) }
    }
}

#[cold]
fn announce_unlatched(shared: &Shared, owner: PeerId) {
    shared.endpoint.with(|core| core.announce_unlatched(owner));
}

/// Ends a put. Whatever this rank reads next, the target can already see the data.
#[inline(always)]
pub(super) fn publish(span: &Span<'_>) {
    if matches!(span.verb, Verb::Put) {
        fence(Ordering::SeqCst);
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
#[inline(always)]
pub(super) fn perform(
    memory: &Exposed,
    span: &Span<'_>,
    piece: Range<usize>,
    from: &impl Source,
    into: &mut impl Destination,
) -> Result<()> {
    let (Some(data), Some(fetched)) = (from.as_bytes(), into.as_bytes_mut()) else {
        return staged(memory, *span, piece, from, into);
    };
    let times = |each| piece.start * each..piece.end * each;
    let (data, fetched) =
        (&data[times(span.verb.sends())], &mut fetched[times(span.verb.fetches())]);
    Ok(memory.perform(span.verb, span.site, piece.start, data, fetched)?)
}

#[inline(never)]
fn staged(
    memory: &Exposed,
    span: Span<'_>,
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
