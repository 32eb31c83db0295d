//! A stream of bytes over a peer's messages.
//!
//! Bytes go as eager messages, so writes complete without a reader until the peer's credit is used up, as with a
//! socket's buffer. An empty message marks a shutdown, and an empty message with the signature of a [`StreamEnd`] says
//! that the stream has been dropped.

use std::ops::Range;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use telpher_datatype::{Signature, ViewMut};
use tokio::task::coop;

use super::{Channel, RecvOp};
use crate::driver::{Boxed, OpFuture, charge_for_copying};
use crate::protocol::{Core, Envelope, OpId, SendDescriptor, StreamEnd};
use crate::{Error, Result, Status, TagMask};

/// The bounds on the length at which writes are cut into messages. A reader keeps room for the longest.
const SHORTEST: usize = 64;
const LONGEST: usize = 32 << 10;

/// The state behind a [`ByteStream`](crate::ByteStream).
pub(crate) struct StreamState {
    channel: Channel,
    pub tag: u64,
    /// Names the peer in errors.
    world_rank: usize,
    /// Waits for the last message, if it could not be sent at once. The core delivers the message either way.
    backlog: Option<Boxed<'static, Result<()>>>,
    is_shut: bool,
    reading: Reading,
    /// The other side's stream has been dropped, and all that it sent has been received.
    has_read_last: bool,
}

type Receiving = Boxed<'static, (Result<Status>, Vec<u8>)>;

enum Reading {
    /// The last message, and what has not been read of it.
    Holding(Vec<u8>, Range<usize>),
    Receiving(Receiving),
    Ended,
    Reset,
}

impl StreamState {
    pub fn open(channel: Channel, tag: u64, world_rank: usize) -> Self {
        let (backlog, reading) = (None, Reading::Holding(Vec::new(), 0..0));
        let (is_shut, has_read_last) = (false, false);
        let stream = Self { channel, tag, world_rank, backlog, is_shut, reading, has_read_last };
        stream.channel.shared.endpoint.with(|core| core.open_stream(stream.envelope()));
        stream
    }

    /// The envelope of the messages that this stream reads.
    fn envelope(&self) -> Envelope {
        Envelope { context: self.channel.context, source: self.channel.peer, tag: self.tag }
    }

    fn descriptor(&self, bytes: &[u8]) -> SendDescriptor {
        self.channel.descriptor(self.tag, Signature::BYTES, bytes.len())
    }

