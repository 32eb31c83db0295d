//! The entry to all reductions: it checks their buffers, and hands the algorithms contiguous chunks.

use telpher_datatype::{Plain, Scalar, Signature, View, fits};

use super::broadcast::CHAIN_SEGMENT;
use super::reduce::SHORT;
use super::{
    Blocks, Buffers, Collective, Combiner, Comm, Fold, PartialResult, Partition, RankOrder, copy,
    digest,
};
use crate::Result;
use crate::driver::Boxed;
use crate::protocol::{CollectiveArgs, CollectiveKind};

/// Long vectors are reduced a chunk at a time, which bounds the working memory and keeps it cached. A chunk
/// has this much for each rank, within the bounds below.
const CHUNK_PER_RANK: usize = 256 << 10;
const MIN_CHUNK: usize = 1 << 20;
const MAX_CHUNK: usize = 16 << 20;

#[inline]
pub(crate) async fn reduction<T: Plain>(
    comm: &Comm,
    kind: CollectiveKind,
    root: usize,
    op: impl Fold<T>,
    mut buffers: Buffers<'_>,
) -> Result<()> {
    let len = buffers.data.as_ref().map_or(buffers.into.len(), View::len);
    let args = CollectiveArgs { kind, op: op.op(), root, len };
    let collective = Collective::start(comm, args)?.with_elements(Signature::of::<T>());
    let fold = &|into: &mut [u8], other: &[u8], side| op.fold(into, other, side);
    let fail = |error| collective.fail(error);
    let combiner =
        Combiner { unit: size_of::<T>().max(1), kernel: op.kernel().map_err(fail)?, fold };
    let block = collective.result_len::<T>(args).map_err(fail)?;
    collective.check_values::<T>(args, &buffers, block).map_err(fail)?;
    // The commonest case is kept apart from the large futures of the others. Only this case is compiled in users'
    // crates, since an `Outline` would add a tenth to its time.
    if kind == CollectiveKind::Allreduce
        && len <= SHORT
        && collective.hosts(RankOrder::Any).is_none()
        && buffers.data.as_ref().is_none_or(|data| data.as_bytes().is_some())
        && let Some(result) = buffers.into.as_bytes_mut()
    {
        buffers.data.as_ref().inspect(|data| data.pack(0, result));
        let everyone = collective.everyone();
        collective.allreduce_by_doubling(everyone, &combiner, result).await.map_err(fail)?;
    } else {
        let blocks = Blocks::Equal(block);
        collective.reduce_in_chunks(args, &combiner, &mut buffers, blocks).await.map_err(fail)?;
    }
    collective.finish(Ok(()))
}

/// On a rank that gets no result, it returns the input.
#[inline]
pub(crate) async fn reduce_one<T: Scalar>(
    comm: &Comm,
    kind: CollectiveKind,
    root: usize,
    op: impl Fold<T::Plain>,
    value: T,
) -> Result<T> {
    let mut values = match value.to_plain(op.op()) {
        Ok(value) => [value],
        Err(error) => return Collective::start(comm, kind)?.finish(Err(error.into())),
    };
    reduction(comm, kind, root, op, Buffers { data: None, into: (&mut values).into() }).await?;
    Ok(T::from_plain(values[0]))
}

pub(crate) async fn reduce_scatter_varying<T: Plain>(
    comm: &Comm,
    op: impl Fold<T>,
    mut buffers: Buffers<'_>,
    counts: &[usize],
) -> Result<()> {
    let (partition, kind) = (Partition::counts::<T>(counts), CollectiveKind::ReduceScatterVarying);
    let tagged = CollectiveArgs { kind, op: op.op(), root: 0, len: digest(partition.lengths()) };
    let collective = Collective::start(comm, tagged)?.with_elements(Signature::of::<T>());
    let result = async {
        let fold = &|into: &mut [u8], other: &[u8], side| op.fold(into, other, side);
        let combiner = Combiner { unit: size_of::<T>().max(1), kernel: op.kernel()?, fold };
        let size = comm.size();
        let blocks =
            collective.split_input(("data", &buffers.input()), partition, size)?.packed(size);
        let len = blocks.start(size);
        let args = CollectiveArgs { kind: CollectiveKind::ReduceScatter, len, ..tagged };
        collective.check_values::<T>(args, &buffers, blocks.get(comm.rank()).len())?;
        collective.reduce_in_chunks(args, &combiner, &mut buffers, blocks).await
    };
    let result = result.await;
    collective.finish(result)
}

