//! The ways to receive. A peer, a communicator and a listener differ only in the sources that they accept.

use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use telpher_datatype::{Receivable, ViewMut};

use super::{FittedVec, ProbeOp, RecvOp, RecvOwned, Shared};
use crate::driver::{OpFuture, Operation};
use crate::memory::Owned;
use crate::protocol::{AnyReceiveBuffer, Core, Pattern};
use crate::{Error, OwnedBufferMut, Result, Status};

/// The messages that match `pattern`.
#[derive(Clone, Copy)]
pub(crate) struct Mailbox<'a> {
    pub shared: &'a Arc<Shared>,
    pub pattern: Pattern,
}

impl<'a> Mailbox<'a> {
    #[inline]
    pub fn recv(self, into: ViewMut<'a>) -> OpFuture<'a, RecvOp<ViewMut<'a>>> {
        OpFuture::new(&self.shared.endpoint, RecvOp::new(self.pattern, into))
    }

    pub async fn recv_vec<T: Receivable>(self) -> Result<(Vec<T>, Status)> {
        let mut into = FittedVec::new(self.shared.recv_vec_limit);
        let receive = RecvOp::<AnyReceiveBuffer<'_>>::new(self.pattern, &mut into);
        let status = OpFuture::new(&self.shared.endpoint, receive).await?;
        Ok((into.values, status))
    }

    pub async fn recv_owned<B: OwnedBufferMut>(self, buffer: B) -> (Result<Status>, B) {
        let receive = RecvOwned::new(self.pattern, Owned::new(buffer));
        let (result, buffer) = OpFuture::new(&self.shared.endpoint, receive).await;
        (result, buffer.restore())
    }

    pub fn probe(self, claims: bool) -> OpFuture<'a, ProbeOp> {
        OpFuture::new(&self.shared.endpoint, ProbeOp::new(self.pattern, claims))
    }

    pub fn try_probe(self) -> Result<Option<Status>> {
        let mut probe = ProbeOp::new(self.pattern, false);
        let find = |core: &mut Core| {
            core.peek(self.pattern).transpose().or_else(|| {
                // A probe may have left the message in the transport, where polling would not reach it in time.
                core.show_next_frame(&mut probe);
                probe.intercepted()
            })
        };
        self.shared.endpoint.poll_for(find).transpose()
    }

    #[cfg(feature = "serde")]
    pub async fn recv_value<V: serde::de::DeserializeOwned>(self) -> Result<(V, Status)> {
        decode_message(self.recv_vec().await?)
    }

    /// One [`recv_vec`](Self::recv_vec) after another, until no more can come. The stream keeps `owner` alive.
    pub fn stream<T: Receivable, O>(
        self,
        owner: O,
    ) -> impl Stream<Item = Result<(Vec<T>, Status)>> + use<T, O> {
        let pattern = self.pattern;
        let next = move |state: Option<(Arc<Shared>, O)>| async move {
            let (shared, owner) = state?;
            let mailbox = Mailbox { shared: &shared, pattern };
            let received = mailbox.recv_vec().await;
            let is_last = match &received {
                Err(Error::NoPeers | Error::Closed) => return None,
                // A long message that was cut off gives the same errors, and more messages may follow it.
                Err(Error::PeerClosed { .. } | Error::PeerLost { .. }) => {
                    pattern.source.is_some() && mailbox.try_probe().is_err()
                }
                Err(Error::RuntimeShutDown | Error::Revoked { .. }) => true,
                _ => false,
            };
            let has_ended = is_last && matches!(received, Err(Error::PeerClosed { .. }));
            (!has_ended).then(|| (received, (!is_last).then_some((shared, owner))))
        };
        stream::unfold(Some((self.shared.clone(), owner)), next).fuse()
    }
}

#[cfg(feature = "serde")]
pub(crate) fn decode_message<V: serde::de::DeserializeOwned>(
    (bytes, status): (Vec<u8>, Status),
) -> Result<(V, Status)> {
    let failed = |cause| Error::Serde { message: Some(status), cause };
    Ok((crate::message_pack::decode(&bytes).map_err(failed)?, status))
}
