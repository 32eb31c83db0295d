//! A stream of bytes over a peer's messages.
//!
//! Bytes go as eager messages, so a write completes without a reader until the peer's budget is used up, as
//! with a socket's buffer. An empty message is the end.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io, mem};

use telpher_datatype::Signature;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::Peer;
use super::streams::Outlet;
use crate::driver::charge_for_copying;
use crate::protocol::{Core, LINGER};
use crate::{Error, Result};

/// The bounds on the length of a message. A reader keeps room for the longest.
const SHORTEST: usize = 64;
const LONGEST: usize = 32 << 10;

/// Tokio's `AsyncRead` and `AsyncWrite` over a peer, from [`Peer::byte_stream`].
///
/// Reading ends when the other side shuts its stream down, drops it or closes. If it is lost, reading fails
/// with `ConnectionReset`. An I/O error holds the [`Error`].
///
/// A stream that is dropped takes up to 5 seconds to deliver what has not been flushed. It reads no more, so
/// the other side's writes come to wait unless the connection closes too.
pub struct ByteStream {
    outlet: Outlet,
    is_shut: bool,
    reading: Reading,
}

type Receiving = Pin<Box<dyn Future<Output = (Result<usize>, Vec<u8>)> + Send + Sync>>;

enum Reading {
    /// The last message, and what has not been read of it.
    Holding(Vec<u8>, Range<usize>),
    Receiving(Receiving),
    Ended,
}

impl Peer {
    /// A byte stream to the peer, for protocols that are written for a socket. The peer makes one with the
    /// same `tag`, which nothing else between the two may use. Each tag is a stream of its own.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let ranks = telpher::in_process(2)?;
    /// # let (a, b) = (ranks[0].peer(1)?, ranks[1].peer(0)?);
    /// use tokio::io::{AsyncReadExt, AsyncWriteExt};
    ///
    /// let (mut near, mut far) = (a.byte_stream(80), b.byte_stream(80));
    /// near.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    /// near.shutdown().await?;
    ///
    /// let mut request = String::new();
    /// far.read_to_string(&mut request).await?;
    /// assert!(request.starts_with("GET /"));
    /// # Ok(()) }
    /// ```
    pub fn byte_stream(&self, tag: u64) -> ByteStream {
        let reading = Reading::Holding(Vec::new(), 0..0);
        ByteStream { outlet: Outlet::new(self.clone(), tag), is_shut: false, reading }
    }
}

impl ByteStream {
    /// The peer at the other end.
    pub fn peer(&self) -> &Peer {
        &self.outlet.peer
    }

    /// Sends `bytes` as one message, if that needs no waiting.
    fn try_send(&self, core: &mut Core, bytes: &[u8]) -> bool {
        let parcel = self.peer().parcel(self.outlet.tag, Signature::BYTES, bytes.len());
        core.has_fuel() && core.try_send(&parcel, &bytes)
    }

    fn receive(&self, mut room: Vec<u8>) -> Receiving {
        let (peer, tag) = (self.peer().clone(), self.outlet.tag);
        room.resize(LONGEST, 0);
        Box::pin(async move { (peer.recv(tag, &mut room).await.map(|status| status.len()), room) })
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while into.remaining() > 0 {
            match &mut self.reading {
                Reading::Holding(room, unread) if unread.start == unread.end => {
                    let room = mem::take(room);
                    self.reading = Reading::Receiving(self.receive(room));
                }
                Reading::Holding(message, unread) => {
                    let len = unread.len().min(into.remaining());
                    into.put_slice(&message[unread.start..][..len]);
                    unread.start += len;
                    break;
                }
                Reading::Receiving(receiving) => match ready!(receiving.as_mut().poll(cx)) {
                    (Ok(0) | Err(Error::PeerClosed { .. }), _) => self.reading = Reading::Ended,
                    (Ok(len), message) => self.reading = Reading::Holding(message, 0..len),
                    (Err(error), room) => {
                        self.reading = Reading::Holding(room, 0..0);
                        return Poll::Ready(Err(error.into()));
                    }
                },
                Reading::Ended => break,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.is_shut {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        ready!(self.outlet.poll_flush(cx))?;
        ready!(coop::poll_proceed(cx)).made_progress();
        let (sent, longest) = self.peer().shared.endpoint.with(|core| {
            let longest = core.eager_limit(self.peer().id).clamp(SHORTEST, LONGEST);
            let sent = bytes.chunks(longest).take_while(|piece| self.try_send(core, piece));
            (sent.map(<[u8]>::len).sum(), longest)
        });
        charge_for_copying(sent);
        if sent > 0 || bytes.is_empty() {
            return Poll::Ready(Ok(sent));
        }
        // Once it is posted it goes on by itself, and the next write waits for it.
        let len = bytes.len().min(longest);
        self.outlet.start(bytes[..len].to_vec());
        _ = self.outlet.poll_flush(cx)?;
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match ready!(self.outlet.poll_flush(cx)) {
            // A peer that has closed has no use for the end.
            Err(Error::PeerClosed { .. }) if self.is_shut => Poll::Ready(Ok(())),
            result => Poll::Ready(Ok(result?)),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut {
            ready!(self.outlet.poll_flush(cx))?;
            self.outlet.start(Vec::<u8>::new());
            self.is_shut = true;
        }
        self.poll_flush(cx)
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        let (sending, shared) = (self.outlet.sending.take(), &self.peer().shared);
        let mut is_finished = true;
        shared.endpoint.tidy(|core| {
            let owes_end = !self.is_shut && core.refusal(self.peer().id).is_ok();
            is_finished = sending.is_none() && (!owes_end || self.try_send(core, &[]));
        });
        if is_finished {
            return;
        }
        let (peer, tag, is_shut) = (self.peer().clone(), self.outlet.tag, self.is_shut);
        let finish = async move {
            if let Some(sending) = sending {
                sending.await?;
            }
            if is_shut { Ok(()) } else { peer.send(tag, "").await }
        };
        shared.runtime.spawn(async { tokio::time::timeout(LINGER, finish).await });
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outlet { peer, tag, .. } = &self.outlet;
        f.debug_struct("ByteStream").field("peer", peer).field("tag", tag).finish()
    }
}
