use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;

use crate::{Signature, View};

/// A source of a message's bytes, which may be produced on the fly.
pub trait Pack: Send {
    /// The message's length in bytes.
    fn len(&self) -> usize;

    /// Whether the message has no bytes.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the elements are.
    fn signature(&self) -> Signature {
        Signature::BYTES
    }

    /// Whether it may be asked for an earlier offset again.
    fn can_replay(&self) -> bool {
        false
    }

    /// Writes between 1 and `out.len()` bytes of the message, from `offset` on, and returns how many.
    fn poll_pack(
        &mut self,
        cx: &mut Context<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>>;
}

impl Pack for View<'_> {
    fn len(&self) -> usize {
        View::len(self)
    }

    fn signature(&self) -> Signature {
        View::signature(self)
    }

    fn can_replay(&self) -> bool {
        true
    }

    fn poll_pack(
        &mut self,
        _: &mut Context<'_>,
        offset: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let len = out.len().min(View::len(self).saturating_sub(offset));
        self.pack(offset, &mut out[..len]);
        Poll::Ready(Ok(len))
    }
}

/// A packer's bytes as a stream.
#[derive(Debug)]
pub struct Segments<P> {
    pub(crate) packer: P,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

impl Stream for Segments<View<'_>> {
    type Item = Vec<u8>;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Vec<u8>>> {
        let mut bytes = vec![0; self.size.min(self.packer.len() - self.offset)];
        self.packer.pack(self.offset, &mut bytes);
        self.offset += bytes.len();
        Poll::Ready((!bytes.is_empty()).then_some(bytes))
    }
}

/// A packer made of a stream of byte chunks whose total length is known.
#[derive(Debug)]
pub struct StreamPacker<S, B> {
    stream: Pin<Box<S>>,
    len: usize,
    chunk: Option<B>,
    used: usize,
}

impl<S: Stream<Item = io::Result<B>>, B: AsRef<[u8]>> StreamPacker<S, B> {
    /// A message of the first `len` bytes of `stream`.
    pub fn new(len: usize, stream: S) -> Self {
        Self { stream: Box::pin(stream), len, chunk: None, used: 0 }
    }
}

impl<S: Stream<Item = io::Result<B>> + Send, B: AsRef<[u8]> + Send> Pack for StreamPacker<S, B> {
    fn len(&self) -> usize {
        self.len
    }

    fn poll_pack(
        &mut self,
        cx: &mut Context<'_>,
        _: usize,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let rest = self.chunk.as_ref().map_or(&[][..], |chunk| &chunk.as_ref()[self.used..]);
            if !rest.is_empty() {
                let len = rest.len().min(out.len());
                out[..len].copy_from_slice(&rest[..len]);
                self.used += len;
                return Poll::Ready(Ok(len));
            }
            let next = ready!(self.stream.as_mut().poll_next(cx));
            self.chunk = Some(next.ok_or(io::ErrorKind::UnexpectedEof)??);
            self.used = 0;
        }
    }
}
