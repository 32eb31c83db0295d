//! Halo plans: the same sends and receives on one array, step after step.

use telpher_datatype::{Datatype, Element, Op, Reducible, Reduction};

use super::{Communicator, impl_debug};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::collectives::halo::{HaloExchange, HaloState};
use crate::driver::OpFuture;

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
pub struct HaloPlan(pub(super) HaloState);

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
        async move { HaloState::plan(&self.comm, sends, receives).await.map(HaloPlan) }
    }
}

impl HaloPlan {
    /// Copies what is to be sent out of `array`, and starts every send and receive. It does not wait.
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
    /// [`Error::CollectiveAbandoned`] if an earlier exchange was dropped or forgotten, and that exchange's error if it
    /// failed.
    pub fn start<T: Element>(&mut self, array: &[T]) -> Result<Halo<'_>> {
        self.0.start(array, None).map(Halo)
    }

    /// [`start`](Self::start) and [`finish`](Halo::finish), with nothing in between.
    ///
    /// # Errors
    /// As [`start`](Self::start) and [`finish`](Halo::finish).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`finish`](Halo::finish).
    pub async fn exchange<T: Element>(&mut self, array: &mut [T]) -> Result<()> {
        self.start(array)?.finish(array).await
    }

    /// As [`start`](Self::start), in reverse. It sends the parts that an exchange receives, and [`finish`](Halo::finish)
    /// combines what arrives into the parts that an exchange sends. So what was deposited in ghost cells is added to the
    /// cells that they stand for. The ghost cells keep their values.
    ///
    /// Messages are combined in the order of the plan, so the result does not depend on timing.
    ///
    /// # Errors
    /// As [`start`](Self::start), and [`Error::Datatype`] if `op` makes no sense on `T`. `finish` gives that error if one
    /// layout has the same value twice.
    #[doc(alias = "reverse")]
    pub fn start_accumulate<T: Reducible>(&mut self, op: Op, array: &[T]) -> Result<Halo<'_>> {
        self.0.start(array, Some(Reduction::of::<T>(op)?)).map(Halo)
    }

    /// [`start_accumulate`](Self::start_accumulate) and [`finish`](Halo::finish), with nothing in between.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let ring = world.grid([0], [true]).await?;
    /// let mut plan = ring.ghost_plan::<u32>([3], 1, telpher::Stencil::Star).await?;
    ///
    /// let mut charge = [10u32, 1, 2, 3, 20];
    /// plan.accumulate(telpher::datatype::Op::Sum, &mut charge).await?;
    /// assert_eq!(charge[1..4], [21, 2, 13]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`start_accumulate`](Self::start_accumulate) and [`finish`](Halo::finish).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`finish`](Halo::finish).
    pub async fn accumulate<T: Reducible>(&mut self, op: Op, array: &mut [T]) -> Result<()> {
        self.start_accumulate(op, array)?.finish(array).await
    }
}

/// An exchange that is under way, from [`HaloPlan::start`].
#[must_use = "dropping an exchange unfinished breaks its plan"]
pub struct Halo<'a>(OpFuture<'a, HaloExchange<'a>>);

impl Halo<'_> {
    /// Waits for the messages, and copies those that were received into `array`.
    ///
    /// # Errors
    /// [`Error::Datatype`] if a layout does not fit `array`. Otherwise as [`Communicator::barrier`].
    ///
    /// # Cancel safety
    /// Not cancel safe. Once an exchange is dropped unfinished, or fails, the plan's later ones fail on every rank.
    pub async fn finish<T: Element>(mut self, array: &mut [T]) -> Result<()> {
        HaloExchange::finish(&mut self.0, array).await
    }
}

impl_debug!([] HaloPlan, |plan| HaloPlan { messages: plan.0.messages.len(), .. });

impl_debug!([] Halo<'_>, |halo| Halo { pending: halo.0.operation.pending, .. });
