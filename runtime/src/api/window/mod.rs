//! Windows: memory that other ranks read and change without its owner taking part.

mod atomics;
mod batch;
mod counters;
mod frozen;
mod lock;
mod pages;
mod region;
mod shared_batch;
mod target;

use std::marker::PhantomData;
use std::sync::Arc;

use telpher_datatype::{Plain, Signature};

pub use self::batch::{Batch, Fetched, Ticket};
pub use self::counters::{Counters, CountersTarget};
pub use self::frozen::FrozenWindow;
pub use self::lock::WindowGuard;
pub use self::region::{Region, RegionHandle, RemoteRegion};
pub use self::shared_batch::SharedBatch;
pub use self::target::{Place, Target};
use super::{Communicator, TagPattern, impl_debug};
use crate::collectives::window::WindowState;
use crate::memory::Rights;
use crate::ops::rma::PartView;
use crate::{Error, Result, Status, Values, ValuesMut};

/// Memory on every rank that the others write and read without its owner taking part, from [`Communicator::window`].
///
/// Offsets count values of `T`. A put or get that overlaps another access at the same time may leave
/// or see any mixture of their bytes, so order such accesses with a [fence](Self::fence), a
/// [lock](Target::lock) or a message. [Accumulates](Target::accumulate) and atomics need no such care.
///
/// Clones are cheap. A rank's part lives until every rank has dropped the window, or its owner
/// closes, so no access can reach a part that has been freed.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// let ranks = telpher::in_process(2)?;
/// let (zero, one) = tokio::try_join!(ranks[0].window::<f64>(0), ranks[1].window::<f64>(100))?;
///
/// zero.on(1)?.put(10, &[1.5, 2.5]).await?;
/// zero.on(1)?.fetch_add(11, 1.0).await?;
///
/// let mut values = [0.0; 3];
/// one.read(9, &mut values)?;
/// assert_eq!(values, [0.0, 1.5, 3.5]);
/// # Ok(()) }
/// ```
pub struct Window<T> {
    state: Arc<WindowState>,
    /// The byte of every part at which offset 0 lies. It is aligned for `T`.
    base: usize,
    element: PhantomData<T>,
}

impl Communicator {
    /// Makes a [`Window`] together with every other rank. This rank's part has `len` zeroed values,
    /// and the parts may differ in length.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<f64>(if world.rank() == 0 { 100 } else { 0 }).await?;
    /// assert_eq!(window.on(0)?.len(), 100);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::System`] if this rank cannot allocate the memory, and [`Error::Collective`] if another rank
    /// cannot, or names another type. Otherwise as [`barrier`](Self::barrier).
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`barrier`](Self::barrier). Dropping it frees this rank's part, once every rank that got
    /// the window has dropped its handles.
    pub async fn window<T: Plain>(&self, len: usize) -> Result<Window<T>> {
        Window::create(self, len, Rights::ReadWrite).await
    }
}

impl<T: Plain> Window<T> {
    async fn create(world: &Communicator, len: usize, rights: Rights) -> Result<Self> {
        let element = (size_of::<T>(), Signature::of::<T>());
        let state = WindowState::create(&world.comm, len, element, rights).await?;
        Ok(Self { state: Arc::new(state), base: 0, element: PhantomData })
    }