    /// Sends as much as needs no waiting, or else hands one message to the core as a detached send. Returns the number
    /// of bytes taken, and the id of any detached send.
    fn send(&self, core: &mut Core, bytes: &[u8]) -> io::Result<(usize, Option<OpId>)> {
        if core.is_stream_broken(self.envelope()) {
            let cause = "the other side has dropped its byte stream";
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, cause));
        }
        let longest = core.eager_limit(self.channel.peer).clamp(SHORTEST, LONGEST);
        let is_sent = |piece: &&[u8]| {
            core.budget().has_remaining() && core.try_send(&self.descriptor(piece), piece)
        };
        match bytes.chunks(longest).take_while(is_sent).map(<[u8]>::len).sum() {
            0 if !bytes.is_empty() && core.may_send_detached(self.channel.peer) => {
                let piece = &bytes[..bytes.len().min(longest)];
                Ok((piece.len(), Some(core.send_detached(self.descriptor(piece), piece)?)))
            }
            sent => Ok((sent, None)),
        }
    }

    fn send_end(&self, core: &mut Core, signature: Signature) -> Result<Option<OpId>> {
        let desc = self.channel.descriptor(self.tag, signature, 0);
        if core.try_send(&desc, &&[][..]) {
            return Ok(None);
        }
        match core.send_detached(desc, &[]) {
            // A peer that has closed does not need the end marker.
            Err(Error::PeerClosed { .. }) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Makes the next write, flush or shutdown wait until `is_clear` holds.
    fn wait_until(&mut self, is_clear: impl Fn(&mut Core) -> bool + Send + Sync + 'static) {
        let (shared, peer) = (self.channel.shared.clone(), self.channel.peer);
        let context = self.channel.peer_context;
        let check = move |core: &mut Core| {
            is_clear(core).then(|| match core.check_send(peer, context) {
                Err(Error::PeerClosed { .. }) => Ok(()),
                result => result,
            })
        };
        self.backlog = Some(Box::pin(async move { shared.endpoint.until(peer, check).await }));
    }

    fn receive(&self, mut buffer: Vec<u8>) -> Receiving {
        let (channel, tag) = (self.channel.clone(), TagMask::exact(self.tag));
        buffer.resize(LONGEST, 0);
        // A protocol's task reads and writes in one poll, and wakes other tasks, so it must not spin on the read.
        Box::pin(async move {
            let receive =
                RecvOp::new(channel.mailbox(tag).pattern, ViewMut::from(&mut buffer)).passive();
            (OpFuture::new(&channel.shared.endpoint, receive).await, buffer)
        })
    }

    /// The state that follows once a message has been received into `buffer`.
    fn after_message(&mut self, status: Status, buffer: Vec<u8>) -> Reading {
        let end = StreamEnd::of(status.signature());
        self.has_read_last = end.is_some();
        match end {
            Some(StreamEnd::Panicked) => Reading::Reset,
            _ if status.is_empty() => Reading::Ended,
            _ => Reading::Holding(buffer, 0..status.len()),
        }
    }

    /// Gives `take` up to `room` bytes, or nothing at the end of the stream.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        take: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<()>> {
        if room == 0 {
            return Poll::Ready(Ok(()));
        }
        loop {
            match &mut self.reading {
                Reading::Holding(buffer, unread) if unread.start == unread.end => {
                    let buffer = mem::take(buffer);
                    self.reading = Reading::Receiving(self.receive(buffer));
                }
                Reading::Holding(message, unread) => {
                    let len = unread.len().min(room);
                    take(&message[unread.start..][..len]);
                    unread.start += len;
                    break;
                }
                Reading::Receiving(receiving) => match ready!(receiving.as_mut().poll(cx)) {
                    (Err(Error::PeerClosed { .. }), _) => self.reading = Reading::Ended,
                    (Ok(status), buffer) => self.reading = self.after_message(status, buffer),
                    (Err(error), buffer) => {
                        self.reading = Reading::Holding(buffer, 0..0);
                        return Poll::Ready(Err(error.into()));
                    }
                },
                Reading::Ended => break,
                Reading::Reset => {
                    let Channel { ref shared, peer, .. } = self.channel;
                    let address = shared.endpoint.with(|core| core.address_of(peer));
                    let rank = self.world_rank;
                    let cause = "it dropped its byte stream in a panic".into();
                    return Poll::Ready(Err(Error::PeerLost { rank, address, cause }.into()));
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    pub fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_shut {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        loop {
            ready!(self.poll_flush(cx))?;
            ready!(coop::poll_proceed(cx)).made_progress();
            let (sent, waiting) =
                self.channel.shared.endpoint.with(|core| self.send(core, bytes))?;
            charge_for_copying(sent);
            if let Some(id) = waiting {
                self.wait_until(move |core| !core.is_sending(id));
            }
            if sent > 0 || bytes.is_empty() {
                return Poll::Ready(Ok(sent));
            }
            let envelope = self.envelope();
            self.wait_until(move |core| {
                core.may_send_detached(envelope.source) || core.is_stream_broken(envelope)
            });
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(backlog) = &mut self.backlog else { return Poll::Ready(Ok(())) };
        let result = ready!(backlog.as_mut().poll(cx));
        self.backlog = None;
        Poll::Ready(Ok(result?))
    }

    pub fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        if !mem::replace(&mut self.is_shut, true)
            && let Some(id) =
                self.channel.shared.endpoint.with(|core| self.send_end(core, Signature::BYTES))?
        {
            self.wait_until(move |core| !core.is_sending(id));
        }
        self.poll_flush(cx)
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        // The pending receive may hold a message, which must go back to the queue first.
        self.reading = Reading::Ended;
        let endpoint = &self.channel.shared.endpoint;
        endpoint.note_drop();
        let end = if endpoint.is_unwinding() { StreamEnd::Panicked } else { StreamEnd::Dropped };
        endpoint.with_unless_forked(|core| {
            core.close_stream(self.envelope(), self.has_read_last);
            _ = self.send_end(core, end.signature());
        });
    }
}
