//! The future of an operation of a batch, which is usually done within its first poll.
//!
//! An `async` block with an early return would do the same, but it keeps its locals in memory and merges
//! its two results there. Reading that back waits for the access's own store, which may have missed the
//! cache, and doubles the time of a scattered put. Other accesses wait for their stores anyway, and their
//! futures are so large that making one of these would cost more.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project::pin_project;

use crate::Result;

#[pin_project]
pub(super) struct Eager<A, Q, S, F> {
    fresh: Option<(A, S)>,
    quick: Q,
    #[pin]
    slow: Option<F>,
}

impl<A, Q, S, F> Eager<A, Q, S, F> {
    /// The first poll tries `quick`. If that gives nothing, `slow` makes the future that does the work.
    #[inline(always)]
    pub fn new<R>(arguments: A, quick: Q, slow: S) -> Self
    where
        Q: Fn(&mut A) -> Option<R>,
        S: FnOnce(A) -> F,
        F: Future<Output = Result<R>>,
    {
        Self { fresh: Some((arguments, slow)), quick, slow: None }
    }
}

impl<A, Q, S, F, R> Future for Eager<A, Q, S, F>
where
    Q: Fn(&mut A) -> Option<R>,
    S: FnOnce(A) -> F,
    F: Future<Output = Result<R>>,
{
    type Output = Result<R>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let this = self.project();
        if let Some((arguments, _)) = this.fresh
            && let Some(output) = (this.quick)(arguments)
        {
            *this.fresh = None;
            return Poll::Ready(Ok(output));
        }
        poll_slowly(this.fresh, this.slow, cx)
    }
}

#[inline(never)]
fn poll_slowly<A, F: Future>(
    fresh: &mut Option<(A, impl FnOnce(A) -> F)>,
    mut slow: Pin<&mut Option<F>>,
    cx: &mut Context<'_>,
) -> Poll<F::Output> {
    if let Some((arguments, make)) = fresh.take() {
        slow.set(Some(make(arguments)));
    }
    slow.as_pin_mut().expect("a Telpher future was polled after it had completed").poll(cx)
}
