//! The futures of a peer that have names.

use std::pin::Pin;
use std::task::{Context, Poll};

use telpher_datatype::{Receivable, View, ViewMut};

use super::impl_debug;
use crate::ops::{ChannelFuture, RecvOp, RecvVecState, SendOp};
use crate::{Result, Status};

/// The future of [`Peer::send`](crate::Peer::send).
#[must_use = "a future does nothing unless it is polled"]
pub struct SendFuture<'a>(pub(super) ChannelFuture<SendOp<View<'a>>>);

impl Future for SendFuture<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.get_mut().0).poll(cx)
    }
}

impl_debug!([] SendFuture<'_>, |_| SendFuture { .. });

/// The future of [`Peer::recv`](crate::Peer::recv).
#[must_use = "a future does nothing unless it is polled"]
pub struct RecvFuture<'a>(pub(super) ChannelFuture<RecvOp<ViewMut<'a>>>);

impl Future for RecvFuture<'_> {
    type Output = Result<Status>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.get_mut().0).poll(cx)
    }
}

impl_debug!([] RecvFuture<'_>, |_| RecvFuture { .. });

/// The future of [`Peer::recv_vec`](crate::Peer::recv_vec).
#[must_use = "a future does nothing unless it is polled"]
pub struct RecvVec<T: Receivable>(pub(super) RecvVecState<T>);

impl<T: Receivable> Future for RecvVec<T> {
    type Output = Result<(Vec<T>, Status)>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().0.poll(cx)
    }
}

impl<T: Receivable> Unpin for RecvVec<T> {}

impl_debug!([T: Receivable] RecvVec<T>, |_| RecvVec { .. });
