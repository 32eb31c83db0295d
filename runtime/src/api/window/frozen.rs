//! A window that no rank can change any more, and whose parts are slices.

use std::marker::PhantomData;
use std::sync::Arc;

use telpher_datatype::Plain;

use super::Window;
use crate::api::impl_debug;
use crate::collectives::window::FrozenState;
use crate::{Error, Result};

/// A table that the ranks of a host share, from [`Window::freeze`]. Clones are cheap.
///
/// Its slices stay valid for as long as it lives, even if their owners close or die.
#[doc(alias = "shared", alias = "allocate_shared")]
pub struct FrozenWindow<T> {
    state: Arc<FrozenState>,
    element: PhantomData<T>,
}

impl<T: Plain> Window<T> {
    /// Ends all writing, so that every rank can read every part as a slice. It is a collective, and starts with a
    /// [fence](Self::fence). Each rank must call it on its only handle.
    ///
    /// Ranks that share memory read each other's parts in place, so a host holds one copy of a table. A part that is
    /// reached by RDMA or TCP is copied here, once. So make the window on a communicator from
    /// [`split_by_host`](crate::Communicator::split_by_host).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// let host = world.split_by_host().await?;
    /// let mut window = host.window::<f64>(if host.rank() == 0 { 1000 } else { 0 }).await?;
    /// window.lend(|values| values.fill(0.5)).await?;
    ///
    /// let shared = window.freeze().await?;
    /// let table: &[f64] = shared.part(0)?;
    /// assert_eq!(table[999], 0.5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`lend`](Self::lend), and [`Error::System`] if there is no memory for a copy.
    ///
    /// # Cancel safety
    /// Not cancel safe, as [`fence`](Self::fence).
    pub async fn freeze(self) -> Result<FrozenWindow<T>> {
        const { assert!(align_of::<T>() <= 4096, "a part is aligned to a page at most") };
        let state = FrozenState::create(self.state, self.base).await?;
        Ok(FrozenWindow { state: Arc::new(state), element: PhantomData })
    }
}

impl<T: Plain> FrozenWindow<T> {
    /// The part of `rank`, which may be this rank.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`] if there is no such rank.
    #[inline]
    pub fn part(&self, rank: usize) -> Result<&[T]> {
        self.state.part(rank).ok_or_else(|| Error::NoSuchRank { rank, size: self.state.size() })
    }
}

impl<T> Clone for FrozenWindow<T> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), element: PhantomData }
    }
}

impl_debug!([T] FrozenWindow<T>, |window| FrozenWindow { parts: window.state.size(), .. });