    /// The part that `rank` holds, which may be this rank.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] if there is no such rank, and [`Error::WindowLent`] after a
    /// [`lend`](Self::lend) that did not finish.
    #[inline]
    pub fn on(&self, rank: usize) -> Result<Target<'_, T>> {
        match self.view_of(rank) {
            Some(view) => Ok(Target(view)),
            None if self.state.is_lent => Err(Error::WindowLent),
            None => Err(Error::NoSuchRank { rank, size: self.state.parts.len() }),
        }
    }

    #[inline(always)]
    pub(crate) fn view_of(&self, rank: usize) -> Option<PartView<'_, T>> {
        let part = self.state.parts.get(rank)?.as_ref().filter(|_| !self.state.is_lent)?;
        Some(PartView::new(&self.state.comm.shared, part, self.base))
    }

    /// The number of values in this rank's part.
    pub fn len(&self) -> usize {
        self.local().len()
    }

    /// Whether this rank's part has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies values out of this rank's part, as a [`get`](Target::get) that needs no awaiting.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u32>(4).await?;
    /// window.write(1, &[5, 6])?;
    /// let mut values = [0u32; 4];
    /// window.read(0, &mut values)?;
    /// assert_eq!(values, [0, 5, 6, 0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Target::get`], but it still works after the rank has closed.
    #[inline]
    pub fn read<'a>(&self, at: impl Place, into: impl ValuesMut<'a, T>) -> Result<()> {
        self.local().read_local(at, into.into())
    }

    /// Copies values into this rank's part, as a [`put`](Target::put) that needs no awaiting.
    ///
    /// # Errors
    /// As [`Target::put`], but it still works after the rank has closed.
    #[inline]
    pub fn write<'a>(&self, at: impl Place, data: impl Values<'a, T>) -> Result<()> {
        self.local().write_local(at, data.into())
    }

    /// Waits for a [`put_notify`](Target::put_notify) with `tag` from any rank. Its data is then in
    /// this rank's part. The status has the rank and the tag, and no length.
    ///
    /// Notifications match as messages do, but only within their window.
    ///
    /// # Errors
    /// As [`Communicator::recv`] when ranks have gone.
    ///
    /// # Cancel safety
    /// Dropping the future loses no notification.
    pub fn notified(&self, tag: impl TagPattern) -> impl Future<Output = Result<Status>> + Send {
        let PartView { shared, part, .. } = self.local();
        shared.notified(part.id, None, tag.tags())
    }

    /// As [`notified`](Self::notified), from `rank` alone.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or as [`Peer::recv`](crate::Peer::recv) when that rank has gone.
    ///
    /// # Cancel safety
    /// Dropping the future loses no notification.
    pub fn notified_by(
        &self,
        rank: usize,
        tag: impl TagPattern,
    ) -> impl Future<Output = Result<Status>> + Send {
        let (source, tag) = (self.state.comm.member(rank), tag.tags());
        let PartView { shared, part, .. } = self.local();
        async move { shared.notified(part.id, Some(source?.peer), tag).await }
    }

    /// Waits until every rank has entered the fence, and until the operations that they had dropped or
    /// forgotten, and all that their unfinished batches had accepted, will have no further effect. An
    /// operation that is still being awaited is not covered.
    ///
    /// It is a collective of the window's communicator. An operation that has completed needs no
    /// fence to be visible; the fence is how the other ranks know that it has.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u64>(1).await?;
    /// window.on((world.rank() + 1) % world.size())?.put(0, &[7]).await?;
    /// window.fence().await?;
    ///
    /// let mut from_the_left = [0u64];
    /// window.read(0, &mut from_the_left)?;
    /// assert_eq!(from_the_left, [7]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`Communicator::barrier`], and [`Error::Collective`] if a rank is in another collective or
    /// another window's fence. The communicator's later collectives then fail too.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`Communicator::barrier`].
    pub fn fence(&self) -> impl Future<Output = Result<()>> + Send {
        self.state.fence()
    }

    /// Lends this rank's part to `work` as a slice, while every other rank does the same with its own.
    ///
    /// It is a [fence](Self::fence), the work, and a second fence. No access can start in between, because
    /// each rank must call it on its only handle: with no clone, view or batch of the window alive.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let mut window = world.window::<f64>(1000).await?;
    /// window.lend(|values| values.fill(0.5)).await?;
    /// assert_eq!(window.lend(|values| values.iter().sum::<f64>()).await?, 500.0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::WindowInUse`] on every rank if any rank has another handle, and then the window works as
    /// before. Otherwise as [`fence`](Self::fence).
    ///
    /// # Cancel safety
    /// Not cancel safe. If it is dropped midway or fails, a rank may still have its slice, so
    /// [`on`](Self::on) fails with [`Error::WindowLent`] from then on.
    pub async fn lend<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        WindowState::lend(&mut self.state, self.base, work).await
    }

    #[inline]
    fn local(&self) -> PartView<'_, T> {
        self.state.local(self.base)
    }
}

impl Window<u8> {
    /// The same window as values of `U`, whose offset 0 is at byte `offset` of every part. That is
    /// how one window holds several types. A view reaches to the last whole value of each part, and
    /// shares the window's locks and notifications.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let bytes = world.window::<u8>(8 + 4 * 100).await?;
    /// let (count, values) = (bytes.view::<u64>(0)?, bytes.view::<f32>(8)?);
    ///
    /// let free = count.on(0)?.fetch_add(0, 1).await?;
    /// values.on(0)?.put(free as usize, &[0.5]).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Misaligned`] unless `offset` is a multiple of the alignment of `U`.
    pub fn view<U: Plain>(&self, offset: usize) -> Result<Window<U>> {
        let base = self.base.saturating_add(offset);
        if !base.is_multiple_of(align_of::<U>()) {
            return Err(Error::Misaligned { alignment: align_of::<U>() });
        }
        Ok(Window { state: self.state.clone(), base, element: PhantomData })
    }
}

impl<T> Clone for Window<T> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), ..*self }
    }
}

impl_debug!([T: Plain] Window<T>, |window| Window { len: window.len(), .. });
