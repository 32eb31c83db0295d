//! The future of a receive that allocates.

use std::pin::Pin;
use std::task::{Context, Poll};

use telpher_datatype::Receivable;

use super::impl_debug;
use crate::ops::RecvVecState;
use crate::{Result, Status};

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
