//! One part of a window, with its puts and gets.

use telpher_datatype::{Datatype, Plain};

use super::impl_debug;
use crate::ops::rma::{Locate, NO_DATA, PartView, nowhere};
#[cfg(doc)]
use crate::{Error, Window};
use crate::{Result, Values, ValuesMut};

/// Where in a window an access goes.
///
/// - An offset, in values: the data goes to consecutive values from there.
/// - An offset and a layout, `(at, &layout)`: the data goes to what the layout selects, with its origin at
///   that offset. Layouts include [strided](Datatype::strided) descriptors and
///   [lists of ranges](Datatype::from_runs). The data must be as long as the layout.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// use telpher::datatype::Datatype;
///
/// let matrix = world.window::<u32>(3 * 3).await?;
/// let column = Datatype::of::<u32>().vector(3, 1, 3)?;
/// matrix.on(0)?.put((1, &column), &[1, 2, 3]).await?;
///
/// let mut last_row = [0u32; 3];
/// matrix.on(0)?.get(6, &mut last_row).await?;
/// assert_eq!(last_row, [0, 3, 0]);
/// # Ok(()) }
/// ```
pub trait Place: Send + Sync + Locate {}

impl Place for usize {}
impl Place for (usize, &Datatype) {}

/// One rank's part of a [`Window`], from [`Window::on`], or a peer's region, from
/// [`RemoteRegion::target`](crate::RemoteRegion::target).
///
/// | To | Use |
/// | --- | --- |
/// | copy | [`put`](Self::put), [`put_notify`](Self::put_notify), [`get`](Self::get) |
/// | move owned buffers in place | [`put_owned`](Self::put_owned), [`get_owned`](Self::get_owned), [`put_pages`](Self::put_pages), [`get_pages`](Self::get_pages) |
/// | combine arrays atomically | [`accumulate`](Self::accumulate), [`add_scaled`](Self::add_scaled), [`get_accumulate`](Self::get_accumulate), [`get_atomic`](Self::get_atomic) |
/// | update one value atomically | [`fetch_add`](Self::fetch_add), [`fetch_and_op`](Self::fetch_and_op), [`swap`](Self::swap), [`compare_and_swap`](Self::compare_and_swap), [`load`](Self::load) |
/// | keep others out | [`lock`](Self::lock), [`lock_shared`](Self::lock_shared) |
///
/// Every operation completes once it has taken effect at the target, which need not be awaiting anything.
pub struct Target<'a, T>(pub(super) PartView<'a, T>);

impl<T: Plain> Target<'_, T> {
    /// The rank that holds this part.
    pub fn rank(self) -> usize {
        self.0.part.rank
    }

    /// The number of values in this part.
    #[inline]
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// Whether this part has no values.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Writes `data` to a [`Place`], and completes once it is visible at the target.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let window = world.window::<u32>(8).await?;
    /// window.on(0)?.put(2, &[7, 8]).await?;
    ///
    /// let mut values = [0u32; 3];
    /// window.on(0)?.get(1, &mut values).await?;
    /// assert_eq!(values, [0, 7, 8]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - [`Error::OutOfBounds`] or [`Error::WindowType`], before anything is sent.
    /// - [`Error::Datatype`] likewise, if the place's layout overlaps itself, or differs from the data
    ///   in length or type.
    /// - [`Error::PeerLost`] or [`Error::PeerClosed`] if the target has gone.
    ///
    /// # Cancel safety
    /// A put that is dropped may be applied in part, or late, but before the next [fence](Window::fence).
    #[inline]
    pub fn put<'b>(
        self,
        at: impl Place,
        data: impl Values<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, data) = (self.0.by_fields(), data.into());
        async move {
            if view.try_put(&at, &data).is_some() {
                return Ok(());
            }
            view.untyped().transfer(&view.check_put(&at, &data)?, &data, &mut nowhere()).await
        }
    }

    /// Fills `into` with the values at a [`Place`]. See [`put`](Self::put) for an example.
    ///
    /// # Errors
    /// As [`put`](Self::put), but the place's layout may overlap itself.
    ///
    /// # Cancel safety
    /// A get that is dropped may have filled part of `into`, and does not touch it again.
    #[inline]
    pub fn get<'b>(
        self,
        at: impl Place,
        into: impl ValuesMut<'b, T>,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, mut into) = (self.0.by_fields(), into.into());
        async move {
            if view.try_get(&at, &mut into).is_some() {
                return Ok(());
            }
            view.untyped().transfer(&view.check_get(&at, &into)?, &NO_DATA, &mut into).await
        }
    }

    /// As [`put`](Self::put), and the target's [`Window::notified`] then completes with `tag` once the data is there.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (zero, one) = tokio::try_join!(ranks[0].window::<u8>(0), ranks[1].window::<u8>(9))?;
    /// zero.on(1)?.put_notify(0, "ready", 7).await?;
    ///
    /// assert_eq!(one.notified(7).await?.source(), 0);
    /// let mut text = [0u8; 5];
    /// one.read(0, &mut text)?;
    /// assert_eq!(&text, b"ready");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`put`](Self::put).
    ///
    /// # Cancel safety
    /// As [`put`](Self::put). If the notification arrives, all of the data has.
    pub fn put_notify<'b>(
        self,
        at: impl Place,
        data: impl Values<'b, T>,
        tag: u64,
    ) -> impl Future<Output = Result<()>> + Send {
        let (view, data) = (self.0.by_fields(), data.into());
        async move { view.untyped().put_notify(&view.check_put(&at, &data)?, &data, tag).await }
    }
}

impl<T> Clone for Target<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Target<'_, T> {}

impl_debug!([T: Plain] Target<'_, T>, |target| Target { rank: target.rank(), len: target.len() });
