//! Windows of 64-bit words whose atomics an RDMA device does.

use super::{Target, Window};
#[cfg(doc)]
use crate::Error;
use crate::memory::Rights;
use crate::transport::Atomic;
use crate::{Communicator, Result};

/// A window of `u64` that has nothing but atomics, which the owner's RDMA device does where it can.
/// It comes from [`Communicator::counters`].
///
/// A remote rank's atomic then needs no CPU at the target. But a device's atomics are not atomic
/// against a CPU's, so the owner and the ranks on its machine go through that device too, which is
/// slower for them than a [`Window`]. A part whose owner has no such device works as a part of an ordinary window.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// let tickets = world.counters(1).await?;
/// let first = tickets.on(0)?;
/// assert_eq!(first.fetch_add(0, 1).await?, 0);
/// assert_eq!(first.compare_and_swap(0, 1, 10).await?, 1);
/// assert_eq!(first.swap(0, 20).await?, 10);
/// assert_eq!(first.load(0).await?, 20);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Counters(Window<u64>);

/// One rank's part of [`Counters`], from [`Counters::on`].
///
/// Order, errors and cancel safety are those of [`Target::fetch_and_op`].
#[derive(Clone, Copy, Debug)]
pub struct CountersTarget<'a>(Target<'a, u64>);

impl Communicator {
    /// Makes [`Counters`] together with every other rank. This rank's part has `len` zeroed words.
    ///
    /// # Errors
    /// As [`window`](Self::window).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub async fn counters(&self, len: usize) -> Result<Counters> {
        Window::create(self, len, Rights::Atomic).await.map(Counters)
    }
}

impl Counters {
    /// The part that `rank` holds, which may be this rank.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] if there is no such rank.
    pub fn on(&self, rank: usize) -> Result<CountersTarget<'_>> {
        self.0.on(rank).map(CountersTarget)
    }

    /// As [`Window::fence`].
    ///
    /// # Errors
    /// As [`Window::fence`], whose cancel safety it shares.
    pub async fn fence(&self) -> Result<()> {
        self.0.fence().await
    }
}

impl CountersTarget<'_> {
    /// Whether the owner's device does the atomics.
    pub fn uses_device(self) -> bool {
        self.0.0.part.has_device_atomics
    }

    /// Adds `value` to word `at`, wrapping, and returns the old value.
    ///
    /// # Errors
    /// As [`Target::fetch_add`].
    pub async fn fetch_add(self, at: usize, value: u64) -> Result<u64> {
        if !self.uses_device() {
            return self.0.fetch_add(at, value).await;
        }
        self.0.0.device_atomic(at, Atomic::Add(value)).await
    }

    /// Returns word `at`, and replaces it with `new` if it is `expected`.
    ///
    /// # Errors
    /// As [`fetch_add`](Self::fetch_add).
    pub async fn compare_and_swap(self, at: usize, expected: u64, new: u64) -> Result<u64> {
        if !self.uses_device() {
            return self.0.compare_and_swap(at, expected, new).await;
        }
        self.0.0.device_atomic(at, Atomic::CompareAndSwap { expected, new }).await
    }

    /// Replaces word `at` with `new`, and returns the old value. A device has no such atomic, so there it
    /// takes two round trips, or more while others change the word.
    ///
    /// # Errors
    /// As [`fetch_add`](Self::fetch_add).
    pub async fn swap(self, at: usize, new: u64) -> Result<u64> {
        if !self.uses_device() {
            return self.0.swap(at, new).await;
        }
        self.0.0.device_swap(at, new).await
    }

    /// Returns word `at`.
    ///
    /// # Errors
    /// As [`fetch_add`](Self::fetch_add).
    pub async fn load(self, at: usize) -> Result<u64> {
        self.fetch_add(at, 0).await
    }
}
