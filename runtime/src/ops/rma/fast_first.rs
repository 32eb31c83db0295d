//! The future of an operation of a batch, which usually completes within its first poll.
//!
//! An `async` block with an early return would do the same, but it keeps its locals in memory and merges its two
//! results there. Reading the result back then waits for the access's own store, which may have missed the cache, and
//! that doubles the time of a scattered put. Accesses outside a batch wait for their stores anyway, and their futures
//! are so large that wrapping them in this one would cost more than it saves.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project::pin_project;

use crate::Result;

#[pin_project]
pub(crate) struct FastFirst<A, Q, S, F> {
    unstarted: Option<(A, S)>,
    fast: Q,
    #[pin]
    slow: Option<F>,
}

impl<A, Q, S, F> FastFirst<A, Q, S, F> {
    /// The first poll tries `fast`. If that returns `None`, `slow` makes the future that does the work.
    #[inline(always)]
    pub fn new<R>(arguments: A, fast: Q, slow: S) -> Self
    where
        Q: Fn(&mut A) -> Option<R>,
        S: FnOnce(A) -> F,
        F: Future<Output = Result<R>>,
    {
        Self { unstarted: Some((arguments, slow)), fast, slow: None }
    }
}

impl<A, Q, S, F, R> Future for FastFirst<A, Q, S, F>
where
    Q: Fn(&mut A) -> Option<R>,
    S: FnOnce(A) -> F,
    F: Future<Output = Result<R>>,
{
    type Output = Result<R>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let this = self.project();
        if let Some((arguments, _)) = this.unstarted
            && let Some(output) = (this.fast)(arguments)
        {
            *this.unstarted = None;
            return Poll::Ready(Ok(output));
        }
        poll_slowly(this.unstarted, this.slow, cx)
    }
}

#[inline(never)]
fn poll_slowly<A, F: Future>(
    unstarted: &mut Option<(A, impl FnOnce(A) -> F)>,
    mut slow: Pin<&mut Option<F>>,
    cx: &mut Context<'_>,
) -> Poll<F::Output> {
    if let Some((arguments, make)) = unstarted.take() {
        slow.set(Some(make(arguments)));
    }
    slow.as_pin_mut().expect("a Telpher future was polled after it had completed").poll(cx)
}
