//! Many sends and receives under one future.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::Stream;
use telpher_datatype::{View, ViewMut};

use super::{Peer, TagPattern, impl_debug};
#[cfg(doc)]
use crate::Communicator;
use crate::ops::RequestSet;
use crate::{Result, Status};

/// Sends and receives that are posted as they are added, from [`Communicator::requests`],
/// [`Listener::requests`](crate::Listener::requests) or [`Peer::requests`].
///
/// It is MPI's `Isend`, `Irecv` and `Waitall`, and costs far less than joining as many futures.
/// Await the set to wait for all of it. The wait ends at the first error.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// let right = world.peer((world.rank() + 1) % world.size())?;
/// let left = world.peer((world.rank() + world.size() - 1) % world.size())?;
/// let (mine, mut theirs) = ([world.rank()], [usize::MAX]);
///
/// let mut requests = world.requests();
/// requests.recv(&left, 0, &mut theirs);
/// requests.send(&right, 0, &mine);
/// requests.await?;
/// assert_eq!(theirs, [left.rank()]);
/// # Ok(()) }
/// ```
///
/// Or use it as a [`Stream`] of [`Completion`]s, which ends whenever the set is empty. The buffers
/// stay borrowed until the set is dropped.
///
/// ```
/// # #[tokio::main] async fn main() -> telpher::Result<()> {
/// # let world = telpher::in_process(1)?.remove(0);
/// # let peer = world.peer(0)?;
/// # peer.send(1, &[0u8; 3]).await?;
/// use futures::StreamExt;
///
/// let (mut first, mut second) = ([0u8; 8], [0u8; 8]);
/// let mut requests = world.requests();
/// requests.recv(&peer, 0, &mut first);
/// let index = requests.recv(&peer, 1, &mut second);
///
/// let completion = requests.next().await.unwrap();
/// assert_eq!((completion.index, completion.result?.len()), (index, 3));
/// # Ok(()) }
/// ```
///
/// Long messages move only while the set is being polled.
///
/// # Cancel safety
/// Dropping the set drops the members that have not completed, and returns to the queue the messages that it has
/// received and not reported. Awaiting the set reports them only if the result is `Ok`. `next()` and
/// `(&mut requests).await` can be dropped and tried again, and the stream still reports what completed meanwhile.
#[must_use = "dropping the set cancels its members"]
pub struct Requests<'a>(pub(super) RequestSet<'a>);

/// The result of one member of a [`Requests`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number of members that were added before it.
    pub index: usize,
    /// The message that was sent or received.
    pub result: Result<Status>,
}

impl<'a> Requests<'a> {
    /// Posts a [`Peer::send`], and returns its index.
    #[inline]
    pub fn send(&mut self, to: &Peer, tag: u64, data: impl Into<View<'a>>) -> usize {
        self.0.send(&to.channel, tag, data)
    }

    /// Posts a [`Peer::recv`], and returns its index.
    #[inline]
    pub fn recv(
        &mut self,
        from: &Peer,
        tag: impl TagPattern,
        into: impl Into<ViewMut<'a>>,
    ) -> usize {
        self.0.recv(&from.channel, tag.tag(), into)
    }

    /// Posts a [`Communicator::recv`], from any rank, and returns its index.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let world = telpher::in_process(1)?.remove(0);
    /// # world.peer(0)?.send(7, &[0.5]).await?;
    /// let mut results = vec![[0.0]; world.size()];
    /// let mut requests = world.requests();
    /// for result in &mut results {
    ///     requests.recv_any(7, result);
    /// }
    /// requests.await?;
    /// assert_eq!(results, [[0.5]]);
    /// # Ok(()) }
    /// ```
    pub fn recv_any(&mut self, tag: impl TagPattern, into: impl Into<ViewMut<'a>>) -> usize {
        self.0.recv_any(tag.tag(), into)
    }

    /// The number of members that the stream has yet to report.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether every member has been reported.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Future for Requests<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_all(cx)
    }
}

impl Stream for Requests<'_> {
    type Item = Completion;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Completion>> {
        self.0.poll_next(cx).map(|next| next.map(|(index, result)| Completion { index, result }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), Some(self.len()))
    }
}

impl_debug!([] Requests<'_>, |requests| Requests { len: requests.len(), .. });
