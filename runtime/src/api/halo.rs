//! Halo plans: the same sends and receives on one array, step after step.
//!
//! A plan has a communicator of its own, and each exchange is a collective of that, though only neighbours
//! hear from each other. So its messages need no tags, and a rank that gives up fails those that wait for it.

use std::fmt;

use telpher_datatype::{Datatype, Element, View, ViewMut, zeroed_vec};

use super::Communicator;
use super::collectives::{Blocks, Collective, copy, digest};
use crate::driver::{Boxed, Driven, Operation, outline_operations};
use crate::memory::Owned;
use crate::protocol::{
    CollectiveKind, CollectiveTag, Core, OpId, ReceiveKind, Recipient, Waiter, WaiterId,
};
use crate::{Error, Result};

/// A longer message has a pool buffer, which its receiver reads without waiting for the sender's help.
const SHORT: usize = 8 << 10;

/// Sends and receives on one array that are prepared once, from [`Communicator::halo_plan`] or
/// [`Grid::ghost_plan`](crate::Grid::ghost_plan).
///
/// It has buffers of its own, so the array is free while the messages travel, and a step allocates nothing.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// # let (update_interior, update_rim) = (|_: &mut [f64]| (), |_: &mut [f64]| ());
/// let grid = world.grid([0, 0], [true, true]).await?;
/// let mut plan = grid.ghost_plan::<f64>([100, 100], 1, telpher::Stencil::Star).await?;
/// let mut cells = vec![0.0; 102 * 102];
///
/// for _ in 0..10 {
///     let halo = plan.start(&cells)?;
///     update_interior(&mut cells);
///     halo.finish(&mut cells).await?;
///     update_rim(&mut cells);
/// }
/// # Ok(()) }
/// ```
pub struct HaloPlan {
    communicator: Communicator,
    /// Receives first, so that they are posted first.
    transfers: Vec<Transfer>,
}

/// One message. If it is from this rank to itself, it only waits in the buffer.
struct Transfer {
    rank: usize,
    sent: Option<Datatype>,
    received: Option<Datatype>,
    /// The core has it while the message travels.
    buffer: Option<Owned>,
    key: Option<OpId>,
}

impl Communicator {
    /// Prepares to send and receive these parts of an array, each to or from a rank. It is a collective.
    ///
    /// Between two ranks, the first send fills the first receive, and so on. For the ghost cells of a
    /// Cartesian block, [`Grid::ghost_plan`](crate::Grid::ghost_plan) works the layouts out.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// use telpher::datatype::Datatype;
    ///
    /// let (next, last) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
    /// let shared = Datatype::of::<f64>().indexed_block(1, &[0, 2])?;
    /// let ghosts = Datatype::of::<f64>().indexed_block(2, &[3])?;
    /// let mut plan = world.halo_plan([(next, shared)], [(last, ghosts)]).await?;
    ///
    /// let mut nodes = [1.0, 2.0, 3.0, 0.0, 0.0];
    /// plan.exchange(&mut nodes).await?;
    /// assert_eq!(nodes[3..], [1.0, 3.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier). [`Error::Collective`] on every rank if the sends of one do not have the
    /// lengths and elements of another's receives, and then later collectives still work.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier).
    pub fn halo_plan(
        &self,
        sends: impl IntoIterator<Item = (usize, Datatype)>,
        receives: impl IntoIterator<Item = (usize, Datatype)>,
    ) -> impl Future<Output = Result<HaloPlan>> + Send {
        let (sends, receives) = (sends.into_iter().collect(), receives.into_iter().collect());
        async move {
            let collective = Collective::start(self, CollectiveKind::HaloPlan)?;
            let result = collective.plan_halo(sends, receives).await;
            collective.finish(result)?
        }
    }
}

