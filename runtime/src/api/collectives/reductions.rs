//! The reductions as users call them: checking their buffers, and handing the algorithms dense chunks.

use telpher_datatype::{Plain, Signature, View, fits};

use super::buffers::Buffers;
use super::combine::Combiner;
use super::memory::copy;
use super::reduce::{Partial, SHORT};
use super::team::Order;
use super::{Collective, Combine};
use crate::driver::Boxed;
use crate::protocol::{CollectiveArgs, CollectiveKind};
use crate::{Communicator, Result};
#[cfg(doc)]
use crate::{Error, InPlace};
use crate::{Input, ValuesMut};

/// Long vectors are reduced a chunk at a time, which bounds the working memory and keeps it cached. A chunk
/// has this much for each rank, within the bounds below.
const CHUNK_PER_RANK: usize = 256 << 10;
const LEAST_CHUNK: usize = 1 << 20;
const MOST_CHUNK: usize = 16 << 20;

impl Communicator {
    /// Combines the `data` of all ranks, value by value, and gives every rank the result in `into`.
    ///
    /// All ranks get the same bits, and get them again in every run with as many values and the same ranks on
    /// each host.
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
        reduction(self, CollectiveKind::Allreduce, 0, op, Buffers::new(data, into))
    }

    /// As [`allreduce`](Self::allreduce), but only the rank `root` gets the result. Elsewhere `into` is not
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
        reduction(self, CollectiveKind::Reduce, root, op, Buffers::new(data, into))
    }

    /// As [`allreduce`](Self::allreduce), but the result is cut into equal blocks, and each rank's `into` gets
    /// its own.
    ///
    /// [`InPlace`], this rank's block of the result replaces that block of the input, and the other blocks may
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
        reduction(self, CollectiveKind::ReduceScatter, 0, op, Buffers::new(data, into))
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
        reduction(self, CollectiveKind::Scan, 0, op, Buffers::new(data, into))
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
        reduction(self, CollectiveKind::ExclusiveScan, 0, op, Buffers::new(data, into))
    }
}

#[inline]
async fn reduction<T: Plain>(
    world: &Communicator,
    kind: CollectiveKind,
    root: usize,
    op: impl Combine<T>,
    mut buffers: Buffers<'_>,
) -> Result<()> {
    let len = buffers.data.as_ref().map_or(buffers.into.len(), View::len);
    let terms = CollectiveArgs { kind, op: op.op(), root, len };
    let collective = Collective::start(world, terms)?.of(Signature::of::<T>());
    let fold = &|into: &mut [u8], other: &[u8], side| op.fold(into, other, side);
    let fail = |error| collective.fail(error);
    let how = Combiner { unit: size_of::<T>().max(1), kernel: op.kernel().map_err(fail)?, fold };
    collective.check_values::<T>(terms, &buffers).map_err(fail)?;
    // The commonest case is kept apart from the others' large futures. It alone is compiled in users' crates,
    // since an `Outline` adds a tenth to its time.
    if kind == CollectiveKind::Allreduce
        && len <= SHORT
        && collective.hosts(Order::Any).is_none()
        && buffers.data.as_ref().is_none_or(|data| data.as_bytes().is_some())
        && let Some(result) = buffers.into.as_bytes_mut()
    {
        buffers.data.as_ref().inspect(|data| data.pack(0, result));
        collective
            .allreduce_by_doubling(collective.everyone(), &how, result)
            .await
            .map_err(fail)?;
    } else {
        collective.reduce_in_chunks(terms, &how, &mut buffers).await.map_err(fail)?;
    }
    collective.finish(Ok(()))
}

impl Collective<'_> {
    /// Whether this rank's `into` gets a result.
    #[inline]
    fn has_result(&self, CollectiveArgs { kind, root, .. }: CollectiveArgs) -> bool {
        match kind {
            CollectiveKind::Reduce => self.world.rank() == root,
            CollectiveKind::ExclusiveScan => self.world.rank() != 0,
            _ => true,
        }
    }

    #[inline]
    fn check_values<T: Plain>(
        &self,
        terms: CollectiveArgs,
        Buffers { data, into }: &Buffers<'_>,
    ) -> Result<()> {
        let (size, len) = (self.world.size(), terms.len);
        let check = |name, signature, len| {
            self.require(fits::<T>(signature, len), || {
                let values = std::any::type_name::<T>();
                format!(
                    "`{name}` holds {len} bytes of {signature}, and not whole values of `{values}`"
                )
            })
        };
        self.world.member(terms.root)?;
        let parts = if terms.kind == CollectiveKind::ReduceScatter { size } else { 1 };
        self.require(parts == 1 || len.is_multiple_of(parts * size_of::<T>()), || {
            format!("{} values do not divide among {size} ranks", len / size_of::<T>().max(1))
        })?;
        let Some(data) = data else { return check("into", into.signature(), len) };
        check("data", data.signature(), len)?;
        if !self.has_result(terms) {
            return Ok(());
        }
        check("into", into.signature(), into.len())?;
        self.require(into.len().checked_mul(parts) == Some(len), || {
            format!("the result has {} bytes, and `into` has {}", len / parts, into.len())
        })
    }

    fn reduce_in_chunks<'a>(
        &'a self,
        terms: CollectiveArgs,
        how: &'a Combiner<'_>,
        Buffers { data, into }: &'a mut Buffers<'_>,
    ) -> Boxed<'a, Result<()>> {
        Box::pin(async move {
            let CollectiveArgs { kind, root, len, .. } = terms;
            let (me, size, has_result) =
                (self.world.rank(), self.world.size(), self.has_result(terms));
            let chunk = match kind {
                CollectiveKind::ReduceScatter => len.max(1),
                CollectiveKind::Scan | CollectiveKind::ExclusiveScan => super::broadcast::LINK,
                _ => (size * CHUNK_PER_RANK).clamp(LEAST_CHUNK, MOST_CHUNK),
            };
            let chunk = chunk.next_multiple_of(how.unit);
            let is_direct = has_result && into.len() == len && into.as_bytes_mut().is_some();
            let mut stage = self.scratch(if is_direct { 0 } else { chunk.min(len) })?;

            for start in (0..len.max(1)).step_by(chunk) {
                let run = start..len.min(start + chunk);
                let input = data.as_ref().and_then(View::as_bytes).map(|bytes| &bytes[run.clone()]);
                if data.is_none() && !is_direct {
                    copy(&*into, run.clone(), &mut stage[..], 0).await;
                }
                let values = match into.as_bytes_mut().filter(|_| is_direct) {
                    Some(bytes) => &mut bytes[run.clone()],
                    None => &mut stage[..run.len()],
                };
                if let (Some(data), None) = (&*data, input) {
                    copy(data, run.clone(), &mut *values, 0).await;
                }

                let (partial, mut result) = (Partial { input, values }, 0..run.len());
                match kind {
                    CollectiveKind::Allreduce => self.allreduce(how, partial).await?,
                    CollectiveKind::Reduce => self.reduce(root, how, partial).await?,
                    CollectiveKind::ReduceScatter => {
                        result = me * (len / size)..(me + 1) * (len / size);
                        self.reduce_scatter(how, partial).await?;
                    }
                    _ => self.scan(kind, len, how, partial).await?,
                }
                if has_result && !is_direct {
                    let at = if data.is_some() { start } else { start + result.start };
                    copy(&stage[..], result, &mut *into, at).await;
                }
            }
            Ok(())
        })
    }
}
