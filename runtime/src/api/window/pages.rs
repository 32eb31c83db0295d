//! Puts and gets of owned buffers, which are used in place.

use telpher_datatype::Plain;
use telpher_memory::Direction;

use super::Target;
use crate::memory::Owned;
#[cfg(doc)]
use crate::{Buffer, Region, Window};
use crate::{OwnedBuffer, OwnedBufferMut, Result};

impl<T: Plain> Target<'_, T> {
    /// Fills each buffer with the values at its offset, and gives the buffers back, in the same order, with the result.
    ///
    /// If they are [`Buffer`]s, an RDMA device reads straight into them, with one work request for each. With a
    /// `notify` tag, the owner's [`Region::notified`] or [`Window::notified`] completes once all have been read.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// let region = a.expose((0..100).collect::<Vec<u32>>());
    ///
    /// let remote = b.region::<u32>(region.handle()).await?;
    /// let (_, memory) = b.arena::<u32>(30).await?;
    /// let wanted = [70, 0, 40].into_iter().zip(memory.into_chunks(10));
    /// let (result, pages) = remote.target().get_pages(wanted, Some(7)).await;
    /// result?;
    /// assert_eq!([pages[0][0], pages[1][0], pages[2][9]], [70, 0, 49]);
    ///
    /// region.notified(7).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`get`](Self::get). If any page is out of bounds, nothing is read. After another error the buffers may have
    /// been filled in part.
    ///
    /// # Cancel safety
    /// If the future is dropped, the buffers are freed once no device is writing to them. To keep pieces of an arena
    /// through a time-out, run it in a task. If the notification arrives, all pages have been read.
    pub fn get_pages<B: OwnedBufferMut>(
        self,
        pages: impl IntoIterator<Item = (usize, B)>,
        notify: Option<u64>,
    ) -> impl Future<Output = (Result<()>, Vec<B>)> + Send {
        self.move_pages(Direction::Read, erase(pages), notify)
    }

    /// Writes each buffer at its offset, and gives the buffers back once all are visible at the target. Otherwise it is
    /// as [`get_pages`](Self::get_pages). Where pages overlap, the target gets any mixture of them.
    ///
    /// # Errors
    /// As [`put`](Self::put). If any page is out of bounds, nothing is written.
    ///
    /// # Cancel safety
    /// As [`put`](Self::put), and the buffers are freed once no device is reading them. If the notification arrives,
    /// all of the data has.
    pub fn put_pages<B: OwnedBuffer>(
        self,
        pages: impl IntoIterator<Item = (usize, B)>,
        notify: Option<u64>,
    ) -> impl Future<Output = (Result<()>, Vec<B>)> + Send {
        self.move_pages(Direction::Write, erase(pages), notify)
    }

    /// As [`get_pages`](Self::get_pages), for one buffer.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    ///
    /// # Cancel safety
    /// As [`get_pages`](Self::get_pages).
    pub async fn get_owned<B: OwnedBufferMut>(self, at: usize, into: B) -> (Result<()>, B) {
        only(self.get_pages([(at, into)], None).await)
    }

    /// As [`put_pages`](Self::put_pages), for one buffer.
    ///
    /// # Errors
    /// As [`put`](Self::put).
    ///
    /// # Cancel safety
    /// As [`put_pages`](Self::put_pages).
    pub async fn put_owned<B: OwnedBuffer>(self, at: usize, data: B) -> (Result<()>, B) {
        only(self.put_pages([(at, data)], None).await)
    }

    async fn move_pages<B: OwnedBuffer>(
        self,
        direction: Direction,
        (mut offsets, mut buffers): (Vec<usize>, Vec<Owned>),
        notify: Option<u64>,
    ) -> (Result<()>, Vec<B>) {
        let mut result = self.0.check_pages(direction, &mut offsets, &buffers);
        if result.is_ok() {
            result = self.0.untyped().move_pages(direction, &offsets, &mut buffers, notify).await;
        }
        (result, buffers.into_iter().map(Owned::restore).collect())
    }
}

fn erase(pages: impl IntoIterator<Item = (usize, impl OwnedBuffer)>) -> (Vec<usize>, Vec<Owned>) {
    pages.into_iter().map(|(at, buffer)| (at, Owned::new(buffer))).unzip()
}

fn only<B>((result, mut buffers): (Result<()>, Vec<B>)) -> (Result<()>, B) {
    (result, buffers.pop().expect("every buffer comes back"))
}