impl Collective<'_> {
    /// The inner error is one that all ranks have come to together.
    pub(super) fn plan_halo(
        &self,
        sends: Vec<(usize, Datatype)>,
        receives: Vec<(usize, Datatype)>,
    ) -> Boxed<'_, Result<Result<HaloPlan>>> {
        Box::pin(async move {
            if let Some(error) = self.find_misfit(&sends, &receives).await? {
                return Ok(Err(error));
            }
            let me = self.world.rank();
            let (own, sends): (Vec<_>, Vec<_>) =
                sends.into_iter().partition(|(rank, _)| *rank == me);
            let mut own = own.into_iter().map(|(_, layout)| layout);
            let mut transfers = Vec::new();
            for (rank, layout) in receives {
                let sent = if rank == me { own.next() } else { None };
                let buffer = Some(self.buffer(rank, layout.size())?);
                transfers.push(Transfer { rank, sent, received: Some(layout), buffer, key: None });
            }
            for (rank, layout) in sends {
                let buffer = Some(self.buffer(rank, layout.size())?);
                transfers.push(Transfer {
                    rank,
                    sent: Some(layout),
                    received: None,
                    buffer,
                    key: None,
                });
            }
            Ok(Ok(HaloPlan { communicator: self.dup().await?, transfers }))
        })
    }

    /// Has each rank compare what every other means to send it with what it means to receive.
    async fn find_misfit(
        &self,
        sends: &[(usize, Datatype)],
        receives: &[(usize, Datatype)],
    ) -> Result<Option<Error>> {
        let size = self.world.size();
        let summarise = |messages: &[(usize, Datatype)]| {
            let mut digests = vec![0; size];
            for &(rank, ref layout) in messages {
                self.world.member(rank)?;
                let elements = if layout.size() == 0 { 0 } else { layout.signature().to_bits() };
                digests[rank] = digest([digests[rank], layout.size(), elements as usize]);
            }
            Ok::<_, Error>(digests)
        };
        let (sent, expected, mut offered) =
            (summarise(sends)?, summarise(receives)?, vec![0usize; size]);
        let blocks = Blocks::equal(size, size_of::<usize>());
        self.alltoall((&View::from(&sent), blocks), (&mut ViewMut::from(&mut offered), blocks))
            .await?;

        let sender = (0..size).find(|&rank| offered[rank] != expected[rank]);
        let receiver = self.agree(0, sender.is_none()).await?;
        Ok(match sender {
            Some(rank) => Some(
                self.disagreement(rank, "plans to send what this rank does not plan to receive"),
            ),
            None => receiver.map(|rank| Error::Collective {
                rank,
                cause: "plans to receive what another does not plan to send".into(),
            }),
        })
    }

    fn buffer(&self, rank: usize, len: usize) -> Result<Owned> {
        // The pool can fail where the heap does not, if locked memory is short.
        let is_pooled = len > SHORT && rank != self.world.rank();
        if let Some(Ok(buffer)) = is_pooled.then(|| self.world.buffer::<u8>(len)) {
            return Ok(Owned::new(buffer));
        }
        zeroed_vec::<u8>(len).map(Owned::new).ok_or_else(|| {
            Error::system(
                format!("allocate {len} bytes for a halo"),
                std::io::ErrorKind::OutOfMemory,
            )
        })
    }
}

impl HaloPlan {
    /// Copies what is to be sent out of `array`, and starts every send and receive. It waits for nobody.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let ring = world.grid([world.size()], [true]).await?;
    /// let mut plan = ring.ghost_plan::<u8>([3], 1, telpher::Stencil::Box).await?;
    /// let mut cells = [0u8, 1, 2, 3, 0];
    /// let halo = plan.start(&cells)?;
    /// cells[2] = 9; // work on the interior
    /// halo.finish(&mut cells).await?;
    /// assert_eq!(cells, [3, 1, 9, 3, 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Datatype`] if a layout does not fit `array`, and then nothing has started.
    /// [`Error::CollectiveAbandoned`], or its own error, if an earlier exchange was dropped, was forgotten or failed.
    pub fn start<T: Element>(&mut self, array: &[T]) -> Result<Halo<'_>> {
        for Transfer { sent, received, buffer, .. } in &mut self.transfers {
            received.as_ref().map(|layout| layout.view(array)).transpose()?;
            if let (Some(layout), Some(buffer)) = (sent, buffer) {
                layout.view(array)?.pack(0, buffer.bytes_mut());
            }
        }
        self.post()
    }

    /// Starts the sends, whose buffers are packed, and the receives.
    fn post(&mut self) -> Result<Halo<'_>> {
        let Self { communicator, transfers } = self;
        let mut collective = Collective::start(communicator, CollectiveKind::Halo)?;
        if !collective.is_alone {
            // The last was forgotten, and still has the buffers. Neighbours may be waiting in that one.
            collective.stamp = CollectiveTag::numbered(collective.serial() - 1);
            let rank = communicator.shared.me.index();
            return collective.finish(Err(Error::CollectiveAbandoned { rank }));
        }
        let endpoint = &communicator.shared.endpoint;
        let travel = endpoint.with(|core| Travel::post(core, collective, transfers));
        let waiter = travel.waiter;
        Ok(Halo(Driven::resume(endpoint, travel, waiter)))
    }

    /// [`start`](Self::start) and [`finish`](Halo::finish), with nothing in between.
    ///
    /// # Errors
    /// As those two.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`finish`](Halo::finish).
    pub async fn exchange<T: Element>(&mut self, array: &mut [T]) -> Result<()> {
        self.start(array)?.finish(array).await
    }
}

