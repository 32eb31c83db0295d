//! A stream of bytes over a peer's messages.
//!
//! Bytes go as eager messages, so a write completes without a reader until the peer's budget is used up, as
//! with a socket's buffer. An empty message is the end, and [another](StreamEnd) says that the stream is gone.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io, mem};

use telpher_datatype::Signature;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::Peer;
use crate::driver::charge_for_copying;
use crate::protocol::{Core, Envelope, OpId, SendDescriptor, StreamEnd};
use crate::{Error, Result, Status};

/// The bounds on the length of a message. A reader keeps room for the longest.
const SHORTEST: usize = 64;
const LONGEST: usize = 32 << 10;

/// Tokio's `AsyncRead` and `AsyncWrite` over a peer, from [`Peer::byte_stream`].
///
/// Reading ends when the other side shuts its stream down, drops it or closes. If it is lost, or drops the stream
/// in a panic, reading fails with `ConnectionReset`. That I/O error holds the [`Error`].
///
/// As with a socket, what has been written is delivered without a flush, even if the stream is dropped or the
/// connection [closed](Peer::close). Dropping a stream discards what it has not read, and the other side's
/// writes then fail with `BrokenPipe`.
///
/// # Cancel safety
/// As with a socket, a `read` or `write` that is dropped has moved no bytes.
pub struct ByteStream {
    peer: Peer,
    tag: u64,
    /// Waits for the last piece, if that could not leave at once. The core delivers it either way.
    backlog: Option<Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>>,
    is_shut: bool,
    reading: Reading,
    /// The other side's stream has been dropped, and all that it sent has been received.
    has_read_last: bool,
}

type Receiving = Pin<Box<dyn Future<Output = (Result<Status>, Vec<u8>)> + Send + Sync>>;

enum Reading {
    /// The last message, and what has not been read of it.
    Holding(Vec<u8>, Range<usize>),
    Receiving(Receiving),
    Ended,
    Reset,
}

impl Peer {
    /// A byte stream to the peer, for protocols that are written for a socket. The peer makes one with the
    /// same `tag`, which nothing else between the two may use. Each tag is a stream of its own. Once a
    /// stream has been dropped its tag can be used again, and the two sides' streams pair up in order.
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
        let (peer, backlog) = (self.clone(), None);
        let stream =
            ByteStream { peer, tag, backlog, is_shut: false, reading, has_read_last: false };
        self.shared.endpoint.with(|core| core.open_stream(stream.envelope()));
        stream
    }
}

impl ByteStream {
    /// The peer at the other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Of the messages that it reads.
    fn envelope(&self) -> Envelope {
        Envelope { context: self.peer.context, source: self.peer.id, tag: self.tag }
    }

    fn parcel(&self, bytes: &[u8]) -> SendDescriptor {
        self.peer.parcel(self.tag, Signature::BYTES, bytes.len())
    }

    /// Sends as much as needs no waiting, or else hands one piece to the core. Returns how much it took.
    fn send(&self, core: &mut Core, bytes: &[u8]) -> io::Result<(usize, Option<OpId>)> {
        if core.is_stream_broken(self.envelope()) {
            let cause = "the other side has dropped its byte stream";
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, cause));
        }
        let longest = core.eager_limit(self.peer.id).clamp(SHORTEST, LONGEST);
        let leaves = |piece: &&[u8]| core.has_fuel() && core.try_send(&self.parcel(piece), piece);
        match bytes.chunks(longest).take_while(leaves).map(<[u8]>::len).sum() {
            0 if !bytes.is_empty() && core.may_consign(self.peer.id) => {
                let piece = &bytes[..bytes.len().min(longest)];
                Ok((piece.len(), Some(core.consign(self.parcel(piece), piece)?)))
            }
            sent => Ok((sent, None)),
        }
    }

    fn send_end(&self, core: &mut Core, signature: Signature) -> Result<Option<OpId>> {
        let parcel = self.peer.parcel(self.tag, signature, 0);
        if core.try_send(&parcel, &&[][..]) {
            return Ok(None);
        }
        match core.consign(parcel, &[]) {
            // A peer that has closed has no use for it.
            Err(Error::PeerClosed { .. }) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Has the next write, flush or shutdown wait until `is_clear` holds.
    fn wait_until(&mut self, is_clear: impl Fn(&mut Core) -> bool + Send + Sync + 'static) {
        let (peer, id) = (self.peer.clone(), self.peer.id);
        let check = move |core: &mut Core| {
            is_clear(core).then(|| match core.refusal(id) {
                Err(Error::PeerClosed { .. }) => Ok(()),
                result => result,
            })
        };
        self.backlog = Some(Box::pin(async move { peer.shared.endpoint.until(id, check).await }));
    }

    fn receive(&self, mut room: Vec<u8>) -> Receiving {
        let (peer, tag) = (self.peer.clone(), self.tag);
        room.resize(LONGEST, 0);
        Box::pin(async move { (peer.recv(tag, &mut room).await, room) })
    }

    /// What follows a message that has been received into `room`.
    fn after(&mut self, status: Status, room: Vec<u8>) -> Reading {
        let end = StreamEnd::of(status.signature());
        self.has_read_last = end.is_some();
        match end {
            Some(StreamEnd::Panicked) => Reading::Reset,
            _ if status.is_empty() => Reading::Ended,
            _ => Reading::Holding(room, 0..status.len()),
        }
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
                    (Err(Error::PeerClosed { .. }), _) => self.reading = Reading::Ended,
                    (Ok(status), room) => self.reading = self.after(status, room),
                    (Err(error), room) => {
                        self.reading = Reading::Holding(room, 0..0);
                        return Poll::Ready(Err(error.into()));
                    }
                },
                Reading::Ended => break,
                Reading::Reset => {
                    let (rank, address) = (self.peer.world_rank(), self.peer.address());
                    let cause = "it dropped its byte stream in a panic".into();
                    return Poll::Ready(Err(Error::PeerLost { rank, address, cause }.into()));
                }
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
        loop {
            ready!(self.as_mut().poll_flush(cx))?;
            ready!(coop::poll_proceed(cx)).made_progress();
            let (sent, waiting) = self.peer.shared.endpoint.with(|core| self.send(core, bytes))?;
            charge_for_copying(sent);
            if let Some(key) = waiting {
                self.wait_until(move |core| !core.is_sending(key));
            }
            if sent > 0 || bytes.is_empty() {
                return Poll::Ready(Ok(sent));
            }
            let envelope = self.envelope();
            self.wait_until(move |core| {
                core.may_consign(envelope.source) || core.is_stream_broken(envelope)
            });
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(backlog) = &mut self.backlog else { return Poll::Ready(Ok(())) };
        let result = ready!(backlog.as_mut().poll(cx));
        self.backlog = None;
        Poll::Ready(Ok(result?))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        if !mem::replace(&mut self.is_shut, true)
            && let Some(key) =
                self.peer.shared.endpoint.with(|core| self.send_end(core, Signature::BYTES))?
        {
            self.wait_until(move |core| !core.is_sending(key));
        }
        self.poll_flush(cx)
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        // Its receive may hold a message, which goes back first.
        self.reading = Reading::Ended;
        let endpoint = &self.peer.shared.endpoint;
        endpoint.note_drop();
        let end = if endpoint.is_unwinding() { StreamEnd::Panicked } else { StreamEnd::Dropped };
        endpoint.tidy(|core| {
            core.close_stream(self.envelope(), self.has_read_last);
            _ = self.send_end(core, end.signature());
        });
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, tag, .. } = self;
        f.debug_struct("ByteStream").field("peer", peer).field("tag", tag).finish()
    }
}