impl Collective<'_> {
    /// Whether this rank's `into` gets a result.
    #[inline]
    fn has_result(&self, CollectiveArgs { kind, root, .. }: CollectiveArgs) -> bool {
        match kind {
            CollectiveKind::Reduce => self.comm.rank() == root,
            CollectiveKind::ExclusiveScan => self.comm.rank() != 0,
            _ => true,
        }
    }

    /// The length of a rank's result, where all ranks' are equal.
    #[inline]
    fn result_len<T: Plain>(
        &self,
        CollectiveArgs { kind, len, .. }: CollectiveArgs,
    ) -> Result<usize> {
        let parts = if kind == CollectiveKind::ReduceScatter { self.comm.size() } else { 1 };
        self.require(parts == 1 || len.is_multiple_of(parts * size_of::<T>()), || {
            format!("{} values do not divide among {parts} ranks", len / size_of::<T>().max(1))
        })?;
        Ok(len / parts)
    }

    /// `result` is the length of this rank's result.
    #[inline]
    fn check_values<T: Plain>(
        &self,
        args: CollectiveArgs,
        Buffers { data, into }: &Buffers<'_>,
        result: usize,
    ) -> Result<()> {
        let check = |name, signature, len| {
            self.require(fits::<T>(signature, len), || {
                let values = std::any::type_name::<T>();
                format!(
                    "`{name}` holds {len} bytes of {signature}, and not whole values of `{values}`"
                )
            })
        };
        self.comm.member(args.root)?;
        let Some(data) = data else { return check("into", into.signature(), args.len) };
        check("data", data.signature(), args.len)?;
        if !self.has_result(args) {
            return Ok(());
        }
        check("into", into.signature(), into.len())?;
        self.require(into.len() == result, || {
            format!("the result has {result} bytes, and `into` has {}", into.len())
        })
    }

    /// Only a reduce-scatter uses `blocks`.
    fn reduce_in_chunks<'a>(
        &'a self,
        args: CollectiveArgs,
        combiner: &'a Combiner<'_>,
        Buffers { data, into }: &'a mut Buffers<'_>,
        blocks: Blocks,
    ) -> Boxed<'a, Result<()>> {
        Box::pin(async move {
            let CollectiveArgs { kind, root, len, .. } = args;
            let (me, size, has_result) =
                (self.comm.rank(), self.comm.size(), self.has_result(args));
            let chunk = match kind {
                CollectiveKind::ReduceScatter => len.max(1),
                CollectiveKind::Scan | CollectiveKind::ExclusiveScan => CHAIN_SEGMENT,
                _ => (size * CHUNK_PER_RANK).clamp(MIN_CHUNK, MAX_CHUNK),
            };
            let chunk = chunk.next_multiple_of(combiner.unit);
            let is_direct = has_result && into.len() == len && into.as_bytes_mut().is_some();
            let mut staging = self.scratch(if is_direct { 0 } else { chunk.min(len) })?;

            for start in (0..len.max(1)).step_by(chunk) {
                let run = start..len.min(start + chunk);
                let input = data.as_ref().and_then(View::as_bytes).map(|bytes| &bytes[run.clone()]);
                if data.is_none() && !is_direct {
                    copy(&*into, run.clone(), &mut staging[..], 0).await;
                }
                let values = match into.as_bytes_mut().filter(|_| is_direct) {
                    Some(bytes) => &mut bytes[run.clone()],
                    None => &mut staging[..run.len()],
                };
                if let (Some(data), None) = (&*data, input) {
                    copy(data, run.clone(), &mut *values, 0).await;
                }

                let partial = PartialResult { combiner, input, values };
                let mut result = 0..run.len();
                match kind {
                    CollectiveKind::Allreduce => self.allreduce(partial).await?,
                    CollectiveKind::Reduce => self.reduce(root, partial).await?,
                    CollectiveKind::ReduceScatter => {
                        result = blocks.get(me);
                        self.reduce_scatter(partial, &blocks).await?;
                    }
                    _ => self.scan(kind, len, partial).await?,
                }
                if has_result && !is_direct {
                    let at = if data.is_some() { start } else { start + result.start };
                    copy(&staging[..], result, &mut *into, at).await;
                }
            }
            Ok(())
        })
    }
}
