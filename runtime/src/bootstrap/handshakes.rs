//! Runs the handshakes of accepted connections, within the limits of an [`Acceptor`].

use std::time::Instant;

use futures::StreamExt;
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use telpher_auth::{Acceptor, AcceptorLimits, Expiry, HandshakeId};
use tokio::select;
use tokio::sync::oneshot;

use crate::clock::sleep_until;

/// Futures with output `T`, each with the address `A` of its peer. They run while [`next`](Self::next) is polled.
pub(super) struct Handshakes<'a, A, T> {
    /// Sending to one of these cancels its handshake.
    acceptor: Acceptor<oneshot::Sender<Expiry>>,
    running: FuturesUnordered<BoxFuture<'a, (HandshakeId, Finished<A, T>)>>,
    capacity: usize,
}

type Finished<A, T> = (A, Result<T, Expiry>);

impl<'a, A: Send + 'a, T> Handshakes<'a, A, T> {
    pub fn new(limits: AcceptorLimits) -> Self {
        let (acceptor, running) = (Acceptor::new(limits), FuturesUnordered::new());
        Self { acceptor, running, capacity: limits.capacity }
    }

    /// Whether to stop accepting. An expired handshake counts until it has been dropped, and its socket with it.
    pub fn is_full(&self) -> bool {
        self.running.len() >= self.capacity
    }

    pub fn push(&mut self, peer: A, handshake: impl Future<Output = T> + Send + 'a) {
        let (cancel, cancelled) = oneshot::channel();
        let id = self.acceptor.insert(cancel, Instant::now());
        self.running.push(Box::pin(async move {
            select! {
                biased;
                output = handshake => (id, (peer, Ok(output))),
                Ok(expiry) = cancelled => (id, (peer, Err(expiry))),
            }
        }));
    }

    /// Waits for a handshake to finish or expire. It is cancel safe.
    pub async fn next(&mut self) -> Finished<A, T> {
        loop {
            while let Some((cancel, expiry)) = self.acceptor.expire(Instant::now()) {
                _ = cancel.send(expiry);
            }
            let deadline = self.acceptor.deadline();
            select! {
                biased;
                Some((id, finished)) = self.running.next() => {
                    self.acceptor.remove(id);
                    return finished;
                }
                Some(()) = async { OptionFuture::from(deadline.map(sleep_until)).await } => {}
                else => std::future::pending().await,
            }
        }
    }
}
