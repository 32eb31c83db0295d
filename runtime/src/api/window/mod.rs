//! Windows: memory that other ranks read and change without its owner taking part.

mod access;
mod atomics;
mod batch;
mod counters;
mod create;
mod eager;
mod fence;
mod lock;
mod lots;
mod mapped;
mod place;
mod region;
mod scaled;
mod shared_batch;
mod target;
mod turn;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use telpher_datatype::Plain;

pub use self::batch::{Batch, Fetched, Ticket};
pub use self::counters::{Counters, CountersTarget};
pub use self::lock::WindowGuard;
pub use self::place::Place;
pub use self::region::{Region, RegionHandle, RemoteRegion};
pub use self::shared_batch::SharedBatch;
pub use self::target::Target;
use self::target::{NO_DATA, nowhere};
use self::turn::Turn;
use super::{Communicator, TagPattern};
use crate::memory::Exposed;
use crate::peer::PeerId;
use crate::protocol::{PartAccess, WindowId};
use crate::{Error, Result, Status, Values, ValuesMut};

/// Memory on every rank that the others write and read without its owner taking part, from
/// [`Communicator::window`].
///
/// Offsets count values of `T`. A put or get that overlaps another access at the same time may leave
/// or see any mixture of their bytes, so order those with a [fence](Self::fence), a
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
    parts: Arc<Parts>,
    /// The byte of every part at which offset 0 lies. It is aligned for `T`.
    base: usize,
    element: PhantomData<T>,
}

/// Dropping it lets go of every rank's part.
struct Parts {
    world: Communicator,
    /// By rank. It is `None` only while the window is being made.
    parts: Vec<Option<Part>>,
    /// The same on every rank, and different for each of the communicator's windows.
    serial: u64,
    /// Another rank may have a slice of its part.
    is_lent: bool,
}

/// One rank's part of a window, or a peer's region.
struct Part {
    /// In the window's communicator.
    rank: usize,
    peer: PeerId,
    id: WindowId,
    /// In bytes.
    len: usize,
    reach: PartAccess,
    is_counted_by_device: bool,
    /// Only a region can be otherwise.
    is_writable: bool,
    turn: Turn,
}

impl<T: Plain> Window<T> {
    fn new(parts: Arc<Parts>, base: usize) -> Self {
        Self { parts, base, element: PhantomData }
    }

    /// The part that `rank` holds, which may be this rank.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] if there is no such rank, and [`Error::WindowLent`] after a
    /// [`lend`](Self::lend) that did not finish.
    #[inline]
    pub fn on(&self, rank: usize) -> Result<Target<'_, T>> {
        match self.target(rank) {
            Some(target) => Ok(target),
            None if self.parts.is_lent => Err(Error::WindowLent),
            None => Err(Error::NoSuchRank { rank, size: self.parts.parts.len() }),
        }
    }

    #[inline(always)]
    fn target(&self, rank: usize) -> Option<Target<'_, T>> {
        let part = self.parts.parts.get(rank)?.as_ref().filter(|_| !self.parts.is_lent)?;
        Some(Target::new(&self.parts.world.shared, part, self.base))
    }

    /// The number of values in this rank's part.
    pub fn len(&self) -> usize {
        self.local().0.len()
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
        let ((target, memory), mut into) = (self.local(), into.into());
        let span = target.get_span(&at, &into)?;
        mapped::perform(memory, &span, 0..span.len, &NO_DATA, &mut into)
    }

    /// Copies values into this rank's part, as a [`put`](Target::put) that needs no awaiting.
    ///
    /// # Errors
    /// As [`Target::put`], but it still works after the rank has closed.
    #[inline]
    pub fn write<'a>(&self, at: impl Place, data: impl Values<'a, T>) -> Result<()> {
        let ((target, memory), data) = (self.local(), data.into());
        let span = target.put_span(&at, &data)?;
        mapped::perform(memory, &span, 0..span.len, &data, &mut nowhere())?;
        mapped::publish(&span);
        Ok(())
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
        self.local().0.notification(None, tag.tag())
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
        let (source, tag) = (self.parts.world.member(rank), tag.tag());
        async move { self.local().0.notification(Some(source?.peer), tag).await }
    }

    #[inline]
    fn local(&self) -> (Target<'_, T>, &Exposed) {
        let shared = &self.parts.world.shared;
        match &self.parts.parts[self.parts.world.rank()] {
            Some(part @ Part { reach: PartAccess::Mapped(memory, _), .. }) => {
                (Target::new(shared, part, self.base), memory)
            }
            _ => unreachable!("a window has this rank's part mapped"),
        }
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
        Ok(Window::new(self.parts.clone(), base))
    }
}

impl<T> Clone for Window<T> {
    fn clone(&self) -> Self {
        Self { parts: self.parts.clone(), ..*self }
    }
}

impl<T: Plain> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}
