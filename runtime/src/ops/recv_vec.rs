//! Receives that allocate a vector of the length of their message.

use std::task::{Context, Poll};

use telpher_datatype::{Receivable, Signature, View, ViewMut, blank_vec, fits};

use super::{Channel, ChannelHold, RecvOp};
use crate::driver::{Endpoint, OpProgress};
use crate::protocol::{AnyReceiveBuffer, Destination, ReceiveBuffer, check_fit};
use crate::{Error, Result, Status, TagMask};

pub(crate) struct FittedVec<T> {
    pub values: Vec<T>,
    limit: usize,
}

impl<T> FittedVec<T> {
    pub fn new(limit: usize) -> Self {
        Self { values: Vec::new(), limit }
    }
}

impl<T: Receivable> Destination for FittedVec<T> {
    fn prepare(&mut self, message: &Status) -> Result<()> {
        // Padding and skipped fields make the vector longer than the message.
        let count = message.count::<T>();
        if message.len().max(count.saturating_mul(size_of::<T>())) > self.limit {
            return Err(Error::TooLong { message: *message, limit: self.limit });
        }
        check_fit(message, self.limit, Signature::of::<T>, fits::<T>)?;
        let no_memory = || Error::out_of_memory(format!("allocate for {message}"));
        self.values = blank_vec(count).ok_or_else(no_memory)?;
        Ok(())
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        Destination::unpack(&mut ViewMut::from(&mut self.values), offset, bytes);
    }

    fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        ViewMut::from(&mut self.values).into_bytes_mut()
    }

    fn contents(&self) -> Option<View<'_>> {
        Some(View::from(&self.values))
    }
}

impl<T: Receivable> ReceiveBuffer for FittedVec<T> {
    fn capacity(&self) -> usize {
        self.limit
    }
}

/// The state behind a [`RecvVec`](crate::RecvVec).
pub(crate) struct RecvVecState<T: Receivable> {
    progress: OpProgress<RecvOp<()>>,
    into: FittedVec<T>,
    endpoint: ChannelHold,
}

impl<T: Receivable> RecvVecState<T> {
    #[inline]
    pub fn new(channel: &Channel, tags: TagMask) -> Self {
        let progress = OpProgress::new(RecvOp::new(channel.mailbox(tags).pattern, ()));
        let into = FittedVec::new(channel.shared.recv_vec_limit);
        Self { progress, into, endpoint: channel.hold() }
    }

    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Vec<T>, Status)>> {
        let poll = self.with_memory(|progress, endpoint| progress.poll(endpoint, cx));
        poll.map_ok(|status| (std::mem::take(&mut self.into.values), status))
    }

    /// Joins the receive to its vector for one call. With its type erased, the slow path is compiled only once.
    #[inline]
    fn with_memory<R>(
        &mut self,
        call: impl FnOnce(&mut OpProgress<RecvOp<AnyReceiveBuffer<'_>>>, &Endpoint) -> R,
    ) -> R {
        let joined = self.progress.with(self.progress.operation.with(&mut self.into as _));
        // The call runs a `Default` of the user's, and wakers. If one panics, the receive must still be cancelled.
        let mut joined =
            scopeguard::guard(joined, |it| self.progress = it.with(it.operation.with(())));
        call(&mut joined, &self.endpoint)
    }
}

impl<T: Receivable> Drop for RecvVecState<T> {
    #[inline]
    fn drop(&mut self) {
        self.with_memory(|progress, endpoint| progress.cancel(endpoint));
    }
}
