//! Messages as a `Stream` and a `Sink`.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{Sink, Stream};
use telpher_datatype::Receivable;

use super::{Peer, TagPattern, impl_debug};
use crate::driver::Boxed;
use crate::ops::Mailbox;
use crate::{Error, OwnedBuffer, Result, Status};

impl Peer {
    /// The peer's messages with `tag`, each as [`recv_vec`](Self::recv_vec) gives it.
    ///
    /// The stream ends after the last message of a peer that has closed, or when this side closes. If the peer
    /// is lost, the stream gives one error and then ends.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// use futures::{SinkExt, TryStreamExt};
    ///
    /// let mut sink = a.sink(0);
    /// sink.send(vec![1u32, 2]).await?;
    /// sink.send(vec![3]).await?;
    /// ranks[0].close().await?;
    ///
    /// let values: Vec<u32> = b.messages(0).map_ok(|(values, _)| values).try_concat().await?;
    /// assert_eq!(values, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub fn messages<T: Receivable>(&self, tag: impl TagPattern) -> Messages<T> {
        Messages::new(self.mailbox(tag), self.clone())
    }

    /// A `Sink` that sends each buffer with `tag`, as [`send_owned`](Self::send_owned) does. See
    /// [`messages`](Self::messages) for an example.
    pub fn sink<B: OwnedBuffer>(&self, tag: u64) -> MessageSink<B> {
        MessageSink { peer: self.clone(), tag, sending: None, item: PhantomData }
    }
}

type Received<T> = Result<(Vec<T>, Status)>;

/// A `Stream` of messages, from [`Peer::messages`].
///
/// # Cancel safety
/// `next()` can be dropped and tried again, and a long message continues where it stopped. Dropping the stream
/// loses no message.
#[must_use = "a stream does nothing unless it is polled"]
pub struct Messages<T>(Pin<Box<dyn Stream<Item = Received<T>> + Send + Sync>>);

impl<T: Receivable> Messages<T> {
    /// The stream keeps `owner` alive.
    pub(super) fn new(mailbox: Mailbox<'_>, owner: impl Send + Sync + 'static) -> Self {
        Self(Box::pin(mailbox.stream(owner)))
    }
}

impl<T> Stream for Messages<T> {
    type Item = Result<(Vec<T>, Status)>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.as_mut().poll_next(cx)
    }
}

impl_debug!([T] Messages<T>, |_| Messages { .. });

/// A `Sink` of messages, from [`Peer::sink`]. Closing it only flushes it, and leaves the peer as it is.
///
/// # Cancel safety
/// If the sink is dropped before it has been flushed, its last message arrives whole or not at all.
#[must_use = "a sink does nothing unless it is polled"]
pub struct MessageSink<B> {
    peer: Peer,
    tag: u64,
    sending: Option<Boxed<'static, Result<()>>>,
    item: PhantomData<fn(B)>,
}

impl<B: OwnedBuffer> Sink<B> for MessageSink<B> {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, buffer: B) -> Result<()> {
        let (peer, tag) = (self.peer.clone(), self.tag);
        self.sending = Some(Box::pin(async move { peer.send_owned(tag, buffer).await.0 }));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let result = ready!(sending.as_mut().poll(cx));
        self.sending = None;
        Poll::Ready(result)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }
}

impl_debug!([B] MessageSink<B>, |sink| MessageSink { peer: sink.peer, tag: sink.tag });
