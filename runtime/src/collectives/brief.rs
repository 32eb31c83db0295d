//! Broadcast, allgather and alltoall on short slices.
//!
//! Handling views and checking blocks would take a third of their time. So the caller's code, where most of that is known
//! when it is compiled, picks out the calls that have valid arguments and contiguous bytes. Those send the same messages as
//! the general algorithms, so each rank chooses for itself.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project::pin_project;
use telpher_datatype::{Element, Signature, ViewMut, packed_size};

use super::allgather::edges;
use super::alltoall::FEW_RANKS;
use super::{Blocks, Buffers, Collective, Comm, Partition, Tree};
use crate::driver::Outline;
use crate::protocol::{CollectiveArgs, CollectiveKind};
use crate::{Error, Result};

/// The longest buffer that goes this way.
const MAX_LEN: usize = 4 << 10;

/// It fits a register. A whole error would be copied through the stack, even on success.
type BriefResult = Result<(), Box<Error>>;

#[pin_project(project = Projected)]
enum Path<B, G> {
    Brief(#[pin] B),
    General(#[pin] G),
}

impl<B: Future<Output = BriefResult>, G: Future<Output = Result<()>>> Future for Path<B, G> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self.project() {
            Projected::Brief(future) => future.poll(cx).map_err(|error| *error),
            Projected::General(future) => future.poll(cx),
        }
    }
}

#[inline(always)]
fn is_brief(comm: &Comm, values: &mut ViewMut<'_>) -> bool {
    let is_short = values.as_bytes_mut().is_some_and(|bytes| (1..=MAX_LEN).contains(&bytes.len()));
    is_short && comm.state.hosts.is_none()
}

/// The bytes of `data`, if both buffers suit and `into` has a block of `block` bytes for each rank.
#[inline(always)]
fn input<'a, T: Element>(
    comm: &Comm,
    Buffers { data, into }: &mut Buffers<'a>,
    block: impl FnOnce(usize) -> usize,
) -> Option<(&'a [u8], usize)> {
    let data = data.as_ref().filter(|data| data.signature() == into.signature())?.as_bytes()?;
    let block = is_brief(comm, into).then(|| block(data.len()))?;
    let fits = block.checked_mul(comm.size()) == Some(into.len());
    (fits && block.is_multiple_of(packed_size::<T>())).then_some((data, block))
}

#[inline(always)]
fn output(values: ViewMut<'_>) -> (&mut [u8], Signature) {
    let elements = values.signature();
    (values.into_bytes_mut().expect("it is contiguous"), elements)
}

#[inline(always)]
pub(crate) fn broadcast<'a>(
    comm: &'a Comm,
    root: usize,
    mut values: ViewMut<'a>,
) -> impl Future<Output = Result<()>> + Send {
    if root < comm.size() && is_brief(comm, &mut values) {
        let (values, elements) = output(values);
        return Path::Brief(broadcast_bytes(comm, root, values, elements).into_future());
    }
    Path::General(super::broadcast::broadcast(comm, root, values).into_future())
}

#[inline(always)]
pub(crate) fn allgather<'a, T: Element>(
    comm: &'a Comm,
    mut buffers: Buffers<'a>,
) -> impl Future<Output = Result<()>> + Send {
    if let Some((data, _)) = input::<T>(comm, &mut buffers, |len| len) {
        let (into, elements) = output(buffers.into);
        return Path::Brief(allgather_bytes(comm, data, into, elements).into_future());
    }
    Path::General(super::allgather(comm, buffers, Partition::equal::<T>()).into_future())
}

#[inline(always)]
pub(crate) fn alltoall<'a, T: Element>(
    comm: &'a Comm,
    mut buffers: Buffers<'a>,
) -> impl Future<Output = Result<()>> + Send {
    if comm.size() <= FEW_RANKS
        && let Some((data, block)) = input::<T>(comm, &mut buffers, |len| len / comm.size())
        && data.len() == buffers.into.len()
    {
        let (into, elements) = output(buffers.into);
        return Path::Brief(alltoall_bytes(comm, (data, block), into, elements).into_future());
    }
    let partitions = [Partition::equal::<T>(); 2];
    Path::General(
        super::alltoall(comm, CollectiveKind::Alltoall, buffers, partitions).into_future(),
    )
}

