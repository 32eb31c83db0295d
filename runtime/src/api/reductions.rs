//! The collectives that combine data.

use telpher_datatype::{Op, Plain, Reducible};

use super::values::{Input, ValuesMut, buffers};
use crate::collectives::{self, Fold};
use crate::protocol::CollectiveKind::{Allreduce, ExclusiveScan, Reduce, ReduceScatter, Scan};
use crate::{Communicator, Result};
#[cfg(doc)]
use crate::{Error, InPlace};

/// The operation of a reduction: an [`Op`], or a function `Fn(T, T) -> T`.
///
/// A function must be associative, and need not be commutative: its first argument always comes from lower
/// ranks than its second. A closure has to name the types of its arguments.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// // Composes the maps x -> a x + b of all ranks, in rank order.
/// let then = |[a, b]: [f64; 2], [c, d]: [f64; 2]| [c * a, c * b + d];
/// let mut whole = [[0.0; 2]];
/// world.allreduce(then, &[[2.0, 1.0]], &mut whole).await?;
/// # assert_eq!(whole, [[2.0, 1.0]]);
/// # Ok(()) }
/// ```
#[diagnostic::on_unimplemented(
    note = "a reduction takes an `Op` for numbers, or a function such as `|a: {T}, b: {T}| ...`"
)]
pub trait Combine<T>: Fold<T> {}

impl<T: Reducible> Combine<T> for Op {}
impl<T: Plain, F: Fn(T, T) -> T + Send + Sync> Combine<T> for F {}

impl Communicator {
    /// Combines the `data` of all ranks, value by value, and gives every rank the result in `into`.
    ///
    /// All ranks get the same bits, and get them again in every run with the same number of values and the same ranks
    /// on each host.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// use telpher::datatype::Op;
    ///
    /// let ranks = telpher::in_process(2)?;
    /// let (mut here, mut there) = ([0.0], [0.0]);
    /// tokio::try_join!(
    ///     ranks[0].allreduce(Op::Sum, &[1.5], &mut here),
    ///     ranks[1].allreduce(Op::Sum, &[2.0], &mut there),
    /// )?;
    /// assert_eq!((here, there), ([3.5], [3.5]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::Datatype`] if `op` makes no sense on `T`.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[inline]
    pub fn allreduce<'a, T: Plain>(
        &'a self,
        op: impl Combine<T>,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        collectives::reduction(&self.comm, Allreduce, 0, op, buffers(data, into))
    }

    /// As [`allreduce`](Self::allreduce), but only the rank `root` gets the result. On other ranks `into` is not
    /// written, and may be empty unless the input is [`InPlace`].
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// use telpher::datatype::{Located, Op};
    ///
    /// let mut slowest = [Located::default()];
    /// world.reduce(0, Op::Max, &[Located::new(1.25, world.rank() as u64)], &mut slowest).await?;
    /// if world.rank() == 0 {
    ///     println!("rank {} took {} s", slowest[0].index(), slowest[0].value());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce`](Self::allreduce).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn reduce<'a, T: Plain>(
        &'a self,
        root: usize,
        op: impl Combine<T>,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        collectives::reduction(&self.comm, Reduce, root, op, buffers(data, into))
    }

    /// As [`allreduce`](Self::allreduce), but the result is split into equal blocks, and each rank's `into` gets
    /// its own.
    ///
    /// With [`InPlace`], this rank's block of the result replaces that block of the input, and the other blocks may
    /// change.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// use telpher::datatype::Op;
    ///
    /// let ranks = telpher::in_process(2)?;
    /// let (mut first, mut second) = ([0], [0]);
    /// tokio::try_join!(
    ///     ranks[0].reduce_scatter(Op::Sum, &[1, 2], &mut first),
    ///     ranks[1].reduce_scatter(Op::Sum, &[10, 20], &mut second),
    /// )?;
    /// assert_eq!((first, second), ([11], [22]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce`](Self::allreduce).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn reduce_scatter<'a, T: Plain>(
        &'a self,
        op: impl Combine<T>,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        collectives::reduction(&self.comm, ReduceScatter, 0, op, buffers(data, into))
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), where rank `r` gets `counts[r]` values. The counts add up to `data`,
    /// and are the same on every rank.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// use telpher::datatype::Op;
    ///
    /// let ranks = telpher::in_process(2)?;
    /// let (mut first, mut second) = ([0], [0; 2]);
    /// tokio::try_join!(
    ///     ranks[0].reduce_scatter_varying(Op::Sum, &[1, 2, 3], &[1, 2], &mut first),
    ///     ranks[1].reduce_scatter_varying(Op::Sum, &[10, 20, 30], &[1, 2], &mut second),
    /// )?;
    /// assert_eq!((first, second), ([11], [22, 33]));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce`](Self::allreduce).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn reduce_scatter_varying<'a, T: Plain>(
        &'a self,
        op: impl Combine<T>,
        data: impl Input<'a, T>,
        counts: &'a [usize],
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        collectives::reduce_scatter_varying(&self.comm, op, buffers(data, into), counts)
    }

    /// Gives each rank the combination of the `data` of all ranks up to its own.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut so_far = [0];
    /// world.scan(telpher::datatype::Op::Sum, &[1], &mut so_far).await?;
    /// assert_eq!(so_far, [world.rank() + 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce`](Self::allreduce).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn scan<'a, T: Plain>(
        &'a self,
        op: impl Combine<T>,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        collectives::reduction(&self.comm, Scan, 0, op, buffers(data, into))
    }

    /// As [`scan`](Self::scan), without the rank's own `data`. On rank 0, `into` is not written.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut first_row = [0];
    /// world.exclusive_scan(telpher::datatype::Op::Sum, &[100], &mut first_row).await?;
    /// assert_eq!(first_row, [100 * world.rank()]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce`](Self::allreduce).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[doc(alias = "exscan")]
    pub fn exclusive_scan<'a, T: Plain>(
        &'a self,
        op: impl Combine<T>,
        data: impl Input<'a, T>,
        into: impl ValuesMut<'a, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        collectives::reduction(&self.comm, ExclusiveScan, 0, op, buffers(data, into))
    }
}
