//! Reductions of one value, which return it.

use telpher_datatype::Scalar;

use super::{Combine, Communicator};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::collectives::reduce_one;
use crate::protocol::CollectiveKind::{Allreduce, ExclusiveScan, Reduce, Scan};

impl Communicator {
    /// The [`allreduce`](Self::allreduce) of one value from each rank. It may be a `bool`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// use telpher::datatype::Op;
    ///
    /// let residual = world.allreduce_one(Op::Max, 0.25).await?;
    /// let is_done = world.allreduce_one(Op::LogicalAnd, residual < 0.5).await?;
    /// assert!(is_done);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce`](Self::allreduce). The sum of `bool`s is an [`Error::Datatype`].
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    #[inline]
    pub fn allreduce_one<T: Scalar>(
        &self,
        op: impl Combine<T::Plain>,
        value: T,
    ) -> impl Future<Output = Result<T>> + Send {
        reduce_one(&self.comm, Allreduce, 0, op, value)
    }

    /// The same for [`reduce`](Self::reduce). Ranks other than `root` get `None`.
    ///
    /// # Errors
    /// As [`allreduce_one`](Self::allreduce_one), whose cancel safety it shares.
    pub async fn reduce_one<T: Scalar>(
        &self,
        root: usize,
        op: impl Combine<T::Plain>,
        value: T,
    ) -> Result<Option<T>> {
        let result = reduce_one(&self.comm, Reduce, root, op, value).await?;
        Ok((self.rank() == root).then_some(result))
    }

    /// The same for [`scan`](Self::scan).
    ///
    /// # Errors
    /// As [`allreduce_one`](Self::allreduce_one), whose cancel safety it shares.
    pub async fn scan_one<T: Scalar>(&self, op: impl Combine<T::Plain>, value: T) -> Result<T> {
        reduce_one(&self.comm, Scan, 0, op, value).await
    }

    /// The same for [`exclusive_scan`](Self::exclusive_scan). Rank 0 gets `None`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let first_row = world.exclusive_scan_one(telpher::datatype::Op::Sum, 100).await?.unwrap_or(0);
    /// assert_eq!(first_row, 100 * world.rank());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`allreduce_one`](Self::allreduce_one), whose cancel safety it shares.
    pub async fn exclusive_scan_one<T: Scalar>(
        &self,
        op: impl Combine<T::Plain>,
        value: T,
    ) -> Result<Option<T>> {
        let result = reduce_one(&self.comm, ExclusiveScan, 0, op, value).await?;
        Ok((self.rank() != 0).then_some(result))
    }
}
