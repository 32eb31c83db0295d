//! Serde values as messages.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Peer, RecvVec, TagPattern, impl_debug};
use crate::ops::decode_message;
use crate::{Error, Result, Status, message_pack};

impl Peer {
    /// Sends `value` as MessagePack, with the names of its fields. It is serialised by this call.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> telpher::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// a.send_value(0, &("pi", Some(3.14))).await?;
    /// let ((name, value), _) = b.recv_value::<(String, Option<f64>)>(0).await?;
    /// assert_eq!((&*name, value), ("pi", Some(3.14)));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`send`](Self::send), and [`Error::Serde`] if the value cannot be serialised.
    ///
    /// # Cancel safety
    /// If the future is dropped, the message arrives whole or not at all.
    pub fn send_value<V: Serialize + ?Sized>(
        &self,
        tag: u64,
        value: &V,
    ) -> impl Future<Output = Result<()>> + Send + use<V> {
        let bytes =
            message_pack::encode(value).map_err(|cause| Error::Serde { message: None, cause });
        let send = bytes.map(|bytes| self.send_owned(tag, bytes));
        async move { send?.await.0 }
    }

    /// Receives a value that was sent with [`send_value`](Self::send_value), which has an example. It may
    /// nest 128 deep.
    ///
    /// # Errors
    /// As [`recv_vec`](Self::recv_vec), and [`Error::Serde`] if the message holds no `V`.
    ///
    /// # Cancel safety
    /// Dropping the future loses no message.
    pub fn recv_value<V: DeserializeOwned>(&self, tag: impl TagPattern) -> RecvValue<V> {
        RecvValue(self.recv_vec(tag), PhantomData)
    }
}

/// The future of [`Peer::recv_value`].
#[must_use = "a future does nothing unless it is polled"]
pub struct RecvValue<V>(RecvVec<u8>, PhantomData<fn() -> V>);

impl<V: DeserializeOwned> Future for RecvValue<V> {
    type Output = Result<(V, Status)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|message| decode_message(message?))
    }
}

impl_debug!([V] RecvValue<V>, |_| RecvValue { .. });
