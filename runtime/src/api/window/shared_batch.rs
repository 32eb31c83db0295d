//! Batches that many tasks fill, and that are sent automatically.

use std::sync::Arc;

use telpher_datatype::{Op, Plain, Reducible};

use super::{Place, Window, impl_debug};
use crate::ops::rma::{Rounds, Scaled};
#[cfg(doc)]
use crate::{Error, Target};
use crate::{Result, Values, ValuesMut};

/// Sends the operations of many tasks together. It comes from [`Window::shared_batch`], and clones are cheap.
///
/// Each operation means what it does on a [`Target`], and completes once it has taken effect. The operations of one
/// batch on one part keep their order, but are not ordered with operations outside the batch. Each is held back until
/// the other tasks that are ready have run, and then only while operations keep coming, for 50 µs at most. So a lone
/// operation never waits for others. Operations on a mapped part are done at once.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let ranks = telpher::in_process(2)?;
/// # let (table, _other) = tokio::try_join!(ranks[0].window::<u64>(0), ranks[1].window::<u64>(8))?;
/// use telpher::datatype::Op;
///
/// let batch = table.shared_batch();
/// let requests = (0..100).map(|number| {
///     let batch = batch.clone();
///     tokio::spawn(async move { batch.accumulate(1, number % 8, Op::Sum, &[1]).await })
/// });
/// for request in requests.collect::<Vec<_>>() {
///     request.await.expect("it does not panic")?;
/// }
/// assert_eq!(table.on(1)?.load(0).await?, 13);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
/// An operation that is dropped may be applied in part, or late, but before the next
/// [fence](Window::fence). Until it has been confirmed, it counts as a handle on the window.
#[derive(Clone)]
pub struct SharedBatch<T: Plain>(Arc<Rounds<T, Window<T>>>);

impl<T: Plain> Window<T> {
    /// A [`SharedBatch`], for many tasks to use at once.
    pub fn shared_batch(&self) -> SharedBatch<T> {
        SharedBatch(Rounds::new(self.clone(), self.state.parts.len()))
    }
}

impl<T: Plain> SharedBatch<T> {
    /// [`Target::put`] on `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::put`].
    pub fn put<'b>(
        &self,
        rank: usize,
        at: impl Place,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.0.window.on(rank)?;
            if target.0.mapped().is_some() {
                return target.put(at, data).await;
            }
            self.0.write(target.0, target.0.check_put(&at, &data)?, &data).await
        }
    }

    /// [`Target::get`] on `rank`'s part, of whole values.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::get`].
    pub fn get<'b>(
        &self,
        rank: usize,
        at: impl Place,
        into: impl ValuesMut<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let into = into.into();
        async move {
            let (target, len) = (self.0.window.on(rank)?, into.len());
            target.0.check_get(&at, &into)?;
            // A layout that selects parts of values cannot be stored among a batch's results.
            let is_whole = size_of::<T>() > 0 && len.is_multiple_of(size_of::<T>());
            if target.0.mapped().is_some() || !is_whole {
                return target.get(at, into).await;
            }
            self.0.get(target.0, at, len / size_of::<T>(), into).await
        }
    }
}

impl<T: Reducible> SharedBatch<T> {
    /// [`Target::accumulate`] on `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::accumulate`].
    pub fn accumulate<'b>(
        &self,
        rank: usize,
        at: impl Place,
        op: Op,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.0.window.on(rank)?;
            if target.0.mapped().is_some() {
                return target.accumulate(at, op, data).await;
            }
            self.0.write(target.0, target.0.check_accumulate(&at, op, &data)?, &data).await
        }
    }

    /// [`Target::add_scaled`] on `rank`'s part.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Target::add_scaled`].
    pub fn add_scaled<'b>(
        &self,
        rank: usize,
        at: impl Place,
        scale: T,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let data = data.into();
        async move {
            let target = self.0.window.on(rank)?;
            if target.0.mapped().is_some() {
                return target.add_scaled(at, scale, data).await;
            }
            let access = target.0.check_accumulate(&at, Op::Sum, &data)?;
            self.0.write(target.0, access, &Scaled::new(data, scale)?).await
        }
    }
}

impl_debug!([T: Plain] SharedBatch<T>, |batch| SharedBatch { window: batch.0.window, .. });
