//! Telpher for programs that are not async. Write [`.wait()`](Wait::wait) where an async program has `.await`.
//!
//! ```no_run
//! use telpher::blocking::Wait;
//! use telpher::datatype::Op;
//!
//! fn main() -> telpher::Result<()> {
//!     let world = telpher::launch(4).wait()?;
//!     let total = world.allreduce_one(Op::Sum, world.rank()).wait()?;
//!     println!("the ranks add up to {total}");
//!     world.close().wait()
//! }
//! ```
//!
//! The program needs no runtime, and no dependency on tokio. The calling thread polls the transports itself, so a
//! message takes as long as it does in an async program. The rank's tasks run on Telpher's progress thread.

#![forbid(unsafe_code)]

use std::pin::pin;

use crate::driver::blocking::Blocker;
use crate::{RecvFuture, Result, SendFuture, Status};

/// Blocks on a future of Telpher's, or on an `async` block that awaits several.
pub trait Wait<T>: IntoFuture<Output = Result<T>> + Sized {
    /// Runs the future on this thread until it has its result.
    ///
    /// Any thread may call it that is not running async code. That includes rayon's threads, and tokio's inside
    /// `spawn_blocking` or `block_in_place`.
    ///
    /// ```
    /// use telpher::blocking::Wait;
    ///
    /// # fn main() -> telpher::Result<()> {
    /// let ranks = async { telpher::in_process(2) }.wait()?;
    /// let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// a.send(0, &[1.5]).wait()?;
    /// assert_eq!(b.recv_vec::<f64>(0).wait()?.0, [1.5]);
    ///
    /// let mut token = [0u8];
    /// async { futures::try_join!(a.send_sync(0, &[1u8]), b.recv(0, &mut token)) }.wait()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The future's own. [`Error::CannotBlock`](crate::Error::CannotBlock) inside an async task or another `wait`, whose
    /// thread the future may need, and in a forked child or a thread that is ending. The future is then dropped without
    /// having been polled.
    ///
    /// It knows async code by tokio's budget. So it blocks under another executor, under `unconstrained`, and in the future
    /// of a `block_on` from the end of a `block_in_place` until that future next yields.
    #[inline]
    fn wait(self) -> Result<T> {
        Blocker::enter()?.block_on(pin!(self.into_future()))
    }
}

impl<T, F: IntoFuture<Output = Result<T>>> Wait<T> for F {}

/// These need no runtime, and entering one would add a fifth to the time of a short message.
macro_rules! wait_without_runtime {
    ($($future:ident -> $output:ty),*) => {$(
        impl $future<'_> {
            /// The same as [`Wait::wait`], and a little quicker.
            ///
            /// # Errors
            /// As [`Wait::wait`].
            #[inline(always)]
            pub fn wait(mut self) -> Result<$output> {
                Blocker::enter_without_runtime()?.block_on(std::pin::Pin::new(&mut self))
            }
        }
    )*};
}

wait_without_runtime!(SendFuture -> (), RecvFuture -> Status);