/// An exchange that is under way, from [`HaloPlan::start`].
#[must_use = "dropping an exchange unfinished breaks its plan"]
pub struct Halo<'a>(Driven<'a, Travel<'a>>);

impl Halo<'_> {
    /// Waits for the messages, and copies those that were received into `array`.
    ///
    /// # Errors
    /// [`Error::Datatype`] if a layout does not fit `array`. Otherwise as [`Communicator::barrier`].
    ///
    /// # Cancel safety
    /// Not cancel safe. Once an exchange is dropped unfinished, or fails, the plan's later ones fail on every
    /// rank.
    pub async fn finish<T: Element>(mut self, array: &mut [T]) -> Result<()> {
        let mut result = (&mut self.0).await;
        let Travel { collective, transfers, .. } = &mut self.0.operation;
        for Transfer { received, buffer, .. } in transfers.iter() {
            if let (Ok(()), Some(layout), Some(buffer)) = (&result, received, buffer) {
                match layout.view_mut(array) {
                    Ok(ghosts) => copy(buffer.bytes(), 0..layout.size(), ghosts, 0).await,
                    Err(error) => result = Err(error.into()),
                }
            }
        }
        collective.note(&result);
        result
    }
}

/// The messages of one exchange.
struct Travel<'a> {
    collective: Collective<'a>,
    transfers: &'a mut [Transfer],
    waiter: WaiterId,
    pending: usize,
}

impl<'a> Travel<'a> {
    fn post(core: &mut Core, collective: Collective<'a>, transfers: &'a mut [Transfer]) -> Self {
        collective.enter(core);
        let (waiter, mut pending) = (core.waiters.add_set(), 0);
        for (member, transfer) in (0..).zip(transfers.iter_mut()) {
            let (rank, owner) = (transfer.rank, Waiter { waiter, member });
            let is_own = rank == collective.world.rank();
            let Some(buffer) = transfer.buffer.take_if(|_| !is_own) else { continue };
            let parcel = collective.parcel(rank, buffer.bytes().len());
            if transfer.received.is_some() {
                let pattern = collective.pattern(rank);
                transfer.key =
                    Some(core.post_receive(pattern, ReceiveKind::Receive, Some(buffer), owner));
            } else if core.try_send(&parcel, &buffer) {
                transfer.buffer = Some(buffer);
            } else {
                let key = core.post_send(parcel, &buffer, owner);
                core.adopt(key, buffer);
                transfer.key = Some(key);
            }
            pending += usize::from(transfer.key.is_some());
        }
        Self { collective, transfers, waiter, pending }
    }

    fn advance(&mut self, core: &mut Core) -> Result<()> {
        while core.has_fuel()
            && let Some(member) = core.waiters.next_news(self.waiter)
        {
            let transfer = &mut self.transfers[member as usize];
            let ended = transfer.key.and_then(|key| match transfer.received {
                Some(_) => {
                    core.step_owned_receive(key).map(|(r, buffer)| (r.map(drop), Some(buffer)))
                }
                None => core.step_owned_send(key),
            });
            if let Some((result, buffer)) = ended {
                (transfer.key, transfer.buffer) = (None, buffer);
                self.pending -= 1;
                result?;
            }
        }
        Ok(())
    }
}

impl Recipient for Travel<'_> {}

outline_operations!(Travel<'_>);

impl Operation for Travel<'_> {
    type Output = Result<()>;

    /// It was posted when the exchange started.
    fn post(&mut self, _core: &mut Core, _waiter: WaiterId) {}

    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        let advanced = self.advance(core);
        let is_partner = |rank| self.transfers.iter().any(|transfer| transfer.rank == rank);
        match self.collective.check(core, is_partner).and(advanced) {
            Ok(()) => (self.pending == 0).then_some(Ok(())),
            Err(error) => {
                self.cancel(core);
                Some(Err(error))
            }
        }
    }

    fn cancel(&mut self, core: &mut Core) {
        for transfer in self.transfers.iter_mut().rev() {
            match (transfer.key.take(), &transfer.received) {
                (Some(key), Some(_)) => core.cancel_receive(key),
                (Some(key), None) => core.cancel_send(key),
                (None, _) => {}
            }
        }
    }
}

impl fmt::Debug for HaloPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HaloPlan").field("messages", &self.transfers.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Halo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Halo").field("pending", &self.0.operation.pending).finish_non_exhaustive()
    }
}
