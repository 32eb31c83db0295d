//! Keeps the runtime's code out of users' builds.
//!
//! rustc compiles an `async fn`, like a generic function, in every crate that awaits it, together with every
//! future that it awaits in turn. So a public future compiles only its fast path there, and reaches the rest
//! through a function that is neither generic nor async:
//!
//! | The rest is | It goes behind |
//! | --- | --- |
//! | an [`Operation`] | [`outline_operations!`] |
//! | an `async fn` that runs in a program's loops, and so must not allocate | an [`Outline`] |
//! | one that runs once, or has a large future | a [`Boxed`], or a `BoxFuture` if it is not `Sync` |
//!
//! `bench/rebuild` measures what is left.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project::pin_project;

use super::{Endpoint, OpProgress, Operation};

pub(crate) type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + Send + Sync + 'a>>;

/// A closure `S` that makes a future. Both are compiled where the outline is made, and not where it is awaited.
///
/// Returning the future itself would copy all of its state, which adds a fifth to the time of a barrier.
pub(crate) struct Outline<S, F: Future> {
    start: S,
    poll: PollFn<S, F>,
}

type PollFn<S, F> = fn(Pin<&mut Outlined<S, F>>, &mut Context<'_>) -> Poll<<F as Future>::Output>;

impl<S: FnOnce() -> F, F: Future> Outline<S, F> {
    /// The caller must be `#[inline(never)]` and not generic, or it is itself compiled in users' crates.
    #[inline(always)]
    pub fn new(start: S) -> Self {
        Self { start, poll: Self::poll }
    }

    fn poll(outlined: Pin<&mut Outlined<S, F>>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = outlined.project();
        if this.future.is_none() {
            this.future.set(this.start.take().map(|start| start()));
        }
        this.future.as_pin_mut().expect("it has been started").poll(cx)
    }
}

impl<S, F: Future> IntoFuture for Outline<S, F> {
    type Output = F::Output;
    type IntoFuture = Outlined<S, F>;

    #[inline(always)]
    fn into_future(self) -> Outlined<S, F> {
        Outlined { start: Some(self.start), poll: self.poll, future: None }
    }
}

/// The order of the fields matters. With `poll` between them, the compiler copies `start` without also copying the
/// large and still empty `future`.
#[pin_project]
#[repr(C)]
pub(crate) struct Outlined<S, F: Future> {
    start: Option<S>,
    poll: PollFn<S, F>,
    #[pin]
    future: Option<F>,
}

impl<S, F: Future> Future for Outlined<S, F> {
    type Output = F::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        (self.poll)(self, cx)
    }
}

/// What an operation does past its [fast path](Operation::fast_path).
///
/// The default is compiled wherever the operation is awaited. That suits only a generic operation that is
/// awaited behind one of the other boundaries.
pub(crate) trait SlowPath: Operation + Sized {
    #[inline(never)]
    fn poll(
        progress: &mut OpProgress<Self>,
        endpoint: &Endpoint,
        cx: &mut Context<'_>,
    ) -> Poll<Self::Output> {
        progress.poll_slow(endpoint, cx)
    }
}

/// Compiles the [`SlowPath`] of each of these operations here.
macro_rules! outline_operations {
    ($($operation:ty),+ $(,)?) => {$(
        impl $crate::driver::SlowPath for $operation {
            #[inline(never)]
            fn poll(
                progress: &mut $crate::driver::OpProgress<Self>,
                endpoint: &$crate::driver::Endpoint,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<Self::Output> {
                progress.poll_slow(endpoint, cx)
            }
        }
    )+};
}

pub(crate) use outline_operations;
