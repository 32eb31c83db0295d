//! Packers as streams, and unpackers as sinks.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::stream::FusedStream;
use futures::{Sink, Stream};

use crate::{Pack, Reducer, ViewMut, zeroed_vec};

/// A piece of a packed message. It carries its offset, so segments can be unpacked in any order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it begins in the message.
    pub offset: usize,
    /// Its bytes.
    pub bytes: Vec<u8>,
}

impl AsRef<[u8]> for Segment {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A packer's bytes, as a stream of [`Segment`]s. It ends after the last of them, or after an error.
///
/// ```
/// use futures::StreamExt;
/// use telpher_datatype::{Datatype, ViewMut};
///
/// # futures::FutureExt::now_or_never(async {
/// let (from, mut into) = ([1, 2, 3, 4], [0; 4]);
/// let backwards = Datatype::of::<i32>().vector(4, 1, -1)?;
/// backwards.view_at(&from, 3)?.segments(5).forward(ViewMut::from(&mut into)).await?;
/// assert_eq!(into, [4, 3, 2, 1]);
/// # std::io::Result::Ok(()) }).unwrap().unwrap();
/// ```
///
/// # Cancel safety
/// Dropping a `next()` loses nothing: a segment that is partly filled stays in the stream.
#[derive(Debug)]
pub struct Segments<P> {
    packer: P,
    size: usize,
    /// The packer's length, or the offset at which it failed.
    end: usize,
    /// The segment being filled. Its `bytes` have their full length while it is being filled, and are empty otherwise.
    next: Segment,
    filled: usize,
}

impl<P: Pack> Segments<P> {
    /// Segments of `size` bytes (1 if that is 0), and a shorter last one.
    pub fn new(packer: P, size: usize) -> Self {
        let next = Segment { offset: 0, bytes: Vec::new() };
        Self { end: packer.len(), packer, size: size.max(1), next, filled: 0 }
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Segment>> {
        let Segment { offset, bytes } = &mut self.next;
        if bytes.is_empty() {
            let len = self.size.min(self.end - *offset);
            *bytes = zeroed_vec(len).ok_or_else(|| {
                let cause = format!("there is no memory for a segment of {len} bytes");
                io::Error::new(io::ErrorKind::OutOfMemory, cause)
            })?;
        }
        while self.filled < bytes.len() {
            let out = &mut bytes[self.filled..];
            let len = ready!(self.packer.poll_pack(cx, *offset + self.filled, out))?;
            if len == 0 || len > out.len() {
                let cause = format!("a packer wrote {len} bytes, with room for {}", out.len());
                return Poll::Ready(Err(io::Error::other(cause)));
            }
            self.filled += len;
        }
        let next =
            Segment { offset: *offset + std::mem::take(&mut self.filled), bytes: Vec::new() };
        Poll::Ready(Ok(std::mem::replace(&mut self.next, next)))
    }
}

// A packer is never pinned.
impl<P> Unpin for Segments<P> {}

impl<P: Pack> Stream for Segments<P> {
    type Item = io::Result<Segment>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_terminated() {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(ready!(self.poll_fill(cx)).inspect_err(|_| self.end = self.next.offset)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let most = (self.end - self.next.offset).div_ceil(self.size);
        (most.min(1), Some(most))
    }
}

impl<P: Pack> FusedStream for Segments<P> {
    fn is_terminated(&self) -> bool {
        self.next.offset == self.end
    }
}

/// Both sinks take a segment at once, so they are always ready and have nothing to flush. Their errors wrap an
/// [`Error`](crate::Error).
macro_rules! sink {
    ($type:ty, $send:expr, $close:expr) => {
        impl Sink<Segment> for $type {
            type Error = io::Error;

            fn poll_ready(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn start_send(self: Pin<&mut Self>, segment: Segment) -> io::Result<()> {
                Ok($send(self.get_mut(), segment.offset, &segment.bytes)?)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok($close(&*self)?))
            }
        }
    };
}

sink!(ViewMut<'_>, ViewMut::try_unpack, |_| Ok::<_, io::Error>(()));
sink!(Reducer<'_>, Reducer::reduce, Reducer::check_whole);