impl Collective<'_> {
    #[inline(always)]
    fn start_brief(
        comm: &Comm,
        args: CollectiveArgs,
        elements: Signature,
    ) -> Result<Collective<'_>, Box<Error>> {
        match Collective::start(comm, args) {
            Ok(collective) => Ok(collective.with_elements(elements)),
            Err(broken) => Err(Box::new(broken.into())),
        }
    }

    #[cold]
    fn fail_brief(&self, error: Error) -> Box<Error> {
        Box::new(self.fail(error))
    }
}

#[inline(never)]
fn broadcast_bytes(
    comm: &Comm,
    root: usize,
    values: &mut [u8],
    elements: Signature,
) -> Outline<impl Sized, impl Future<Output = BriefResult>> {
    Outline::new(move || async move {
        let args = CollectiveArgs { root, len: values.len(), ..CollectiveKind::Broadcast.into() };
        let mut collective = Collective::start_brief(comm, args, elements)?;
        for (holder, given) in Tree::splits(collective.everyone(), root) {
            if given.start == comm.rank() {
                if let Some(rest) = collective.start_receive(holder, values) {
                    rest.await.map_err(|error| collective.fail_brief(error))?;
                }
            } else if holder == comm.rank()
                && let Some(rest) = collective.start_send(given.start, values)
            {
                rest.await.map_err(|error| collective.fail_brief(error))?;
            }
        }
        collective.succeed();
        Ok(())
    })
}

#[inline(never)]
fn allgather_bytes(
    comm: &Comm,
    data: &[u8],
    into: &mut [u8],
    elements: Signature,
) -> Outline<impl Sized, impl Future<Output = BriefResult>> {
    Outline::new(move || async move {
        let args = CollectiveArgs { len: into.len(), ..CollectiveKind::Allgather.into() };
        let mut collective = Collective::start_brief(comm, args, elements)?;
        into[comm.rank() * data.len()..][..data.len()].copy_from_slice(data);
        for distances in collective.everyone().halvings().rev() {
            let step =
                || edges(collective.everyone(), &Blocks::Equal(data.len()), distances.clone());
            let (to, from, runs) = {
                let [to, from] = step();
                (to.0, from.0, to.1.as_one_run().zip(from.1.as_one_run()))
            };
            if let Some(Ok([ours, theirs])) = runs.map(|runs| into.get_disjoint_mut(runs.into())) {
                if let Some(rest) = collective.start_sendrecv((to, ours), (from, theirs)) {
                    rest.await.map_err(|error| collective.fail_brief(error))?;
                }
            } else {
                let [to, from] = step().map(Some);
                let exchange = collective.exchange(&mut *into, to, from);
                exchange.await.map_err(|error| collective.fail_brief(error))?;
            }
        }
        collective.succeed();
        Ok(())
    })
}

#[inline(never)]
fn alltoall_bytes(
    comm: &Comm,
    (data, len): (&[u8], usize),
    into: &mut [u8],
    elements: Signature,
) -> Outline<impl Sized, impl Future<Output = BriefResult>> {
    Outline::new(move || async move {
        let mut collective =
            Collective::start_brief(comm, CollectiveKind::Alltoall.into(), elements)?;
        let (block, mut is_sent) = (|rank| rank * len..(rank + 1) * len, [false; FEW_RANKS]);
        for to in (2..comm.size()).map(|distance| collective.everyone().after(distance)) {
            is_sent[to] = collective.try_send(to, data, block(to));
        }
        into[block(comm.rank())].copy_from_slice(&data[block(comm.rank())]);
        for distance in 1..comm.size() {
            let (to, from) =
                (collective.everyone().after(distance), collective.everyone().before(distance));
            let theirs = &mut into[block(from)];
            if is_sent[to] {
                if let Some(rest) = collective.start_receive(from, theirs) {
                    rest.await.map_err(|error| collective.fail_brief(error))?;
                }
            } else if let Some(rest) =
                collective.start_sendrecv((to, &data[block(to)]), (from, theirs))
            {
                rest.await.map_err(|error| collective.fail_brief(error))?;
            }
        }
        collective.succeed();
        Ok(())
    })
}
